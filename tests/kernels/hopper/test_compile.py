"""What can be known of the Hopper kernels without a GPU: they compile well, and their choices make sense."""

import dataclasses
import re

import pytest
import torch

from attentile.core.array import Array
from attentile.core.band import Band
from attentile.core.call import Call
from attentile.front import options
from attentile.front.problem import Problem
from attentile.jit import nvrtc
from attentile.kernels import hopper
from attentile.kernels.cuda import gradients, hooks, selection, source
from attentile.kernels.hopper import specs
from attentile.kernels.hopper.job import Job

needs_nvrtc = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")


def problem(**settings):
    q = torch.zeros(2, 96, 4, 64, dtype=torch.bfloat16)
    result = Problem(q, q, q, 1.0)
    options.apply(result, **settings)
    return result


def hooks_of(derivatives=False, **settings):
    return problem(**settings).hooks(derivatives).hooks


def bias(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def documents(ids=torch.zeros(2, 96, dtype=torch.int64)):  # noqa: B008
    return lambda b, h, i, j: ids[b, i] == ids[b, j]


TILES = {
    *(specs.forward_spec(True, *dims, long) for dims in specs.HEAD_DIMS for long in (False, True)),
    *(specs.backward_spec(True, *dims) for dims in specs.HEAD_DIMS),
    *(specs.decode_spec(True, *dims) for dims in (*specs.HEAD_DIMS, specs.LATENT_DIMS)),
    *(specs.decode_spec(True, *dims, fp8=True) for dims in specs.HEAD_DIMS),
    *(specs.fp8_spec(True, *dims) for dims in specs.HEAD_DIMS),
    *(specs.quantize_spec(True, *dims) for dims in ((96, 96), (256, 256))),
    *(specs.backward_spec(True, dim, dim, cleared=True) for dim in (64, 128)),
    *(specs.backward_spec(True, 128, 128, adds=True, cleared=cleared) for cleared in (False, True)),
    specs.backward_spec(False, 128, 128),
    specs.backward_spec(True, 128, 128, hooks=hooks_of(True, alibi_slopes=torch.ones(4))),
    *specs.wide_backward_specs(True),
    specs.forward_spec(True, 512, 512),
    specs.paired(specs.forward_spec(True, 64, 64)),
    specs.decode_spec(True, 128, 128, prefixes=True),
    specs.decode_spec(True, 128, 128, hooks=hooks_of(mask=documents(), softcap=30.0)),
    specs.PREFIXES,
    specs.forward_spec(True, 96, 96, paged=True),
    selection.SPEC,
    specs.dv_spec(specs.backward_spec(True, 256, 256)),
    specs.token_forward_spec(True),
    specs.token_backward_spec(True),
    specs.with_three_groups(specs.forward_spec(True, 64, 64)),
    specs.for_selection(specs.forward_spec(True, 128, 128, hooks=hooks.with_selection(None, True)), 64, 64),
    specs.with_small_tiles(specs.backward_spec(True, 128, 128, hooks=hooks.with_selection(None, True))),
    *(specs.backward_spec(True, dim, dim, mirrored=True) for dim in (64, 128, 256)),
    specs.forward_spec(True, 128, 128, merges=True),
    specs.fp8_spec(False, 128, 128, hooks=hooks_of(softcap=30.0, mask=documents())),
    specs.forward_spec(False, 64, 64, long=True),
    dataclasses.replace(specs.forward_spec(False, 128, 128, paged=True), cut=True, fan=7),
    specs.forward_spec(True, 128, 128, hooks=hooks_of(mask=documents())),
    *(specs.backward_spec(bf16, 128, 128, hooks=hooks_of(True, mask=documents())) for bf16 in (False, True)),
    specs.forward_spec(True, 64, 64, hooks=hooks_of(bias=bias(96, 96)), streamed=0, dropout=True),
    specs.forward_spec(True, 128, 128, hooks=hooks_of(bias=bias(96, 96)), streamed=0),
    specs.backward_spec(True, 64, 64, hooks=hooks_of(True, bias=bias(96, 96)), streamed=0),
}


def label(spec):
    traits = (
        "latent",
        "fp8",
        "paged",
        "dropout",
        "hooks",
        "merges",
        "adds",
        "cleared",
        "mirrored",
        "prefixes",
        "keys_outer",
        "with_dk",
    )
    return "-".join([source.name(spec), str(spec.outer_rows % 1024), *(x for x in traits if getattr(spec, x, None))])


@needs_nvrtc
@pytest.mark.parametrize("spec", sorted(TILES, key=label), ids=label)
@pytest.mark.slow
def test_kernels_neither_spill_nor_serialize_their_products(spec):
    _, report = nvrtc.build("test", source.text(spec), specs.ARCHITECTURE)
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    assert set(re.findall(r"(\d+) bytes stack", report)) == {"0"}, report
    assert not re.search(r"serialized|ignored|warning", report), report


@needs_nvrtc
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.slow
def test_long_functions_are_not_copied_for_every_score(direction):
    """With a copy for each, they take minutes to compile."""
    given = hooks_of(
        direction == "backward",
        mask=lambda b, h, i, j: (i * j * i * i * j) % (i - j) < j // (i + j),
        score_mod=lambda s, b, h, i, j: torch.sin(s) + torch.cos(s * i) ** (j / 7),
    )
    spec = getattr(specs, f"{direction}_spec")(True, 64, 64, hooks=given)
    assert len(nvrtc.build("test", source.text(spec), specs.ARCHITECTURE)[0]) < 400_000


@pytest.mark.parametrize(
    ("dims", "expected"), [((8, 8), (64, 64)), ((72, 64), (96, 96)), ((160, 104), (192, 128)), ((64, 200), (256, 256))]
)
def test_other_head_dims_run_on_the_next_size(dims, expected):
    assert specs.kernel_dims(*dims) == expected


def test_a_backward_tile_sums_its_whole_group_unless_the_card_would_idle():
    assert gradients.heads_per_tile(8, key_tiles=1024, multiprocessors=132) == 8
    assert gradients.heads_per_tile(8, key_tiles=128, multiprocessors=132) == 2
    assert gradients.heads_per_tile(7, key_tiles=128, multiprocessors=132) == 1


@pytest.mark.parametrize(
    ("queries", "keys", "lower", "upper", "expected"),
    [
        (64, 100, -999, 999, 100),
        (100, 100, -999, 0, 51),
        (100, 100, -9, 0, 10),
        (2, 100, -999, 0, 100),
        (99, 9, -999, 0, 0),
    ],
    ids=["full", "causal", "window", "prefix", "before the keys"],
)
def test_the_keys_of_the_middle_query(queries, keys, lower, upper, expected):
    assert Band(lower, upper).middle_keys(queries, keys) == expected


@pytest.mark.parametrize(
    ("length", "kv_heads", "settings", "expected"),
    [
        (2048, 32, {}, "cleared"),
        (2048, 32, {"upper": 0}, "tickets"),
        (8192, 32, {"lower": -500, "upper": 0}, "tickets"),
        (8192, 32, {"deterministic": True}, "tickets"),
        (8192, 32, {"deterministic": True, "upper": 0}, "mirrored"),
        (8192, 8, {"deterministic": True, "upper": 0}, "tickets"),
        (1024, 32, {"deterministic": True, "upper": 0}, "tickets"),
    ],
)
def test_how_dq_is_summed(length, kv_heads, settings, expected):
    q, k = (Array.new("bfloat16", 1, length, heads, 128) for heads in (32, kv_heads))
    stats, band = (
        Array.new("float32", 1, 32, length, 2),
        Band(**{x: settings[x] for x in settings if x in Band._fields}),
    )
    call = Call(q, k, k, 1.0, band, deterministic="deterministic" in settings, stats=stats, out=q, d_out=q)
    spec = hopper.plan(call, hopper.Gpu(132)).launches[0].spec
    assert (spec.cleared, spec.mirrored) == (expected == "cleared", expected == "mirrored")


def test_few_keys_cut_their_queries_to_fill_the_card():
    assert gradients.query_cuts(tiles=64, blocks=64, multiprocessors=132) == 2
    assert gradients.query_cuts(tiles=16, blocks=32, multiprocessors=132) == 8
    assert gradients.query_cuts(tiles=16, blocks=8, multiprocessors=132) == 1
    assert gradients.query_cuts(tiles=128, blocks=64, multiprocessors=132) == 1
    assert gradients.query_cuts(tiles=2048, blocks=256, multiprocessors=132) == 1


@pytest.mark.parametrize("multiprocessors", [78, 114, 132])
def test_decode_teams_divide_the_items_and_fill_the_card(multiprocessors):
    for items in range(1, 130):
        size, count = specs.decode_teams(items, 32, multiprocessors)
        assert items % size == 0 and 0.95 * multiprocessors <= size * count <= multiprocessors


@pytest.mark.parametrize("shape", [(2, 4, 96, 96), (4, 96, 96), (2, 1, 96, 96), (96, 96)], ids=str)
def test_a_dense_bias_is_streamed_as_it_lies(shape):
    given = torch.randn(shape).bfloat16()
    _, view = Job(problem(bias=given).describe(), hopper.Gpu(132)).dense_bias()
    assert view.name == "captured.0"
    assert torch.equal(given.as_strided(*view.array[1:3]).transpose(1, 2), given.expand(2, 4, 96, 96))


def test_other_biases_are_not_streamed():
    small = bias(48, 96)  # a function's index is clamped, where TMA would give zeros
    for settings in (
        {"bias": bias(96, 96, dtype=torch.float32)},
        {"bias": bias(96, 96).T},
        {"bias": bias(96, 97)[:, :96]},
        {"bias": bias(2, 1, 1, 96)},
        {"score_mod": lambda s, b, h, i, j: s + small[i, j]},
    ):
        assert Job(problem(**settings).describe(), hopper.Gpu(132)).dense_bias() == (None, None)
