"""Which of Megatron-Core's experts can be lent, and where they keep their weights."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.extensions import transformer_engine
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from torch import nn

from muster.errors import ArgumentError

LINEARS = ("linear_fc1", "linear_fc2")

_REFUSED_SWITCHES = (
    # A borrowed expert would not be quantised as its owner's is.
    "fp4",
    "fp8",
    "quant_recipe",
    "use_kitchen",
    # These make the weights' gradients later, and may overwrite those that have come home.
    "delay_wgrad_compute",
    "overlap_dispatch_backward_with_experts_wgrad",
    # These keep the weights in Transformer Engine's own tensors and operations.
    "moe_single_grouped_bias",
    "moe_single_grouped_weight",
    "use_transformer_engine_op_fuser",
    # Offloading frees the own experts' rows, which share their memory with the borrowed ones'.
    "cpu_offloading",
)
_REFUSED_OFFLOADS = ("expert_fc1", "fused_group_mlp", "moe_act")


def check_lendable(layer: Any) -> None:
    """Raises unless a copy of an expert's weights is sure to compute what the expert does."""
    of_experts = islice(_unsupported_experts(layer.experts), 1)
    if problems := [*_unsupported_settings(layer.config), *of_experts]:
        raise ArgumentError(f"spare_experts does not support {', or '.join(problems)}")


def _unsupported_settings(config: Any) -> Iterator[str]:
    yield from (name for name in _REFUSED_SWITCHES if getattr(config, name, None))
    if config.fine_grained_activation_offloading:
        offloads = (name for name in config.offload_modules if name in _REFUSED_OFFLOADS)
        yield from (f"{name} in offload_modules" for name in offloads)
    if (size := getattr(config, "expert_gtp_weight_remat_size", 1)) > 1:
        yield f"expert_gtp_weight_remat_size={size}"


def _unsupported_experts(experts: Any) -> Iterator[str]:
    """Take only the first, since each check relies on those before it."""
    linears = (
        ColumnParallelLinear,
        RowParallelLinear,
        transformer_engine.TEColumnParallelLinear,
        transformer_engine.TERowParallelLinear,
        transformer_engine.TEColumnParallelGroupedLinear,
        transformer_engine.TERowParallelGroupedLinear,
    )
    if type(experts) not in (SequentialMLP, TEGroupedMLP):
        yield f"experts of class {type(experts).__name__}"
    for mlp in getattr(experts, "local_experts", [experts]):
        if type(mlp) not in (MLP, TEGroupedMLP):
            yield f"an expert of class {type(mlp).__name__}"
        for name in LINEARS:
            if (kind := type(getattr(mlp, name))) not in linears:
                yield f"a {name} of class {kind.__name__}"
    lent = {id(each) for parameters in parameters_of(experts).values() for each in parameters}
    for name, parameter in experts.named_parameters("experts"):
        if hasattr(parameter, "__fsdp_param__"):
            yield "Megatron-FSDP"
        if type(parameter) is not nn.Parameter:
            yield f"{name} of class {type(parameter).__name__}"
        if id(parameter) not in lent:
            yield f"the extra parameter {name}"
    for name, module in experts.named_modules(prefix="experts"):
        hooks = (
            *module._forward_pre_hooks.values(),
            *module._forward_hooks.values(),
            *module._backward_pre_hooks.values(),
            *module._backward_hooks.values(),
        )
        if "forward" in vars(module) or not all(map(_waits_for_parameters, hooks)):
            yield f"a hook on {name}"


def _waits_for_parameters(hook: object) -> bool:
    """Whether it is the forward pre-hook of overlap_param_gather."""
    return bool(getattr(hook, "__module__", None) == DistributedDataParallel.__module__)


def parameters_of(experts: Any) -> dict[tuple[str, str], list[nn.Parameter]]:
    """For each linear layer, and "weight" or "bias": that parameter of every local expert."""

    def of_all(linear: str, kind: str) -> list[nn.Parameter]:
        if isinstance(experts, SequentialMLP):
            return [getattr(getattr(mlp, linear), kind) for mlp in experts.local_experts]
        grouped = getattr(experts, linear)
        return [getattr(grouped, f"{kind}{i}") for i in range(experts.num_local_experts)]

    kinds = ("weight", "bias") if experts.config.add_bias_linear else ("weight",)
    return {(linear, kind): of_all(linear, kind) for linear in LINEARS for kind in kinds}
