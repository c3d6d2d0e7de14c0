"""Bad values in index tensors, and functions that read out of range.

A back end that runs on the host raises at once. A GPU's makes the rows concerned NaN, and the next call raises.
Triton's interpreter takes the GPU's way.
"""

import dataclasses
import itertools
import random

import expressions
import pytest
import torch
import torch.nn.attention.bias
from harness import CPU, CUDA, FP16, HOPPER, TILED, TRITON, Target, capture, forward_only, on, same_bits
from paged_harness import paged
from variant_oracle import integers, normal

import attentile
from attentile import masks
from attentile.core.layout import Names, Spans
from attentile.front import batches, dispatch, faults, options
from attentile.tools.bench import ring as bench

INTERPRETED = Target("triton", "cpu", FP16)
late, everywhere = on(*CUDA, TRITON, INTERPRETED), on(*CUDA, TRITON, INTERPRETED, CPU, TILED)
ONE_HEAD = {"heads": 1, "kv_heads": 1}


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.delenv("ATTENTILE_CHECK", raising=False)


def assert_next_call_raises(target, error, words):
    if target.device == "cuda":
        torch.cuda.synchronize()
    x = torch.ones(0, 1, 1, 8)
    with pytest.raises(error, match=f"in an earlier attentile call, .*{words}"):
        attentile.attention(x, x, x, backend="tiled")
    attentile.attention(x, x, x, backend="tiled")  # it is raised once


def faulty(target, run, error, words):
    """The results of a call that the next one raises for, or None if it raises itself."""
    if target.backend in ("cpu", "tiled"):
        with pytest.raises(error, match=words):
            run()
        return None
    results = run()
    assert_next_call_raises(target, error, words)
    return results


def assert_spoilt(ours, right, spoilt):
    """`spoilt` says which rows, along dim 0, must be NaN. The others must be as in `right`."""
    assert ours[spoilt].isnan().all(), "a row of a bad sequence is not NaN"
    torch.testing.assert_close(ours[~spoilt], right[~spoilt], rtol=0.01, atol=0.01)


def rows(target, count, start, stop):
    places = torch.arange(count, device=target.device)
    return (places >= start) & (places < stop)


# In place of [0, 30, 50, 90, 100], over 110 rows. Then the rows that the bad side and the other side lose.
OFFSETS = {
    "past the end": ([0, 30, 50, 90, 111], (90, 110), (90, 100)),
    "past 32 bits": ([0, 30, 50, 90, 2**32 + 100], (90, 110), (90, 100)),
    "negative at the end": ([0, 30, 50, 90, -1], (90, 110), (90, 100)),
    "not from 0": ([5, 30, 50, 90, 100], (0, 30), (0, 30)),
    "wild in the middle": ([0, 30, -7, 90, 100], (30, 110), (30, 110)),
    "back into an earlier one": ([0, 30, 50, 40, 100], (30, 110), (30, 110)),
}


@late
@pytest.mark.parametrize("side", "qk")
@pytest.mark.parametrize("kind", OFFSETS)
def test_bad_offsets_spoil_their_rows(target, kind, side):
    case, (offsets, own, other) = target.packed([30, 20, 40, 10], [30, 20, 40, 10], tail=10, **ONE_HEAD), OFFSETS[kind]
    case.cu_q, case.cu_k = case.cu_q.long(), case.cu_k.long()
    right, bad = target.run(case), dataclasses.replace(case, **{f"cu_{side}": target.index(offsets, torch.int64)})
    if kind == "past 32 bits" and target.backend != "triton":  # they read the low word, and the tail stays unused
        own = 90, 100
    queries, keys = (rows(target, 110, *(own if side == x else other)) for x in "qk")

    leaves = [x.detach().requires_grad_() for x in (case.q, case.k, case.v)]
    out, lse = faulty(target, lambda: target.call(bad, *leaves), ValueError, f"cu_seqlens_{side} ")
    assert_spoilt(out, right.out, queries), assert_spoilt(lse.T, right.lse.T, queries)
    backward = lambda: torch.autograd.grad((out, lse), leaves, (case.d_out, case.d_lse))  # noqa: E731
    dq, dk, dv = faulty(target, backward, ValueError, f"cu_seqlens_{side} ")
    assert_spoilt(dq, right.dq, queries), assert_spoilt(dk, right.dk, keys), assert_spoilt(dv, right.dv, keys)


