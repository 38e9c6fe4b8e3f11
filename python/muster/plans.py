"""What a dispatch returns beside its tensors."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from muster import _core
from muster._groups import Group
from muster._tensors import adopt, not_compiled

SCALE_BLOCK = 128


class Routing(NamedTuple):
    """All that a backward pass needs of a plan. It holds no graph, so a graph may hold it."""

    layer: _core.ExpertParallel
    core: _core.Plan
    group: Group
    dtype: torch.dtype
    num_tokens: int
    hidden: int
    top_k: int
    num_rows: int

    def tokens(self, storage: torch.UntypedStorage | None) -> Tensor:
        return adopt(storage, self.dtype, (self.num_tokens, self.hidden), self.group.device)


@dataclass
class EdgeState:
    backward_pass: int  # The one in which its call was recomputed, or -1.
    is_combined: bool = False
    is_spent: bool = False  # Its call's backward has run.

    @property
    def is_waiting(self) -> bool:
        return not (self.is_combined or self.is_spent)


class Plan:
    """The routing of one dispatch, for its combine and for replays. Any number can be alive.

    Attributes:
        num_tokens: T.
        num_rows: S, which in static mode is the capacity.
        rows_per_expert: int64 [local experts + spare slots], padding included. On the CPU in eager
            mode.
        device_rows_per_expert: The same on the device, in both modes.
        num_dropped: In static mode, int64 [2] on the device: the rows that had no room on this
            rank or on their way from it, and this rank's bad ids.
        experts: int64 on the CPU: the expert of each of those blocks, or -1 for a spare slot that
            is not in use. Those come last.
        num_loans: In the whole group. If it is 0, all ranks may leave out `borrow`.
        lent: The places, among this rank's experts, of those that it has lent. `borrow` reads no
            others.
        borrowed: What `borrow` would return for this dispatch's `lend`.
    """

    def __init__(self, routing: Routing) -> None:
        self.num_tokens = routing.num_tokens
        self.num_rows = routing.num_rows
        self.borrowed: Any = ()
        self._routing = routing
        self._edges: list[tuple[Tensor, EdgeState]] = []  # See _autograd.py.
        self._borrow_edges: list[tuple[Tensor, EdgeState]] = []

    @property
    @not_compiled
    def num_loans(self) -> int:
        return self._routing.core.num_loans

    @property
    @not_compiled
    def lent(self) -> list[int]:
        return self._routing.core.lent

    @cached_property
    @not_compiled
    def experts(self) -> Tensor:
        return torch.tensor(self._routing.core.experts, device="cpu")

    @cached_property
    @not_compiled
    def rows_per_expert(self) -> Tensor:
        if self.num_dropped is not None:
            return self.device_rows_per_expert
        return torch.tensor(self._routing.core.rows_per_expert, device="cpu")

    @cached_property
    @not_compiled
    def device_rows_per_expert(self) -> Tensor:
        routing, is_static = self._routing, self.num_dropped is not None
        if not is_static and not routing.group.on_gpu:
            return self.rows_per_expert
        shape = (routing.layer.num_local_experts + routing.layer.spare_experts,)
        device = routing.group.device
        counts = adopt(routing.core.device_rows_per_expert, torch.int64, shape, device)
        return counts if is_static else counts.clone()  # Or it would keep all of the plan's memory.

    @cached_property
    @not_compiled
    def num_dropped(self) -> Tensor | None:
        storage = self._routing.core.num_dropped
        device = self._routing.group.device
        return None if storage is None else adopt(storage, torch.int64, (2,), device)

    def _for_replay(self) -> "Plan":
        """The same routing, with edges of its own. What has been borrowed still serves."""
        plan = copy.copy(self)
        plan._edges, plan.borrowed = [], ()
        return plan

    def __deepcopy__(self, memo: object) -> "Plan":
        return self

    def __repr__(self) -> str:
        return f"Plan(num_tokens={self.num_tokens}, num_rows={self.num_rows})"


class Fp8Rows(NamedTuple):
    """Rows that were dispatched as FP8. An element is its value times its block's scale.

    Attributes:
        values: float8_e4m3fn [S, H].
        scales: fp32 [S, ceil(H / 128)].
        proxy: Stands for the rows in autograd, which would round a gradient of `values` to FP8. It
            is [S, H] in the tokens' type, and holds no data. Pass it to an FP8 matmul's own
            autograd Function, and return the rows' gradient for it.
    """

    values: Tensor
    scales: Tensor
    proxy: Tensor

    def dequantize(self) -> Tensor:
        """The rows in the tokens' type. Gradients pass straight through."""
        rows: Tensor = _Dequantize.apply(*self)
        return rows


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, scales: Tensor, proxy: Tensor) -> Tensor:
        factors = scales.repeat_interleave(SCALE_BLOCK, dim=1)[:, : values.shape[1]]
        return (values.float() * factors).to(proxy.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, gradient
