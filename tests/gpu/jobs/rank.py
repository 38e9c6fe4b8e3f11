"""What each script needs to be one of two ranks on one GPU, and to talk to its test."""

import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
DEVICE = os.environ["TEST_DEVICE"]
ON_GPU = DEVICE == "cuda"


def join():
    signal.alarm(300)  # In case the test itself is killed.
    if "MUSTER_GENERATION" not in os.environ:  # No muster-worker has seen to sharing the GPU.
        os.environ["NCCL_HOSTID"] = f"muster-test-{RANK}"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if ON_GPU:
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if ON_GPU else "gloo")


def synchronize():
    if ON_GPU:
        torch.cuda.synchronize()


def order(name):
    """What the test has last ordered under that name, or None."""
    path = Path(f"order-{name}")
    return json.loads(path.read_text()) if path.exists() else None


def wait_for_order(name):
    while (value := order(name)) is None:
        time.sleep(0.01)
    return value


def note(name, **facts):
    draft = Path(f"note-{RANK}.new")
    draft.write_text(json.dumps({"time": time.monotonic(), **facts}))
    draft.rename(f"note-{name}-{RANK}")
