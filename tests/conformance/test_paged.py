"""attention_paged, and few queries over many keys, on every back end. Tests share head dims, and so kernels."""

import dataclasses
import math

import pytest
import torch
from harness import (
    CPU,
    CPU_BF16,
    CUDA,
    HOPPER,
    HOPPER_FP16,
    TILED,
    TRITON,
    TRITON_FP32,
    WARP_FP16,
    forward_only,
    on,
    same_bits,
)
from paged_harness import paged, select
from variant_oracle import TARGETS, everywhere, integers, normal

import attentile

pytestmark = pytest.mark.timeout(600)
every_type = on(*TARGETS, HOPPER_FP16, WARP_FP16, TRITON_FP32, CPU_BF16)
tuned = on(*CUDA, TRITON, CPU)

# (queries, keys): decode, drafts to verify, and chunks of prefill among decode. Some have no queries or no keys.
BATCHES = {
    "decode": (1, [1, 300, 64, 0, 17, 257]),
    "several": (5, [5, 131, 3, 0, 320]),
    "mixed": ([1, 150, 0, 1, 4, 70, 2, 0], [200, 333, 40, 1, 65, 70, 0, 0]),
}
MLA = {"kv_heads": 1, "dim": 576, "dim_v": 512, "latent": True}
with_latent_heads = on(HOPPER, TRITON, CPU, TILED)  # `warp` ends at dim 256
batches = pytest.mark.parametrize("batch", BATCHES)


def of_kind(target, batch, *args, **fields):
    return paged(target, *BATCHES[batch], *args, tail=3 * (batch == "mixed"), **fields)


def every_option(target, batch):
    keys, gains = integers(target, 0, 4, 97) > 0, 1 + normal(target, 4, seed=3) / 4
    return {
        "window": (250, 20),
        "softcap": 4.0,
        "alibi_slopes": normal(target, batch, 4).abs() / 50,
        "sinks": normal(target, 4, seed=2),
        "score_mod": lambda s, b, h, i, j: s * gains[h] + gains[(i + j + b) % 4],
        "mask": lambda b, h, i, j: keys[j % 97] | (i % 3 == h),
        "dropout_p": 0.2,
    }


@everywhere
@batches
@pytest.mark.parametrize("page_size", [1, 3, 16, 64, 256])
def test_page_sizes(target, batch, page_size):
    of_kind(target, batch, page_size).check(causal=True)


@every_type
@batches
def test_without_a_causal_mask(target, batch):
    of_kind(target, batch, dim=128).check()


@everywhere
@pytest.mark.parametrize("page_size", [1, 16, 48])
@pytest.mark.parametrize("queries", [17, 140])
def test_dense_prefill(target, queries, page_size):
    paged(target, queries, [140, 401, 9], page_size).check(causal=True)


@everywhere
@pytest.mark.parametrize("queries", [1, [1, 80, 3]], ids=str)
def test_sequences_share_pages(target, queries):
    call = paged(target, queries, [100, 180, 96], shared=96)
    assert torch.equal(call.table[0, :6], call.table[2, :6])
    call.check(causal=True)


@everywhere
@pytest.mark.parametrize(
    ("group", "kv_heads"), [(1, 1), (1, 5), (2, 3), (3, 3), (4, 8), (5, 2), (7, 1), (8, 2), (16, 1), (71, 1), (128, 1)]
)
@pytest.mark.parametrize("queries", [1, [3, 1, 18]], ids=str)
def test_groups(target, group, kv_heads, queries):
    paged(target, queries, [130, 7, 66], heads=group * kv_heads, kv_heads=kv_heads).check(causal=True)


@everywhere
@pytest.mark.parametrize("group", [1, 3])
def test_every_count_of_queries(target, group):
    """Back ends change kernels or tiles somewhere along here."""
    counts = [*range(1, 24), 31, 32, 33, 63, 64, 65, 66]
    paged(target, counts, [70 + 3 * n for n in counts], heads=group, kv_heads=1).check(causal=True)


@everywhere
@pytest.mark.parametrize(("dim", "dim_v"), [(8, 8), (40, 24), (96, 96), (192, 128), (256, 256)])
def test_head_dims(target, dim, dim_v):
    paged(target, [1, 40, 2], [150, 77, 30], dim=dim, dim_v=dim_v).check(causal=True)


@on(TRITON, CPU, TILED)
def test_odd_head_dims_and_strides(target):
    call = of_kind(target, "mixed", 3, dim=19, dim_v=5)
    call.k_pages = call.k_pages.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0)
    call.v_pages = torch.stack([call.v_pages] * 2, 4)[..., 1]
    call.check(causal=True)


