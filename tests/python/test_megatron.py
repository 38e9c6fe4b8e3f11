"""Muster's dispatcher in Megatron-Core's real MoE layer."""

from unittest import mock

import muster
import muster.megatron
import pytest
import torch
from megatron.core.transformer.moe import moe_utils, router
from megatron_on_cpu import as_flex, forward_and_backward, needs, new_layer, start_megatron
from ranks import on_ranks
from torch.testing import assert_close


def dispatch(layer, routing_map):
    dispatcher = layer.token_dispatcher
    inputs = torch.ones(1, 16), routing_map, torch.ones(1, 4)
    return dispatcher.dispatch_postprocess(
        *dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(*inputs))
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_moe_experts": 2, "moe_router_topk": 1, "moe_router_pre_softmax": True},
        {"moe_expert_capacity_factor": 0.5},
        {"moe_shared_expert_intermediate_size": 8, "moe_router_score_function": "sigmoid"},
        {"bf16": True, "params_dtype": torch.bfloat16, "moe_router_dtype": "fp32"},
    ],
    ids=["plain", "top1", "dropping", "shared", "bf16"],
)
@on_ranks(2)
def test_it_matches_the_all_to_all_dispatcher(rank, settings):
    start_megatron()
    torch.manual_seed(rank)
    layer = new_layer(**settings)
    tokens = torch.randn(5 + rank, 3, 16, dtype=layer.config.params_dtype)
    theirs = forward_and_backward(layer, tokens)
    assert muster.megatron.install(layer) == 1
    assert isinstance(layer.token_dispatcher, muster.megatron.TokenDispatcher)
    tolerance = {"rtol": 0.03, "atol": 0.1} if "bf16" in settings else {"rtol": 1e-5, "atol": 1e-5}
    assert_close(forward_and_backward(layer, tokens), theirs, **tolerance)
    assert theirs[2]["router.weight"].any()


@on_ranks(2)
def test_a_rank_with_no_rows_matches_too(rank):
    start_megatron()
    layer, tokens = new_layer(), torch.rand(4, 1, 16) + rank
    layer.router.weight.data[2:] = -9
    theirs = forward_and_backward(layer, tokens)
    muster.megatron.install([layer])
    assert_close(forward_and_backward(layer, tokens), theirs, rtol=1e-5, atol=1e-5)
    assert theirs[2]["experts.local_experts.0.linear_fc1.weight"].any() == (rank == 0)


@on_ranks(2)
def test_rows_are_padded_for_quantisation_and_no_choice_is_lost_silently(rank):
    start_megatron()
    layer = new_layer()
    layer.config.moe_router_padding_for_quantization, layer.config.fp8 = True, "e4m3"
    muster.megatron.install(layer)
    _, counts, weights = dispatch(layer, torch.tensor([[1, 0, 1, 0]]).bool())
    assert (counts.tolist(), weights.sum()) == ([16, 0], 2)
    with pytest.raises(muster.ArgumentError, match="expert_ids"):
        dispatch(layer, torch.tensor([[1, 1, 1, 0]]).bool())
    with pytest.raises(muster.ArgumentError, match="routing_map is int64"):
        dispatch(layer, torch.tensor([[0, 3]]))


@needs("moe_use_grouped_tensor")
@on_ranks(2)
def test_rows_are_padded_wherever_the_experts_leave_that_to_their_dispatcher(rank):
    start_megatron()
    grouped = moe_utils.TE_GROUPED_GEMM_EXPERT_TOKEN_ALIGNMENT
    for backend, settings, num_rows in [
        ("hybridep", {"fp8": "e4m3"}, 16),
        ("ncclep", {"fp8": "e4m3"}, 16),
        ("ncclep", {"fp8": "e4m3", "fp8_recipe": "mxfp8"}, 32),
        ("hybridep", {"moe_use_grouped_tensor": True}, grouped),
        ("hybridep", {}, 2),
        ("deepep", {"fp8": "e4m3"}, 2),
    ]:
        layer = new_layer()
        as_flex(layer, backend)
        vars(layer.config).update(settings)
        muster.megatron.install(layer)
        rows, counts, weights = dispatch(layer, torch.tensor([[1, 0, 1, 0]]).bool())
        assert (counts.tolist(), len(rows), weights.sum()) == ([num_rows, 0], num_rows, 2)
        assert not rows[2:].any()


