"""`attention_varlen` against the oracle."""

import dataclasses
import random

import oracle
import pytest
import torch
from harness import ALL_TARGETS, CUDA, assert_identical, on, tensors

bands = pytest.mark.parametrize("band", [{}, {"causal": True}, {"window": (40, 7)}], ids=["full", "causal", "window"])


@on(*ALL_TARGETS)
@bands
def test_mixed_lengths(target, band):
    target.check(target.packed([1, 200, 63, 128, 2, 193, 65], **band))


@bands
@pytest.mark.parametrize(
    ("lengths_q", "lengths_k"),
    [
        ([5, 300, 130, 1], [260, 17, 130, 600]),
        ([0, 0, 70, 0, 0, 140, 0], None),
        ([30, 0, 150, 20, 0], [0, 200, 90, 0, 0]),
        ([0, 0], [40, 50]),
        ([40, 50], [0, 0]),
        ([0], None),
        ([], None),
        ([128, 128, 256], None),
    ],
    ids=["unequal", "empty", "one-side-empty", "no-queries", "no-keys", "one-empty", "no-sequences", "whole-tiles"],
)
def test_layouts(target, lengths_q, lengths_k, band):
    for tail in (0, 3, 300):
        target.check(target.packed(lengths_q, lengths_k, tail=tail, **band))


@pytest.mark.parametrize(("dim", "dim_v"), [(33, 20), (96, 96), (128, 128), (192, 192), (192, 128), (256, 256)])
def test_head_dims(target, dim, dim_v):
    case = target.packed(
        [70, 0, 260, 9], [200, 5, 260, 3], tail=5, heads=3, kv_heads=1, dim=dim, dim_v=dim_v, causal=True
    )
    target.check(case)


@pytest.mark.parametrize(("count", "longest"), [(31, 150), (32, 20), (33, 150), (65, 40), (1100, 9)])
@pytest.mark.slow
def test_many_sequences(target, count, longest):
    rng = random.Random(count)
    lengths_q, lengths_k = ([rng.randint(0, longest) for _ in range(count)] for _ in "qk")
    target.check(target.packed(lengths_q, lengths_k, tail=2, causal=True))


def test_long_runs_of_empty_sequences(target):
    target.check(target.packed([0] * 70 + [150] + [0] * 1100 + [30] + [0] * 40, causal=True))


@on(*CUDA)
@bands
@pytest.mark.parametrize("deterministic", [False, True], ids=["any-order", "ordered"])
def test_many_tiles_for_each_sm(target, band, deterministic):
    rng = random.Random(0)
    lengths_q, lengths_k = ([rng.choice([0, 1, 100, 129, 500, 1300]) for _ in range(40)] for _ in "qk")
    case = target.packed(lengths_q, lengths_k, tail=77, heads=12, kv_heads=4, dim=128, **band)
    target.check(case, deterministic=deterministic)


@bands
@pytest.mark.parametrize("garbage", [torch.nan, torch.inf], ids=str)
@pytest.mark.parametrize("dim", [64, 128])
def test_garbage_past_the_last_sequence(target, dim, garbage, band):
    case = target.packed([70, 131], [150, 45], tail=200, dim=dim, **band)
    case.q[201:] = case.d_out[201:] = case.d_lse[:, 201:] = case.k[195:] = case.v[195:] = garbage
    results = target.check(case)
    assert not results.dk[195:].any() and not results.dv[195:].any()


@bands
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "d_out", "d_lse", "all"])
def test_nan_in_neighbouring_sequences(target, spoiled, band):
    """Tiles overhang a sequence's end, and a weight of 0 does not stop NaN."""
    clean = target.packed([20, 70, 9, 131, 1, 3, 200], [33, 150, 5, 45, 70, 1, 200], **band)
    odd_q, odd_k = (
        (torch.arange(7, device=target.device) % 2 == 1).repeat_interleave(cu.diff()) for cu in (clean.cu_q, clean.cu_k)
    )
    case = oracle.Case(*(x.clone() for x in tensors(clean)), cu_q=clean.cu_q, cu_k=clean.cu_k, **band)
    for name, rows in {"q": odd_q, "k": odd_k, "v": odd_k, "d_out": odd_q, "d_lse": (slice(None), odd_q)}.items():
        if spoiled in (name, "all"):
            getattr(case, name)[(rows[0], ~rows[1]) if name == "d_lse" else ~rows] = torch.nan
    out, lse, dq, dk, dv = target.run(case)
    odd = dataclasses.replace(
        target.packed([70, 131, 3], [150, 45, 1], **band),
        q=clean.q[odd_q],
        k=clean.k[odd_k],
        v=clean.v[odd_k],
        d_out=clean.d_out[odd_q],
        d_lse=clean.d_lse[:, odd_q],
    )
    oracle.check(oracle.Results(out[odd_q], lse[:, odd_q], dq[odd_q], dk[odd_k], dv[odd_k]), odd)


