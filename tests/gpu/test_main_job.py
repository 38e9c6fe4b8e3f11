"""The main job, as a user with one GPU runs it: a daemon, an agent and the built-in trainer.

Nothing here names a device or tells NCCL how to connect. The agent finds the GPU, and --share-gpus
does the rest.
"""

import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import time
from contextlib import closing

import pytest
from gpu_job import CLOCK, DEVICE, IS_REHEARSAL, ON_LOOPBACK, GpuJob, needs_gpu, within
from harness import ROOT, is_alive

TEXT = ROOT / "docs" / "running.md"
STEPS = 20
OP_TIMEOUT = 30  # So that a call that hangs is named by its own error before the test gives up.
JOB_SECONDS = OP_TIMEOUT + 15
RANKS_DEVICE = "cpu" if IS_REHEARSAL else "cuda:0"

# Until the weights have moved much, only rounding tells two runs apart. Later it may also tip a
# token over to another expert, as it does between two layouts on the CPU.
EARLY_STEPS = 3
EARLY_TOLERANCE = 2e-5
LATE_TOLERANCE = 2e-3

CALLS_PER_STEP = {
    "ep_dispatch": 1,
    "ep_combine": 1,
    "loss_aggregate": 1,
    "ep_combine_backward": 1,
    "ep_dispatch_backward": 1,
    "all_reduce": 2,
}


class MainJob(GpuJob):
    def __init__(self, directory):
        super().__init__(directory)
        for name in ON_LOOPBACK:
            del self.env[name]
        self.env["MUSTER_OP_TIMEOUT"] = str(OP_TIMEOUT)
        self.env["NCCL_DEBUG"] = "INFO"
        self.env["NCCL_DEBUG_FILE"] = str(directory / "nccl-%p.log")

    def run_to_the_end(self, line, *extra):
        """Returns how many seconds it took."""
        start = time.monotonic()
        process = self.start(line, *extra)
        self.wait_until("the job's end", JOB_SECONDS, lambda: process.poll() == 0)
        return round(time.monotonic() - start, 1)

    def question(self, line):
        return self.ask(f"{line} --timeout 10")

    def first_steps(self):
        """None until every rank has reported them all."""
        world = self.question("status")["layout"]["world"]
        steps = [step for step in self.question("steps")["steps"] if step["num_ranks"] == world]
        return steps[:STEPS] if len(steps) >= STEPS else None


@pytest.fixture
def job(tmp_path):
    with closing(MainJob(tmp_path)) as job:
        yield job


@pytest.fixture
def compare_with_cpu(tmp_path_factory, record_property):
    def compare(layout, steps):
        with closing(MainJob(tmp_path_factory.mktemp("cpu"))) as cpu:
            cpu.run_to_the_end(f"muster run {layout} --device cpu --steps {STEPS} --data", TEXT)
            expected = [step["loss"] for step in cpu.first_steps()]
        losses = [step["loss"] for step in steps]
        print(f"On {DEVICE}: {losses}\nOn the CPU: {expected}")
        errors = [abs(got / wanted - 1) for got, wanted in zip(losses, expected, strict=True)]
        record_property("first and last loss", f"{losses[0]:.6f}, {losses[-1]:.6f}")
        record_property("the same on the CPU", f"{expected[0]:.6f}, {expected[-1]:.6f}")
        record_property(f"largest relative difference in {STEPS} steps", f"{max(errors):.1e}")
        record_property("median step, ms", statistics.median(step["p50_ms"] for step in steps))
        assert losses[:EARLY_STEPS] == pytest.approx(expected[:EARLY_STEPS], rel=EARLY_TOLERANCE)
        assert losses == pytest.approx(expected, rel=LATE_TOLERANCE)
        assert losses[-1] < 0.8 * losses[0]

    return compare


def test_two_ranks_get_the_cpus_losses_and_end_cleanly(job, compare_with_cpu, record_property):
    layout = "-n 2 --ep 2"
    seconds = job.run_to_the_end(f"muster run {layout} --share-gpus --steps {STEPS} --data", TEXT)
    record_property("whole job, s", seconds)
    ranks = job.question("ranks")["ranks"]
    assert [(rank["device"], rank["state"]) for rank in ranks] == [(RANKS_DEVICE, "finished")] * 2
    steps = job.first_steps()
    assert steps, job.question("steps")
    compare_with_cpu(layout, steps)


def test_two_balanced_ranks_get_the_cpus_losses(job, compare_with_cpu):
    layout = "-n 2 --ep 2"
    job.run_to_the_end(
        f"muster run {layout} --spare-experts 1 --share-gpus --steps {STEPS} --data", TEXT
    )
    assert job.question("experts")["layers"][0]["balancing"]["loans"] > 0
    compare_with_cpu(layout, job.first_steps())


