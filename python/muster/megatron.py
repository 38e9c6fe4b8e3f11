"""Muster's dispatch as the token dispatcher of Megatron-Core's MoE layers."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor, nn

from muster._megatron_experts import check_lendable
from muster._megatron_loans import Loans, in_fixed_order
from muster._tensors import check, not_compiled
from muster.errors import ArgumentError
from muster.experts import ExpertParallel
from muster.plans import Plan

_ID_TYPES = (torch.int16, torch.int32, torch.int64)

# A version of Megatron-Core that lacks one of these settings behaves as if it were off.
_REFUSED_SWITCHES = (
    # These need fixed shapes.
    "moe_pad_expert_input_to_capacity",
    "moe_pad_experts_for_cuda_graph_inference",
    "moe_paged_stash",
    # These schedule a dispatcher's steps themselves, on other streams.
    "moe_shared_expert_overlap",
    "moe_shortcut_parallel",
    "overlap_moe_expert_parallel_comm",
    # These are carried out by one of Megatron's own dispatchers.
    "moe_ncclep_zero_copy",
    "moe_virtual_expert_load_balance",
    # These promise the same bits as Megatron's inference, which adds in another order.
    "batch_invariant_mode",
    "moe_ep_invariant_combine",
    "moe_training_matches_inference",
)
_SUPPORTED_VALUES: dict[str, tuple[str | None, ...]] = {
    "cuda_graph_impl": ("none",),
    "moe_combine_bwd_dtype": ("bf16",),  # This value means that nothing is quantised on the way.
    "moe_dispatch_fwd_dtype": ("bf16",),
    "moe_expert_rank_capacity_factor": (None,),
    "moe_megakernel_backend": (None,),
    "moe_router_dtype": (None, "fp32"),
    # Under "inference_optimized", a layer puts its own dispatcher back at each forward pass.
    "transformer_impl": ("local", "transformer_engine"),
}


def install(
    model: nn.Module | Iterable[nn.Module],
    *,
    spare_experts: int = 0,
    loan_cost: int | tuple[int, int] | None = None,
) -> int:
    """Replaces the dispatcher of each MoE layer in `model`, and returns how many there were.

    Collective over each layer's expert-parallel group. If any layer is refused, none is changed.
    A pipeline stage may well have no such layer, so 0 is no error. `spare_experts` turns balancing
    on. It and `loan_cost` are as for `ExpertParallel`.
    """
    chunks = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    layers = [module for module in chunks.modules() if isinstance(module, MoELayer)]
    for layer in layers:
        if problems := list(_unsupported(layer)):
            raise ArgumentError(f"Muster's dispatcher does not support {', or '.join(problems)}")
        if spare_experts:
            check_lendable(layer)
    dispatchers = [TokenDispatcher(layer, spare_experts, loan_cost) for layer in layers]
    for layer, dispatcher in zip(layers, dispatchers, strict=True):
        layer.token_dispatcher = dispatcher
    return len(layers)


def _unsupported(layer: Any) -> Iterator[str]:
    config, dispatcher = layer.config, layer.token_dispatcher
    if dispatcher is not None and dispatcher.tp_size > 1:
        yield f"expert_tensor_parallel_size={dispatcher.tp_size}"
    yield from (name for name in _REFUSED_SWITCHES if getattr(config, name, False))
    for name, values in _SUPPORTED_VALUES.items():
        if (value := getattr(config, name, values[0])) not in values:
            yield f"{name}={value}"
    if dispatcher is None:
        yield f"a {type(layer).__name__} that has no token_dispatcher"


def _alignment(config: Any) -> int:
    """With some settings, the experts count on their dispatcher to pad their rows."""
    if hasattr(moe_utils, "skip_routed_expert_padding"):
        pads = moe_utils.skip_routed_expert_padding(config)
    else:
        pads = config.moe_router_padding_for_quantization
    return max(int(moe_utils.get_align_size_for_quantization(config)), 1) if pads else 1


def _ids_in(routing_map: Tensor, top_k: int) -> Tensor:
    chosen, ids = routing_map.to(torch.uint8).topk(top_k, dim=1, sorted=False)
    ids = ids.masked_fill(chosen == 0, -1)  # A token that was dropped has fewer experts.
    # One with more would lose some silently. An id out of range gives every rank an error.
    too_many = routing_map.sum(dim=1, keepdim=True) > top_k
    return ids.masked_fill(too_many, routing_map.shape[1])


class TokenDispatcher(MoETokenDispatcher):  # type: ignore[misc]
    """Megatron's experts multiply by the router's probabilities, so combine only sums."""

    def __init__(
        self, layer: Any, spare_experts: int = 0, loan_cost: int | tuple[int, int] | None = None
    ) -> None:
        old, config = layer.token_dispatcher, layer.config
        groups = SimpleNamespace(ep=old.ep_group, expt_tp=old.tp_group, tp_ep=old.tp_ep_group)
        super().__init__(config, groups)
        self._experts = ExpertParallel(
            config.num_moe_experts,
            self.ep_group,
            name="" if layer.layer_number is None else f"layer{layer.layer_number}",
            alignment=_alignment(config),
            spare_experts=spare_experts,
            loan_cost=loan_cost,
        )
        self._layer = layer
        self._shape = torch.Size()
        self._ids: Tensor | None = None
        self._plan: Plan | None = None
        self._loans: Loans | None = None

    @not_compiled
    def dispatch_preprocess(
        self, tokens: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Turns the router's choice into ids and weights of [T, K], without waiting."""
        num_experts, top_k = self._experts.num_experts, self.config.moe_router_topk
        check("probs", probs, tokens.device, shape=("T", num_experts))
        # For a flex dispatcher, the fused router gives ids in place of a map.
        if self.config.moe_token_dispatcher_type == "flex" and routing_map.dtype != torch.bool:
            check("routing_map", routing_map, tokens.device, _ID_TYPES, (len(probs), top_k))
            self._ids = routing_map.long()
        else:
            check("routing_map", routing_map, tokens.device, [torch.bool], probs.shape)
            self._ids = _ids_in(routing_map, top_k)
        self._shape = tokens.shape
        weights = probs.gather(1, self._ids.clamp(0, num_experts - 1))
        return tokens.reshape(-1, tokens.shape[-1]), weights

    @not_compiled
    def token_dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        rows, row_weights, self._plan = self._experts.dispatch(tokens, self._ids, weights)
        return rows, row_weights.to(weights.dtype)

    @not_compiled
    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what the rank's own experts are to have, and keeps the borrowed ones' rows."""
        plan, self._loans = self._plan, None
        assert plan is not None
        if self._experts.spare_experts:
            check_lendable(self._layer)  # Adapters and wrappers may have come since `install`.
            weights = in_fixed_order(self._layer.experts, weights)
        # Lending in the dispatch would mean stacking the weights before knowing if any are wanted.
        if plan.num_loans:
            self._loans = Loans(self._layer, self._experts, plan, rows, weights)
            rows, weights = self._loans.own_rows, self._loans.own_probs
        return rows, plan.rows_per_expert[: self._experts.num_local_experts], weights

    @not_compiled
    def combine_preprocess(self, rows: Tensor) -> Tensor:
        loans, self._loans = self._loans, None
        return rows if loans is None else loans.finish(rows)

    @not_compiled
    def token_combine(self, rows: Tensor) -> Tensor:
        plan, self._plan, self._ids = self._plan, None, None
        assert plan is not None
        return self._experts.combine(rows, plan)

    def combine_postprocess(self, tokens: Tensor) -> Tensor:
        return tokens.view(self._shape)
