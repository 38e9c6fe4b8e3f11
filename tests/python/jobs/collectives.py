"""Every kind of collective on four ranks, a step for each way of issuing them."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed import all_reduce as bound_at_import
from torch.distributed.device_mesh import init_device_mesh

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # A throwaway.
dist.destroy_process_group()
dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "dp_shard"))
tp, dp, ends = mesh.get_group("tp"), mesh.get_group("dp_shard"), dist.new_group([0, 3])
end_step = torch.optim.SGD([torch.zeros(1)]).step


def ones(count, dtype=torch.float32):
    return torch.ones(count, dtype=dtype)


end_step()

bound_at_import(ones(3, torch.bfloat16), group=tp)
dist.broadcast(ones(5, torch.int64), 0)
dist.reduce(ones(7), 0)
dist.all_gather([ones(2), ones(2)], ones(2), group=dp)
dist.reduce_scatter(ones(3), [ones(3), ones(3)], group=dp)
dist.all_to_all_single(ones(4 * (rank + 1)), ones(10), [rank + 1] * 4, [1, 2, 3, 4])
dist.gather(ones(2), [ones(2)] * 4 if rank == 1 else None, 1)
dist.scatter(ones(3), [ones(3)] * 4 if rank == 0 else None, 0)
dist.monitored_barrier()
if rank in (0, 3):
    dist.barrier(ends)
    (dist.recv if rank else dist.send)(ones(9, torch.uint8), 3 - rank, group=ends)
end_step()

with dist._coalescing_manager(tp):
    dist.all_reduce(ones(1), group=tp)
    dist.all_reduce(ones(2), group=tp)
for make in (functional.all_gather_tensor, functional.reduce_scatter_tensor):
    arguments = (0, dp) if make is functional.all_gather_tensor else ("sum", 0, dp)
    functional.wait_tensor(make(ones(4), *arguments))
try:
    dist.broadcast(ones(1), group_src=7, group=tp)
except (RuntimeError, ValueError):
    end_step()

# Were the call to wait, the others would never join it.
while rank > 0 and not Path("issued").exists():
    time.sleep(0.01)
work = dist.all_reduce(ones(1), async_op=True)
if rank == 0:
    time.sleep(0.3)
    assert not work.is_completed()
    Path("issued").touch()
while not work.is_completed():
    time.sleep(0.01)
time.sleep(1)  # This is no part of the op.
work.wait()
end_step()

for work in [dist.all_reduce(ones(1), group=tp, async_op=True) for _ in range(2000)]:
    work.wait()
dist.destroy_process_group()
