"""The attention functions that race: attentile's public ones, PyTorch's, flash-attn's and the user's."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import attentile
from attentile.front import private
from attentile.tools.errors import ToolError, one_line
from attentile.tools.workload import Inputs, Pass, Workload

SDPA = {
    "sdpa": None,  # whichever PyTorch picks
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
PACKAGES = {"flash-attn": "flash_attn", "flash-attn-3": "flash_attn_interface"}
PEERS = (*SDPA, "flex", *PACKAGES)
LAYOUTS = ("blhd", "bhld")


class Contender(NamedTuple):
    name: str
    workload: Workload
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]  # takes and returns (batch, length, heads, dim)
    ours: bool  # whether its failure fails the run

    def prepare(self, which: Pass, inputs: Inputs) -> Callable[[], tuple[Tensor, ...]]:
        """A call that runs one pass and returns its `RESULTS`."""
        if which == "forward":
            return lambda: (self.attend(inputs.q, inputs.k, inputs.v),)
        leaves = [x.detach().requires_grad_() for x in inputs[:3]]
        if which == "backward":
            kept = self.attend(*leaves)
            return lambda: torch.autograd.grad(kept, leaves, inputs.d_out, retain_graph=True)

        def both() -> tuple[Tensor, ...]:
            out = self.attend(*leaves)
            return out.detach(), *torch.autograd.grad(out, leaves, inputs.d_out)

        return both


def dense(name: str, workload: Workload, backend: str | None = None, deterministic: bool = False) -> Contender:
    causal, window = workload.causal, None if workload.window is None else (workload.window, 0)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attentile.attention(q, k, v, causal=causal, window=window, deterministic=deterministic, backend=backend)

    return Contender(name, workload, attend, ours=True)


def packed(name: str, workload: Workload, device: torch.device, backend: str | None, deterministic: bool) -> Contender:
    """The same batch through `attention_varlen`."""
    causal, window = workload.causal, None if workload.window is None else (workload.window, 0)
    offsets = torch.arange(workload.batch + 1, dtype=torch.int32, device=device) * workload.length

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = attentile.attention_varlen(
            q, k, v, offsets, causal=causal, window=window, deterministic=deterministic, backend=backend
        )
        return out.view(workload.batch, workload.length, *out.shape[1:])

    return Contender(name, workload, attend, ours=True)


def peer(name: str, workload: Workload, bias: Tensor | None = None) -> Contender:
    """One of `PEERS`. PyTorch's read the tensors through transposed views, as they do in a model."""
    if name == "flex":
        return _flex(workload)
    if name in PACKAGES:
        return foreign(f"{PACKAGES[name]}:flash_attn_func", workload, "blhd")._replace(name=name, ours=False)
    kernel, causal, grouped = SDPA[name], workload.causal, workload.heads != workload.kv_heads

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=grouped)

    return Contender(name, workload, _heads_first(attend), ours=False)


def functions(workload: Workload, device: torch.device) -> tuple[Callable[..., Any] | None, Callable[..., Any] | None]:
    """A workload's mask and score functions, as a user would write them for FlexAttention or for attentile."""
    window, cap, mask = workload.window, workload.softcap, None
    if workload.documents:
        document = workload.document_ids(device)
        mask = lambda b, h, i, j: (document[i] == document[j]) & (j <= i)  # noqa: E731
    elif window is not None:
        mask = lambda b, h, i, j: (j <= i) & (i - j <= window)  # noqa: E731
    elif workload.causal:
        mask = lambda b, h, i, j: j <= i  # noqa: E731
    return mask, None if cap is None else lambda s, b, h, i, j: cap * torch.tanh(s / cap)


def _flex(workload: Workload) -> Contender:
    """Compiled for this one shape. Its block mask is built at the first call, which is never timed."""

    @functools.cache
    def build(device: torch.device) -> Callable[..., Any]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        private.keep_saved_tensors()
        torch.compiler.reset()  # or a ninth shape would pass the limit on recompiling
        mask, score = functions(workload, device)
        blocks = mask and create_block_mask(mask, None, None, workload.length, workload.key_length, device)
        compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        grouped = workload.heads != workload.kv_heads
        return functools.partial(compiled, score_mod=score, block_mask=blocks, enable_gqa=grouped)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.requires_grad and q.is_cpu:  # its own refusal is buried in the compiler's
            raise ToolError("FlexAttention has no backward on the CPU")
        out: Tensor = build(q.device)(q, k, v)
        return out

    return Contender("flex", workload, _heads_first(attend), ours=False)


def foreign(reference: str, workload: Workload, layout: str) -> Contender:
    """The function that `module:function` names. It is loaded at the first call."""

    @functools.cache
    def build() -> Callable[..., Any]:
        function = load(reference)
        try:
            keyword = "is_causal" if "is_causal" in inspect.signature(function).parameters else "causal"
        except ValueError:  # PyTorch's built-in functions have no signature
            keyword = "is_causal"
        return functools.partial(function, **{keyword: True}) if workload.causal else function

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = build()(q, k, v)
        out = result[0] if isinstance(result, tuple | list) else result
        if not isinstance(out, Tensor):
            raise ToolError(f"it returned {type(out).__name__}, not a tensor")
        if q.requires_grad and not out.requires_grad:
            raise ToolError("its output has no gradient; use --pass forward")
        return out

    return Contender(reference, workload, attend if layout == "blhd" else _heads_first(attend), ours=True)


def load(reference: str) -> Callable[..., Any]:
    """`module:function` or `file.py:function`. The current folder is searched for modules, as by `python -m`."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ToolError(f"a function is named as module:function or file.py:function, got {reference!r}")
    folder, module = os.path.split(os.path.expanduser(module[:-3])) if module.endswith(".py") else ("", module)
    if (folder := os.path.abspath(folder)) not in sys.path:
        sys.path.insert(0, folder)
    try:
        function: object = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:
        raise ToolError(f"{reference} did not load: {one_line(error)}") from error
    if not callable(function):
        raise ToolError(f"{reference} is {type(function).__name__}, not a function")
    return function


def source(reference: str) -> str | None:
    """The file of the module that `module:function` names."""
    load(reference)
    module = os.path.basename(reference.rpartition(":")[0].removesuffix(".py"))
    return getattr(sys.modules.get(module), "__file__", None)


def _heads_first(attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    return lambda q, k, v: attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
