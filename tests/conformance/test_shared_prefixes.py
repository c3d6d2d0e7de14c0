"""`shared_prefixes=True` gives the same results as without, whatever the sequences really share."""

import itertools
import random

import pytest
import torch
from harness import CPU, HOPPER_FP16, HOPPER_FREE, WARP, capture, on
from paged_harness import scatter, verify
from variant_oracle import normal

import attentile

on_hopper = on(HOPPER_FREE, HOPPER_FP16)


def family(target, queries, lengths, shared, page_size=16, **sizes):
    """Sequence `b` has the first `shared[b]` keys of the one before it, and the pages that those fill."""
    dense = isinstance(queries, int)
    case = target.packed([queries] * len(lengths) if dense else queries, lengths, **sizes)
    for (before, start), count in zip(itertools.pairwise(case.cu_k.tolist()), shared[1:], strict=False):
        for x in (case.k, case.v):
            x[start : start + count] = x[before : before + count]
    return case, lambda: _with_shared_pages(scatter(target, case, page_size, dense=dense), shared, page_size)


def _with_shared_pages(call, shared, page_size):
    for b, count in enumerate(shared[1:], 1):
        call.table[b, : count // page_size] = call.table[b - 1, : count // page_size]
    return call


def check(call, **options):
    verify(call.run(shared_prefixes=True, **options), call.case, **options)


@on(HOPPER_FREE, HOPPER_FP16, WARP, CPU)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_groups_of_every_kind(target, causal):
    """Nested, wholly equal, too short to share, and broken up by a prefill and by a sequence without queries."""
    queries = [1, 1, 3, 1, 1, 70, 1, 2, 0, 1, 1, 4, 4, 1]
    lengths = [900, 700, 1500, 1400, 1290, 800, 640, 640, 640, 650, 100, 512, 512, 0]
    shared = [0, 200, 200, 1290, 1290, 700, 600, 640, 640, 640, 100, 0, 512, 0]
    check(family(target, queries, lengths, shared, heads=8)[1](), causal=causal, sinks=normal(target, 8))


@on_hopper
@pytest.mark.parametrize("seed", range(4))
def test_random_batches(target, seed):
    draw = random.Random(seed)
    lengths = [draw.randrange(300, 1200) for _ in range(draw.choice([2, 33, 70]))]
    shared = [0, *(draw.choice([0, 256, 256, 256, min(x)]) for x in itertools.pairwise(lengths))]
    sizes = {"heads": draw.choice([2, 8]), "page_size": draw.choice([16, 48, 256])}
    check(family(target, draw.choice([1, 3]), lengths, shared, **sizes)[1](), causal=True)


@on(HOPPER_FREE)
@pytest.mark.parametrize("level", [-300, 40, 300])
def test_a_long_prefix_whose_scores_are_far_from_the_rest(target, level):
    case, make = family(target, 1, [9100] * 3, [0, 9000, 9000], dim=128)
    case.q[..., 0] = 12
    case.k.unflatten(0, (3, 9100))[:, :4000, :, 0] = level
    check(make(), causal=True)


@on(HOPPER_FREE)
def test_a_prefix_is_read_for_its_group(target):
    call = family(target, 1, [700] * 4, [0, 512, 512, 512])[1]()
    with attentile.explain() as report:
        call.run(shared_prefixes=True)
    assert "compare, group, forward" in str(report)


@on(HOPPER_FREE)
@pytest.mark.parametrize("options", [{"window": (300, 0)}, {"softcap": 5.0}, {"scale": -0.1}], ids=str)
def test_options_under_which_each_sequence_reads_its_own(target, options):
    check(family(target, 1, [700, 900, 640], [0, 640, 640])[1](), **options)


@on(HOPPER_FREE)
def test_each_replay_finds_its_own_groups(target):
    call = family(target, 1, [700] * 5, [0, 512, 512, 512, 512])[1]()

    def attend(**options):
        return attentile.attention_paged(*call.arguments, backend="hopper", **options)

    attend(shared_prefixes=True)
    graph, out = capture(lambda: attend(shared_prefixes=True))
    for b, place in ((4, 40), (2, 0), (1, 20)):
        call.table[b, place] = call.table[b, place + 1]
        graph.replay()
        torch.testing.assert_close(out, attend(), atol=4e-3, rtol=2e-2)


@on(HOPPER_FREE)
def test_a_bad_value_spoils_only_its_own_sequence(target, faults_wait):
    call = family(target, 1, [700] * 4, [0, 512, 512, 512])[1]()
    good = call.run(shared_prefixes=True).out
    call.lengths[0] = 10**6
    out = call.run(shared_prefixes=True).out
    assert out[0].isnan().all()
    torch.testing.assert_close(out[1:], good[1:], atol=4e-3, rtol=2e-2)
    faults_wait(ValueError, "lengths")
