"""The triton back end on cards that are not here: its tiles, and a sample of its kernels compiled for each."""

import itertools
import json

import pytest
from harness import finish, python

from attentile.front.backends.triton import tiles

pytest.importorskip("triton")

# Between them, every kernel and every kind of tiling. Each takes seconds to compile.
SAMPLES = {
    "sm80": ["train-256"],
    "sm86": ["options"],
    "sm89": ["latent-fp8"],
    "sm100": ["forward-256", "jvp-64"],
    "sm120": ["fp32-64"],
    "gfx942": ["train-64"],
}
SCRIPT = """
import json
from triton_targets import *
from attentile.core.band import Band

report = {}
for card, workloads in %r.items():
    compiled = use(card)
    for name in workloads:
        WORKLOADS[name]()
    report[card] = len(compiled)

compiled = use("sm86")
for length, heads, span, upper in [(1024, 16, 100, 1 << 40), (333, 1, 1, 0), (4096, 3, 16, 1)]:
    problem = plain(128, length=length, heads=heads, band=Band(upper=upper))
    problem.k = problem.k.transpose(0, 2).contiguous().transpose(0, 2) if heads == 3 else problem.k
    launch.forward(with_options(problem, span))
report["varied"] = len(compiled)
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def compiled() -> dict[str, int]:
    """How many kernels were built. It takes a process of its own, since Triton cannot both interpret and compile."""
    process = python(SCRIPT % SAMPLES, TRITON_INTERPRET=None, TRITON_DISABLE_LINE_INFO=1)
    return json.loads(finish(process, 580).splitlines()[-1])


@pytest.mark.parametrize("card", SAMPLES)
@pytest.mark.slow
def test_kernels_compile_and_fit(compiled, card):
    assert compiled[card] >= 2


@pytest.mark.slow
def test_lengths_strides_bands_and_numbers_compile_nothing(compiled):
    assert compiled["varied"] == 3  # the ranges, the tile map and the forward


def test_every_shape_has_a_tiling():
    cards = [tiles.Card(64 << 10, 304), tiles.nvidia((8, 6), 99 << 10, 84), tiles.nvidia((10, 0), 227 << 10, 148)]
    kernels, dims = ("forward", "queries", "keys", "jvp"), (1, 64, 129, 256, 257, 400, 576)
    for kernel, card, *shape in itertools.product(kernels, cards, dims, dims, (2, 4), (0, 16), (16, 128)):
        assert tiles.tilings(kernel, card, tiles.Shape(*shape))


def test_parts_hold_every_head_dim():
    for dim in range(1, tiles.MAX_HEAD_DIM + 1):
        main, extra = tiles.parts(dim, 0)
        assert dim <= main + extra <= tiles.power_of_two(dim) and main.bit_count() == 1 and extra.bit_count() <= 1
    assert tiles.parts(576, 0) == (512, 64) and tiles.parts(192, 0) == (128, 64)


def test_triton_is_imported_only_when_used():
    script = "import sys, torch, attentile\nx = torch.ones(1, 2, 1, 8)\nattentile.attention(x, x, x, backend='tiled')\n"
    assert finish(python(script + "print('triton' in sys.modules)")) == "False"
