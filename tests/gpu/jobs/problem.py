"""A small MoE layer with its loss, by Muster on the device and by plain PyTorch on the CPU."""

import muster
import torch
from rank import DEVICE, RANK
from torch.testing import assert_close

EXPERTS, HIDDEN, TOP_K, MAX_TOKENS = 4, 256, 2, 96
STATIC = {"max_tokens": MAX_TOKENS, "capacity": 2 * MAX_TOKENS * TOP_K}


def assert_near(got, wanted, name, tolerance=1e-4):
    """`tolerance` is relative to the largest element."""
    scale = wanted.abs().max().item() if wanted.numel() else 0
    got, wanted = got.detach().cpu().float(), wanted.detach().cpu().float()
    assert_close(got, wanted, rtol=0, atol=tolerance * scale, msg=lambda text: f"{name}: {text}")


class Problem:
    """Each member has its entry of `counts` as its number of tokens. Only `check` waits.

    Expert e multiplies a row by `gains[e]` and takes the tanh. Only the first `used` get any rows.
    """

    def __init__(self, counts=(37, 90), used=EXPERTS, dtype=torch.float32, seed=0, member=RANK):
        random = torch.Generator().manual_seed(seed)
        total, share = sum(counts), EXPERTS // len(counts)
        self.all_ids = torch.randint(-1, used, (total, TOP_K), generator=random)
        self.all_mask = torch.rand(total, generator=random) < 0.8
        self.whole = {
            "tokens": torch.randn(total, HIDDEN, generator=random).to(dtype),
            "weights": torch.rand(total, TOP_K, generator=random),
            "gains": torch.randn(EXPERTS, HIDDEN, generator=random),
        }
        self.own = slice(sum(counts[:member]), sum(counts[: member + 1]))
        self.parts = self.own, self.own, slice(member * share, (member + 1) * share)
        self.leaves = self.tokens, self.weights, self.gains = [
            whole[part].to(DEVICE, copy=True).requires_grad_()
            for whole, part in zip(self.whole.values(), self.parts, strict=True)
        ]
        self.ids = self.all_ids[self.own].to(DEVICE, copy=True)
        self.mask = self.all_mask[self.own].to(DEVICE, copy=True)

    def inputs(self):
        return self.tokens, self.ids, self.weights

    def run_experts(self, rows, plan, gains=None):
        """`gains` has a row for each of the plan's blocks. By default they are the rank's own."""
        gains = self.gains if gains is None else gains
        if len(rows) == 0:
            return torch.empty(0, device=DEVICE)  # It has no graph, and not even the right shape.
        counts = plan.device_rows_per_expert
        places = torch.arange(len(rows), device=DEVICE)[:, None] - (counts.cumsum(0) - counts)
        is_of_expert = (places >= 0) & (places < counts)
        return torch.tanh(rows * (is_of_expert[..., None] * gains).sum(1)).to(rows.dtype)

    def layer(self, experts, tokens):
        rows, row_weights, plan = experts.dispatch(tokens, self.ids, self.weights)
        rows = rows.dequantize() if isinstance(rows, muster.Fp8Rows) else rows
        return experts.combine(self.run_experts(rows, plan), plan, row_weights)

    def finish(self, output, group):
        """Returns what `check` takes."""
        loss = muster.aggregate_token_losses(token_losses(output), self.mask, group, "sum")
        return self.results(output, loss)

    def results(self, output, loss):
        gradients = torch.autograd.grad(loss, self.leaves, materialize_grads=True)
        return output.detach(), loss.detach(), *gradients

    def step(self, experts, group):
        return self.finish(self.layer(experts, self.tokens), group)

    def plain_layer(self, tokens, weights, gains):
        by_slot = torch.tanh(tokens[:, None] * gains[self.all_ids])
        return (by_slot * (weights * (self.all_ids >= 0))[..., None]).sum(1)

    def check(self, results, tolerance=1e-4):
        leaves = [whole.float().clone().requires_grad_() for whole in self.whole.values()]
        output = self.plain_layer(*leaves)
        loss = token_losses(output)[self.all_mask].mean()
        wanted = {"the output": output[self.own], "the loss": loss}
        gradients = torch.autograd.grad(loss, leaves)
        for name, gradient, part in zip(self.whole, gradients, self.parts, strict=True):
            wanted[f"the gradient of the {name}"] = gradient[part]
        for got, (name, value) in zip(results, wanted.items(), strict=True):
            assert_near(got, value, name, tolerance)


def token_losses(output):
    return output.float().square().mean(1)
