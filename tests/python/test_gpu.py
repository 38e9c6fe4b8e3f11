"""What the package does only on a GPU: PyTorch's streams, its allocator and its graphs."""

import muster
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch.testing import assert_close

# Counting does not initialise CUDA, which would not survive the fork.
pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="PyTorch sees no GPU")


@on_ranks(1)
def test_a_step_follows_the_current_stream_and_can_be_captured(rank):
    group = dist.new_group(backend="nccl")
    experts = muster.ExpertParallel(4, group, max_tokens=8, capacity=16)
    tokens = torch.randn(8, 64, device="cuda", requires_grad=True)
    ids, weights = torch.randint(4, (8, 2), device="cuda"), torch.rand(8, 2, device="cuda")

    def ours():
        rows, row_weights, plan = experts.dispatch(tokens, ids, weights)
        per_token = experts.combine(rows, plan, row_weights).square().sum(1)
        loss = muster.aggregate_token_losses(per_token, torch.ones_like(per_token), group)
        return loss.detach(), *torch.autograd.grad(loss, tokens)

    def plain():
        loss = (tokens * weights.sum(1, keepdim=True)).square().sum(1).mean()
        return loss.detach(), *torch.autograd.grad(loss, tokens)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert_close(ours(), plain(), rtol=1e-4, atol=1e-4)
        with torch.cuda.graph(graph, stream=stream):
            captured = ours()
        weights.mul_(2)
        graph.replay()
        assert_close(captured, plain(), rtol=1e-4, atol=1e-4)
