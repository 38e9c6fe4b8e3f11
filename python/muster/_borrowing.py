"""Experts' weights on their way to the ranks that borrow them, and their gradients' way home.

That way home is collective, so it follows the rules in _autograd.py.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import once_differentiable

from muster._autograd import Gradients, Handover, anchor_for, go_back
from muster._tensors import (
    FLOATS,
    adopt,
    applier,
    backward_pass,
    check,
    describe,
    export,
    not_compiled,
)
from muster.errors import ArgumentError
from muster.pending import Pending
from muster.plans import EdgeState, Plan, Routing

Weights: TypeAlias = Tensor | Sequence[Tensor]
_Outputs: TypeAlias = Sequence[UntypedStorage | None]


def check_weights(
    name: str, weights: object, num_experts: int, device: torch.device
) -> list[Tensor]:
    """Returns one tensor, or several, as a list."""
    if isinstance(weights, Tensor):
        return [_check_weight(name, weights, num_experts, device)]
    if not isinstance(weights, Sequence | torch.nn.ParameterList):
        kind = type(weights).__name__
        raise ArgumentError(f"{name} is a {kind} but must be a tensor, or a list or tuple of them")
    return [
        _check_weight(f"{name}[{index}]", each, num_experts, device)
        for index, each in enumerate(weights)
    ]


def _check_weight(name: str, value: object, num_experts: int, device: torch.device) -> Tensor:
    weight = check(name, value, device)
    if weight.shape[:1] != (num_experts,):
        raise ArgumentError(
            f"{name} is {describe(weight)} but must be [{num_experts}, ...]: one weight of each "
            "of this rank's experts, stacked"
        )
    if weight.requires_grad and torch.is_grad_enabled() and weight.dtype not in FLOATS:
        raise ArgumentError(
            f"{name} is {describe(weight)} and requires grad, but only the gradients of bfloat16, "
            "float16 and float32 can come home"
        )
    if weight.is_quantized:
        raise ArgumentError(f"{name} is quantized; lend its integers and its scales")
    return weight


def export_weights(weights: Iterable[Tensor]) -> list[object]:
    """A type that has no gradients travels as bytes, which libmuster knows as booleans."""
    return [export(each if each.dtype in FLOATS else _as_bytes(each)) for each in weights]


def _as_bytes(weight: Tensor) -> Tensor:
    flat = weight.detach().resolve_conj().contiguous().view(-1).view(torch.bool)
    return flat.view(len(weight), len(flat) // len(weight))


def tie(own: Sequence[Tensor], plan: Plan) -> list[Tensor]:
    """The same weights, as if they came from the plan's dispatch.

    A zero-bubble pipeline first runs the nodes that lead to a stage's inputs, and later those that
    lead to each weight. Tied, the gradients come home in the first pass. Otherwise the second would
    repeat collective calls, and count some gradients twice.
    """
    now = backward_pass()
    edges = [edge for edge, state in plan._edges if state.is_waiting and state.backward_pass == now]
    return [_apply_tie(each, *edges) if edges and each.dtype in FLOATS else each for each in own]


def adopt_borrowed(routing: Routing, own: Sequence[Tensor], outputs: _Outputs) -> list[Tensor]:
    return [
        adopt(storage, each.dtype, (routing.layer.spare_experts, *each.shape[1:]), each.device)
        for storage, each in zip(outputs, own, strict=True)
    ]


def attach_borrow(
    plans: Iterable[Plan],
    routing: Routing,
    own: Sequence[Tensor],
    outputs: _Outputs,
    handover: Handover | None = None,
) -> tuple[Tensor, ...]:
    """`plans` are those whose combine is to lead to the backward pass."""
    state = EdgeState(backward_pass())
    anchor, started = handover or (anchor_for(routing), None)
    inputs = own if handover is None else [each.detach() for each in own]
    *borrowed, edge = _apply_borrow(anchor, routing, outputs, state, started, *inputs)
    for plan in plans if edge.requires_grad else ():
        plan._borrow_edges = [each for each in plan._borrow_edges if each[1].is_waiting]
        plan._borrow_edges.append((edge, state))
    return tuple(borrowed)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, *edges: Tensor) -> Tensor:
        ctx.num_edges = len(edges)
        ctx.set_materialize_grads(False)
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.num_edges


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        routing: Routing,
        outputs: _Outputs,
        state: EdgeState,
        started: list[Pending[Gradients]] | None,
        *own: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.routing, ctx.state, ctx.started = routing, state, started
        ctx.kinds = [(each.dtype, each.shape[1:]) for each in own]
        ctx.save_for_backward(routing.group.nothing)
        ctx.set_materialize_grads(False)
        borrowed = adopt_borrowed(routing, own, outputs)
        ctx.mark_non_differentiable(*(each for each in borrowed if each.dtype not in FLOATS))
        return *borrowed, routing.group.nothing.detach()

    @staticmethod
    @not_compiled
    @once_differentiable
    def backward(ctx: Any, *of_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        (empty,) = ctx.saved_tensors
        ctx.state.is_spent = True
        routing: Routing = ctx.routing
        layer, device, kinds = routing.layer, routing.group.device, ctx.kinds
        is_borrower = max(routing.core.experts[layer.num_local_experts :], default=-1) >= 0
        num_rows = layer.spare_experts if is_borrower else 0
        gradients = [
            torch.zeros(num_rows, *shape, dtype=dtype, device=device)
            if gradient is None or not is_borrower
            else gradient
            for gradient, (dtype, shape) in zip(of_outputs[:-1], kinds, strict=True)
            if dtype in FLOATS
        ]

        def finish(outputs: _Outputs) -> Gradients:
            sums = iter(outputs)
            return tuple(
                _gradient(next(sums), dtype, (layer.num_local_experts, *shape), device)
                if dtype in FLOATS
                else None
                for dtype, shape in kinds
            )

        calls = layer.borrow_backward, layer.start_borrow_backward
        of_own = go_back(ctx, *calls, (export_weights(gradients), routing.core), finish)
        return empty, None, None, None, None, *(of_own or [None] * len(kinds))


def _gradient(
    storage: UntypedStorage | None, dtype: torch.dtype, shape: Sequence[int], device: torch.device
) -> Tensor:
    if storage is None:  # This rank has lent nothing, and zeros need no memory.
        return torch.zeros((), dtype=dtype, device=device).expand(shape)
    return adopt(storage, dtype, shape, device)


_apply_tie, _apply_borrow = applier(_Tie), applier(_Borrow)
