"""torchtitan on the CPU, in ranks that have been forked and have a Gloo world.

It is given an attention that has a backward pass there. Import this before torchtitan.
"""

from dataclasses import dataclass

import jobs.trainers.titan_device  # noqa: F401
import spmd_types as spmd
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.components import loss, optim
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import PrecisionConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.qwen3 import flavors
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

LENGTH = 16


def _all_to_all(outputs, inputs, group):
    received = torch.cat(outputs)
    sizes = [len(each) for each in outputs]
    dist.all_to_all_single(received, torch.cat(inputs), sizes, list(map(len, inputs)), group)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part)


def make_up_for_gloo():
    """Its all_to_all takes only parts of one size, and it cannot scale as it sums."""
    dist.all_to_all = _all_to_all
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_for_a_plain_sum(module, factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor_for_a_plain_sum


class Attention(InnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, **_):
        with spmd.no_typecheck():
            by_head = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
            attend = torch.nn.functional.scaled_dot_product_attention
            output = attend(*by_head, is_causal=True).transpose(0, 1)
        if spmd.is_type_checking():
            spmd.assert_type_like(output, q_THK)
        return output


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    encode = decode = get_vocab_size = None

    def __init__(self, config, tokenizer_path):
        super().__init__()


class RandomTokens(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    state_dict = load_state_dict = None

    def __init__(self, config, dp_rank, **_):
        self.generator = torch.Generator().manual_seed(dp_rank)

    def __iter__(self):
        while True:
            tokens = torch.randint(256, (LENGTH + 1,), generator=self.generator)
            yield TokenizedTrainingMicrobatch(
                input=tokens[:-1],
                labels=tokens[1:],
                positions=torch.arange(LENGTH),
                padding_mask=torch.zeros(LENGTH, dtype=torch.bool),
                loss_token_counts=torch.tensor(LENGTH),
                routing_token_counts=torch.tensor([LENGTH]),
            )


def small_qwen3(num_layers=2, **degrees):
    """The recipe of a Trainer, for layers of four experts each."""
    parallelism = ParallelismConfig(**degrees)
    model = flavors.build_model_config("debugmodel_moe", seq_len=LENGTH, parallelism=parallelism)
    rope = model.layers[0].attention.rope
    model.layers = flavors._build_qwen3_moe_layers(
        n_layers=num_layers,
        dim=model.dim,
        n_heads=4,
        n_kv_heads=4,
        head_dim=rope.dim,
        moe_hidden_dim=16,
        num_experts=4,
        top_k=2,
        attn_backend="varlen",
        rope=rope,
        enable_sp=parallelism.enable_sequence_parallel,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    model.local_compile.regions = []
    for layer in model.layers:
        sharding = layer.attention.inner_attention.sharding_config
        layer.attention.inner_attention = Attention.Config(sharding_config=sharding)
    config = Trainer.Config(
        model=model,
        precision=PrecisionConfig(param_dtype="float32"),
        loss=loss.CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=optim.Optim.Config(
            # With so large an eps, it does not blow up the rounding errors of tiny gradients.
            optimizer=optim.OptimizersContainer.Config(
                optimizers=[optim.AdamW.Config(pattern=".*", lr=0.1, eps=1.0)]
            ),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=1),
        ),
        training=TrainingConfig(
            steps=3, num_tokens_per_microbatch_per_dp_rank=LENGTH, disable_accelerator_graphs=True
        ),
        parallelism=parallelism,
        tokenizer=NoTokenizer.Config(),
        hf_assets_path=".",
        dataloader=RandomTokens.Config(),
        metrics=MetricsProcessor.Config(log_freq=1),
    )
    config.debug.seed = 0
    return config


def expert_parallel():
    return small_qwen3(expert_parallel_degree=2)
