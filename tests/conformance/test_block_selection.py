"""Lists of blocks that fill whole tiles, as in Video Sparse Attention. A Hopper runs them from a tile map."""

import random

import pytest
import torch
from harness import BF16, HOPPER, HOPPER_FP16, Target, assert_identical, capture, on, params
from selections import check, draw_lists, spell_out
from variant_oracle import normal

from attentile import Selection, which_backend
from attentile.front import faults

MODEL = Target("hopper", "cpu", BF16)
on_a_hopper_and_its_model = pytest.mark.parametrize(
    "target", [*params(HOPPER), pytest.param(MODEL, id=str(MODEL), marks=pytest.mark.slow)], indirect=True
)


def draw_case(target, seed, query_block, key_block, dim, list_heads=None, **fields):
    draw = random.Random(seed)
    lq, lk, batch = draw.choice((1, 130, 300)), draw.choice((70, 256, 450)), draw.choice((1, 2))
    band = {"causal": draw.random() < 0.5, "window": draw.choice((None, None, (140, 9)))}
    case = target.dense(lq, lk, batch=batch, seed=seed, dim=dim, **band, **fields)
    limits, list_heads = [-(-lk // key_block)] * -(-lq // query_block), list_heads or draw.choice((1, 2, 4))
    indices = torch.stack([draw_lists(draw, list_heads, limits, 4) for _ in range(draw.choice((1, batch)))])
    kept = spell_out(indices, 4, lq, lk, query_block, key_block).to(target.device).expand(batch, -1, -1, -1)
    return case, Selection(indices.to(target.device), query_block=query_block, key_block=key_block), kept


@on_a_hopper_and_its_model
def test_blocks_of_64(target):
    for seed in range(4):
        check(target, *draw_case(target, seed, 64, 64, 128, list_heads=2 + seed % 2 * 2))


@on(HOPPER, HOPPER_FP16)
@pytest.mark.parametrize(
    ("query_block", "key_block", "dim"),
    [(64, 64, 64), (64, 192, 80), (128, 64, 128), (128, 128, 128), (256, 128, 64), (128, 256, 256)],
)
def test_other_blocks_and_dims(target, query_block, key_block, dim):
    for seed in range(8):
        check(target, *draw_case(target, seed, query_block, key_block, dim))


@on(HOPPER)
@pytest.mark.parametrize("block", [64, 128])
def test_beside_every_option(target, block):
    for seed in range(4):
        case, selection, kept = draw_case(target, seed, block, block, 64, list_heads=4)
        (batch, lq, heads, _), lk = case.q.shape, case.k.shape[1]

        def options(sinks, bias, seed=seed):
            return {"sinks": sinks, "bias": bias, "softcap": 4.0, "dropout_p": 0.3, "deterministic": seed % 2 == 0}

        parameters = normal(target, heads) * 0.1, normal(target, batch, heads, lq, lk, seed=1) * 0.1
        check(target, case, selection, kept, *parameters, options=options, also=lambda b, h, i, j: (i + j + h) % 5 != 0)


@on(HOPPER)
@pytest.mark.parametrize("block", [64, 128])
def test_long_lists_over_more_tiles_than_the_card_holds(target, block):
    case, blocks = target.dense(6000, batch=1, dim=128), -(-6000 // block)
    scores = torch.rand(1, 4, blocks, blocks, generator=torch.Generator().manual_seed(0))
    scores[..., 0] = 1  # so many tiles meet there that their shares draw no tickets
    indices = scores.topk(blocks * 3 // 4).indices.to(target.device)
    selection = Selection(indices, query_block=block, key_block=block)
    check(target, case, selection, spell_out(indices, 4, 6000, 6000, block, block))
    shuffled = selection.with_indices(torch.cat([indices.flip(3), indices], 3))
    assert_identical(*(target.run(case, mask=x, deterministic=True) for x in (selection, shuffled)))


@on_a_hopper_and_its_model
def test_a_bad_value_is_reported_and_spoils_its_own_rows(target, monkeypatch):
    case, indices = target.dense(200, dim=128), torch.zeros(2, 2, 4, 3, dtype=torch.int64, device=target.device)
    indices[1, 0, 3, 2] = 2**32 + 1
    selection = Selection(indices, query_block=64, key_block=64)
    spoilt = target.call(case, case.q, case.k, case.v, mask=selection)[0].isnan().any(3).cpu()
    with pytest.raises(ValueError, match="indices had a value out of range for row 192"):
        faults.raise_reported()
    assert spoilt[1, 192:, :2].all() and spoilt.sum() == 16
    monkeypatch.setenv("ATTENTILE_CHECK", "1")
    with pytest.raises(ValueError, match=r"indices\[1, 0, 3, 2\] is 4294967297"):
        target.run(case, mask=selection)


@on(HOPPER)
def test_a_graph_reads_the_lists_anew(target):
    case, selection, _ = draw_case(target, 1, 64, 64, 128, list_heads=4)
    graph, results = capture(lambda: target.run(case, mask=selection, deterministic=True))
    selection.indices.zero_()
    graph.replay()
    assert_identical(results, target.run(case, mask=selection, deterministic=True))


@pytest.mark.gpu
def test_only_blocks_that_fill_tiles_go_to_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    q, indices = torch.zeros(1, 256, 1, 64, dtype=BF16, device="cuda"), torch.zeros(1, 1, 4, 1, device="cuda").int()
    for key_block, expected in ((64, "hopper"), (32, "warp")):
        assert which_backend(q, q, q, mask=Selection(indices, query_block=64, key_block=key_block)) == expected
