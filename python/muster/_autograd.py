"""Puts the results of dispatch and combine into autograd's graph.

Both backward passes are collective, so every rank must run them, whatever its own graph is like:

- Each Function takes an empty tensor that requires grad, in case no other input on this rank does.
- Combine takes edges from its plan's dispatches and borrows, in case the experts ignored their
  (empty) rows or the borrowed weights.
- Each saves a tensor, and unpacks it first. Under checkpointing, every rank then repeats the
  forward pass at the same point, and up to the same point.

A started call has two nodes, one from its start and one from its wait. Autograd runs later nodes
first. So the backward call starts at the second, and is waited for at the first, once the work that
was between them has had its own backward pass.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import once_differentiable

from muster._lending import Loan
from muster._tensors import adopt, applier, backward_pass, export, export_optional, not_compiled
from muster.pending import Pending
from muster.plans import SCALE_BLOCK, EdgeState, Fp8Rows, Plan, Routing

_Output = UntypedStorage | None
Gradients = tuple[Tensor | None, ...]  # Of a call's inputs.
_MAX_WAITING_EDGES = 8  # Each keeps a graph alive, and a plan may be replayed without end.


class Handover(NamedTuple):
    """Ties the node of a wait to that of its start."""

    handle: Tensor  # The first node's output, which stands for the call's inputs.
    started: list[Pending[Gradients]]  # The backward call, while it is under way.

    @staticmethod
    def after(device: torch.device, *inputs: Tensor | None) -> "Handover | None":
        """For a call that has just been started on these inputs."""
        if not torch.is_grad_enabled():
            return None
        started: list[Pending[Gradients]] = []
        anchor = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        return Handover(_Start.apply(anchor, started, *inputs), started)


def attach_dispatch(
    plans: set[Plan],
    tokens: Tensor,
    weights: Tensor,
    outputs: tuple[_Output, _Output, _Output],
    fp8: bool,
    handover: Handover | None,
) -> tuple[Tensor | Fp8Rows, Tensor]:
    """`plans` are the one that the dispatch returns, and the one that it replays."""
    routing, (of_rows, of_weights, of_scales) = next(iter(plans))._routing, outputs
    state = EdgeState(backward_pass())
    anchor, started = handover or (anchor_for(routing), None)
    inputs = (tokens, weights) if handover is None else (None, None)
    rows, row_weights, edge = _apply_dispatch(
        *inputs, anchor, routing, (of_rows, of_weights), fp8, state, started
    )
    for plan in plans if edge.requires_grad else ():
        # A combine that follows is this dispatch's, and no longer an earlier combined one's.
        waiting = [each for each in plan._edges if each[1].is_waiting]
        plan._edges = [*waiting[-_MAX_WAITING_EDGES:], (edge, state)]
    if fp8:
        device, num_blocks = routing.group.device, math.ceil(routing.hidden / SCALE_BLOCK)
        values = adopt(of_rows, torch.float8_e4m3fn, rows.shape, device)
        scales = adopt(of_scales, torch.float32, (routing.num_rows, num_blocks), device)
        rows = Fp8Rows(values, scales, rows)
    return rows, row_weights


def attach_combine(
    plan: Plan,
    rows: Tensor,
    weights: Tensor | None,
    output: _Output,
    handover: Handover | None = None,
) -> Tensor:
    edges, started = [], None
    if handover is not None:
        rows, weights = rows.detach(), None if weights is None else weights.detach()
        edges, started = [handover.handle], handover.started
    for edge, state in plan._edges + plan._borrow_edges if torch.is_grad_enabled() else ():
        # A reentrant checkpoint's inner backward must not leave its own graph.
        if not state.is_spent and state.backward_pass == backward_pass():
            edges.append(edge)
            state.is_combined = True
    edges = edges or [anchor_for(plan._routing)]
    tokens: Tensor = _apply_combine(rows, weights, plan._routing, output, started, *edges)
    return tokens


def anchor_for(routing: Routing) -> Tensor:
    return routing.group.nothing.detach().requires_grad_(torch.is_grad_enabled())


def go_back(
    ctx: Any,
    at_once: Callable[..., Any],
    start: Callable[..., Any],
    arguments: tuple[object, ...],
    finish: Callable[[Any], Gradients],
) -> Gradients | None:
    """Makes a backward call. If its forward call was started, it starts it and returns None."""
    routing: Routing = ctx.routing
    with routing.group.collective(has_plan=True) as call:
        make = at_once if ctx.started is None else start
        outcome = make(*arguments, call)
    if ctx.started is None:
        return finish(outcome)
    ctx.started[:] = [Pending(routing.group, Loan(), lambda: finish(outcome.wait()))]
    return None


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, started: list[Pending[Gradients]], *_inputs: Tensor | None
    ) -> Tensor:
        ctx.started = started
        return torch.empty_like(anchor)

    @staticmethod
    @not_compiled
    @once_differentiable
    def backward(ctx: Any, _of_handle: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.started.pop().wait()


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor | None,
        weights: Tensor | None,
        anchor: Tensor,
        routing: Routing,
        outputs: tuple[_Output, _Output],
        fp8: bool,
        state: EdgeState,
        started: list[Pending[Gradients]] | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.routing, ctx.state, ctx.started = routing, state, started
        ctx.save_for_backward(routing.group.nothing)
        ctx.set_materialize_grads(False)
        device, shape = routing.group.device, (routing.num_rows, routing.hidden)
        if fp8:
            rows = torch.empty_strided(shape, (0, 0), dtype=routing.dtype, device=device)
        else:
            rows = adopt(outputs[0], routing.dtype, shape, device)
        return (
            rows,
            adopt(outputs[1], torch.float32, shape[:1], device),
            routing.group.nothing.detach(),
        )

    @staticmethod
    @not_compiled
    @once_differentiable
    def backward(
        ctx: Any, of_rows: Tensor | None, of_weights: Tensor | None, _of_edge: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (empty,) = ctx.saved_tensors
        ctx.state.is_spent = True
        routing: Routing = ctx.routing
        device = routing.group.device
        if of_rows is None:
            of_rows = torch.zeros(
                routing.num_rows, routing.hidden, dtype=routing.dtype, device=device
            )

        def finish(outputs: tuple[_Output, _Output]) -> Gradients:
            slots = (routing.num_tokens, routing.top_k)
            return routing.tokens(outputs[0]), adopt(outputs[1], torch.float32, slots, device)

        calls = routing.layer.dispatch_backward, routing.layer.start_dispatch_backward
        arguments = export(of_rows), routing.core, export_optional(of_weights)
        gradients = go_back(ctx, *calls, arguments, finish) or (None, None)
        return *gradients, empty, None, None, None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor | None,
        routing: Routing,
        output: _Output,
        started: list[Pending[Gradients]] | None,
        *edges: Tensor,
    ) -> Tensor:
        ctx.routing, ctx.rows_shape, ctx.num_edges = routing, rows.shape, len(edges)
        ctx.started = started
        # Only the weights' gradient needs the rows.
        ctx.save_for_backward(routing.group.nothing, None if weights is None else rows, weights)
        return routing.tokens(output)

    @staticmethod
    @not_compiled
    @once_differentiable
    def backward(ctx: Any, of_tokens: Tensor) -> tuple[Tensor | None, ...]:
        empty, rows, weights = ctx.saved_tensors
        routing: Routing = ctx.routing
        device, shape, is_weighted = routing.group.device, ctx.rows_shape, weights is not None

        def finish(outputs: tuple[_Output, _Output]) -> Gradients:
            of_rows = adopt(outputs[0], routing.dtype, shape, device)
            if not is_weighted:
                return of_rows, None
            return of_rows, adopt(outputs[1], torch.float32, (routing.num_rows,), device)

        calls = routing.layer.combine_backward, routing.layer.start_combine_backward
        arguments = export(of_tokens), export_optional(rows), routing.core, export_optional(weights)
        gradients = go_back(ctx, *calls, arguments, finish) or (None, None)
        return *gradients, None, None, None, *[empty] * ctx.num_edges


_apply_dispatch, _apply_combine = applier(_Dispatch), applier(_Combine)
