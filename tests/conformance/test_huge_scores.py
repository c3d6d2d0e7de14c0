"""Derivatives are right however large the LSE is, though one float then has no room for the number of keys."""

import dataclasses

import oracle
import pytest
import torch
import variant_oracle
from harness import (
    BF16,
    CPU,
    CPU_BF16,
    CUDA,
    FP32,
    HOPPER,
    HOPPER_CUT,
    HOPPER_FP16,
    HOPPER_WIDE,
    TILED,
    TRITON,
    WARP_FP16,
    Target,
    needs_the_range_of_float32,
    on,
)
from oracle import Results
from variant_oracle import normal

import attentile
from attentile.compat.flash_attn import flash_attn_interface as flash
from attentile.front import batches, options
from attentile.tools.bench import ring as bench

TILED_FP32, INTERPRETED = Target("tiled", "cpu", FP32), Target("triton", "cpu", FP32)
everywhere = on(*CUDA, TRITON, CPU, CPU_BF16, TILED_FP32)
LEAST = torch.finfo(FP32).min


def assert_close(target, ours, reference, *tensors):
    """`reference(*tensors)` gives what `ours` holds. It runs in float64, and in the target's dtype as a yardstick."""
    exact, rough = reference(*(x.double() for x in tensors)), reference(*tensors)
    for index, (x, true, twin) in enumerate(zip(ours, exact, rough, strict=True)):
        oracle.assert_within_bound(f"result {index}", x, true, [twin.double()], target.dtype)


def with_gradients(function, d_out):
    def run(*tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(out.dtype))

    return run


def swamped(case, padded, **settings):
    """What a huge bias does to the `padded` rows: their scores become equal, and keep their derivatives."""

    def attend(q, k, v, bias, *sinks):
        level = lambda s, b, h, i, j: torch.where(padded[i], s - s.detach(), s)  # noqa: E731
        bias = torch.where(padded[:, None], bias - bias.detach(), bias)
        return variant_oracle.naive(
            case, q, k, v, bias=bias, score_mod=level, sinks=next(iter(sinks), None), **settings
        )[0]

    return attend


def padded_case(target, value, lq=150, lk=70, **fields):
    case, padded = target.dense(lq, lk, **fields), torch.arange(lq, device=target.device) % 100 < 3
    return case, padded, normal(target, lq, lk).masked_fill(padded[:, None], value)


@on(*CUDA, TRITON, CPU, CPU_BF16, TILED_FP32, INTERPRETED)
@pytest.mark.parametrize("value", [-1e9, LEAST, 1e12], ids=["-1e9", "least", "1e12"])
def test_rows_whose_whole_bias_is_huge(target, value):
    case, padded, bias = padded_case(target, value, batch=1, heads=2)
    ours = with_gradients(lambda q, k, v, x: target.call(case, q, k, v, bias=x)[0], case.d_out)
    given = case.q, case.k, case.v, bias
    assert_close(target, ours(*given), with_gradients(swamped(case, padded), case.d_out), *given)


@on(*CUDA, CPU)
@pytest.mark.parametrize(
    ("lq", "lk", "dim", "settings"),
    [(2, 3000, 64, {}), (150, 72, 128, {}), (150, 70, 256, {}), (150, 70, 64, {"deterministic": True})],
    ids=["few queries", "128", "256", "deterministic"],
)
def test_a_huge_bias_on_each_path(target, lq, lk, dim, settings):
    case, padded, bias = padded_case(target, -1e9, lq, lk, dim=dim)
    ours = with_gradients(lambda q, k, v, x: target.call(case, q, k, v, bias=x, **settings)[0], case.d_out)
    streamed = dim == 128 and target.dtype == BF16
    given = case.q, case.k, case.v, bias.to(BF16) if streamed else bias
    assert_close(target, ours(*given), with_gradients(swamped(case, padded), case.d_out), *given)


@pytest.mark.parametrize("value", [-1e9, LEAST])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sdpa_gives_each_key_its_share_of_a_padded_row(device, value):
    q, k, v = (torch.randn(1, 2, n, 64, device=device, requires_grad=True) for n in (1, 70, 70))
    attentile.scaled_dot_product_attention(q, k, v, torch.full((1, 70), value, device=device)).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 1 / 70))


@on(*CUDA, CPU, TILED_FP32, INTERPRETED)
def test_a_sink_that_equals_a_huge_bias(target):
    case = target.dense(20, 70, batch=1)
    padded, bias, sinks = (
        torch.ones(20, dtype=torch.bool, device=target.device),
        normal(target, 20, 70),
        normal(target, 4),
    )
    attend = lambda q, k, v, x, y: target.call(case, q, k, v, bias=x - 1e9, sinks=y - 1e9)[0]  # noqa: E731
    given = case.q, case.k, case.v, bias, sinks * 0
    reference = with_gradients(swamped(case, padded), case.d_out)
    assert_close(target, with_gradients(attend, case.d_out)(*given), reference, *given)