@on(*CUDA, TRITON)
@pytest.mark.parametrize("mask", [None, masks.chunks(100)], ids=["plain", "masked"])
def test_any_offsets_give_the_right_rows_or_nan(target, mask):
    draw, case = random.Random(0), forward_only(target.packed([300, 0, 500, 129, 1, 270], causal=True))
    right = target.run(case, mask=mask).out
    for _ in range(40):
        offsets = case.cu_q.clone()
        place = draw.randrange(len(offsets))
        offsets[place] = draw.choice([-1, 1201, 2**31 - 1, *([int(offsets[place - 1]) - 1] if place else [7])])
        bad = dataclasses.replace(case, cu_q=offsets)
        out = faulty(target, lambda: target.run(bad, mask=mask), ValueError, "cu_seqlens_q").out  # noqa: B023
        spoilt = out.isnan().any(2).any(1)
        # Sequences that end before this offset and any later one keep their rows.
        least = min(x % 2**32 for x in offsets[place:].tolist())
        intact = max((x for x in case.cu_q[:place].tolist() if x <= least), default=0)
        assert spoilt.any() and not spoilt[:intact].any()
        assert_spoilt(out, right, spoilt)


PAGES = {
    "negative page": ("table", (1, 2), -1, "page_table"),
    "page past 32 bits": ("table", (1, 6), 2**32 + 1, "page_table"),
    "negative length": ("lengths", 1, -5, "lengths"),
    "length past the table": ("lengths", 1, 2**32 + 7, "lengths"),
    "length that reaches unused entries": ("lengths", 1, 200, "page_table"),
    "negative evicted": ("evicted", 1, -1, "evicted"),
    "evicted past the limit": ("evicted", 1, 2**29 - 50, "evicted"),
}


@everywhere
@pytest.mark.parametrize("kind", PAGES)
def test_bad_pages_spoil_one_sequence(target, kind):
    check_bad_pages(target, kind, 1, False)


@on(*CUDA, CPU)
@pytest.mark.parametrize("deterministic", [False, True], ids=["split", "unsplit"])
@pytest.mark.parametrize("queries", [2, 70, [1, 70, 2], [1, 1, 1]], ids=str)
@pytest.mark.parametrize("kind", PAGES)
def test_bad_pages_in_each_kernel(target, kind, queries, deterministic):
    check_bad_pages(target, kind, queries, deterministic)


def check_bad_pages(target, kind, queries, deterministic):
    call = paged(target, queries, [3000 if target.device == "cuda" else 300, 100, 80], **ONE_HEAD)
    call.table, call.lengths, call.evicted = (
        call.table.long(),
        call.lengths.long(),
        target.index([0, 3, 9], torch.int64),
    )
    run = lambda: call.run(evicted=call.evicted, deterministic=deterministic)  # noqa: E731
    right, (name, place, value, argument) = run(), PAGES[kind]
    getattr(call, name)[place] = value
    if results := faulty(target, run, ValueError, argument):
        spoilt = rows(target, len(right.out), call.rows(1).start, call.rows(1).stop)
        assert_spoilt(results.out, right.out, spoilt), assert_spoilt(results.lse.T, right.lse.T, spoilt)


@on(*CUDA, TRITON, CPU)
@pytest.mark.parametrize("place", [0, 255, 256, 511, 512, 1023, 1024, 4999])
def test_every_page_of_a_long_sequence_is_checked(target, place):
    call = paged(target, 1, [40, 5000, 7], page_size=1, **ONE_HEAD)
    right = call.run()
    call.table[1, place] = len(call.k_pages)
    if results := faulty(target, call.run, ValueError, "page_table"):
        assert_spoilt(results.out, right.out, rows(target, 3, 1, 2))


@on(*CUDA)
@pytest.mark.parametrize("queries", [1, 70])
def test_the_last_page_of_each_of_many_sequences_is_checked(target, queries):
    """The longest has more pages than all warps of the decode kernel look at in one turn."""
    lengths = [300_000, *range(71, 141)]
    q, pages = (torch.randn(*x, 1, 64).to(target.device, target.dtype) for x in ((len(lengths), queries), (100, 1)))
    table = torch.randint(100, (len(lengths), lengths[0]), dtype=torch.int32, device=target.device)

    def run():
        return attentile.attention_paged(q, pages, pages, table, target.index(lengths), backend=target.backend)

    right = run()
    for sequence in (0, 1, 31, 32, 33, 64, 70):
        place = sequence, lengths[sequence] - 1
        kept, table[place] = int(table[place]), -1
        assert_spoilt(faulty(target, run, ValueError, "page_table"), right, rows(target, 71, sequence, sequence + 1))
        table[place] = kept


