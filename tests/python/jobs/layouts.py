"""A few steps of Megatron-Core or of a DeepSpeed pipeline, whichever has been imported."""

import sys

import torch
import torch.distributed as dist


def run_megatron():
    from megatron.core import parallel_state
    from megatron.core.optimizer import ChainedOptimizer, FP32Optimizer, OptimizerConfig

    dist.init_process_group("gloo")
    torch.cuda.current_device = lambda: "cpu"
    parallel_state.initialize_model_parallel(
        context_parallel_size=2, expert_model_parallel_size=2, order="tp-ep-dp-cp-pp"
    )
    tensor = torch.tensor
    torch.tensor = lambda *args, **kwargs: tensor(*args, **kwargs | {"device": "cpu"})
    config = OptimizerConfig(clip_grad=0.0)
    parts = [FP32Optimizer(torch.optim.SGD([torch.zeros(1)]), config, None) for _ in range(2)]
    optimizer = ChainedOptimizer(parts)
    optimizer.get_grad_norm = lambda: 0.0  # It would need a GPU.
    for _ in range(3):
        dist.all_reduce(torch.ones(1), group=parallel_state.get_expert_model_parallel_group())
        optimizer.step()


def run_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
    deepspeed.init_distributed("gloo")
    layers = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)]
    model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=torch.nn.functional.mse_loss)
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
    optimizer = torch.optim.SGD(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    batches = iter([(torch.ones(1, 4), torch.ones(1, 4))] * 6)
    for _ in range(3):
        engine.train_batch(batches)


run_megatron() if "megatron.core" in sys.modules else run_deepspeed()
dist.destroy_process_group()
