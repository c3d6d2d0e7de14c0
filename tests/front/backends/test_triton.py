"""The triton back end: the part of the conformance suite that reaches all its paths, and what only it does.

Without a GPU these run in Triton's interpreter, where a tile takes a tenth of a second; with one, each new head dim or
layout compiles for seconds. So cases are small, and share kernels.
"""

import dataclasses
import math
from functools import partial

import oracle
import pytest
import torch
import variant_oracle
from harness import FP16, FP32, TRITON, TRITON_FP32, Target, assert_identical, forward_only, on
from oracle import Results
from variant_oracle import normal

from attentile.core.band import UNBOUNDED, Band
from attentile.core.layout import Spans
from attentile.front import dispatch
from attentile.front.problem import Problem
from tests.conformance import test_dense as dense
from tests.conformance import test_extremes as extremes
from tests.conformance import test_large as large
from tests.conformance import test_problem as layouts
from tests.conformance import test_reports as reports
from tests.conformance import test_strides as strides
from tests.conformance import test_variants as variants
from tests.conformance import test_varlen as varlen
from tests.front import test_explain

triton = pytest.importorskip("triton")
INTERPRETED, INTERPRETED_FP32 = Target("triton", "cpu", FP16), Target("triton", "cpu", FP32)
TRITON_FP16 = Target("triton", "cuda", FP16)
in_16_bits, in_fp32 = on(INTERPRETED, TRITON), on(INTERPRETED_FP32, TRITON_FP32)
ONE_HEAD = {"batch": 1, "heads": 1, "kv_heads": 1}


def each(*checks: partial) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("check", checks, ids=[x.func.__name__.removeprefix("test_") for x in checks])


@in_16_bits
@each(
    partial(dense.test_unequal_lengths, lq=1, lk=300, causal=True),
    partial(extremes.test_nan_in_every_key),
    partial(extremes.test_equal_scores_of_1e10, score=1e10),
    partial(reports.test_sequences_of_one_key),
    partial(reports.test_rows_that_see_no_key),
    partial(layouts.test_signed_bands, band=(100, -100), deterministic=False),
)
def test_conformance(target, check):
    check(target)


@on(TRITON)
@each(
    *(partial(dense.test_windows, window=x) for x in [(0, 0), (37, None), (64, 64), (2**70, 7)]),
    *(partial(dense.test_scale, scale=x) for x in (0.0, -0.125)),
    partial(dense.test_grouped_heads, heads=14, kv_heads=2),
    *(partial(dense.test_tuned_head_dims, dim=x, dim_v=x) for x in (128, 256)),
    partial(dense.test_gradients_into_rows_without_keys_are_dropped),
    partial(dense.test_deterministic, options={"causal": True}, switch="argument"),
    partial(extremes.test_jumps_between_key_blocks, shape="staircase", jumps="hundreds", rising=True),
    partial(extremes.test_scores_of_1e10, scale=-(2.0**30), causal=True),
    partial(extremes.test_nan_in_a_query, causal=True),
    partial(layouts.test_backward_over_part_of_the_keys, causal=True),
    partial(strides.test_one_tensor_at_a_time, layout="odd-gaps"),
    partial(varlen.test_nan_in_neighbouring_sequences, spoiled="all", band={"causal": True}),
    partial(varlen.test_many_sequences, count=1100, longest=9),
    partial(large.test_counts_past_16_bits, sizes=(65537, 1, 1)),
    partial(large.test_counts_past_16_bits, sizes=(1, 65538, 2)),
)
def test_more_conformance_on_a_gpu(target, check):
    check(target)


@on(TRITON)
def test_offsets_past_32_bits(target, much_memory):
    large.test_tensors_past_32_bits(target, 1000, 16, much_memory)
    large.test_strides_that_reach_past_32_bits(target, "rows", much_memory)


@on(INTERPRETED, INTERPRETED_FP32, TRITON_FP16, TRITON_FP32)
def test_bands(target):
    """Full blocks and both edges, and queries that see no key."""
    target.check(target.dense(200, 170, batch=1, heads=2, kv_heads=1, window=(150, 3)))


@on(INTERPRETED)
@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_scale(target, scale):
    target.check(target.dense(70, 90, **ONE_HEAD, causal=True, scale=scale))


@in_16_bits
@pytest.mark.parametrize(("dim", "dim_v"), [(1, 7), (80, 33), (192, 128), (576, 512)])
def test_head_dims(target, dim, dim_v):
    target.check(target.dense(40, 70, **ONE_HEAD, dim=dim, dim_v=dim_v, causal=True))


@in_fp32
def test_fp32_keeps_all_its_bits(target):
    """The bound for fp32 is far tighter than tf32's error."""
    target.check(target.dense(30, 40, **ONE_HEAD, dim=200, dim_v=130, scale=0.3))


