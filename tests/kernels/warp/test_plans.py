"""What can be known of the `warp` kernels without a GPU: every call gets a plan that fits, and they compile well."""

import dataclasses
import itertools
import re

import pytest
import torch

from attentile.core.array import Array
from attentile.core.call import Call
from attentile.core.layout import Spans
from attentile.front import options
from attentile.front.problem import Problem
from attentile.jit import nvrtc
from attentile.kernels import warp
from attentile.kernels.cuda import source

CARDS = {"sm{}{}".format(*x): warp.Card(x, 100) for x in warp.CAPABILITIES}
cards = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)


def call(queries, keys=None, *, dim=64, dtype="float16", batch=64, group=1, backward=False, **fields):
    q, k = Array.new(dtype, batch, queries, 8 * group, dim), Array.new(dtype, batch, keys or queries, 8, dim)
    if backward:
        fields |= {"out": q, "d_out": q, "stats": Array.new("float32", batch, 8 * group, queries, 2)}
    return Call(q, k, k, 0.125, **fields)


def variant(length, learned=True, **settings):
    x = torch.zeros(64, length, 8, 8)
    problem = Problem(x, x, x, 1.0)
    options.apply(problem, **settings)
    return problem.describe().variant._replace(wanted=(0,) * learned)


def functions(call, card):
    return [x.function for x in warp.plan(call, card).launches]


@cards
def test_every_call_gets_a_plan_that_fits(card):
    capped = {"variant": variant(1, False, softcap=30.0), "dropout_p": 0.1, "seed": Array.new("int64", 1)}
    listed = {"selection": Array.new("int32", 1, 8, 1, 4), "query_block": 9999, "key_block": 16}
    sizes = [(1, 5000), (7, 7), (60, 60), (64, 9000), (256, 256), (3000, 40), (3000, 3000)]
    for dtype, dim, (queries, keys), backward, fields in itertools.product(
        ("float16", "float32")[: 1 if card.turing else 2],
        (8, 64, 96, 128, 256),
        sizes,
        (False, True),
        ({}, capped, listed),
    ):
        given = call(queries, keys, dim=dim, dtype=dtype, group=2, backward=backward, **fields)
        assert warp.declines(given, card) is None
        for launch in warp.plan(given, card).launches:
            assert card.blocks_that_fit(max(launch.geometry.shared_bytes, 1)) > 0
            assert 0 < launch.geometry.threads <= 1024


def test_all_short_lengths_share_two_forward_kernels():
    for card in (CARDS["sm80"], CARDS["sm90"]):
        assert len({warp.plan(call(length), card).launches[0].spec for length in range(1, 257)}) <= 2


def test_a_backward_whose_keys_are_one_tile_is_one_kernel():
    assert functions(call(49, backward=True), CARDS["sm90"]) == ["backward"]
    assert functions(call(500, backward=True), CARDS["sm90"]) == ["prepare", "backward", "finish"]


@pytest.mark.parametrize(
    ("shape", "summed"), [((8, 49, 49), True), ((49, 49), True), ((64, 8, 49, 49), False)], ids=str
)
def test_a_bias_that_sequences_share_is_summed_on_chip(shape, summed):
    given = call(49, backward=True, variant=variant(49, bias=torch.zeros(shape)))
    (launch,) = warp.plan(given, CARDS["sm90"]).launches
    assert launch.spec.sums == summed and (launch.geometry.blocks < 64 * 8) == summed


def test_few_queries_divide_their_keys_unless_the_bits_must_repeat():
    assert functions(call(1, 30000, batch=1), CARDS["sm80"]) == ["forward", "merge"]
    assert functions(call(1, 30000, batch=1, deterministic=True), CARDS["sm80"]) == ["forward"]


@pytest.mark.parametrize(
    ("given", "leads_on"),
    [
        (call(49), "75 80 86 89 90 100 120"),
        (call(49, backward=True), "75 80 86 89 90 100 120"),
        (call(128), "75 80 86 89 120"),
        (call(197), "75 80 86 89 90 120"),
        (call(197, backward=True), "75 80 86 89 120"),
        (call(1, 200), "75 80 86 89 120"),
        (call(4096), "75 80 86 89 120"),
        (call(4096, dtype="float32"), "75 80 86 89 90 100 120"),
        (dataclasses.replace(call(49), scale=-1.0), "75 80 86 89 90 120"),
    ],
)
def test_where_the_family_goes_first(given, leads_on):
    assert [name[2:] for name, card in CARDS.items() if warp.leads(given, card)] == leads_on.split()


def test_a_packed_batch_counts_by_its_mean_length():
    spans = Spans(Array.new("int32", 101))
    assert warp.leads(dataclasses.replace(call(3000, batch=1), queries=spans, keys=spans), CARDS["sm90"])


def test_what_a_t4_and_older_cards_decline():
    assert "float16 on this card, and got bfloat16" in warp.declines(call(9, dtype="bfloat16"), CARDS["sm75"])
    assert "7.5 or newer" in warp.declines(call(9), warp.Card((7, 0), 80))


# The kernels with the fewest registers to spare, and one of each other kind. Cards share the rest out among them.
TIGHT = [call(4096, dim=128), call(4096, dim=128, backward=True)]
OTHERS = [call(4096), call(49, backward=True), call(1, 9000, dim=128), call(197), call(4096, backward=True)]


@pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")
@pytest.mark.slow
@pytest.mark.parametrize("place", range(len(CARDS)), ids=CARDS)
def test_kernels_compile_without_spills(place):
    card = [*CARDS.values()][place]
    for given in (*TIGHT, OTHERS[(place + 4) % len(OTHERS)]):
        spec = warp.plan(given, card).launches[0].spec
        _, report = nvrtc.build("test", source.text(spec), source.target_of(card.capability))
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}, (spec, report)
        assert not re.search(r"serialized|warning", report), report