class TestFourRanks:
    """These share one job, which the last of them ends. Each of its groups has several ranks."""

    LAYOUT = "--world 4 --cp 2 --ep 2"

    @pytest.fixture(scope="class")
    def launched(self, tmp_path_factory):
        with closing(MainJob(tmp_path_factory.mktemp("four"))) as job:
            job.start(f"musterd {self.LAYOUT}")
            job.start("muster-worker --nproc 4 --share-gpus --log-dir logs --data", TEXT)
            job.question("status --wait")
            job.wait_until("step 1", JOB_SECONDS, lambda: job.question("status")["step"])
            yield job

    @pytest.fixture
    def job(self, launched):
        yield launched
        launched.print_logs()

    def test_they_get_the_cpus_losses(self, job, compare_with_cpu):
        compare_with_cpu(self.LAYOUT, job.wait_until(f"step {STEPS}", 20, job.first_steps))

    @needs_gpu("UUID")
    def test_the_topology_names_the_gpu_as_nvidia_smi_does(self, job, record_property):
        if shutil.which("nvidia-smi") is None:
            pytest.skip("nvidia-smi is not installed")
        query = ["nvidia-smi", "--query-gpu=uuid,pci.bus_id", "--format=csv,noheader"]
        listing = subprocess.check_output(query, text=True, timeout=20)
        print(listing, job.run("muster topology").stdout)
        bus_ids = dict(line.split(", ") for line in listing.splitlines())
        [host] = job.question("topology")["hosts"]
        places = [*host["devices"], *job.question("ranks")["ranks"]]
        assert len(places) == 8
        [(device, uuid, bus_id)] = {(p["device"], p["gpu_uuid"], p["pci_bus_id"]) for p in places}
        record_property("GPU", f"{uuid} at {bus_id}")
        assert uuid in bus_ids
        assert (device, bus_id) == ("cuda:0", bus_ids[uuid])

    @needs_gpu("NCCL")
    def test_nccl_joins_them_by_sockets_on_loopback(self, job, record_property):
        logs = [(job.directory / f"nccl-{pid}.log").read_text() for pid in job.pids()]
        record_property("NCCL", ", ".join(set(re.findall(r"NCCL version (\S+)", "".join(logs)))))
        for log in logs:
            assert set(re.findall(r"\] via (\w+/\w+)", log)) == {"NET/Socket"}
            assert re.search(r"NET/Socket : Using \[0\]lo:", log)

    def test_a_toggle_times_each_op_of_the_selected_ranks(self, job, record_property):
        assert job.question("timings")["timings"] == []
        start = time.monotonic()
        switched_on = job.question("profile on --where cp=1 --wait")["ranks"]
        record_property("profile on --wait, s", round(time.monotonic() - start, 2))
        job.advance(5)
        switched_off = job.question("profile off --wait")["ranks"]
        job.advance(3)  # By then the GPU has finished every timed op.
        elapsed_us = (time.monotonic() - start) * 1e6

        print(switched_on, switched_off, job.run("muster timings --by rank").stdout, sep="\n")
        for row in job.question("timings")["timings"]:
            record_property(f"{row['op']}, median us", row["p50_us"])
        answer = job.question("timings --by rank")
        rows = answer["timings"]
        steps = {
            r: switched_off[r]["applied_step"] - switched_on[r]["applied_step"] for r in (1, 3)
        }
        assert {(row["rank"], row["op"], row["clock"]): row["count"] for row in rows} == {
            (rank, op, CLOCK): calls * steps[rank]
            for rank in steps
            for op, calls in CALLS_PER_STEP.items()
        }
        assert (answer["dropped"], answer["missing"]) == (0, [])
        assert all(row["p50_us"] > 0 and row["bytes"] > 0 for row in rows)
        for rank in steps:  # Its ops are on one stream, so their times cannot overlap.
            assert sum(row["total_us"] for row in rows if row["rank"] == rank) < elapsed_us

    def test_a_killed_rank_ends_the_others_with_its_name(self, job, record_property):
        assert job.states() == ["running"] * 4
        pids = job.pids()
        start = time.monotonic()
        os.kill(pids[2], signal.SIGKILL)
        within(20, lambda: all(process.poll() is not None for process in job.processes))
        record_property("job ended after, s", round(time.monotonic() - start, 2))
        assert [process.poll() for process in job.processes] == [1, 1]
        assert not any(map(is_alive, pids))

        failure = job.question("status")["failure"]
        endings = [rank["ending"] for rank in job.question("ranks")["ranks"]]
        record_property("failure", failure["message"])
        record_property("endings", "; ".join(endings))
        assert failure["rank"] == 2
        assert "SIGKILL" in failure["message"]
        for rank in (0, 1, 3):
            log = (job.directory / "logs" / f"rank-{rank}.log").read_text()
            assert f"rank {rank}: the job has failed: {failure['message']}" in log
            assert endings[rank] in ("exited with status 1", "was killed by SIGTERM")


def test_the_selftest_passes_in_peer_memory(job):
    command = "exec muster selftest -n 2 --share-gpus --transport peer --json > report.json"
    job.run_to_the_end("sh -c", command)
    report = json.loads((job.directory / "report.json").read_text())
    assert (report["passed"], {path["transport"] for path in report["paths"]}) == (True, {"peer"})


def test_the_selftest_passes_on_four_ranks(job, record_property):
    del job.env[
        "NCCL_DEBUG_FILE"
    ]  # NCCL then logs to standard output, and must not spoil the JSON.
    command = "exec muster selftest -n 4 --share-gpus --json > report.json"
    record_property("whole selftest, s", job.run_to_the_end("sh -c", command))
    text = (job.directory / "report.json").read_text()
    print(text)
    report = json.loads(text)
    record_property("checks", len(report["checks"]))
    assert (report["passed"], report["world"], report["device"]) == (True, 4, DEVICE)
    assert "balancing" in [check["name"] for check in report["checks"]]
    assert report["shares_gpus"] == (not IS_REHEARSAL)
    assert bool(report["bandwidth"]) == IS_REHEARSAL