@on(*CUDA, TRITON, CPU, TILED, INTERPRETED)
def test_forward_mode_under_a_huge_bias(target):
    case, padded, bias = padded_case(target, -1e30, batch=1, heads=2)
    tangents = tuple(normal(target, *x.shape, dtype=x.dtype) for x in (case.q, case.k, case.v))

    def pushed(function):
        return lambda *x: torch.func.jvp(function, x, tuple(t.to(x[0].dtype) for t in tangents))

    ours = pushed(lambda *x: target.call(case, *x, bias=bias)[0])(case.q, case.k, case.v)
    assert_close(target, ours, pushed(lambda *x: swamped(case, padded)(*x, bias)), case.q, case.k, case.v)


@on(CPU, TILED)
def test_second_derivatives_under_a_huge_bias(target):
    case, padded, bias = padded_case(target, -1e30, 20, 30)

    def penalty(attend):
        first = torch.func.grad(lambda *x: (attend(*x) * case.d_out).sum(), (0, 1, 2))
        return torch.func.grad(lambda *x: sum(y.square().sum() for y in first(*x)), (0, 1, 2))

    ours = penalty(lambda *x: target.call(case, *x, bias=bias)[0])(case.q, case.k, case.v)
    assert_close(target, ours, penalty(lambda *x: swamped(case, padded)(*x, bias)), case.q, case.k, case.v)


def scaled_up(case, factor):
    return dataclasses.replace(case, q=case.q * factor, k=case.k * factor, d_lse=None)


def exactly_huge(case):
    """Small integers times 256, whose products float32 sums without rounding."""
    return scaled_up(dataclasses.replace(case, q=case.q.mul(4).round(), k=case.k.mul(4).round()), 256)


def assert_right_gradients(results, case, **settings):
    """dq and dk are differences that mostly cancel, times huge keys and queries. Those set the scale of their error."""
    attend = lambda *qkv: variant_oracle.naive(case, *qkv, **settings)[0]  # noqa: E731
    out, dq, dk, dv = with_gradients(attend, case.d_out)(case.q.double(), case.k.double(), case.v.double())
    error = 0.03 if case.q.itemsize == 2 else 1e-4
    for ours, true, size in ((results.out, out, 1), (results.dv, dv, 1), (results.dq, dq, 0), (results.dk, dk, 0)):
        torch.testing.assert_close(ours.double(), true, rtol=error, atol=error * (size or float(case.k.abs().max())))


@everywhere
@pytest.mark.parametrize("factor", [1e4, 1e6, 1e15])
@pytest.mark.parametrize("scale", [None, 0.3, -0.3])
def test_huge_queries_and_keys(target, factor, scale):
    if factor > 1e4:
        needs_the_range_of_float32(target)
    case = scaled_up(target.dense(40, batch=1, heads=2, scale=scale), factor)
    assert_right_gradients(target.run(case), case)


@on(*CUDA, HOPPER_FP16, WARP_FP16, CPU)
@pytest.mark.parametrize(
    ("lq", "lk", "dim", "dim_v"),
    [(300, 400, 128, 128), (300, 400, 192, 128), (150, 200, 256, 256), (2, 3000, 128, 128)],
)
def test_huge_queries_and_keys_on_each_path(target, lq, lk, dim, dim_v):
    check_huge_queries_and_keys(target, lq, lk, dim, dim_v)


@on(HOPPER_CUT, HOPPER_WIDE)
def test_huge_queries_and_keys_where_thread_blocks_share_a_tile(target):
    check_huge_queries_and_keys(target, 150, 700, target.dim, target.dim)


def check_huge_queries_and_keys(target, lq, lk, dim, dim_v):
    case = exactly_huge(target.dense(lq, lk, dim=dim, dim_v=dim_v, causal=True))
    assert_right_gradients(target.run(case), case)
    packed = exactly_huge(target.packed([lq, 0, 7], [lk, 5, 300], dim=dim, dim_v=dim_v, tail=3, scale=-0.1))
    assert_right_gradients(target.run(packed), packed)


@on(*CUDA, CPU)
@pytest.mark.parametrize(
    "settings",
    [
        {"dropout_p": 0.25},
        {"score_mod": lambda s, b, h, i, j: s * 1.7 - (i - j) * 0.3},
        {"mask": lambda b, h, i, j: j % 3 > 0},
    ],
    ids=["dropout", "score function", "mask"],
)
@pytest.mark.parametrize(("lq", "lk"), [(150, 200), (2, 3000)])
def test_huge_queries_and_keys_with_options(target, settings, lq, lk):
    case = scaled_up(target.dense(lq, lk, scale=0.3), 1e4)
    seed = variant_oracle.next_seed(target.device)
    assert_right_gradients(target.run(case, **settings), case, seed=seed, **settings)


