from pathlib import Path

import pytest
from harness import BUILD, ROOT

GPL = Path("/usr/share/common-licenses/GPL-3")


def losses(job, flags, *extra):
    job.run(f"muster run {flags}", *extra)
    return [step["loss"] for step in job.ask("steps")["steps"]]


@pytest.mark.skipif(not GPL.exists(), reason="this system has no copy of the GPL to train on")
def test_the_loss_falls_and_does_not_depend_on_the_layout(job):
    alone = losses(job, f"-n 1 --steps 40 --data {GPL}")
    assert len(alone) == 40
    assert alone[-1] < 0.9 * alone[0]
    for layout in ("-n 4 --ep 4", "-n 4 --cp 2 --ep 2", "-n 4 --tp 2 --pp 2"):
        assert losses(job, f"{layout} --steps 40 --data {GPL}") == pytest.approx(alone, rel=0.002)


def test_a_run_repeats_bit_for_bit(job):
    assert losses(job, "-n 4 --ep 2 --steps 10") == losses(job, "-n 4 --ep 2 --steps 10")


def test_ranks_with_no_tokens_and_no_experts_change_nothing(job):
    crowded = losses(job, "-n 18 --ep 18 --steps 3")  # For 16 sequences and 8 experts.
    assert crowded == pytest.approx(losses(job, "-n 1 --steps 3"), rel=1e-4)


@pytest.mark.parametrize("content", [b"x", bytes(range(256)) * 3, "é\r\n".encode("utf-16")])
def test_any_file_is_data(job, content):
    (job.directory / "my data.bin").write_bytes(content)
    got = losses(job, "-n 2 --cp 2 --ep 2 --steps 15 --data", "my data.bin")
    assert got[-1] < got[0]


def test_an_ended_job_answers_every_question(job):
    job.run("muster run -n 2 --ep 2 --steps 5 --host n1")
    status = job.ask("status --wait")
    assert (status["state"], status["step"], status["daemon_running"]) == ("finished", 5, False)
    assert status["loss"] == job.ask("steps --last 1")["steps"][0]["loss"]
    assert [step["step"] for step in job.ask("steps --last 2")["steps"]] == [3, 4]
    assert job.states() == ["finished", "finished"]
    assert job.ask("rank 1")["groups"]["ep"] == [0, 1]
    assert job.ask("topology")["hosts"][0]["name"] == "n1"
    assert job.ask("timings")["timings"] == []
    assert job.ask("profile show")["enabled"] is False
    assert job.ask("stop")["state"] == "finished"
    assert "has ended" in job.run("muster profile on", status=1).stderr
    for command in ("status", "ranks --watch", "rank 0", "topology", "steps", "timings"):
        assert job.run(f"muster {command}").stdout.strip()


def test_the_demo_tells_the_whole_story(job):
    text = job.run(f"{ROOT}/scripts/demo.sh", BUILD / "bin").stdout
    assert text.index("$ muster profile on") < text.index("\nep_dispatch ")
    assert "4 of 4, on 2 hosts" in text
    assert text.rindex("finished") > text.index("$ muster stop")


def test_the_example_runs(job):
    done = job.run(f"muster run -n 2 --ep 2 --device cpu -- {BUILD}/examples/moe_layer")
    assert done.stdout == "loss 4.25, dx 1.25 1.5\n"


def test_libmuster_keeps_to_itself(job):
    library = BUILD / "lib" / "libmuster.so"
    needed = (
        job.run(f"ldd {library}").stdout + job.run(f"ldd {BUILD}/libexec/muster-trainer").stdout
    )
    for unwanted in ("libgrpc", "libprotobuf", "libabsl", "libcuda", "libnccl"):
        assert unwanted not in needed
    symbols = job.run(f"nm --dynamic --defined-only --demangle {library}").stdout.splitlines()
    assert symbols
    ours = ("muster::", "muster_observer_")
    assert [line for line in symbols if not line.split(" ", 2)[2].startswith(ours)] == []
