"""A trainer whose peer is stopped: `abandoned.py SCENARIO STATUS`. See test_stopped_peer.py."""

import atexit
import ctypes
import faulthandler
import gc
import signal
import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist
from rank import DEVICE, ON_GPU, RANK, join, note, synchronize, wait_for_order

SCENARIO, STATUS = sys.argv[1], int(sys.argv[2])


class Bystander(threading.Thread):
    """Measures the longest time for which it could not run."""

    def __init__(self):
        super().__init__(daemon=True)
        self.longest_gap, self.is_wanted = 0.0, True

    def run(self):
        while self.is_wanted:
            start = time.monotonic()
            time.sleep(0.01)
            self.longest_gap = max(self.longest_gap, time.monotonic() - start)


def reach(stage, **facts):
    time.sleep(0.05)  # The bystander has yet to measure a gap that has only just ended.
    note(stage, longest_gap=bystander.longest_gap, **facts)


def finalize():
    reach("finalizing")
    bystander.is_wanted = False
    if bystander.is_alive():
        bystander.join()  # Its frame would keep this script's objects from being destroyed.


def all_reduce():
    """In `static` it runs beside Muster's calls. In the others they are queued behind it."""
    work = dist.all_reduce(gradients, async_op=True)
    if ON_GPU and SCENARIO != "static":
        work.wait()
    return work


def lose_the_peer(step):
    """Returns an all-reduce that will never end."""
    for _ in range(3):  # Loading a kernel would wait for the one that hangs.
        work = all_reduce()
        step()
        work.wait()
    synchronize()
    note("ready")
    wait_for_order(f"go-on-{RANK}")  # Rank 1 is stopped here.
    bystander.start()
    work = all_reduce()
    reach("issued")
    return work


def train_with_muster():
    import muster
    from problem import EXPERTS, STATIC, Problem

    session, problem = muster.init(["ep"]), Problem()
    experts = muster.ExpertParallel(EXPERTS, **(STATIC if SCENARIO == "static" else {}))

    def step():
        problem.step(experts, "ep")
        session.step()

    work = lose_the_peer(step)
    try:
        while True:
            step()
            time.sleep(1)  # Or CUDA's queue would fill, and block the host in one of its launches.
    except muster.Error as error:
        reach("failed", kind=type(error).__name__, text=str(error))
    wait_for_order("leave")
    reach("leaving", hangs=not work.is_completed())
    return experts


def drop_everything():
    """The package keeps a session and its groups for good, so this reaches into it."""
    from muster import _exit, _groups, session

    group = weakref.ref(_groups._named["ep"])
    _groups._named.clear()
    atexit.unregister(session.current()._flush)
    atexit.unregister(_exit.check_finally)
    del session.current()._snapshots
    core = vars(session.current()).pop("_core")
    gc.collect()
    was_last = group() is None and sys.getrefcount(core) == 2
    del core
    reach("dropped", was_last=was_last)


bystander = Bystander()
atexit.register(finalize)  # It runs after Muster's handlers, which are registered later.
faulthandler.register(signal.SIGUSR1)
join()
if not ON_GPU:  # The destructor of PyTorch's Gloo group would wait for its all-reduce.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))
gradients = torch.ones(1024, device=DEVICE)
dist.all_reduce(gradients)  # NCCL is loaded, and the ranks have met, before Muster's timeout runs.
synchronize()
if SCENARIO == "pytorch_alone":
    lose_the_peer(lambda: None)
    wait_for_order("leave")
else:
    experts = train_with_muster()
    if SCENARIO == "eager":
        del experts
        drop_everything()
    if SCENARIO == "aborting":
        dist.distributed_c10d._abort_process_group()
sys.exit(STATUS)