@on(*CUDA, TRITON, CPU, CPU_BF16, TILED_FP32, INTERPRETED)
@pytest.mark.parametrize("offset", [2.0**20, -(2.0**20)])
@pytest.mark.parametrize(("lq", "lk"), [(70, 200), (2, 1200)])
def test_scores_that_differ_little_beside_their_size(target, offset, lq, lk):
    """One column adds the same to all products, which float32 still holds exactly. So it changes no weight."""
    case = dataclasses.replace(target.dense(lq, lk, batch=1, heads=2, scale=0.25), d_lse=None)
    for x in (case.q, case.k):
        x.mul_(2).round_().div_(2)[..., 0] = 0
    shifted = dataclasses.replace(case, q=case.q.clone(), k=case.k.clone())
    shifted.q[..., 0], shifted.k[..., 0] = 1024, offset / 1024
    out, _, dq, dk, dv = target.run(shifted)
    dq[..., 0] = dk[..., 0] = 0
    oracle.check(Results(out, None, dq, dk, dv), case)


@everywhere
@pytest.mark.parametrize("size", [1e4, 1e9, -1e9])
def test_equal_huge_scores_share_the_weight(target, size):
    if abs(size) > 1e4:
        needs_the_range_of_float32(target)
    case = target.dense(40, 70, scale=0.3)
    case.q[:], case.k[:] = abs(size), size
    out, _, _, _, dv = target.run(case)
    oracle.check(Results(out, dv=dv), dataclasses.replace(case, q=case.q * 0))


@on(HOPPER)
def test_fp8_gradients_of_huge_scores(target):
    """Rounding changes which key leads, but each row's weights still sum to 1."""
    case = scaled_up(target.dense(200, dim=128), 1e3)
    case.d_out[:] = 1
    results = target.run(case, precision="fp8")
    assert results.dq.isfinite().all() and results.dk.isfinite().all()
    torch.testing.assert_close(
        results.dv.float().sum(1), torch.full((2, 2, 128), 400.0, device="cuda"), rtol=0.01, atol=0
    )


@on(HOPPER)
def test_fp8_under_the_least_bias(target):
    case, padded, bias = padded_case(target, LEAST, dim=128)
    case.d_out[:], case.d_lse = padded[:, None, None], None
    results = target.run(case, bias=bias, precision="fp8")
    mean = case.v.float().mean(1, keepdim=True).repeat_interleave(2, 2)
    torch.testing.assert_close(results.out[:, padded].float(), mean.expand(-1, 6, -1, -1), rtol=0, atol=0.03)
    torch.testing.assert_close(results.dv, torch.full_like(results.dv, 12 / 70), rtol=0.02, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_backward_that_is_given_only_the_lse(device):
    case = Target("", device, BF16).dense(40, 70, scale=0.3)
    case.q[:], case.k[:] = 1e4, 1e4
    settings = {
        "dropout_p": 0.0,
        "softmax_scale": 0.3,
        "causal": False,
        "window_size_left": -1,
        "window_size_right": -1,
    }
    settings |= {"softcap": 0.0, "alibi_slopes": None}
    out, lse, *_ = flash._flash_attn_forward(case.q, case.k, case.v, **settings, return_softmax=False)
    dq, dk, dv = map(torch.empty_like, (case.q, case.k, case.v))
    flash._flash_attn_backward(
        case.d_out, case.q, case.k, case.v, out, lse, dq, dk, dv, **settings, deterministic=False
    )
    oracle.check(Results(out, dv=dv), dataclasses.replace(case, q=case.q * 0, d_lse=None))


@on(*CUDA, CPU)
@pytest.mark.parametrize("by", ["products", "function"])
def test_a_ring_shares_the_weight_of_equal_huge_scores(target, by):
    case, device = (
        dataclasses.replace(target.dense(256, scale=0.3, causal=True), d_lse=None),
        torch.device(target.device),
    )
    if by == "products":
        needs_the_range_of_float32(target)
        case.q[:], case.k[:] = 1e5, 1e5
    problem = batches.dense(case.q, case.k, case.v, True, None, 0.3, False)
    options.apply(problem, score_mod=(lambda s, b, h, i, j: s - 1e12) if by == "function" else None, absolute=True)
    work = bench.rings(problem, 4, backend=target.backend)
    results, _ = bench.in_turn([x.forward() for x in work], device)
    seeds = zip(work, results, bench.split(case.d_out, 4), strict=True)
    gradients, _ = bench.in_turn([x.backward(*result, d_out, None) for x, result, d_out in seeds], device)
    order = torch.cat(bench.split(torch.arange(256, device=device)[None], 4), 1)[0].argsort()
    out, dv = (torch.cat(parts, 1)[:, order] for parts in ([x[0] for x in results], [x[2] for x in gradients]))
    oracle.check(Results(out, dv=dv), dataclasses.replace(case, q=case.q * 0))


def test_merge_shares_the_gradient_of_equal_huge_lses():
    lses = torch.full((4, 1, 2, 3), -1e9, requires_grad=True)
    attentile.merge(torch.randn(4, 1, 3, 2, 8), lses)[1].sum().backward()
    assert torch.equal(lses.grad, torch.full_like(lses, 1 / 4))
