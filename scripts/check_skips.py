#!/usr/bin/env python3
"""Fails if a test was skipped that a list does not allow, by the JUnit files of ctest and pytest.

Each line of the list is `RUNS | TEST | REASON`. RUNS are reports' names, without .xml, and REASON
must be part of what the test says when it skips.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

# The reasons for which a test may skip, by run and test.
Allowed = dict[tuple[str, str], list[str]]

PYTEST_PLACE = re.compile(r"\S+\.py\W+\d+\W")
GTEST_REASON = re.compile(r": Skipped\n(.*)")


def read_list(path: Path) -> Allowed:
    allowed: Allowed = {}
    try:
        lines = path.read_text().splitlines()
    except OSError as error:
        sys.exit(f"the list cannot be read: {error}")
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        fields = [field.strip() for field in line.split("|", 2)]
        if len(fields) != 3 or not all(fields):
            sys.exit(f"{path}:{number}: expected RUNS | TEST | REASON")
        runs, test, reason = fields
        for run in runs.split():
            allowed.setdefault((run, test), []).append(reason)
    return allowed


def read_report(path: Path) -> Iterator[tuple[str, str | None]]:
    """Yields each test's name, with what it said if it did not run."""
    try:
        report = ElementTree.parse(path)
    except (OSError, ElementTree.ParseError) as error:
        sys.exit(f"the run '{path.stem}' left no report: {error}")
    for case in report.iter("testcase"):
        name, module = case.attrib["name"], case.get("classname", "")
        if module not in ("", name):  # ctest repeats the name.
            name = f"{module.rpartition('.')[2]}::{name}"
        skipped = case.find("skipped")
        if skipped is not None:
            said = " ".join([skipped.get("message", ""), *case.itertext()])
            said = PYTEST_PLACE.sub("", said)
            yield name, " ".join(GTEST_REASON.findall(said)) or said
        else:
            yield name, "disabled" if case.get("status") == "disabled" else None


def find_faults(allowed: Allowed, reports: list[Path]) -> Iterator[str]:
    runs = {report.stem for report in reports}
    unseen = {(run, test) for run, test in allowed if run in runs}
    for report in reports:
        run, tests = report.stem, list(read_report(report))
        if all(said is not None for _, said in tests):
            yield f"{run}: no test ran"
        for test, said in tests:
            unseen.discard((run, test))
            if said is not None and not any(why in said for why in allowed.get((run, test), [])):
                yield f"{run}: {test} may not be skipped, but said: {' '.join(said.split())}"
    for run, test in sorted(unseen):
        yield f"{run}: {test} is listed, but there is no such test"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list", type=Path)
    parser.add_argument("reports", type=Path, nargs="+")
    arguments = parser.parse_args()
    if faults := list(find_faults(read_list(arguments.list), arguments.reports)):
        sys.exit("\n".join([*faults, f"The tests that may skip are in {arguments.list}."]))
    print(f"No test was skipped that {arguments.list} does not allow.")


if __name__ == "__main__":
    main()
