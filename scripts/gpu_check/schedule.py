"""Chooses the stages that a call has time for, and runs them."""

import shutil
import time
from pathlib import Path

from gpu_check.findings import Findings
from gpu_check.processes import GRACE_SECONDS, Shell
from gpu_check.report import Outcome, Report, Result
from gpu_check.stages import Stage

CALL_SECONDS = 570
PASSED, FAILED, UNFINISHED = 0, 1, 3

_started = time.monotonic()


def run_stages(
    stages: list[Stage],
    named: list[str],
    report: Report,
    scratch: Path,
    deadline: float | None = None,
) -> int:
    """Returns the exit status. It speaks of the `named` stages, or else of all."""
    deadline = deadline or _started + CALL_SECONDS
    if named:
        stages = [stage for stage in stages if stage.name in named]
        report.ask_for(stages)
    due = [stage for stage in stages if report.result_of(stage) is Result.NOT_RUN]
    due += [stage for stage in stages if report.result_of(stage) is Result.FAILED]
    for stage in due:
        if stage is due[0] or time.monotonic() + stage.limit_seconds + GRACE_SECONDS < deadline:
            print(f"{stage.title}: ", end="", flush=True)
            outcome = _run(stage, scratch, report)
            report.add(stage, outcome)
            print(f"{outcome.result.value}. {outcome.summary()}", flush=True)
    results = [report.result_of(stage) for stage in stages]
    if Result.FAILED in results:
        return FAILED
    return UNFINISHED if Result.NOT_RUN in results else PASSED


def _run(stage: Stage, folder: Path, report: Report) -> Outcome:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    start = time.monotonic()
    shell, found = Shell(folder, start + stage.limit_seconds), Findings()
    try:
        stage.run(shell, found)
    finally:
        report.keep_log(stage, shell.log)
    if shell.is_out_of_time:
        found.failures.append(f"it was stopped after {stage.limit_seconds:g} s")
    elif not (found.num_passed or found.failures or found.why_not_run):
        found.failures.append("it ran no test")
    return Outcome(round(time.monotonic() - start), found)
