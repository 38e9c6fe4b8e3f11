"""PyTorch's side of ranks.py: expert-parallel dispatch and combine as they are usually written.

It also times Muster as Python calls it. It takes ranks_bench's arguments and prints as that does.
It fails unless its results match those that ranks_bench has left in the folder.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import muster
import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class Plan:
    send_order: Tensor  # For each row that is sent: its slot.
    expert_order: Tensor  # For each row by expert: its place among those that arrived.
    sent: list[int]
    received: list[int]


def all_to_all(rows: Tensor, received: list[int], sent: list[int]) -> Tensor:
    out = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(out, rows, received, sent)
    return out


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def dispatch(tokens: Tensor, ids: Tensor, num_experts: int) -> tuple[Tensor, Plan]:
    size = dist.get_world_size()
    send_order = torch.argsort(ids.flatten(), stable=True)
    counts = torch.bincount(ids.flatten(), minlength=num_experts)
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts)
    sent, received = (each.view(size, -1).sum(1).tolist() for each in (counts, arriving))
    arrived = all_to_all(tokens.index_select(0, send_order // ids.shape[1]), received, sent)

    local_experts = torch.arange(num_experts, device=ids.device) % (num_experts // size)
    expert_order = torch.argsort(local_experts.repeat_interleave(arriving), stable=True)
    return arrived.index_select(0, expert_order), Plan(send_order, expert_order, sent, received)


def send_back(rows: Tensor, plan: Plan) -> Tensor:
    return all_to_all(rows.index_select(0, inverse(plan.expert_order)), plan.sent, plan.received)


def combine_by_index_add(rows: Tensor, plan: Plan, weights: Tensor) -> Tensor:
    num_tokens, top_k = weights.shape
    back = send_back(rows, plan).mul_(weights.flatten()[plan.send_order, None].to(rows.dtype))
    return rows.new_zeros(num_tokens, rows.shape[1]).index_add_(0, plan.send_order // top_k, back)


def combine_by_gather(rows: Tensor, plan: Plan, weights: Tensor) -> Tensor:
    by_slot = send_back(rows, plan).index_select(0, inverse(plan.send_order))
    return by_slot.view(*weights.shape, -1).mul_(weights[..., None].to(rows.dtype)).sum(1)


def read_floats(path: Path) -> Tensor:
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32)


def print_times(name: str, work: Callable[[], object], repeats: int, device: torch.device) -> None:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    times = []
    for _ in range(2 + repeats):
        dist.barrier()
        start = now()
        work()
        times.append(now() - start)
    print(name, *times[2:])


def main() -> None:
    folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    device = torch.device("cuda", rank) if sys.argv[4] == "cuda" else torch.device("cpu")
    num_tokens, hidden, num_experts, top_k, repeats = map(int, sys.argv[5:])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "torch-store"), size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)

    tokens = (torch.arange(num_tokens * hidden) + 17 * rank) % 251 / 128
    tokens = tokens.view(num_tokens, hidden).to(device, torch.bfloat16)
    weights = ((torch.arange(num_tokens * top_k) % 13 + 1) / 16).view(-1, top_k).to(device)
    ids = read_floats(folder / f"ids-{rank}").view(-1, top_k).to(device, torch.int64)

    rows, plan = dispatch(tokens, ids, num_experts)
    results = [("rows", rows, 0.0)]
    results += [
        ("combined", f(rows, plan, weights), 0.03)
        for f in (combine_by_index_add, combine_by_gather)
    ]
    for name, result, tolerance in results:
        musters = read_floats(folder / f"{name}-{rank}")
        torch.testing.assert_close(result[:, 0].float().cpu(), musters, rtol=tolerance, atol=0)

    assert dist.group.WORLD is not None
    experts = muster.ExpertParallel(num_experts, dist.group.WORLD)
    same_rows, row_weights, its_plan = experts.dispatch(tokens, ids, weights)
    assert torch.equal(same_rows, rows)
    del same_rows

    copy = torch.empty_like(rows)
    works: dict[str, Callable[[], object]] = {
        "dispatch": lambda: dispatch(tokens, ids, num_experts),
        "index_add": lambda: combine_by_index_add(rows, plan, weights),
        "gather": lambda: combine_by_gather(rows, plan, weights),
        "muster_dispatch": lambda: experts.dispatch(tokens, ids, weights),
        "muster_combine": lambda: experts.combine(rows, its_plan, row_weights),
        "copy": lambda: copy.copy_(rows),
    }
    for name, work in works.items():
        print_times(name, work, repeats, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
