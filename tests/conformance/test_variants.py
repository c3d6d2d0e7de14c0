"""Every option, on every back end, against the oracle. Each distinct structure compiles a kernel: tests share them."""

import dataclasses
import math

import expressions
import pytest
import torch
from harness import (
    CPU_BF16,
    CUDA,
    HOPPER,
    HOPPER_FP16,
    TRITON_FP32,
    WARP_FP16,
    assert_identical,
    forward_only,
    needs_the_range_of_float32,
    on,
    same_bits,
)
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from variant_oracle import TARGETS, check, everywhere, integers, naive, normal, verify
from variant_oracle import differentiate as gradients_of

import attentile
from attentile.core.band import Band
from attentile.core.layout import Spans
from attentile.front import ops, options
from attentile.front.backends import tiled
from attentile.front.problem import Problem

pytestmark = pytest.mark.timeout(600)
layouts = pytest.mark.parametrize("layout", ["dense", "packed"])
every_type = on(*TARGETS, HOPPER_FP16, WARP_FP16, TRITON_FP32, CPU_BF16)


def uneven(target, layout, **fields):
    """Several tiles, ragged edges, and more keys than queries or fewer."""
    if layout == "dense":
        return target.dense(270, 330, **fields)
    return target.packed([270, 0, 40, 3], [200, 9, 330, 0], tail=5, **fields)


def document_ids(target, *lengths):
    return torch.stack([torch.arange(len(x)).repeat_interleave(torch.tensor(x)) for x in lengths]).to(target.device)


def same_document(ids):
    return lambda b, h, i, j: ids[b, i] == ids[b, j]


@every_type
@layouts
def test_every_option_at_once(target, layout):
    case = uneven(target, layout, window=(250, 60))
    keys = integers(target, 0, 4, 330) > 0

    def settings(slopes, sinks, gains):
        return {
            "softcap": 4.0,
            "alibi_slopes": slopes,
            "sinks": sinks,
            "score_mod": lambda s, b, h, i, j: s * gains[h] + gains[(i + j) % 4],
            "mask": lambda b, h, i, j: keys[j] | (i % 3 == h),
            "dropout_p": 0.2,
        }

    slopes = normal(target, 2 if layout == "dense" else 4, 4).abs() / 50
    check(target, case, settings, slopes, normal(target, 4, seed=2), 1 + normal(target, 4, seed=3) / 4)


@everywhere
@pytest.mark.parametrize(("cap", "scale"), [(2.0, 0.5), (50, None), (3.0, -0.3), (3.0, 0.0)])
def test_softcap(target, cap, scale):
    check(target, target.dense(200, 260, causal=True, scale=scale), {"softcap": cap})


@everywhere
@layouts
def test_alibi(target, layout):
    slopes = 2.0 ** -torch.arange(2.0, 10, 2, device=target.device, dtype=target.lse_dtype)
    check(target, uneven(target, layout), lambda x: {"alibi_slopes": x}, slopes)


@everywhere
@layouts
def test_sinks(target, layout):
    """Rows that keep no key give out 0 and the sink as LSE. A sink may dwarf the scores, or be absent."""
    case = uneven(target, layout, causal=True) if layout == "packed" else target.dense(200, 130, causal=True)
    sinks = torch.tensor([0.5, 0, -3, 0, 120, 0, -math.inf, 0], device=target.device, dtype=target.lse_dtype)[::2]
    results, _ = check(target, case, lambda x: {"sinks": x}, sinks)
    assert not results.out[..., 0, :, :].any()


@everywhere
def test_sinks_without_any_key(target):
    check(target, target.dense(5, 0), lambda x: {"sinks": x}, normal(target, 4))


@everywhere
@pytest.mark.parametrize(
    "shape", [(2, 4, 200, 264), (4, 200, 264), (2, 1, 200, 264), (200, 264), (2, 1, 1, 264)], ids=str
)
def test_bias(target, shape):
    check(target, target.dense(200, 264), lambda x: {"bias": x}, normal(target, *shape, dtype=target.dtype))


@everywhere
@pytest.mark.parametrize("view", ["odd", "transposed", "misaligned", "expanded"])
def test_bias_with_any_strides(target, view):
    lk = 263 if view == "odd" else 264
    bias = normal(target, 2, 4, 200, lk, dtype=target.dtype)
    if view == "transposed":
        bias = bias.mT.contiguous().mT
    elif view == "misaligned":
        bias = torch.cat([bias.new_zeros(1), bias.flatten()])[1:].view_as(bias)
    elif view == "expanded":
        bias = bias[:, :1, :1].expand_as(bias)
    check(target, target.dense(200, lk, causal=True), lambda x: {"bias": x}, bias)


