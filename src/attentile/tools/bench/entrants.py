"""Who races on a real model's call. Each is a function of q, k, v, the bias or None, and dropout's rate."""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

import attentile
from attentile.front import private
from attentile.tools import contenders
from attentile.tools.bench.settings import Settings
from attentile.tools.errors import ToolError
from attentile.tools.workload import Workload

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]


def ours(x: Workload, settings: Settings, device: torch.device) -> Attend:
    """Tensors are `(batch, length, heads, dim)`, as they are for `peer`."""
    options: dict[str, Any] = {"causal": x.causal, "window": None if x.window is None else (x.window, 0)}
    options |= {"deterministic": settings.deterministic, "backend": settings.backend}
    if not x.documents:
        return lambda q, k, v, bias, rate: attentile.attention(q, k, v, bias=bias, dropout_p=rate, **options)
    offsets = _offsets(x, device)
    return _packed(lambda q, k, v, rate: attentile.attention_varlen(q, k, v, offsets, dropout_p=rate, **options))


def peer(name: str, x: Workload, device: torch.device) -> Attend:
    """One of `contenders.PEERS`. It raises ToolError when it is called, if it has no way to say the call."""
    if name in contenders.PACKAGES:
        return _package(contenders.PACKAGES[name], x, device)
    if name == "flash" and (x.documents or x.window is not None):
        return _flash(x, device)
    if x.documents or x.window is not None:
        return _refusal("it takes windows and packed sequences only as a mask")
    if name == "flex":
        flex = contenders.peer(name, x).attend
        shifted = x.causal and x.keys is not None
        return _plain(_refusal("its mask starts at the first key") if shifted else lambda q, k, v, *_: flex(q, k, v))
    return _sdpa(contenders.SDPA[name], x)


def heads_first(function: Callable[..., Tensor], x: Workload, device: torch.device) -> Attend:
    """A function with SDPA's signature and layout. What `is_causal` cannot say is a boolean mask."""
    grouped, causal, mask = x.heads != x.kv_heads, x.causal, None
    if x.documents or x.window is not None or (x.causal and x.keys is not None):
        behind = torch.arange(x.key_length - x.length, x.key_length)[:, None] - torch.arange(x.key_length)
        mask = ((behind >= (0 if causal else -x.key_length)) & (behind <= (x.window or x.key_length))).to(device)
        if x.documents:
            mask &= x.document_ids(device)[:, None] == x.document_ids(device)
        causal = False
    return lambda q, k, v, bias, rate: function(
        q, k, v, mask if bias is None else bias, rate, causal, enable_gqa=grouped
    )


def _sdpa(kernel: Any, x: Workload) -> Attend:
    shifted, mask = x.causal and x.keys is not None, None
    if shifted:
        from torch.nn.attention.bias import causal_lower_right  # slow to import

        mask = causal_lower_right(x.length, x.key_length)
    repeats = x.heads // x.kv_heads if kernel == contenders.SDPA["efficient"] else 1  # it takes no grouped heads

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, rate: float) -> Tensor:
        if repeats > 1:
            k, v = k.repeat_interleave(repeats, 2), v.repeat_interleave(repeats, 2)
        tensors = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias if mask is None else mask
        with contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel):
            return torch.nn.functional.scaled_dot_product_attention(
                *tensors, rate, x.causal and not shifted, enable_gqa=x.kv_heads * repeats < x.heads
            ).transpose(1, 2)

    return attend


def _flash(x: Workload, device: torch.device) -> Attend:
    """PyTorch's copy of FlashAttention-2 has windows and packed sequences, which SDPA does not reach."""
    window = {} if x.window is None else {"window_size_left": x.window, "window_size_right": 0}
    offsets, longest = (_offsets(x, device), max(x.documents)) if x.documents else (None, x.length)

    def attend(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        return private.flash_attention(q, k, v, offsets, offsets, longest, longest, rate, x.causal, False, **window)[0]  # type: ignore[no-any-return]

    return _packed(attend) if x.documents else lambda q, k, v, _, rate: attend(q, k, v, rate)


def _package(module: str, x: Workload, device: torch.device) -> Attend:
    load = functools.cache(lambda name: getattr(importlib.import_module(module), name))
    options = {"causal": x.causal, "window_size": (-1, -1) if x.window is None else (x.window, 0)}
    if not x.documents:
        return _plain(lambda q, k, v, *_: load("flash_attn_func")(q, k, v, **options))
    spans = (_offsets(x, device),) * 2 + (max(x.documents),) * 2
    return _plain(_packed(lambda q, k, v, _: load("flash_attn_varlen_func")(q, k, v, *spans, **options)))


def _plain(attend: Attend) -> Attend:
    refuse = _refusal("it is not raced with a bias or dropout")
    return lambda q, k, v, bias, rate: (attend if bias is None and not rate else refuse)(q, k, v, bias, rate)


def _refusal(reason: str) -> Attend:
    def refuse(*_: object) -> Tensor:
        raise ToolError(reason)

    return refuse


def _packed(attend: Callable[[Tensor, Tensor, Tensor, float], Tensor]) -> Attend:
    """By views whose backward copies nothing."""
    return lambda q, k, v, _, rate: attend(q.squeeze(0), k.squeeze(0), v.squeeze(0), rate).unsqueeze(0)


def _offsets(x: Workload, device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(x.documents)], dtype=torch.int32, device=device)
