"""A Selection equals the dense mask that it stands for, and reads no key that nobody chose."""

import dataclasses
import itertools
import random

import paged_harness
import pytest
import torch
from harness import (
    CPU,
    CPU_BF16,
    CPU_FP16,
    TILED,
    TILED_CUDA,
    WARP,
    WARP_FP16,
    WARP_FP32,
    Target,
    assert_identical,
    capture,
    on,
    params,
)
from selections import check, draw_lists, draw_packed, packed_poison, spell_out
from variant_oracle import normal

from attentile import Selection
from attentile.front.backends.tiled import gathering

TILED_GPU_BF16 = Target("tiled", "cuda", torch.bfloat16)
# Each build of a CPU kernel takes seconds, so 16 bits get the cases without functions.
everywhere = on(CPU, TILED, TILED_CUDA, WARP_FP32)
in_every_type = on(CPU, CPU_BF16, TILED, TILED_CUDA, TILED_GPU_BF16, WARP)


@pytest.fixture(autouse=True)
def _several_tiles(monkeypatch):
    for name, value in {"CPU_NUMBERS": 1 << 17, "GPU_NUMBERS": 1 << 17, "BLOCK": 96, "TILE": 80}.items():
        monkeypatch.setattr(gathering, name, value)


def sizes(draw):
    heads, kv_heads = draw.choice(((1, 1), (4, 1), (6, 2), (3, 3), (20, 1), (70, 2)))
    dim, dim_v = draw.choice(((64, 64), (32, 16), (24, 90), (7, 5)))
    band = {"causal": draw.random() < 0.5, "window": draw.choice((None, None, (40, 9), (0, 0), (None, 3)))}
    return {"heads": heads, "kv_heads": kv_heads, "dim": dim, "dim_v": dim_v, **band}


def length_of_lists(draw, key_block):
    return draw.choice((0, 1, 7, 90, 200) if key_block < 8 else (1, 2, 5))


def as_given(draw, indices, target):
    """In either type, and sometimes with gaps in memory."""
    indices = indices.to(target.device, draw.choice((torch.int32, torch.int64)))
    return indices.mT.contiguous().mT if draw.random() < 0.3 else indices


