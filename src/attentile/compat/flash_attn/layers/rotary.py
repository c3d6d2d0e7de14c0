"""flash-attn's rotary embeddings. `cos` and `sin` are `(positions, pairs)`, and turn a head's leading features."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attentile.compat._flash import calls, indices, transfer
from attentile.compat._flash.rows import Turn
from attentile.compat._tracing import traced_whole
from attentile.core.layout import Spans
from attentile.front import arguments, indexing
from attentile.front.arguments import describe

_Part = tuple[Callable[[Tensor], Tensor], Turn]  # picks a (B, L, H, D) view of a tensor, and says how that turns


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of features `(a, b)` becomes `(-b, a)`."""
    axis = -1 if interleaved else -2
    a, b = torch.unflatten(x, -1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """In the inputs' own precision, with a row of the tables for each of `x`'s: `(L, pairs)` or `(B, L, pairs)`."""
    cos, sin = (torch.stack([t, t], -1 if interleaved else -2).flatten(-2)[..., None, :] for t in (cos, sin))
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, rest], -1)


@traced_whole("flash_attn.apply_rotary_emb")
def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns `x`, which is `(B, L, H, D)`, or `(T, H, D)` with `cu_seqlens`. Differentiable in `x`.

    Args:
        interleaved: pair features `(2i, 2i + 1)`, not `(i, i + pairs)`.
        seqlen_offsets: the position of each sequence's first row: an int, or `(B,)`.
    """
    arguments.check_tensor("x", x, arguments.DENSE if cu_seqlens is None else arguments.PACKED)
    pick: Callable[[Tensor], Tensor]
    pick = (lambda y: y) if cu_seqlens is None else (lambda y: y[:, None])  # a packed row becomes an entry of its own
    part = _part(x, pick, cos, sin, interleaved, seqlen_offsets, cu_seqlens)
    if inplace:
        return _rotate_in_place(x, part)
    _, turn = part
    tracked = x.requires_grad and torch.is_grad_enabled() and transfer.fused(x, turn)
    out: Tensor = (_Rotation.apply if tracked else transfer.rotated)(pick(x), turn)
    return out if cu_seqlens is None else out[:, 0]


apply_rotary_emb_func = apply_rotary_emb


@traced_whole("flash_attn.apply_rotary_emb_qkv_")
def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place, in `(B, L, 3, H, D)`, or with `num_heads_q` in `(B, L, H + 2 Hk, D)`."""
    if isinstance(qkv, Tensor) and qkv.dim() == 4:
        heads, kv_heads, _ = calls.head_counts(qkv, num_heads_q)
        q, k = slice(heads), slice(heads, heads + kv_heads)
    else:
        calls.unstack("qkv", qkv, 3, 5)
        q, k = 0, 1  # type: ignore[assignment]
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _rotate_in_place(
        qkv,
        _part(qkv, lambda x: x[:, :, q], cos, sin, interleaved, seqlen_offsets),
        _part(qkv, lambda x: x[:, :, k], cos_k, sin_k, interleaved, seqlen_offsets),
    )


@traced_whole("flash_attn.apply_rotary_emb_kv_")
def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in place, in `(B, L, 2, Hk, D)`."""
    calls.unstack("kv", kv, 2, 5)
    return _rotate_in_place(kv, _part(kv, lambda x: x[:, :, 0], cos, sin, interleaved, seqlen_offsets))


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, and turns its inputs in place. `scale_base` adds XPos's decay with distance.

    Models read and override its private names, so those are flash-attn's too.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if calls.count("dim", dim) % 2:
            raise ValueError(f"dim must be even, since features turn in pairs; got {dim}")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._decays(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `kv`, `qkv` is q alone. A tensor of offsets needs `max_seqlen`, in this call or an earlier one."""
        # Under torch.jit.trace, a number that comes from a shape is a 0-d tensor.
        if max_seqlen is None and not (isinstance(seqlen_offset, Tensor) and seqlen_offset.dim()):
            max_seqlen = max(qkv.shape[1], 0 if kv is None else kv.shape[1]) + seqlen_offset  # type: ignore[assignment]
        elif max_seqlen is None and self._cos_cached is None:
            raise ValueError("a tensor as seqlen_offset needs max_seqlen, which sets the length of the tables")
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        queries = self._cos_cached, self._sin_cached
        keys = queries if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *queries, *keys, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *queries, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *keys, self.interleaved, seqlen_offset)

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _decays(self, device: torch.device | str | None) -> Tensor:
        return (self._fractions(device) + 0.4) / 1.4

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.reciprocal(self.base ** self._fractions(device))

    def _update_cos_sin_cache(
        self, seqlen: Any, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        old = self._cos_cached
        # A trace makes its own tables, as long as each of its runs needs.
        if isinstance(seqlen, Tensor) and torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            seqlen = seqlen.clamp(min=self._seq_len_cached)
        elif old is not None and seqlen <= self._seq_len_cached and (old.device, old.dtype) == (device, dtype):
            return
        self._seq_len_cached = int(seqlen) if isinstance(seqlen, Tensor) else seqlen
        # Tables made in inference mode could not be saved for a later backward pass.
        with contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
            # `.half()` on the module rounds its buffers, too coarsely for angles.
            rates = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
            positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
            angles = positions * rates.detach().to(device)
            tables = angles.cos(), angles.sin()
            if self.scale is not None and self.scale_base is not None:
                decays = self.scale if self.scale.dtype == torch.float32 else self._decays(device)
                gain = decays.detach().to(device) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = ((x / gain).to(dtype) for x in tables)
                tables = tables[0] * gain, tables[1] * gain
            self._cos_cached, self._sin_cached = (x.to(dtype) for x in tables)


def _part(
    x: Tensor,
    pick: Callable[[Tensor], Tensor],
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
) -> _Part:
    indices.raise_reported()
    if x.dtype not in arguments.DTYPES:
        raise TypeError(f"what is rotated must be float16, bfloat16, float32 or float64, got {describe(x)}")
    batch = x.shape[0] if cu_seqlens is None else arguments.offsets("cu_seqlens", cu_seqlens, x.device).shape[0] - 1
    if isinstance(offsets, Tensor):
        offsets = calls.per_sequence("seqlen_offsets", offsets, batch, x.device)
    else:
        offsets = calls.count("seqlen_offsets", offsets)
    turn = Turn(cos, sin, bool(interleaved), offsets, "seqlen_offsets")
    if cu_seqlens is not None:
        if indexing.checking(x):
            Spans(cu_seqlens).read(1, len(x), "cu_seqlens")
        turn = turn.per_row(cu_seqlens, x.shape[0], "cu_seqlens")
    turn.check(pick(x))
    return pick, turn


def _rotate_in_place(x: Tensor, *parts: _Part) -> Tensor:
    if torch.is_grad_enabled() and x.requires_grad and not torch.compiler.is_compiling():
        return _RotationInPlace.apply(x, parts)  # type: ignore[no-any-return, no-untyped-call]
    for pick, turn in parts:
        transfer.rotate_in_place(pick(x), turn)
    return x


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, turn: Turn) -> Tensor:
        ctx.back = turn.back()
        return transfer.rotated(x, turn)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Rotation.apply(gradient, ctx.back), None  # type: ignore[no-untyped-call]


class _RotationInPlace(torch.autograd.Function):
    """Writes behind autograd's back, as flash-attn does: callers pass leaves, and views that `split` made."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: tuple[_Part, ...]) -> Tensor:
        ctx.back = [(pick, turn.back()) for pick, turn in parts]
        _rotate_in_place(x.data, *parts)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _rotate_in_place(gradient.clone(), *ctx.back), None
