"""Muster against torchtitan's all-to-all dispatcher, in its real MoE layer and its real Trainer."""

import titan_on_cpu as titan  # isort: skip

import copy
import json
import runpy
import sys
from dataclasses import dataclass
from functools import partial
from unittest import mock

import muster
import muster.torchtitan
import pytest
import torch
import torch.distributed as dist
import torch_remat as remat
from loans import num_loans, recorded_plans
from ranks import on_ranks
from runs import results_of
from torch.distributed.tensor import distribute_tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torchtitan.config import ConfigLoader, OverrideConfig, apply_overrides, derive
from torchtitan.config.transform import TokenDispatcherTransform, apply_transforms
from torchtitan.config.transform.lora import LoRATransform
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.models.common import config_utils
from torchtitan.models.common.activation import Softmax
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe import token_dispatcher as stock
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear
from torchtitan.quantization.utils import swap_token_dispatcher

OVERRIDE = "muster.torchtitan.token_dispatcher"
BALANCED = {"spare_experts": 2, "loan_cost": 0}
HIDDEN = 16
# The patterns of the regions that are saved, and of those that are recomputed all the same.
POLICIES = {
    "none": None,
    "default": (["*"], ["*routed_experts.w13.*"]),
    "full": ([], []),
    "dispatch saved": (["*.dispatch"], []),
    "combine saved": (["*.combine"], []),
}


