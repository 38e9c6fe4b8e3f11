"""Everything that Muster raises is an Error."""

from typing import Any


class Error(Exception):
    """A failure of Muster's. Raised as it is for one of the device or the operating system."""


class ArgumentError(Error, ValueError):
    """The caller's input is wrong. The message names the argument."""


class StateError(Error):
    """The call is not possible here or now."""


class ResourceError(Error):
    """Memory ran out, or a static layer's capacity did."""


class CommunicationError(Error):
    """The group or the job has failed, and stays failed."""


class DeadlineError(CommunicationError):
    """A wait outlasted MUSTER_OP_TIMEOUT."""


class CommandError(Error):
    """A command of the client's failed. `result` is its JSON, if it printed any."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = result
