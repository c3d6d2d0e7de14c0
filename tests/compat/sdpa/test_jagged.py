"""`scaled_dot_product_attention` on jagged tensors, beside PyTorch's on each sequence in float64."""

import pytest
import torch
import torch.nn.functional as F
from harness import CPU, HOPPER, on
from torch.nested import nested_tensor_from_jagged

from attentile import scaled_dot_product_attention


def jagged(values, offsets, lengths=None):
    """From `(rows, ..., dim)` to `(B, ..., ragged, dim)`, as a layer's projection and transposition make it."""
    return nested_tensor_from_jagged(values, offsets, lengths).transpose(1, -2)


def check(target, queries, keys, heads=((4,), (4,)), function=scaled_dot_product_attention, **options):
    """`queries` and `keys` are offsets, perhaps with lengths. Rows that no sequence uses hold NaN."""
    torch.manual_seed(0)
    layouts = {id(side): [torch.tensor(x, device=target.device) for x in side] for side in (queries, keys)}
    sides, leaves, spans = (queries, keys, keys), [], []
    for side, shape in zip(sides, ((*heads[0], 64), (*heads[1], 64), (*heads[1], 32)), strict=True):
        lengths = side[1] if len(side) > 1 else torch.tensor(side[0]).diff().tolist()
        spans.append([slice(start, start + length) for start, length in zip(side[0], lengths, strict=False)])
        x = torch.full((side[0][-1], *shape), torch.nan)
        for rows in spans[-1]:
            x[rows].normal_()
        leaves.append(x.to(target.device, target.dtype).requires_grad_())
    given = [jagged(x, *layouts[id(side)]) for x, side in zip(leaves, sides, strict=True)]
    out = function(*given, **options)
    assert out.shape == (*given[0].shape[:-1], 32)  # the same ragged size, so that it adds to the layer's input
    values = out.transpose(1, -2).values()
    ours = torch.cat([values[rows] for rows in spans[0]]).double()
    sequences = (
        [x[at].double().transpose(0, -2) for x, at in zip(leaves, rows, strict=True)]
        for rows in zip(*spans, strict=True)
    )
    exact = torch.cat([F.scaled_dot_product_attention(*x, **options).transpose(0, -2) for x in sequences])
    results = ((x, *torch.autograd.grad(x.sin().sum(), leaves)) for x in (ours, exact))
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= (1e-5 if target.dtype == torch.float32 else 0.02) * expected.norm()


SELF, OTHER, HOLES = ([0, 5, 5, 22, 23],), ([0, 9, 12, 15, 40],), ([2, 10, 12, 30, 35], [3, 2, 18, 1])


@on(HOPPER, CPU)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(SELF, SELF), (SELF, OTHER), (HOLES, HOLES), (OTHER, HOLES)], ids=str)
def test_each_sequence_attends_alone(target, queries, keys, is_causal):
    check(target, queries, keys, is_causal=is_causal, scale=0.2)


@on(CPU)
@pytest.mark.parametrize("heads", [((), ()), ((4,), (2,)), ((4, 3), (2, 3))], ids=str)
def test_any_dims_of_heads(target, heads):
    check(target, SELF, OTHER, heads, enable_gqa=heads[0] != heads[1])


@on(CPU)
@pytest.mark.parametrize("keys", [SELF, OTHER], ids=str)
@pytest.mark.slow
def test_it_compiles_whole(target, keys):
    torch.compiler.reset()
    function = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    check(target, SELF, keys, function=function, is_causal=True)


@pytest.mark.slow
def test_holes_compile_too():
    """The graph returns values, since PyTorch's compiler fails on any result with holes that needs a gradient."""

    def layer(x):
        x = x.transpose(1, 2)
        return scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).values()

    values = torch.randn(35, 4, 8, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    outs = [f(nested_tensor_from_jagged(values, *map(torch.tensor, HOLES))) for f in (compiled, layer)]
    torch.testing.assert_close(*((x, torch.autograd.grad(x.sin().sum(), values)) for x in outs))


def test_a_ragged_batch_dim():
    x = nested_tensor_from_jagged(torch.randn(5, 2, 7, 8), torch.tensor([0, 2, 5]))
    out = scaled_dot_product_attention(x, x, x)
    assert out.shape == x.shape
    torch.testing.assert_close(out.values(), F.scaled_dot_product_attention(*[x.values()] * 3))


def test_equal_offsets_need_not_be_shared_and_the_longest_length_is_kept():
    parts = [torch.randn(3, 2, 8), torch.randn(6, 2, 8)]
    q, k, v = (torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2) for _ in range(3))
    ours, theirs = (f(q, k, v).transpose(1, 2) for f in (scaled_dot_product_attention, F.scaled_dot_product_attention))
    torch.testing.assert_close(ours.to_padded_tensor(0.0), theirs.to_padded_tensor(0.0))


def test_bad_input_is_named():
    def make(*offsets, heads=2):
        return jagged(torch.zeros(9, heads, 8), torch.tensor(offsets))

    x = make(0, 4, 9)
    for given, error, words in [
        ((x, torch.zeros(2, 2, 4, 8), x), TypeError, "so key must be one too"),
        ((torch.zeros(2, 2, 4, 8), x, x), TypeError, "or all three jagged"),
        ((x, x, x, torch.ones(4, 4).bool()), ValueError, "no attn_mask"),
        ((x, x, make(0, 5, 9)), ValueError, "value must have the offsets"),
        ((make(0, 9), x, x), ValueError, "same batch size"),
        ((make(0, 4, 9, heads=4), x, x), ValueError, "enable_gqa"),
        ((make(0, 4, 12), x, x), ValueError, r"query\.offsets\(\) ends at 12"),
    ]:
        with pytest.raises(error, match=words):
            scaled_dot_product_attention(*given)
