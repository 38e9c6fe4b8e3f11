"""Turns the steps of a trainer's engines and optimizers into its iterations."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from muster_observer import native

# Each may run the later ones inside its own iteration.
SOURCES = ("transformers", "deepspeed", "megatron", "optimizer")


class Steps:
    """An iteration may step several optimizers, and ends with the one that was seen last."""

    def __init__(self, only: str, end_step: Callable[[int], None] = native.end_step) -> None:
        self.only = only
        self._end_step = end_step
        self._completed = 0
        self._source = SOURCES[-1]
        self._counts: dict[int, int] = {}  # By id: the iterations that each has been through.
        self._last: int | None = None

    def expect(self, source: str) -> None:
        """`source` is in use, so those that run inside it count no longer."""
        if SOURCES.index(source) < SOURCES.index(self._source):
            self._source = source

    def on_step(self, source: str, stepper: object, own_count: int = 0) -> None:
        """`own_count` is the trainer's number of completed steps, if it keeps one."""
        if source != (self._source if self.only == "auto" else self.only):
            return
        key = id(stepper)
        if key in self._counts:
            count = max(self._counts[key] + 1, self._completed, own_count)
        else:
            # A newcomer belongs to the iteration that has just been counted, unless it is alone.
            count = max(self._completed + (self._last not in self._counts), own_count)
            self._last = key
            weakref.finalize(stepper, self._counts.pop, key, None).atexit = False
        self._counts[key] = count
        if count > self._completed + 1 or self._last not in self._counts:
            self._last = key  # The other has stopped.
        if key == self._last and count > self._completed:
            self._completed = count
            self._end_step(count)
