"""Megatron-Core's real MoE layer on the CPU, with stand-ins only for what needs CUDA."""

import contextlib
from unittest import mock

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.extensions import transformer_engine
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.tensor_parallel import layers, random
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn


def to_host(value, as_numpy=False, record_stream=False):
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def start_megatron(**sizes):
    token_dispatcher.maybe_move_tensor_to_cpu = to_host  # Its own converts only a GPU's tensors.
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.current_stream = mock.Mock
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    moe_utils.te_general_gemm = None  # Without Transformer Engine, it is read but never set.
    torch._dynamo.config.disable = True  # Its activations would each take seconds to compile.
    random._get_cuda_rng_state = random._set_cuda_rng_state = mock.Mock()
    random.FP8GlobalStateManager = mock.Mock(is_fp8_enabled=lambda: False)
    random.activation_recompute_forward = random.fp8_autocast = lambda **_: contextlib.nullcontext()
    layers._grad_accum_fusion_available = True
    layers.fused_weight_gradient_mlp_cuda = mock.Mock(wgrad_gemm_accum_fp32=add_weight_gradient)
    transformer_engine.TEColumnParallelGroupedLinear = GroupedLinear
    parallel_state.initialize_model_parallel(**{"expert_model_parallel_size": 2} | sizes)


def new_layer(experts=None, **settings):
    """`experts` builds the experts, in place of SequentialMLP."""
    config = TransformerConfig(
        **{
            "num_layers": 1,
            "hidden_size": 16,
            "num_attention_heads": 2,
            "ffn_hidden_size": 8,
            "num_moe_experts": 4,
            "moe_router_topk": 2,
            "moe_token_dispatcher_type": "alltoall",
            "moe_router_load_balancing_type": "none",
            "expert_model_parallel_size": 2,
            "use_cpu_initialization": True,
            "add_bias_linear": False,
            "init_method_std": 0.3,
        }
        | settings
    )
    spec = get_moe_module_spec(
        use_te=False, num_experts=config.num_moe_experts, moe_grouped_gemm=False
    )
    submodules = spec.submodules if isinstance(spec, ModuleSpec) else spec.keywords["submodules"]
    submodules.experts = experts or submodules.experts
    return MoELayer(config, submodules, layer_number=1)


def needs(setting):
    return pytest.mark.skipif(
        not hasattr(TransformerConfig, setting), reason=f"this Megatron-Core has no {setting}"
    )


def as_flex(layer, backend):
    """A flex dispatcher cannot be made without a GPU. The router and experts read only this."""
    layer.config.moe_token_dispatcher_type = "flex"
    layer.config.moe_flex_dispatcher_backend = backend


def forward_and_backward(layer, tokens):
    layer.zero_grad()
    tokens = tokens.clone().requires_grad_()
    output, _ = layer(tokens)
    output.square().sum().backward()
    return output, tokens.grad, {name: p.grad for name, p in layer.named_parameters()}


def add_weight_gradient(rows, of_outputs, main_grad):
    """Stands in for Apex's kernel."""
    main_grad += of_outputs.float().T @ rows.float()


class GroupedLinear(nn.Module):
    """Stands in for Transformer Engine's, with its parameters and its ways with their gradients."""

    def __init__(self, count, inputs, outputs, *, config, init_method, bias, skip_bias_add, **_):
        super().__init__()
        self.config, self.has_bias, self.returns_bias = config, bias, skip_bias_add
        self.is_first_microbatch = True
        shapes = {"weight": (outputs, inputs)} | ({"bias": (outputs,)} if bias else {})
        for index in range(count):
            for kind, shape in shapes.items():
                parameter = nn.Parameter(init_method(torch.empty(shape, dtype=config.params_dtype)))
                parameter.allreduce = False
                self.register_parameter(f"{kind}{index}", parameter)

    def forward(self, rows, counts):
        outputs, biases = [], []
        for index, block in enumerate(rows.split([int(count) for count in counts])):
            weight = getattr(self, f"weight{index}")
            if self.config.gradient_accumulation_fusion:
                outputs.append(FusedMatmul.apply(block, weight, self.is_first_microbatch))
            else:
                outputs.append(block @ weight.T)
            if self.has_bias and self.returns_bias:
                biases.append(getattr(self, f"bias{index}"))
            elif self.has_bias:
                outputs[-1] = outputs[-1] + getattr(self, f"bias{index}")
        self.is_first_microbatch = False
        return torch.cat(outputs), biases or None


class FusedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, weight, overwrites):
        ctx.save_for_backward(rows)
        ctx.weight, ctx.overwrites = weight, overwrites
        return rows @ weight.T

    @staticmethod
    def backward(ctx, of_outputs):
        if ctx.overwrites:
            ctx.weight.main_grad.zero_()
        add_weight_gradient(*ctx.saved_tensors, of_outputs, ctx.weight.main_grad)
        ctx.weight.grad_added_to_main_grad = True
        return of_outputs @ ctx.weight, torch.full_like(ctx.weight, torch.nan), None


GROUPED = ModuleSpec(
    TEGroupedMLP, submodules=MLPSubmodules(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
)