@on(HOPPER)
def test_fp8_checks_its_indices_too(target):
    call = paged(target, 70, [300, 100, 80], dim=128)
    right = call.run(precision="fp8")
    call.table[1, 0] = -1
    results = faulty(target, lambda: call.run(precision="fp8"), ValueError, "page_table")
    assert_spoilt(results.out, right.out, rows(target, 210, 70, 140))


@on(*CUDA, TRITON)
def test_lengths_where_there_are_no_keys_at_all(target):
    if target.modelled:
        pytest.skip("a kernel of Triton's checks such a call")
    call = paged(target, 1, [5, 5])
    call.table, call.lengths = call.table[:, :0], target.index([0, 5])
    out = faulty(target, call.run, ValueError, "lengths").out
    assert not out[0].any() and out[1].isnan().all()


@everywhere
@pytest.mark.parametrize("field", ["query_lengths", "key_skips", "key_lengths"])
def test_errors_use_the_callers_names(target, field):
    case, good, bad = target.dense(20, 30, batch=3, **ONE_HEAD), target.index([9, 9, 9]), target.index([9, 31, 9])
    problem = batches.dense(case.q, case.k, case.v, False, None, None, False)
    lengths, *keys = (bad if field == x else good for x in ("query_lengths", "key_skips", "key_lengths"))
    problem.queries, problem.keys, problem.names = (
        Spans(lengths=lengths),
        Spans(None, *keys),
        "/".join(Names(**{field: "theirs"})),
    )
    if results := faulty(target, lambda: dispatch.forward(problem, target.backend), ValueError, "theirs .*sequence 1"):
        assert results[0][1].isnan().all() and results[0][::2].isfinite().all()


@on(*CUDA, TRITON)
def test_a_replay_reports_and_recovers(target):
    call = paged(target, 1, [3000, 100, 80])
    right = call.run()
    graph, results = capture(call.run)
    for _ in range(2):
        call.lengths[0] = 10**6
        graph.replay()
        assert_next_call_raises(target, ValueError, "lengths .* sequence 0")
        assert_spoilt(results.out, right.out, rows(target, 3, 0, 1))
        call.lengths[0] = 3000
        graph.replay()
        assert same_bits(results.out, right.out)


@on(*CUDA)
def test_a_call_that_skips_the_checks_still_raises_for_an_earlier_one(target):
    case, call = forward_only(target.dense(64)), paged(target, 1, [10])
    for _ in range(3):
        target.run(case)
    call.lengths[0] = -1
    call.run(), torch.cuda.synchronize()
    with pytest.raises(ValueError, match="lengths"):
        target.run(case)


@pytest.mark.parametrize("value", ["1", "true", "True", "YES", "on", " 1"])
def test_the_check_is_switched_on_as_people_write_it(monkeypatch, value):
    monkeypatch.setenv("ATTENTILE_CHECK", value)
    assert faults.checking(torch.zeros(1))


def test_the_check_is_off_or_refused_otherwise(monkeypatch):
    for value in ("", "0", "false", "No", "off"):
        monkeypatch.setenv("ATTENTILE_CHECK", value)
        assert not faults.checking(torch.zeros(1))
    monkeypatch.setenv("ATTENTILE_CHECK", "enabled")
    with pytest.raises(ValueError, match=r"ATTENTILE_CHECK must be 1, true.*got 'enabled'"):
        faults.checking(torch.zeros(1))


@everywhere
@pytest.mark.parametrize("dim", [64, 20])
def test_too_few_document_ids(target, dim):
    case, ids = (
        target.dense(160, batch=1, dim=dim, causal=True, **ONE_HEAD),
        torch.arange(160, device=target.device) // 30,
    )
    run = lambda x: target.run(forward_only(case), mask=lambda b, h, i, j: x[i] == x[j])  # noqa: E731
    right = run(ids)
    if results := faulty(target, lambda: run(ids[:100]), IndexError, "mask"):
        spoilt = rows(target, 160, 100, 160)
        assert_spoilt(results.out[0], right.out[0], spoilt), assert_spoilt(results.lse[0].T, right.lse[0].T, spoilt)


@everywhere
def test_an_index_from_a_tensor_spoils_its_own_row_and_head(target):
    case, table, places = target.dense(40), normal(target, 9), integers(target, -9, 9, 2, 4, 40)
    attend = lambda *qkv: target.call(case, *qkv, score_mod=lambda s, b, h, i, j: s * table[places[b, h, i]])[0]  # noqa: E731
    right = attend(case.q, case.k, case.v)
    places[1, 2, 33] = 9
    v = case.v.clone().requires_grad_()
    if (out := faulty(target, lambda: attend(case.q, case.k, v), IndexError, "score_mod")) is not None:
        spoilt = (places == 9).mT
        assert_spoilt(out, right, spoilt)
        (dv,) = torch.autograd.grad(out, v, case.d_out)
        assert dv[1, :, 1].isnan().all() and dv[0].isfinite().all()