@in_16_bits
def test_spans(target):
    queries = {"offsets": [0, 20, 110, 120], "skips": [3, 10, 10], "lengths": [10, 70, 0]}
    keys = {"skips": [60, 1, 0], "lengths": [9, 68, 30], "positions": [4, -3, 0]}
    layouts.check(target, (-UNBOUNDED, 0), queries, keys, lq=125, lk=70, fp32_results=True)


@in_16_bits
def test_any_strides(target):
    case = target.dense(20, 70, heads=2, dim=12)
    views = zip(strides.NAMES, ("reversed", "odd-gaps", "every-other", "expanded-1", "reversed"), strict=True)
    target.check(dataclasses.replace(case, **{name: strides.LAYOUTS[x](getattr(case, name)) for name, x in views}))


@in_16_bits
def test_split_keys_and_heads(target):
    """With one tile of work, programs share out the keys of the forward and the query heads of the backward."""
    case = target.dense(3, 530, batch=1, heads=4, kv_heads=1, causal=True)
    variant_oracle.check(target, case, lambda sinks: {"sinks": sinks}, normal(target, 4))
    case = target.dense(20, 30, batch=1, heads=5, kv_heads=1)
    assert_identical(target.check(case), target.run(case))


def all_options(target: Target, sequences: int):
    keys = variant_oracle.integers(target, 0, 4, 200) > 0

    def settings(slopes, sinks, gains):
        return {
            "softcap": 4.0,
            "alibi_slopes": slopes,
            "sinks": sinks,
            "score_mod": lambda s, b, h, i, j: s * gains[h] + gains[(i - j) % 3],
            "mask": lambda b, h, i, j: (keys[j] | (i % 3 == h)) & ((j < 64) | (b == 0)),
            "dropout_p": 0.2,
        }

    return settings, (normal(target, sequences, 2).abs() / 50, normal(target, 2), 1 + normal(target, 3, seed=3) / 4)


@on(INTERPRETED)
def test_every_option(target):
    settings, parameters = all_options(target, 2)
    variant_oracle.check(target, target.packed([70, 9], [130, 70], tail=1, heads=2, kv_heads=1), settings, *parameters)


@on(INTERPRETED)
@pytest.mark.parametrize("shape", [(70, 90), (1, 90)], ids=str)
def test_bias_and_tensor_mask(target, shape):
    mask = variant_oracle.integers(target, 0, 3, *shape) > 0
    case = target.dense(70, 90, **ONE_HEAD)
    variant_oracle.check(target, case, lambda bias: {"bias": bias, "mask": mask}, normal(target, *shape))


