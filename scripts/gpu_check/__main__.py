"""Proves Muster on this machine's GPU, in stages, and writes a report after each.

A call ends within 10 minutes. The next one goes on with the stages that have not run, and then
with those that failed. It exits with 0 once all that were asked for have passed or been skipped,
1 if one has failed, 2 if it cannot begin, and 3 if it must be called again.
"""

import argparse
import fcntl
import os
import signal
import sys
from pathlib import Path

from gpu_check import CannotCheckError
from gpu_check.kit import Kit
from gpu_check.machine import describe_checkout, describe_machine
from gpu_check.report import Report
from gpu_check.schedule import run_stages
from gpu_check.stages import stages_for

STATE = "gpu-check-state"  # Nothing outside this folder is ever deleted.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("stages", nargs="*", help="run these, even if they have passed")
    parser.add_argument("--kit", type=Path, default="build/gpu-kit", help="from `make gpu-kit`")
    parser.add_argument(
        "--work", type=Path, default="build/gpu-check", help=f"gets the report, the log and {STATE}"
    )
    parser.add_argument("--out", type=Path, help="also gets the report and the log")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU for the GPU")
    return parser.parse_args()


def make_folder(flag: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotCheckError(f"{flag} must name a folder that can be made: {error}") from None


def lock_until_exit(folder: Path) -> None:
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CannotCheckError(f"another call is running in {folder.parent}") from None


def main() -> int:
    arguments = parse_arguments()
    state = arguments.work.resolve() / STATE
    kit = Kit(arguments.kit, state / "kit")
    stages = stages_for(kit, arguments.rehearse)
    names = [stage.name for stage in stages]
    for name in arguments.stages:
        if name not in names:
            raise CannotCheckError(f"'{name}' is none of the stages, which are: {' '.join(names)}")
    machine = describe_machine(arguments.rehearse)
    make_folder("--work", state)
    lock_until_exit(state)
    folders = [arguments.work]
    if arguments.out is not None:
        make_folder("--out", arguments.out)
        folders.append(arguments.out)
    kit.unpack()
    report = Report(state, folders, [*machine, kit.description, *describe_checkout()], stages)
    status = run_stages(stages, arguments.stages, report, state / "stage")
    print(f"{report.verdict()}. The report is in {folders[-1]}/report.md.")
    return status


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main())
    except (CannotCheckError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
