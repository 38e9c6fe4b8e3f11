"""What a training script says of itself: its losses, and Flight Recorder's view of steps 1 to 3."""

import json
import math
import os
import pickle
from pathlib import Path

import torch

STEPS = 6
ELEMENT_BYTES = {"Byte": 1, "BFloat16": 2, "Float": 4, "Int": 4, "Double": 8, "Long": 8}

torch.set_num_threads(1)
torch.manual_seed(0)
_losses, _marks = [], []


def _entries():
    return pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]


def new_model():
    layers = [torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 16)]
    return torch.nn.Sequential(*layers)


def batch(step):
    generator = torch.Generator().manual_seed(100 * step + int(os.environ["RANK"]))
    return torch.randn(4, 16, generator=generator)


def note_loss(loss):
    _losses.append(loss.item().hex())


def end_step():
    _marks.append(len(_entries()))


def write(**more):
    ops = {}
    for entry in _entries()[_marks[0] : _marks[3]]:
        tensors = zip(entry["output_sizes"], entry["output_dtypes"], strict=True)
        size = sum(math.prod(shape) * ELEMENT_BYTES[dtype] for shape, dtype in tensors)
        count, total = ops.get(name := entry["profiling_name"].removeprefix("gloo:"), (0, 0))
        ops[name] = count + 1, total + size
    report = {"losses": _losses, "ops": ops, **more}
    Path(f"witness-{os.environ['RANK']}.json").write_text(json.dumps(report))
