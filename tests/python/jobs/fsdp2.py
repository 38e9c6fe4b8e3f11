import torch
import torch.distributed as dist
import witness
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
model = witness.new_model()
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(witness.STEPS):
    loss = model(witness.batch(step)).square().mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    witness.note_loss(loss)
    witness.end_step()
witness.write()
dist.destroy_process_group()
