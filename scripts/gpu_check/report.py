"""What has run so far: stages.json for the next call, and report.md and log.txt for people."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from gpu_check import CannotCheckError
from gpu_check.findings import Findings
from gpu_check.stages import Stage


class Result(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "skipped"
    NOT_RUN = "not run yet"


@dataclass
class Outcome:
    seconds: int
    found: Findings

    @property
    def result(self) -> Result:
        if self.found.failures:
            return Result.FAILED
        return Result.SKIPPED if self.found.why_not_run else Result.PASSED

    def summary(self) -> str:
        found = self.found
        if self.result is Result.SKIPPED:
            return found.why_not_run
        return (
            f"{found.num_passed} passed, {len(found.failures)} failed, {len(found.skips)} skipped"
        )


class Report:
    """It goes on from `state` only if `subject`, the machine and the kit, is the same."""

    def __init__(
        self, state: Path, folders: list[Path], subject: list[str], stages: list[Stage]
    ) -> None:
        self._file = state / "stages.json"
        self._folders, self._subject, self._stages = folders, subject, stages
        self._outcomes: dict[str, Outcome] = {}
        self._logs: dict[str, str] = {}
        self._last_named: list[str] = []
        if self._file.exists():
            try:
                self._resume(json.loads(self._file.read_text()))
            except (ValueError, KeyError, TypeError):
                raise CannotCheckError(f"{self._file} is damaged: delete it") from None
        self._write()

    def result_of(self, stage: Stage) -> Result:
        outcome = self._outcomes.get(stage.name)
        return outcome.result if outcome else Result.NOT_RUN

    def add(self, stage: Stage, outcome: Outcome) -> None:
        self._outcomes[stage.name] = outcome
        self._write()

    def keep_log(self, stage: Stage, log: str) -> None:
        self._logs[stage.name] = log
        self._write()

    def ask_for(self, stages: list[Stage]) -> None:
        """Makes them due again, unless this repeats a call that had no time for them all."""
        names = [stage.name for stage in stages]
        if names != self._last_named or Result.NOT_RUN not in map(self.result_of, stages):
            for name in names:
                self._outcomes.pop(name, None)
        self._last_named = names
        self._write()

    def verdict(self) -> str:
        results = Counter(map(self.result_of, self._stages))
        left = f"{results[Result.NOT_RUN]} of {len(self._stages)} stages are left for another call"
        if results[Result.FAILED]:
            return f"FAILED, and {left}" if results[Result.NOT_RUN] else "FAILED"
        return f"Unfinished: {left}" if results[Result.NOT_RUN] else "Passed"

    def _resume(self, saved: dict[str, Any]) -> None:
        if saved["subject"] != self._subject:
            return
        self._last_named, self._logs = saved["last_named"], saved["logs"]
        for name, each in saved["stages"].items():
            self._outcomes[name] = Outcome(each["seconds"], Findings(**each["found"]))

    def _write(self) -> None:
        state = {
            "subject": self._subject,
            "last_named": self._last_named,
            "stages": {name: asdict(outcome) for name, outcome in self._outcomes.items()},
            "logs": self._logs,
        }
        _replace(self._file, json.dumps(state, indent=1))
        log = "\n".join(f"=== {name}\n{log}" for name, log in self._logs.items())
        for folder in self._folders:
            _replace(folder / "report.md", "\n".join(self._lines()))
            _replace(folder / "log.txt", log)

    def _lines(self) -> Iterator[str]:
        yield f"# GPU check\n\n{self.verdict()}.\n"
        yield from (f"- {line}" for line in self._subject)
        yield "\n| Stage | Result | Seconds | Tests |\n|---|---|---|---|"
        for stage in self._stages:
            outcome = self._outcomes.get(stage.name)
            details = f"{outcome.seconds} | {outcome.summary()}" if outcome else " | "
            yield f"| `{stage.name}` | {self.result_of(stage).value} | {details} |"
        for stage in self._stages:
            found = self._outcomes[stage.name].found if stage.name in self._outcomes else Findings()
            lines = [f"- FAILED: {failure}" for failure in found.failures]
            lines += [f"- Skipped ({count}): {why}" for why, count in Counter(found.skips).items()]
            if lines := lines + found.figures:
                yield from (f"\n## {stage.title}\n", *lines)


def _replace(file: Path, text: str) -> None:
    unfinished = file.with_name(f"{file.name}.unfinished")
    unfinished.write_text(text + "\n")
    unfinished.replace(file)