@pytest.mark.parametrize("dtypes", [(torch.int64, torch.int64), (torch.int32, torch.int64), (torch.int32, torch.int32)])
@pytest.mark.parametrize("stride", [1, 3])
def test_kinds_of_cu_seqlens(target, dtypes, stride):
    case = target.packed([10, 140, 0, 66], [80, 140, 4, 30], causal=True)
    views = []
    for cu, dtype in zip((case.cu_q, case.cu_k), dtypes, strict=True):
        view = torch.full((1 + 5 * stride,), -7, dtype=dtype, device=target.device)[1::stride]
        views.append(view.copy_(cu))
    target.check(dataclasses.replace(case, cu_q=views[0], cu_k=views[1]))


def test_expanded_cu_seqlens(target):
    case = target.packed([0, 0, 0], [5, 6, 7], tail=9)
    target.check(dataclasses.replace(case, cu_q=target.index([0, 9])[:1].expand(4)))


def test_one_cu_seqlens_for_tensors_of_different_lengths(target):
    case = target.packed([100, 50], tail=140, causal=True)
    target.check(dataclasses.replace(case, k=case.k[:153], v=case.v[:153]))


@pytest.mark.parametrize("hint", [0, 1, 300, 10**9, torch.tensor(7)], ids=str)
def test_wrong_hints_do_no_harm(target, hint):
    target.check(target.packed([10, 300], causal=True), max_seqlen_q=hint, max_seqlen_k=hint)


@bands
def test_deterministic(target, band):
    case = target.packed([500, 0, 33, 400], [450, 20, 0, 700], tail=3, kv_heads=1, **band)
    first = target.check(case, deterministic=True)
    for _ in range(3):
        assert_identical(first, target.run(case, deterministic=True))


BAD_OFFSETS = {
    "late-start": ([5, 100, 200], "must start at 0, got 5"),
    "negative-start": ([-(2**31), 100, 200], "must start at 0"),
    "decreasing": ([0, 150, 100], "must not decrease, got 150 then 100"),
    "negative": ([0, -7, 200], "must not decrease, got 0 then -7"),
    "overlapping": ([0, 2**31 - 1, 0], "must not decrease"),
    "one-too-long": ([0, 100, 201], "ends at 201, but must end within the tensor's 200 tokens"),
    "past-32-bits": ([0, 100, 2**32 + 200], "ends at 4294967496"),
    "extreme": ([0, 2**63 - 1, -(2**63)], "must not decrease"),
}


@pytest.mark.parametrize("side", "qk")
@pytest.mark.parametrize("kind", BAD_OFFSETS)
def test_bad_cu_seqlens_raise(target, kind, side, monkeypatch):
    """Always on the CPU, and on a GPU if asked."""
    monkeypatch.setenv("ATTENTILE_CHECK", str(int(target.device == "cuda" or target.modelled)))
    offsets, message = BAD_OFFSETS[kind]
    case = target.packed([100, 100], [100, 100])
    setattr(case, f"cu_{side}", target.index(offsets, torch.int64))
    with pytest.raises(ValueError, match=f"cu_seqlens_{side} {message}"):
        target.run(case)


@on(*CUDA)
@bands
def test_bad_cu_seqlens_stay_inside_the_tensors(target, band, monkeypatch, faults_wait):
    """Both passes end, and harm no later call. Memcheck makes this test sharper."""
    monkeypatch.delenv("ATTENTILE_CHECK", raising=False)
    case = target.packed([100, 100], [100, 100], **band)
    before = [x.clone() for x in tensors(case)]
    for offsets in [*(offsets for offsets, _ in BAD_OFFSETS.values()), [0, 200] * 20, [200, 0] * 20]:
        bad = target.index(offsets, torch.int64)
        good = target.index([0, 100, *[200] * (len(offsets) - 2)])
        for cu_q, cu_k in ((bad, good), (good, bad), (bad, bad)):
            for deterministic in (False, True):
                target.run(dataclasses.replace(case, cu_q=cu_q, cu_k=cu_k), deterministic=deterministic)
    faults_wait(ValueError, "cu_seqlens")
    assert all(map(torch.equal, tensors(case), before))
    target.check(case)
