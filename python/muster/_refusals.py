"""Keeps a group from hanging when only some of its members refuse their arguments.

Most calls send nothing that could carry an error, so a member that refuses one leaves the others
waiting. It says so in the store. Unless it calls again soon, or all have refused the same call, it
aborts the group, and the others read why. None of this runs for a call that succeeds.
"""

import contextlib
import threading

from muster import _core
from muster._stores import Store
from muster.errors import Error

GRACE_SECONDS = 5.0
_PEEK_SECONDS = 0.5


class Refusals:
    def __init__(self, group: _core.Group, store: Store) -> None:
        self._group = group
        self._store = store
        self._prefix = f"refused/{group.name}/{group.ranks[0]}"
        self._moved_on: threading.Event | None = None
        self.watcher: threading.Thread | None = None

    def post(self, call: int, attempt: int, problem: str) -> None:
        """`call` counts the group's calls that went ahead, and `attempt` the refusals since."""
        self._moved_on = threading.Event()
        arguments = f"{self._prefix}/{call}/{attempt}", problem, self._moved_on
        self.watcher = threading.Thread(target=self._watch, args=arguments, daemon=True)
        self.watcher.start()

    def move_on(self) -> None:
        if self._moved_on is not None:
            self._moved_on.set()
            self._moved_on = None

    def cause(self, call: int, attempt: int) -> str | None:
        """Why another member has refused that call, if one has."""
        try:
            return self._store.get(f"{self._prefix}/{call}/{attempt}", _PEEK_SECONDS).decode()
        except Error:
            return None

    def _watch(self, key: str, problem: str, moved_on: threading.Event) -> None:
        cause = f"rank {self._group.ranks[self._group.rank]} refused its arguments: {problem}"
        with contextlib.suppress(Error):
            self._store.set(key, cause.encode())
            self._store.set(f"{key}/{self._group.rank}", b"refused")
        if moved_on.wait(GRACE_SECONDS):
            return
        try:
            for member in range(len(self._group.ranks)):
                self._store.get(f"{key}/{member}", _PEEK_SECONDS)
        except Error:
            if not moved_on.is_set():
                self._group.abort(cause)
