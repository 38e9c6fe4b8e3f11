"""The entry points that pip puts on PATH. Each becomes the program that the package carries."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

FOLDER = Path(__file__).with_name("bin")


def _become(name: str) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if not FOLDER.exists():
        sys.exit(f"{name}: an editable install has no programs; use the checkout's build/bin")
    try:
        os.execv(FOLDER / name, [name, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"{name}: cannot run {FOLDER / name}: {error.strerror}")


def muster() -> NoReturn:
    _become("muster")


def musterd() -> NoReturn:
    _become("musterd")


def muster_worker() -> NoReturn:
    _become("muster-worker")
