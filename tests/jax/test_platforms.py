"""What can be checked of the TPU and GPU paths without those devices."""

import contextlib
import ctypes
import itertools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import attentile.jax as aj
from attentile.jax import batches, options
from attentile.jax.backends import ffi, gpu, layout, tpu
from attentile.jax.backends.tpu import blocks
from attentile.jax.backends.tpu.kernels import Schedule

CHIPS = ("v4", "v5e", "v5p", "v6e", "7x")


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def exported(function, *arrays, chip="TPU v4", **axes):
    """The program for a TPU of this kind, as text."""
    device = jax.sharding.AbstractDevice(chip, 1, "tpu")
    kinds = (jax.sharding.AxisType.Auto,) * len(axes)
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((*axes.values(),), (*axes,), kinds, abstract_device=device)
    ):
        return jax.export.export(jax.jit(function), platforms=["tpu"])(*arrays).mlir_module()


def trained(function):
    return jax.value_and_grad(lambda q, k, v, *rest: function(q, k, v, *rest).astype(float).sum(), (0, 1, 2))


def with_functions(q, k, v, ids, bias):
    def score_mod(s, b, h, i, j):
        maths = (
            jax.nn.sigmoid(s) + jax.scipy.special.erf(s) + jnp.log1p(s * s) + jnp.sin(s) + abs(s) ** 0.3 + jnp.round(s)
        )
        return maths + (ids[b, i] - ids[b, j]) // 3 % 5 + ((i ^ j) >> 2)

    mask = aj.masks.documents(ids) | aj.masks.bigbird(k.shape[1]) | (lambda b, h, i, j: (ids[b, i] > 0) ^ (h > j))
    given = {"softcap": 30.0, "alibi_slopes": jnp.ones(8), "sinks": jnp.ones(8), "dropout_p": 0.1}
    return aj.attention(q, k, v, bias=bias, mask=mask, score_mod=score_mod, dropout_key=jax.random.key(0), **given)


def calls(dim, dtype):
    """Each with its number of kernels on a TPU."""
    q, k = shaped(2, 3000, 8, dim, dtype=dtype), shaped(2, 3000, 2, dim, dtype=dtype)
    tokens, pages = shaped(5000, 2, dim, dtype=dtype), shaped(100, 16, 2, dim, dtype=dtype)
    table = shaped(4, 50, dtype="int32"), shaped(4, dtype="int32")
    return {
        "window": (3, trained(lambda *x: aj.attention(*x, window=(700, 0))), q, k, k),
        "functions": (3, trained(with_functions), q, k, k, shaped(2, 3000, dtype="int32"), shaped(8, 3000, 3000)),
        "packed": (3, trained(lambda *x: aj.attention_varlen(*x, causal=True)), *[tokens] * 3, table[1]),
        "paged": (
            1,
            lambda *x: aj.attention_paged(*x, softcap=9.0),
            shaped(4, 1, 8, dim, dtype=dtype),
            pages,
            pages,
            *table,
        ),
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "dim", "dtype", "chip"),
    [
        pytest.param(name, *x, marks=() if x[0] == 128 and name in ("functions", "paged") else pytest.mark.slow)
        for name in ("window", "functions", "packed", "paged")
        for x in ((64, "float32", "TPU v5 lite"), (128, "bfloat16", "TPU v4"), (256, "bfloat16", "TPU7x"))
    ],
)
def test_the_kernels_lower_for_a_tpu(name, dim, dtype, chip):
    kernels, function, *arrays = calls(dim, dtype)[name]
    assert exported(function, *arrays, chip=chip).count("@tpu_custom_call") == kernels


@pytest.mark.slow
def test_the_ring_lowers_for_a_tpu():
    x = shaped(1, 4096, 2, 128)
    ring = jax.shard_map(
        lambda *x: aj.ring_attention(*x, axis_name="x", causal=True), in_specs=P(None, "x"), out_specs=P(None, "x")
    )
    text = exported(trained(ring), x, x, x, x=4)
    assert "@tpu_custom_call" in text and "collective_permute" in text and "all_gather" not in text


def test_a_tpu_says_what_it_leaves_to_plain_jax():
    def call(x, table):
        return aj.attention(x, x, x, score_mod=lambda s, b, h, i, j: s + table[i - j])

    with pytest.warns(UserWarning, match="slow 'tiled' back end.*both the query and the key"):
        exported(call, shaped(1, 64, 1, 64), shaped(64))


@pytest.mark.parametrize("chip", CHIPS)
def test_blocks_fit_each_chip(chip):
    vmem = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip), 1).vmem_capacity_bytes
    for dim, itemsize, backward, tiles in itertools.product((64, 96, 128, 192, 256), (2, 4), (False, True), (0, 2)):
        footprint = blocks.Footprint(dim, dim, itemsize, backward, 20, tiles, bool(tiles))
        for length in (1, 100, 1100, 32768):
            height, width = blocks.choose(footprint, length, length, vmem)
            assert footprint.bytes(height, width) <= 0.75 * vmem and height % 16 == width % 128 == 0
            assert length < 32768 or min(height, width) >= (256 if chip == "v4" else 512)


