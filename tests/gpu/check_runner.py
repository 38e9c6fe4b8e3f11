"""Runs the functions of jobs/checks.py on two ranks, which are started once for many of them."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
from gpu_job import SCRIPTS, START_SECONDS, GpuJob, within
from harness import free_port

CHECK_SECONDS = 20
MAX_LAUNCHES = 4


@dataclass
class Launch:
    in_job: bool  # Whether the ranks have a session. Otherwise there is no daemon at all.
    env: dict = field(default_factory=dict)


class CheckRunner:
    """A check that leaves the ranks stuck, or their groups failed, costs the next a new launch."""

    def __init__(self, directories, launch):
        self._directories, self._how = directories, launch
        self._launches_left = MAX_LAUNCHES
        self._number = 0
        self.job = None

    def run(self, check, **arguments):
        """Returns rank 0's figures."""
        with self.running(check, **arguments) as figures:
            pass
        return figures

    @contextmanager
    def running(self, check, **arguments):
        """The figures that it yields are filled in at the end."""
        number = self._order({"name": check, "arguments": arguments, "seconds": CHECK_SECONDS})
        try:
            yield (figures := {})
        finally:
            notes = self._collect(number)
        figures.update(notes[0]["figures"] or {})

    def end(self):
        """Returns the exit statuses of the ranks, or in a job, of the daemon and the agent."""
        self._order("end")
        within(15, lambda: None not in self._statuses())
        self.job.print_logs()
        return self._statuses()

    def close(self):
        job, self.job = self.job, None
        if job is not None:
            job.close()

    def _statuses(self):
        return [process.poll() for process in self.job.processes]

    def _order(self, what):
        if self.job is None:
            self._launch()
        self.job.order(self._number, what)
        self._number += 1
        return self._number - 1

    def _launch(self):
        if self._launches_left == 0:
            pytest.fail("not run, since the ranks have failed too often", pytrace=False)
        launches_left, self._launches_left = self._launches_left - 1, 0
        job = GpuJob(self._directories.mktemp("ranks"))
        job.env |= {"MUSTER_OP_TIMEOUT": str(CHECK_SECONDS - 5), **self._how.env}
        try:
            self._start_ranks(job)
            job.wait_for_notes("started", START_SECONDS)
        except BaseException:
            job.close()
            raise
        self.job, self._number, self._launches_left = job, 0, launches_left

    def _start_ranks(self, job):
        if self._how.in_job:
            job.start_ranks("run_checks.py")
            return
        job.env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        for rank in "01":
            job.start(sys.executable, SCRIPTS / "run_checks.py", env={"RANK": rank})

    def _collect(self, number):
        def notes():
            return [self.job.note(number, rank) for rank in (0, 1)]

        def has_error():
            return self.job.has_failed() or any(note and note["error"] for note in notes())

        within(CHECK_SECONDS, lambda: all(notes()) or has_error())
        within(2, lambda: all(notes()))
        silent = {"error": "it did not finish; see its log", "is_usable": False}
        results = [note or silent for note in notes()]
        errors = [f"Rank {r}: {each['error']}" for r, each in enumerate(results) if each["error"]]
        if not all(each["is_usable"] for each in results):
            self.job.print_diagnosis()
            self.close()
        elif errors:
            self.job.print_logs()
        if errors:
            pytest.fail("\n".join(errors), pytrace=False)
        return results
