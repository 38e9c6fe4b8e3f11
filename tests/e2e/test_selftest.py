import json

import pytest


def test_with_no_flags_it_checks_every_mode_and_leaves_nothing_behind(job):
    (temporary := job.directory / "tmp").mkdir()
    text = job.run("muster selftest", env={"TMPDIR": str(temporary)}).stdout
    for row in (
        "static",
        "FP8",
        "overlap",
        "balancing",
        "loss",
        "ep_dispatch",
        "ep_combine",
        "BUSBW",
        "TRANSPORT",
    ):
        assert row in text
    assert not job.folder.exists()
    assert not list(temporary.glob("muster-selftest-*"))


def test_each_group_of_a_layout_gets_its_bandwidth(job):
    report = job.ask("selftest -n 4 --tp 2 --etp 1 --ep 2")
    assert (report["passed"], report["world"], report["device"]) == (True, 4, "cpu")
    assert all(check["failed_ranks"] == [] for check in report["checks"])
    assert {"name": "balancing", "group": "ep", "failed_ranks": []} in report["checks"]
    rows = {(row["group"], row["op"], *row["ranks"]): row for row in report["bandwidth"]}
    assert set(rows) == {
        *(("tp", "all_reduce", *ranks) for ranks in ([0, 1], [2, 3])),
        *(("dp", "all_reduce", *ranks) for ranks in ([0, 2], [1, 3])),
        *(
            ("ep", op, *ranks)
            for op in ("all_reduce", "ep_dispatch", "ep_combine")
            for ranks in ([0, 1], [2, 3])
        ),
    }
    for row in rows.values():
        expected = row["bytes"] / row["time_us"] / 1e3
        assert row["algbw_gbytes_per_s"] == pytest.approx(expected, rel=0.01)


def test_it_leaves_a_running_job_alone(job):
    job.start("muster run -n 1")
    job.ask("status --wait")
    before = job.connect_info()
    assert json.loads(job.run("muster selftest -n 1 --json").stdout)["passed"]
    assert job.connect_info() == before
    assert job.ask("status")["state"] == "running"


def test_an_engine_that_cannot_run_is_refused_and_not_replaced(job):
    done = job.run("muster selftest --engine nccl_ep", status=1)
    assert "cannot use engine nccl_ep" in done.stderr
    assert done.stdout == ""


def test_it_says_which_path_each_group_has_taken(job):
    def paths(flags):
        found = job.ask(f"selftest -n 2 {flags}")["paths"]
        return {(each["group"], each["hosts"], each["transport"]) for each in found}

    assert paths("") == {("ep", 1, "peer"), ("dp-cp", 1, "peer")}
    assert paths("--transport network") == {("ep", 1, "network"), ("dp-cp", 1, "network")}
