"""Lists of single tokens over latent keys, as in DeepSeek's sparse attention. A Hopper has kernels for them."""

import dataclasses
import functools
import random

import oracle
import paged_harness
import pytest
import torch
import variant_oracle
from harness import BF16, HOPPER, HOPPER_FP16, TILED, Target, assert_identical, capture, forward_only, on, params
from selections import draw_lists, draw_packed, packed_poison, poison, spell_out
from variant_oracle import normal

from attentile import Selection, which_backend
from attentile.front import faults
from attentile.kernels.hopper import specs

MODEL = Target("hopper", "cpu", BF16)
on_a_hopper_and_its_model = pytest.mark.parametrize(
    "target", [*params(HOPPER), pytest.param(MODEL, id=str(MODEL), marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture(params=["whole", "cut"])
def either_kernel(request, monkeypatch):
    """Lists as short as those here would never be cut."""
    monkeypatch.setattr(specs, "cuts_tokens", lambda *_: request.param == "cut")


def sizes(draw):
    """The fields of a case, and its band."""
    heads, kv_heads = draw.choice(((1, 1), (16, 1), (70, 1), (6, 2)))
    dim, dim_v = draw.choice(((576, 512), (512, 512), (320, 256)))
    band = {"causal": draw.random() < 0.5, "window": draw.choice((None, None, (40, 9)))}
    return {"heads": heads, "kv_heads": kv_heads, "dim": dim, "dim_v": dim_v}, band


def check(target, case, indices, table, nan, sinks=None, keys=lambda k: k):
    """`keys` lays them out in memory."""
    case = dataclasses.replace(forward_only(case), v=case.k[..., : case.v.shape[-1]])

    @torch.no_grad()
    def call(q, k, v):
        k = keys(k + nan)
        return target.call(case, q, k, k[..., : v.shape[-1]], mask=Selection(indices.to(q.device)), sinks=sinks)

    table = table.to(target.device)
    variant_oracle.check(target, case, {"sinks": sinks, "mask": lambda b, h, i, j: table[b, h, i, j]}, call=call)


@on_a_hopper_and_its_model
def test_dense(target, either_kernel):
    def in_a_longer_buffer(k):
        return torch.cat([k, torch.full_like(k, torch.nan)], 1)[:, : k.shape[1]]

    for seed in range(8):
        draw = random.Random(seed)
        (fields, band), lq, lk = sizes(draw), draw.choice((1, 4)), draw.choice((1, 64, 300))
        case, length = target.dense(lq, lk, seed=seed, **fields, **band), (0, 7, 90, 200)[seed % 4]
        indices = torch.stack([draw_lists(draw, 1, [lk] * lq, length) for _ in range(draw.choice((1, 2)))])
        table = spell_out(indices, fields["heads"], lq, lk).expand(2, -1, -1, -1)
        check(target, case, indices, table, poison(table, case.k), keys=in_a_longer_buffer)


@on_a_hopper_and_its_model
@pytest.mark.parametrize("scale", [None, 1.0, -400.0])
def test_a_thread_block_takes_lists_of_any_length_in_turn(target, scale):
    """They end on both sides of its blocks of 48 keys. At the larger scales, later blocks move the shift."""
    draw, queries = random.Random(0), 24 if target.modelled else 900
    case = target.dense(queries, 250, batch=1, heads=3, kv_heads=1, dim=576, dim_v=512, scale=scale)
    counts = [draw.choice((0, 0, 1, 1, 47, 48, 49, 96, 97, 145, 240)) for _ in range(queries)]
    indices = torch.tensor([[[draw.sample(range(250), n) + [-1] * (240 - n) for n in counts]]])
    table = spell_out(indices, 3, queries, 250)
    check(target, case, indices, table, poison(table, case.k))


@on_a_hopper_and_its_model
def test_lists_that_leap_over_long_stretches_of_keys(target):
    """A GPU sorts them 262,144 keys at a time, each warp an eighth."""
    places = target.index([0, 5, *range(32_740, 32_800), 262_143, 262_144, 524_287, 524_288, 524_319, 529_999])
    case = target.dense(2, len(places), batch=1, heads=1, kv_heads=1, dim=264)
    spread = case.k.new_full((1, 530_000, 1, 264), torch.nan)
    spread[:, places] = case.k
    indices = target.index([[[[*range(67, -1, -1), 0], [67, 65, 65, *[1] * 66]]]])
    far = target.call(case, case.q, spread, 256, mask=Selection(places[indices]))
    near = target.call(case, case.q, case.k, 256, mask=Selection(indices))
    assert all(map(torch.equal, far, near))


def check_training(target, case, indices, table, nan, sinks=None, **options):
    """The values are given as their width, so the keys' gradient includes theirs."""
    width, table, selection = case.v.shape[-1], table.to(target.device), Selection(indices.to(target.device))

    def reference(q, k, _):
        return variant_oracle.naive(case, q, k, k[..., :width], sinks=sinks, mask=lambda b, h, i, j: table[b, h, i, j])

    def call(q, k, _):
        return target.call(case, q, k + nan, width, mask=selection, sinks=sinks, **options)

    wide = dataclasses.replace(case, q=case.q.double(), k=case.k.double())
    ours, exact, rough = (
        variant_oracle.differentiate(*x, ())[0] for x in ((call, case), (reference, wide), (reference, case))
    )
    oracle.compare(ours._replace(dv=None), exact, (rough,), target.dtype)
    return ours


@pytest.mark.parametrize(
    "target",
    [*params(HOPPER, HOPPER_FP16, TILED), pytest.param(MODEL, id=str(MODEL), marks=pytest.mark.slow)],
    indirect=True,
)
def test_training(target, either_kernel):
    for seed in range(6):
        draw = random.Random(seed)
        (fields, band), queries, keys = sizes(draw), [3, 0, 2], [170, 9, 64]
        if seed % 2:
            case = target.packed(queries, keys, tail=2, seed=seed, **fields, **band)
            indices, table = draw_packed(draw, fields["heads"], queries, keys, 2, 150)
            nan = packed_poison(table, [0] * 3, keys, case.k)
        else:
            case = target.dense(3, 200, seed=seed, scale=(None, -0.03, 0.0)[seed // 2], **fields, **band)
            indices = torch.stack([draw_lists(draw, 1, [200] * 3, 150) for _ in range(2)])
            table = spell_out(indices, fields["heads"], 3, 200)
            nan = poison(table, case.k)
        sinks = normal(target, fields["heads"]) if seed == 3 else None
        check_training(target, case, indices, table, nan, sinks, deterministic=seed == 2)


@on(HOPPER)
def test_training_on_many_queries_and_with_saved_tensors_that_move(target):
    case = target.dense(300, 500, batch=1, heads=128, kv_heads=1, dim=576, dim_v=512, causal=True)
    indices = torch.randint(500, (1, 1, 300, 200), generator=torch.Generator().manual_seed(0))
    given = case, indices, spell_out(indices, 128, 300, 500), 0
    check_training(target, *given)
    with torch.autograd.graph.save_on_cpu():
        check_training(target, *given)
    assert_identical(*(check_training(target, *given, deterministic=True) for _ in range(2)))


@on_a_hopper_and_its_model
def test_packed_with_sinks_and_unused_rows(target, either_kernel):
    for seed in range(3):
        draw = random.Random(seed)
        (fields, band), queries, keys = sizes(draw), [3, 0, 2, 1], [170, 9, 0, 64]
        case = target.packed(queries, keys, tail=2, seed=seed, **fields, **band)
        indices, table = draw_packed(draw, fields["heads"], queries, keys, 2, 90)
        nan = packed_poison(table, [0] * 4, keys, case.k)
        check(target, case, indices, table, nan, normal(target, fields["heads"]))


@on_a_hopper_and_its_model
@pytest.mark.parametrize("fp8", [False, True])
def test_pages(target, either_kernel, fp8):
    for seed, page_size in enumerate((1, 16, 24)):
        draw = random.Random(seed)
        (fields, options), queries, keys, firsts = sizes(draw), [2, 1, 3], [170, 21, 64], [7, 0, 128]
        call = paged_harness.paged(target, queries, keys, page_size, fp8=fp8, latent=True, tail=2, **fields)
        ends = [x + n for x, n in zip(firsts, keys, strict=True)]
        indices, table = (x.to(target.device) for x in draw_packed(draw, fields["heads"], queries, ends, 2, 150))
        origins = target.index(ends) - target.index(queries)
        options |= {"evicted": target.index(firsts)}
        options |= {"k_scale": normal(target, 3, fields["kv_heads"]) * 0.1, "v_scale": 0.125} if fp8 else {}

        def kept(b, h, i, j, table=table, origins=origins):
            return table[b, h, i - origins[b], j]

        paged_harness.verify(call.run(mask=Selection(indices), **options), call.case, mask=kept, **options)


def small_call(target):
    call = paged_harness.paged(target, [2, 1], [40, 9], latent=True, heads=4, kv_heads=1, dim=576, dim_v=512)
    return call, Selection(target.index([[[39, 0], [5, -1], [8, 8]]]))


@on_a_hopper_and_its_model
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("indices", 9, "Selection's indices"), ("table", 10**6, "page_table"), ("lengths", -5, "lengths")],
)
def test_a_bad_value_is_reported_by_the_callers_name(target, name, value, words):
    call, selection = small_call(target)
    {"indices": selection.indices[0, 2], "table": call.table[1], "lengths": call.lengths}[name][0] = value
    with pytest.raises(ValueError, match=words):
        call.run(mask=selection).out.cpu()  # waits for a GPU, whose report comes later
        faults.raise_reported()


@on(HOPPER)
def test_a_graph_reads_the_lists_anew(target):
    call, selection = small_call(target)
    graph, results = capture(lambda: call.run(mask=selection))
    selection.indices[0, 1, 1] = 20
    graph.replay()
    assert_identical(results, call.run(mask=selection))


@on(MODEL)
@pytest.mark.parametrize(
    "option", [{"softcap": 5.0}, {"dropout_p": 0.1}, {"blocks": 2}, {"copy": True}, {"train": True}], ids=str
)
def test_what_a_page_table_cannot_say_is_declined(target, option):
    case, option = target.dense(2, 9, heads=2, kv_heads=1, dim=576), dict(option)
    k, v = case.k, case.k.clone() if option.pop("copy", False) else case.k
    selection = Selection(target.index([[[[1], [2]]]]), key_block=option.pop("blocks", 1))
    with pytest.raises(ValueError, match="it takes a Selection only"):
        target.call(case, case.q.requires_grad_(option.pop("train", False)), k, v[..., :512], mask=selection, **option)


@on(MODEL)
def test_which_backend_knows_of_gradients(target):
    case, selection = target.dense(1, 9, heads=2, kv_heads=1, dim=576), Selection(target.index([[[[1]]]]))
    name = functools.partial(which_backend, case.q, case.k, case.k[..., :512], mask=selection, backend="hopper")
    assert name() == "hopper"
    case.q.requires_grad_()
    with pytest.raises(ValueError, match="gradients at these head dims, unless v is given as its width"):
        name()
    assert which_backend(case.q, case.k, 512, mask=selection, backend="hopper") == "hopper"


@on(TILED)
def test_values_may_be_given_as_their_width_in_any_call(target):
    for case in (target.dense(9, dim=16, dim_v=8), target.packed([4, 5], dim=16, dim_v=8)):
        found = [
            variant_oracle.differentiate(lambda q, k, _, v=v, case=case: target.call(case, q, k, v(k)), case, ())[0]
            for v in (lambda k: 8, lambda k: k[..., :8])
        ]
        assert_identical(*found)
        for width in (0, 17):
            with pytest.raises(ValueError, match="first columns from 1 to 16"):
                target.call(case, case.q, case.k, width)
