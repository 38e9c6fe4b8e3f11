"""What a stage has found, as read from the output of GoogleTest and pytest."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from gpu_check.processes import Ended


@dataclass
class Findings:
    num_passed: int = 0
    failures: list[str] = field(default_factory=list)
    skips: list[str] = field(default_factory=list)  # A reason for each test.
    figures: list[str] = field(default_factory=list)  # Lines of Markdown.
    why_not_run: str = ""  # For a stage that this machine cannot run at all.

    def check_status(self, what: str, ended: Ended) -> None:
        if ended.status != 0:
            self.failures.append(f"{what} ended with status {ended.status}")

    def read_gtest(self, what: str, ended: Ended) -> None:
        def each(pattern: str) -> list[str]:
            return re.findall(pattern, ended.output, re.MULTILINE)

        self.num_passed += len(each(r"^\[ +OK \]"))
        self.skips += each(r": Skipped\n(.*)")
        failed = each(r"^\[ +FAILED +\] (.+?)(?:, where .*)? \(\d+ ms\)$")
        self.failures += [f"{what}: {test}" for test in failed]
        if not failed:
            self.check_status(what, ended)

    def read_pytest(self, results: Path, ended: Ended) -> None:
        for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
            name = case.get("name", "")
            if not name:  # An interrupt has cut it short.
                continue
            if case.find("failure") is not None or case.find("error") is not None:
                self.failures.append(name)
            elif (skipped := case.find("skipped")) is not None:
                self.skips.append(skipped.get("message", ""))
            else:
                self.num_passed += 1
            if figures := [f"  - {p.get('name')}: {p.get('value')}" for p in case.iter("property")]:
                self.figures += [f"- `{name}`", *figures]
        if not self.failures:
            self.check_status("pytest", ended)
