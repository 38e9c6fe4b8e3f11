from math import nan

import muster
import pytest
import torch
from ranks import on_ranks, summed, world
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

# Each rank's loss and count, the value, and each rank's gradient.
CASES = [
    ([1, 2, 3, 4], [10, 20, 30, 40], 3.0, [0.4, 0.8, 1.2, 1.6]),
    ([1, nan, 3, 4], [10, 0, 30, 40], 3.25, [0.5, 0, 1.5, 2.0]),
    ([1, nan, 3, 4], [10, 20, 30, 40], nan, [0.4, 0.8, 1.2, 1.6]),
    ([nan] * 4, [0] * 4, 0.0, [0] * 4),
]


@on_ranks(4)
def test_both_forms_weigh_by_tokens_and_ignore_an_empty_ranks_nan(rank):
    for losses, counts, value, gradients in CASES:
        for reduction, scale in [("mean", 1), ("sum", 0.25)]:
            mean = torch.tensor(float(losses[rank]), requires_grad=True)
            mask = torch.arange(50).view(5, 10) < counts[rank]
            for loss in [
                muster.aggregate_loss(mean, counts[rank], world(), reduction),
                muster.aggregate_loss(
                    mean.bfloat16().float(), mask.sum().int(), world(), reduction
                ),
                muster.aggregate_token_losses(mean.expand(5, 10), mask, world(), reduction),
                muster.aggregate_token_losses(mean.expand(50), mask.byte(), world(), reduction),
            ]:
                assert_close(loss, torch.tensor(value), equal_nan=True)
                (gradient,) = torch.autograd.grad(loss.mul_(3), mean)
                assert gradient == pytest.approx(3 * scale * gradients[rank], rel=0.01)


def plainly(function, *arguments):
    return function(*arguments)


def under_autocast(function, *arguments):
    with torch.autocast("cpu", torch.bfloat16):
        return function(*arguments)


WAYS = {
    "plainly": plainly,
    "autocast": under_autocast,
    "checkpoint": lambda *arguments: checkpoint(*arguments, use_reentrant=False),
    "reentrant": lambda *arguments: checkpoint(*arguments, use_reentrant=True),
    "compiled": lambda function, *rest: torch.compile(function, backend="aot_eager")(*rest),
}


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_all_three_forms_match_one_process(rank, way):
    inputs, masks = torch.randn(2, 3, 8), torch.rand(2, 3, 8) < 0.6
    masks[1, 0] = False
    weight = torch.tensor(1.5, requires_grad=True)
    wanted = (inputs * weight).square()[masks].mean()
    (gradient,) = torch.autograd.grad(wanted, weight)
    own, mask, run = inputs[rank], masks[rank], WAYS[way]

    def check(value):
        assert_close(value, wanted)
        assert_close(summed(weight.grad) / 2, gradient)
        weight.grad = None

    for form in [
        lambda w: muster.aggregate_loss((own * w).square()[mask].mean(), mask.sum(), world()),
        lambda w: muster.aggregate_token_losses((own * w).square(), mask, world()),
    ]:
        (loss := run(form, weight)).backward()
        check(loss)

    step = muster.LossAccumulator(mask.sum(), world())
    for batch, valid in zip(own, mask, strict=True):
        run(lambda w, x, m: step.add((x * w).square(), m), weight, batch, valid).backward()
    check(step.value())


@on_ranks(1)
def test_micro_batches_share_one_denominator(rank):
    step = muster.LossAccumulator(10, world())
    with torch.no_grad():
        first = step.add(torch.tensor([10, nan], requires_grad=True), torch.tensor([1, 0]))
    second = step.add(torch.ones(9, dtype=torch.bfloat16), torch.ones(9))
    assert not first.requires_grad
    assert [first, second, step.value()] == pytest.approx([1, 0.9, 1.9])


@on_ranks(1)
def test_a_mask_that_changes_before_backward_is_an_error(rank):
    mask = torch.ones(2)
    loss = muster.aggregate_token_losses(torch.ones(2, requires_grad=True), mask, world())
    mask.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@on_ranks(2)
def test_an_empty_rank_may_pass_a_constant(rank):
    mean = torch.tensor(2.0, requires_grad=True) if rank == 0 else torch.tensor(nan)
    loss = muster.aggregate_loss(mean, 5 - 5 * rank, world())
    loss.backward()
    assert (loss, mean.grad) == (2, [2, None][rank])
