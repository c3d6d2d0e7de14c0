"""Puts attentile behind PyTorch's SDPA operator, in the dispatcher.

The Python function stays PyTorch's own, so all that patches it, compares with it or records it works as before:
`context_parallel`, `__torch_function__`, autocast, TorchScript and export.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from attentile.compat._handover import PLAIN_TYPES, has_lead, pytorch_leads
from attentile.compat.sdpa import checkpoints
from attentile.compat.sdpa.function import attend
from attentile.front import private
from attentile.jit import fingerprint

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_TAG = f"+attentile-{fingerprint.SOURCE}"  # on the keys of torch.compile's disk cache

_library: torch.library.Library | None = None  # holds the registrations
_active = False  # compiled code is guarded on this


def activate() -> contextlib.ExitStack:
    """Puts attentile behind `torch.nn.functional.scaled_dot_product_attention`, for the whole process.

    Returns:
        A context manager that undoes this call on exit. Outside a `with`, the change lasts until `deactivate()`.
    """
    global _library, _active
    undo = contextlib.ExitStack()
    if not _active:
        _library, _active = torch.library.Library("aten", "IMPL"), True  # type: ignore[no-untyped-call]
        for operator, key, kernel in (
            (_SDPA, "FuncTorchDynamicLayerFrontMode", _transformed_attention),  # before torch.func unwraps any tensor
            (_SDPA, "AutogradCPU", _attention),
            (_SDPA, "AutogradCUDA", _attention),
            # Inference mode skips autograd's keys. A kernel for a device would stop export from decomposing SDPA.
            (_SDPA, "BackendSelect", _attention),
            (private.MULTIHEAD, "BackendSelect", _multihead),
        ):
            kernel = functools.partial(kernel, _pytorchs(operator, key))
            _library.impl(operator, kernel, key, with_keyset=True)  # type: ignore[no-untyped-call]
        private.forget_dispatch(_SDPA)
        undo.callback(deactivate)
    return undo


def deactivate() -> None:
    """Restores what `activate` changed. Does nothing if it is not in effect."""
    global _library, _active
    if _library is not None:
        private.destroy(_library)
        _library, _active = None, False
        private.forget_dispatch(_SDPA)
        torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.replace(_TAG, "")


def _pytorchs(operator: Any, key: str) -> Any:
    """What the dispatcher does for this key without the switch."""
    if key == "BackendSelect":  # it has no kernel there, and goes on to the next key
        return lambda keys, *args, **kwargs: operator.redispatch(keys.remove(private.BACKEND_SELECT), *args, **kwargs)
    return torch.library.get_kernel(operator, key).call_boxed


def _attention(
    pytorchs: Any,
    keys: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    ours = _ordinary(query, key, value, attn_mask) and _fused_kernels_enabled()
    ours = ours and not (attn_mask is None and pytorch_leads(query, key, value, dropout_p, is_causal, enable_gqa))
    if ours and (dropout_p == 0 or checkpoints.may_drop_out(lambda: _active)):
        if type(query) is not Tensor:
            _mark_compiled_graph()
        return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return pytorchs(keys, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _transformed_attention(pytorchs: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.func.functionalize` has no rule for an `autograd.Function`. Once it is done, the call comes by again."""
    if private.is_functionalizing():
        return pytorchs(keys, *args, **kwargs)
    return _attention(pytorchs, keys, *args, **kwargs)


def _multihead(pytorchs: Any, keys: Any, *args: Any) -> Any:
    """The fast path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, which would bypass SDPA."""
    query, key, value, width, heads, in_weight, in_bias, out_weight, out_bias, *rest = args
    mask, need_weights, _, mask_type = rest + [None, True, True, None][len(rest) :]  # defaults are not passed
    if need_weights or not (_ordinary(query, key, value, mask) and has_lead(query, heads) and _fused_kernels_enabled()):
        return pytorchs(keys, *args)
    linear = torch.nn.functional.linear
    if query is key is value:
        parts = linear(query, in_weight, in_bias).chunk(3, 2)
    else:
        parts = tuple(map(linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    q, k, v = (torch.unflatten(x, 2, (heads, width // heads)).transpose(1, 2) for x in parts)
    if mask is not None:
        mask = ~mask if mask.dtype == torch.bool else mask  # here True hides a key
        mask = mask[:, None, None] if mask_type == 1 else mask  # that type is (batch, keys)
    out = attend(q, k, v, mask, 0.0, False, None, False)
    return linear(out.transpose(1, 2).flatten(2), out_weight, out_bias), None


def _ordinary(*tensors: Tensor | None) -> bool:
    """False for tensors that bring an attention of their own: nested, distributed, on another device."""
    for x in tensors:
        if x is None:
            continue
        if type(x).__name__ not in PLAIN_TYPES:
            return False
        if x.is_nested or not (x.is_cuda or x.is_cpu):
            return False
    return True


def _fused_kernels_enabled() -> bool:
    """attentile stands in for PyTorch's fused kernels. A caller who turns them all off wants the math reference."""
    flags = torch.backends.cuda
    return flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()  # type: ignore[no-any-return, no-untyped-call]


def _mark_compiled_graph() -> None:
    """If torch.compile is tracing this call, keeps the graph from being used without the switch.

    Its graph names PyTorch's function either way, so nothing else tells its guards or its disk cache of the switch.
    """
    # Each thread has a tag of its own, so `activate` cannot set it.
    if private.guard_compiled_code(__name__, "_active") and _TAG not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _TAG
