"""The daemon out of action, or its disk. Training goes on, and nothing is lost or counted twice."""

import contextlib
import errno
import re
import signal
import sqlite3
import time
from pathlib import Path

import pytest
from harness import TEST_WORKER, wait_for

COUNT = ("--", TEST_WORKER, "count")
DAEMON = "musterd --world 2 --profile all_reduce"


def wait_for_more_steps(agent):
    """Asks the worker's own output, and not the daemon."""
    before = agent.output.count("stepped\n")
    wait_for(lambda: agent.output.count("stepped\n") >= before + 40)


def assert_every_step_counts_once(job, agent, pids):
    """Both ranks are the ones from before, and each step has one all_reduce."""
    job.wait_for_step(last := agent.output.count("stepped\n"))
    assert (job.ask("status")["generation"], job.pids()) == (1, pids)
    job.ask("stop")
    steps = [(step["step"], step["num_ranks"]) for step in job.ask("steps")["steps"]]
    assert steps[:last] == [(step, 2) for step in range(last)]
    for row in job.ask("timings --by rank")["timings"]:
        assert abs(row["count"] - len(steps)) <= 1  # The stop may come in the middle of a step.
    assert job.ask(f"timings --steps 0:{last}")["timings"][0]["count"] == 2 * last


@pytest.mark.parametrize("outage", ["frozen", "cut off", "cut off and restarted"])
def test_training_goes_on_while_the_daemon_is_silent(job, network, outage):
    for host in ("head", "n1", "n2"):
        network.add(host)
    line = f"{network.on('head')} {DAEMON} --listen 0.0.0.0:0"
    daemon = job.start(line)
    agent, _ = (job.start(f"{network.on(h)} muster-worker --nproc 1", *COUNT) for h in ("n1", "n2"))
    job.client = network.on("n1")
    job.ask("status --wait")
    job.wait_for_step(1)
    pids = job.pids()

    if outage == "frozen":
        daemon.send_signal(signal.SIGSTOP)
    else:
        network.cut("head")
    wait_for_more_steps(agent)
    if outage == "cut off and restarted":  # So the agents are not told that their streams are over.
        daemon.kill()
        daemon.wait()
        daemon = job.start(line)
    daemon.send_signal(signal.SIGCONT)
    network.mend("head")
    wait_for(lambda: job.states() == ["running"] * 2)
    assert_every_step_counts_once(job, agent, pids)


class SmallDisk:
    """A tmpfs on the job's folder, in a mount namespace that `prefix` enters."""

    def __init__(self, job):
        job.folder.mkdir()
        script = f"mount -t tmpfs -o size=1m none {job.folder} && echo mounted && exec sleep 600"
        holder = job.start("unshare --mount sh -c", script)
        wait_for(lambda: holder.output)
        assert holder.output == "mounted\n"
        job.client = self.prefix = f"nsenter --mount --target {holder.pid} --wdns={job.directory}"
        self.folder = Path(f"/proc/{holder.pid}/root{job.folder}")

    def fill(self, leaving=0):
        with (self.folder / "ballast").open("wb", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(4096))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            ballast.truncate(ballast.tell() - leaving)

    def make_room(self):
        (self.folder / "ballast").unlink()


@pytest.fixture
def disk(job, _namespaces):
    return SmallDisk(job)


def assert_it_says_the_disk_is_full(output):
    assert ".muster/" in output
    assert "disk is full" in output or "No space left" in output


@pytest.mark.parametrize("has_old_job", [False, True], ids=["empty folder", "old job"])
def test_a_full_disk_at_the_start_is_a_clear_error_and_destroys_nothing(job, disk, has_old_job):
    if has_old_job:
        job.run(f"{disk.prefix} muster run -n 1 --steps 3")
    old_record = (disk.folder / "state.db").read_bytes() if has_old_job else None
    for room in (0, 4096, 8192):  # It runs out at different points.
        disk.fill(leaving=room)
        done = job.run(f"{disk.prefix} muster run -n 1 --timeout 1 -- true", status=1)
        assert_it_says_the_disk_is_full(done.stderr)
        disk.make_room()
    job.run(f"{disk.prefix} muster run -n 1 --steps 1")
    assert job.ask("status")["step"] == 1
    if has_old_job:
        assert (disk.folder / "previous" / "1" / "state.db").read_bytes() == old_record


def is_quiet(path):
    before = path.stat().st_mtime_ns
    time.sleep(0.3)  # The daemon stores what it has every 0.1 s.
    return path.stat().st_mtime_ns == before


def test_a_full_disk_acknowledges_no_change_and_stops_no_training(job, disk):
    daemon = job.start(f"{disk.prefix} {DAEMON}")
    agents = [job.start(f"{disk.prefix} muster-worker --host {h} --nproc 1", *COUNT) for h in "ab"]
    job.ask("status --wait")
    job.wait_for_step(1)
    pids = job.pids()
    kept = job.ask("profile on --ops all_reduce,kept --wait")["revision"]

    # With no reports to store, it is the change that finds the disk full.
    for agent in agents:
        agent.send_signal(signal.SIGSTOP)
    wait_for(lambda: is_quiet(disk.folder / "state.db"))
    disk.fill()
    refusal = job.run(f"{disk.prefix} muster profile on --ops refused", status=1).stderr
    assert_it_says_the_disk_is_full(refusal)
    assert daemon.finish() == 1
    assert_it_says_the_disk_is_full(daemon.output)
    for agent in agents:
        agent.send_signal(signal.SIGCONT)
    wait_for_more_steps(agents[0])
    assert job.ask("profile show")["revision"] == kept
    assert_it_says_the_disk_is_full(job.run(f"{disk.prefix} {DAEMON}", status=1).stderr)

    disk.make_room()
    job.start(f"{disk.prefix} {DAEMON}")
    wait_for(lambda: job.states() == ["running"] * 2)
    assert job.ask("profile show")["ops"] == ["all_reduce", "kept"]
    assert not any("refused" in event["message"] for event in job.ask("events")["events"])
    assert_every_step_counts_once(job, agents[0], pids)


def with_a_bad_record(path):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE records SET value = x'ffffffff' WHERE kind = 'host'")
    return path.read_bytes()


def test_a_damaged_database_is_refused_and_left_alone_while_training_goes_on(job):
    daemon, (agent, _) = job.start_cluster("--profile all_reduce", per_host=1, agent=COUNT)
    job.wait_for_step(60)
    pids = job.pids()
    daemon.terminate()
    daemon.finish()
    path = job.folder / "state.db"
    whole = path.read_bytes()
    with contextlib.closing(sqlite3.connect(path)) as database:
        [(root,)] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'records'")
        [(size,)] = database.execute("PRAGMA page_size")

    for content in (
        whole[: (root - 1) * size] + b"\xff" * size + whole[root * size :],
        whole[:50],
        whole[:size],
        whole[:-size],
        with_a_bad_record(path),
    ):
        path.write_bytes(content)
        for line in ("muster status", DAEMON):
            assert re.search("state.db.*(malformed|damaged)", job.run(line, status=1).stderr)
        assert path.read_bytes() == content
    wait_for_more_steps(agent)

    path.write_bytes(whole)
    job.start(DAEMON)
    wait_for(lambda: job.states() == ["running"] * 2)
    assert_every_step_counts_once(job, agent, pids)
