"""Runs each function that its test orders, and notes how that went.

A plain name is one of checks.py's, and `balancing.NAME` one of balancing.py's.
"""

import faulthandler
import importlib
import itertools
import os
import traceback

import muster
import torch.distributed as dist
from rank import RANK, join, note, synchronize, wait_for_order


def run(name, arguments, seconds):
    """Returns the check's figures, its error, and whether another can follow it."""
    print(f"Rank {RANK} begins {name}({arguments})")
    faulthandler.dump_traceback_later(seconds - 1)
    module, _, function = name.rpartition(".")
    try:
        try:
            check = getattr(importlib.import_module(module or "checks"), function)
            figures, error = check(**arguments), None
        except AssertionError:
            figures, error = None, traceback.format_exc()
            print(error)
        synchronize()
        if session is not None:
            session.step()
        return {"figures": figures, "error": error, "is_usable": True}
    except BaseException:  # pytest's own failures are no Exceptions.
        return {"figures": None, "error": traceback.format_exc(), "is_usable": False}
    finally:
        faulthandler.cancel_dump_traceback_later()


join()
session = muster.init(["ep"]) if "MUSTER_AGENT" in os.environ else None
note("started")
for number in itertools.count():
    if (wanted := wait_for_order(number)) == "end":
        break
    note(number, **run(**wanted))
dist.destroy_process_group()
