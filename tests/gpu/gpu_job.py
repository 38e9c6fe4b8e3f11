"""Jobs whose ranks share one GPU, or with MUSTER_REHEARSAL=1, run on the CPU over Gloo."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import Job

IS_REHEARSAL = os.environ.get("MUSTER_REHEARSAL") == "1"
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
CLOCK = "host" if IS_REHEARSAL else "cuda_events"
SCRIPTS = Path(__file__).with_name("jobs")
START_SECONDS = 60  # PyTorch may have to be read from a cold disk.

# For ranks that another launcher starts, and so have no --share-gpus. jobs/rank.py adds the rest.
ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MAX_CTAS": "2",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
}
TALKATIVE = {"NCCL_DEBUG": "WARN", "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}


def needs_gpu(what):
    return pytest.mark.skipif(IS_REHEARSAL, reason=f"a rehearsal on the CPU has no {what}")


def within(seconds, condition):
    """Returns the first true value of `condition()`, or its last one when the time is up."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


def excerpt(log, size):
    """Its end, after the first of any warnings of NCCL's that would be cut off."""
    warnings = [line for line in log[:-size].splitlines() if "NCCL WARN" in line]
    return "\n".join([*warnings[:10], log[-size:]])


class GpuJob(Job):
    """Its scripts get orders and leave notes as files. jobs/rank.py has their side of that."""

    def __init__(self, directory):
        super().__init__(directory)
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        self.env = TALKATIVE | self.env | ON_LOOPBACK
        self.env.pop("NCCL_HOSTID", None)
        self.env["PATH"] += f":{Path(sys.executable).parent}"  # libmuster may need its NCCL.
        self.env["CUDA_VISIBLE_DEVICES"] = "" if IS_REHEARSAL else first_gpu
        self.env["TEST_DEVICE"] = DEVICE
        self.env["TEST_DIRECTORY"] = str(directory)

    def start_ranks(self, script, *arguments):
        """Starts a daemon, and an agent with two workers."""
        flags = ["--device", DEVICE, "--share-gpus", "--log-dir", "logs"]
        command = [sys.executable, SCRIPTS / script, *arguments]
        self.start_cluster("--ep 2", hosts=["n1"], agent=[*flags, "--", *command])

    def order(self, name, value=True):
        (self.directory / "order.new").write_text(json.dumps(value))
        (self.directory / "order.new").rename(self.directory / f"order-{name}")

    def note(self, name, rank):
        """What that rank has noted under that name, or None."""
        path = self.directory / f"note-{name}-{rank}"
        return json.loads(path.read_text()) if path.exists() else None

    def wait_for_notes(self, name, seconds):
        """Returns both ranks' notes."""
        self.wait_until(
            f"both ranks have noted '{name}'",
            seconds,
            lambda: self.note(name, 0) and self.note(name, 1),
        )
        return [self.note(name, 0), self.note(name, 1)]

    def wait_until(self, what, seconds, condition):
        """Returns the first true value of `condition()`. It gives up if a process fails."""
        within(seconds, lambda: condition() or self.has_failed())
        if value := condition():
            return value
        self.print_diagnosis()
        reason = "a process failed" if self.has_failed() else f"{seconds} s passed"
        pytest.fail(f"{reason} before {what}")

    def advance(self, steps):
        goal = self.ask("status --timeout 10")["step"] + steps
        self.wait_until(f"step {goal}", 15, lambda: self.ask("status --timeout 10")["step"] >= goal)

    def has_failed(self):
        return any(process.poll() for process in self.processes)

    def print_diagnosis(self):
        for command in ("ranks", "why", "stacks") if self.folder.exists() else ():
            arguments, options = self._prepare(f"muster {command} --timeout 3", (), None)
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run(arguments, timeout=5, check=False, **options)

    def print_logs(self):
        for process in self.processes:
            print(f"--- {process.args}, with status {process.poll()}")
            print(excerpt(process.output, 12_000))
        for log in sorted(self.directory.glob("logs/rank-*.log")):
            print(f"--- {log.name}\n{excerpt(log.read_text(), 12_000)}")
        for log in sorted(self.directory.glob("nccl-*.log")):
            print(f"--- {log.name}\n{excerpt(log.read_text(), 3000)}")
        for log in sorted(self.folder.glob("*.log")):
            print(f"--- {log.name}\n{log.read_text()[-3000:]}")

    def descendants(self):
        """A launcher's ranks have sessions of their own and outlive it, but keep its variables."""
        mark = f"TEST_DIRECTORY={self.directory}".encode()
        pids = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if mark in path.read_bytes().split(b"\0"):
                    pids.append(int(path.parent.name))
        return pids

    def close(self):
        self.print_logs()
        self.kill_all()
        assert within(10, self._kill_descendants), f"{self.descendants()} outlived SIGKILL"

    def _kill_descendants(self):
        """Returns whether none was left."""
        pids = self.descendants()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids
