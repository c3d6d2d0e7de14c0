"""Copies rows of `(B, L, H, D)`, rotating them on the way, into a tensor like them or into a KV cache.

This is the plain PyTorch form. It takes some 40 small kernels for a step of decoding, so a GPU gets `transfer_kernel`.
"""

import torch
from torch import Tensor

from attentile.compat._flash import indices
from attentile.compat._flash.rows import Place, Turn
from attentile.front import indexing, storing
from attentile.front.problem import FP8

_FP8_MAX = torch.finfo(FP8).max


def rotated(x: Tensor, turn: Turn) -> Tensor:
    """A new tensor. Only the plain form is differentiable."""
    if x.dtype == FP8:  # it overflows to NaN
        return rotated(x.float(), turn).clamp(-_FP8_MAX, _FP8_MAX).to(FP8)
    if fused(x, turn):
        out = torch.empty_like(x)
        _launch(x, out, turn)
        return out
    pairs = _turned(x, turn)
    return pairs if pairs.shape[3] == x.shape[3] else torch.cat([pairs, x[..., pairs.shape[3] :]], 3)


def rotate_in_place(x: Tensor, turn: Turn) -> None:
    if fused(x, turn) and 0 not in x.stride():
        _launch(x, x, turn)
    else:
        x[..., : 2 * turn.cos.shape[1]] = _turned(x, turn)


def store(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, place: Place, turn: Turn | None) -> Tensor:
    """`turn` applies to the keys. Returns where each entry's rows end, or -1 if they do not fit and are dropped."""
    if k.numel() == 0 or k_cache.numel() == 0 or (place.table is not None and not place.table.numel()):
        return _ends(k, k_cache, place)
    if turn is not None and not (fused(k, turn) and fused(k_cache)):
        k, turn = rotated(k, turn), None
    if k.dtype == FP8:  # few operations take it
        k, v, k_cache, v_cache = (x.view(torch.uint8) for x in (k, v, k_cache, v_cache))
    if fused(k) and fused(k_cache):
        ends = place.starts.new_empty(k.shape[0])
        _launch(k, k_cache, turn, v=v, v_out=v_cache, ends=ends, **place._asdict())
        return ends
    ends = _ends(k, k_cache, place)
    storing.put([(k.flatten(0, 1), k_cache), (v.flatten(0, 1), v_cache)], *_slots(k, k_cache, place, ends))
    return ends


def _launch(x: Tensor, out: Tensor, turn: Turn | None, **others: Tensor | None) -> None:
    from attentile.front.transfer_kernel import Tensors, Turning, launch

    if turn is None:
        launch(Tensors(x, out, **others))
        return
    firsts, first, code = (turn.first, 0, turn.code()) if isinstance(turn.first, Tensor) else (None, turn.first, 0)
    turning = Turning(bool(turn.interleaved), first, turn.step, turn.sign)
    launch(Tensors(x, out, cos=turn.cos, sin=turn.sin, firsts=firsts, **others), code, turning)


def _ends(x: Tensor, cache: Tensor, place: Place) -> Tensor:
    room = cache.shape[1] * (1 if place.table is None else place.table.shape[1])
    return torch.where((place.starts >= 0) & (place.starts <= room - x.shape[1]), place.starts + x.shape[1], -1)


def _slots(x: Tensor, cache: Tensor, place: Place, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's slot, counted through the cache, and whether it has one."""
    (pool, size), table = cache.shape[:2], place.table
    keys = place.starts[:, None] + torch.arange(x.shape[1], device=x.device)
    pages = (torch.arange(x.shape[0], device=x.device) if place.sequences is None else place.sequences)[:, None]
    valid = (ends >= 0)[:, None].expand_as(keys)
    if table is not None:
        valid = valid & (pages >= 0) & (pages < table.shape[0])
        pages = table[pages.clamp(0, table.shape[0] - 1), (keys // size).clamp(0, table.shape[1] - 1)]
    valid = valid & (pages >= 0) & (pages < pool)
    return (pages.long() * size + keys % size).flatten(), valid.flatten()


def _turned(x: Tensor, turn: Turn) -> Tensor:
    """The leading features, computed in float32 and rounded once."""
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    positions, count, bad = turn.positions(x), turn.cos.shape[0], None
    if isinstance(turn.first, Tensor) and not indexing.checking(x):  # otherwise `turn.check` has seen them
        positions = indices.vetted(turn.subject(), positions, count)
        positions, bad = positions.clamp(max=count - 1), positions == count
    cos, sin = (table.detach()[positions].to(wide) for table in (turn.cos, turn.sin))
    cos = cos if bad is None else cos.masked_fill(bad[..., None], torch.nan)
    cos, sin, axis = cos[..., None, :], sin[..., None, :] * turn.sign, 4 if turn.interleaved else 3
    pairs = cos.shape[-1]
    a, b = torch.unflatten(x[..., : 2 * pairs].to(wide), 3, (pairs, 2) if turn.interleaved else (2, pairs)).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(3).to(x.dtype)


def fused(x: Tensor, turn: Turn | None = None) -> bool:
    """Whether to use the kernel."""
    if turn is not None and FP8 in (x.dtype, turn.cos.dtype, turn.sin.dtype):
        return False
    return x.dtype != torch.float64 and indexing.on_triton(x)
