"""`out=` gets the bits that the call would have returned, from the kernels themselves wherever its layout allows."""

import pytest
import torch
from harness import CPU, CUDA, HOPPER, MAIN_TARGETS, TILED, TRITON, WARP, capture, on, same_bits
from paged_harness import paged
from torch.autograd import forward_ad

import attentile
from attentile.front import batches


def calls(target, dim=64):
    """The function and its arguments, for each layout. Packed queries end in rows that no sequence uses."""
    dense, packed = target.dense(20, dim=dim), target.packed([3, 0, 17], tail=4, dim=dim)
    decodes, mixed = paged(target, 1, [40, 0, 7], dim=dim), paged(target, [1, 20], [40, 20], tail=3, dim=dim)
    found = [
        (attentile.attention, (dense.q, dense.k, dense.v), {}),
        (attentile.attention_varlen, (packed.q, packed.k, packed.v, packed.cu_q), {}),
        (attentile.attention_paged, decodes.arguments, {}),
        (attentile.attention_paged, mixed.arguments, {"cu_seqlens_q": mixed.case.cu_q}),
    ]
    return [(function, args, {"causal": True, "backend": target.backend, **more}) for function, args, more in found]


@on(*MAIN_TARGETS, TRITON)
def test_the_kernels_write_to_it(target, monkeypatch):
    for function, args, options in calls(target):
        expected, lse = function(*args, return_lse=True, **options)
        copy = torch.Tensor.copy_
        for with_lse in (True, True, False, False):
            memory = expected.new_full((3, *expected.shape), torch.nan)
            out = memory[1]
            with monkeypatch.context() as patch:
                patch.setattr(
                    torch.Tensor, "copy_", lambda to, x, out=out, copy=copy: 1 / 0 if to is out else copy(to, x)
                )
                result = function(*args, out=out, return_lse=with_lse, **options)
            assert (result[0] if with_lse else result) is out and same_bits(out, expected)
            assert not with_lse or same_bits(result[1], lse)
            assert memory[::2].isnan().all()


@pytest.mark.parametrize("dim", [64, 20])
def test_any_layout_gets_the_output(target, dim):
    for function, args, options in calls(target, dim)[: 2 if dim % 8 else None]:  # a GPU's pages need whole 16 bytes
        expected = function(*args, **options)
        for out in (
            torch.full_like(expected, torch.nan),
            expected.new_zeros(expected.numel() + 1)[1:].view(expected.shape),
            expected.new_zeros(*expected.shape[:-1], 2 * dim)[..., :dim],
            torch._neg_view(torch.zeros_like(expected)),
        ):
            for _ in range(2):
                assert function(*args, out=out.fill_(7), **options) is out and torch.equal(out, expected)


def test_an_axis_of_size_1_may_have_any_stride(target):
    case = target.dense(20, batch=1)
    expected = attentile.attention(case.q, case.k, case.v)
    out = torch.zeros_like(expected).as_strided(expected.shape, (8, *expected.stride()[1:]))
    for _ in range(2):
        assert torch.equal(attentile.attention(case.q, case.k, case.v, out=out.zero_()), expected)


def test_a_call_without_keys_gives_zeros(target):
    case = target.dense(5, 0)
    assert not attentile.attention(case.q, case.k, case.v, out=torch.ones_like(case.q)).any()


def test_the_search_for_a_function_s_bad_index_leaves_it_alone(target):
    case, places = target.dense(20, dim=16, heads=1, kv_heads=1, batch=1), target.index(range(20), torch.int64)
    options = {"mask": lambda b, h, i, j: places[places[j]] <= i}
    expected = attentile.attention(case.q, case.k, case.v, **options)
    assert same_bits(attentile.attention(case.q, case.k, case.v, out=torch.zeros_like(expected), **options), expected)


@on(HOPPER, WARP, CPU)
def test_a_repeat_skips_the_checks_but_still_finds_an_overlap(target, monkeypatch):
    memory = torch.randn(400, 2, 64).to(target.device, target.dtype)[None]
    q, k = memory[:, :2], memory[:, 2:302]
    expected = attentile.attention(q, k, k)
    attentile.attention(q, k, k, out=memory[:, 390:392])
    with monkeypatch.context() as patch:
        patch.setattr(batches, "banded", None)
        assert same_bits(attentile.attention(q, k, k, out=memory[:, 302:304]), expected)
    before = memory.clone()
    for keys, start in ((k, 301), (k, 1), (memory[:, 2:310], 302)):  # a plan may serve a cache that has grown
        with pytest.raises(ValueError, match="out must not overlap"):
            attentile.attention(q, keys, keys, out=memory[:, start : start + 2])
    assert same_bits(memory, before)


@on(CPU)
def test_autograd_learns_of_the_write(target):
    case, out = target.dense(5), torch.ones(2, 5, 4, 64)
    for _ in range(2):
        product = (out * torch.ones((), requires_grad=True)).sum()
        attentile.attention(case.q, case.k, case.v, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda q: 0, TypeError, "out must be a dense torch.Tensor"),
        (lambda q: q[0].clone(), ValueError, "out must have . dims"),
        (lambda q: q[1:].clone(), ValueError, "out must have the output's shape"),
        (lambda q: q.float(), TypeError, "out must have the output's dtype, torch.float64"),
        (lambda q: q.to("meta"), ValueError, "out is on meta"),
        (lambda q: q, ValueError, "out must not overlap q"),
        (lambda q: q[:1].clone().expand(q.shape), ValueError, "out must not be an expanded view"),
        (lambda q: q.clone().requires_grad_(), ValueError, "no gradients"),
    ],
)
def test_a_bad_one_is_refused(make, error, words):
    for function, args, options in calls(TILED, 8):
        with pytest.raises(error, match=words):
            function(*args, out=make(args[0]), **options)


def test_derivatives_are_refused():
    x, out = torch.randn(2, 1, 5, 2, 8)
    learned = x.clone().requires_grad_()
    for arguments in ({"v": learned}, {"v": x, "sinks": learned[0, 0, :, 0]}):
        with pytest.raises(ValueError, match="no gradients"):
            attentile.attention(x, x, **arguments, out=out)
        with torch.no_grad():
            assert not attentile.attention(x, x, **arguments, out=out).requires_grad
    with forward_ad.dual_level(), pytest.raises(ValueError, match="no derivatives"):
        attentile.attention(x, x, forward_ad.make_dual(x, x), out=out)


@on(HOPPER, CPU)
def test_compiled_code_writes_to_it(target):
    for function, args, options in calls(target):
        torch.compiler.reset()
        expected = function(*args, **options)
        out = torch.full_like(expected, torch.nan)
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        assert compiled(*args, out=out, **options) is out and same_bits(out, expected)


@on(*CUDA, TRITON)
def test_a_replay_writes_to_it(target):
    for function, args, options in calls(target):
        out = function(*args, **options)
        function(*args, out=out, **options)
        graph, _ = capture(lambda function=function, args=args, out=out, x=options: function(*args, out=out, **x))
        args[0].mul_(2), out.fill_(torch.nan)
        graph.replay()
        assert same_bits(out, function(*args, **options))