def dense(target, seed):
    draw = random.Random(seed)
    fields, batch = sizes(draw), draw.choice((1, 2))
    lq, lk = draw.choice((1, 5, 33) if fields["heads"] > 8 else (1, 70, 131, 190)), draw.choice((1, 64, 150, 333))
    case = target.dense(lq, lk, batch=batch, seed=seed, **fields)
    blocks = {"query_block": draw.choice((1, 1, 3, 16, 64, 81, 500)), "key_block": draw.choice((1, 1, 5, 64, 100, 999))}
    list_heads, length = (
        draw.choice((1, fields["kv_heads"], fields["heads"])),
        length_of_lists(draw, blocks["key_block"]),
    )
    limits = [-(-lk // blocks["key_block"])] * -(-lq // blocks["query_block"])
    indices = torch.stack([draw_lists(draw, list_heads, limits, length) for _ in range(draw.choice((1, batch)))])
    kept = spell_out(indices, fields["heads"], lq, lk, **blocks).to(target.device).expand(batch, -1, -1, -1)
    return case, Selection(as_given(draw, indices, target), **blocks), kept


@in_every_type
@pytest.mark.parametrize("seeds", [range(x, x + 10) for x in range(0, 40, 10)], ids=str)
def test_dense(target, seeds):
    for seed in seeds:
        check(target, *dense(target, seed))


@on(CPU_FP16)
@pytest.mark.slow
def test_float16(target):
    for seed in range(20):
        check(target, *dense(target, seed))


@everywhere
@pytest.mark.parametrize("seed", range(100, 116))
def test_beside_every_option(target, seed):
    case, selection, kept = dense(target, seed)
    (batch, lq, heads, _), lk = case.q.shape, case.k.shape[1]

    def options(sinks, slopes, bias, table):
        score = {"score_mod": lambda s, b, h, i, j: s * 0.9 + table[i - j + lk], "alibi_slopes": slopes, "bias": bias}
        return {"sinks": sinks, "softcap": 4.0, "dropout_p": 0.3 * (seed % 2), "deterministic": seed % 3 == 0, **score}

    shapes = (heads,), (heads,), (batch, heads, lq, lk), (lq + lk,)
    parameters = [normal(target, *shape, seed=n) * 0.1 for n, shape in enumerate(shapes)]
    check(target, case, selection, kept, *parameters, options=options, also=lambda b, h, i, j: (i + j + h + b) % 5 != 0)


def packed_lists(draw, fields, queries, ends, tail):
    """The Selection's arguments, and its table."""
    key_block, heads = draw.choice((1, 1, 5, 64)), fields["heads"]
    list_heads, length = draw.choice((1, fields["kv_heads"], heads)), length_of_lists(draw, key_block)
    indices, table = draw_packed(draw, heads, queries, ends, tail, length, list_heads, key_block)
    return indices, key_block, table


@in_every_type
@pytest.mark.parametrize("seed", range(12))
def test_packed(target, seed):
    draw = random.Random(seed)
    fields, tail = sizes(draw), draw.choice((0, 3))
    queries, keys = [9, *(draw.choice((0, 1, 30)) for _ in range(3))], [draw.choice((0, 1, 64, 170)) for _ in range(4)]
    case = target.packed(queries, keys, tail=tail, seed=seed, **fields)
    indices, key_block, table = packed_lists(draw, fields, queries, keys, tail)
    selection = Selection(as_given(draw, indices, target), key_block=key_block)
    sinks, nan = normal(target, fields["heads"]), packed_poison(table, [0] * 4, keys, case.k)
    check(target, case, selection, table.to(target.device), sinks, options=lambda x: {"sinks": x}, nan=nan)


@pytest.mark.parametrize(
    "target",
    [
        *params(WARP, WARP_FP16, dataclasses.replace(WARP, card=(8, 9))),
        pytest.param(Target("warp", "cpu", torch.bfloat16, (9, 0)), id="model", marks=pytest.mark.slow),
    ],
    indirect=True,
)
def test_blocks_for_each_query(target):
    """As in NSA and MoBA, for which a GPU gathers each block's queries, 2,048 rows at a time."""
    fields = (
        {"heads": 6, "kv_heads": 1, "dim": 128, "dim_v": 80}
        if target.card
        else {"heads": 32, "kv_heads": 2, "dim": 128}
    )
    for seed in range(2 if target.modelled else 6):
        draw, key_block = random.Random(seed), 64 * (1 + seed // 2 % 2)
        band = {"causal": seed % 3 == 0, "window": (100, 9) if seed == 4 else None}
        list_heads = fields["heads"] if seed > 3 else fields["kv_heads"]
        queries, keys, tail = [40, 0, 30], [150, 9, 200], 2 if target.modelled else 0
        queries[0] += 0 if target.modelled else 2000
        case = target.packed(queries, keys, tail=tail, seed=seed, **fields, **band)
        indices, table = draw_packed(draw, fields["heads"], queries, keys, tail, 2, list_heads, key_block)
        selection, nan = (
            Selection(indices.to(target.device), key_block=key_block),
            packed_poison(table, [0] * 3, keys, case.k),
        )
        check(target, case, selection, table.to(target.device), nan=nan)
        if target.modelled:
            continue
        case, indices = target.dense(2100, 300, seed=seed, **fields, **band), draw_lists(draw, 1, [3] * 2100, 2)[None]
        kept = spell_out(indices, fields["heads"], 2100, 300, 1, key_block).to(target.device).expand(2, -1, -1, -1)
        check(target, case, Selection(indices.to(target.device), key_block=key_block), kept)


def check_paged(target, seed, fp8=False, functions=False):
    draw = random.Random(seed)
    fields, same = sizes(draw), draw.choice((None, 1, 3))
    band = {name: fields.pop(name) for name in ("causal", "window")}
    if target.backend == "warp":  # which reads pages 16 bytes at a time
        fields |= {name: fields[name] + -fields[name] % 16 for name in ("dim", "dim_v")}
    queries, keys = (
        [same or draw.choice((1, 2, 20)) for _ in range(3)],
        [draw.choice((0, 21, 64, 170)) for _ in range(3)],
    )
    firsts, tail = [draw.choice((0, 7, 128)) * (seed % 2) for _ in keys], 0 if same else 2
    call = paged_harness.paged(target, same or queries, keys, draw.choice((1, 16, 24)), fp8=fp8, tail=tail, **fields)
    indices, key_block, table = packed_lists(
        draw, fields, queries, [x + n for x, n in zip(firsts, keys, strict=True)], tail
    )
    if not fp8:
        nan = packed_poison(table, firsts, keys, call.case.k)
        poisoned = dataclasses.replace(call.case, k=call.case.k + nan, v=call.case.v + nan)
        scattered = paged_harness.scatter(target, poisoned, call.k_pages.shape[1], dense=call.dense)
        call = dataclasses.replace(scattered, case=call.case)
    indices = indices.unflatten(1, (3, same)).transpose(0, 1) if same else indices
    selection, table = Selection(as_given(draw, indices, target), key_block=key_block), table.to(target.device)
    origins = target.index([x + lk - lq for x, lk, lq in zip(firsts, keys, queries, strict=True)])
    options = band | ({"evicted": target.index(firsts)} if seed % 2 else {})
    options |= {"k_scale": normal(target, 3, fields["kv_heads"]).float() * 0.1, "v_scale": 0.125} if fp8 else {}
    options |= {"score_mod": lambda s, b, h, i, j: s + (i - 2 * j + b) % 3, "softcap": 5.0} if functions else {}
    results = call.run(mask=selection, **options)
    paged_harness.verify(results, call.case, mask=lambda b, h, i, j: table[b, h, i - origins[b], j], **options)


@in_every_type
@pytest.mark.parametrize("seeds", [range(10), range(10, 20)], ids=str)
def test_paged(target, seeds):
    for seed in seeds:
        check_paged(target, seed)


@everywhere
def test_functions_get_positions_in_pages(target):
    for seed in range(6):
        check_paged(target, seed, functions=True)


@on(CPU_BF16, TILED, TILED_GPU_BF16, WARP)
def test_fp8_pages(target):
    for seed in range(6):
        check_paged(target, seed, fp8=True)


@in_every_type
@pytest.mark.parametrize("query_block", [1, 32])
def test_the_order_of_a_list_and_its_repeats_change_no_bit(target, query_block):
    case, generator = target.dense(64, 5000, batch=1, causal=True), torch.Generator().manual_seed(0)
    indices = torch.rand(1, 2, 64 // query_block, 5000, generator=generator).topk(70).indices.to(target.device)
    padded = torch.cat([indices, torch.full_like(indices, -1)], 3)
    shuffled = torch.cat([indices, indices], 3)[..., torch.randperm(140, generator=generator)]
    selections = [Selection(x, query_block=query_block) for x in (padded, shuffled)]
    assert_identical(*(target.run(case, mask=x, deterministic=True) for x in selections))
    check(target, case, selections[1], spell_out(indices, 4, 64, 5000, query_block))


@in_every_type
def test_latent_heads_and_short_lists_over_many_keys(target):
    case = target.dense(3, 9000, batch=1, heads=128, kv_heads=1, dim=8, causal=True)
    indices = target.index([[[[8997, 0, 4096, 4095, 63], [8999, 8998, 64, 8191, 8192], [8999, -1, 8999, 5000, 1]]]])
    check(target, case, Selection(indices), spell_out(indices, 128, 3, 9000))
    if target.backend == "warp":  # which stops at head dim 256
        return
    case = target.dense(3, 70, batch=1, heads=128, kv_heads=1, dim=576, dim_v=512)
    check(target, case, Selection(indices % 70), spell_out(indices % 70, 128, 3, 70))


@on(CPU, WARP)
def test_lists_that_leap_over_long_stretches_of_keys(target):
    """A GPU sorts them 32,768 keys at a time."""
    case = target.dense(2, 140_000, batch=1, heads=1, kv_heads=1, dim=8)
    indices = target.index([[[[139_999, 32_768, 5, 32_767, 100_000, 5], [70_000, -1, 102_767, 102_768, 70_031, 0]]]])
    check(target, case, Selection(indices), spell_out(indices, 1, 2, 140_000))


@on(CPU, CPU_BF16)
@pytest.mark.parametrize("query_block", [1, 16])
def test_threads(target, query_block):
    """Each thread has copies of dK and dV. A deterministic call has the same ones on any number of threads."""
    case, before = target.dense(600, 200, batch=1, heads=4, kv_heads=1, dim=32), torch.get_num_threads()
    indices = torch.randint(200, (1, 1, -(-600 // query_block), 100), generator=torch.Generator().manual_seed(0))
    selection, results = Selection(indices, query_block=query_block), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(target.run(case, mask=selection, deterministic=True))
        once = check(target, case, selection, spell_out(indices, 4, 600, 200, query_block))[0]
        assert_identical(once, target.run(case, mask=selection))
    finally:
        torch.set_num_threads(before)
    assert_identical(*results)


@everywhere
@pytest.mark.parametrize("query_block", [1, 32])
def test_huge_scores_cancel_in_the_backward(target, query_block):
    case = target.dense(64, 100, batch=1, scale=1e6)
    indices = torch.randint(100, (1, 1, 64 // query_block, 30), generator=torch.Generator().manual_seed(0))
    results = target.run(case, mask=Selection(indices.to(target.device), query_block=query_block))
    # Each row gives all its weight to one key.
    dv, expected = results.dv.double(), case.d_out.double().sum(1).unflatten(1, (2, 2)).sum(2)
    rounding = torch.finfo(target.dtype).eps / 2 * dv.abs().sum(1)  # of dv itself, which on a T4 is float16
    assert ((dv.sum(1) - expected).abs() <= 1e-3 * (1 + expected.abs()) + rounding * (target.dtype.itemsize == 2)).all()


@on(CPU, TILED)
@pytest.mark.parametrize(("dtype", "value"), [(torch.int32, 13), (torch.int32, -2), (torch.int64, 2**32 + 1)])
@pytest.mark.parametrize("query_block", [1, 32])
def test_a_bad_value_raises_even_where_the_band_hides_it(target, dtype, value, query_block):
    case, indices = target.dense(100, causal=True), torch.zeros(2, 2, -(-100 // query_block), 3, dtype=dtype)
    selection = Selection(indices, query_block=query_block, key_block=8)
    for _ in range(2):  # a call that was seen before is checked too
        target.run(case, mask=selection)
    indices[1, 0, 1, 2] = value
    words = rf"indices\[1, 0, 1, 2\] is {value}, but must be from -1 to 12: sequence 1 has 13 blocks of 8 keys"
    with pytest.raises(ValueError, match=words):
        target.run(case, mask=selection)


@on(CPU, TILED)
def test_each_sequence_has_its_own_range(target):
    case, indices = target.packed([2, 3], [9, 4]), torch.tensor([[[8], [0], [3], [4], [0]]])
    with pytest.raises(ValueError, match=r"indices\[0, 3, 0\] is 4, but must be from -1 to 3: sequence 1 has 4 keys"):
        target.run(case, mask=Selection(indices))
    case.cu_k[1] = 20
    with pytest.raises(ValueError, match="cu_seqlens_k must not decrease"):
        target.run(case, mask=Selection(indices))


@everywhere
def test_a_function_is_checked_only_at_the_keys_chosen(target, monkeypatch):
    monkeypatch.setenv("ATTENTILE_CHECK", "1")
    case, short, indices = target.dense(20), target.index([1] * 10).bool(), target.index([[[[3, 9]] * 20] * 4] * 2)
    target.run(case, mask=Selection(indices) & (lambda b, h, i, j: short[j]))
    indices[1, 3, 5, 0] = 10
    with pytest.raises(IndexError, match="reads index 10"):
        target.run(case, mask=Selection(indices) & (lambda b, h, i, j: short[j]))


@on(TILED_CUDA, WARP)
def test_a_gpu_never_waits_and_reports_a_bad_value_later(target, faults_wait):
    case = target.packed([30, 50], [70, 40], causal=True)
    selection = Selection(target.index([[[39, 0, -1]] * 80] * 2))
    sound = target.run(case, mask=selection, deterministic=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for deterministic in (False, True):
            target.run(case, mask=selection, deterministic=deterministic)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph, results = capture(lambda: target.run(case, mask=selection, deterministic=True))
    graph.replay()
    assert_identical(results, sound)
    selection.indices[1, 33, 2] = 40
    graph.replay()
    faults_wait(ValueError, "a Selection's indices had a value out of range for row 33")
    assert results.out.isnan().any(2).nonzero().tolist() == [[33, 2], [33, 3]]


@on(TILED)
@pytest.mark.parametrize(("layout", "query_block"), [("dense", 1), ("dense", 2), ("packed", 1)])
def test_higher_orders_and_forward_mode(target, layout, query_block):
    fields = {"heads": 2, "kv_heads": 1, "dim": 2, "causal": True}
    case = target.dense(3, 4, batch=1, **fields) if layout == "dense" else target.packed([2], [3], tail=1, **fields)
    lists = torch.tensor([[[0, 1, 0], [-1, 2, 1], [-1, -1, -1]], [[1, -1, 0], [2, 0, 1], [2, 2, 0]]])
    selection = Selection(lists[None, :, ::query_block] if layout == "dense" else lists, query_block=query_block)

    def function(q, k, v, sinks, table):
        return target.call(case, q, k, v, mask=selection, sinks=sinks, score_mod=lambda s, b, h, i, j: s * table[j])[0]

    leaves = [x.requires_grad_() for x in (case.q, case.k, case.v, normal(target, 2), normal(target, 4))]
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@everywhere
def test_no_queries_no_keys_and_no_batch(target):
    for batch, lq, lk in itertools.product((0, 1), (0, 2), (0, 2)):
        case = target.dense(lq, lk, batch=batch)
        selection = Selection(torch.full((1, 1, lq, 2), -1, device=target.device))
        sinks = normal(target, 4)
        results = target.run(case, mask=selection, sinks=sinks)
        assert not any(x.any() for x in (results.out, *results[2:]))
        torch.testing.assert_close(results.lse, sinks[:, None].expand(batch, 4, lq))