@pytest.fixture
def in_fp32(monkeypatch):
    """Its experts always round to bf16, which turns a difference in the last bit into 0.4%."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor)


def parallelism(ep=2):
    titan.make_up_for_gloo()
    sizes = dict.fromkeys(("dp_replicate", "cp", "tp", "pp"), 1)
    world = dist.get_world_size()
    return ParallelismContext(
        **sizes, dp_shard=world, ep=ep, world_size=world, enable_sequence_parallel=False
    )


def layer_config():
    normal = partial(torch.nn.init.normal_, std=0.3)
    sizes = {"dim": HIDDEN, "num_experts": 4, "top_k": 2}
    return config_utils.make_moe_config(
        num_experts=4,
        router=config_utils.make_router_config(
            **sizes, gate_param_init={"weight": normal}, score_func=Softmax.Config()
        ),
        routed_experts=config_utils.make_routed_experts_config(
            **sizes,
            hidden_dim=16,
            param_init=dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), normal),
            enable_ep=True,
        ),
        load_balance_coeff=0.001,
        enable_sp=False,
    )


def overridden(config, **settings):
    config = copy.deepcopy(config)
    apply_overrides(OverrideConfig(imports=[(OVERRIDE, settings)]), config)
    return config


def new_layer(config, context, policy=None):
    torch.manual_seed(dist.get_rank())
    layer = config.build()
    layer._parallelize(context)
    layer.init_states()
    if policy is not None:
        layer.configure_remat_regions(*policy)
        layer.forward = remat.checkpoint(determinism_check="default")(layer.forward)
    return layer


def forward_and_backward(layer, tokens):
    tokens = tokens.clone().requires_grad_()
    output = layer(tokens)
    output.square().sum().backward()
    return output, tokens.grad, {name: p.grad for name, p in layer.named_parameters()}


@pytest.mark.usefixtures("in_fp32")
@on_ranks(2)
def test_a_layer_matches_under_each_remat_policy(rank):
    context = parallelism()
    with context.activate_spmd():
        for case in ("uneven", "no tokens", "no rows"):
            tokens = torch.randn(9, HIDDEN)[rank * (9 if case == "no tokens" else 3) :]
            for name, policy in POLICIES.items():
                layers = [
                    new_layer(config, context, policy)
                    for config in (overridden(layer_config()), layer_config())
                ]
                for layer in layers if case == "no rows" else ():
                    layer.expert_bias_E[2:] = -9
                for layer in layers if case == "no tokens" else ():  # Its own gate needs some.
                    gate = layer.router.gate
                    gate.forward = partial(torch.nn.functional.linear, weight=gate.weight)
                dispatcher = layers[0].routed_experts.token_dispatcher
                experts = dispatcher._experts = mock.Mock(wraps=dispatcher._experts)
                ours, theirs = (forward_and_backward(layer, tokens) for layer in layers)
                assert_close(ours, theirs, rtol=1e-5, atol=1e-5, msg=f"{case}, {name}: {{}}".format)
                has_rows = case != "no rows" or rank == 0
                assert theirs[2]["routed_experts.w2.weight"].any() == has_rows
                assert theirs[2]["router.gate.weight"].any() == (len(tokens) > 0)
                assert experts.dispatch.call_count == 1 + (name in ("full", "combine saved"))
                assert experts.combine.call_count == 1 + (name == "full")


@on_ranks(2)
def test_a_layer_matches_in_bf16_and_with_no_expert_parallelism(rank):
    for ep, dtype, tolerance in ((2, torch.bfloat16, 0.05), (1, torch.float32, 0)):
        context, tokens = parallelism(ep), torch.randn(8, HIDDEN, dtype=dtype) + rank / 4
        with context.activate_spmd():
            results = []
            for config in (overridden(layer_config()), layer_config()):
                layer = new_layer(config, context)
                for parameter in layer.parameters():
                    parameter.data = parameter.data.to(dtype)
                results.append(forward_and_backward(layer, tokens))
        assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.usefixtures("in_fp32")
@on_ranks(2)
def test_the_padding_of_quantised_experts_is_kept(rank):
    context, config, tokens = parallelism(), layer_config(), torch.randn(5 + rank, HIDDEN)
    swap_token_dispatcher(config.routed_experts, pad_multiple=16)
    with context.activate_spmd():
        layer, offsets = new_layer(overridden(config), context), []
        layer.routed_experts.w13.register_forward_pre_hook(lambda _, got: offsets.append(got[1]))
        theirs = forward_and_backward(new_layer(layer_config(), context), tokens)
        assert_close(forward_and_backward(layer, tokens), theirs, rtol=1e-5, atol=1e-5)
    assert offsets[0].tolist() == [16, 32]


def with_biases(config):
    experts, normal = config.routed_experts, partial(torch.nn.init.normal_, std=0.3)
    for name in ("w13", "w2"):
        linear = getattr(experts, name)
        layouts = linear.sharding_config.state_shardings
        layouts["bias"] = layouts["weight"]
        init = {"weight": normal, "bias": normal}
        setattr(experts, name, derive(linear, GptOssGroupedLinear.Config, param_init=init))
    return config


@pytest.mark.usefixtures("in_fp32")
@on_ranks(2)
def test_a_balanced_layer_matches_under_each_remat_policy_and_repeats(rank):
    context, config = parallelism(), with_biases(layer_config())
    padded = copy.deepcopy(config)
    swap_token_dispatcher(padded.routed_experts, pad_multiple=4)
    cases = {  # The router's bias for each expert, and this rank's tokens.
        "one hot expert": ([9, 0, 0, 0], 24),
        "no rows": ([0, 0, -9, -9], 24 - 3 * rank),
        "no tokens": ([0, 0, 0, 9], 24 * rank),
        "padded": ([0, 0, -9, -9], 21),
        "even": ([9, 0, 0, 9], 8),
    }
    with context.activate_spmd():
        for case, (bias, num_tokens) in cases.items():
            tokens = torch.randn(48, HIDDEN)[24 * rank :][:num_tokens]
            balanced = overridden(padded if case == "padded" else config, **BALANCED)
            for name, policy in POLICIES.items():
                layers = [new_layer(each, context, policy) for each in (balanced, balanced, config)]
                for layer in layers:
                    layer.expert_bias_E[:] = torch.tensor(bias)
                    gate = layer.router.gate  # Its own forward pass needs some tokens.
                    gate.forward = partial(torch.nn.functional.linear, weight=gate.weight)
                with recorded_plans() as plans:
                    ours, again, theirs = (forward_and_backward(each, tokens) for each in layers)
                assert (num_loans(plans) > 0) == (case != "even"), case
                assert len(plans) == 2 * (1 + (name in ("full", "combine saved")))
                message = f"{case}, {name}: {{}}".format
                assert_close(ours, theirs, rtol=1e-5, atol=1e-4, msg=message)
                assert_close(ours, again, rtol=0, atol=0, msg=message)


@on_ranks(2)
def test_a_balanced_layer_matches_in_bf16_when_frozen_and_without_gradients(rank, tmp_path):
    context, tokens = parallelism(), torch.randn(2, 24, HIDDEN, dtype=torch.bfloat16)[rank]
    with context.activate_spmd():
        configs = overridden(layer_config(), **BALANCED), layer_config()
        layers = [new_layer(each, context) for each in configs]
        for layer in layers:
            layer.expert_bias_E[2:] = -9
            layer.routed_experts.w13.requires_grad_(False)
            for parameter in layer.parameters():
                parameter.data = parameter.data.bfloat16()
        with recorded_plans() as plans:
            ours, theirs = (forward_and_backward(layer, tokens) for layer in layers)
            with torch.no_grad():
                assert_close(layers[0].eval()(tokens), ours[0], rtol=0, atol=0)
        torch.save(layers[0].state_dict(), tmp_path / str(rank))
        layers[1].load_state_dict(torch.load(tmp_path / str(rank)), strict=True)
    assert [plan.num_loans > 0 for plan in plans] == [True, True]
    for got, wanted in zip(*map(tree_leaves, (ours, theirs)), strict=True):
        assert_close(
            got, wanted, rtol=0, atol=0 if wanted is None else wanted.abs().max().item() / 50
        )


class Gated(RoutedExperts):
    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    def forward(self, x_TD, topk_scores_TK, topk_expert_ids_TK, routing_map_TE):
        return super().forward(x_TD, topk_scores_TK, topk_expert_ids_TK, routing_map_TE).tanh()


@on_ranks(2)
def test_experts_that_cannot_be_lent_whole_are_refused_by_name(rank):
    context, config = parallelism(), overridden(layer_config(), **BALANCED)
    with context.activate_spmd():
        layer = config.build()
        layer._parallelize(context)
        layer.routed_experts.w2.register_buffer("_sr_seed", torch.ones(1))  # As NVFP4 does.
        with pytest.raises(muster.ArgumentError, match="spare_experts .* w2._sr_seed, which"):
            layer.init_states()
        config.routed_experts = derive(config.routed_experts, Gated.Config)
        with pytest.raises(muster.ArgumentError, match="spare_experts .* Gated, whose forward"):
            new_layer(config, context)
        with pytest.raises(muster.ArgumentError, match="spare_experts is -1"):
            new_layer(overridden(layer_config(), spare_experts=-1), context)


class Custom(stock.AllToAllTokenDispatcher):
    @dataclass(kw_only=True, slots=True)
    class Config(stock.AllToAllTokenDispatcher.Config):
        pass


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        (Custom, {}, "Custom.Config"),
        (stock.DeepEPTokenDispatcher, {"cuda_graph_compatible": True}, "cuda_graph_compatible"),
        (stock.HybridEPTokenDispatcher, {"non_blocking_capacity_factor": 1.0}, "factor=1.0"),
    ],
)
def test_a_dispatcher_that_does_more_than_musters_is_not_replaced(kind, settings, named):
    config = layer_config()
    before = config.routed_experts.token_dispatcher = kind.Config(
        num_experts=4, top_k=2, **settings
    )
    with pytest.raises(muster.ArgumentError, match=named):
        apply_overrides(OverrideConfig(imports=[OVERRIDE]), config)
    assert config.routed_experts.token_dispatcher is before


@on_ranks(2)
def test_what_cannot_work_is_refused_before_a_token_is_sent(rank):
    def assert_refused(config, context, named):
        with context.activate_spmd(), pytest.raises(muster.ArgumentError, match=named):
            new_layer(overridden(config), context)

    padded = layer_config()
    swap_token_dispatcher(padded.routed_experts, pad_multiple=16)
    assert_refused(padded, parallelism(ep=1), "pad_multiple=16 with expert_parallel_degree=1")
    with mock.patch("torchtitan.distributed.batch_invariant._batch_invariant_enabled", True):
        assert_refused(layer_config(), parallelism(), "debug.batch_invariant")
    context = parallelism()
    with context.activate_spmd():
        layer = new_layer(overridden(layer_config()), context)
        with (
            torch.compiler._non_strict_tracing_context(),
            pytest.raises(muster.ArgumentError, match="GraphTrainer"),
        ):
            layer(torch.ones(2, HIDDEN))
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=rank, world_size=2)
    assert_refused(layer_config(), parallelism(), "fake comm.backend")


def test_torchtitan_itself_refuses_accelerator_graphs_by_name():
    config = titan.expert_parallel()
    config.training.disable_accelerator_graphs = False
    config.dataloader.max_num_documents = 1
    with (
        mock.patch("torchtitan.distributed.accelerator_graph.accelerator_graphs_supported"),
        pytest.raises(ValueError, match="disable_accelerator_graphs.*MusterTokenDispatcher"),
    ):
        overridden(config)


def test_a_torchtitan_with_other_modules_is_refused_by_its_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchtitan.models.common.moe", None)
    with pytest.raises(muster.StateError, match=r"0.4 and 0.5, and cannot use \d.*common.moe"):
        runpy.run_path(muster.torchtitan.__file__)


@torch.no_grad()
def make_experts_differ(model_parts):
    """On the CPU all shards start the same, so the load would be even and any expert would do."""
    seed = torch.Generator().manual_seed(0)
    for parameter in (p for part in model_parts for p in part.parameters()):
        noise = torch.randn(parameter.shape, generator=seed) / 50
        mesh, placements = parameter.device_mesh, parameter.placements
        parameter += distribute_tensor(noise, mesh, placements, src_data_rank=None)


def train(config, folder, kind):
    """Each step's loss and gradients, and the state that a checkpoint would have."""
    titan.make_up_for_gloo()
    config.dump_folder = str(folder)
    trainer = config.build()
    engine, steps, step = trainer.engine, [], trainer.engine.optim_step
    make_experts_differ(engine.model_parts)
    modules = (module for part in engine.model_parts for module in part.modules())
    dispatchers = [each for each in modules if isinstance(each, stock.LocalTokenDispatcher)]
    assert {type(each) for each in dispatchers} == {kind}
    if kind is muster.torchtitan.MusterTokenDispatcher:  # No two stages use one name.
        layers = [number for part in engine.model_parts for number in part.layers]
        assert [each.name for each in dispatchers] == [f"moe{number}" for number in layers]

    def record_and_step():
        parameters = (p for part in engine.model_parts for p in part.parameters())
        learning = (p for p in parameters if p.requires_grad)
        steps.append([engine.loss.clone(), *(p.grad.to_local().clone() for p in learning)])
        return step()

    engine.optim_step = record_and_step
    with mock.patch("time.sleep"), recorded_plans() as plans:  # It waits 2 s at its end.
        trainer.train()
    is_balanced = any(getattr(each, "spare_experts", 0) for each in dispatchers)
    assert (num_loans(plans) > 0) == is_balanced
    trainer.close()
    assert len(steps) == 3
    states = (each for part in engine.model_parts for each in part.state_dict().items())
    return steps, {name: getattr(each, "_local_tensor", each) for name, each in states}


