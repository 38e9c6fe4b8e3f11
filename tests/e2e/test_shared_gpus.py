"""--share-gpus, against a stand-in for the driver. tests/gpu trains with it on a real GPU."""

import json
import sys

import pytest
from harness import BUILD, wait_for
from test_ranks import FAKE_DRIVER, PRINT_ENVIRONMENT

PRINTERS = ("--log-dir", "logs", "--", sys.executable, "-c", PRINT_ENVIRONMENT)

# Attaches as the observer does, which needs no device, and marks a step that is its own.
ATTACH = f"""
import ctypes, os, sys
library = ctypes.CDLL("{BUILD}/lib/libmuster.so")
library.muster_observer_start.restype = ctypes.c_char_p
if error := library.muster_observer_start(0, 0):
    sys.exit(error.decode())
library.muster_observer_end_step(ctypes.c_int64(10 + int(os.environ["RANK"])))
"""


@pytest.fixture
def job(job):
    job.env = {name: value for name, value in job.env.items() if not name.startswith("NCCL_")}
    del job.env["CUDA_VISIBLE_DEVICES"]
    return job


def with_gpus(digits, **variables):
    return FAKE_DRIVER | {"FAKE_GPUS": digits} | variables


def run_on_two_hosts(job, *arguments):
    daemon = job.start("musterd --world 4")
    for host, gpu in (("a", "0"), ("b", "1")):
        job.start(f"muster-worker --host {host} -n 2 --share-gpus", *arguments, env=with_gpus(gpu))
    assert daemon.finish() == 0


def printed(job, name):
    """Each rank's value of that variable."""
    logs = sorted(job.directory.glob("logs/rank-*.log"))
    return [json.loads(log.read_text()).get(name) for log in logs]


@pytest.mark.parametrize(
    ("visible", "first", "second"),
    [({}, "0", "1"), ({"CUDA_VISIBLE_DEVICES": "5,GPU-01112131"}, "5", "GPU-01112131")],
)
def test_workers_are_dealt_round_the_gpus_and_see_only_their_own(job, visible, first, second):
    job.run("muster run -n 3 --share-gpus", *PRINTERS, env=with_gpus("51", **visible))
    assert printed(job, "CUDA_VISIBLE_DEVICES") == [first, second, first]
    ranks = job.ask("ranks")["ranks"]
    assert [(r["local_rank"], r["device"], r["gpu_uuid"][:6]) for r in ranks] == [
        (0, "cuda:0", "GPU-05"),
        (1, "cuda:0", "GPU-01"),
        (2, "cuda:0", "GPU-05"),
    ]


def test_each_worker_poses_as_a_host_and_nccl_stays_on_loopback(job):
    env = with_gpus("0", NCCL_HOSTID="one-for-all", NCCL_MAX_CTAS="8")
    done = job.run("muster run -n 2 --share-gpus", *PRINTERS, env=env)
    assert "2 workers take turns on 1 GPU" in done.stderr
    assert len(set(printed(job, "NCCL_HOSTID"))) == 2
    assert printed(job, "RANK") == printed(job, "GROUP_RANK") == ["0", "1"]
    for name, value in {
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GROUP_WORLD_SIZE": "2",
        "MUSTER_SHARED_GPUS": "1",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_MAX_CTAS": "8",
    }.items():
        assert printed(job, name) == [value, value], name


def test_a_job_of_several_hosts_keeps_its_network(job):
    run_on_two_hosts(job, *PRINTERS)
    assert len(set(printed(job, "NCCL_HOSTID"))) == 4
    assert printed(job, "NCCL_SOCKET_IFNAME") == printed(job, "NCCL_NET") == [None] * 4


def test_workers_with_one_local_rank_attach_as_themselves(job):
    run_on_two_hosts(job, "--", sys.executable, "-c", ATTACH)
    assert [rank["step"] for rank in job.ask("ranks")["ranks"]] == [10, 11, 12, 13]


@pytest.mark.parametrize(
    ("change", "error"),
    [("RANK=2", "RANK is 2 but this host has ranks 0-1"), ("--unset=RANK", "known by its RANK")],
)
def test_a_worker_that_has_lost_its_rank_is_refused(job, change, error):
    line = f"muster run -n 2 --share-gpus -- env {change} {sys.executable} -c"
    assert error in job.run(line, ATTACH, env=with_gpus("0"), status=1).stderr


@pytest.mark.parametrize(("gpus", "devices"), [("01", ["cuda:0", "cuda:1"]), ("", ["cpu", "cpu"])])
def test_it_changes_nothing_where_no_gpu_has_to_be_shared(job, gpus, devices):
    job.run("muster run -n 2 --share-gpus", *PRINTERS, env=with_gpus(gpus))
    assert [rank["device"] for rank in job.ask("ranks")["ranks"]] == devices
    assert printed(job, "LOCAL_RANK") == ["0", "1"]
    assert printed(job, "NCCL_HOSTID") == printed(job, "CUDA_VISIBLE_DEVICES") == [None, None]


@pytest.mark.parametrize("command", ["muster run", "muster selftest", "muster-worker"])
def test_too_many_workers_are_told_of_the_flag(job, command):
    errors = job.run(f"{command} -n 2", env=with_gpus("0"), status=2).stderr
    assert "1 visible GPU for 2 workers" in errors
    assert "--share-gpus" in errors


def test_no_gpu_cannot_be_shared(job):
    done = job.run("muster run -n 2 --share-gpus --device cuda", env=with_gpus(""), status=2)
    assert "0 visible GPUs for 2 workers; the driver finds none" in done.stderr


def test_two_agents_cannot_share_a_gpu(job):
    daemon = job.start("musterd --world 4")
    job.start("muster-worker --host a -n 2 --share-gpus -- true", env=with_gpus("0"))
    wait_for(lambda: "a joined" in daemon.output)
    done = job.run("muster-worker --host b -n 2 --share-gpus -- true", env=with_gpus("0"), status=1)
    assert "only the workers of one agent can share a GPU" in done.stderr


def test_the_selftest_starts_two_workers_on_one_gpu(job):
    selftest = job.start("muster selftest --share-gpus", env=with_gpus("0"))
    selftest.finish()  # Its workers cannot compute on the stand-in.
    assert "2 workers take turns on 1 GPU" in selftest.output
