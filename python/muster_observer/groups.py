"""Tells libmuster of each process group as PyTorch makes it.

A process becomes a rank by making the default group. So launchers and DataLoader workers, which
have a rank's environment too, are left alone.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from muster_observer import native
from muster_observer.hooks import around, warn_once, when_imported

_C10D = "torch.distributed.distributed_c10d"
# Several kinds of group may have the same members, and then the group's description decides.
_KINDS = {
    "default_pg": "world",
    "CONTEXT_PARALLEL_GROUP": "cp",
    "DATA_PARALLEL_GROUP": "dp",
    "DATA_PARALLEL_GROUP_WITH_CP": "dp-cp",
    "EXPERT_DATA_PARALLEL_GROUP": "edp",
    "EXPERT_MODEL_PARALLEL_GROUP": "ep",
    "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "etp-ep",
    "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP": "etp-ep-pp",
    "EXPERT_TENSOR_PARALLEL_GROUP": "etp",
    "MODEL_PARALLEL_GROUP": "tp-pp",
    "PIPELINE_MODEL_PARALLEL_GROUP": "pp",
    "TENSOR_AND_CONTEXT_PARALLEL_GROUP": "tp-cp",
    "TENSOR_AND_DATA_PARALLEL_GROUP": "tp-dp",
    "TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP": "tp-dp-cp",
    "TENSOR_MODEL_PARALLEL_GROUP": "tp",
}
_MAX_HINT = 16

_known: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    when_imported(_C10D, _hook)


def _hook(c10d: Any) -> None:
    around(c10d, "_new_process_group_helper", before=_join, after=_add_new)
    # These make a group without that helper.
    for name in ("split_group", "shrink_group"):
        if hasattr(c10d, name):
            around(c10d, name, after=lambda *args, **kwargs: _add_all())
            if getattr(sys.modules["torch.distributed"], name, None) is not None:
                setattr(sys.modules["torch.distributed"], name, getattr(c10d, name))
    if c10d.is_initialized() and native.start(c10d.get_rank(), c10d.get_world_size()):
        _add_all()


def _join(size: int, rank: int, ranks: Sequence[int], backend: str, *_: Any, **__: Any) -> None:
    # Before the group is there, since NCCL may load the plugin while it is being made.
    is_throwaway = size == 1 and os.environ.get("WORLD_SIZE", "1") != "1"
    if not ranks and backend != "fake" and not is_throwaway:
        native.start(rank, size)


def _add_new(
    made: tuple[Any, Any], size: int, _: int, ranks: Sequence[int], *__: Any, **___: Any
) -> None:
    if hasattr(made[0], "_get_backend"):  # Or this rank is no member.
        _add(made[0], ranks or range(size))


def _add_all() -> None:
    for group, ranks in list(sys.modules[_C10D]._world.pg_group_ranks.items()):
        if hasattr(group, "_get_backend"):
            _add(group, sorted(ranks, key=ranks.get))


def _add(group: Any, ranks: Sequence[int]) -> None:
    if group in _known or not native.is_started():
        return
    _known.add(group)
    description = getattr(group, "group_desc", "").removesuffix("_GLOO").removeprefix("mesh_")
    hint = _KINDS.get(description, description if len(description) <= _MAX_HINT else "")
    backends = [group._get_backend(device) for device in group._device_types]
    if not backends:
        _step_aside(type(group).__name__, "it is written in Python")
    for backend in {id(each): each for each in backends}.values():
        name = backend.name().lower()
        if name != "gloo" and "nccl" not in name:
            _step_aside(name, "it is neither Gloo nor NCCL")
        elif problem := native.add_backend(backend, "nccl" in name, ranks, hint):
            _step_aside(name, problem)


def _step_aside(backend: str, why: str) -> None:
    version = sys.modules["torch"].__version__
    warn_once(f"the {backend} collectives of PyTorch {version} go unobserved: {why}")
