"""What it takes to balance a framework's experts module, which knows nothing of spare slots.

The module runs twice: as it is on its own experts' rows, and then with the borrowed weights in the
place of its own. So its own weights are never copied, and its state never changes.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from muster._tensors import FLOATS, check, describe, not_compiled
from muster.errors import ArgumentError
from muster.experts import ExpertParallel
from muster.plans import Plan


class Batch(NamedTuple):
    """The input of one run of the experts."""

    rows: Tensor
    counts: Tensor  # Each expert's rows, on the device.


class Received(NamedTuple):
    own: Batch
    spare: Batch | None  # None if this rank has borrowed nothing.
    row_weights: Tensor
    plan: Plan


@not_compiled
def dispatch(
    layer: ExpertParallel, tokens: Tensor, ids: Tensor, weights: Tensor, lend: Mapping[str, Tensor]
) -> Received:
    """`lend` has the weights of this rank's experts by name, if the layer has spare slots."""
    if not lend:
        rows, row_weights, plan = layer.dispatch(tokens, ids, weights)
        return Received(Batch(rows, plan.device_rows_per_expert), None, row_weights, plan)
    for name, weight in lend.items():
        _check_lendable(name, weight, tokens.device)
    rows, row_weights, plan = layer.dispatch(tokens, ids, weights, lend=tuple(lend.values()))
    own_counts, spare_counts = plan.device_rows_per_expert.tensor_split([layer.num_local_experts])
    num_spare_rows = sum(plan.rows_per_expert.tolist()[layer.num_local_experts :])
    if num_spare_rows == 0:
        return Received(Batch(rows, own_counts), None, row_weights, plan)
    own, spare = rows.split([plan.num_rows - num_spare_rows, num_spare_rows])
    return Received(Batch(own, own_counts), Batch(spare, spare_counts), row_weights, plan)


@contextmanager
def substituted(module: nn.Module, values: Mapping[str, object]) -> Iterator[None]:
    """Replaces parameters, submodules or plain attributes for a while, by their dotted names."""
    with ExitStack() as restore:
        for path, value in values.items():
            prefix, _, name = path.rpartition(".")
            owner = module.get_submodule(prefix)
            tables: list[dict[str, Any]] = [owner._parameters, owner._modules, vars(owner)]
            table = next(each for each in tables if name in each)
            restore.callback(table.update, {name: table[name]})
            table[name] = value
        yield


def refusal(what: str) -> ArgumentError:
    return ArgumentError(f"spare_experts does not support {what}")


def _check_lendable(name: str, weight: Tensor, device: torch.device) -> None:
    check(name, weight, device)
    if weight.requires_grad and torch.is_grad_enabled() and weight.dtype not in FLOATS:
        raise refusal(f"training {name}, which is {describe(weight)}; freeze the experts")
