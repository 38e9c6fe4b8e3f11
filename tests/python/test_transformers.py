import copy
from types import SimpleNamespace

import muster
import muster.transformers
import pytest
import torch
import torch.distributed as dist
import transformers
from deepspeed.utils import groups as deepspeed_groups
from ranks import on_ranks, summed, world
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer
from transformers.distributed import DistributedConfig
from transformers.integrations import deepspeed as integration

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "use_cache": False,
}
CONFIGS = {
    "mixtral": transformers.MixtralConfig(**SIZES, num_local_experts=4),
    "qwen3_moe": transformers.Qwen3MoeConfig(**SIZES, num_experts=4, moe_intermediate_size=8),
    # Its experts have biases, and transposed weights.
    "gpt_oss": transformers.GptOssConfig(**SIZES, num_local_experts=4, head_dim=8),
}
for each in CONFIGS.values():
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(each)]  # Imported before the forks.


def new_model(name="mixtral", **options):
    return AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[name]), **options)


def gradients(model):
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in model.named_parameters()
    }


def trainer_loss(model, tokens, labels):
    """Trainer's own compute_loss, with Ulysses on, and the model's gradients."""
    config = SimpleNamespace(sp_backend="deepspeed", sp_enabled=True, sp_size=2)
    trainer = SimpleNamespace(accelerator=SimpleNamespace(parallelism_config=config), model=model)
    model.zero_grad()
    inputs = {"input_ids": tokens, "shift_labels": labels}
    loss, outputs = Trainer.compute_loss(trainer, model, inputs, return_outputs=True)
    loss.backward()
    return loss, outputs.loss.isnan(), gradients(model)


@pytest.mark.parametrize("counts", [(3, 7), (5, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("old_zero3", [False, True])
@on_ranks(2)
def test_the_loss_equals_transformers_own(rank, counts, old_zero3, monkeypatch):
    deepspeed_groups.mpu = SimpleNamespace(get_sequence_parallel_group=world)
    if old_zero3:  # It averages gradients, where later ones sum them.
        version = integration.importlib.metadata.version
        monkeypatch.setattr(integration, "is_deepspeed_zero3_enabled", lambda: True)
        monkeypatch.setattr(
            "importlib.metadata.version",
            lambda name: "0.19.0" if name == "deepspeed" else version(name),
        )
    model, tokens = new_model(), torch.randint(32, (2, 1, 8))[rank]
    labels = tokens.masked_fill(torch.arange(8) >= counts[rank], -100)
    theirs = trainer_loss(model, tokens, labels)
    muster.transformers.install_loss()
    ours = trainer_loss(model, tokens, labels)
    assert "_Loss" in ours[0].grad_fn.name()
    assert ours[1] == (counts[rank] == 0)
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("name", "matmuls"),
    [
        ("mixtral", "eager"),
        ("mixtral", "batched_mm"),
        ("qwen3_moe", None),
        ("gpt_oss", "grouped_mm"),
    ],
)
@on_ranks(2)
def test_a_model_at_ep_2_under_ddp_matches_one_process(rank, name, matmuls):
    whole, tokens = new_model(name, experts_implementation=matmuls), torch.randint(32, (2, 3, 6))
    model = copy.deepcopy(whole)
    shards = muster.transformers.install_experts(model, world())
    assert [len(shard) for shard in shards] == [2] * (8 if name == "gpt_oss" else 4)
    if name == "qwen3_moe":
        model.gradient_checkpointing_enable()

    wanted = whole(input_ids=tokens.flatten(0, 1), labels=tokens.flatten(0, 1))
    wanted.loss.backward()
    ddp = DistributedDataParallel(model)
    got = ddp(input_ids=tokens[rank], labels=tokens[rank])
    got.loss.backward()
    assert_close(got.logits, wanted.logits.chunk(2)[rank])
    assert_close(
        gradients(model),
        {key: g.chunk(2)[rank] if ".experts." in key else g for key, g in gradients(whole).items()},
    )


@on_ranks(2)
def test_a_rank_whose_experts_nobody_chooses_gets_zero_gradients(rank):
    whole, tokens = new_model("gpt_oss"), torch.randint(32, (2, 1, 6))
    for layer in whole.model.layers:
        layer.mlp.router.bias.data[2:] = -1e4
    model = copy.deepcopy(whole)
    shards = muster.transformers.install_experts(model, world(), grad_reduction="sum")
    model(input_ids=tokens[rank]).logits.square().mean().backward()
    sum(whole(input_ids=own).logits.square().mean() for own in tokens).backward()
    assert all(shard.grad.any() == (rank == 0) for shard in shards)
    for (key, got), wanted in zip(gradients(model).items(), gradients(whole).values(), strict=True):
        assert_close(
            *((got, wanted.chunk(2)[rank]) if ".experts." in key else (summed(got), wanted))
        )


@on_ranks(2)
def test_distributed_config_takes_muster_as_its_ep_implementation(rank, tmp_path):
    whole, tokens = new_model("qwen3_moe"), torch.randint(32, (2, 3, 6))
    if rank == 0:
        whole.save_pretrained(tmp_path)
    dist.barrier()
    muster.transformers.register_ep_implementation()
    config = DistributedConfig(fsdp_size=2, ep_size=2, ep_implementation="muster")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, distributed_config=config).train()

    wanted = whole(input_ids=tokens.flatten(0, 1), labels=tokens.flatten(0, 1))
    wanted.loss.backward()
    got = model(input_ids=tokens[rank], labels=tokens[rank])
    got.loss.backward()
    assert muster._groups._of_torch
    assert_close(got.logits, wanted.logits.chunk(2)[rank])
    assert_close({key: g.full_tensor() for key, g in gradients(model).items()}, gradients(whole))


@on_ranks(2)
def test_what_cannot_be_sharded_is_refused_and_left_as_it_was(rank):
    with pytest.raises(muster.ArgumentError, match="Linear"):
        muster.transformers.install_experts(torch.nn.Linear(1, 1), world())
    model = new_model()
    first, last = (layer.mlp.experts for layer in model.model.layers)
    last.scale = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(muster.ArgumentError, match=r"layers\.1\.mlp\.experts\.scale"):
        muster.transformers.install_experts(model, world())
    assert len(first.down_proj) == 4
    del last.scale
    muster.transformers.install_experts(model, world())
    with pytest.raises(muster.ArgumentError, match="already"):
        muster.transformers.install_experts(model, world())


@on_ranks(2)
def test_a_copy_keeps_the_gradients_scale_and_wrappers_cannot_mix_the_experts(rank):
    model, tokens = new_model(), torch.randint(32, (2, 1, 6))[rank]
    muster.transformers.install_experts(model, world())
    copied, wrapped, sharded, spared = (copy.deepcopy(model) for _ in range(4))
    experts = {p for name, p in spared.named_parameters() if ".experts." in name}
    for each in (model, copied, fully_shard(spared, ignored_params=experts)):
        each(input_ids=tokens).logits.square().mean().backward()
    assert_close(gradients(copied), gradients(model))
    name = "model.layers.0.mlp.experts.down_proj"
    assert_close(spared.get_parameter(name).grad, model.get_parameter(name).grad)

    with pytest.raises(muster.StateError, match="DDP"):
        DistributedDataParallel(torch.nn.Sequential(wrapped))(tokens)
    with pytest.raises(muster.StateError, match="ignored_params"):
        fully_shard(sharded)(tokens)