@pytest.mark.parametrize("name", ["paged", pytest.param("functions", marks=pytest.mark.slow)])
def test_a_kernels_own_buffers_fit_the_smallest_chip(name, monkeypatch):
    """Those that the traced kernel declares, in whole registers and twice if pipelined, and four arrays of scores."""
    kernels, traced = [], tpu.kernels.pl.pallas_call

    def size(shape, dtype):
        rows = 32 // jnp.dtype(dtype).itemsize
        return (shape[-2] + -shape[-2] % rows) * (shape[-1] + -shape[-1] % 128) * jnp.dtype(dtype).itemsize

    def pallas_call(kernel, *args, grid_spec, **keywords):
        def spy(*refs):
            own = jax.tree.leaves(refs[grid_spec.num_scalar_prefetch :])
            sizes = [size(x.shape, x.dtype) for x in own]
            scores = (
                4
                * refs[grid_spec.num_scalar_prefetch]["q"].shape[0]
                * refs[grid_spec.num_scalar_prefetch]["columns"].shape[1]
            )
            kernels.append(2 * sum(sizes) - sum(sizes[-len(grid_spec.scratch_shapes) :]) + 4 * scores)
            kernel(*refs)

        return traced(spy, *args, grid_spec=grid_spec, **keywords)

    monkeypatch.setattr(tpu.kernels.pl, "pallas_call", pallas_call)
    expected, function, *arrays = calls(192, "float32")[name]
    exported(function, *arrays)
    assert len(kernels) == expected and max(kernels) <= blocks.budget(16 << 20)


def test_empty_blocks_are_neither_fetched_nor_computed():
    def table():
        x = jnp.zeros((1, 512, 1, 8))
        problem = options.apply(
            batches.dense(x, x, x), {"causal": True, "mask": aj.masks.documents(jnp.arange(512) // 384)}
        )
        return Schedule.of(*layout.Layout(problem).blocks(128, 128, layout.evaluator(problem)), 4).table[0, 0]

    block, kind = divmod(np.asarray(jax.jit(table)()), 4)
    assert block.tolist() == [[0, 0, 0, 0], [0, 1, 1, 1], [0, 1, 2, 2], [3, 3, 3, 3]]
    assert kind.tolist() == [[1, 0, 0, 0], [2, 1, 0, 0], [2, 2, 1, 0], [1, 0, 0, 0]]  # skipped, masked or full


def test_the_ffi_structs_have_the_headers_offsets():
    assert [x.offset for x in (ffi._Api.create_error, ffi._Api.get_stream, ffi._Api.get_ordinal)] == [48, 80, 184]
    assert ffi._Metadata.traits.offset == 32 and ctypes.sizeof(ffi._Stream) == 32


def choosing(q, k, v, indices):
    return aj.attention(q, k, v, mask=aj.Selection(indices, query_block=64, key_block=64), deterministic=True)


LAUNCHED = calls(64, "bfloat16") | {
    "padded": calls(60, "float16")["window"],
    "wide": calls(512, "bfloat16")["window"],
    "chosen": (3, trained(choosing), *[shaped(1, 512, 2, 64)] * 3, shaped(1, 1, 8, 2, dtype="int32")),
    "split keys": (3, trained(aj.attention), shaped(1, 100, 8, 128), *[shaped(1, 30000, 2, 128)] * 2),
}


@pytest.mark.parametrize(
    ("name", "capability", "family"),
    [(name, "9.0", "hopper") for name in LAUNCHED] + [(name, "8.0", "warp") for name in LAUNCHED if name != "wide"],
)
def test_a_gpu_launch_gets_every_address_of_its_plan(name, capability, family, monkeypatch):
    """The driver and the launcher are stand-ins. The plans, the custom calls and the handler are the real ones."""
    launches = []

    class Launcher:
        counters = None

        def __init__(self, plan, *_):
            self.names = plan.names

        def __call__(self, addresses, stream):
            launches.append((self.names, addresses))

    jax.clear_caches()
    place = SimpleNamespace(context=SimpleNamespace(multiprocessors=132), current=False, entered=contextlib.nullcontext)
    monkeypatch.setattr(gpu, "_device", lambda: SimpleNamespace(compute_capability=capability, local_hardware_id=0))
    monkeypatch.setattr(gpu.nvrtc, "unavailable", lambda: None)
    monkeypatch.setattr(gpu.driver, "place", lambda _: place)
    monkeypatch.setattr(gpu, "Launcher", Launcher)
    monkeypatch.setattr(gpu, "_launcher", gpu._launcher.__wrapped__)
    made, call = [], ffi.call
    monkeypatch.setattr(ffi, "call", lambda *x: made.append(x) or call(*x))
    _, function, *arrays = LAUNCHED[name]
    text = jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert len(re.findall("custom_call @attentile_cuda", text)) == len(made) == (1 if name == "paged" else 2)
    assert ("xf64>" in text) == any(x.dtype == "float64" for *_, results, _ in made for x in results)
    for _, text, operands, results, _ in made:
        addresses = list(range(len(operands) + len(results)))
        gpu._execute(SimpleNamespace(text=text.encode(), addresses=addresses, ordinal=int, stream=int))
        assert launches[-1][0] <= launches[-1][1].keys() and f'"{family}"' in text
