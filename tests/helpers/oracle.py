"""Naive attention in float64, and the error bound that every back end is held to. Shares no code with the product."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_FLOOR = {torch.float64: 1e-12, torch.float32: 5e-5, torch.bfloat16: 1e-4, torch.float16: 1e-4}
_SCORES_AT_ONCE = 1 << 25  # 256 MiB in float64, of which autograd holds several copies


class Results(NamedTuple):
    """A field that is None goes unchecked."""

    out: Tensor | None
    lse: Tensor | None = None
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None


class Sequence(NamedTuple):
    """Some rows of q and of k, each as (entries, rows). Query `i` keeps key `j` if `lower <= j - i <= upper`."""

    queries: tuple[slice, slice]
    keys: tuple[slice, slice]
    lower: float = -math.inf
    upper: float = math.inf


@dataclass
class Case:
    """The arguments of one call. With `cu_q` the tensors are packed, and have no batch dim."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor | None = None
    d_lse: Tensor | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    cu_q: Tensor | None = None
    cu_k: Tensor | None = None
    sequences: list[Sequence] | None = None  # a layout spelled out, in place of causal, window, cu_q and cu_k


def attention(case: Case, dtype: torch.dtype = torch.float64, score_dtype: torch.dtype | None = None) -> Results:
    """Every step is rounded to `dtype`, as in plain PyTorch code. Returns float64, with gradients if the case asks."""
    packed = case.q.dim() == 3
    q, k, v, d_out, d_lse = (
        x if x is None else (x[None] if packed else x).detach()
        for x in (case.q, case.k, case.v, case.d_out, case.d_lse)
    )
    out = q.new_zeros(*q.shape[:3], v.shape[3], dtype=torch.float64)
    lse = torch.full_like(out.sum(3), -math.inf).mT
    backward = d_out is not None or d_lse is not None
    gradients = [x.new_zeros(x.shape, dtype=torch.float64) for x in (q, k, v)] if backward else []
    scale = max(q.shape[3], 1) ** -0.5 if case.scale is None else case.scale
    for queries, keys, keep in _pieces(_sequences(case), q, k):
        rows = queries[0], queries[2], queries[1]
        leaves = [x.to(dtype).requires_grad_(backward) for x in (q[queries], k[keys], v[keys])]
        with torch.enable_grad():
            results = _naive(*leaves, keep, scale, score_dtype or dtype)
        out[queries], lse[rows] = (x.detach() for x in results)
        if backward:
            seeds = [
                torch.zeros_like(x) if seed is None else seed[index].to(x.dtype)
                for x, seed, index in zip(results, (d_out, d_lse), (queries, rows), strict=True)
            ]
            parts = torch.autograd.grad(results, leaves, seeds)
            for gradient, index, part in zip(gradients, (queries, keys, keys), parts, strict=True):
                gradient[index] += part
    return Results(*(x[0] if packed else x for x in (out, lse, *gradients)))


def check(actual: Results, case: Case, *, fp32_scores: bool = False) -> None:
    """Asserts flash-attention's bound, and exact zeros and -inf for rows that keep no key.

    The largest error is at most twice that of naive PyTorch in the same dtype (three times for gradients), plus one
    rounding step, plus `_FLOOR` times the largest value. `fp32_scores` tightens it for large scores, where naive 16-bit
    code is too far off to be a yardstick.
    """
    dtype = case.q.dtype
    exact = attention(case)
    naive = exact if dtype == torch.float64 else attention(case, dtype)
    sharp = [attention(case, dtype, torch.float32)] if fp32_scores and dtype.itemsize == 2 else []
    compare(actual, exact, (naive, *sharp), dtype)


def compare(actual: Results, exact: Results, naive: tuple[Results, ...], dtype: torch.dtype) -> None:
    empty = exact.lse == -math.inf
    for name, ours, reference, *twins in zip(Results._fields, actual, exact, *naive, strict=True):
        if ours is None:
            continue
        assert ours.shape == reference.shape, f"{name} has shape {tuple(ours.shape)}, not {tuple(reference.shape)}"
        if name == "lse":
            assert torch.equal(ours == -math.inf, empty), "lse must be -inf in just the rows that keep no key"
            ours, reference, *twins = (x.masked_fill(empty, 0.0) for x in (ours, reference, *twins))
        elif name in ("out", "dq"):
            assert not ours.masked_fill(~empty.mT[..., None], 0.0).any(), f"{name} must be 0 in rows that keep no key"
        assert_within_bound(name, ours, reference, twins, dtype)