@on(*CUDA, CPU, TILED)
def test_an_index_from_the_score(target):
    case, table = forward_only(target.dense(40)), normal(target, 40)
    run = lambda: target.run(case, score_mod=lambda s, b, h, i, j: s + table[s.long()])  # noqa: E731
    assert run().out.isfinite().all()
    case.q[1, 7, 0] *= 200
    if results := faulty(target, run, IndexError, "score_mod"):
        assert results.out.isnan().all(3).nonzero().tolist() == [[1, 7, 0]]


@on(*CUDA, TRITON, CPU, TILED)
def test_a_table_of_positions_that_one_sequence_outgrows(target):
    table = normal(target, 100)
    score = lambda s, b, h, i, j: s + table[j]  # noqa: E731
    paged(target, 1, [100, 40, 7]).check(score_mod=score)
    call = paged(target, 1, [100, 101, 7])
    if results := faulty(target, lambda: call.run(score_mod=score), IndexError, "score_mod"):
        assert results.out.isnan().all(2).all(1).tolist() == [False, True, False]


@on(*CUDA, TRITON)
def test_a_replay_reports_a_function_too(target):
    case, flags, ids = forward_only(target.dense(200)), integers(target, 0, 2, 9) > 0, integers(target, 0, 9, 200)
    run = lambda: target.run(case, mask=lambda b, h, i, j: flags[ids[i]] | (j <= i))  # noqa: E731
    right = run()
    graph, results = capture(run)
    ids[5] = -10
    graph.replay()
    assert_next_call_raises(target, IndexError, "mask .* row 5")
    assert_spoilt(results.out.transpose(0, 1), right.out.transpose(0, 1), rows(target, 200, 5, 6))


HARMLESS = {
    "under the band": lambda t: {"window": (9, 10), "score_mod": lambda s, b, h, i, j: s + t[i - j]},
    "under a mask": lambda t: {"mask": masks.window(9, 10), "score_mod": lambda s, b, h, i, j: s + t[i - j]},
    "beside a false test": lambda t: {"mask": lambda b, h, i, j: (t[i - j] > 0) & (abs(i - j) < 10)},
    "beside a true test": lambda t: {"mask": lambda b, h, i, j: (j >= 10) | (t[j] > 0)},
    "in the other branch": lambda t: {"score_mod": lambda s, b, h, i, j: s + torch.where(j < 10, t[j], 0.0)},
    "broadcast": lambda t: {"score_mod": lambda s, b, h, i, j: s + t[None, None][b, h, j % 10]},
}


@on(*CUDA, CPU, TILED)
@pytest.mark.parametrize("kind", HARMLESS)
def test_a_read_that_affects_no_score_is_no_fault(target, kind):
    case, table = forward_only(target.dense(150)), normal(target, 10)
    longer = torch.cat([table, normal(target, 300, seed=5), table])  # has the same ends, so every index is in range
    ours, right = (target.run(case, **HARMLESS[kind](x)).out for x in (table, longer))
    assert same_bits(ours, right)


