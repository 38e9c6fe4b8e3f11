"""Measures the planner, and then a whole MoE layer with and without spare experts.

The layer runs forward and backward on two CPU ranks, with SwiGLU experts in fp32. Its forms take
turns, and each ratio is the median over the rounds. A round's time is the slower rank's.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import muster
import torch
import torch.distributed as dist
from table import print_table
from torch import Tensor
from torch.multiprocessing.spawn import spawn

RANKS, ROUNDS = 2, 31
TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 2048, 512, 1024, 8, 2
FEW_TOKENS = 256

Layers = tuple[muster.ExpertParallel, muster.ExpertParallel]  # Without and with a spare expert.


def plan(
    program: Path, name: str, loads: Sequence[Sequence[int]], *layout: int | str
) -> dict[str, str]:
    """`layout` is the ranks, the ranks on a host, the spare experts, and whose default costs."""
    lines = "".join(" ".join(map(str, load)) + "\n" for load in loads)
    output = subprocess.check_output([program, *map(str, layout)], input=lines, text=True)
    rows = [map(float, line.split()) for line in output.splitlines()]
    before, after, loans, planning, splitting = zip(*rows, strict=True)
    both = list(map(sum, zip(planning, splitting, strict=True)))

    def spread(values: Sequence[float], digits: int) -> str:
        return f"{statistics.median(values):.{digits}f} / {max(values):.{digits}f}"

    return {
        "Load": name,
        "Experts, ranks, on a host, spares, costs": ", ".join(map(str, (len(loads[0]), *layout))),
        "Before": spread(before, 2),
        "After": spread(after, 3),
        "Loans": spread(loans, 0),
        "Planning, us": spread(planning, 0),
        "With the split, us": spread(both, 0),
    }


def measure_planner(program: Path, real: Path | None) -> None:
    draw = random.Random(1).lognormvariate
    skewed = [[int(draw(8.5, 1)) for _ in range(256)] for _ in range(50)]
    rows = [plan(program, "Log-normal", skewed, 64, per_host, 2, "cpu") for per_host in (64, 8, 1)]
    rows.append(plan(program, "One hot expert", [[2**21] + [0] * 255], 64, 8, 1, "cpu"))
    if real is not None:
        loads = [json.loads(line)["rows_per_expert"] for line in real.read_text().splitlines()]
        rows += [plan(program, real.stem, loads, 8, 8, spares, "cpu") for spares in (1, 2)]
        small = [[8 * 4096 * 8 * count // sum(load) for count in load] for load in loads]
        name = "As 4,096 tokens on each rank"
        rows += [plan(program, name, small, 8, per_host, 2, "gpu") for per_host in (8, 4, 1)]
    print("The planner, as median / worst. Before and after are the busiest rank over the mean:\n")
    print_table(rows)


def route(first_ranks_share: float) -> Tensor:
    """Each token's experts, at random. Any skew comes from the first expert."""
    own = EXPERTS // RANKS
    odds = torch.ones(EXPERTS)
    odds[0] += own * (first_ranks_share / (1 - first_ranks_share) - 1)
    return torch.multinomial(odds, TOKENS * TOP_K, replacement=True).view(TOKENS, TOP_K)


def run_layer(layer: muster.ExpertParallel, ids: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    tokens, weights, *own = inputs
    rows, row_weights, plan = layer.dispatch(
        tokens, ids, weights, lend=own if layer.spare_experts else ()
    )
    experts = [*zip(*own, strict=True), *zip(*plan.borrowed, strict=True)]
    results = []
    for block, (up, down) in zip(rows.split(plan.rows_per_expert.tolist()), experts, strict=True):
        if len(block) > 0:
            gate, value = (block @ up).chunk(2, dim=1)
            results.append((torch.nn.functional.silu(gate) * value) @ down)
    output = layer.combine(torch.cat(results), plan, row_weights)
    return [output, *torch.autograd.grad(output, inputs, tokens.detach())]


def take_turns(works: Sequence[Callable[[], object]]) -> Tensor:
    """Returns seconds [works, rounds]."""
    seconds = torch.zeros(len(works), ROUNDS)
    order = list(range(len(works)))
    for turn in range(ROUNDS):
        random.Random(turn).shuffle(order)
        for row in order:
            dist.barrier()
            start = time.perf_counter()
            works[row]()
            seconds[row, turn] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds


def measure_loan(layers: Layers, inputs: list[Tensor]) -> float:
    """A loan's cost in rows, from a batch that is small enough to show it."""
    slots = torch.arange(FEW_TOKENS * TOP_K).view(FEW_TOKENS, TOP_K)
    even = slots % EXPERTS
    skewed = torch.where((even >= EXPERTS // RANKS) & (slots // EXPERTS % 2 == 0), 0, even)
    few = [*(each[:FEW_TOKENS] for each in inputs[:2]), *inputs[2:]]
    cases = (layers[0], even), (layers[0], skewed), (layers[1], skewed)
    plain, busy, balanced = take_turns([partial(run_layer, *case, few) for case in cases])
    return float(((balanced - plain) / (busy - plain)).median()) * slots.numel() / 2


def measure_layer(transport: Literal["peer", "network"], inputs: list[Tensor]) -> dict[str, str]:
    assert dist.group.WORLD is not None
    new = partial(muster.ExpertParallel, EXPERTS, dist.group.WORLD, transport=transport)
    layers, routes = (new(), new(spare_experts=1)), (route(0.5), route(0.75))
    works = [partial(run_layer, layer, ids, inputs) for ids in routes for layer in layers]
    for plain, balanced in works[:2], works[2:]:
        torch.testing.assert_close(balanced(), plain(), rtol=1e-3, atol=1e-3)
    even, even_balanced, skewed, skewed_balanced = times = take_turns(works)
    medians = [f"{1e3 * row.median():.0f}" for row in times]
    return {
        "Transport": transport,
        "Imbalance 1.5, ms": " / ".join(medians[2:]),
        "Even, ms": " / ".join(medians[:2]),
        "Of the possible gain": f"{((skewed - skewed_balanced) / (skewed - even)).median():.0%}",
        "Lost on an even load": f"{(even_balanced / even).median() - 1:+.1%}",
        "A loan's cost, rows": f"{measure_loan(layers, inputs):.0f}",
    }


def be_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    inputs = [
        torch.randn(TOKENS, HIDDEN),
        torch.rand(TOKENS, TOP_K),
        torch.randn(EXPERTS // RANKS, HIDDEN, 2 * INNER) / HIDDEN**0.5,
        torch.randn(EXPERTS // RANKS, INNER, HIDDEN) / INNER**0.5,
    ]
    for each in inputs:
        each.requires_grad_()
    rows = [measure_layer("peer", inputs), measure_layer("network", inputs)]
    if rank == 0:
        print(f"A whole layer on {RANKS} ranks, cpu, without / with one spare expert:\n")
        print_table(rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("planner_bench", type=Path)
    parser.add_argument("--loads", type=Path, help="JSON lines, each with 64 rows_per_expert")
    arguments = parser.parse_args()
    measure_planner(arguments.planner_bench, arguments.loads)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as temporary:
        spawn(be_rank, (temporary,), RANKS)
