"""`spare_experts` in Megatron-Core's real MoE layer, against its own all-to-all dispatcher."""

import contextlib
import io
import re
from unittest import mock

import muster
import muster.megatron
import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.moe import moe_utils
from megatron_on_cpu import (
    GROUPED,
    as_flex,
    forward_and_backward,
    needs,
    new_layer,
    start_megatron,
)
from ranks import on_ranks, summed
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

KINDS = {"sequential": None, "grouped": GROUPED}
SWIGLU = {"gated_linear_unit": True, "activation_func": nn.functional.silu}
BIASES = {"add_bias_linear": True}
TOP_1 = {"moe_router_topk": 1, "moe_router_pre_softmax": True}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "moe_router_dtype": "fp32"}
FUSED = {"gradient_accumulation_fusion": True}


def recomputing(module):
    return {"recompute_granularity": "selective", "recompute_modules": [module]}


def skewed_layer(kind, hot=(0, 1), **settings):
    """The same one at each call. Tokens of `new_tokens` all choose the `hot` experts."""
    torch.manual_seed(0)
    layer = new_layer(KINDS[kind], **settings)
    with torch.no_grad():
        layer.router.weight.normal_(std=0.05)[list(hot), 0] = 1
        torch.manual_seed(layer.ep_group.rank())
        for parameter in layer.experts.parameters():
            parameter.normal_(std=0.3)  # Biases start at 0, which would hide a missing one.
    return layer


def new_tokens(count, dtype=torch.float32, seed=0):
    torch.manual_seed(100 * seed + dist.get_rank())
    tokens = torch.randn(count, 1, 16)
    tokens[..., 0] = 3
    return tokens.to(dtype)


def balance(layer, spare_experts=2):
    """Returns a list that gets each dispatch's plan."""
    muster.megatron.install(layer, spare_experts=spare_experts, loan_cost=1)
    traffic, plans = layer.token_dispatcher._experts, []

    def dispatch(*inputs, real=traffic.dispatch):
        outputs = real(*inputs)
        plans.append(outputs[2])
        return outputs

    traffic.dispatch = dispatch
    return plans


def assert_match(ours, theirs, rounding=1e-5):
    """Each tensor to within `rounding` of its largest element."""
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_match(*pair, rounding)
    elif theirs is None or not theirs.numel():
        assert_close(ours, theirs)
    else:
        assert_close(ours, theirs, rtol=0, atol=rounding * float(theirs.detach().abs().max()))


def check_balancing(layer, tokens, run=forward_and_backward, spare_experts=2):
    """Returns a plan, which has loans."""
    theirs = run(layer, tokens)
    plans = balance(layer, spare_experts)
    ours = run(layer, tokens)
    assert {plan.num_loans > 0 for plan in plans} == {True}
    assert_match(ours, theirs, 0.03 if tokens.dtype is torch.bfloat16 else 1e-5)
    assert_close(run(layer, tokens), ours, rtol=0, atol=0)
    return plans[0]


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_outputs_and_gradients_match_and_repeat(rank, kind):
    start_megatron()
    for settings in [
        {},
        BIASES | {"activation_func": nn.functional.relu},
        BIASES | SWIGLU | {"moe_ffn_hidden_size": 12},
        SWIGLU | {"bias_activation_fusion": True},
        SWIGLU | BF16,
        TOP_1 | {"moe_apply_probs_on_input": True},
        {"moe_expert_capacity_factor": 1.5},
        {"moe_shared_expert_intermediate_size": 8},
        recomputing("moe"),
        *([recomputing("moe_act") | {"moe_grouped_gemm": True}] if kind == "grouped" else []),
    ]:
        print(settings)
        layer = skewed_layer(kind, **settings)
        check_balancing(layer, new_tokens(40 + rank, layer.config.params_dtype))


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(4)
def test_ranks_with_no_rows_and_slots_that_are_unused_or_full(rank, kind):
    start_megatron(expert_model_parallel_size=4)
    wide = BIASES | {"expert_model_parallel_size": 4}

    # Each rank has one expert, and all but one would have no rows.
    layer = skewed_layer(kind, hot=[2], **wide, **TOP_1)
    plan = check_balancing(layer, new_tokens(50))
    assert plan.experts.tolist() == [rank, -1 if rank == 2 else 2, -1]

    # The rows fill only two blocks, so some rank is left with none.
    layer = skewed_layer(kind, hot=[2], **wide, **TOP_1)
    with mock.patch.object(muster.megatron, "_alignment", return_value=64):
        plan = check_balancing(layer, new_tokens(32))
    assert summed(torch.tensor(plan.num_rows == 0).int()) > 0

    # One rank owns all of the hot experts, and a borrower needs two of them.
    layer = skewed_layer(kind, range(7), num_moe_experts=32, moe_router_topk=7, **wide)
    plan = check_balancing(layer, new_tokens(30))
    assert summed((plan.experts[-1] >= 0).int()) > 0


