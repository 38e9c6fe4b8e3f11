"""Compiled DDP with a functional collective in its graph, two optimizers and a DataLoader."""

import torch
import torch.distributed as dist
import witness
from torch.distributed import _functional_collectives as functional


def main():
    dist.init_process_group("gloo")
    plain = witness.new_model()
    model = torch.nn.parallel.DistributedDataParallel(plain)
    optimizers = [torch.optim.Adam(plain[0].parameters()), torch.optim.SGD(plain[2].parameters())]

    @torch.compile(backend="aot_eager", fullgraph=True)
    def centred(inputs):
        return inputs - functional.all_reduce(inputs.sum(0), "sum", dist.group.WORLD) / 8

    model = torch.compile(model, backend="aot_eager")
    batches = [witness.batch(step) for step in range(witness.STEPS)]
    for inputs in torch.utils.data.DataLoader(batches, batch_size=None, num_workers=1):
        loss = model(centred(inputs)).square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        witness.note_loss(loss)
        witness.end_step()
    witness.write()
    dist.destroy_process_group()


main()