@everywhere
@pytest.mark.parametrize("layout", ["heads first", "pages interleaved", "heads interleaved"])
def test_layouts_of_pages(target, layout):
    call = of_kind(target, "mixed")
    pages = call.k_pages, call.v_pages
    if layout == "heads first":
        call.k_pages, call.v_pages = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in pages)
    else:
        dim = 1 if layout == "pages interleaved" else 3
        call.k_pages, call.v_pages = torch.stack(pages, dim).unbind(dim)
    call.check(causal=True)


@everywhere
@batches
def test_strided_queries_and_int64_indices(target, batch):
    call = of_kind(target, batch)
    call.case.q = torch.stack([call.case.q] * 3, 1)[:, 1]  # as from a fused projection
    call.table = call.table.long().T.contiguous().T
    call.lengths, call.case.cu_q = (torch.stack([x, -x], 1).long()[:, 0] for x in (call.lengths, call.case.cu_q))
    call.check(causal=True)


@everywhere
@pytest.mark.parametrize(
    ("queries", "lengths"),
    [(1, [9001]), (1, [16, 12000, 1, 0, 700, 16]), (3, [5000, 64, 4097]), ([1, 70, 2], [6000, 2500, 100])],
    ids=["one", "uneven", "several", "mixed"],
)
def test_long_sequences(target, queries, lengths):
    paged(target, queries, lengths, heads=2, kv_heads=1).check(causal=True)


@everywhere
def test_parts_of_a_long_sequence_differ_widely_in_weight(target):
    """Parts are merged by their LSE, and some weigh nothing at all."""
    call = paged(target, 1, [6000], 1, heads=2, kv_heads=1)
    for key, head in ((10, 0), (5990, 1), (3000, 1)):
        call.k_pages[call.table[0, key]] = call.case.k[key] = 30 * call.case.q[0, head]
    call.check()


@everywhere
def test_many_short_sequences(target):
    count = 700 if target.device == "cuda" else 70
    paged(target, 1, [n * 37 % 90 for n in range(count)]).check()


@on(*CUDA, TRITON)
@pytest.mark.parametrize("page_size", [1, 16])
def test_a_serving_batch(target, page_size):
    paged(target, 1, [16, 65536, 4096, 33, 1000, 20001], page_size, heads=32, kv_heads=8, dim=128).check()


@on(*CUDA, TRITON)
def test_pages_past_2_to_the_31_elements(target):
    call = of_kind(target, "mixed")
    skipped = 2**31 // call.k_pages[0].numel()
    pool = call.k_pages.new_empty(skipped + 2 * len(call.k_pages), 16, 2, 64)
    pool[skipped:] = torch.cat([call.k_pages, call.v_pages])
    call.k_pages, call.v_pages = pool[: -len(call.k_pages)], pool[len(call.k_pages) :]
    call.table = (call.table.long() + skipped).int()
    call.check(causal=True)


@everywhere
@batches
@pytest.mark.parametrize("window", [(0, 0), (37, 0), (100, 2), (None, 1)], ids=str)
def test_windows(target, batch, window):
    of_kind(target, batch).check(window=window)


@everywhere
def test_a_window_over_a_long_sequence_with_sinks(target):
    """The sink counts once, however the keys are split."""
    call = paged(target, 2, [7000, 0, 3000], heads=2, kv_heads=1)
    call.check(window=(4000, 0), sinks=8 + normal(target, 2))


@everywhere
@batches
def test_sinks(target, batch):
    sinks = normal(target, 4) + torch.tensor([0, 50, -math.inf, 3], device=target.device)
    of_kind(target, batch).check(causal=True, sinks=sinks)


@everywhere
@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_scales_of_any_sign(target, scale):
    of_kind(target, "mixed").check(causal=True, scale=scale)


@everywhere
@batches
@pytest.mark.parametrize("evict", [False, True], ids=["whole", "evicted"])
def test_every_option_at_once(target, batch, evict):
    call = of_kind(target, batch)
    count = len(call.lengths)
    evicted = target.index([(1 + b % 3) * 70001 * b for b in range(count)]) if evict else None
    call.check(evicted=evicted, **every_option(target, count))


@everywhere
def test_every_option_over_a_long_sequence(target):
    paged(target, 1, [4500, 90]).check(**every_option(target, 2) | {"window": None})


@everywhere
@pytest.mark.parametrize("queries", [1, [2, 90]], ids=str)
def test_a_mask_goes_by_absolute_positions(target, queries):
    """It empties whole blocks of keys, and all of the second sequence's first rows."""
    first = target.index([5000 + 2900, 1048])
    call = paged(target, queries, [3000, 90])
    call.check(
        causal=True, evicted=target.index([5000, 1000]), mask=lambda b, h, i, j: (j >= first[b]) & (i >= first[b])
    )