def assert_same_training(size, ours, theirs, folder):
    """`ours` is a list of recipes."""
    wanted = results_of(size, partial(train, theirs, folder, stock.AllToAllTokenDispatcher))
    for config in ours:
        run = partial(train, config, folder, muster.torchtitan.MusterTokenDispatcher)
        assert_close(results_of(size, run), wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.usefixtures("in_fp32")
def test_the_trainer_takes_it_from_the_command_line(tmp_path):
    recipe = ["--module", "titan_on_cpu", "--config", "expert_parallel"]
    overrides = OVERRIDE, f"{OVERRIDE}={json.dumps(BALANCED)}"
    ours = [ConfigLoader().load([*recipe, "--override", each]) for each in overrides]
    assert_same_training(2, ours, ConfigLoader().load(recipe), tmp_path)


@pytest.mark.usefixtures("in_fp32")
def test_the_trainer_takes_it_from_a_recipe_with_tensor_parallelism(tmp_path):
    theirs = titan.small_qwen3(expert_parallel_degree=2, tensor_parallel_degree=2)
    theirs.activation_remat = FullActivationRematConfig()
    theirs.debug.spmd_typechecking = True
    transform = partial(
        TokenDispatcherTransform, dispatcher=muster.torchtitan.MusterTokenDispatcher
    )
    ours = [apply_transforms(theirs, [transform(kwargs=each)]) for each in ({}, BALANCED)]
    assert_same_training(4, ours, theirs, tmp_path)


@pytest.mark.usefixtures("in_fp32")
def test_the_trainer_matches_with_a_pipeline(tmp_path):
    theirs = titan.small_qwen3(
        expert_parallel_degree=2, pipeline_parallel_degree=2, num_pp_microbatches=2
    )
    ours = copy.deepcopy(theirs)
    ours.override.imports.append(OVERRIDE)
    assert_same_training(4, [ours], theirs, tmp_path)


@pytest.mark.usefixtures("in_fp32")
def test_the_balanced_trainer_matches_with_lora_in_a_zero_bubble_pipeline(tmp_path):
    """One factor of each adapter is lent, and all experts share the other."""
    recipe = titan.small_qwen3(
        num_layers=4,
        expert_parallel_degree=2,
        pipeline_parallel_degree=2,
        num_pp_microbatches=2,
        pipeline_parallel_schedule="InterleavedZeroBubble",
    )
    recipe.activation_remat = None  # torchtitan's own remat fails under this schedule.
    lora = LoRATransform(
        target_modules=["routed_experts.w13", "routed_experts.w2"],
        expert_adapter_layout="shared_outer",
        trainable_modules=["tok_embeddings", "norm"],  # Every stage needs something to train.
    )
    theirs = apply_transforms(recipe, [lora])
    ours = copy.deepcopy(theirs)
    ours.override.imports.append((OVERRIDE, BALANCED))
    assert_same_training(4, [ours], theirs, tmp_path)
