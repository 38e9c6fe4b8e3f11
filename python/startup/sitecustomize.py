"""What `muster exec` and `--observe` put first on PYTHONPATH, for each Python to import."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    try:
        import muster_observer.native

        muster_observer.native.library_path = os.path.join(_HERE, "..", "libmuster.so")
        muster_observer.install()
    except Exception as error:  # No fault of Muster's may keep a program from starting.
        sys.stderr.write("muster: warning: this Python goes unobserved: " + repr(error) + "\n")


def _import_hidden_one() -> None:
    """Steps out of the way of the sitecustomize that would have been found without this one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_start()
_import_hidden_one()
