"""A Selection gives what the dense mask of its lists gives."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import jax_oracle as oracle
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_oracle import Case, assert_close, normal, with_gradients

import attentile.jax as aj

DTYPES = {"cpu": "float32", "tiled": "float32", "warp": "bfloat16", "hopper": "bfloat16"}


def lists(*shape, blocks):
    """With repeats, gaps and an empty list."""
    indices = np.random.default_rng(0).integers(-1, blocks, shape, dtype=np.int32)
    indices[..., -1, :] = -1
    return indices


def listed(indices, query_block=1, key_block=1, offsets=None):
    """The mask function that says the same."""

    def mask(b, h, i, j):
        whole = jnp.asarray(indices if offsets is None else indices[None])
        row = i // query_block if offsets is None else jnp.int32(offsets)[b] + i
        return (whole[b % len(whole), h * whole.shape[1] // 4, row] == j // key_block).any()

    return mask


def case(indices, query_block=1, key_block=1, also=None, options=dict, **sizes):
    same = listed(indices, query_block, key_block, sizes.get("offsets", [None])[0])

    def ours(**learned):
        selection = aj.Selection(indices, query_block=query_block, key_block=key_block)
        return options(**learned) | {"mask": selection if also is None else aj.Mask(also) & selection}

    def twin(**learned):
        return options(**learned) | {"mask": same if also is None else lambda *at: same(*at) & also(*at)}

    return Case(options=ours, twin=twin, **sizes)


def learning(table, sinks):
    return {"score_mod": lambda s, b, h, i, j: s + table[h, (i + j) % 5], "sinks": sinks}


OFFSETS = (0, 30, 30, 65), (0, 50, 58, 85)
CASES = {
    "tokens": case(lists(2, 2, 70, 9, blocks=90), options=lambda: {"causal": True}),
    "blocks": case(lists(1, 4, 5, 11, blocks=9), 15, 11, also=lambda b, h, i, j: (i + j + h) % 3 > 0),
    "packed": case(lists(1, 70, 3, blocks=7), 1, 4, offsets=OFFSETS, options=lambda: {"window": (20, 5)}),
    "tiles": case(lists(2, 4, 4, 3, blocks=5), 64, 64, rows=200, columns=300, dim=64),
    "ordered": case(lists(2, 1, 70, 9, blocks=90), options=lambda: {"deterministic": True}),
    "one list": case(np.int32([[[[0, 0]]]]), 1000, 1000),
    "no keys": case(lists(2, 1, 70, 0, blocks=90)),
    "learned": case(
        lists(2, 2, 9, 4, blocks=45), 8, 2, options=learning, learned={"table": normal(5, 4, 5), "sinks": normal(6, 4)}
    ),
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *(
            pytest.param(x, y, marks=[pytest.mark.slow] * (n > 2))
            for x in ("cpu", "tiled")
            for n, y in enumerate(CASES)
        ),
        *(pytest.param("warp", x, marks=pytest.mark.gpu) for x in ("tokens", "blocks", "packed", "ordered", "no keys")),
        pytest.param("hopper", "tiles", marks=pytest.mark.gpu),
    ],
)
def test_it_equals_a_dense_mask(backend, name):
    oracle.check(CASES[name], backend, DTYPES[backend])


on_each = pytest.mark.parametrize("backend", ["cpu", "tiled", pytest.param("warp", marks=pytest.mark.gpu)])


@on_each
def test_keys_that_nobody_chose_may_be_nan(backend):
    own = dataclasses.replace(case(lists(1, 70, 3, blocks=10), offsets=OFFSETS), kv_heads=1)
    arrays, cotangents = own.arrays(DTYPES[backend])
    clean = oracle.results(lambda **x: own.ours(backend, **x), arrays, cotangents)
    arrays["k"][10:50] = arrays["v"][68:] = np.nan
    assert_close(oracle.results(lambda **x: own.ours(backend, **x), arrays, cotangents), clean, 0.01)


@on_each
def test_lists_over_pages_hold_positions(backend):
    q, (k, v) = normal(0, 1, 2, 4, 32, dtype=DTYPES[backend]), normal(1, 2, 3, 16, 2, 32, dtype=DTYPES[backend])
    indices = np.int32([[[[0, 12, 13], [17, -1, 14]]]])  # the first is evicted, and the second partly so
    layout = {"page_table": np.int32([[2, 0, 1]]), "lengths": np.int32([40]), "evicted": np.int32([100])}
    found = aj.attention_paged(q, k, v, **layout, mask=aj.Selection(indices, key_block=8), backend=backend)
    kept = (indices[..., None] == (100 + np.arange(40)) // 8).any(3)
    k, v = (np.float32(x)[[2, 0, 1]].reshape(1, 48, 2, 32)[:, :40] for x in (k, v))
    assert_close(np.float32(found), jax.nn.dot_product_attention(np.float32(q), k, v, mask=kept), 0.01)


@on_each
@pytest.mark.parametrize("value", [-2, 3])
def test_a_bad_value_raises_or_spoils_its_rows(backend, value):
    x, indices = normal(0, 1, 24, 2, 32, dtype=DTYPES[backend]), np.zeros((1, 2, 3, 2), np.int32)
    indices[0, 1, 1, 1] = value

    def call():
        mask = aj.Selection(indices, query_block=8, key_block=8)
        return np.float32(aj.attention(x, x, x, mask=mask, backend=backend))

    if backend == "cpu":
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="Selection's indices must be"):
            call()
    else:
        expected = np.zeros(x.shape, bool)
        expected[0, 8:16, 1] = True
        assert np.array_equal(np.isnan(call()), expected)


Q, (K, V), INDICES = normal(0, 4, 24, 4, 16), normal(1, 2, 4, 24, 2, 16), lists(4, 2, 24, 5, blocks=24)


def test_vmap_joins_the_lists():
    def one(q, k, v, indices):
        return aj.attention(q, k, v, mask=aj.Selection(indices))

    def mapped(*arrays):
        return jax.vmap(one)(*(x.reshape(2, 2, *x.shape[1:]) for x in (*arrays, INDICES))).reshape(Q.shape)

    assert "while" not in jax.jit(mapped).lower(Q, K, V).as_text()
    assert_close(with_gradients(mapped, Q, K, V), with_gradients(lambda *x: one(*x, INDICES), Q, K, V))


@pytest.mark.parametrize(
    ("shape", "heads", "dropout"),
    [
        ((2, 2), 2, 0),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [((1, 4), 2, 0), ((2, 2), 4, 0), ((2, 2), 1, 0), ((4, 1), 2, 0.3)]
        ),
    ],
)
def test_the_lists_are_sharded_with_the_call(shape, heads, dropout):
    mesh = jax.make_mesh(shape, ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    indices = lists(4, heads, 24, 5, blocks=24)

    def step(q, k, v, indices):
        options = {"mask": aj.Selection(indices), "dropout_p": dropout, "dropout_key": jax.random.key(0)}
        return with_gradients(lambda *x: aj.attention(*x, **options), q, k, v)

    def placed(x, dim):
        names = {0: "data", dim: "model" if x.shape[dim] % shape[1] == 0 else None}
        return jax.device_put(x, NamedSharding(mesh, P(*map(names.get, range(3)))))

    arrays = *(placed(x, 2) for x in (Q, K, V)), placed(indices, 1)
    with jax.set_mesh(mesh):
        program = jax.jit(step).lower(*arrays).compile()
        found = program(*arrays)
    assert dropout or shape[1] > 2 or not re.search("all-gather|all-to-all", program.as_text())
    assert_close(found, step(Q, K, V, indices))


@pytest.mark.parametrize("backend", ["cpu", "tiled"])
def test_memory_is_linear(backend):
    def loss(q, k, v, indices):
        return aj.attention(q, k, v, mask=aj.Selection(indices, key_block=4), backend=backend).sum()

    x, indices = jax.ShapeDtypeStruct((1, 32768, 1, 64), "float32"), jax.ShapeDtypeStruct((1, 1, 32768, 16), "int32")
    program = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x, indices).compile()
    assert program.memory_analysis().temp_size_in_bytes <= 8 * 4 * x.size


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: aj.Selection(np.float32(INDICES)), TypeError, "int32 or int64"),
        (lambda: aj.Selection(INDICES, key_block=0), ValueError, "key_block must be from 1"),
        (lambda: aj.Selection(INDICES, query_block=2.0), TypeError, "query_block must be an int"),
        (lambda: aj.Selection(INDICES) & aj.Selection(INDICES), TypeError, "one Selection"),
        (lambda: aj.Selection(INDICES) & 3, TypeError, "joins a Selection"),
        (lambda: aj.attention(Q, K, V, mask=aj.Selection(INDICES[0])), ValueError, r"\(4 or 1, Hs, 24, K\)"),
        (lambda: aj.attention(Q, K, V, mask=aj.Selection(INDICES[:3])), ValueError, r"\(4 or 1, Hs, 24, K\)"),
        (lambda: aj.ring_attention(Q, K, V, axis_name="x", mask=aj.Selection(INDICES)), TypeError, "Selection as mask"),
    ],
)
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_an_array_joins_from_either_side():
    kept, selection = normal(2, 24, 24) > 0, aj.Selection(INDICES)
    expected = aj.attention(Q, K, V, mask=kept & (np.repeat(INDICES, 2, 1)[..., None] == np.arange(24)).any(3))
    for mask in (kept & selection, jnp.asarray(kept) & selection, selection & kept):
        assert_close(aj.attention(Q, K, V, mask=mask), expected)
