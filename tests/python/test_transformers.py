import copy
import re
from functools import partial
from types import SimpleNamespace

import deepspeed
import muster
import muster.transformers
import pytest
import torch
import torch.distributed as dist
import transformers
from deepspeed.utils import groups as deepspeed_groups
from engines import as_if_launched, start_deepspeed
from harness import ROOT
from loans import num_loans, recorded_plans
from packaging.version import Version
from ranks import on_ranks, summed, world
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Trainer
from transformers.distributed import DistributedConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.integrations import deepspeed as integration
from transformers.integrations import finegrained_fp8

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
if hasattr(transformers, "ErgoConfig"):  # Each expert has a norm, in a submodule.
    CONFIGS["ergo"] = transformers.ErgoConfig(
        **SIZES,
        num_experts=4,
        num_dense_blocks=0,
        moe_intermediate_size=8,
        shared_intermediate_size=8,
    )
for each in CONFIGS.values():
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(each)]  # Imported before the forks.


def new_model(name="mixtral", **options):
    return AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[name]), **options)


def gradients(model):
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in model.named_parameters()
    }


def compute_loss(model, tokens, labels):
    """Trainer's own, with Ulysses on."""
    config = SimpleNamespace(sp_backend="deepspeed", sp_enabled=True, sp_size=2)
    trainer = SimpleNamespace(accelerator=SimpleNamespace(parallelism_config=config), model=model)
    inputs = {"input_ids": tokens, "shift_labels": labels}
    return Trainer.compute_loss(trainer, model, inputs, return_outputs=True)


def trainer_loss(model, tokens, labels):
    model.zero_grad()
    loss, outputs = compute_loss(model, tokens, labels)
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
    if not old_zero3 and Version(transformers.__version__) < Version("5.25"):
        theirs = (*theirs[:2], {name: grad / 2 for name, grad in theirs[2].items()})  # Too large.
    assert_close(ours, theirs)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_the_loss_gives_one_processs_update_under_deepspeeds_engine(rank, stage, monkeypatch):
    # Before 5.25, Transformers' own gradient was too large by the size of the group.
    version = integration.importlib.metadata.version
    monkeypatch.setattr(
        "importlib.metadata.version",
        lambda name: "5.24.0" if name == "transformers" else version(name),
    )
    sizes = {name: size for name, size in SIZES.items() if name != "num_experts_per_tok"}
    whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    tokens = torch.randint(32, (2, 1, 8))
    labels = tokens.masked_fill(torch.arange(8) >= torch.tensor([[[3]], [[7]]]), -100)
    engine = start_deepspeed(copy.deepcopy(whole), stage, sequence=2)
    muster.transformers.install_loss()
    engine.backward(compute_loss(engine, tokens[rank], labels[rank])[0])
    engine.step()

    whole(input_ids=tokens[:, 0], labels=labels[:, 0], shift_labels=labels[:, 0]).loss.backward()
    torch.optim.SGD(whole.parameters(), lr=1).step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        assert_close(list(engine.parameters()), list(whole.parameters()))


def sharded(whole, folder, **sizes):
    """As the docs say, over the whole world, with the experts on groups of 2."""
    if dist.get_rank() == 0:
        # Transformers cannot shard Ergo from its original format.
        whole.save_pretrained(folder, save_original_format=whole.config.model_type != "ergo")
    dist.barrier()
    return load_sharded(
        folder, experts_implementation=whole.config._experts_implementation, **sizes
    )


def load_sharded(folder, replicas=1, spare_experts=0, **options):
    muster.transformers.register_ep_implementation(spare_experts=spare_experts, loan_cost=0)
    config = DistributedConfig(
        fsdp_size=dist.get_world_size() // replicas,
        dp_replicate_size=replicas,
        ep_size=2,
        ep_implementation="muster",
    )
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=config, **options)
    assert muster._groups._of_torch
    return model.train()