@on_ranks(2)
def test_frozen_experts_evaluation_and_checkpointing(rank):
    def evaluate(layer, tokens):
        return [
            mode()(layer.eval().forward)(tokens)[0]
            for mode in (torch.no_grad, torch.inference_mode)
        ]

    def checkpointed(layer, tokens):
        def call(tokens):
            return checkpoint(layer, tokens, use_reentrant=False)

        return forward_and_backward(mock.Mock(wraps=layer, side_effect=call), tokens)

    start_megatron()
    tokens = new_tokens(40)
    for kind in KINDS:
        check_balancing(skewed_layer(kind), tokens, evaluate)
        check_balancing(skewed_layer(kind), tokens, checkpointed)
        for is_frozen in (True, rank == 0, rank == 1):
            layer = skewed_layer(kind)
            layer.experts.requires_grad_(not is_frozen)
            check_balancing(layer, tokens)
    for index in range(2):
        layer = skewed_layer("sequential")
        layer.experts.local_experts[index].requires_grad_(False)
        check_balancing(layer, tokens)


def train(layer, **ddp_settings):
    """Steps of two micro-batches under Megatron's DDP. Returns each step's main_grads.

    There are two replicas of two ranks. In step n, only replica n % 2 has an uneven load.
    """
    config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, bucket_size=1, **ddp_settings)
    ddp, history = DistributedDataParallel(layer.config, config, layer), []
    for step in range(3):
        ddp.zero_grad_buffer()
        for batch, context in enumerate((ddp.no_sync, contextlib.nullcontext)):
            tokens = new_tokens(40, layer.config.params_dtype, 2 * step + batch)
            if step % 2 != dist.get_rank() // 2:
                tokens[20:, :, 0] = -3
            with context():
                ddp(tokens.requires_grad_())[0].square().mean().backward()
        ddp.finish_grad_sync()
        history.append({name: p.main_grad.clone() for name, p in layer.named_parameters()})
        if config.overlap_param_gather:  # Until the next gather, other ranks' shards are stale.
            for buffer in ddp.expert_parallel_buffers:
                group = buffer.data_parallel_group
                for bucket in buffer.buckets:
                    for index, shard in enumerate(bucket.param_data.chunk(group.size())):
                        shard.detach().mul_(0.9 if index == group.rank() else torch.nan)
    return history


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(4)
def test_main_grad_matches_under_megatrons_ddp(rank, kind):
    start_megatron()
    overlap = {"overlap_grad_reduce": True}
    gather = overlap | {"use_distributed_optimizer": True, "overlap_param_gather": True}
    for settings, ddp_settings in [
        (BIASES, overlap),
        (BIASES | FUSED, {}),
        (BIASES | FUSED | recomputing("moe"), overlap),
        (SWIGLU | FUSED | BF16, gather),
    ]:
        print(settings, ddp_settings)
        theirs = train(skewed_layer(kind, **settings), **ddp_settings)
        layer = skewed_layer(kind, **settings)
        plans = balance(layer)
        assert_match(train(layer, **ddp_settings), theirs, 0.03 if "bf16" in settings else 1e-5)
        assert {plan.num_loans > 0 for plan in plans} == {True, False}


@needs("moe_use_grouped_tensor")
@on_ranks(2)
def test_borrowed_rows_are_padded_like_the_others(rank):
    start_megatron()
    layer, tokens = skewed_layer("grouped", **BIASES), new_tokens(400)
    theirs = forward_and_backward(layer, tokens)
    as_flex(layer, "hybridep")
    layer.config.moe_use_grouped_tensor = layer.experts._use_grouped_tensor = True
    plans = balance(layer)
    assert_match(forward_and_backward(layer, tokens), theirs)
    assert plans[0].num_loans
    assert not (plans[0].rows_per_expert % moe_utils.TE_GROUPED_GEMM_EXPERT_TOKEN_ALIGNMENT).any()


