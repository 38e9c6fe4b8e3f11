"""libmuster, as python/binding exposes it. Every argument is positional."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from torch import UntypedStorage

from muster._stores import TorchStore

_State = TypeVar("_State")
_Input: TypeAlias = object  # The DLPack capsule of a contiguous tensor on the group's device.
_Output: TypeAlias = UntypedStorage | None  # None has no elements.
# Rows, their weights, their scales, and the borrowed weights.
_Dispatched: TypeAlias = tuple[_Output, _Output, _Output, list[_Output], Plan]

class Call:
    is_made: bool
    def __init__(
        self,
        group: Group,
        new_storage: Callable[[int], UntypedStorage],
        stream: int,
        profile: bool,
        is_recomputed: bool,
        /,
    ) -> None: ...

class Group:
    name: str
    rank: int
    ranks: list[int]
    def check(self) -> None: ...
    def refuse(self, problem: str, may_retry: bool, /) -> None: ...
    def allocate(self, num_bytes: int, /) -> object: ...  # A DLPack capsule.
    def abort(self, cause: str, /) -> None: ...

def connect(
    store: TorchStore,
    name: str,
    ranks: list[int],
    rank: int,
    gpu: int | None,
    address: str,
    session: Session | None,
    /,
) -> Group: ...

class Region:
    def end(self) -> None: ...

class Phase:
    def end(self) -> None: ...

class Session:
    rank: int
    world_size: int
    local_rank: int
    gpu: int | None
    completed_steps: int
    def __init__(self, groups: Sequence[str], /) -> None: ...
    def group_ranks(self, name: str, /) -> list[int]: ...
    def list_groups(self, name: str, /) -> list[list[int]]: ...
    def group(self, name: str, /) -> Group: ...
    def timed(
        self, name: str, nbytes: int, label: str, group: Group | None, stream: int, profile: bool, /
    ) -> Region: ...
    def phase(self, name: str, /) -> Phase: ...
    def report_experts(self, layer: str, counts: list[int], dropped: int, /) -> None: ...
    def report_expert_tensors(
        self, layer: str, counts: _Input, dropped: _Input | None, stream: int, /
    ) -> None: ...
    def snapshot(
        self, buffers: list[memoryview], parts: list[tuple[int, int, int]], stream: int, /
    ) -> None: ...  # A part is an address, its bytes, and a SnapshotPart::Kind.
    def restore(self, read: Callable[[list[memoryview]], _State], /) -> _State | None: ...
    def before_update(self, stream: int, /) -> None: ...
    def withdraw_snapshot(self) -> None: ...
    def step_to(self, completed_steps: int, stream: int, /) -> None: ...
    def check(self) -> None: ...
    def flush(self) -> None: ...

class Plan:
    num_rows: int
    rows_per_expert: list[int]
    device_rows_per_expert: _Output
    num_dropped: _Output
    experts: list[int]
    num_loans: int
    lent: list[int]

class StartedDispatch:
    def wait(self) -> _Dispatched: ...

class StartedCombine:
    def wait(self) -> _Output: ...

class StartedDispatchBackward:
    def wait(self) -> tuple[_Output, _Output]: ...

class StartedCombineBackward:
    def wait(self) -> tuple[_Output, _Output]: ...

class StartedBorrow:
    def wait(self) -> list[_Output]: ...

class ExpertParallel:
    transport: str
    num_local_experts: int
    first_local_expert: int
    spare_experts: int
    def __init__(
        self,
        group: Group,
        num_experts: int,
        alignment: int,
        name: str,
        max_tokens: int,
        capacity: int,
        drop: bool,
        fp8: bool,
        nccl_ep: bool,
        shape: tuple[_Input, int, int] | None,
        handles_etp: bool,
        pair_capacity: int,
        transport: str,
        overlap_sms: int,
        spare_experts: int,
        loan_cost: tuple[int, int] | None,
        call: Call,
        /,
    ) -> None: ...
    def dispatch(
        self,
        tokens: _Input,
        route: Plan | _Input,
        weights: _Input,
        lend: list[_Input],
        call: Call,
        /,
    ) -> _Dispatched: ...
    def start_dispatch(
        self,
        tokens: _Input,
        route: Plan | _Input,
        weights: _Input,
        lend: list[_Input],
        call: Call,
        /,
    ) -> StartedDispatch: ...
    def refuse_dispatch(self, problem: str, call: Call, /) -> None: ...
    def combine(
        self, rows: _Input, plan: Plan, weights: _Input | None, call: Call, /
    ) -> _Output: ...
    def start_combine(
        self, rows: _Input, plan: Plan, weights: _Input | None, call: Call, /
    ) -> StartedCombine: ...
    def dispatch_backward(
        self, of_rows: _Input, plan: Plan, of_weights: _Input | None, call: Call, /
    ) -> tuple[_Output, _Output]: ...
    def combine_backward(
        self,
        of_tokens: _Input,
        rows: _Input | None,
        plan: Plan,
        weights: _Input | None,
        call: Call,
        /,
    ) -> tuple[_Output, _Output]: ...
    def start_dispatch_backward(
        self, of_rows: _Input, plan: Plan, of_weights: _Input | None, call: Call, /
    ) -> StartedDispatchBackward: ...
    def start_combine_backward(
        self,
        of_tokens: _Input,
        rows: _Input | None,
        plan: Plan,
        weights: _Input | None,
        call: Call,
        /,
    ) -> StartedCombineBackward: ...
    def borrow(self, own: list[_Input], plan: Plan, call: Call, /) -> list[_Output]: ...
    def start_borrow(self, own: list[_Input], plan: Plan, call: Call, /) -> StartedBorrow: ...
    def borrow_backward(
        self, gradients: list[_Input], plan: Plan, call: Call, /
    ) -> list[_Output]: ...
    def start_borrow_backward(
        self, gradients: list[_Input], plan: Plan, call: Call, /
    ) -> StartedBorrow: ...

class Loss:
    value: _Output
    def backward(self, upstream: _Input, call: Call, /) -> _Output: ...

def aggregate_loss(
    group: Group,
    local_mean: _Input,
    num_tokens: int | _Input,
    mean: bool,
    report: bool,
    call: Call,
    /,
) -> Loss: ...
def aggregate_token_losses(
    group: Group, losses: _Input, mask: _Input, mean: bool, report: bool, call: Call, /
) -> Loss: ...

class LossAccumulator:
    def __init__(
        self, group: Group, num_tokens: int | _Input, mean: bool, report: bool, call: Call, /
    ) -> None: ...
    def add(self, losses: _Input, mask: _Input, repeated: bool, call: Call, /) -> Loss: ...
    def value(self, call: Call, /) -> _Output: ...
    def check_count(self, call: Call, /) -> None: ...
