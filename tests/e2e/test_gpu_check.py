"""`make gpu-check`'s runner, on made-up stages. `make gpu-rehearsal` runs the real ones."""

import shutil
import signal
import sys
import time

import pytest
from gpu_check.processes import Command
from gpu_check.report import Report
from gpu_check.schedule import FAILED, PASSED, UNFINISHED, run_stages
from gpu_check.stages import Stage
from harness import BUILD, ROOT, is_alive, wait_for

SCRIPT = ROOT / "scripts" / "gpu-check.sh"
GTEST = BUILD / "tests" / "common_test"
PYTEST_FILE = """
import pytest
def test_figure(record_property):
    record_property("loss", 1.5)
def test_wrong():
    raise ValueError
def test_elsewhere():
    pytest.skip("needs eight GPUs")
"""


def gtest_stage(name, *commands, limit=60):
    def run(shell, found):
        for ended in shell.run(*(Command(line) for line in commands)):
            found.read_gtest(name, ended)

    return Stage(name, name, limit, run)


@pytest.fixture
def call(tmp_path):
    (tmp_path / "out").mkdir()

    def call(stages, named=(), seconds=570, kit="first"):
        report = Report(tmp_path, [tmp_path / "out"], [kit], stages)
        status = run_stages(stages, named, report, tmp_path / "stage", time.monotonic() + seconds)
        return status, (tmp_path / "out" / "report.md").read_text()

    return call


def test_a_second_call_goes_on_and_takes_the_failed_stages_last(call, tmp_path):
    ran, broken = [], {"b"}

    def stage(name, limit):
        def run(shell, found):
            # Those before it are in the report already.
            report = (tmp_path / "out" / "report.md").read_text()
            assert all(f"`{each}` | not run" not in report for each in ran[-1:])
            ran.append(name)
            found.num_passed = 1
            found.failures += [name] * (name in broken)

        return Stage(name, name, limit, run)

    stages = [stage("a", 10), stage("b", 10), stage("c", 600), stage("d", 10)]
    status, report = call(stages)
    assert (status, ran) == (FAILED, ["a", "b", "d"])
    assert "FAILED, and 1 of 4 stages are left" in report
    broken.clear()
    status, report = call(stages)
    assert (status, ran[3:]) == (PASSED, ["c", "b"])
    assert report.count("| passed |") == 4
    assert (call(stages)[0], ran[5:]) == (PASSED, [])
    assert (call(stages, ["d"])[0], ran[5:]) == (PASSED, ["d"])
    ran.clear()
    assert (call(stages, kit="second")[0], ran) == (UNFINISHED, ["a", "b", "d"])
    assert (call(stages, ["a", "c"], kit="second")[0], ran[3:]) == (UNFINISHED, ["a"])
    assert (call(stages, ["a", "c"], kit="second")[0], ran[4:]) == (PASSED, ["c"])


def test_a_stage_passes_only_if_it_runs_a_test_and_ends_well(call):
    stages = [
        gtest_stage("some", [GTEST, "--gtest_filter=Histogram*"]),
        gtest_stage("none", [GTEST, "--gtest_filter=Nothing*"]),
        gtest_stage("late", ["sh", "-c", f"{GTEST} --gtest_filter='Histogram*'; exit 9"]),
    ]
    status, report = call(stages)
    assert status == FAILED
    assert "`some` | passed" in report
    assert "FAILED: it ran no test" in report
    assert "FAILED: late ended with status 9" in report


def test_a_stage_past_its_limit_is_stopped_with_its_children(call, tmp_path):
    script = f"sleep 600 & echo $! > {tmp_path}/pid; echo stuck here; wait"
    status, report = call([gtest_stage("slow", ["sh", "-c", script], limit=1)])
    assert status == FAILED
    assert "it was stopped after 1 s" in report
    assert "stuck here\n" in (tmp_path / "out" / "log.txt").read_text()
    wait_for(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_ranks_do_not_wait_for_one_that_has_crashed(call):
    status, report = call([gtest_stage("ranks", ["sleep", "600"], ["sh", "-c", "kill -9 $$"])])
    assert status == FAILED
    assert "status -9" in report
    assert "stopped after" not in report


def test_pytests_failures_skips_and_figures_reach_the_report(call, tmp_path):
    (tmp_path / "test_some.py").write_text(PYTEST_FILE)
    line = [sys.executable, "-m", "pytest", tmp_path, f"--junit-xml={tmp_path}/results.xml"]

    def run(shell, found):
        found.read_pytest(tmp_path / "results.xml", *shell.run(Command(line)))

    status, report = call([Stage("some", "Some", 60, run)])
    assert status == FAILED
    for words in ("1 passed, 1 failed, 1 skipped", "FAILED: test_wrong", "eight GPUs", "loss: 1.5"):
        assert words in report


def test_it_names_what_it_lacks_and_writes_no_report(job):
    def complaint(*arguments):
        return job.run(SCRIPT, *arguments, status=2, env={"PYTHON": sys.executable}).stderr

    assert ("works here" if shutil.which("nvidia-smi") else "no GPU") in complaint()
    assert "none of the stages, which are: main_job" in complaint("build")
    assert "make gpu-kit" in complaint("--rehearse", "--kit", "kit")
    (kit := job.directory / "kit").mkdir()
    (kit / "kit.tar.gz").touch()
    (kit / "source.txt").touch()
    (kit / "python.txt").write_text("2.7\n")
    assert "the kit is for Python 2.7" in complaint("--rehearse", "--kit", "kit")
    assert "--out must name a folder" in complaint("--rehearse", "--out", "kit/source.txt")
    assert not list(job.directory.rglob("report.md"))


def test_a_call_keeps_others_out_and_a_hangup_leaves_its_log_and_no_process(job):
    def put(name, text):
        (file := job.directory / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)

    put("tests/bin/library_test", "#!/bin/sh\necho stuck here; echo $$ > pid; exec sleep 600\n")
    put("packages/nothing", "")
    put("torch/__init__.py", "__version__ = 'none'")
    put("kit/python.txt", "{}.{}".format(*sys.version_info))
    put("kit/source.txt", "made up")
    put("stage/notes", "mine")
    job.run("tar -czf kit/kit.tar.gz packages tests")
    job.env["PYTHON"] = sys.executable
    line = f"{SCRIPT} --rehearse --kit kit --work . suite"

    first = job.start(f"env --default-signal=HUP {line}")
    pid_file = job.directory / "pid"
    pid = int(wait_for(lambda: pid_file.exists() and pid_file.read_text()))
    assert "another call is running" in job.run(line, status=2).stderr
    first.send_signal(signal.SIGHUP)
    assert first.finish() == 130
    assert not is_alive(pid)
    assert "stuck here\n" in (job.directory / "log.txt").read_text()
    assert (job.directory / "kit/kit.tar.gz").exists()
    assert (job.directory / "stage/notes").exists()
