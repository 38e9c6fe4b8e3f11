"""Muster inside Hugging Face Transformers."""

from muster.transformers.experts import install_experts, register_ep_implementation
from muster.transformers.loss import deepspeed_sp_compute_loss, install_loss

__all__ = [
    "deepspeed_sp_compute_loss",
    "install_experts",
    "install_loss",
    "register_ep_implementation",
]
