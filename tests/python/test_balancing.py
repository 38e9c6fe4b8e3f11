"""A layer with spare experts, beside the same layer in one process of plain PyTorch."""

import os
import random

import muster
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, summed, world
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

HIDDEN, INNER = 6, 5
FORMS = ["borrow", "one by one", "lend", "start_borrow", "start_dispatch"]


class Layer:
    """Every rank's inputs, for experts with two weights. The first experts are the popular ones."""

    def __init__(self, rank, counts, seed=0, *, share=2, top_k=2, skew=2.0, **options):
        generator = torch.Generator().manual_seed(seed)
        total, num_experts = sum(counts), share * len(counts)
        self.layer = muster.ExpertParallel(
            num_experts, world(), **{"spare_experts": 1, "loan_cost": 0} | options
        )
        odds = torch.arange(1.0, num_experts + 2) ** -skew
        ids = torch.multinomial(odds, total * top_k, True, generator=generator).view(total, top_k)
        self.all_ids = ids.masked_fill(ids == num_experts, -1)
        shapes = (total, HIDDEN), (total, top_k), (num_experts, HIDDEN, INNER)
        self.whole = [
            torch.randn(shape, generator=generator).requires_grad_()
            for shape in [*shapes, (num_experts, INNER, HIDDEN)]
        ]
        self.upstream = torch.randn(total, HIDDEN, generator=generator)
        self.own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        self.parts = [self.own] * 2 + [slice(share * rank, share * (rank + 1))] * 2
        self.inputs = [
            whole.detach()[part].clone().requires_grad_()
            for whole, part in zip(self.whole, self.parts, strict=True)
        ]
        self.plan = None

    def forward(self, form="borrow", plan=None):
        layer, (tokens, weights, *own) = self.layer, self.inputs
        arguments = tokens, self.all_ids[self.own], weights, plan
        if form == "start_dispatch":
            rows, row_weights, plan = layer.start_dispatch(*arguments, lend=own).wait()
        else:
            rows, row_weights, plan = layer.dispatch(*arguments, lend=own if form == "lend" else ())
        borrowed = plan.borrowed
        if form == "borrow":
            borrowed = layer.borrow(own, plan)
        elif form == "one by one":
            borrowed = [layer.borrow(each, plan) for each in own]
        elif form == "start_borrow":
            borrowed = layer.start_borrow(own, plan).wait()
        self.plan = plan
        return layer.combine(self.experts(rows, plan, own, borrowed), plan, row_weights)

    @staticmethod
    def experts(rows, plan, own, borrowed):
        """A weight that has no rows stays out of the graph."""
        blocks = rows.split(plan.rows_per_expert.tolist())
        weights = [*zip(*own, strict=True), *zip(*borrowed, strict=True)]
        results = [
            torch.tanh(block @ up) @ down
            for block, (up, down) in zip(blocks, weights, strict=True)
            if len(block)
        ]
        return torch.cat(results) if results else torch.empty(0)

    def backward(self, output):
        (output * self.upstream[self.own]).sum().backward()
        results = [output.detach()]
        for each in self.inputs:
            results.append(torch.zeros_like(each) if each.grad is None else each.grad)
            each.grad = None
        return results

    def wanted(self):
        tokens, weights, up, down = self.whole
        inner = torch.tanh(torch.einsum("th,tkhi->tki", tokens, up[self.all_ids]))
        by_slot = torch.einsum("tki,tkih->tkh", inner, down[self.all_ids])
        output = (by_slot * (weights * (self.all_ids >= 0))[..., None]).sum(1)
        gradients = torch.autograd.grad((output * self.upstream).sum(), self.whole)
        return [output[self.own], *(g[p] for g, p in zip(gradients, self.parts, strict=True))]

    def check(self, output):
        assert_close(self.backward(output), self.wanted(), rtol=1e-4, atol=1e-4)


def imbalance(plan):
    rows = torch.zeros(dist.get_world_size())
    rows[dist.get_rank()] = plan.rows_per_expert.sum()
    return summed(rows).max() / summed(rows).mean()


@pytest.mark.parametrize(("transport", "per_host"), [("peer", 4), ("network", 4), ("peer", 2)])
@on_ranks(4)
def test_random_layers_match_one_process_and_repeat_exactly(rank, transport, per_host):
    os.environ["MUSTER_HOST_ID"] = f"host{rank // per_host}"
    num_balanced = 0
    for seed in range(15):
        choose = random.Random(seed).choice
        layer = Layer(
            rank,
            [choose([0, 1, 30]), choose([20, 60]), choose([0, 40]), choose([0, 7])],
            seed,
            share=choose([1, 2, 3]),
            top_k=choose([1, 2, 4]),
            skew=choose([0.0, 1.0, 2.0, 30.0]),
            spare_experts=choose([1, 2, 5]),
            alignment=choose([1, 1, 4]),
            transport=transport,
        )
        first = layer.backward(layer.forward(FORMS[seed % 5]))
        assert_close(first, layer.wanted(), rtol=1e-4, atol=1e-4)
        num_balanced += layer.plan.num_loans > 0
        again = layer.backward(layer.forward(choose(FORMS), choose([None, layer.plan])))
        assert_close(again, first, rtol=0, atol=0)
    assert num_balanced >= 12


