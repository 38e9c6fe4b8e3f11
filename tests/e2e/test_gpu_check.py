"""scripts/gpu-check.sh, as far as it goes with no GPU. `make gpu-rehearsal` runs every stage."""

import shutil

import pytest
from harness import BUILD, ROOT

SCRIPT = ROOT / "scripts" / "gpu-check.sh"


@pytest.fixture
def work(job):
    job.env["WORK"] = str(job.directory)
    return job.directory


@pytest.fixture
def simulator():
    if not (BUILD / "sim" / "tests" / "library_test").exists() or not shutil.which("nvcc"):
        pytest.skip("a rehearsal needs nvcc and the simulated GPU's build")


def test_with_no_gpu_it_says_so_and_fails(job, work):
    assert "no GPU" in job.run(SCRIPT, status=2).stderr
    assert not (work / "report.md").exists()


@pytest.mark.usefixtures("simulator")
def test_a_rehearsal_says_what_it_is_and_gives_no_figures(job, work):
    job.run(SCRIPT, "--rehearse", "kernels", "graphs", "ranks")
    report = (work / "report.md").read_text()
    assert report.count("| passed |") == 3
    assert "this is a rehearsal" in report
    assert "Figures" not in report


@pytest.mark.usefixtures("simulator")
def test_a_stage_that_runs_no_test_fails(job, work):
    empty_shard = {"GTEST_TOTAL_SHARDS": "1000", "GTEST_SHARD_INDEX": "999"}
    job.run(SCRIPT, "--rehearse", "graphs", env=empty_shard, status=1)
    assert (work / "report.md").read_text().startswith("# GPU check: FAILED")
