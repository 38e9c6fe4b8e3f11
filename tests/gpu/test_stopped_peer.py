"""Rank 1 is stopped, not killed, so its sockets stay open and rank 0's all-reduce hangs for good.

That kernel is PyTorch's, which Muster cannot abort. Rank 0 goes on to call Muster, and then exits.
These scenarios are jobs of their own, and run at the same time:

| Scenario        | Muster's calls                          | Before it exits, rank 0         |
| `eager`         | Wait on the host, behind the all-reduce | Drops its group and its session |
| `static`        | Are queued beside it, as are the steps  | Does nothing                    |
| `aborting`      | As in `eager`                           | Aborts PyTorch's group          |
| `pytorch_alone` | None: it shows how PyTorch itself exits | Does nothing                    |
"""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from gpu_job import START_SECONDS, GpuJob, within
from harness import is_alive

OP_TIMEOUT = 5
GRACE = 4  # Seconds that anything may take which should be immediate.
FROZEN_AFTER = 2
EXIT_SECONDS = 8
STATUS = 7
WITH_MUSTER = ["eager", "static", "aborting"]


class Scenario:
    """Plays it through without judging, and keeps what it has seen."""

    def __init__(self, name, job):
        self.name, self.job = name, job
        self.states = []  # Of the ranks, from the stop until some time after the error.
        self.why = self.exit_seconds = self.ending = None
        job.env["MUSTER_OP_TIMEOUT"] = str(OP_TIMEOUT)
        if name == "aborting":  # Or PyTorch's watchdog would end the process for that abort.
            job.env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        job.start_ranks("abandoned.py", name, STATUS)

    def note(self, stage):
        note = self.job.note(stage, 0)
        assert note is not None, f"rank 0 never got to '{stage}'"
        return note

    def play(self):
        trainer, peer = self.job.pids()
        os.kill(peer, signal.SIGSTOP)
        assert within(GRACE, lambda: "T (stopped)" in Path(f"/proc/{peer}/status").read_text())
        self.job.order("go-on-0")
        self._watch(OP_TIMEOUT + GRACE, lambda: self.job.note("failed", 0))
        self._watch(FROZEN_AFTER + 1, lambda: False)
        self.why = self._ask("why")
        if self.name in WITH_MUSTER and not self.job.note("failed", 0):
            _dump_threads(trainer)

        self.job.order("leave")
        start = time.monotonic()
        if within(EXIT_SECONDS, lambda: not is_alive(trainer)):
            self.exit_seconds = round(time.monotonic() - start, 2)
            self.ending = within(GRACE, lambda: self._ask("ranks")["ranks"][0]["ending"])
        else:
            _dump_threads(trainer)

    def _ask(self, command):
        return self.job.ask(f"{command} --timeout {GRACE}")

    def _watch(self, seconds, is_over):
        def look():
            time.sleep(0.2)
            self.states.append([rank["state"] for rank in self._ask("ranks")["ranks"]])
            return is_over()

        within(seconds, look)


def _dump_threads(pid):
    """Into its log, if Python still runs there."""
    if is_alive(pid):
        os.kill(pid, signal.SIGUSR1)
        time.sleep(0.2)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """Each scenario's future, so that one that fails does not take the others along."""

    def play(scenario, ready):
        ready.result()
        scenario.play()
        return scenario

    with ExitStack() as jobs:
        scenarios = [
            Scenario(name, jobs.enter_context(closing(GpuJob(tmp_path_factory.mktemp(name)))))
            for name in (*WITH_MUSTER, "pytorch_alone")
        ]
        # A kernel that hangs takes time slices from the other jobs, so all are set up first.
        with ThreadPoolExecutor(len(scenarios)) as pool:
            ready = [pool.submit(s.job.wait_for_notes, "ready", START_SECONDS) for s in scenarios]
        with ThreadPoolExecutor(len(scenarios)) as pool:
            futures = {
                s.name: pool.submit(play, s, r) for s, r in zip(scenarios, ready, strict=True)
            }
        yield {s.name: (s.job, futures[s.name]) for s in scenarios}


@pytest.fixture
def scenario(played, name):
    job, future = played[name]
    job.print_logs()
    for path in sorted(job.directory.glob("note-*-0"), key=os.path.getmtime):
        print(path.name, path.read_text())
    return future.result()


@pytest.mark.parametrize("name", WITH_MUSTER)
def test_the_trainer_gets_musters_error_soon_after_the_timeout(scenario, record_property):
    failed = scenario.note("failed")
    seconds = failed["time"] - scenario.note("issued")["time"]
    record_property(f"error with a timeout of {OP_TIMEOUT} s after, s", round(seconds, 2))
    record_property("error", f"{failed['kind']}: {failed['text']}")
    assert failed["kind"] == "DeadlineError"
    assert OP_TIMEOUT - 0.1 < seconds < OP_TIMEOUT + GRACE
    assert scenario.note("leaving")["hangs"], "PyTorch's op has ended, so this shows nothing"


@pytest.mark.parametrize("name", WITH_MUSTER)
def test_its_heartbeat_goes_on_and_why_names_the_stopped_rank(scenario):
    assert {trainer for trainer, _ in scenario.states} == {"running"}
    assert scenario.states[-1] == ["running", "frozen"]
    assert (scenario.why["verdict"], scenario.why["culprits"]) == ("frozen", [1])


@pytest.mark.parametrize("name", WITH_MUSTER)
def test_its_other_threads_keep_running(scenario, record_property):
    gap = scenario.note("leaving")["longest_gap"]
    record_property("longest pause of another thread, s", round(gap, 3))
    assert gap < FROZEN_AFTER


@pytest.mark.parametrize("name", ["eager"])
def test_dropping_the_group_and_the_session_returns(scenario, record_property):
    dropped = scenario.note("dropped")
    seconds = dropped["time"] - scenario.note("leaving")["time"]
    record_property("dropped in, s", round(seconds, 2))
    assert dropped["was_last"], "something else holds them, so this shows nothing"
    assert seconds < GRACE
    assert dropped["longest_gap"] < FROZEN_AFTER


@pytest.mark.parametrize("name", ["eager", "static"])
def test_musters_exit_handlers_return(scenario):
    assert scenario.note("finalizing")["time"] - scenario.note("leaving")["time"] < GRACE


@pytest.mark.parametrize("name", ["eager", "static"])
def test_it_exits_with_its_own_status_if_pytorch_alone_does(scenario, played, record_property):
    alone = played["pytorch_alone"][1].result()
    for each in (alone, scenario):
        record_property(f"{each.name}: ending, and seconds", f"{each.ending}, {each.exit_seconds}")
    if not exited_by_itself(alone):
        pytest.skip(f"PyTorch alone does not either, with an op outstanding: {alone.ending}")
    assert exited_by_itself(scenario), scenario.ending
    assert scenario.exit_seconds < alone.exit_seconds + GRACE


@pytest.mark.parametrize("name", ["aborting"])
def test_it_exits_with_its_own_status_once_pytorchs_group_is_aborted(scenario, record_property):
    record_property("ending, and seconds", f"{scenario.ending}, {scenario.exit_seconds}")
    assert exited_by_itself(scenario), scenario.ending


def exited_by_itself(scenario):
    return scenario.ending == f"exited with status {STATUS}"
