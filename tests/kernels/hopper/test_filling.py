"""How the Hopper planner fills the card. It needs no GPU."""

import dataclasses

import pytest

from attentile.core.array import Array
from attentile.core.band import Band
from attentile.core.call import Call
from attentile.core.layout import Spans
from attentile.kernels import hopper


def call(queries, keys=None, *, batch=1, heads=32, kv_heads=8, dim=128, **fields):
    q, k = (
        Array.new("bfloat16", batch, queries, heads, dim),
        Array.new("bfloat16", batch, keys or queries, kv_heads, dim),
    )
    return Call(q, k, k, 0.1, Band(upper=0), **fields)


def paged(queries, keys, *, batch, **fields):
    pages, lengths = Array.new("bfloat16", 9999, 16, 8, 128), Spans(lengths=Array.new("int32", batch))
    table = Array.new("int32", batch, keys // 16)
    return dataclasses.replace(call(queries, batch=batch, **fields), k=pages, v=pages, keys=lengths, page_table=table)


def launches(call):
    return hopper.plan(call, hopper.Gpu(132)).launches


def functions(call):
    return [x.function for x in launches(call)]


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (8, 1), (28, 4), (4, 4)])
def test_any_count_of_queries_over_many_keys_fills_the_card(heads, kv_heads):
    for queries in (*range(1, 140, 3), *range(140, 2100, 97)):
        assert launches(call(queries, 32768, heads=heads, kv_heads=kv_heads))[0].geometry.blocks >= 100, queries


def test_a_full_card_keeps_its_tiles_whole():
    (launch,) = launches(call(8192, batch=2))
    assert (launch.spec.cut, launch.spec.fan, launch.spec.groups) == (False, 1, 2)


def test_a_short_prompt_gets_small_tiles_and_needs_no_counter():
    plan = hopper.plan(call(256), hopper.Gpu(132))
    assert [x.spec.groups for x in plan.launches] == [1] and "counters" not in plan.names


def test_no_keys_are_divided_where_the_bits_must_repeat():
    assert functions(call(128, 32768)) == ["forward", "merge"]
    assert functions(call(128, 32768, deterministic=True)) == ["forward"]


def test_a_paged_sequence_gets_the_same_kernel_in_any_batch():
    shapes = (40, 256, 1), (40, 65536, 3), (4096, 4096, 16)
    assert len({launches(paged(lq, lk, batch=batch, deterministic=True))[0].spec for lq, lk, batch in shapes}) == 1


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_all_prompts_share_a_few_forward_kernels(dim):
    assert len({launches(call(int(1.5**n), dim=dim))[0].spec for n in range(8, 32)}) <= 4


def test_the_cuts_take_little_memory():
    for queries in (17, 128, 600, 5000):
        plan = hopper.plan(paged(queries, 1 << 20, batch=2), hopper.Gpu(132))
        assert sum(x.array.size * 4 for x in plan.before if x.name == "cuts") <= 64 << 20


def test_shared_prefixes_get_a_pass_of_their_own_only_when_asked():
    assert functions(paged(1, 4096, batch=64)) == ["decode", "merge"]
    asked = paged(1, 4096, batch=64, shared_prefixes=True)
    assert functions(asked) == ["compare", "group", "forward", "merge", "decode", "merge"]
    for change in ({"deterministic": True}, {"band": Band(-100, 0)}):
        assert functions(dataclasses.replace(asked, **change)) == ["decode", "merge"]


def test_wide_heads_are_declined_only_in_fp8():
    assert hopper.declines(call(99, dim=512)) is None
    assert "from 1 to 256 in FP8" in hopper.declines(call(99, dim=512, quantize=True))
    assert "from 1 to 512" in hopper.declines(call(99, dim=520))


@pytest.mark.parametrize(("queries", "keys"), [(1, 4096), (128, 128)], ids=["decode", "forward"])
def test_blocks_that_would_share_a_multiprocessor_leave_the_spare_ones_free(queries, keys):
    given = call(queries, keys, batch=64, dim=64)
    assert launches(given)[0].geometry.blocks > 132
    grid = launches(dataclasses.replace(given, spare_multiprocessors=8))[0].geometry
    assert grid.blocks <= 124 and grid.shared_bytes > 200_000


@pytest.mark.parametrize("shared_prefixes", [False, True])
def test_a_padded_batch_may_have_fewer_queries_than_sequences(shared_prefixes):
    padded = paged(1, 4096, batch=64, shared_prefixes=shared_prefixes)
    q, offsets = Array.new("bfloat16", 1, 20, 32, 128), Spans(Array.new("int32", 65))
    assert functions(dataclasses.replace(padded, q=q, queries=offsets)).count("forward") == 1 + shared_prefixes


@pytest.mark.parametrize(
    ("queries", "count", "deterministic", "function"),
    [
        (4096, 2048, False, "token_forward"),
        (64, 2048, False, "token_forward"),
        (1, 256, False, "token_forward"),
        (1, 2048, False, "decode"),
        (67, 16384, False, "decode"),
        (1, 2048, True, "token_forward"),
    ],
)
def test_lists_of_tokens_are_cut_only_where_that_pays(queries, count, deterministic, function):
    lists = Array.new("int32", 1, 1, queries, count)
    fields = {"selection": lists, "latent": True, "deterministic": deterministic}
    dense = call(queries, 32768, heads=128, kv_heads=1, dim=576, **fields)
    assert functions(dataclasses.replace(dense, v=dense.k._replace(shape=(1, 32768, 1, 512))))[1] == function
