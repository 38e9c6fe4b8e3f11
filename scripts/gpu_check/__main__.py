"""Proves Muster on this machine's GPU, in stages, and writes a report after each.

A call ends within 10 minutes. The next one goes on with the stages that have not run, and then
with those that failed. It exits with 0 once all have passed, 1 if one has failed, 2 if it cannot
begin, and 3 if it must be called again.
"""

import argparse
import signal
import sys
from pathlib import Path

from gpu_check import CannotCheckError
from gpu_check.kit import Kit
from gpu_check.machine import describe_machine
from gpu_check.report import Report
from gpu_check.schedule import run_stages
from gpu_check.stages import stages_for


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("stages", nargs="*", help="run these, even if they have passed")
    parser.add_argument("--kit", type=Path, default="build/gpu-kit", help="from `make gpu-kit`")
    parser.add_argument(
        "--work", type=Path, default="build/gpu-check", help="keeps what has run, between calls"
    )
    parser.add_argument("--out", type=Path, help="also gets the report and the log")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU for the GPU")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    work = arguments.work.resolve()
    kit = Kit(arguments.kit, work / "kit")
    stages = stages_for(kit, arguments.rehearse)
    names = [stage.name for stage in stages]
    for name in arguments.stages:
        if name not in names:
            raise CannotCheckError(f"'{name}' is none of the stages, which are: {' '.join(names)}")
    machine = describe_machine(arguments.rehearse)
    kit.unpack()
    report = Report(work, arguments.out, [*machine, kit.description], stages)
    status = run_stages(stages, arguments.stages, report, work)
    print(f"{report.verdict()}. The report is in {arguments.out or arguments.work}/report.md.")
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except (CannotCheckError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
