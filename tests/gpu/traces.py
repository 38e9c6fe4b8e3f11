"""Reads the collectives of each step from a trace by PyTorch's profiler."""

import json
import math
import re
from dataclasses import dataclass

# Each op's name in Muster, and the argument that has its size. Every tensor is fp32.
OPS = {
    "c10d::allreduce_": ("all_reduce", 0),
    "c10d::broadcast_": ("broadcast", 0),
    "c10d::_allgather_base_": ("all_gather", 0),
    "c10d::_reduce_scatter_base_": ("reduce_scatter", 1),
    "c10d::alltoall_base_": ("all_to_all", 0),
    "c10d::send": ("send", 0),
    "c10d::recv_": ("recv", 0),
}


@dataclass
class Step:
    calls: list  # Each one's op and bytes, in order.
    kernels: list  # Each NCCL kernel's name and microseconds, in the order of their launches.

    def sizes(self):
        """The count and the bytes of each op."""
        sizes = {}
        for op, size in self.calls:
            count, total = sizes.get(op, (0, 0))
            sizes[op] = count + 1, total + size
        return sizes

    def times_us(self):
        """The total of each op. Those of a batch share one kernel, and each get its whole time."""
        launches = []
        for op, _ in self.calls:
            if op in ("send", "recv") and launches and launches[-1][0] in ("send", "recv"):
                launches[-1].append(op)
            else:
                launches.append([op])
        assert len(launches) == len(self.kernels), f"{launches} do not match {self.kernels}"
        totals = dict.fromkeys(self.sizes(), 0)
        for ops, (_, microseconds) in zip(launches, self.kernels, strict=True):
            for op in ops:
                totals[op] += microseconds
        return totals


def read_steps(path):
    """By number, for the regions that are named `step N`."""
    events = [each for each in json.loads(path.read_text())["traceEvents"] if each["ph"] == "X"]
    events.sort(key=lambda event: event["ts"])
    steps = {}
    for region in events:
        number = re.fullmatch(r"step (\d+)", region["name"])
        if number and region["cat"] == "user_annotation":
            inside = [each for each in events if 0 <= each["ts"] - region["ts"] <= region["dur"]]
            steps[int(number[1])] = Step(_calls(inside), _kernels(inside))
    return steps


def _calls(events):
    calls = []
    for event in events:
        if event["name"].startswith("c10d::"):
            op, argument = OPS[event["name"]]
            dims = event["args"]["Input Dims"][argument]
            shapes = dims if event["args"]["Input type"][argument] == "TensorList" else [dims]
            calls.append((op, 4 * sum(map(math.prod, shapes))))
    return calls


def _kernels(events):
    kernels = [each for each in events if each.get("cat") == "kernel" and "nccl" in each["name"]]
    kernels.sort(key=lambda kernel: kernel["args"]["correlation"])
    return [(kernel["name"].partition("(")[0], kernel["dur"]) for kernel in kernels]
