"""ZeRO-3 with two micro-batches a step, and two parameter groups that are stepped one by one."""

import deepspeed
import torch
import witness

config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "zero_allow_untested_optimizer": True,
    "comms_logger": {"enabled": True},
}
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
deepspeed.init_distributed("gloo")
model = witness.new_model()
optimizer = torch.optim.Adam([{"params": model[i].parameters()} for i in (0, 2)])
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)


def logged_counts():
    log = deepspeed.comm.comms_logger.comms_dict
    return {name: sum(each[0] for each in sizes.values()) for name, sizes in log.items()}


logged = []
for step in range(witness.STEPS):
    for half in range(2):
        loss = engine(witness.batch(2 * step + half)).square().mean()
        engine.backward(loss)
        engine.step()
        witness.note_loss(loss)
    witness.end_step()
    logged.append(logged_counts())
witness.write(logged={name: count - logged[0].get(name, 0) for name, count in logged[3].items()})
torch.distributed.destroy_process_group()