@on_ranks(4)
def test_one_hot_expert_is_spread_over_all_ranks(rank):
    layer = muster.ExpertParallel(8, world(), spare_experts=1)
    tokens = torch.full((200, 1), float(rank))
    rows, _, plan = layer.dispatch(tokens, torch.full((200, 1), 3), torch.ones(200, 1))
    assert plan.experts.tolist() == [2 * rank, 2 * rank + 1, -1 if rank == 1 else 3]
    assert plan.rows_per_expert.tolist() == ([0, 200, 0] if rank == 1 else [0, 0, 200])
    assert plan.device_rows_per_expert.tolist() == plan.rows_per_expert.tolist()
    assert (plan.num_loans, plan.lent, imbalance(plan)) == (3, [1] if rank == 1 else [], 1)
    assert_close(rows, tokens)  # Each rank takes its own tokens, so none has travelled.

    own = torch.tensor([[10.0 * rank], [10.0 * rank + 1]], requires_grad=True)
    borrowed = layer.borrow(own, plan)
    assert borrowed.tolist() == [[0 if rank == 1 else 11]]
    replay = layer.dispatch(tokens, None, torch.ones(200, 1), plan, lend=own)[2]
    assert_close(replay.borrowed, borrowed)
    (borrowed * (rank + 1)).sum().backward()
    assert own.grad.tolist() == [[0], [1 + 3 + 4 if rank == 1 else 0]]


@on_ranks(2)
def test_nothing_is_lent_where_it_would_not_pay(rank):
    def plan_for(extra, num_experts=2, **options):
        layer = muster.ExpertParallel(num_experts, world(), spare_experts=2, **options)
        ids = torch.tensor([0] * (500 + extra) + [num_experts - 1] * (500 - extra))[:, None]
        return layer.dispatch(torch.ones(1000, 1), ids, torch.ones(1000, 1))[2]

    for plan in plan_for(0, loan_cost=0), plan_for(5), plan_for(100, loan_cost=200):
        assert plan.num_loans == 0
        assert plan.experts.tolist() == [rank, -1, -1]
        assert plan.rows_per_expert.tolist()[1:] == [0, 0]
    assert plan_for(100).num_loans == 1
    assert plan_for(100, num_experts=64).num_loans == 0  # Adding to 32 gradients takes too long.
    assert plan_for(100, loan_cost=(199, 10**6)).num_loans == 1


@on_ranks(2)
def test_a_layer_without_spares_borrows_nothing(rank):
    for options in {}, {"max_tokens": 40, "capacity": 120}:
        layer = Layer(rank, [20, 30], spare_experts=0, **options)
        tokens, weights, *own = layer.inputs
        plan = layer.layer.dispatch(tokens, layer.all_ids[layer.own], weights, lend=own)[2]
        assert plan.experts.tolist() == [2 * rank, 2 * rank + 1]
        assert [each.shape for each in plan.borrowed] == [(0, HIDDEN, INNER), (0, INNER, HIDDEN)]
    layer = Layer(rank, [20, 30], spare_experts=0)
    layer.check(layer.forward())


@on_ranks(3)
def test_checkpointing_and_frozen_ranks(rank):
    layer = Layer(rank, [30, 0, 30])
    for form in FORMS:
        layer.check(checkpoint(layer.forward, form, use_reentrant=False))
        assert layer.plan.num_loans > 0
        anchor = torch.empty(0, requires_grad=True)
        layer.check(checkpoint(lambda _, f=form: layer.forward(f), anchor, use_reentrant=True))
    # The borrowers have frozen their own experts, and still return the first rank's gradients.
    for each in layer.inputs[2:]:
        each.requires_grad_(rank == 0)
    got = layer.backward(layer.forward())
    count = 5 if rank == 0 else 3
    assert_close(got[:count], layer.wanted()[:count], rtol=1e-4, atol=1e-4)


@on_ranks(3)
def test_borrowed_weights_serve_a_replay_and_micro_batches_stay_apart(rank):
    layer = Layer(rank, [30, 10, 0], skew=30.0, spare_experts=2, loan_cost=(0, 0))
    tokens, weights, *own = layer.inputs
    with torch.no_grad():
        plan = layer.layer.dispatch(tokens, layer.all_ids[layer.own], weights)[2]
    borrowed = layer.layer.borrow(own, plan)
    rows, row_weights, replay = layer.layer.dispatch(tokens, None, weights, plan)
    results = layer.experts(rows, replay, own, borrowed)
    layer.check(layer.layer.combine(results, replay, row_weights))

    for output in [layer.forward(form, plan) for form in FORMS]:
        layer.check(output)


