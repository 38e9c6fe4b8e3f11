"""Runs a stage's commands, and sees that none outlives its time."""

import contextlib
import os
import signal
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

GRACE_SECONDS = 10  # After an interrupt, pytest ends its jobs and writes its results.


@dataclass
class Command:
    line: list[str | Path]
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class Ended:
    status: int
    output: str


@dataclass
class Shell:
    """What a stage runs its commands in."""

    folder: Path  # Empty at first.
    deadline: float
    log: str = ""
    is_out_of_time: bool = False

    def run(self, *commands: Command) -> list[Ended]:
        """Runs them side by side. If one crashes, the others are ended, or they would wait."""
        outputs = [self.folder / f"output-{index}" for index in range(len(commands))]
        processes: list[subprocess.Popen[bytes]] = []
        try:
            processes.extend(map(_start, commands, outputs))
            self.is_out_of_time |= not _wait(processes, self.deadline, until_a_crash=True)
        finally:
            _signal(processes, signal.SIGINT)
            _wait(processes, time.monotonic() + GRACE_SECONDS)
            _signal(processes, signal.SIGKILL)
            # After an interrupt too, when the log may be the only evidence of a hang.
            ends = [
                Ended(process.wait(), output.read_text(errors="replace"))
                for process, output in zip(processes, outputs, strict=False)
            ]
            for command, end in zip(commands, ends, strict=False):
                line = " ".join(map(str, command.line))
                self.log += f"$ {line}\n{end.output}Status: {end.status}\n"
        return ends


def _start(command: Command, output: Path) -> subprocess.Popen[bytes]:
    with output.open("wb") as file:
        return subprocess.Popen(
            command.line,
            env=os.environ | command.env,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )


def _wait(
    processes: list[subprocess.Popen[bytes]], deadline: float, until_a_crash: bool = False
) -> bool:
    """Returns false if the deadline came first."""
    while None in (statuses := [process.poll() for process in processes]):
        if until_a_crash and any(status and status < 0 for status in statuses):
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _signal(processes: list[subprocess.Popen[bytes]], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
