"""Sends tokens to their experts and brings the results back.

T is this rank's number of tokens, H the hidden size, K the experts per token, and S the number of
rows that this rank's experts receive. T and S differ between ranks, and either may be 0.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import torch
from torch import Tensor

from muster import _core
from muster._arguments import choice, integer, text
from muster._autograd import Handover, attach_combine, attach_dispatch
from muster._borrowing import (
    Weights,
    adopt_borrowed,
    attach_borrow,
    check_weights,
    export_weights,
    tie,
)
from muster._groups import GroupLike, resolve
from muster._lending import Loan
from muster._tensors import FLOATS, INTEGERS, check, export, export_optional, not_compiled
from muster.errors import ArgumentError
from muster.pending import Pending
from muster.plans import Plan, Routing

# The rows are a Tensor, or with fp8=True, Fp8Rows.
Dispatched: TypeAlias = tuple[Tensor | Any, Tensor, Plan]


class TokenShape(NamedTuple):
    hidden: int
    top_k: int
    dtype: torch.dtype = torch.bfloat16


class ExpertParallel:
    """One MoE layer's traffic. Every method is collective, on ranks with no tokens too.

    Member r of the group owns the r-th share of the experts. A deep copy is the same layer.
    """

    @not_compiled
    def __init__(
        self,
        num_experts: int,
        group: GroupLike = "ep",
        *,
        name: str = "",
        alignment: int = 1,
        max_tokens: int | None = None,
        capacity: int | None = None,
        overflow: Literal["raise", "drop"] = "raise",
        fp8: bool = False,
        engine: Literal["muster", "nccl_ep"] = "muster",
        shape: TokenShape | None = None,
        handles_etp: bool = False,
        pair_capacity: int | None = None,
        transport: Literal["auto", "peer", "network"] = "auto",
        overlap_sms: int = 32,
        spare_experts: int = 0,
        loan_cost: int | tuple[int, int] | None = None,
    ) -> None:
        """All but `name` and `overlap_sms` must be the same on every rank.

        Args:
            name: The layer's label in profiling, and its name in `muster experts`.
            alignment: Pads each expert's rows to a multiple, with zero rows of weight 0.
            max_tokens: The most T. With `capacity` it chooses static mode, which never waits for
                the device and can be captured in a CUDA graph.
            capacity: S in static mode. Unused rows are zero.
            overflow: Whether rows past the capacity, and bad ids, make a later step raise.
            fp8: Dispatch `Fp8Rows`. Combine and backward keep the tokens' type.
            engine: "nccl_ep" is NVIDIA's library, and needs `max_tokens` and `shape`.
            shape: What every dispatch is checked against.
            handles_etp: You share rows and results among the ranks that hold parts of one expert.
                Without it, group "ep" of a job whose etp is above 1 is refused.
            pair_capacity: In static mode, the most tokens that a rank sends to any other one.
            transport: How the ranks of one host reach each other. The attribute of this name says
                which way this rank has taken.
            overlap_sms: The most SMs that each of Muster's kernels takes in a started call, or 0
                for all of them.
            spare_experts: Slots on each rank for copies of other ranks' experts, with which each
                dispatch evens out the rows. Run them with the weights that `borrow` returns.
            loan_cost: What lending an expert costs, as the number of rows that take as long, or
                that inside a host and that between hosts. By default an estimate for the device.
        """
        self._group = resolve(group)
        self._fp8 = bool(fp8)
        with self._group.collective() as call:
            self._core = _core.ExpertParallel(
                self._group.core,
                integer("num_experts", num_experts, 1, bits=31),
                integer("alignment", alignment, 1, bits=31),
                text("name", name),
                0 if max_tokens is None else integer("max_tokens", max_tokens, 1),
                0 if capacity is None else integer("capacity", capacity, 1),
                choice("overflow", overflow, "raise", "drop") == "drop",
                self._fp8,
                choice("engine", engine, "muster", "nccl_ep") == "nccl_ep",
                _export_shape(shape),
                bool(handles_etp),
                0 if pair_capacity is None else integer("pair_capacity", pair_capacity, 1),
                choice("transport", transport, "auto", "peer", "network"),
                integer("overlap_sms", overlap_sms, bits=31),
                integer("spare_experts", spare_experts, bits=16),
                _export_cost(loan_cost),
                call,
            )
        self._is_static = capacity is not None
        self.num_experts = int(num_experts)
        self.num_local_experts = self._core.num_local_experts
        self.first_local_expert = self._core.first_local_expert
        self.spare_experts = self._core.spare_experts
        self.transport = self._core.transport

    @not_compiled
    def dispatch(
        self,
        tokens: Tensor,
        expert_ids: Tensor | None,
        weights: Tensor,
        plan: Plan | None = None,
        *,
        lend: Weights = (),
        profile: bool = False,
    ) -> Dispatched:
        """Returns rows [S, H], their fp32 weights [S], and the plan.

        `tokens` is [T, H], and `expert_ids` and `weights` are [T, K]. Id -1 skips its slot. Rows
        are ordered by local expert, source rank, token and slot. With `plan`, it routes as that
        dispatch did, reads no ids and exchanges no counts. Give combine the plan that it returns.
        With `lend` it is a `borrow` too, whose weights travel at the same time as the rows, and
        are then in `plan.borrowed`.
        """
        with self._group.collective(profile, has_plan=plan is not None) as call:
            own = self._admit(tokens, expert_ids, weights, plan, lend, call)
            route = _route(expert_ids, plan)
            outputs = self._core.dispatch(
                export(tokens), route, export(weights.float()), export_weights(own), call
            )
        return self._receive(outputs, tokens, weights, plan, lend, own)

    @not_compiled
    def combine(
        self, rows: Tensor, plan: Plan, weights: Tensor | None = None, *, profile: bool = False
    ) -> Tensor:
        """Returns [T, H]: the sum of each token's rows [S, H], times `weights` [S] if given."""
        with self._group.collective(profile, has_plan=True) as call:
            rows, weights = self._check_rows(rows, plan, weights)
            output = self._core.combine(
                export(rows), plan._routing.core, export_optional(weights), call
            )
        return attach_combine(plan, rows, weights, output)

    @overload
    def borrow(self, own: Tensor, plan: Plan, *, profile: bool = False) -> Tensor: ...
    @overload
    def borrow(
        self, own: Sequence[Tensor], plan: Plan, *, profile: bool = False
    ) -> tuple[Tensor, ...]: ...
    @not_compiled
    def borrow(
        self, own: Weights, plan: Plan, *, profile: bool = False
    ) -> Tensor | tuple[Tensor, ...]:
        """Returns the weights of the experts in this rank's spare slots, and zeros in unused ones.

        `own` is [local experts, ...], and the result is [spare_experts, ...]. Several such tensors
        travel together. The backward pass adds each borrower's gradient to the owner's. Call it
        before the plan's combine, which sees to it that every rank runs that pass.
        """
        with self._group.collective(profile, has_plan=True) as call:
            routing, weights = self._routing_of(plan), self._check_weights("own", own)
            outputs = self._core.borrow(export_weights(weights), routing.core, call)
        return _like(own, attach_borrow([plan], routing, tie(weights, plan), outputs))

    @not_compiled
    def start_dispatch(
        self,
        tokens: Tensor,
        expert_ids: Tensor | None,
        weights: Tensor,
        plan: Plan | None = None,
        *,
        lend: Weights = (),
        profile: bool = False,
    ) -> Pending[Dispatched]:
        """As `dispatch`, beside the caller's other work. Wait in the same order on every rank.

        Its backward pass runs beside that of the work between this call and the wait.
        """
        loan = Loan()
        with self._group.collective(profile, has_plan=plan is not None) as call:
            own = self._admit(tokens, expert_ids, weights, plan, lend, call)
            tokens, weights = loan.lend("tokens", tokens), loan.lend("weights", weights)
            if plan is None and expert_ids is not None:
                expert_ids = loan.lend("expert_ids", expert_ids)
            own = [loan.lend(f"lend[{index}]", each) for index, each in enumerate(own)]
            route = _route(expert_ids, plan)
            started = self._core.start_dispatch(
                export(tokens), route, export(weights.float()), export_weights(own), call
            )
        later = Handover.after(self._group.device, tokens, weights)
        return Pending(
            self._group,
            loan,
            lambda: self._receive(started.wait(), tokens, weights, plan, lend, own, later),
        )

    @not_compiled
    def start_combine(
        self, rows: Tensor, plan: Plan, weights: Tensor | None = None, *, profile: bool = False
    ) -> Pending[Tensor]:
        """As `combine`, beside the caller's other work."""
        loan = Loan()
        with self._group.collective(profile, has_plan=True) as call:
            rows, weights = self._check_rows(rows, plan, weights)
            rows = loan.lend("rows", rows)
            weights = None if weights is None else loan.lend("weights", weights)
            started = self._core.start_combine(
                export(rows), plan._routing.core, export_optional(weights), call
            )
        later = Handover.after(self._group.device, rows, weights)
        return Pending(
            self._group, loan, lambda: attach_combine(plan, rows, weights, started.wait(), later)
        )

    @not_compiled
    def start_borrow(self, own: Weights, plan: Plan, *, profile: bool = False) -> Pending[Any]:
        """As `borrow`, beside the caller's other work, such as running its own experts."""
        loan = Loan()
        with self._group.collective(profile, has_plan=True) as call:
            routing, weights = self._routing_of(plan), self._check_weights("own", own)
            weights = [loan.lend(f"own[{index}]", each) for index, each in enumerate(weights)]
            started = self._core.start_borrow(export_weights(weights), routing.core, call)
        later = Handover.after(self._group.device, *tie(weights, plan))
        return Pending(
            self._group,
            loan,
            lambda: _like(own, attach_borrow([plan], routing, weights, started.wait(), later)),
        )

    @not_compiled
    def check(self) -> None:
        """Raises what the device has found wrong since the last check. Not collective.

        In a job, `Session.step` does this. Outside one, each static dispatch does it first.
        """
        self._group.core.check()

    def __deepcopy__(self, memo: object) -> "ExpertParallel":
        return self

    def _admit(
        self,
        tokens: Tensor,
        expert_ids: Tensor | None,
        weights: Tensor,
        plan: Plan | None,
        lend: Weights,
        call: _core.Call,
    ) -> list[Tensor]:
        """Raises if a dispatch is not to be made. Returns the weights that it lends."""
        if self._is_static:
            self._group.raise_unasked()
        try:
            self._check_tokens(tokens, expert_ids, weights, plan)
            return self._check_weights("lend", lend)
        except ArgumentError as error:
            if plan is None and not self._is_static:  # The counts carry it to every member.
                self._core.refuse_dispatch(str(error), call)
            raise

    def _receive(
        self,
        outputs: Any,
        tokens: Tensor,
        weights: Tensor,
        plan: Plan | None,
        lend: Weights,
        own: list[Tensor],
        handover: Handover | None = None,
    ) -> Dispatched:
        *storages, borrowed, core = outputs
        if plan is None:
            num_tokens, hidden = tokens.shape
            sizes = num_tokens, hidden, weights.shape[1], core.num_rows
            plan = Plan(Routing(self._core, core, self._group, tokens.dtype, *sizes))
            source = plan
        else:
            source, plan = plan, plan._for_replay()
        plans = {plan, source}
        rows = attach_dispatch(plans, tokens, weights, tuple(storages), self._fp8, handover)
        if own and plan.num_loans > 0:
            copies = attach_borrow(plans, plan._routing, tie(own, plan), borrowed)
        else:  # No rank has anything to return.
            copies = tuple(adopt_borrowed(plan._routing, own, borrowed))
        plan.borrowed = _like(lend, copies)
        return *rows, plan

    def _check_weights(self, name: str, weights: Weights) -> list[Tensor]:
        return check_weights(name, weights, self.num_local_experts, self._group.device)

    def _check_tokens(
        self, tokens: Tensor, expert_ids: Tensor | None, weights: Tensor, plan: Plan | None
    ) -> None:
        device = self._group.device
        if plan is not None:
            routing = self._routing_of(plan)
            count = len(check("tokens", tokens, device, shape=("T", "H")))
            if count != routing.num_tokens:
                raise ArgumentError(
                    f"tokens has {count} tokens but its plan was made for {routing.num_tokens}"
                )
            check("tokens", tokens, device, [routing.dtype], (routing.num_tokens, routing.hidden))
            check("weights", weights, device, FLOATS, (routing.num_tokens, routing.top_k))
            return
        check("tokens", tokens, device, FLOATS, ("T", "H"))
        ids = check("expert_ids", expert_ids, device, INTEGERS, (tokens.shape[0], "K"))
        check("weights", weights, device, FLOATS, ids.shape)

    def _check_rows(
        self, rows: Tensor, plan: Plan, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns them in the types that libmuster takes."""
        routing, device = self._routing_of(plan), self._group.device
        # Experts with no rows return all sorts of empty tensor, and under autocast another type.
        if routing.num_rows > 0 or check("rows", rows, device).numel() > 0:
            is_other = getattr(rows, "dtype", None) is not routing.dtype
            may_differ = is_other and torch.is_autocast_enabled(device.type)
            dtypes = FLOATS if may_differ else (routing.dtype,)
            name = "rows, with those of the spare slots," if self.spare_experts else "rows"
            check(name, rows, device, dtypes, (routing.num_rows, routing.hidden))
        if weights is not None:
            weights = check("weights", weights, device, FLOATS, (routing.num_rows,)).float()
        return rows if rows.dtype is routing.dtype else rows.to(routing.dtype), weights

    def _routing_of(self, plan: object) -> Routing:
        if not isinstance(plan, Plan) or plan._routing.layer is not self._core:
            raise ArgumentError("plan does not come from this ExpertParallel's dispatch")
        return plan._routing


def _route(expert_ids: Tensor | None, plan: Plan | None) -> object:
    """What libmuster routes by."""
    return export_optional(expert_ids) if plan is None else plan._routing.core


def _like(own: Weights, borrowed: tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
    return borrowed[0] if isinstance(own, Tensor) else borrowed


def _export_cost(cost: int | tuple[int, int] | None) -> tuple[int, int] | None:
    if cost is None:
        return None
    pair = cost if isinstance(cost, tuple | list) else (cost, cost)
    if len(pair) != 2:
        raise ArgumentError(f"loan_cost is {cost!r} but must be an integer, or a pair of them")
    return integer("loan_cost", pair[0], bits=30), integer("loan_cost", pair[1], bits=30)


def _export_shape(shape: TokenShape | None) -> tuple[object, int, int] | None:
    if shape is None:
        return None
    if not isinstance(shape, TokenShape) or shape.dtype not in FLOATS:
        raise ArgumentError(f"shape is {shape!r} but must be a TokenShape of bf16, fp16 or fp32")
    return (
        export(torch.empty(0, dtype=shape.dtype, device="cpu")),
        integer("shape.hidden", shape.hidden, 1),
        integer("shape.top_k", shape.top_k, 1, bits=31),
    )