@on_ranks(3)
def test_a_zero_bubble_schedule_counts_each_gradient_once(rank):
    layer = Layer(rank, [30, 10, 0], spare_experts=2)
    tokens, weights, *own = layer.inputs
    for form in FORMS:
        loss = (layer.forward(form) * layer.upstream[layer.own]).sum()
        assert layer.plan.num_loans > 0
        _, groups = stage_backward_input([loss], None, [tokens, weights], iter(own))
        if rank == 0:  # The second pass makes no collective call.
            stage_backward_weight(iter(own), groups)
        dist.barrier()
        if rank > 0:
            stage_backward_weight(iter(own), groups)
        assert_close([each.grad for each in layer.inputs], layer.wanted()[1:], rtol=1e-4, atol=1e-4)
        for each in layer.inputs:
            each.grad = None


@on_ranks(2)
def test_weights_of_any_type_travel_beside_fp8_rows(rank):
    layer = muster.ExpertParallel(2, world(), spare_experts=2, fp8=True)

    def weights_of(owner):
        values = torch.arange(6.0).view(1, 2, 3) + 8 * owner
        types = torch.float8_e4m3fn, torch.int8, torch.float64, torch.bfloat16, torch.int64
        return [*map(values.to, types), values.mT, values[:, 0, 1], values[:, :0], values > 2]

    tokens = torch.full((100, 4), 448.0)
    ids = torch.zeros(100, 1, dtype=torch.int32)
    rows, row_weights, plan = layer.dispatch(tokens, ids, torch.ones(100, 1), lend=weights_of(rank))
    for got, lent in zip(plan.borrowed, weights_of(0), strict=True):
        assert (got.dtype, got.shape) == (lent.dtype, (2, *lent.shape[1:]))
        assert_close(got.float(), torch.cat([lent.float() * rank, lent.float() * 0]))
    output = layer.combine(rows.dequantize(), plan, row_weights)
    assert_close(output, tokens)
    output.sum().backward()


@on_ranks(2)
def test_mistakes_are_named(rank):
    for options, message in [
        ({"spare_experts": -1}, "spare_experts is -1"),
        ({"spare_experts": 1.5}, "spare_experts is 1.5"),
        ({"spare_experts": rank + 1}, "rank 1 has .*spare_experts 2, but rank 0 has"),
        ({"spare_experts": 1, "max_tokens": 8, "capacity": 8}, "static mode does not support spa"),
        ({"spare_experts": 1, "engine": "nccl_ep"}, "nccl_ep does not support spare_experts"),
        ({"spare_experts": 1, "loan_cost": (9, 3)}, "no less between hosts"),
        ({"spare_experts": 1, "loan_cost": "low"}, "loan_cost is 'low'"),
        ({"spare_experts": 1, "loan_cost": (1, 2, 3)}, "or a pair"),
    ]:
        with pytest.raises(muster.ArgumentError, match=message):
            muster.ExpertParallel(4, world(), **options)

    layer = Layer(rank, [20, 30])
    tokens, weights, up, down = layer.inputs
    arguments = tokens, layer.all_ids[layer.own], weights
    for lend, message in [
        ([up, down[:1]], r"rank 1: lend\[1\] is float32 \[1, 5, 6\] but must be \[2, \.\.\.\]"),
        (up, "rank 1: it lends weights of 30 fp32 for each expert, but rank 0 lends weights of 30"),
        ((), "rank 1: it lends no weights"),
    ]:
        with pytest.raises(muster.ArgumentError, match=None if rank == 1 else message):
            layer.layer.dispatch(*arguments, lend=lend if rank == 1 else (up, down))
    plan = layer.layer.dispatch(*arguments)[2]
    for own, message in [
        (up[0], r"own is float32 \[6, 5\] but must be \[2, \.\.\.\]: .* stacked"),
        (up.sum(), r"own is float32 \[\] but must be \[2, "),
        ([up, None], r"own\[1\] is a NoneType"),
        (up.double(), "own is float64 .* and requires grad"),
        ({"up": up}, "own is a dict but must be a tensor, or a list"),
    ]:
        with pytest.raises(muster.ArgumentError, match=message):
            layer.layer.borrow(own, plan)
    with pytest.raises(muster.ArgumentError, match="rows, with those of the spare slots, is"):
        layer.layer.combine(tokens[:1], plan)
    layer.check(layer.forward())

    with pytest.raises(muster.Error, match="ep_borrow .* 30 bf16 .* ep_borrow .* 30 fp16"):
        layer.layer.borrow(up.to([torch.bfloat16, torch.float16][rank]), plan)
