"""Checks results against naive float64 attention, which shares no code with the back ends."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from attentile.tools.errors import ToolError
from attentile.tools.workload import Inputs, Workload

# A right result has a fifth of this or less. Losing one block of 128 keys in 128k gives 3e-2.
# In FP8 a right result has 5e-2, from four roundings to three bits: those of q, k, v and the weights.
TOLERANCES = {"bf16": 2e-2, "fp16": 4e-3, "fp32": 1e-4, "fp8": 8e-2}

_SCORES_CHECKED = {"cpu": 1 << 24, "cuda": 1 << 31}  # each about half a second
_SCORES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 26}
_STRETCH = 64  # rows that share one error figure


class WrongResult(ToolError):
    pass


def accept(name: str, error: float, dtype: str) -> float:
    """The error, if it is within the type's tolerance."""
    if not error <= TOLERANCES[dtype]:
        raise WrongResult(f"wrong result: {name} is off by {error:.1e} from float64, over {TOLERANCES[dtype]:.0e}")
    return error


class Reference:
    """The output and gradients of whole heads: all of them if that is affordable, else some, evenly spread."""

    def __init__(self, workload: Workload, inputs: Inputs, *, gradients: bool) -> None:
        self._workload = workload
        device, groups = inputs.q.device, workload.batch * workload.kv_heads
        scores_a_group = workload.heads // workload.kv_heads * workload.length * workload.key_length
        count = min(max(_SCORES_CHECKED[device.type] // scores_a_group, 1), groups)
        chosen = torch.linspace(groups - 1, 0, count, dtype=torch.float64).round().long().to(device)
        self._entries, self._kv_heads = chosen // workload.kv_heads, chosen % workload.kv_heads
        bias = None
        if workload.bias:
            bias = torch.unflatten(workload.bias_tensor(device)[0], 0, (workload.kv_heads, -1))[self._kv_heads]
        self._expected = _attend(workload, Inputs(*map(self._sample, inputs)), bias, gradients)
        self._shapes = dict(zip(("dq", "dk", "dv", "out"), (x.shape for x in inputs), strict=True))

    def check(self, results: Mapping[str, Tensor], dtype: str | None = None) -> float:
        """The largest relative error of any stretch of rows in any result. Raises WrongResult if it is too large.

        Under a causal mask early rows are far larger than late ones, so one figure for a tensor would hide faults.
        `dtype` is the one whose tolerance applies, if not the workload's.
        """
        worst = 0.0
        for name, result in results.items():
            if result.shape != self._shapes[name]:
                raise WrongResult(f"wrong result: {name} is {tuple(result.shape)}, not {tuple(self._shapes[name])}")
            if not result.isfinite().all():
                raise WrongResult(f"wrong result: {name} is not finite")
            expected = self._expected[name]
            size = _stretch_rms(expected).clamp_min(1 / self._workload.length)  # a gradient may be exactly zero
            error = (_stretch_rms(self._sample(result) - expected) / size).max().item()
            worst = max(worst, accept(name, error, dtype or self._workload.dtype))
        return worst

    def _sample(self, x: Tensor) -> Tensor:
        """(batch, length, heads, dim) as (chosen key heads, heads of their group, length, dim)."""
        return _grouped(x, self._workload.kv_heads)[self._entries, self._kv_heads].double().contiguous()


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The whole output in float64, for `(batch, length, heads, dim)`. A causal mask needs as many queries as keys."""
    (batch, length, heads, dim), (_, keys, kv_heads, value_dim) = q.shape, v.shape
    if causal and keys != length:
        raise ToolError(f"a causal reference needs as many queries as keys, got {length} and {keys}")
    workload = Workload("", batch, length, heads, kv_heads, dim, value_dim, causal, keys=keys)
    q, k, v = (_grouped(x, kv_heads).flatten(0, 1).double().contiguous() for x in (q, k, v))
    out = _attend(workload, Inputs(q, k, v, q.new_empty(*q.shape[:3], value_dim)), None, gradients=False)["out"]
    return out.view(batch, heads, length, value_dim).transpose(1, 2)


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """(batch, length, heads, dim) as (batch, key heads, heads of their group, length, dim)."""
    return torch.unflatten(x.detach(), 2, (kv_heads, -1)).permute(0, 2, 3, 1, 4)


def _attend(workload: Workload, inputs: Inputs, bias: Tensor | None, gradients: bool) -> dict[str, Tensor]:
    q, k, v, d_out = inputs
    out, dq, dk, dv = (torch.zeros_like(x) for x in (d_out, q, k, v))
    positions, shift = torch.arange(workload.key_length, device=q.device), workload.key_length - workload.length
    left = workload.key_length if workload.window is None else workload.window
    documents = workload.document_ids(q.device) if workload.documents else None
    step = max(_SCORES_AT_ONCE[q.device.type] // (q.shape[:2].numel() * workload.key_length), 1)
    for first in range(0, workload.length, step):
        rows = slice(first, first + step)
        keys = slice(max(first + shift - left, 0), first + shift + step) if workload.causal else slice(None)
        leaves = [x.requires_grad_(gradients) for x in (q[:, :, rows], k[:, :, keys], v[:, :, keys])]
        with torch.enable_grad():
            scores = (leaves[0] / math.sqrt(workload.dim)) @ leaves[1].mT
            if workload.softcap:
                scores = workload.softcap * torch.tanh(scores / workload.softcap)
            if bias is not None:
                scores = scores + bias[:, :, rows, keys]
            if documents is not None:
                scores = scores.masked_fill(documents[rows, None] != documents[keys], -torch.inf)
            if workload.causal:
                behind = positions[shift:][rows, None] - positions[keys]
                scores = scores.masked_fill((behind < 0) | (behind > left), -torch.inf)
            part = scores.softmax(-1) @ leaves[2]
        out[:, :, rows] = part.detach()
        if gradients:
            parts = torch.autograd.grad(part, leaves, d_out[:, :, rows])
            for total, gradient in zip((dq[:, :, rows], dk[:, :, keys], dv[:, :, keys]), parts, strict=True):
                total.add_(gradient)
    return {"out": out, "dq": dq, "dk": dk, "dv": dv} if gradients else {"out": out}


def _stretch_rms(x: Tensor) -> Tensor:
    """The last stretch overlaps the one before it. A few rows alone may be small beside their rounding."""
    squares = x.square().mean(-1).flatten(0, 1)
    size = min(_STRETCH, squares.shape[1])
    return torch.cat(
        [torch.nn.functional.avg_pool1d(squares, size), squares[:, -size:].mean(1, keepdim=True)], 1
    ).sqrt()