@everywhere
def test_bias_of_minus_infinity_masks(target):
    """A row's first blocks of keys are all masked (https://github.com/pytorch/pytorch/issues/127055), or all of it."""
    distance = torch.arange(600)[:, None] - torch.arange(600)
    bias = torch.where((distance >= 0) & (distance < 10), 0.0, -math.inf).to(target.device, target.dtype)
    bias[77] = -math.inf
    results, (d_bias,) = check(target, target.dense(600, batch=1), lambda x: {"bias": x}, bias)
    assert not results.out[:, 77].any() and not d_bias[bias == -math.inf].any()


@everywhere
def test_a_row_of_least_bias_gives_the_mean(target):
    """Only -inf masks. The least float, times log2(e), would overflow to it."""
    needs_the_range_of_float32(target)
    case = forward_only(target.dense(130, 200))
    bias = torch.zeros(130, 200, device=target.device, dtype=target.dtype)
    bias[5], bias[:, 150:] = torch.finfo(target.dtype).min, torch.finfo(target.dtype).min
    out, lse = target.call(case, case.q, case.k, case.v, bias=bias)
    verify((type(target.run(case))(out), []), case, lambda: {"bias": bias})
    mean = case.v.double().mean(1).repeat_interleave(2, 1)
    torch.testing.assert_close(out[:, 5].double(), mean, atol=2e-3, rtol=1e-2)
    assert lse.isfinite().all()


@everywhere
def test_padded_rows_of_a_hugely_negative_bias_harm_no_gradient(target):
    """The loss ignores them. Were their LSE rounded unlike their scores, zero would meet a weight of infinity."""
    case, bias = target.dense(200, 264), normal(target, 200, 264, dtype=target.dtype)
    padded = torch.arange(200, device=target.device) < 70
    bias[padded] = -torch.logspace(4, 38, 70)[:, None].to(bias)
    bias[0] = bias[:, :70] = torch.finfo(target.dtype).min

    def ignoring_them(q, k, v, x):
        out, lse = target.call(case, q, k, v, bias=x)
        return out.masked_fill(padded[:, None, None], 0.0), lse.masked_fill(padded, -math.inf)

    check(target, case, lambda x: {"bias": x.masked_fill(padded[:, None], -math.inf)}, bias, call=ignoring_them)


@everywhere
@pytest.mark.parametrize("shape", [(2, 4, 200, 300), (2, 1, 1, 300)], ids=str)
def test_tensor_mask(target, shape):
    mask = integers(target, 0, 3, *shape) > 0
    mask[0, ..., :140], mask[1, ..., 100:] = False, True
    mask[:, :, 7:8] = False
    check(target, target.dense(200, 300), {"mask": mask})


@everywhere
def test_tensor_mask_with_expanded_keys(target):
    """https://github.com/pytorch/pytorch/issues/191937"""
    case = target.dense(65, kv_heads=1)
    case.k, case.v = (x.expand(-1, -1, 4, -1) for x in (case.k, case.v))
    check(target, case, {"mask": integers(target, 0, 3, 2, 4, 65, 65) > 0})


@every_type
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_documents(target, causal):
    """Empty, partial and full tiles, in both directions."""
    ids = document_ids(target, [1, 530, 0, 169], [256, 128, 300, 16])
    check(target, target.dense(700, heads=2, kv_heads=1, causal=causal), {"mask": same_document(ids)})


@everywhere
@pytest.mark.parametrize(("dim", "dim_v"), [(128, 128), (192, 128), (256, 256)])
def test_wide_heads(target, dim, dim_v):
    ids = document_ids(target, [100, 290])
    case = target.dense(390, batch=1, heads=2, dim=dim, dim_v=dim_v)
    check(target, case, {"mask": same_document(ids), "softcap": 5.0, "dropout_p": 0.1})


@everywhere
def test_tiles_that_bounds_cannot_decide(target):
    """Scattered ids give every tile a wide range; some tiles hold one kept element, and some none."""
    ids = torch.stack([torch.arange(520) * 7919 % 523, integers(target, 0, 300, 520).cpu()]).to(target.device)
    ids[0, 400] = ids[0, 3]
    check(target, target.dense(520, heads=2), {"mask": same_document(ids)})