def assert_within_bound(name: str, ours: Tensor, reference: Tensor, twins: list[Tensor], dtype: torch.dtype) -> None:
    if ours.numel() == 0:
        return
    step = torch.finfo(ours.dtype).eps
    ours = ours.detach().to(reference)
    # Where naive code overflows, its error counts as 0: an infinite bound would pass anything.
    naive_error = min((x - reference).abs_().nan_to_num_(0.0, 0.0).max().item() for x in twins)
    largest = reference.abs().max().item()
    rounding = step * 2.0 ** (math.frexp(largest)[1] - 1) if largest else 0.0
    bound = (2 if name in ("out", "lse") else 3) * naive_error + rounding + _FLOOR[dtype] * max(1.0, largest)
    error = (ours - reference).abs_()
    assert error.max().item() <= bound, report(name, ours, reference, error, bound)


def _naive(q: Tensor, k: Tensor, v: Tensor, keep: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    group = q.shape[2] // k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)))
    empty = ~keep.any(1, keepdim=True)
    products = _matmul(q, k.mT, dtype)
    if products.requires_grad:  # whatever the scores' type, their gradient feeds products in the inputs' type
        products.register_hook(lambda gradient: gradient.to(v.dtype).to(dtype))
    scores = _filled(_filled(products * scale, ~keep, -math.inf), empty, 0.0)
    p = _filled(scores.softmax(3), empty, 0.0).to(v.dtype)
    # Not logsumexp, whose gradient exp(s - lse) is poor for large scores.
    top = scores.detach().amax(3)
    lse = top + (scores - top[..., None]).exp().sum(3).log()
    return _matmul(p, v, v.dtype).transpose(1, 2), lse.masked_fill(empty[:, 0], -math.inf)


def _filled(x: Tensor, where: Tensor, value: float) -> Tensor:
    """Most cases have nothing to fill, and a pass over the scores is much of a test's time."""
    return x.masked_fill(where, value) if where.any() else x


def _matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """A 16-bit product sums in float32 and rounds once. Spelled out, it is fast on any CPU and alike on any device."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(dtype)


def _sequences(case: Case) -> list[Sequence]:
    if case.sequences is not None:
        return case.sequences
    left, right = (math.inf if side is None or side < 0 else side for side in case.window or (None, None))
    if case.causal:
        right = 0
    if case.cu_q is None:
        entries, cu_q, cu_k = case.q.shape[0], [0, case.q.shape[1]], [0, case.k.shape[1]]
    else:
        entries, cu_q, cu_k = 1, case.cu_q.tolist(), (case.cu_q if case.cu_k is None else case.cu_k).tolist()
    sequences = []
    for b in range(len(cu_q) - 1):
        shift = (cu_k[b + 1] - cu_k[b]) - (cu_q[b + 1] - cu_q[b])
        queries, keys = ((slice(0, entries), slice(cu[b], cu[b + 1])) for cu in (cu_q, cu_k))
        sequences.append(Sequence(queries, keys, shift - left, shift + right))
    return sequences


def _pieces(sequences: list[Sequence], q: Tensor, k: Tensor) -> Iterator[tuple[tuple, tuple, Tensor]]:
    """Indices of q and of k, as (entries, rows, heads), and their mask. Large sequences go one key head at a time."""
    heads, kv_heads = q.shape[2], k.shape[2]
    for queries, keys, lower, upper in sequences:
        (entries, lq), lk = q[queries].shape[:2], k[keys].shape[1]
        if entries * lq * lk * heads == 0:
            continue
        distance = torch.arange(lk, device=q.device) - torch.arange(lq, device=q.device)[:, None]
        keep = (distance >= min(max(lower, -lq), lk)) & (distance <= min(max(upper, -lq), lk))
        step, group = kv_heads if entries * lq * lk * heads <= _SCORES_AT_ONCE else 1, heads // kv_heads
        for h in range(0, kv_heads, step):
            yield (*queries, slice(h * group, (h + step) * group)), (*keys, slice(h, h + step)), keep


def report(name: str, ours: Tensor, reference: Tensor, error: Tensor, bound: float) -> str:
    wrong = (~(error <= bound)).nonzero()
    worst = tuple(int(i) for i in torch.unravel_index(error.argmax().cpu(), error.shape))
    return (
        f"{name} {tuple(ours.shape)} is {ours[worst]:.6g} at {worst}, not {reference[worst]:.6g} +- {bound:.3g}; "
        f"{len(wrong)} values are off ({int(ours.isnan().sum())} NaN), "
        f"between {wrong.amin(0).tolist()} and {wrong.amax(0).tolist()}"
    )
