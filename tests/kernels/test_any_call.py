"""Whatever call a CUDA family accepts, it plans launches that a driver would take. It needs no GPU."""

import functools
import random

import pytest
import torch

from attentile.core.array import FP8, Array
from attentile.core.band import OPEN, Band
from attentile.core.call import Call
from attentile.core.layout import Spans
from attentile.core.plan import Descriptor
from attentile.front import options
from attentile.front.problem import Problem
from attentile.kernels import hopper, warp

LENGTHS = (1, 2, 3, 7, 16, 17, 33, 49, 64, 65, 77, 127, 128, 129, 192, 257, 512, 1000, 4096, 33000, 131072, 1 << 20)
DIMS = (1, 8, 19, 32, 40, 64, 64, 64, 80, 96, 128, 128, 128, 192, 256, 256, 264, 512)
FUNCTIONS = ("softcap", "alibi", "mask", "bias")


@functools.cache
def variant(kind, batch, heads, queries, keys, dtype):
    q, k = (torch.empty(1).expand(batch, rows, heads, 8) for rows in (queries, keys))
    given = {
        "softcap": lambda: {"softcap": 30.0},
        "alibi": lambda: {"alibi_slopes": torch.ones(heads)},
        "mask": lambda: {"mask": lambda b, h, i, j: i // 100 == j // 100},
        "bias": lambda: {"bias": torch.empty(1, heads, queries, keys, dtype=getattr(torch, dtype))},
    }[kind]()
    problem = Problem(q, k, k, 1.0)
    options.apply(problem, **given)
    return problem.describe().variant


def draw(seed: int) -> Call:
    rng = random.Random(seed)

    def sometimes(chance=0.15):
        return rng.random() < chance

    def array(dtype, entries, rows, heads, dim):
        if sometimes():  # heads first, as transformers has them
            return Array(dtype, (entries, rows, heads, dim), (heads * rows * dim, dim, rows * dim, 1))
        if sometimes(0.05):  # one entry, expanded
            return Array(dtype, (entries, rows, heads, dim), (0, heads * dim, dim, 1))
        return Array.new(dtype, entries, rows, heads, dim)._replace(aligned=not sometimes(0.03))

    dtype, layout = rng.choice(("bfloat16",) * 4 + ("float16", "float32")), rng.choice(("dense", "packed", "paged"))
    batch, kv_heads, group = (rng.choice(x) for x in ((1, 1, 2, 5, 64, 3000), (1, 2, 3, 8, 96), (1, 1, 2, 7, 8, 128)))
    heads, dim, queries = kv_heads * group, rng.choice(DIMS), rng.choice(LENGTHS)
    dim_v, keys = rng.choice(DIMS) if sometimes() else dim, rng.choice(LENGTHS) if sometimes(0.5) else queries
    of_q, of_k, key_type, fields = (batch, queries), (batch, keys), dtype, {}
    offsets, lengths = Spans(Array.new("int32", batch + 1)), Spans(lengths=Array.new("int32", batch))
    if layout == "packed" or (layout == "paged" and sometimes(0.5)):
        of_q, fields["queries"] = (1, queries), offsets
    if layout == "packed":
        of_k, fields["keys"] = (1, keys), offsets
    elif layout == "paged":
        of_k, key_type = (rng.choice((1, 999)), rng.choice((1, 5, 16, 16, 48, 256))), FP8 if sometimes() else dtype
        fields |= {"keys": lengths, "page_table": Array.new("int32", batch, -(-keys // of_k[1]))}
        fields["shared_prefixes"] = sometimes(0.3)
    elif sometimes():
        fields["keys"] = lengths
    q, k, v = (
        array(dtype, *of_q, heads, dim),
        array(key_type, *of_k, kv_heads, dim),
        array(key_type, *of_k, kv_heads, dim_v),
    )
    band = rng.choice((OPEN, OPEN, Band(upper=0), Band(upper=0), Band(-127, 0), Band(0, 0), Band(-5000, 5000)))
    backward = layout != "paged" and sometimes(0.5)
    if sometimes(0.3):
        kind = rng.choice(FUNCTIONS[: 3 + (layout == "dense" and heads * queries * keys < 1 << 28)])
        fields["variant"] = variant(kind, batch, heads, queries, keys, dtype)
        if backward and kind in ("alibi", "bias") and sometimes(0.5):
            fields["variant"] = fields["variant"]._replace(wanted=(0,))
    if sometimes():
        fields |= {"dropout_p": 0.1, "seed": Array.new("int64", 1)}
    if backward:
        out = Array.new(dtype, *of_q, heads, dim_v)
        fields |= {"out": out, "d_out": out, "stats": Array.new("float32", of_q[0], heads, of_q[1], 2)}
    if sometimes() and "queries" not in fields:
        rows, columns = rng.choice(((1, 1), (1, 64), (64, 64), (128, 256), (7, 5)))
        lists = Array.new("int32", 1, rng.choice((1, kv_heads, heads)), -(-queries // rows), rng.choice((0, 3, 40)))
        fields |= {"selection": lists, "query_block": rows, "key_block": columns}
    fields |= {"deterministic": sometimes(), "spare_multiprocessors": 8 * sometimes(0.05)}
    return Call(q, k, v, rng.choice((0.1,) * 8 + (0.0, -0.1)), band, **fields)


def check(call, plan):
    known = {*call.arrays(), *(x.name for x in plan.before), "mailbox", "code", "counters", "self"}
    assert plan.names <= known
    # Rows are filled up to whole vectors and tiles, in float32. Each sequence may begin a tile of its own.
    dim = max(call.q.shape[3] + call.v.shape[3], 128)
    query_rows, key_rows = (call.q.size // call.q.shape[3], call.k.size // call.k.shape[3])
    rows = query_rows + key_rows + 16 * call.batch * call.q.shape[2]
    assert size_of(x.array for x in plan.before) <= (512 << 20) + 32 * dim * rows + 2 * size_of(call.captured)
    for launch in plan.launches:
        blocks, threads, *_ = launch.geometry
        assert 0 < blocks < 1 << 31 and 0 < threads <= 1024, launch.function
        for _, hole in launch.arguments.holes:
            if isinstance(hole, Descriptor):  # the limits of cuTensorMapEncodeTiled
                assert all(0 < size <= 1 << 32 for size in hole.sizes) and all(0 < size <= 256 for size in hole.box)
                assert all(0 <= step < 1 << 40 and step % 16 == 0 for step in hole.byte_strides)


def size_of(arrays):
    return sum(x.size * x.itemsize for x in arrays)


def plans(seed):
    """Of the call with this seed, by each family that takes it, unless no card could hold it."""
    call, rng = draw(seed), random.Random(seed)
    if size_of(call.arrays().values()) > 64 << 30:
        return
    multiprocessors = rng.choice((132, 132, 114, 16))
    if hopper.declines(call) is None:
        yield call, hopper.plan(call, hopper.Gpu(multiprocessors)), (9, 0)
    card = warp.Card(rng.choice(warp.CAPABILITIES), multiprocessors)
    if warp.declines(call, card) is None:
        yield call, warp.plan(call, card), card.capability


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_any_call(first):
    for seed in range(first, first + 100):
        for call, plan, _ in plans(seed):
            check(call, plan)


def grouped_backward(queries, keys, heads, batch=1, **fields):
    q, k = Array.new("float16", batch, queries, heads, 64), Array.new("float16", batch, keys, 1, 64)
    return Call(q, k, k, 0.1, out=q, d_out=q, stats=Array.new("float32", batch, heads, queries, 2), **fields)


def test_a_group_may_have_more_heads_than_the_card_holds_blocks():
    """Falcon-7B has 71, and a T4 has 40 multiprocessors."""
    call = grouped_backward(2048, 2048, 71, batch=16, band=Band(upper=0))
    check(call, warp.plan(call, warp.Card((7, 5), 40)))


@pytest.mark.parametrize("reason", ["deterministic", "a prime group", "a shared bias"])
def test_few_queries_do_not_cost_a_copy_of_many_keys_for_each_head(reason):
    call = {
        "deterministic": lambda: grouped_backward(16, 1 << 17, 64, deterministic=True),
        "a prime group": lambda: grouped_backward(16, 20000, 71),
        "a shared bias": lambda: grouped_backward(
            16, 256, 64, batch=512, variant=variant("bias", 512, 64, 16, 256, "float16")._replace(wanted=(0,))
        ),
    }[reason]()
    for plan in (hopper.plan(call, hopper.Gpu(132)), warp.plan(call, warp.Card((8, 0), 108))):
        assert size_of(x.array for x in plan.before if x.name == "scratch") <= 512 << 20
