"""Keeps a group in step when some of its members refuse a call.

Most calls send nothing that could carry an error, so a member that refuses one leaves the others
waiting in it, and its next call would be taken for that one. So it says so in the store, and goes
on only if all have refused. If not, it aborts the group, and the others read why. None of this runs
for a call that succeeds.
"""

import contextlib
import threading
import time

from muster import _core
from muster._stores import Store
from muster.errors import Error

GRACE_SECONDS = 5.0
_PEEK_SECONDS = 0.5


class Refusal:
    """This member's refusal of the call that `key` numbers."""

    def __init__(
        self, group: _core.Group, store: Store, key: str, problem: str, identity: object
    ) -> None:
        self._group = group
        self._store = store
        self._key = key
        self._cause = (
            f"rank {group.ranks[group.rank]} refused a call, and others did not: {problem}"
        )
        self._identity = identity
        self._withdrawn = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def settle(self, identity: object) -> None:
        """Before the next call. One that is certainly the refused call again may go ahead."""
        if identity is not None and identity == self._identity:
            self._withdrawn.set()
            return
        self._watcher.join(GRACE_SECONDS + 2 * _PEEK_SECONDS)
        if self._watcher.is_alive():  # The store does not answer.
            self._group.abort(self._cause)

    def _watch(self) -> None:
        with contextlib.suppress(Error):
            self._store.set(self._key, self._cause.encode())
            self._store.set(f"{self._key}/{self._group.rank}", b"refused")
        deadline = time.monotonic() + GRACE_SECONDS
        for member in range(len(self._group.ranks)):
            while cause_of(self._store, f"{self._key}/{member}") is None:
                if self._withdrawn.wait(0.05):
                    return
                if time.monotonic() > deadline:
                    return self._group.abort(self._cause)


def cause_of(store: Store, key: str) -> str | None:
    """Why a member has refused that call, if one has."""
    try:
        return store.get(key, _PEEK_SECONDS).decode()
    except Error:
        return None
