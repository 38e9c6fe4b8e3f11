"""Puts kernels_bench's results beside the PyTorch operations that give the same outputs.

kernels.py cpu|cuda RESULTS.json
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from memory import reuse_freed_memory
from table import print_table
from torch import Tensor

Work = Callable[[], object]


def microseconds(work: Work, device: str) -> float:
    """As kernels_bench times it: on a GPU, ten launches between two events."""

    def once() -> float:
        if device == "cpu":
            start = time.perf_counter()
            work()
            return (time.perf_counter() - start) * 1e6
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()
        first.record()
        for _ in range(10):
            work()
        last.record()
        last.synchronize()
        return float(first.elapsed_time(last)) * 1e3 / 10

    return statistics.median([once() for _ in range(9)][2:])


def quantize(tokens: Tensor) -> tuple[Tensor, Tensor]:
    blocks = tokens.view(len(tokens), -1, 128).float()
    scales = blocks.abs().amax(2, keepdim=True).clamp_(min=2.0**-100) / 448
    return blocks.div_(scales).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1), scales


def baselines(shape: str, device: str) -> dict[str, list[Work]]:
    """The ways to do each kernel's work for rank 0 of two, given the indices."""
    num_tokens, hidden, num_experts, top_k = map(int, shape.replace("/", "x").split("x"))
    ids = torch.rand(num_tokens, num_experts, device=device).topk(top_k).indices
    tokens = torch.randn(num_tokens, hidden, device=device, dtype=torch.bfloat16)
    is_local = ids < num_experts // 2
    slots = torch.argsort(ids.flatten(), stable=True)[: int(is_local.sum())]
    to_rows = slots // top_k
    to_both = torch.cat([to_rows, (~is_local).any(1).nonzero().flatten()])

    rows = tokens.index_select(0, to_both)
    weights = torch.rand(len(rows), 1, device=device, dtype=rows.dtype)
    # For each slot, its row or its token's place on the wire.
    gathered = torch.zeros(num_tokens, top_k, dtype=torch.int64, device=device)
    gathered[to_both[len(slots) :]] = torch.arange(len(slots), len(rows), device=device)[:, None]
    gathered.view(-1)[slots] = torch.arange(len(slots), device=device)
    slot_weights = torch.rand(num_tokens, top_k, 1, device=device, dtype=rows.dtype)

    def gather_and_sum() -> Tensor:
        by_slot = rows.index_select(0, gathered.flatten()).view(num_tokens, top_k, hidden)
        return by_slot.mul_(slot_weights).sum(1)

    def reduce_backward() -> tuple[Tensor, Tensor]:
        gradients = tokens.index_select(0, to_both)
        return torch.linalg.vecdot(gradients[: len(slots)], rows[: len(slots)]), gradients.mul_(
            weights
        )

    return {
        "pack": [lambda: tokens.index_select(0, to_both)],
        "pack_fp8": [lambda: [part.index_select(0, to_both) for part in quantize(tokens)]],
        "expand": [lambda: tokens.index_select(0, to_rows)],
        "reduce": [
            lambda: torch.zeros_like(tokens).index_add_(0, to_both, rows * weights),
            gather_and_sum,
        ],
        "reduce_backward": [reduce_backward],
        "count": [lambda: (torch.argsort(ids.flatten(), stable=True), ids.flatten().bincount())],
    }


def main() -> None:
    device, results = sys.argv[1:]
    torch.set_num_threads(1)
    works: dict[str, dict[str, list[Work]]] = {}
    rows = []
    for result in json.loads(Path(results).read_text())["benchmarks"]:
        kernel, sizes, experts = result["name"].split("/")[:3]
        shape = f"{sizes}/{experts}"
        if shape not in works:
            works = {shape: baselines(shape, device)}
        theirs = min(microseconds(work, device) for work in works[shape][kernel])
        moves_rows = "of_copy" in result
        rows.append(
            {
                "Kernel": kernel,
                "Shape": shape,
                "Muster, us": f"{result['real_time']:.0f}",
                "GB/s": f"{result['bytes_per_second'] / 1e9:.0f}" if moves_rows else "",
                "Of a copy": f"{result['of_copy']:.0%}" if moves_rows else "",
                "PyTorch, us": f"{theirs:.0f}",
                "Faster by": f"{theirs / result['real_time']:.1f}x",
            }
        )
    print(f"Kernels on {device}, beside PyTorch {torch.__version__}:\n")
    print_table(rows)


if __name__ == "__main__":
    reuse_freed_memory()
    main()
