"""Starts the observer by hand, in a job that was started without it."""

import os
from pathlib import Path

import muster_observer
from muster_observer.steps import SOURCES

from muster import _core
from muster.errors import ArgumentError, StateError


def observe_torch(step_on: str | None = None) -> None:
    """Has PyTorch's collectives, steps and layout observed from now on, as `--observe` does.

    Groups that exist are included, but NCCL's device times need the call to come before their first
    use. `step_on` is as the flag.
    """
    if step_on not in (None, "auto", "none", *SOURCES):
        raise ArgumentError(
            f"step_on is {step_on!r}, not auto, none or one of {', '.join(SOURCES)}"
        )
    if "MUSTER_AGENT" not in os.environ:
        raise StateError(
            "there is no job to report to: start this under `muster run` or `muster exec`"
        )
    plugin = Path(_core.__file__).with_name("lib") / "libnccl-profiler-muster.so"
    os.environ.setdefault("NCCL_PROFILER_PLUGIN", str(plugin))
    muster_observer.install(step_on)
