"""Muster's dispatch as the token dispatcher of torchtitan's MoE layers.

Choose it with `--override muster.torchtitan.token_dispatcher`. To balance the experts too, write
`--override 'muster.torchtitan.token_dispatcher={"spare_experts": 2}'`.
"""

import itertools
from dataclasses import dataclass, field
from importlib import metadata
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from muster import _spare_experts
from muster._tensors import not_compiled
from muster.errors import ArgumentError, StateError
from muster.experts import ExpertParallel
from muster.plans import Plan

try:
    import spmd_types as spmd
    import torch_remat as remat
    from torchtitan.config import derive, override
    from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
    from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh, spmd_mesh_group
    from torchtitan.models.common.moe import RoutedExperts, sharding
    from torchtitan.models.common.moe import token_dispatcher as stock
except ImportError as error:
    _version = metadata.version("torchtitan")  # Without torchtitan, this is an ImportError too.
    raise StateError(
        f"Muster's dispatcher is for torchtitan 0.4 and 0.5, and cannot use {_version}: {error}"
    ) from error

_REPLACEABLE = (
    stock.LocalTokenDispatcher,
    stock.AllToAllTokenDispatcher,
    stock.TorchAOTokenDispatcher,
    stock.DeepEPTokenDispatcher,
    stock.HybridEPTokenDispatcher,
)
# Each rank builds the whole model before it is cut into stages, so all count the layers alike.
_layer_numbers = itertools.count()


@dataclass
class _Dispatched:
    """What torchtitan carries from a dispatch to its combine."""

    plan: Plan | None = None  # None in a recomputation that skips the dispatch.
    weights: Tensor = field(init=False)
    # The spare slots' rows, their counts and their experts' weights, if any slot is in use.
    borrowed: list[Tensor] = field(init=False)


class MusterTokenDispatcher(stock.BaseEPTokenDispatcher):  # type: ignore[misc]
    """It has the all-to-all dispatcher's remat regions, and applies the scores in combine too."""

    @dataclass(kw_only=True, slots=True)
    class Config(stock.BaseEPTokenDispatcher.Config):  # type: ignore[misc]
        pad_multiple: int | None = None
        """Pads each expert's rows to a multiple, as quantised experts need."""
        spare_experts: int = 0
        """Slots on each rank for copies of other ranks' experts, which even out the rows."""
        loan_cost: int | tuple[int, int] | None = None
        """The rows that a loan must be worth, or those inside a host and between hosts."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.name = f"moe{next(_layer_numbers)}"
        self.pad_multiple = config.pad_multiple
        self.spare_experts, self.loan_cost = config.spare_experts, config.loan_cost
        self._experts: ExpertParallel | None = None
        self._lent_names: list[str] = []
        self._parent: Any = None  # See _note_parent.

    def init_buffer(self) -> None:
        """Connects, as the model's weights are made. Collective over the expert-parallel group."""
        if self._experts is not None:
            return
        with maybe_set_sparse_mesh():
            group = spmd_mesh_group("ep")
        if group is None:
            if self.pad_multiple is not None:
                raise _refusal(f"pad_multiple={self.pad_multiple} with expert_parallel_degree=1")
            return
        if dist.get_backend(group) == "fake":
            raise _refusal("a fake comm.backend, which has no other ranks")
        if is_in_batch_invariant_mode():
            raise _refusal("debug.batch_invariant")
        if self.spare_experts:
            self._lent_names = _names_to_lend(self._parent)
        with spmd.no_typecheck():
            self._experts = ExpertParallel(
                self.num_experts,
                group,
                name=self.name,
                alignment=1 if self.pad_multiple is None else self.pad_multiple,
                spare_experts=self.spare_experts,
                loan_cost=self.loan_cost,
            )

    @not_compiled
    def dispatch(
        self, tokens: Tensor, scores: Tensor, ids: Tensor, routing: Tensor
    ) -> tuple[Tensor, Tensor, Any]:
        self.init_buffer()
        if self._experts is None:  # Every expert is on this rank, so nothing is sent.
            local: tuple[Tensor, Tensor, Any] = stock.LocalTokenDispatcher.dispatch(
                self, tokens, scores, ids, routing
            )
            return local
        if torch.compiler._is_non_strict_tracing():  # The trace would leave Muster's calls out.
            raise _refusal("tracing a whole step, as GraphTrainer does")
        dispatched = _Dispatched()
        region = self._region(self._dispatch, "dispatch", self.remat_should_recompute("dispatch"))
        outputs = region(tokens, scores, ids, dispatched)
        rows, counts, dispatched.weights, *dispatched.borrowed = outputs
        remat.recompute_needs_tensor(counts, *dispatched.borrowed)
        return rows, counts, dispatched

    @not_compiled
    def combine(self, rows: Tensor, dispatched: Any, tokens: Tensor) -> Tensor:
        output: Tensor
        if self._experts is None:
            output = stock.LocalTokenDispatcher.combine(self, rows, dispatched, tokens)
            return output
        results = [rows]
        if dispatched.borrowed:
            results.append(self._run_borrowed(*dispatched.borrowed))
        # A region keeps only tensors. So there is a plan to repeat a combine with only if its
        # dispatch is repeated too.
        recompute = all(map(self.remat_should_recompute, ("dispatch", "combine")))
        region = self._region(self._combine, "combine", recompute)
        output = region(results, dispatched.weights, dispatched.plan)
        if spmd.is_type_checking():
            spmd.assert_type_like(output, tokens)
        return output

    def _region(self, function: Any, name: str, recompute: bool) -> Any:
        return remat.region(function, self.remat_region_name(name), recompute=recompute)

    def _dispatch(
        self, tokens: Tensor, scores: Tensor, ids: Tensor, dispatched: _Dispatched
    ) -> tuple[Tensor, ...]:
        assert self._experts is not None
        lend = {name: attrgetter(name)(self._parent) for name in self._lent_names}
        with spmd.no_typecheck():
            own, spare, weights, plan = _spare_experts.dispatch(
                self._experts, tokens, ids, scores, lend
            )
            outputs = (*own, weights) if spare is None else (*own, weights, *spare, *plan.borrowed)
        dispatched.plan = plan
        if spmd.is_type_checking():
            with maybe_set_sparse_mesh():
                kind = spmd.get_local_type(spmd.reinterpret_mesh(tokens, spmd.current_mesh()))
                for each in outputs:
                    spmd.assert_type(each, kind)
        return outputs

    def _run_borrowed(self, rows: Tensor, counts: Tensor, *weights: Tensor) -> Tensor:
        """The parent's forward pass once more, whose regions keep their policy under new names."""
        values = dict(zip(self._lent_names, weights, strict=True), token_dispatcher=_Arrived())
        with (
            _spare_experts.substituted(self._parent, values),
            remat.name_scope(f"{self.name}.spare"),
        ):
            results: Tensor = RoutedExperts.forward(self._parent, rows, None, None, counts)
        return results

    def _combine(self, results: list[Tensor], weights: Tensor, plan: Plan) -> Tensor:
        assert self._experts is not None
        with spmd.no_typecheck():
            rows = torch.cat(results) if len(results) > 1 else results[0]
            return self._experts.combine(rows, plan, weights)