def go_backward(whole, model, scale=lambda loss: loss):
    """One process takes all the ranks' batches."""
    tokens, rank = torch.randint(32, (dist.get_world_size(), 3, 6)), dist.get_rank()
    wanted = whole(input_ids=tokens.flatten(0, 1), labels=tokens.flatten(0, 1))
    wanted.loss.backward()
    got = model(input_ids=tokens[rank], labels=tokens[rank])
    scale(got.loss).backward()
    assert_close(got.logits, wanted.logits.chunk(len(tokens))[rank])


def code_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def gathered(tensors):
    return {name: tensor.full_tensor() for name, tensor in tensors.items()}


def test_there_is_no_way_to_shard_experts_behind_the_frameworks_back():
    assert not hasattr(muster.transformers, "install_experts")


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
def test_a_model_at_ep_2_matches_one_process(rank, name, matmuls, tmp_path):
    whole = new_model(name, experts_implementation=matmuls)
    if name == "gpt_oss":
        for layer in whole.model.layers:
            layer.mlp.router.bias.data[2:] = -1e4  # Nobody chooses the second rank's experts.
    model = sharded(whole, tmp_path)
    if name == "qwen3_moe":
        model.gradient_checkpointing_enable()
    go_backward(whole, model)
    assert_close(gathered(gradients(model)), gradients(whole))


@pytest.mark.parametrize("replicas", [1, 2])
@on_ranks(4)
def test_in_a_world_larger_than_the_group_scaling_and_clipping_are_right(rank, replicas, tmp_path):
    whole = new_model("qwen3_moe")
    model = sharded(whole, tmp_path, replicas=replicas)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu")
    go_backward(whole, model, scaler.scale)
    scaler.unscale_(optimizer)
    assert_close(gathered(gradients(model)), gradients(whole))

    with pytest.raises(RuntimeError, match="same mesh"):
        clip_grad_norm_(model.parameters(), 0.1)
    names = {"torch": torch, "model": model, "max_norm": 0.1}
    exec(next(code for code in code_in("frameworks.md") if "clip_grads" in code), names)
    assert_close(names["norm"], clip_grad_norm_(whole.parameters(), 0.1))
    assert_close(gathered(gradients(model)), gradients(whole))

    # An overflow in some ranks' experts makes every rank skip the step.
    scaler.update()
    go_backward(whole, model, scaler.scale)
    if rank % 2 == 0:
        model.model.layers[0].mlp.experts.down_proj.grad.to_local().fill_(torch.inf)
    scaler.step(optimizer)
    assert_close(gathered(model.state_dict()), whole.state_dict())


@on_ranks(4)
def test_each_way_of_saving_keeps_the_whole_model(rank, tmp_path):
    whole = new_model("qwen3_moe")
    model = sharded(whole, tmp_path / "start")
    if rank == 0:  # Its state says that it is a part, and cannot be taken for the model.
        torch.save(model.state_dict(), tmp_path / "part.pt")
        part = torch.load(tmp_path / "part.pt", weights_only=False)
        with pytest.raises(RuntimeError, match="DTensor"):
            new_model("qwen3_moe").load_state_dict(part)

    model.save_pretrained(tmp_path / "saved")
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved").state_dict(), whole.state_dict()
    )

    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "shards")
    other = new_model("qwen3_moe").state_dict()
    checkpoint.load(other, checkpoint_id=tmp_path / "shards")
    assert_close(other, whole.state_dict())


@on_ranks(4)
def test_trainer_clips_and_saves_as_one_process_does(rank, tmp_path):
    as_if_launched()
    whole, tokens = new_model("qwen3_moe"), torch.randint(32, (8, 6))
    model = sharded(whole, tmp_path / "start")
    arguments = transformers.TrainingArguments(
        tmp_path,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=2,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=1,
        lr_scheduler_type="constant",
        max_grad_norm=0.1,
        save_only_model=True,
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in tokens]).train()

    for _ in range(2):
        whole.zero_grad()
        whole(input_ids=tokens, labels=tokens).loss.backward()
        assert clip_grad_norm_(whole.parameters(), 0.1) > 0.1
        torch.optim.SGD(whole.parameters(), lr=1).step()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert_close(saved.state_dict(), whole.state_dict())


