"""Expert parallelism for Transformers' MoE models."""

import copy
import inspect
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from muster._arguments import choice
from muster._groups import GroupLike
from muster._tensors import FLOATS, not_compiled
from muster.errors import ArgumentError, StateError
from muster.experts import ExpertParallel
from muster.loss import GradReduction

# An experts module's forward pass: from tokens [T, H], ids [T, K] and weights [T, K].
_Forward: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

_scaled = WeakIdKeyDictionary()  # The shards that have their hook.
_checked_under: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def install_experts(
    model: nn.Module, group: GroupLike = "ep", grad_reduction: GradReduction = "mean"
) -> list[nn.Parameter]:
    """Keeps only this rank's share of each layer's experts, and sends tokens to the others'.

    Collective. Call it before making the optimizer, on the module that DDP will wrap.
    `grad_reduction` is what the trainer does with the other gradients over the group. An expert's
    gradient is already a sum over it, so "mean" divides that. Returns the experts' parameters.
    """
    mean = choice("grad_reduction", grad_reduction, "mean", "sum") == "mean"
    modules = {name: module for name, module in model.named_modules() if _is_experts(module)}
    if not modules:
        raise ArgumentError(
            f"model is a {type(model).__name__}, with no module under use_experts_implementation"
        )
    for name, module in modules.items():
        _check_shardable(name, module)
    layers = [ExpertParallel(_count(module), group, name=name) for name, module in modules.items()]

    ALL_EXPERTS_FUNCTIONS.register("muster", _forward)
    size = layers[0].num_experts // layers[0].num_local_experts
    shards = {}
    for (name, module), layer in zip(modules.items(), layers, strict=True):
        _shard(module, layer, 1 / size if mean else 1)
        shards.update(module.named_parameters(prefix=name))
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    vars(model)["_ddp_params_and_buffers_to_ignore"] = [*ignored, *shards]
    if dist.is_initialized() and dist.get_world_size() > size:
        warnings.warn(
            "the world is larger than the experts' group, and DDP will not reduce the returned "
            "parameters' gradients over the ranks that hold the same experts",
            stacklevel=2,
        )
    return list(shards.values())


def register_ep_implementation() -> None:
    """Adds `ep_implementation="muster"` to DistributedConfig, which does the sharding itself."""
    try:
        registry = import_module(
            "transformers.distributed.expert_parallel"
        ).EPImplementationInterface
    except (ImportError, AttributeError):
        raise StateError(
            f"Transformers {transformers.__version__} has no ep_implementation; use install_experts"
        ) from None
    registry.register("muster", _new_ep_implementation)


def _new_ep_implementation(experts: Any, ep_mesh: Any, tp_mesh: Any) -> _Forward:
    if tp_mesh.size() > 1:
        raise ArgumentError(f'ep_implementation="muster" does not support tp_size={tp_mesh.size()}')
    layer = ExpertParallel(experts.num_experts * ep_mesh.size(), ep_mesh.get_group())
    return partial(_run, layer, experts.forward)


def _run(
    layer: ExpertParallel, local: _Forward, tokens: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """`local` sees each row as a token with one expert, of weight 1."""
    rows, row_weights, plan = layer.dispatch(tokens, ids, weights)
    if plan.num_rows > 0:
        owners = torch.repeat_interleave(plan.device_rows_per_expert, output_size=plan.num_rows)
    else:
        # Not every implementation takes no rows, and the experts should still get zero gradients.
        rows, owners = nn.functional.pad(rows, (0, 0, 0, 1)), ids.new_zeros(1)
    results = local(rows, owners[:, None], weights.new_ones(len(rows), 1))
    return layer.combine(results[: plan.num_rows].to(tokens.dtype), plan, row_weights)


def _is_experts(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") and hasattr(type(module).forward, "__wrapped__")


def _count(module: Any) -> int:
    return int(module.num_experts)


def _check_shardable(name: str, module: Any) -> None:
    if hasattr(module, "_muster"):
        raise ArgumentError(f"{name} has been sharded by install_experts already")
    for part, tensor in [*module.named_parameters(), *module.named_buffers()]:
        is_plain = type(tensor) is nn.Parameter and tensor.dtype in FLOATS
        if "." in part or not is_plain or tensor.shape[:1] != (module.num_experts,):
            raise ArgumentError(
                f"{name}.{part} cannot be sharded: it is not a plain bf16, fp16 or fp32 parameter "
                f"of the module's own, with a first dimension of {module.num_experts}"
            )


def _shard(module: Any, layer: ExpertParallel, gradient_scale: float) -> None:
    for name, whole in list(module.named_parameters()):
        share = whole.detach().narrow(0, layer.first_local_expert, layer.num_local_experts)
        setattr(module, name, nn.Parameter(share.clone(), whole.requires_grad))
    module.num_experts = layer.num_local_experts
    # The model's config may be shared, and generate() changes it. It goes on choosing the matmuls.
    module._muster = layer, module.config, gradient_scale
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = "muster"


@not_compiled
def _tend(module: nn.Module, gradient_scale: float) -> None:
    """Runs at each forward pass, since parameters may be wrapped, copied or replaced."""
    ddp: Any = DistributedDataParallel._get_active_ddp_module()
    if ddp is not None and _checked_under.get(module) != id(ddp):
        if not set(module.parameters()).isdisjoint(ddp._module_parameters):
            raise StateError(
                "DDP has overwritten this rank's experts with rank 0's; give install_experts the "
                "very module that DDP wraps"
            )
        _checked_under[module] = id(ddp)
    if getattr(module, "_is_fsdp_managed_module", False):
        raise StateError(
            "FSDP would mix different ranks' experts; give it what install_experts returned as "
            "ignored_params"
        )
    for shard in module.parameters():
        if gradient_scale != 1 and shard.requires_grad and shard not in _scaled:
            _scaled[shard] = shard.register_hook(lambda gradient: gradient * gradient_scale)


def _forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    if not hasattr(module, "_muster"):
        raise StateError('experts_implementation="muster" is set by install_experts(model) alone')
    layer, config, gradient_scale = module._muster
    _tend(module, gradient_scale)
    eager = type(module).forward.__wrapped__
    local = ALL_EXPERTS_FUNCTIONS.get_interface(config._experts_implementation, eager)
    bound = inspect.signature(eager).bind(module, *args, **kwargs).args[1:] if kwargs else args
    return _run(layer, partial(local, module), *bound)