@everywhere
def test_an_integer_divided_by_zero(target):
    case, sizes = forward_only(target.dense(70, batch=3, **ONE_HEAD)), target.index([8, 5, 16])
    run = lambda: target.run(case, mask=lambda b, h, i, j: i // sizes[b] == j // sizes[b]).out  # noqa: E731
    right, sizes[1] = run(), 0
    if (out := faulty(target, run, ZeroDivisionError, "mask divided an integer by zero")) is not None:
        assert_spoilt(out, right, rows(target, 3, 1, 2))


@on(TILED)
def test_only_a_zero_divisor_that_affects_a_score_raises(target):
    case, index = forward_only(target.dense(20)), torch.arange(20)
    for score in (lambda s, b, h, i, j: s + i % 0, lambda s, b, h, i, j: s + torch.fmod(i + 9, i - j)):
        with pytest.raises(ZeroDivisionError, match="score_mod"):
            target.run(case, score_mod=score)
    assert target.run(case, score_mod=score, mask=lambda b, h, i, j: i != j).out.isfinite().all()
    with pytest.raises(ZeroDivisionError):
        attentile.Mask(lambda b, h, i, j: i % j == 0)(index[0], index[0], index[:, None], index)
    assert probes(mask=lambda b, h, i, j: (i // 8 == j // -8) & ((i - j) % (h + 1) == 0) & (i % (j + 1) > 0)) == []


def probes(lq=100, lk=100, window=None, **settings):
    problem = batches.dense(torch.ones(2, lq, 4, 8), *torch.ones(2, 2, lk, 4, 8), False, window, None, False)
    options.apply(problem, **settings)
    return [x.function for x in problem.describe().probes]


def test_the_sizes_prove_most_indices_and_nothing_more_runs():
    ids, table, grid = torch.zeros(2, 100).long(), torch.zeros(4, 199), torch.zeros(13, 13).bool()
    assert probes(mask=lambda b, h, i, j: (ids[b, i] == ids[b, j]) & grid[i // 8, j >> 3]) == []
    assert probes(score_mod=lambda s, b, h, i, j: s + table[h, i - j + 99] + table[h, abs(i - j) * 2]) == []
    assert (
        probes(score_mod=lambda s, b, h, i, j: s + table[h, ids[b, i].clamp(0, 198)] + table[0, ids[b, j] % 199]) == []
    )
    assert probes(score_mod=lambda s, b, h, i, j: s + table[h, (s * 9).clamp(-5.0, 150.0).long()]) == []
    assert probes(900, 1000, (50, 0), score_mod=lambda s, b, h, i, j: s + table[h, j - i]) == []
    assert (
        probes(
            bias=table[:, None, :100], alibi_slopes=table[:, 0], mask=masks.documents(ids) | masks.prefix_lm(ids[:, 0])
        )
        == []
    )
    assert probes(900, 1100, (50, 0), score_mod=lambda s, b, h, i, j: s + table[h, j - i]) == ["score_mod"]
    assert probes(lk=101, mask=lambda b, h, i, j: ids[b, j] > 0) == ["mask"]


@pytest.mark.parametrize("seed", range(120))
def test_a_random_index_raises_just_where_pytorch_would(seed):
    """The table is sized to the index's true range, and then one element short of it."""
    index, draw = expressions.function(f"lambda b, h, i, j: {expressions.source('n', seed, 3)}"), random.Random(seed)
    lq, lk, window = draw.randint(1, 40), draw.randint(1, 40), draw.choice([(None, None), (5, 0), (40, 3)])
    b, h, i, j = torch.meshgrid(*map(torch.arange, (2, 2, lq, lk)), indexing="ij")
    distance = j - i - (lk - lq)
    values = index(b, h, i, j)[
        (distance >= -(window[0] or 99)) & (distance <= (99 if window[1] is None else window[1]))
    ]
    needed = max(int(values.max()) + 1, -int(values.min()))
    q, k = torch.ones(2, lq, 2, 8), torch.ones(2, lk, 2, 8)

    def run(size):
        table = torch.zeros(1).expand(size)
        score = lambda s, *place: s + table[index(*place)]  # noqa: E731
        return attentile.attention(q, k, k, window=window, score_mod=score, backend="tiled")

    assert run(needed).isfinite().all()
    if needed > 1:
        with pytest.raises(IndexError, match=f"shape \\({needed - 1},\\)"):
            run(needed - 1)


def test_every_rank_of_a_ring_finishes_when_one_reads_out_of_range():
    q, ids = torch.ones(1, 64, 1, 8), torch.zeros(60)
    problem = batches.dense(q, q, q, True, None, None, False)
    options.apply(problem, mask=lambda b, h, i, j: ids[i] == 0, absolute=True)
    guilty, innocent = (x.forward() for x in bench.rings(problem, 2, backend="tiled"))
    assert len(list(itertools.islice(guilty, 2))) == len(list(innocent)) == 2
    with pytest.raises(IndexError, match="index 60"):
        list(guilty)


def test_a_mask_that_is_called_or_drawn_raises_too():
    mask, places = masks.documents(torch.zeros(100).long()), torch.arange(160)
    assert mask(0, 0, places[:100, None], places[:100]).all()
    with pytest.raises(IndexError, match="mask read an index out of range"):
        mask(0, 0, places[:, None], places)
    with pytest.raises(IndexError, match="index 100"):
        masks.plot(mask, 160)


def test_a_causal_bias_is_no_bias():
    q = torch.ones(1, 4, 1, 8)
    with pytest.raises(TypeError, match="CausalBias"):
        attentile.attention(q, q, q, bias=torch.nn.attention.bias.causal_lower_right(4, 4))