@needs("moe_hybridep_routing_map_mode")
@on_ranks(2)
def test_the_fused_routers_ids_are_read_as_ids(rank):
    def fused(logits, topk, topk_indices, **_):
        """Stands in for Transformer Engine's kernel, which gives [T, E] probabilities and ids."""
        scores, ids = logits.topk(topk)
        given.append(topk_indices.dtype)
        return torch.zeros_like(logits).scatter(1, ids, scores.softmax(1)), topk_indices.copy_(ids)

    start_megatron()
    given = []
    moe_utils.HAVE_TE, moe_utils.fused_topk_with_score_function = True, fused
    moe_utils.fused_topk_with_score_function_supports_topk_indices = True
    router.fused_topk_with_score_function_supports_topk_indices = True
    router.HAVE_HYBRIDEP_DENSE_ROUTING = True
    torch.manual_seed(rank)
    # With 4 of 4 experts, the ids have the shape of a map.
    for backend, top_k in (("deepep", 2), ("ncclep", 4), ("hybridep", 2)):
        layer, tokens = new_layer(moe_router_topk=top_k), torch.randn(5 + rank, 3, 16)
        theirs = forward_and_backward(layer, tokens)
        as_flex(layer, backend)
        layer.config.moe_router_fusion = True
        muster.megatron.install(layer)
        assert_close(forward_and_backward(layer, tokens), theirs, rtol=1e-5, atol=1e-5)
    assert given == [torch.int64, torch.int64, torch.int16]

    assert dispatch(layer, torch.tensor([[-1, 3]]))[1].tolist() == [0, 2 * rank]
    with pytest.raises(muster.ArgumentError, match="expert_ids"):
        dispatch(layer, torch.tensor([[0, 4]]))
    with pytest.raises(muster.ArgumentError, match=r"routing_map is int64 \[1, 4\]"):
        dispatch(layer, torch.tensor([[1, 0, 1, 0]]))
    with pytest.raises(muster.ArgumentError, match=r"probs is float32 \[1, 2\]"):
        layer.token_dispatcher.dispatch_preprocess(
            torch.ones(1, 16), torch.tensor([[0, 3]]), torch.ones(1, 2)
        )


def assert_refused(settings):
    """Each alone, in the second of two layers."""
    first, layer = new_layer(), new_layer()
    before = first.token_dispatcher, layer.token_dispatcher
    for name, value in settings.items():
        with (
            mock.patch.object(layer.config, name, value),
            pytest.raises(muster.ArgumentError, match=f"does not support {name}(={value})?$"),
        ):
            muster.megatron.install([first, layer])
    assert (first.token_dispatcher, layer.token_dispatcher) == before


@on_ranks(2)
def test_unsupported_settings_are_refused_by_name(rank):
    start_megatron()
    assert_refused(
        {
            "batch_invariant_mode": True,
            "cuda_graph_impl": "local",
            "moe_pad_expert_input_to_capacity": True,
            "moe_router_dtype": "fp64",
            "moe_shared_expert_overlap": True,
            "overlap_moe_expert_parallel_comm": True,
            "transformer_impl": "inference_optimized",
        }
    )


@needs("moe_megakernel_backend")
@on_ranks(2)
def test_newer_unsupported_settings_are_refused_by_name(rank):
    start_megatron()
    assert_refused(
        {
            "moe_combine_bwd_dtype": "mxfp8",
            "moe_dispatch_fwd_dtype": "nvfp4",
            "moe_ep_invariant_combine": True,
            "moe_expert_rank_capacity_factor": 1.5,
            "moe_ncclep_zero_copy": True,
            "moe_pad_experts_for_cuda_graph_inference": True,
            "moe_paged_stash": True,
            "moe_shortcut_parallel": True,
            "moe_training_matches_inference": True,
            "moe_virtual_expert_load_balance": True,
        }
    )
    layer = new_layer()
    layer.config.moe_megakernel_backend, layer.token_dispatcher = "mok", None  # As it is built.
    with pytest.raises(muster.ArgumentError, match="moe_megakernel_backend=mok"):
        muster.megatron.install(layer)


@on_ranks(4)
def test_expert_tensor_parallelism_is_refused_by_name(rank):
    start_megatron(expert_tensor_parallel_size=2)
    layer = new_layer(expert_tensor_parallel_size=2)
    before = layer.token_dispatcher
    with pytest.raises(muster.ArgumentError, match="expert_tensor_parallel_size=2"):
        muster.megatron.install(layer)
    assert layer.token_dispatcher is before