class _Arrived(nn.Module):
    """The dispatcher of rows that are already with their experts."""

    def dispatch(self, rows: Tensor, _scores: None, _ids: None, counts: Tensor) -> tuple[Any, ...]:
        return rows, counts, None

    def combine(self, results: Tensor, *_: object) -> Tensor:
        return results


def _note_parent(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    """torchtitan shows a dispatcher no weights, so it learns which module has taken it in."""
    if isinstance(child, MusterTokenDispatcher) and child.spare_experts:
        object.__setattr__(child, "_parent", parent)  # An assignment would make it a submodule.


nn.modules.module.register_module_module_registration_hook(_note_parent)


def _names_to_lend(parent: Any) -> list[str]:
    """The parameters that are split by expert. A borrower has its own copy of the shared ones."""
    if getattr(type(parent), "forward", None) is not RoutedExperts.forward:
        kind = type(parent).__name__
        raise _spare_experts.refusal(f"{kind}, whose forward pass is not that of RoutedExperts")
    names = []
    for name, tensor in (*parent.named_parameters(), *parent.named_buffers()):
        path, _, leaf = name.rpartition(".")
        config = parent.get_submodule(path)._sharding_config
        layout = config and config.state_shardings.get(leaf)
        if isinstance(tensor, nn.Parameter) and layout == sharding.expert_param_placement_sparse():
            names.append(name)
        elif layout != sharding.replicated_param_placement_sparse():
            raise _spare_experts.refusal(
                f"{name}, which is neither replicated nor a parameter that is split by expert"
            )
    return names


@override(  # type: ignore[misc]
    target=stock.LocalTokenDispatcher.Config, description="Muster's dispatch and combine"
)
def token_dispatcher(old: Any, **settings: Any) -> MusterTokenDispatcher.Config:
    """Takes the place of any of torchtitan's own dispatchers, and keeps its padding.

    `settings` are fields of the new Config, such as `spare_experts`.
    """
    if old._owner not in (*_REPLACEABLE, MusterTokenDispatcher):
        raise _refusal(f"replacing {type(old).__qualname__}, which is not torchtitan's own")
    if (factor := getattr(old, "non_blocking_capacity_factor", None)) is not None:
        raise _refusal(f"non_blocking_capacity_factor={factor}")
    if getattr(old, "cuda_graph_compatible", False):
        raise _refusal("cuda_graph_compatible")
    config: MusterTokenDispatcher.Config = derive(old, MusterTokenDispatcher.Config, **settings)
    return config


def _refusal(what: str) -> ArgumentError:
    return ArgumentError(f"Muster's dispatcher does not support {what}")