@with_latent_heads
@pytest.mark.parametrize(
    ("heads", "queries", "lengths", "page_size"),
    [(16, 1, [200, 64, 0, 1], 64), (128, 2, [70], 64), (4, [1, 19, 0, 2], [65, 40, 3, 130], 3), (2, 1, [2500], 16)],
    ids=["16 heads", "128 heads", "mixed", "long"],
)
def test_latent_pages(target, heads, queries, lengths, page_size):
    paged(target, queries, lengths, page_size, heads=heads, **MLA).check(causal=True, scale=192**-0.5)


@with_latent_heads
def test_latent_pages_with_every_option(target):
    paged(target, 2, [300, 31], heads=4, **MLA).check(**every_option(target, 2))


@everywhere
def test_small_latent_pages(target):
    of_kind(target, "mixed", kv_heads=1, dim=48, dim_v=32, latent=True).check(causal=True)


@everywhere
@batches
@pytest.mark.parametrize("shape", [None, "number", (), (2,), (-1, 2)], ids=str)
def test_fp8_pages(target, batch, shape):
    call = of_kind(target, batch, dim=128, fp8=True)
    if shape is None:
        options = {"scale": 0.01}
    elif shape == "number":
        options = {"k_scale": 0.11, "v_scale": -3}
    else:
        shape = tuple(len(call.lengths) if n < 0 else n for n in shape)
        options = {f"{x}_scale": 0.05 + normal(target, *shape, seed=n).abs() / 8 for n, x in enumerate("kv")}
    call.check(causal=True, **options)


@every_type
def test_every_fp8_value(target):
    """One key, so the output is its value: subnormals and the largest included."""
    call = paged(target, 1, [1], heads=2, dim=128, fp8=True)
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128)
    values = codes.masked_fill(codes % 128 == 127, 0).to(target.device)  # the two NaNs
    call.v_pages.view(torch.uint8)[call.table[0, 0], 0] = values
    assert torch.equal(call.run().out[0], values.view(call.v_pages.dtype).to(target.dtype))


@everywhere
def test_fp8_pages_that_are_long_or_have_every_option(target):
    scales = {"k_scale": 0.1, "v_scale": normal(target, 2, 2)}
    paged(target, 1, [5000, 33], 1, dim=128, fp8=True).check(**scales)
    paged(target, [1, 30], [270, 90], fp8=True).check(**scales, **every_option(target, 2))


@on(HOPPER, HOPPER_FP16, TRITON, CPU, TILED)
def test_latent_fp8_pages(target):
    paged(target, 1, [130, 9], heads=4, fp8=True, **MLA).check(k_scale=0.1, v_scale=0.1)
    narrower = MLA | {"dim": 320, "dim_v": 256}
    paged(target, [2, 0, 9], [700, 64, 65], 5, heads=16, fp8=True, **narrower).check(k_scale=0.1, causal=True)


@everywhere
@pytest.mark.parametrize("page_size", [128, 16])
def test_nan_in_unused_slots(target, page_size):
    """https://github.com/Dao-AILab/flash-attention/issues/2374"""
    call = paged(target, 1, [32, 64, 96, 48], page_size, heads=8, kv_heads=8)
    clean = dataclasses.replace(call, k_pages=call.k_pages.nan_to_num(), v_pages=call.v_pages.nan_to_num())
    assert same_bits(call.check().out, clean.run().out)


@with_latent_heads
def test_nan_at_the_end_of_a_latent_page(target):
    """https://github.com/flashinfer-ai/flashinfer/issues/941"""
    paged(target, 1, [13], 4, heads=16, **MLA).check()


@everywhere
def test_rows_that_see_no_key(target):
    """https://github.com/flashinfer-ai/flashinfer/issues/4452"""
    call = paged(target, 34, [1])
    page = call.table[0, 0]
    call.case.q[:], call.k_pages[page, 0], call.v_pages[page, 0] = 0, 0, 1
    out, lse = call.run(causal=True)[:2]
    assert (out[:33] == 0).all() and (lse[:, :33] == -math.inf).all()
    assert (out[33] == 1).all() and (lse[:, 33] == 0).all()


