"""JAX's transformations, and calls that are sharded over four devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_oracle import assert_close, normal, with_gradients

import attentile.jax as aj

Q, (K, V) = normal(0, 4, 24, 4, 16), normal(1, 2, 4, 24, 2, 16)
BIAS, TABLE = normal(2, 4, 4, 24, 24), normal(3, 4, 5)


def layer(q, k, v, bias, table, **options):
    """It reads `b` and `h` in every way: as the indices of arrays that are split with them, and as numbers."""

    def score_mod(s, b, h, i, j):
        return s + bias[b, h, i, j] + table[h, (i - j + b) % 5] * (h + 1)

    return aj.attention(q, k, v, causal=True, score_mod=score_mod, sinks=table[:, 0], return_lse=True, **options)


def mesh(shape, names, kind=AxisType.Auto):
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


@pytest.mark.parametrize(
    ("entries", "options"),
    [(2, {}), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(1, {}), (2, {"dropout_p": 0.3})])],
)
def test_vmap_equals_a_loop(entries, options):
    q, bias = (x[: 2 * entries].reshape(2, entries, *x.shape[1:]) for x in (Q, BIAS))
    k, v = K[:entries], V[:entries]

    def one(q, k, v, bias, table):
        def score_mod(s, b, h, i, j):
            return s + bias[b, h, i, j] + table[h, (i + b) % 5]

        return aj.attention(q, k, v, score_mod=score_mod, dropout_key=jax.random.key(0), **options)

    def loop(q, k, v, bias, table):
        return jax.lax.map(lambda x: one(x[0], k, v, x[1], table), (q, bias))

    mapped = jax.vmap(one, (0, None, None, 0, None))
    assert ("while" in jax.jit(mapped).lower(q, k, v, bias, TABLE).as_text()) == bool(options)
    assert_close(with_gradients(mapped, q, k, v, bias, TABLE), with_gradients(loop, q, k, v, bias, TABLE))


def test_scan_and_remat():
    def stack(wrap):
        step = wrap(lambda x, k: (aj.attention(x, k, k, causal=True), None))
        return with_gradients(lambda q, keys: jax.lax.scan(step, q, keys)[0], Q, np.stack([K, V]))

    def unrolled(q, keys):
        for k in keys:
            q = jax.nn.dot_product_attention(q, k, k, is_causal=True)
        return q

    assert_close(stack(jax.checkpoint), with_gradients(unrolled, Q, np.stack([K, V])))


@pytest.mark.slow
def test_eager_calls_and_nested_vmap():
    expected = jax.nn.dot_product_attention(Q, K, V)
    with jax.disable_jit():
        assert_close(aj.attention(Q, K, V), expected)
    nested = jax.vmap(jax.vmap(aj.attention))(*(x.reshape(2, 2, 1, *x.shape[1:]) for x in (Q, K, V)))
    assert_close(nested.reshape(Q.shape), expected)


def test_derivatives_that_do_not_exist_raise():
    with pytest.raises(NotImplementedError, match="first gradients only"):
        jax.make_jaxpr(jax.grad(lambda q: jax.grad(lambda q: aj.attention(q, K, V).sum())(q).sum()))(Q)
    with pytest.raises(NotImplementedError, match="no gradients"):
        jax.make_jaxpr(jax.grad(lambda q: aj.attention_paged(q, K, V, np.zeros((4, 1), int), np.ones(4, int)).sum()))(Q)


def test_memory_is_linear():
    def bytes_at(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 64), "float32")
        step = jax.grad(lambda *x: aj.attention(*x, causal=True).sum(), (0, 1, 2))
        return jax.jit(step).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert bytes_at(32768) <= 3 * 32768 * 2 * 64 * 4


@pytest.mark.parametrize(
    ("shape", "kind", "dropout", "replicated"),
    [
        ((2, 2), AxisType.Auto, 0, ()),
        pytest.param((2, 2), AxisType.Explicit, 0, ("4,5", "4"), marks=pytest.mark.slow),
        pytest.param((1, 4), AxisType.Auto, 0, ("4,24,2,16",), marks=pytest.mark.slow),  # two devices to a key head
        pytest.param((4, 1), AxisType.Auto, 0.3, (), marks=pytest.mark.slow),
    ],
)
def test_a_sharded_call_gathers_nothing(shape, kind, dropout, replicated):
    """But for the gradients of inputs that every device has whole, which have the shapes in `replicated`."""
    devices = mesh(shape, ("data", "model"), kind)
    keys = P("data", None, "model" if shape[1] <= 2 else None)
    specs = P("data", None, "model"), keys, keys, P("data", "model"), P()
    arrays = [jax.device_put(x, NamedSharding(devices, s)) for x, s in zip((Q, K, V, BIAS, TABLE), specs, strict=True)]

    def step(*arrays):
        return with_gradients(lambda *x: layer(*x, dropout_p=dropout, dropout_key=jax.random.key(0)), *arrays)

    with jax.set_mesh(devices):
        program = jax.jit(step).lower(*arrays).compile()
        found = program(*arrays)
    gathered = re.findall(r"\[([\d,]*)\]\S* (?:all-gather|all-to-all)", program.as_text())
    assert len(gathered) <= 2 and set(gathered) == set(replicated)
    assert found[1][0].sharding.is_equivalent_to(arrays[0].sharding, 4)
    assert_close(found, step(Q, K, V, BIAS, TABLE))


@pytest.mark.slow
def test_other_shardings_give_the_same_result():
    """Split by length; and by heads with dropout, where each device must draw what a lone one would."""
    devices = mesh((4,), ("x",))

    def call(q, k, v):
        return aj.attention(q, k, v, causal=True, dropout_p=0.3, dropout_key=jax.random.key(0))

    for spec in (P(None, "x"), P(None, None, "x")):
        q = jax.device_put(Q, NamedSharding(devices, spec))
        assert_close(with_gradients(call, q, K, V), with_gradients(call, Q, K, V))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "tiled"])
def test_pages_and_packed_batches_are_sharded_and_mapped(backend):
    """The mask reads at an index that only the device knows, so a probe runs too."""
    table, lengths, ids = (
        np.int32([[0, 1], [2, 3], [1, 2], [3, 0]]),
        np.int32([48, 30, 0, 25]),
        np.int32(Q[..., 0, 0] > 0),
    )

    def paged(q, k, v, table, lengths, ids):
        def mask(b, h, i, j):
            return jnp.asarray(ids)[b, jnp.asarray(ids)[b, j % 24] + h] == 1

        return aj.attention_paged(q, k, v, table, lengths, mask=mask, backend=backend)

    def packed(q, k, v, table, lengths, ids):
        return aj.attention_varlen(q[0], k[0], v[0], np.int32([0, 9, 20]), alibi_slopes=TABLE[:, 0], backend=backend)

    arrays, devices = (Q, K, V, table, lengths, ids), mesh((2, 2), ("data", "model"))
    for call, batch in ((packed, None), (paged, "data")):
        specs = P(batch, None, "model"), *[P(None, None, "model")] * 2, *[P(batch)] * 3
        sharded = [jax.device_put(x, NamedSharding(devices, spec)) for x, spec in zip(arrays, specs, strict=True)]
        program, expected = jax.jit(call).lower(*sharded).compile(), call(*arrays)
        assert "all-gather" not in program.as_text()
        assert_close(program(*sharded), expected)
    halves = [x if x is K or x is V else x.reshape(2, 2, *x.shape[1:]) for x in arrays]
    assert_close(jax.vmap(paged, (0, None, None, 0, 0, 0))(*halves).reshape(Q.shape), expected)


@pytest.mark.parametrize("manual", [{"data", "model"}, pytest.param({"data"}, marks=pytest.mark.slow)])
def test_shard_map(manual):
    def call(q, k, v, slopes):
        return aj.attention(q, k, v, score_mod=lambda s, b, h, i, j: s - slopes[j % 5] * abs(i - j))

    spec, devices = P("data", None, "model" if "model" in manual else None), mesh((2, 2), ("data", "model"))
    mapped = jax.shard_map(call, mesh=devices, in_specs=(spec, spec, spec, P()), out_specs=spec, axis_names=manual)
    assert_close(with_gradients(mapped, Q, K, V, TABLE[0]), with_gradients(call, Q, K, V, TABLE[0]))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (24, {"causal": True, "dropout_p": 0.2}),
        pytest.param(24, {"causal": True, "backend": "tiled"}, marks=pytest.mark.slow),
        pytest.param(24, {"window": (7, 0)}, marks=pytest.mark.slow),
        pytest.param(24, {"scale": 0.4, "plain": True}, marks=pytest.mark.slow),
        pytest.param(12, {"causal": True, "plain": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_ring_equals_the_whole(columns, options):
    def call(attend, q, k, v, table):
        given = options | {"dropout_key": jax.random.key(0), "return_lse": True}
        if not given.pop("plain", False):
            given |= {"score_mod": lambda s, b, h, i, j: s + table[h, (i + 2 * j) % 5], "sinks": table[:, 0]}
        return attend(q, k, v, **given)

    def ring(*arrays):
        return call(lambda *x, **given: aj.ring_attention(*x, axis_name="x", **given), *arrays)

    rows = P(None, "x")
    ring = jax.shard_map(
        ring, mesh=mesh((4,), ("x",)), in_specs=(rows,) * 3 + (P(),), out_specs=(rows, P(None, None, "x"))
    )
    arrays = Q, K[:, :columns], V[:, :columns], TABLE
    assert_close(with_gradients(ring, *arrays), with_gradients(lambda *x: call(aj.attention, *x), *arrays))


@pytest.mark.gpu
@pytest.mark.parametrize("graph_size", [1, 1000], ids=["command buffer", "stream"])
def test_each_run_finds_the_tile_counters_at_zero(graph_size):
    def layers(backend, x):
        for _ in range(3):  # the later ones get memory that the earlier ones used
            x = aj.attention(x, x, x, causal=True, backend=backend) + x[:, ::-1]
        return x

    ours = jax.jit(layers, static_argnums=0, compiler_options={"xla_gpu_graph_min_graph_size": graph_size})
    for seed in range(3):
        x = jnp.asarray(normal(seed, 4, 1000, 16, 128), jnp.bfloat16) / 8  # more tiles than multiprocessors
        assert_close(ours("hopper", x), jax.jit(layers, static_argnums=0)("tiled", x), 0.03)


@pytest.mark.gpu
def test_a_command_buffer_replays_with_new_lengths():
    x = jnp.asarray(normal(0, 400, 2, 64), jnp.bfloat16)

    def stack(backend, x, offsets):
        def loss(x):
            return jnp.float32(aj.attention_varlen(2 * x, x, x, offsets, causal=True, backend=backend)).sum()

        return jax.value_and_grad(loss)(x)

    flags = {"xla_gpu_graph_min_graph_size": 1}
    ours = jax.jit(stack, static_argnums=0, compiler_options=flags)
    for offsets in ([0, 100, 400], [0, 300, 350], [0, 1, 2], [0, 100, 400]):
        expected = jax.jit(stack, static_argnums=0)("tiled", x, jnp.int32(offsets))
        assert_close(ours("hopper", x, jnp.int32(offsets)), expected, 0.03)
