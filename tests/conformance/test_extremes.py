"""Scores and values at the ends of the floating-point range, and NaN.

A kernel may keep a stale running maximum to save work, and must notice when a later block of keys outgrows it.
"""

import math

import oracle
import pytest
import torch
from harness import (
    ALL_TARGETS,
    CPU,
    CPU_BF16,
    CUDA,
    FP16,
    HOPPER_CUT,
    HOPPER_FP16,
    HOPPER_WIDE,
    TILED,
    WARP_FP16,
    Target,
    forward_only,
    on,
)
from oracle import Case

KEYS = 640
# fp16 overflows at 2^16 and fp32 at 2^128; a sum of terms does so a little sooner than any one of them.
JUMPS = {
    "small": list(range(4, 24)),
    "60-to-80": list(range(60, 80)),
    "80-to-100": list(range(80, 101)),
    "round-128": [108, 116, *range(119, 131), 150],
    "hundreds": [200, 256, 300, 500, 1000],
}
on_range_targets = on(*CUDA, HOPPER_FP16, HOPPER_CUT, HOPPER_WIDE, WARP_FP16, CPU, CPU_BF16, TILED)
on_all_targets = on(*ALL_TARGETS, HOPPER_CUT, HOPPER_WIDE)
directions = pytest.mark.parametrize("rising", [True, False], ids=["rising", "falling"])


def with_levels(target: Target, levels: torch.Tensor, lq: int | None = None, **options) -> Case:
    """Entry `b` adds `levels[b, j]` powers of two to the random score of key `j`."""
    lq = lq or (200 if target.device == "cuda" else 20)
    batch, lk = levels.shape
    case = target.dense(lq, lk, batch=batch, heads=1, kv_heads=1, scale=math.log(2), **options)
    case.q /= 4
    case.q[..., 0] = 1
    case.k[..., 0] = levels[..., None]
    return case


def steps(jumps: list[int], stairs: torch.Tensor, rising: bool) -> torch.Tensor:
    """The top level is 0, where naive code is accurate and so the bound is tight."""
    levels = torch.tensor(jumps)[:, None] * (stairs - stairs.max())
    return levels if rising else levels.flip(1)


@on_range_targets
@directions
@pytest.mark.parametrize("jumps", JUMPS)
@pytest.mark.parametrize("shape", ["one-step", "early-step", "late-step", "staircase", "one-key"])
@pytest.mark.slow
def test_jumps_between_key_blocks(target, shape, jumps, rising):
    key = torch.arange(KEYS)
    # Whichever way a kernel walks the keys, some case jumps in its second block and some in its last.
    stairs = {
        "one-step": key // 400,
        "early-step": (key >= 128).long(),
        "late-step": key // 512,
        "staircase": key // 130,
        "one-key": (key == 333).long(),
    }[shape]
    case = with_levels(target, steps(JUMPS[jumps], stairs, rising))
    # With all the weight on one key, naive gradients cancel exactly, which leaves no yardstick for rounding.
    target.check(forward_only(case) if shape == "one-key" else case, fp32_scores=True)