@everywhere
def test_nan_stays_in_its_sequence(target):
    call = paged(target, [1, 2, 80, 1], [100, 3000, 90, 50])
    clean = call.run(causal=True).out
    call.case.q[call.rows(1)] = torch.nan
    for pages in (call.k_pages, call.v_pages):
        pages[call.table[1, : 3000 // 16]] = torch.nan
    out = call.run(causal=True).out
    assert all(same_bits(out[call.rows(b)], clean[call.rows(b)]) for b in (0, 2, 3))


@everywhere
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize(
    ("batch", "queries", "pool", "width"), [(0, 1, 3, 2), (2, 0, 3, 2), (2, 1, 0, 2), (2, 1, 3, 0)]
)
def test_nothing_to_attend(target, batch, queries, pool, width, sinks):
    q, pages = (normal(target, *x, 64, dtype=target.dtype) for x in ((batch, queries, 4), (pool, 16, 2)))
    table, sinks = target.index([0] * (batch * width)).view(batch, width), normal(target, 4) if sinks else None
    options = {"sinks": sinks, "return_lse": True, "backend": target.backend}
    out, lse = attentile.attention_paged(q, pages, pages, table, target.index([0] * batch), **options)
    assert out.shape == q.shape and not out.any()
    assert lse.shape == (batch, 4, queries) and (lse == (-math.inf if sinks is None else sinks[:, None])).all()


@tuned
@pytest.mark.parametrize("kind", ["plain", "window", "fp8", "latent"])
def test_deterministic_results_do_not_depend_on_the_batch(target, kind):
    latent = MLA | {"dim": 192, "dim_v": 128} if target.backend == "warp" else MLA
    fields = {"fp8": {"dim": 128, "fp8": True}, "latent": latent}.get(kind, {})
    options = {"causal": True, "deterministic": True, "scale": 0.02, "window": (700, 0) if kind == "window" else None}
    long = 1100 if kind == "latent" else 5000
    whole = paged(target, [1, 3, 90, 1, 1, 20], [long, 900, 400, 17, 1000, 300], **fields)
    expected = whole.run(**options)
    alone = [([b], dense) for b in (0, 1, 2, 5) for dense in (True, False)]
    for chosen, dense in [*alone, ([3, 4, 0], True), ([4, 1, 0], False), ([2, 2, 5, 0], False), ([0, 3] * 4, True)]:
        call = select(whole, chosen, dense=dense, latent=kind == "latent")
        results = call.run(**options)
        for place, b in enumerate(chosen):
            ours, theirs, where = call.rows(place), whole.rows(b), f"sequence {b} in {chosen}, dense={dense}"
            assert same_bits(results.out[ours], expected.out[theirs]), where
            assert same_bits(results.lse[:, ours], expected.lse[:, theirs]), where


@everywhere
def test_deterministic_results_are_right(target):
    paged(target, [1, 3, 90], [3000, 900, 400], heads=2, kv_heads=1).check(causal=True, deterministic=True)


BAD_VALUES = {
    "negative page": ("table", (1, 2), -1, r"page_table\[1, 2\] is -1"),
    "page past the pool": ("table", (1, 6), 2**40 + 1, r"page_table\[1, 6\]"),
    "negative length": ("lengths", 1, -5, r"lengths\[1\] is -5"),
    "length past the table": ("lengths", 1, 2**31 + 7, r"lengths\[1\]"),
    "length that reaches garbage": ("lengths", 1, 200, r"page_table\[1, 7\]"),
}


@everywhere
@pytest.mark.parametrize("queries", [1, [1, 70, 70]], ids=str)
@pytest.mark.parametrize("fault", BAD_VALUES)
def test_bad_values_raise_at_once_on_the_cpu_and_when_checked(target, monkeypatch, queries, fault):
    call = paged(target, queries, [300, 100, 80])
    call.table, call.lengths = call.table.long(), call.lengths.long()
    name, place, value, message = BAD_VALUES[fault]
    getattr(call, name)[place] = value
    monkeypatch.setenv("ATTENTILE_CHECK", str(target.device != "cpu" or target.modelled))
    with pytest.raises(ValueError, match=message):
        call.run()


@everywhere
@pytest.mark.parametrize(("queries", "keys", "batch"), [(1, 9001, 1), (1, 1500, 5), (4, 3000, 2), (16, 2049, 1)])
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (1000, 0)}], ids=["causal", "window"])
def test_few_dense_queries(target, queries, keys, batch, options):
    target.check(forward_only(target.dense(queries, keys, batch=batch, heads=3, kv_heads=1, **options)))


@everywhere
@pytest.mark.parametrize("queries", [[1, 1, 1, 1], [2, 0, 40, 1]], ids=str)
def test_few_packed_queries(target, queries):
    case = forward_only(target.packed(queries, [5000, 300, 700, 0], tail=2, heads=2, kv_heads=1, causal=True))
    case.k[-2:] = case.v[-2:] = torch.nan
    target.check(case)


@everywhere
def test_gradients_follow_a_few_queries(target):
    target.check(target.dense(2, 2100, batch=1, causal=True))