@on_ranks(2)
def test_no_weight_is_touched_unless_a_loan_pays(rank):
    start_megatron()
    layer, tokens = skewed_layer("sequential", hot=(0, 2)), new_tokens(300)
    muster.megatron.install(layer)
    theirs = forward_and_backward(layer, tokens)
    muster.megatron.install(layer, spare_experts=1)
    with mock.patch.object(muster.megatron, "Loans", wraps=muster.megatron.Loans) as loans:
        assert_close(forward_and_backward(layer, tokens), theirs, rtol=0, atol=0)
        assert not loans.called
        layer.router.weight.data[:, 0] = torch.tensor([1, 1, 0, 0])
        forward_and_backward(layer, tokens)
        assert loans.called


@on_ranks(2)
def test_checkpoints_are_unchanged_and_load_without_balancing(rank):
    def contents(layer):
        metadata = {"dp_cp_group": dist.group.WORLD}
        shards = {key: repr(s) for key, s in layer.sharded_state_dict(metadata=metadata).items()}
        return list(layer.state_dict()), [name for name, _ in layer.named_modules()], shards

    start_megatron()
    for kind in KINDS:
        layer, tokens = skewed_layer(kind, **BIASES), new_tokens(40)
        before, plans = contents(layer), balance(layer)
        forward_and_backward(layer, tokens)
        assert contents(layer) == before
        torch.optim.SGD(layer.experts.parameters(), lr=1e-4).step()
        torch.save(layer.state_dict(), file := io.BytesIO())
        plain = new_layer(KINDS[kind], **BIASES)
        plain.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert_match(forward_and_backward(layer, tokens), forward_and_backward(plain, tokens))
        assert {plan.num_loans > 0 for plan in plans} == {True}


@contextlib.contextmanager
def refused(problem, *layers):
    before = [layer.token_dispatcher for layer in layers]
    message = f"^spare_experts does not support {re.escape(problem)}$"
    with pytest.raises(muster.ArgumentError, match=message):
        yield
    assert [layer.token_dispatcher for layer in layers] == before


@on_ranks(2)
def test_settings_that_cannot_lend_are_refused_by_name(rank):
    start_megatron()
    layers = new_layer(), new_layer()
    cases = {
        name: {name: True}
        for name in [
            "cpu_offloading",
            "delay_wgrad_compute",
            "fp4",
            "fp8",
            "moe_single_grouped_bias",
            "moe_single_grouped_weight",
            "overlap_dispatch_backward_with_experts_wgrad",
            "quant_recipe",
            "use_kitchen",
            "use_transformer_engine_op_fuser",
        ]
    }
    cases["expert_gtp_weight_remat_size=2"] = {"expert_gtp_weight_remat_size": 2}
    for name in ("expert_fc1", "fused_group_mlp", "moe_act"):
        offloads = {"fine_grained_activation_offloading": True, "offload_modules": [name, "qkv"]}
        cases[f"{name} in offload_modules"] = offloads
    for problem, settings in cases.items():
        with mock.patch.dict(vars(layers[1].config), settings):
            with refused(problem, *layers):
                muster.megatron.install(layers, spare_experts=1)
            assert muster.megatron.install(layers) == 2
    with pytest.raises(muster.ArgumentError, match="spare_experts"):
        muster.megatron.install(layers, spare_experts=-1)


@on_ranks(2)
def test_experts_that_cannot_be_lent_are_refused_before_or_after_install(rank):
    def subclass(module):
        module.__class__ = type("Custom", (type(module),), {})

    def retype(module):
        module.weight = nn.Parameter(module.weight.as_subclass(type("Custom", (torch.Tensor,), {})))

    start_megatron()
    last, adapter = "experts.local_experts.1", nn.Parameter(torch.ones(1))
    fc2 = f"{last}.linear_fc2"
    for name, change, problem in [
        ("experts", subclass, "experts of class Custom"),
        (last, subclass, "an expert of class Custom"),
        (fc2, subclass, "a linear_fc2 of class Custom"),
        (fc2, retype, f"{fc2}.weight of class Custom"),
        (fc2, lambda m: setattr(m, "lora", adapter), f"the extra parameter {fc2}.lora"),
        (fc2, lambda m: setattr(m.weight, "__fsdp_param__", True), "Megatron-FSDP"),
        (fc2, lambda m: m.register_forward_hook(print), f"a hook on {fc2}"),
        (last, lambda m: m.register_forward_pre_hook(print), f"a hook on {last}"),
        (last, lambda m: m.register_full_backward_hook(print), f"a hook on {last}"),
        (last, lambda m: setattr(m, "forward", print), f"a hook on {last}"),
    ]:
        first, layer = new_layer(), skewed_layer("sequential", hot=(0, 2))
        balance(layer)
        change(layer.get_submodule(name))
        with refused(problem, first, layer):
            muster.megatron.install([first, layer], spare_experts=1)
        with refused(problem):
            layer(new_tokens(40))
