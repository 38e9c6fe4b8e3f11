"""scripts/check_skips.py, on reports that ctest and pytest have just written."""

import subprocess
import sys

import pytest
from harness import ROOT

CTEST_FILE = """
add_test(Runs true)
add_test(Suite.Skips/gpu sh -c "echo needs a GPU; exit 77")
set_tests_properties(Suite.Skips/gpu PROPERTIES SKIP_RETURN_CODE 77)
add_test(Off true)
set_tests_properties(Off PROPERTIES DISABLED ON)
"""
PYTEST_FILES = {
    "test_some.py": """
import pytest
@pytest.mark.parametrize("n", [1, 2])
def test_odd(n):
    if n == 1:
        pytest.skip("needs root")
@pytest.mark.xfail(reason="is broken")
def test_broken():
    raise ValueError
""",
    "test_whole.py": "import pytest; pytest.importorskip('no_such_package')",
}
ALLOWED = [
    "native | Suite.Skips/gpu        | needs a GPU",
    "native | Off                    | disabled",
    "python | test_some::test_odd[1] | needs root",
    "python | test_some::test_broken | is broken",
    "python | test_whole             | no_such_package",
]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    for name, text in {"CTestTestfile.cmake": CTEST_FILE, **PYTEST_FILES}.items():
        (folder / name).write_text(text)
    for line in (
        "ctest --output-junit native.xml",
        "ctest --output-junit idle.xml --tests-regex Skips",
        f"{sys.executable} -m pytest --junit-xml python.xml",
    ):
        subprocess.run(line.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def check(job, reports):
    def check(lines, runs=("native", "python"), status=1):
        (job.directory / "list").write_text("\n".join(["# A comment.", "", *lines]))
        files = [reports / f"{run}.xml" for run in runs]
        return job.run(ROOT / "scripts" / "check_skips.py", "list", *files, status=status).stderr

    return check


def test_listed_skips_pass_and_a_listed_test_may_run(check):
    check([*ALLOWED, "native | Runs | needs a GPU"], status=0)


@pytest.mark.parametrize("line", ALLOWED, ids=lambda line: line.split()[2])
def test_each_kind_of_skip_fails_unless_it_is_listed_with_its_reason(check, line):
    run, test, reason = (field.strip() for field in line.split("|"))
    others = [other for other in ALLOWED if other != line]
    # A reason is not found in the name of the test's file.
    for lines in (others, *([*others, f"{run} | {test} | {why}"] for why in ("other", ".py"))):
        fault, _ = check(lines).splitlines()
        assert fault.startswith(f"{run}: {test} may not be skipped")
        assert reason in fault


def test_a_line_holds_only_for_the_runs_that_it_names(check):
    said = check([*ALLOWED[1:], ALLOWED[0].replace("native", "python")])
    assert "native: Suite.Skips/gpu may not be skipped" in said
    assert "python: Suite.Skips/gpu is listed, but there is no such test" in said


def test_a_run_that_is_missing_or_ran_nothing_fails(check):
    assert "'sim' left no report" in check(ALLOWED, ("native", "python", "sim"))
    lines = ["native idle | Suite.Skips/gpu | needs a GPU", ALLOWED[1]]
    assert check(lines, ("native", "idle")).splitlines()[:-1] == ["idle: no test ran"]


def test_a_line_with_no_reason_is_refused(check):
    assert "list:3: expected" in check(["native | Off |"])
