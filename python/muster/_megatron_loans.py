"""Lends Megatron-Core's experts, and runs the ones that this rank has borrowed.

A rank's own experts run as they always did, on their own rows. The borrowed ones run in a shallow
copy of the same module, whose linear layers are plain matmuls on the borrowed weights. So the
activation is Megatron's own, and the model gains no module and no parameter.
"""

import copy
from itertools import repeat
from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from muster._megatron_experts import LINEARS, parameters_of
from muster._tensors import not_compiled
from muster.experts import ExpertParallel
from muster.plans import Plan


def in_fixed_order(experts: nn.Module, probs: Tensor) -> Tensor:
    """Returns `probs`, through which the experts' parameters finish their gradients last to first.

    With overlap_grad_reduce, DDP reduces each bucket as soon as it is finished. Loans would change
    that order, and a replica that lent would then add its bucket to another one's different bucket.
    Autograd runs later nodes first, so each view that is made here is its parameter's last use.
    """
    if not torch.is_grad_enabled():
        return probs
    views = [each.view_as(each) for each in experts.parameters() if each.requires_grad]
    tied: Tensor = _Tie.apply(probs, *views)
    return tied


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *others: Tensor) -> Tensor:
        ctx.num_others = len(others)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.num_others


class Loans:
    """Those of one dispatch. The weights travel while the rank's own experts run.

    Every rank of the group makes one and finishes it, whether or not it lends or borrows.
    """

    def __init__(
        self, layer: Any, traffic: ExpertParallel, plan: Plan, rows: Tensor, probs: Tensor
    ) -> None:
        self._experts = layer.experts
        # The hooks would run only as each expert does, which is too late for a loan.
        for module in self._experts.modules():
            for wait in module._forward_pre_hooks.values():
                wait(module, ())
        parameters, fused = parameters_of(self._experts), layer.config.gradient_accumulation_fusion
        stacks = tuple(_Stack.apply(plan.lent, fused, *each) for each in parameters.values())
        self._keys, self._borrowing = list(parameters), traffic.start_borrow(stacks, plan)

        counts = plan.rows_per_expert[plan.experts >= 0]
        self._counts = counts[traffic.num_local_experts :]
        self.own_rows, self.own_probs = rows, probs
        if len(self._counts):
            num_borrowed = int(self._counts.sum())
            sizes = [len(rows) - num_borrowed, num_borrowed]
            self.own_rows, self._rows = torch.split(rows, sizes)
            self.own_probs, self._probs = torch.split(probs, sizes)

    def finish(self, own_outputs: Tensor) -> Tensor:
        """Returns the outputs for all of the rank's rows."""
        stacks = self._borrowing.wait()
        if not (num_slots := len(self._counts)):
            return own_outputs
        slots = {k: s.unbind()[:num_slots] for k, s in zip(self._keys, stacks, strict=True)}
        fc1, fc2 = (
            list(map(_Linear, slots[name, "weight"], slots.get((name, "bias"), repeat(None))))
            for name in LINEARS
        )
        outputs, _ = _with_linears(self._experts, fc1, fc2)(self._rows, self._counts, self._probs)
        return torch.cat((own_outputs, outputs))


class _Stack(torch.autograd.Function):
    """Stacks a parameter of every local expert, and hands each the gradient that has come home.

    It copies only those of the experts that are lent, since a borrow reads no others.
    """

    @staticmethod
    def forward(ctx: Any, lent: list[int], fused: bool, *parameters: Tensor) -> Tensor:
        ctx.lent, ctx.fused, ctx.parameters = lent, fused, parameters
        ctx.set_materialize_grads(False)
        stack = parameters[0].new_empty(len(parameters), *parameters[0].shape)
        for index in lent:
            stack[index] = parameters[index]
        return stack

    @staticmethod
    @not_compiled
    @once_differentiable
    def backward(ctx: Any, of_stack: Tensor | None) -> tuple[Tensor | None, ...]:
        # With gradient_accumulation_fusion, a linear layer writes to main_grad and gives autograd a
        # dummy, which DDP throws away with whatever was added to it. So this adds to main_grad too.
        # It runs after the layer, which is a later node and may overwrite main_grad. It runs before
        # DDP's hook starts to reduce that, because the hook waits for every use of the parameter.
        gradients: list[Tensor | None] = [None] * len(ctx.parameters)
        for index in ctx.lent:
            parameter = ctx.parameters[index]
            if of_stack is None or not parameter.requires_grad:
                continue
            if ctx.fused and hasattr(parameter, "main_grad"):
                parameter.main_grad.add_(of_stack[index])
            else:
                gradients[index] = of_stack[index]
        return None, None, *gradients


def _with_linears(experts: Any, fc1: list["_Linear"], fc2: list["_Linear"]) -> nn.Module:
    """A module like `experts`, which has an expert for each pair of these layers."""
    if isinstance(experts, SequentialMLP):
        pairs = zip(fc1, fc2, strict=True)
        mlps = [_copy(experts.local_experts[0], linear_fc1=a, linear_fc2=b) for a, b in pairs]
        return _copy(experts, num_local_experts=len(mlps), local_experts=mlps)
    return _copy(
        experts,
        num_local_experts=len(fc1),
        linear_fc1=_GroupedLinear(fc1, adds_bias=True),
        linear_fc2=_GroupedLinear(fc2, adds_bias=False),
        _use_grouped_tensor=False,  # It would pad the rows, and move their counts to the device.
    )


def _copy(module: nn.Module, **attributes: object) -> nn.Module:
    shallow = copy.copy(module)
    vars(shallow).update(attributes)  # setattr would change the submodules, which the two share.
    return shallow


class _Linear(nn.Module):
    """Like the linear layers of an MLP, it leaves the bias for its caller to add."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        return nn.functional.linear(rows, self.weight), self.bias


class _GroupedLinear(nn.Module):
    """Like those of a TEGroupedMLP, whose first adds its biases and whose second returns them."""

    def __init__(self, linears: list[_Linear], adds_bias: bool) -> None:
        super().__init__()
        self._linears, self._adds_bias = linears, adds_bias

    def forward(self, rows: Tensor, counts: list[int]) -> tuple[Tensor, list[Tensor] | None]:
        outputs = [
            nn.functional.linear(block, linear.weight, linear.bias if self._adds_bias else None)
            for linear, block in zip(self._linears, torch.split(rows, counts), strict=True)
        ]
        biases = [linear.bias for linear in self._linears if linear.bias is not None]
        return torch.cat(outputs), biases if biases and not self._adds_bias else None
