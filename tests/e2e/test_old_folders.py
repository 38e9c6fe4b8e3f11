"""A folder that any release wrote must open in every later one."""

import sqlite3

import pytest
from harness import ROOT


def restore(job, version):
    job.folder.mkdir()
    database = sqlite3.connect(job.folder / "state.db")
    database.executescript((ROOT / "tests" / "data" / f"job-v{version}.sql").read_text())
    return database


def test_schema_version_2(job):
    restore(job, 2).close()
    assert job.ask("why")["message"] == "the job has finished"
    assert [event["kind"] for event in job.ask("events")["events"]] == ["change", *["info"] * 3]
    [row] = job.ask("timings")["timings"]
    assert (row["count"], row["bytes"], row["p50_us"]) == (6, 95616, 933.888)
    assert job.ask("experts")["layers"][0]["rows_per_rank"] == [903, 1001]
    trace = job.ask("trace -o trace.json")
    assert (trace["ops"], trace["began"]) == (6, "2026-12-25T22:01:18.341877Z")
    job.run("muster run -n 1 -- true")
    assert "Ring" in job.run("muster diff .muster/previous/1 .muster").stdout


@pytest.mark.parametrize("is_resumed", [False, True])
def test_schema_version_1(job, is_resumed):
    database = restore(job, 1)
    if is_resumed:
        (record,) = database.execute("SELECT value FROM records WHERE kind = 'job'").fetchone()
        running = record + b"\x20\x02\x28\x02"  # A later state and order replace the earlier.
        database.execute("UPDATE records SET value = ? WHERE kind = 'job'", [running])
        database.commit()
        assert "resumed" in job.run("musterd --world 2 --ep 2").stderr
    version = database.execute("PRAGMA user_version").fetchone()
    database.close()
    assert version == (2 if is_resumed else 1,)

    status = job.ask("status")
    assert (status["state"], status["step"], status["loss"]) == ("finished", 3, 5.367080211639404)
    ranks = job.ask("ranks")["ranks"]
    assert [(r["host"], r["pid"], r["coords"]["ep"]) for r in ranks] == [
        ("n1", 17926, 0),
        ("n2", 17927, 1),
    ]
    assert job.ask("topology")["hosts"][0]["location"] == "rack1"
    assert job.ask("profile show")["ops"] == ["ep_dispatch", "loss_aggregate"]
    for steps in ("", "--steps 0:3"):
        first = job.ask(f"timings --by rank {steps}")["timings"][0]
        assert (first["count"], first["bytes"], first["p50_us"]) == (3, 52736, 5636.096)
    assert [step["max_ms"] for step in job.ask("steps")["steps"]] == [
        40.629706,
        27.981143,
        19.605262,
    ]
