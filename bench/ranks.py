"""Times Muster's dispatch and combine beside plain PyTorch's, with a process for each rank.

The two take turns for several rounds on the same routing. A time is the median, over all repeats,
of the slowest rank's. Run it with a Python that has PyTorch and the muster package.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from array import array
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from memory import reuse_freed_memory
from table import print_table

ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class Shape(NamedTuple):
    tokens: int
    hidden: int
    experts: int
    top_k: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


SHAPES = [Shape(4096, 7168, 256, 8), Shape(4096, 4096, 8, 2), Shape(128, 7168, 256, 8)]


class Measurement:
    """One shape's values by name. Those from torch_ranks.py start with torch_."""

    def __init__(self, options: argparse.Namespace, shape: Shape, *, with_torch: bool = True):
        self.options = options
        self.shape = shape
        self.values: dict[str, list[float]] = defaultdict(list)
        self.ids = [self.choose_experts(random.Random(rank)) for rank in range(options.ranks)]
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as folder:
                for rank, ids in enumerate(self.ids):
                    flat = array("f", (expert for token in ids for expert in token))
                    Path(folder, f"ids-{rank}").write_bytes(flat.tobytes())
                self.run("", [options.program], folder)
                if with_torch:
                    script = Path(__file__).with_name("torch_ranks.py")
                    self.run("torch_", [sys.executable, str(script)], folder)

    def choose_experts(self, generator: random.Random) -> list[list[int]]:
        experts = range(self.shape.experts)
        return [generator.sample(experts, self.shape.top_k) for _ in range(self.shape.tokens)]

    def run(self, prefix: str, command: list[str], folder: str) -> None:
        options = self.options
        shared = [options.ranks, options.device, *self.shape, options.repeats]
        ranks = [
            subprocess.Popen(
                [*command, folder, str(rank), *map(str, shared)],
                env=ENVIRONMENT,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(options.ranks)
        ]
        outputs = [rank.communicate()[0].splitlines() for rank in ranks]
        if any(rank.returncode != 0 for rank in ranks):
            sys.exit(f"{command[-1]} failed on {self.shape}")
        for lines in zip(*outputs, strict=True):
            names, *repeats = zip(*(line.split() for line in lines), strict=True)
            self.values[prefix + names[0]] += [max(map(float, each)) for each in repeats]

    def __getitem__(self, name: str) -> float:
        return statistics.median(self.values[name])

    def ms(self, *names: str) -> str:
        return " / ".join(f"{1e3 * self[name]:.1f}" for name in names)

    def wire_bytes(self) -> int:
        """The most that any rank sends and receives."""
        crossings = [0] * self.options.ranks
        share = self.shape.experts // self.options.ranks
        for source, ids in enumerate(self.ids):
            for token in ids:
                for owner in {expert // share for expert in token} - {source}:
                    crossings[source] += 1
                    crossings[owner] += 1
        return max(crossings) * self.shape.hidden * 2


def speeds(m: Measurement) -> dict[str, str]:
    torch_combine = min("torch_index_add", "torch_gather", key=lambda name: m[name])

    def ratios(dispatch: str, combine: str) -> str:
        return f"{m['torch_dispatch'] / m[dispatch]:.1f}x / {m[torch_combine] / m[combine]:.1f}x"

    return {
        "Tokens, hidden, experts, top-k": str(m.shape),
        "PyTorch, ms": m.ms("torch_dispatch", torch_combine),
        "Muster, ms": m.ms("dispatch", "combine"),
        "Faster by": ratios("dispatch", "combine"),
        "From Python": ratios("torch_muster_dispatch", "torch_muster_combine"),
        "One copy of the rows, ms": m.ms("torch_copy"),
    }


def modes(m: Measurement) -> dict[str, str]:
    return {
        "Tokens, hidden, experts, top-k": str(m.shape),
        "Static, ms": m.ms("static_dispatch", "static_combine"),
        "FP8 dispatch, ms": m.ms("fp8_dispatch"),
        "Scratch over sent + received": " / ".join(
            f"{m[name] / m.wire_bytes():.3f}" for name in ("dispatch_scratch", "combine_scratch")
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the built ranks_bench")
    parser.add_argument("--ranks", type=int, default=2, choices=[2, 4, 8])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()

    measurements = [Measurement(options, shape) for shape in SHAPES]
    print(f"Dispatch / combine, bf16, {options.ranks} ranks, {options.device}:\n")
    print_table([speeds(m) for m in measurements])
    print_table([modes(m) for m in measurements])

    small = measurements[1]
    large = Measurement(
        options, small.shape._replace(tokens=10 * small.shape.tokens), with_torch=False
    )
    growth = " / ".join(f"{large[op] / small[op]:.1f}x" for op in ("dispatch", "combine"))
    print(f"Ten times the tokens ({large.shape}) take {growth} the time.")


if __name__ == "__main__":
    reuse_freed_memory()
    main()
