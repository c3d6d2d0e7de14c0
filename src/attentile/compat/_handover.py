"""Says when an adapter leaves a call to PyTorch's own fused kernel, so that switching never slows a model down."""

import functools
import importlib

import torch
from torch import Tensor

from attentile.front import private
from attentile.front.backends import warp
from attentile.jit import nvrtc
from attentile.kernels.warp.specs import MAX_HEAD_DIM

PLAIN_TYPES = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")  # compilers trace with the last two


def has_lead(x: Tensor, heads: int = 1) -> bool:
    """Whether we have kernels for these queries that were measured to beat PyTorch's. Their last dim holds `heads`."""
    if not x.is_cuda:
        return True
    if not x.is_nested and x.dim() > 0 and x.shape[-1] > heads * MAX_HEAD_DIM:  # a compiler settles a branch
        return _has_lead(x.device, x.dtype, True)
    return _has_lead(x.device, x.dtype, False)


def pytorch_leads(q: Tensor, k: Tensor, v: Tensor, rate: float, causal: bool, grouped: bool) -> bool:
    """Takes the arguments of an SDPA call without a mask. PyTorch's unfused path never leads: it stores every score."""
    if not isinstance(q, Tensor) or has_lead(q):
        return False
    if not all(type(x).__name__ in PLAIN_TYPES and not x.is_nested for x in (q, k, v)):
        return False
    if not (type(rate) in (int, float) and 0 <= rate <= 1 and type(causal) is bool and type(grouped) is bool):
        return False  # our own checks name the fault
    compiling = torch.compiler.is_dynamo_compiling()
    if compiling:
        _let_the_compiler_ask()
    kernels = torch.backends.cuda
    call = kernels.SDPAParams(q, k, v, None, float(rate), causal, grouped)
    return (
        kernels.can_use_efficient_attention(call)
        or kernels.can_use_flash_attention(call)
        or (not compiling and kernels.can_use_cudnn_attention(call))  # which Dynamo cannot trace
    )


@private.compile_time
def _let_the_compiler_ask() -> None:
    """Dynamo can make SDPAParams only once this module has allowed it. Importing it earlier would take seconds."""
    importlib.import_module("torch.nn.attention.bias")


@private.compile_time
def _has_lead(device: torch.device, dtype: torch.dtype, wide: bool) -> bool:
    return _card_has_lead(device, dtype, wide)


@functools.cache
def _card_has_lead(device: torch.device, dtype: torch.dtype, wide: bool) -> bool:
    """Blackwell's data-centre cards have products that no kernel of ours is tuned for."""
    if torch.version.hip or nvrtc.unavailable():
        return False
    capability = warp.card(device).capability
    if wide:  # beyond the warp kernels, and Triton's take ten times as long as PyTorch's in float32
        return capability == (9, 0) and dtype.itemsize == 2
    return capability[0] in (8, 9, 12) or (capability == (7, 5) and dtype == torch.float16)