@on(INTERPRETED)
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_random_expressions(target, seed):
    """The suite's own test, on a smaller case."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(variants, "uneven", lambda *_: target.dense(30, 70, batch=1, heads=2, kv_heads=1))
        variants.test_random_expressions(target, seed)


@in_16_bits
@pytest.mark.parametrize("scattered", [False, True], ids=["by-ranges", "by-evaluation"])
def test_empty_tiles_are_never_read(target, scattered):
    """They hold NaN. The kept keys lie in several words of the tile map, among full, partial and empty blocks."""
    case = forward_only(target.dense(20, 4500, **ONE_HEAD))
    key = torch.arange(4500, device=target.device)
    kept = ((key >= 2000) & (key < 2200)) | (key == 4400)
    ids = torch.where(kept, 0, 2 * (key % 2) - 1 if scattered else 1)
    read = (key // 128 >= 15) & (key // 128 <= 17) | (key // 128 == 34)
    spoiled = case.v.masked_fill(~read[:, None, None], math.nan)
    settings = {"mask": lambda b, h, i, j: ids[j] == ids[i + 2000]}
    variant_oracle.check(target, case, settings, call=lambda q, k, v: target.call(case, q, k, spoiled, **settings))


@in_16_bits
@pytest.mark.parametrize("options", [False, True], ids=["plain", "options"])
def test_jvp(target, options):
    case = target.packed([70, 9], [40, 70], tail=1, heads=2, kv_heads=1, dim_v=48, causal=True)
    settings, parameters = all_options(target, 2) if options else (dict, ())
    primals = case.q, case.k, case.v, *parameters
    tangents = tuple(normal(target, *x.shape, seed=5 + n, dtype=x.dtype) for n, x in enumerate(primals))
    torch.manual_seed(0)
    seed = variant_oracle.next_seed(target.device)

    def ours(q, k, v, *rest):
        return target.call(case, q, k, v, **settings(*rest))

    def naive(q, k, v, *rest):
        return variant_oracle.naive(case, q, k, v, **settings(*rest), seed=seed)

    def tangents_of(function, dtype=None):
        with torch.autograd.forward_ad.dual_level():
            duals = (
                torch.autograd.forward_ad.make_dual(x.to(dtype), t.to(dtype))
                for x, t in zip(primals, tangents, strict=True)
            )
            return Results(*(torch.autograd.forward_ad.unpack_dual(x).tangent for x in function(*duals)))

    results = tangents_of(ours), tangents_of(naive, torch.float64), tangents_of(naive)
    for name in ("out", "lse"):
        actual, exact, rough = (getattr(x, name) for x in results)
        oracle.assert_within_bound(f"the tangent of {name}", actual, exact, [rough], target.dtype)


def paged(case, lengths: list[int], page_size: int, dtype: torch.dtype, latent: bool, **fields) -> Problem:
    """The case's keys in shuffled pages. Unused slots hold NaN, and unused page numbers are wild."""
    batch, rows = case.k.shape[:2]
    lengths, count = torch.tensor(lengths), -(-rows // page_size)
    table = torch.randperm(batch * count, generator=torch.Generator().manual_seed(0)).view(batch, count)
    b, key = (torch.arange(rows) < lengths[:, None]).nonzero().T
    k, v = (x.new_full((batch * count, page_size, *x.shape[2:]), math.nan) for x in (case.k, case.v))
    for pool, x in ((k, case.k), (v, case.v)):
        pool[table[b, key // page_size], key % page_size] = x[b, key]
    table[torch.arange(count) * page_size >= lengths[:, None]] = 2**40
    k = k.to(dtype)
    v, keys = k[..., : v.shape[3]] if latent else v.to(dtype), Spans(lengths=lengths.to(k.device))
    return Problem(case.q, k, v, case.scale, band=Band(upper=0), keys=keys, page_table=table.to(k.device), **fields)


@in_16_bits
@pytest.mark.parametrize(("kind", "page_size"), [("plain", 1), ("fp8", 5), ("latent", 16)])
def test_pages(target, kind, page_size):
    lengths, dims = [530, 0, 67], {"dim": 576, "dim_v": 512} if kind == "latent" else {}
    case = forward_only(target.dense(2, 530, batch=3, heads=3, kv_heads=1, scale=0.06, **dims))
    dtype, scales = target.dtype, {}
    if kind == "latent":
        case.v = case.k[..., :512]
    if kind == "fp8":
        dtype = torch.float8_e4m3fn
        scales = {"k_scale": target.index([[2], [1], [-1]], FP32), "v_scale": target.index([[4]], FP32).expand(3, 1)}
    out, lse = dispatch.forward(paged(case, lengths, page_size, dtype, kind == "latent", **scales), "triton")
    if kind == "fp8":
        case.k, case.v = (
            (x.to(dtype).float() * scale[..., None, None]).to(target.dtype)
            for x, scale in zip((case.k, case.v), scales.values(), strict=True)
        )
    entries = [slice(b, b + 1) for b in range(3)]
    case.sequences = [
        oracle.Sequence((b, slice(0, 2)), (b, slice(0, n)), upper=n - 2) for b, n in zip(entries, lengths, strict=True)
    ]
    oracle.check(Results(out, lse), case)


@in_16_bits
def test_a_deterministic_sequence_ignores_its_batch(target):
    case = target.dense(1, 530, batch=5, heads=2, kv_heads=1, scale=0.1)
    batch = paged(case, [530, 1, 2, 3, 4], 16, target.dtype, latent=False, deterministic=True)
    alone = dataclasses.replace(
        batch, q=batch.q[:1], keys=Spans(lengths=batch.keys.lengths[:1]), page_table=batch.page_table[:1]
    )
    assert_identical(*(Results(*(x[:1] for x in dispatch.forward(problem, "triton"))) for problem in (batch, alone)))


@in_16_bits
def test_a_kernel_that_does_not_fit_gives_way_to_a_smaller_one(target, monkeypatch):
    from attentile.front.backends.triton import launch

    def refusing(call, kernel, plan, *args, real=launch._Call.launch, **kwargs):
        if plan.tiling.block > 16:
            raise triton.OutOfResources(2, 1, "shared memory")
        real(call, kernel, plan, *args, **kwargs)

    monkeypatch.setattr(launch._Call, "launch", refusing)
    target.check(target.dense(20, 40, **ONE_HEAD, causal=True))


@in_16_bits
def test_what_it_declines(target):
    with pytest.raises(ValueError, match="head dims from 1 to 576, and got 577"):
        target.run(target.dense(2, dim=577))
    with pytest.raises(ValueError, match=r"and got float64"):
        target.run(dataclasses.replace(target, dtype=torch.float64).dense(2))


@on(Target("triton", "cpu", FP16))
def test_explain_names_what_it_copies(target):
    test_explain.test_a_copy_is_named(target)