@on_ranks(2)
def test_a_second_wrapper_is_refused_and_overwrites_no_expert(rank, tmp_path):
    whole = new_model("qwen3_moe")
    model = sharded(whole, tmp_path)
    for wrap in (DistributedDataParallel, *(partial(start_deepspeed, stage=n) for n in range(4))):
        with pytest.raises(RuntimeError):
            wrap(model)
        assert_close(gathered(model.state_dict()), whole.state_dict())


def new_experts(name, matmuls):
    """The experts of a model's first layer."""
    model = new_model(name, experts_implementation=matmuls)
    experts = model.model.layers[0].mlp.experts
    for parameter in experts.parameters():  # Biases and norms start the same for all experts.
        parameter.data.normal_(std=0.3)
    return experts


def split(experts, spare_experts, unsplit=()):
    """A copy of the module that Transformers has split over the world, without FSDP."""
    muster.transformers.register_ep_implementation(spare_experts=spare_experts, loan_cost=0)
    holder = torch.nn.Sequential(copy.deepcopy(experts))
    names = [name for name, _ in experts.named_parameters() if name not in unsplit]
    plan = {f"0.{name}": "grouped_gemm" for name in names} | {"0": "ep_dispatch_experts"}
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("ep", "tp"))
    return apply_expert_parallelism(holder, mesh["ep"], mesh["tp"], plan, "muster")[0]


def run_experts(experts, ids, dtype=torch.float32):
    """The output, and every gradient."""
    experts.zero_grad()
    seed = torch.Generator().manual_seed(dist.get_rank())
    tokens = torch.randn(len(ids), SIZES["hidden_size"], generator=seed).to(dtype).requires_grad_()
    weights = torch.rand(ids.shape, generator=seed).requires_grad_()
    output = experts(tokens, ids, weights)
    if output.requires_grad:
        output.square().sum().backward()
    of_experts = [None if p.grad is None else p.grad.to_local() for p in experts.parameters()]
    return output, tokens.grad, weights.grad, of_experts


def routed_to(*experts, num_tokens=12):
    return torch.tensor(experts).repeat(num_tokens, 1)


@on_ranks(2)
def test_balanced_experts_match_in_each_implementation_and_repeat(rank):
    # Each case has its ids, and what the second rank borrows.
    cases = {
        "it has no rows of its own": (routed_to(0, 1), 1),
        "it has no tokens": (routed_to(0, 1, 1, 2, num_tokens=12 * (rank == 0)), 1),
        "the other rank borrows": (routed_to(3, 3, 3, 0), 0),
        "the load is even": (routed_to(0, 3), 0),
    }
    for name in sorted(CONFIGS.keys() - {"qwen3_moe"}):
        for matmuls in ("eager", "batched_mm", "grouped_mm"):
            whole = new_experts(name, matmuls)
            plain, balanced = split(whole, 0), split(whole, 1 if name == "mixtral" else 3)
            for case, (ids, num_borrowed) in cases.items():
                with recorded_plans() as plans:
                    got = run_experts(balanced, ids)
                assert num_loans(plans) == (case != "the load is even")
                assert rank == 0 or (plans[0].experts[2:] >= 0).sum() == num_borrowed
                message = f"{name}, {matmuls}, {case}: {{}}".format
                assert_close(got, run_experts(plain, ids), rtol=1e-5, atol=1e-4, msg=message)
                assert_close(got, run_experts(balanced, ids), rtol=0, atol=0, msg=message)


