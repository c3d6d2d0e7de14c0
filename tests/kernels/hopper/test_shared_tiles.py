"""Forwards whose tiles hold several heads or divide their keys, and heads so wide that tiles divide their columns."""

import dataclasses

import pytest
import torch
from harness import FP16, HOPPER, HOPPER_CUT, HOPPER_FREE, HOPPER_WIDE, assert_identical, capture, forward_only, on
from paged_harness import paged, select
from variant_oracle import check, integers, normal

import attentile

WIDE_CUT = dataclasses.replace(HOPPER_WIDE, cuts=3)
on_each = on(HOPPER_CUT, HOPPER_FREE, HOPPER_WIDE, WIDE_CUT)


def layouts(target, **sizes):
    """Ragged edges, rows without keys, cuts without keys, and sequences without either."""
    return (
        target.dense(70, 900, causal=True, **sizes),
        target.dense(700, 333, causal=True, **sizes),
        target.dense(130, 900, window=(200, 10), **sizes),
        target.packed([1, 0, 300, 17, 200, 40], [400, 50, 0, 129, 1600, 3], tail=21, **sizes),
    )


@on(HOPPER_CUT, HOPPER_WIDE, WIDE_CUT, *(dataclasses.replace(x, dtype=FP16) for x in (HOPPER_CUT, HOPPER_WIDE)))
def test_each_layout(target):
    for case in layouts(target):
        target.check(case)


@on(HOPPER_FREE)
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_small_tiles_and_chosen_cuts(target, dim):
    for case in (*layouts(target, dim=dim), target.dense(200, dim=dim), target.dense(40, 9000, dim=dim, causal=True)):
        target.check(forward_only(case))


@on(HOPPER, dataclasses.replace(HOPPER, dtype=FP16))
def test_two_blocks_to_a_multiprocessor(target):
    for lq, lk, causal in ((128, 128, False), (121, 97, True), (20, 128, True)):
        target.check(forward_only(target.dense(lq, lk, batch=70, heads=12, kv_heads=12, causal=causal)))


@on(HOPPER_CUT)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dim_v"), [(3, 3, 40, 40), (14, 2, 128, 128), (24, 1, 256, 200), (64, 1, 192, 128)]
)
def test_groups_of_any_size(target, heads, kv_heads, dim, dim_v):
    """Some leave rows of a warpgroup over."""
    for case in layouts(target, heads=heads, kv_heads=kv_heads, dim=dim, dim_v=dim_v):
        target.check(forward_only(case))


@on(HOPPER_WIDE)
@pytest.mark.parametrize(("dim", "dim_v"), [(257, 257), (320, 320), (512, 64), (64, 392)])
def test_other_wide_heads(target, dim, dim_v):
    target.check(target.dense(150, 200, dim=dim, dim_v=dim_v, causal=True))


@on(HOPPER_WIDE)
def test_wide_keys_that_are_the_values_too(target):
    case = target.dense(200, 300, heads=8, kv_heads=1, causal=True)
    target.check(dataclasses.replace(case, v=case.k))


@on(HOPPER_WIDE)
def test_wide_heads_with_many_tiles_for_each_block(target):
    target.check(target.dense(1100, heads=16, kv_heads=8, causal=True))
    case = target.dense(2100, 77, kv_heads=4)  # whose tiles divide the queries
    assert_identical(target.check(case, deterministic=True), target.run(case, deterministic=True))


@on_each
@pytest.mark.parametrize("masked", [False, True], ids=["heads packed", "masked"])
def test_every_option(target, masked):
    """The mask leaves whole blocks empty, where cuts may end."""
    keys = (integers(target, 0, 4, 1600) > 0) & (torch.arange(1600, device="cuda") // 300 % 2 == 0)

    def settings(slopes, sinks, gains):
        own = {"softcap": 4.0, "alibi_slopes": slopes, "sinks": sinks, "dropout_p": 0.2}
        own["score_mod"] = lambda s, b, h, i, j: s * gains[h] + gains[(i + j) % 4]
        return own | ({"mask": lambda b, h, i, j: keys[j] & (j % 7 != h)} if masked else {})

    parameters = normal(target, 4).abs() / 50, normal(target, 4, seed=2), 1 + normal(target, 4, seed=3) / 4
    for case in layouts(target)[::3]:
        check(target, case, settings, *parameters)


@on(HOPPER_CUT, HOPPER_FREE, HOPPER_WIDE)
def test_a_dense_bias(target):
    check(target, target.dense(130, 904), lambda x: {"bias": x}, normal(target, 4, 130, 904, dtype=target.dtype))


@on(HOPPER, HOPPER_WIDE)
@pytest.mark.parametrize("page_size", [4, 16, 256])
def test_a_long_paged_sequence_among_short_ones(target, page_size):
    """It alone is cut, and the decode kernel takes some of the others."""
    call = paged(target, [40, 1, 90, 0, 33, 2], [300, 700, 9000, 50, 33, 2], page_size, heads=8, kv_heads=2)
    call.check(causal=True, sinks=normal(target, 8))
    whole, alone = (x.run(causal=True, deterministic=True).out for x in (call, select(call, [2])))
    assert torch.equal(whole[call.rows(2)], alone)


@on(HOPPER)
def test_cuts_follow_the_lengths_of_each_replay(target):
    call = paged(target, 40, [9000, 9000, 9000], heads=8, kv_heads=2)

    def attend():
        return attentile.attention_paged(*call.arguments, causal=True, backend="hopper")

    attend()
    graph, out = capture(attend)
    for lengths in ([9000, 9000, 9000], [50, 9000, 700], [40, 0, 41]):
        call.lengths.copy_(target.index(lengths))
        graph.replay()
        assert torch.equal(out, attend())


@on_each
def test_overlapping_sequences_are_reported(target, faults_wait):
    q = torch.randn(2000, 2, target.dim, device="cuda", dtype=target.dtype, requires_grad=True)
    out = attentile.attention_varlen(q, q, q, target.index([0, 1500, 100, 1900, 0, 2000]), backend="hopper")
    assert out.isnan().all() and torch.autograd.grad(out, q, torch.ones_like(out))[0].isnan().all()
    faults_wait(ValueError, "cu_seqlens_q")
