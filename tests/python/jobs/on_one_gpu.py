"""Two NCCL ranks on one GPU, of which the second is always late."""

import os
import time

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
os.environ["NCCL_HOSTID"] = f"host-{rank}"  # Or NCCL would refuse to share the GPU.
dist.init_process_group("nccl")
experts = dist.new_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64, bias=False).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
sent, received = torch.ones(1024, device="cuda"), torch.empty(1024, device="cuda")


def settle():
    torch.cuda.synchronize()
    time.sleep(0.1 * rank)


for _ in range(5):
    settle()
    model(torch.ones(4, 64, device="cuda")).sum().backward()
    settle()
    dist.all_to_all_single(received, sent, group=experts, async_op=True).wait()
    settle()
    ops = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    optimizer.step()

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    dist.all_reduce(sent)
graph.replay()
settle()
dist.all_reduce(sent)
assert sent[0] == 4
del graph
dist.destroy_process_group()
