"""The kernels on a model of a GPU, which CI can run. Each case takes another way through them."""

import random

import pytest
import torch
import variant_oracle
from harness import BF16, FP16, FP32, Target, assert_identical, forward_only, on
from paged_harness import paged
from selections import draw_lists, poison, spell_out
from variant_oracle import normal

import attentile
from attentile.front.backends import tiled

pytestmark = pytest.mark.slow
A100, ADA_FP32, T4 = (
    Target("warp", "cpu", BF16, (8, 0)),
    Target("warp", "cpu", FP32, (8, 9)),
    Target("warp", "cpu", FP16, (7, 5)),
)


@on(A100, ADA_FP32, T4)
def test_many_keys(target):
    target.check(target.dense(270, 300, batch=1, heads=2, kv_heads=1, dim=32, window=(150, 0)))


@on(A100)
def test_a_group_of_more_heads_than_the_card_holds_blocks(target):
    target.check(target.dense(3, 130, batch=9, heads=7, kv_heads=1, dim=32, causal=True))


@on(A100)
def test_tiles_that_sum_several_heads_to_save_memory(target, monkeypatch):
    monkeypatch.setattr("attentile.kernels.cuda.gradients._PARTS_BYTES", 0)
    target.check(target.dense(20, 270, batch=1, heads=4, kv_heads=1, dim=32), deterministic=True)


@on(A100)
def test_short_packed_sequences_beside_a_long_one(target):
    case = target.packed([5, 0, 80, 33, 9], [140, 3, 20, 0, 9], tail=3, heads=2, dim=40, causal=True)
    first, second = (target.check(case, deterministic=True) for _ in range(2))
    assert_identical(first, second)


@on(Target("warp", "cpu", BF16, (9, 0)))
def test_short_sequences_by_warpgroups(target):
    for lq, lk, causal in ((197, 197, True), (70, 40, False)):
        target.check(forward_only(target.dense(lq, lk, batch=1, heads=2, dim=80, dim_v=72, causal=causal)))


@on(A100)
def test_a_shared_bias_is_summed_over_sequences(target):
    case = target.dense(20, batch=9, heads=2, dim=16)
    variant_oracle.check(target, case, lambda x: {"bias": x, "dropout_p": 0.2}, normal(target, 2, 20, 20))


@on(A100)
def test_a_shared_bias_is_summed_exactly(target, monkeypatch):
    monkeypatch.setattr(tiled, "backward", None)
    case, bias = target.dense(20, batch=3, heads=2, dim=16), normal(target, 20, 20)
    variant_oracle.check(target, case, lambda x: {"bias": x, "deterministic": True}, bias)


@on(T4)
def test_queries_that_wait_in_registers(target):
    target.check(target.dense(70, 150, batch=1, heads=2, kv_heads=1, dim=128, causal=True))


@on(T4)
def test_decoding_from_fp8_pages(target):
    call = paged(target, 1, [900, 0, 17], heads=2, kv_heads=1, dim=32, fp8=True)
    call.check(k_scale=torch.tensor(0.5), v_scale=torch.tensor(3.0), sinks=normal(target, 2))


@on(A100)
def test_a_selection_whose_lists_end_inside_tiles(target):
    case, draw = target.dense(50, 150, batch=1, heads=4, kv_heads=2, dim=16, causal=True), random.Random(0)
    indices = draw_lists(draw, 2, [30] * 3, 20)[None]
    kept = spell_out(indices, 4, 50, 150, query_block=20, key_block=5)
    selection, nan = attentile.Selection(indices, query_block=20, key_block=5), poison(kept, case.k)

    def call(q, k, v):
        return target.call(case, q, k + nan, v + nan, mask=selection)

    variant_oracle.check(target, case, {}, expected={"mask": lambda b, h, i, j: kept[b, h, i, j]}, call=call)
