"""Expert parallelism for Transformers' MoE models."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from muster._arguments import integer
from muster._spare_experts import Batch, dispatch, refusal, substituted
from muster._tensors import not_compiled
from muster.errors import ArgumentError, StateError
from muster.experts import ExpertParallel


def register_ep_implementation(
    *, spare_experts: int = 0, loan_cost: int | tuple[int, int] | None = None
) -> None:
    """Adds `ep_implementation="muster"` to DistributedConfig, which does the sharding itself.

    The arguments are `ExpertParallel`'s, for each layer of the models that are loaded afterwards.
    """
    try:
        registry = import_module(
            "transformers.distributed.expert_parallel"
        ).EPImplementationInterface
    except (ImportError, AttributeError):
        raise StateError(
            f"Transformers {transformers.__version__} has no ep_implementation, which came in 5.23"
        ) from None
    spare_experts = integer("spare_experts", spare_experts, bits=31)
    registry.register("muster", partial(_Layer, spare_experts=spare_experts, loan_cost=loan_cost))


class _Layer:
    """Takes the place of an experts module's forward pass."""

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any, **options: Any) -> None:
        if tp_mesh.size() > 1:
            raise ArgumentError(
                f'ep_implementation="muster" does not support tp_size={tp_mesh.size()}'
            )
        self._experts, self._forward = experts, experts.forward
        self._lendable = _Lendable(experts, ep_mesh) if options["spare_experts"] else None
        num_experts = experts.num_experts * ep_mesh.size()
        self._layer = ExpertParallel(num_experts, ep_mesh.get_group(), **options)

    def __call__(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        lend = {} if self._lendable is None else self._lendable.weights()
        own, spare, row_weights, plan = dispatch(self._layer, tokens, ids, weights, lend)
        results = self._run(own, weights.dtype)
        if spare is not None:
            borrowed = dict(zip(lend, plan.borrowed, strict=True))
            results = torch.cat([results, self._run_borrowed(spare, weights.dtype, borrowed)])
        return self._layer.combine(results.to(tokens.dtype), plan, row_weights)

    def _run(self, batch: Batch, weight_dtype: torch.dtype) -> Tensor:
        """The module sees each row as a token with one expert, of weight 1."""
        rows, num_rows = batch.rows, len(batch.rows)
        if num_rows > 0:
            owners = torch.repeat_interleave(batch.counts, output_size=num_rows)
        else:
            # Not every implementation takes no rows, and the experts should get zero gradients.
            rows, owners = nn.functional.pad(rows, (0, 0, 0, 1)), batch.counts.new_zeros(1)
        ones = rows.new_ones((len(rows), 1), dtype=weight_dtype)
        results: Tensor = self._forward(rows, owners[:, None], ones)
        return results[:num_rows]

    @not_compiled
    def _run_borrowed(
        self, batch: Batch, weight_dtype: torch.dtype, borrowed: dict[str, Tensor]
    ) -> Tensor:
        with substituted(self._experts, {**borrowed, "num_experts": len(batch.counts)}):
            return self._run(batch, weight_dtype)


class _Lendable:
    """Finds the weights that make up an expert: those that Transformers has split by expert."""

    def __init__(self, experts: nn.Module, ep_mesh: Any) -> None:
        self._experts, self._mesh = experts, ep_mesh
        self._names = set(self._state())
        for name, _ in experts.named_buffers():
            raise refusal(f"the buffer {self._label(name)}")
        for name, parameter in experts.named_parameters(recurse=False):
            self._local(name, parameter)

    @not_compiled
    def weights(self) -> dict[str, Tensor]:
        """For a forward pass, in which the module's direct parameters are already local.

        A submodule's are DTensors if they are split, and plain if all experts share them.
        """
        state = self._state()
        if changed := state.keys() ^ self._names:
            name = self._label(min(changed))
            raise refusal(f"adding or removing {name} after loading, as an adapter does")
        return {
            name: self._local(name, each) if isinstance(each, DTensor) else each
            for name, each in state.items()
            if isinstance(each, DTensor) or "." not in name
        }

    def _state(self) -> dict[str, Tensor]:
        return dict([*self._experts.named_parameters(), *self._experts.named_buffers()])

    def _local(self, name: str, weight: Tensor) -> Tensor:
        wanted = (self._mesh, (Shard(0),))
        if not isinstance(weight, DTensor) or (weight.device_mesh, weight.placements) != wanted:
            raise refusal(f"{self._label(name)}, which is not split by expert")
        return weight.to_local()

    def _label(self, name: str) -> str:
        return f"{type(self._experts).__name__}.{name}"