@on(*CUDA)
@directions
@pytest.mark.parametrize(("dim", "dim_v"), [(96, 96), (128, 128), (192, 192), (192, 128), (256, 256)])
@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window": (300, 0)}], ids=["full", "causal", "window"])
def test_jumps_in_each_kernel(target, dim, dim_v, band, rising):
    """Tiles that need a second pass alternate with tiles that do not, several to each SM."""
    levels = steps([0, 70, 0, 0, 90, 125, 0, 300] * 12, torch.arange(KEYS) // 250, rising)
    target.check(forward_only(with_levels(target, levels, KEYS, dim=dim, dim_v=dim_v, **band)), fp32_scores=True)


@on(HOPPER_FP16, WARP_FP16)
@directions
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_stairs_that_outgrow_float16_again_and_again(target, dim, rising):
    levels = steps([0, 3, 7, 14, 15, 16, 17, 33, 97, 99, 126, 200], torch.arange(2 * KEYS) // 100, rising)
    target.check(forward_only(with_levels(target, levels, KEYS, dim=dim)), fp32_scores=True)


@on_range_targets
@directions
def test_a_jump_in_one_row(target, rising):
    """Each entry has it in another row, so in another lane, warp or warp group."""
    rows = [0, 1, 7, 8, 15, 16, 47, 63, 64, 100, 127, 128, 191, 192, 199]
    case = with_levels(target, steps([200] * len(rows), torch.arange(KEYS) // 400, rising), 200)
    case.q[..., 0] = torch.eye(200)[rows, :, None]
    target.check(forward_only(case), fp32_scores=True)


@on_range_targets
@directions
def test_jumps_in_packed_sequences(target, rising):
    case = target.packed([150, 3, 200, 70], [600, 500, 90, 640], tail=5, scale=math.log(2), causal=True)
    case.q /= 4
    case.q[..., 0] = 1
    case.k[..., 0] = (steps([150], torch.arange(1835) // 250 % 2, rising)).T
    target.check(forward_only(case), fp32_scores=True)


@on_range_targets
@pytest.mark.parametrize("key", [0, KEYS - 1], ids=["first", "last"])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_one_huge_key(target, key, causal):
    levels = torch.zeros(8, KEYS)
    levels[:, key] = torch.tensor([12, 30, 90, 140, 1000, 30000, -1000, -30000])
    for level in levels:  # apart, or the largest LSE would set the bound for all
        target.check(forward_only(with_levels(target, level[None], 200, causal=causal)), fp32_scores=True)


@on_range_targets
@directions
def test_huge_values(target, rising):
    """Weights above 1 can overflow the weighted sum while their own sum stays finite."""
    case = with_levels(target, steps([0, 5, 10, 15, 20, 30, 45, 60, 75, 90], torch.arange(KEYS) // 400, rising))
    case.v *= 2.0**13 if target.dtype == FP16 else 2.0**110
    target.check(forward_only(case), fp32_scores=True)


def with_a_peak_before_the_edge(target: Target) -> Case:
    """From the last key back, each row meets low scores, one high key, and as high a one at its window's edge.

    That last one moves a stale maximum, which shrinks the row's sum to where nothing looks to have overflowed.
    """
    key, jumps = torch.arange(KEYS), torch.tensor([20, 60, 90, 120, 126, 127, 127.5, 128])[:, None]
    levels = -jumps * ((key != 300) & (key != 100))
    case = forward_only(with_levels(target, levels, 128, window=(540, 0)))
    case.q[..., 1:] = 0
    return case


@on_range_targets
@pytest.mark.parametrize("huge_values", [False, True])
def test_an_overflow_is_not_hidden_by_a_later_maximum(target, huge_values):
    case = with_a_peak_before_the_edge(target)
    case.v *= 1 if not huge_values else 2.0**13 if target.dtype == FP16 else 2.0**110
    target.check(case, fp32_scores=True)


@on_range_targets
def test_large_values_and_gradients(target):
    case = target.dense(200, 300, causal=True)
    factor = 2.0**4 if target.dtype == FP16 else 2.0**40
    case.v *= factor
    case.d_out *= factor
    target.check(case)


@on_all_targets
@pytest.mark.parametrize("scale", [2.0**30, -(2.0**30)], ids=["positive", "negative"])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_scores_of_1e10(target, scale, causal):
    """One rounding step of such a score is far outside the range of exp."""
    case = forward_only(target.dense(150, KEYS, scale=scale, causal=causal))
    case.q, case.k = (2 * case.q).round() / 2, (2 * case.k).round() / 2  # exact scores, so that ties stay ties
    target.check(case, fp32_scores=True)


@on_all_targets
@pytest.mark.parametrize("score", [1e10, -1e10], ids=str)
def test_equal_scores_of_1e10(target, score):
    case = forward_only(target.dense(150, KEYS, scale=score / target.dim, causal=True))
    case.q.fill_(1)
    case.k.fill_(1)
    out, lse, *_ = target.run(case)
    case.scale = 0.0
    oracle.check(oracle.Results(out), case)
    torch.testing.assert_close(lse, torch.full_like(lse, score), rtol=1e-6, atol=0)


@on_range_targets
@pytest.mark.parametrize("level", [-200, 200])
@pytest.mark.parametrize("window", [(9, 0), (0, 9), (150, 0), (0, None), (None, 0)], ids=str)
def test_rows_whose_first_blocks_are_masked(target, window, level):
    """Far from 0, any stand-in for the maximum of a row that has seen no key overflows or underflows."""
    target.check(with_levels(target, torch.full((1, KEYS), level), 600, window=window), fp32_scores=True)


@on_range_targets
@pytest.mark.parametrize(("slope", "window"), [(2, (None, 0)), (-2, (0, None)), (2, (20, 20)), (-2, (20, 20))], ids=str)
def test_masked_keys_score_highest(target, slope, window, request):
    """Their weights are infinite before the mask, and must not count in the maximum."""
    key = torch.arange(300) - 150
    target.check(with_levels(target, slope * key[None], 300, window=window, dim_v=64), fp32_scores=True)
    if target == HOPPER_WIDE:
        if window == (None, 0):
            reason = "one value of dq is 1.05 of its bound off, since delta sums 512 rounded columns of the output"
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
        target.check(with_levels(target, slope * key[None], 300, window=window), fp32_scores=True)


@on_all_targets
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_nan_in_a_query(target, causal):
    case = target.dense(200, KEYS, batch=1, causal=causal)
    case.q[0, 77, 1, 5] = torch.nan
    out, lse, dq, dk, dv = target.run(case)
    assert out[0, 77, 1].isnan().all() and lse[0, 1, 77].isnan() and dq[0, 77, 1].isnan().all()
    assert dk[0, :500, 0].isnan().all() and dv[0, :500, 0].isnan().all()
    assert out.isnan().sum() == target.dim and lse.isnan().sum() == 1 and dk[0, :, 1].isfinite().all()


@on_all_targets
@pytest.mark.parametrize("key", [0, 300, KEYS - 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf], ids=str)
def test_nan_or_inf_in_a_key(target, key, bad):
    case = target.dense(200, KEYS, batch=1)
    case.q[..., 5] = 1
    case.k[0, key, 0, 5] = bad
    out, lse, dq, _, _ = target.run(case)
    assert out[0, :, :2].isnan().all() and dq[0, :, :2].isnan().all()
    assert not (lse[0, :2] < torch.inf).any()
    assert out[0, :, 2:].isfinite().all() and lse[0, 2:].isfinite().all() and dq[0, :, 2:].isfinite().all()


@on_all_targets
def test_nan_in_every_key(target):
    """A maximum that skips NaN stays at -inf, as for a row without keys."""
    case = forward_only(target.dense(70, 300))
    case.k.fill_(torch.nan)
    out, lse, *_ = target.run(case)
    assert out.isnan().all() and lse.isnan().all()


@on_all_targets
@pytest.mark.parametrize("key", [0, 300, KEYS - 1])
def test_nan_in_a_value(target, key):
    case = target.dense(200, KEYS, batch=1)
    case.v[0, key, 0, 5] = torch.nan
    out, lse, dq, _, _ = target.run(case)
    assert out[0, :, :2, 5].isnan().all() and dq[0, :, :2].isnan().all()
    assert out.isnan().sum() == 200 * 2 and lse.isfinite().all()


@on_all_targets
@pytest.mark.parametrize("bad", [torch.nan, torch.inf], ids=str)
def test_nan_or_inf_in_a_gradient(target, bad):
    """Loss scaling relies on an overflow reaching the parameters' gradients."""
    case = target.dense(200, 300, batch=1)
    case.d_out[0, 77, 1, 5] = case.d_lse[0, 2, 130] = bad
    _, _, dq, dk, dv = target.run(case)
    for x in (dq[0, 77, 1], dq[0, 130, 2], dk, dv[0, :, 0, 5]):
        assert not x.isfinite().any()