@everywhere
def test_captured_values_and_lengths_are_never_stale(target):
    ids = document_ids(target, [300, 90], [10, 380])
    mask = attentile.Mask(same_document(ids))
    for new in (document_ids(target, [130, 260], [390]), document_ids(target, [5] * 26, [129, 1])):
        ids.resize_as_(new).copy_(new)
        case = target.dense(ids.shape[1], heads=2)
        check(target, case, {"mask": mask}, expected={"mask": same_document(new)})


@everywhere
@layouts
@pytest.mark.parametrize(("left", "right"), [(100, 0), (0, 0), (-50, 170), (-1000, 2000), (1000, 1000)])
def test_window_function(target, layout, left, right):
    """`i` counts from a sequence's first query, where `window=` would line up the last ones."""
    check(target, uneven(target, layout), {"mask": lambda b, h, i, j: (i - j <= left) & (j - i <= right + h)})


@everywhere
def test_a_mask_that_overflows_32_bits(target):
    def mask(b, h, i, j):
        return (i * 2654435761 + j * 40503 - (1 << 40)) // 1021 % -7 > -3

    check(target, target.dense(150, 200), {"mask": mask})


@everywhere
def test_negative_indices_wrap_and_unused_zero_divisors_do_no_harm(target):
    table = normal(target, 50)

    def ours(x):
        def score(s, b, h, i, j):
            rest = torch.where(j % 3 * (j % 4) == 0, 0, i // (j % 3) % (j % 4))
            return s + x[(i - j) * (1 + h * h * 10**9) % 100 - 50] + rest

        return score

    def reference(x):
        def score(s, b, h, i, j):
            rest = (i // (j % 3).clamp(min=1) * (j % 3 != 0)) % (j % 4).clamp(min=1)
            return s + x[(i - j) * (1 + h * h * 10**9) % 50] + rest

        return {"score_mod": score}

    case = target.dense(150)
    check(target, case, reference, table, call=lambda q, k, v, x: target.call(case, q, k, v, score_mod=ours(x)))


@everywhere
@pytest.mark.parametrize("deterministic", [False, True], ids=["any-order", "ordered"])
def test_relative_position_buckets(target, deterministic):
    """T5's buckets change at exact powers, so their logarithm must round as PyTorch's does."""

    def settings(table):
        def score(s, b, h, i, j):
            distance = abs(i - j)
            far = 8 + (torch.log(distance.clamp(min=1).float() / 8) / math.log(128 / 8) * 8).long()
            return s + table[torch.where(distance < 8, distance, far.clamp(max=15)) + 16 * (j > i), h]

        return {"score_mod": score, "deterministic": deterministic}

    case, table = target.dense(300), normal(target, 32, 4)
    results, (d_table,) = check(target, case, settings, table)
    if deterministic:
        again, (d_again,) = check(target, case, settings, table)
        assert_identical(results, again)
        assert same_bits(d_table, d_again)


@everywhere
def test_a_masked_score_has_no_gradient_even_if_it_is_nan(target):
    def settings(gain, bare=True):
        def score(s, b, h, i, j):
            return (s + gain) * torch.sqrt(1 / (i - j + 1 if bare else (i - j + 1).clamp(min=1)))

        return {"score_mod": score}

    case = target.dense(200, causal=True)
    check(
        target,
        case,
        lambda gain: settings(gain, bare=False),
        normal(target),
        call=lambda q, k, v, gain: target.call(case, q, k, v, **settings(gain)),
    )


@everywhere
def test_block_mask(target):
    """Full blocks hold whatever `mask_mod` says, and blocks that are not listed never do."""

    def causal(b, h, i, j):
        return i >= j

    case = target.dense(300, 390)
    check(
        target, case, {"mask": create_block_mask(causal, 2, None, 300, 390, target.device)}, expected={"mask": causal}
    )
    partial, full = target.index([[[[0, 9, 9, 9], [3, 1, 0, 0], [2, 0, 0, 0]]]]), target.index([[[[2] * 4] * 3]])
    counts = target.index([[[1, 2, 0]]]), target.index([[[1, 0, 0]]])
    listed = BlockMask.from_kv_blocks(counts[0], partial % 4, counts[1], full, 128, causal, (300, 390))

    def expected(b, h, i, j):
        row, column = i // 128, j // 128
        return (row == 0) & (column == 2) | (row == column) & (row < 2) & (i >= j)

    check(target, case, {"mask": listed}, expected={"mask": expected})


@everywhere
def test_absolute_positions(target):
    """What paged and ring attention rely on: functions, ALiBi, the band and dropout all go by positions."""
    case = target.dense(140, 300, causal=True)
    origins = [(1000, 900), (-20, 0)]

    def settings(slopes):
        return {"alibi_slopes": slopes, "mask": lambda b, h, i, j: (i // 50 + j // 70) % 3 != 0, "dropout_p": 0.3}

    def call(q, k, v, slopes):
        queries, keys = (Spans(positions=target.index(x)) for x in zip(*origins, strict=True))
        problem = Problem(q, k, v, 0.125, band=Band(upper=0), queries=queries, keys=keys)
        options.apply(problem, **settings(slopes), absolute=True)
        return ops.attend(problem, target.backend)

    check(target, case, settings, normal(target, 4).abs() / 50, call=call, expected={"origins": origins})


@everywhere
def test_other_sequences_never_leak(target):
    case = target.packed([150, 70], tail=40)
    spoiled = dataclasses.replace(case, **{x: getattr(case, x).clone() for x in ("q", "k", "v", "d_out", "d_lse")})
    for x in (spoiled.q, spoiled.k, spoiled.v, spoiled.d_out, spoiled.d_lse.mT):
        x[220:] = math.nan

    def settings(slopes, sinks):
        return {"alibi_slopes": slopes, "sinks": sinks}

    parameters = normal(target, 4).abs() / 50, normal(target, 4)
    ours = gradients_of(lambda q, k, v, *x: target.call(case, q, k, v, **settings(*x)), spoiled, parameters)
    verify(ours, case, settings, parameters)


@everywhere
@pytest.mark.parametrize("seed", range(5))
def test_random_expressions(target, seed):
    score = f"lambda s, b, h, i, j: s + {expressions.source('x', seed)}"
    mask = f"lambda b, h, i, j: {expressions.source('c', seed)} | (i == j)"
    print(score, mask, sep="\n")

    def settings(weights, table):
        functions = (expressions.function(x, target.device, weights, table) for x in (score, mask))
        return dict(zip(("score_mod", "mask"), functions, strict=True))

    check(target, uneven(target, "packed" if seed % 2 else "dense"), settings, normal(target, 13), normal(target, 4, 5))


@everywhere
@layouts
@pytest.mark.parametrize("rate", [0.1, 0.9, 1.0])
def test_dropout(target, layout, rate):
    """One mask for the forward and the backward, and for all back ends: the oracle's."""
    check(target, uneven(target, layout, causal=True), {"dropout_p": rate})


@everywhere
def test_dropout_follows_the_generator(target):
    case = forward_only(target.dense(100))
    torch.manual_seed(3)
    first, second = (target.run(case, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(3)
    assert_identical(target.run(case, dropout_p=0.5), first)
    assert not torch.equal(first.out, second.out)
    torch.testing.assert_close(
        first.lse.double(), naive(case, case.q.double(), case.k.double(), case.v.double())[1], atol=1e-3, rtol=0
    )


@on(*CUDA)
@pytest.mark.parametrize("shape", [(4, 150, 200), (150, 200), (4, 1, 1)], ids=str)
@pytest.mark.parametrize("size", [1.0, 2.0**-40], ids=["usual", "tiny"])
def test_a_shared_bias_has_a_deterministic_gradient_from_the_kernels(target, shape, size, monkeypatch):
    if size < 1:
        needs_the_range_of_float32(target)
    monkeypatch.setattr(tiled, "backward", None)
    case, bias = target.dense(150, 200, batch=9), normal(target, *shape, dtype=torch.float32)

    def settings(bias):
        return {"bias": bias, "deterministic": True}

    def gradient(factor):
        scaled = dataclasses.replace(case, d_out=case.d_out * factor, d_lse=case.d_lse * factor)
        return check(target, scaled, settings, bias)[1][0] / factor

    assert all(torch.equal(gradient(size), gradient(1.0)) for _ in range(3))
    case.d_out[3, 7, 1] = torch.inf  # as under loss scaling
    leaf = bias.requires_grad_()
    out, _ = target.call(case, case.q, case.k, case.v, **settings(leaf))
    assert not torch.autograd.grad(out, leaf, case.d_out)[0].isfinite().all()


@on(HOPPER, HOPPER_FP16)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_score_function_that_only_adds(target, dim):
    """Its backward takes the steps of plain attention. The function is NaN where the band drops a score."""
    case = target.packed([300, 0, 40, 3], tail=5, dim=dim, causal=True)
    check(target, case, {"score_mod": lambda s, b, h, i, j: s - torch.sqrt((i - j) * (h + 1.0)) / 8})