@on_ranks(2)
def test_balanced_experts_match_in_each_mode(rank):
    def compare(whole, prepare=lambda experts: experts, dtype=torch.float32, tolerance=1e-4):
        ids = routed_to(0, 1, 1, 2)
        with recorded_plans() as plans:
            got = run_experts(prepare(split(whole, 2)), ids, dtype)
        assert num_loans(plans) > 0
        wanted = run_experts(split(whole, 0), ids, dtype)
        for ours, theirs in zip(*map(tree_leaves, (got, wanted)), strict=True):
            scale = 0 if theirs is None else theirs.abs().max().item()
            assert_close(ours, theirs, rtol=0, atol=tolerance * scale)

    whole = new_experts("gpt_oss", "eager")
    with torch.no_grad():
        compare(whole)
    with torch.inference_mode():
        compare(whole)
    with torch.autocast("cpu", torch.bfloat16):
        compare(whole, tolerance=0.02)
    compare(copy.deepcopy(whole).bfloat16(), dtype=torch.bfloat16, tolerance=0.02)
    whole.down_proj.requires_grad_(False)
    compare(whole)
    compare(whole.requires_grad_(False))
    compare(new_experts("mixtral", "batched_mm"), partial(torch.compile, backend="eager"))


@on_ranks(2)
def test_fp8_experts_are_lent_with_their_scales(rank, monkeypatch):
    def linear(rows, weight, scales, *_, **__):  # The real one needs a GPU.
        return rows @ (weight.float() * scales.repeat_interleave(8, 0).repeat_interleave(8, 1)).T

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", linear)
    whole = finegrained_fp8.FP8Experts(CONFIGS["mixtral"], block_size=(8, 8))
    for parameter in whole.parameters():
        parameter.data.copy_(torch.rand(parameter.shape) / 2)
    ids = routed_to(0, 1, 1, 2)
    with pytest.raises(muster.ArgumentError, match="training gate_up_proj, which is float8"):
        run_experts(split(whole, 2), ids)
    whole.requires_grad_(False)
    with recorded_plans() as plans:
        assert_close(run_experts(split(whole, 2), ids), run_experts(split(whole, 0), ids))
    assert num_loans(plans) > 0


@on_ranks(2)
def test_experts_that_cannot_be_lent_whole_are_refused_by_name(rank):
    def refused(named):
        return pytest.raises(muster.ArgumentError, match=f"spare_experts .*{named}")

    whole = new_experts("gpt_oss", "eager")
    with refused("is -1"):
        muster.transformers.register_ep_implementation(spare_experts=-1)
    with refused("GptOssExperts.down_proj_bias, which is not split"):
        split(whole, 1, unsplit=["down_proj_bias"])
    experts = split(whole, 1)
    experts.adapter = torch.nn.Linear(2, 2, bias=False)
    with refused("GptOssExperts.adapter.weight after loading"):
        run_experts(experts, routed_to(0))
    experts = split(whole, 1)  # This is how PEFT adds LoRA to experts.
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Identity())
    with refused("GptOssExperts.down_proj after loading"):
        run_experts(experts, routed_to(0))
    whole.register_buffer("amax", torch.zeros(4))
    with refused("the buffer GptOssExperts.amax"):
        split(whole, 1)


@on_ranks(4)
def test_a_balanced_model_matches_one_process_and_its_checkpoint_loads_anywhere(rank, tmp_path):
    """FSDP shards each expert over two ranks, and gathers it for each pass."""
    checkpointing = {"mixtral": None, "qwen3_moe": True, "gpt_oss": False, "ergo": False}
    for name in sorted(CONFIGS):
        whole = new_model(name)
        model = sharded(whole, tmp_path / name, spare_experts=2)
        if (is_reentrant := checkpointing[name]) is not None:
            model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        with recorded_plans() as plans:
            go_backward(whole, model)
        assert summed(torch.tensor(num_loans(plans))) > 0
        assert_close(gathered(gradients(model)), gradients(whole), msg=f"{name}: {{}}".format)

    for each in (whole, model):
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path / "saved")
    assert_close(gathered(model.state_dict()), whole.state_dict())
    assert_close(gathered(load_sharded(tmp_path / "saved").state_dict()), whole.state_dict())
