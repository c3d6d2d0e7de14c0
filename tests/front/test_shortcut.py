"""A call that was seen before skips its checks. It must give what the whole way gives, whatever has changed."""

import functools
import random

import pytest
import torch
from harness import CPU, CPU_BF16, HOPPER, WARP, on, same_bits
from torch.utils.checkpoint import checkpoint

import attentile
from attentile.compat.transformers import attending
from attentile.core.band import UNBOUNDED
from attentile.front import batches, dispatch, shortcut

pytestmark = on(HOPPER, WARP, CPU, CPU_BF16)


def afresh(function, *args, **options):
    torch.manual_seed(0)
    return function.__wrapped__(*args, **options)


def agrees(function, *args, **options):
    """Twice, so that the second is a repeat."""
    expected = afresh(function, *args, return_lse=True, **options)
    for _ in range(2):
        torch.manual_seed(0)
        results = function(*args, return_lse=True, **options)
        assert all(same_bits(x, y) and x.stride() == y.stride() for x, y in zip(results, expected, strict=True))


def normal(target, *shape):
    return torch.randn(shape).to(target.device, target.dtype)


def kinds(target):
    """The function, the arguments and the options of each kind of call that has a shortcut, with new values."""
    q, k, v = normal(target, 3, 2, 40, 2, 64)
    found = {
        "plain": (attentile.attention, (q, k, v), {"causal": True, "window": [9, 0]}),
        "padded": (attentile.attention, (q, k, v), {"mask": normal(target, 2, 1, 1, 40) > 0}),
        "biased": (attentile.attention, (q, k, v), {"bias": normal(target, 40, 40)}),
        "dropout": (attentile.attention, (q, k, v), {"dropout_p": 0.3}),
    }
    offsets = target.index([0, random.randrange(40) if target.device == "cuda" else 9, 40])  # a CPU plans for them
    found["packed"] = attentile.attention_varlen, (q[0], k[0], v[0], offsets), {}
    if target.device == "cuda":
        table = target.index([random.sample([0, 1], 2)] * 2)
        found["paged"] = attentile.attention_paged, (q[:, :1], k, v, table, target.index([random.randrange(80), 3])), {}
    return found


def test_a_repeat_skips_the_checks_and_reads_the_new_tensors(target, monkeypatch):
    random.seed(0), torch.manual_seed(1)
    first, second = kinds(target), kinds(target)
    for function, args, options in first.values():
        function(*args, **options)
    expected = {kind: afresh(function, *args, **options) for kind, (function, args, options) in second.items()}
    monkeypatch.setattr(batches, "banded", None)
    for kind, (function, args, options) in second.items():
        torch.manual_seed(0)
        assert same_bits(function(*args, **options), expected[kind]), kind


def test_a_change_of_lengths_is_noticed(target):
    (q, k, v, d_out), offsets = normal(target, 4, 40, 2, 64), target.index([0, 7, 40])
    for middle, end in ((7, 40), (7, 40), (30, 40), (30, 40), (30, 35), (30, 35), (7, 40)):
        offsets[1], offsets[2] = middle, end
        agrees(attentile.attention_varlen, q, k, v, offsets)
        found = []
        for function in (attentile.attention_varlen, attentile.attention_varlen.__wrapped__):
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            found.append(torch.autograd.grad(function(*leaves, offsets, deterministic=True), leaves, d_out))
        assert all(map(same_bits, *found))
    if target.device == "cpu":
        offsets[1] = 41
        with pytest.raises(ValueError, match="must not decrease"):
            attentile.attention_varlen(q, k, v, offsets, return_lse=True)


def test_any_change_of_signature_is_noticed(target):
    """Calls are drawn from few choices, so most differ from an earlier one in a single respect."""
    draw, memory = random.Random(0), normal(target, 4, 2 * 40 * 2 * 64 + 8)
    views = [
        lambda x: x[:-8].view(2, 40, 2, 64),
        lambda x: x[1:-7].view(2, 40, 2, 64),
        lambda x: x[:-8].view(2, 2, 40, 64).transpose(1, 2),
        lambda x: torch._neg_view(x[:-8].view(2, 40, 2, 64)),
    ]
    settings = [{}, {"causal": True}, {"deterministic": True}, {"scale": 1.0}, {"softcap": 1.0}, {"window": (3, 0)}]
    for _ in range(150):
        q, k, v = (draw.choices(views, [9, 1, 1, 1])[0](memory[draw.randrange(3)]) for _ in range(3))
        agrees(attentile.attention, q, k, v, **draw.choice(settings))


def test_an_equal_value_of_a_wrong_type_is_still_refused(target):
    x = normal(target, 1, 9, 1, 64)
    for name, good, bad in (("scale", 1, True), ("causal", True, 1.0), ("window", (1, 0), (1.0, 0))):
        agrees(attentile.attention, x, x, x, **{name: good})
        with pytest.raises(TypeError, match=name):
            attentile.attention(x, x, x, return_lse=True, **{name: bad})


def test_the_state_of_torch_is_noticed(target):
    x = normal(target, 1, 9, 1, 64).requires_grad_()
    with torch.no_grad():
        agrees(attentile.attention, x, x, x)
        with torch.autocast(target.device, torch.float16):
            assert attentile.attention(x, x, x, return_lse=True)[0].dtype == torch.float16
    assert attentile.attention(x, x, x, return_lse=True)[0].requires_grad
    with torch.inference_mode():
        assert attentile.attention(x, x, x, return_lse=True)[0].is_inference()
    assert not attentile.attention(*[x.detach()] * 3, return_lse=True)[0].is_inference()


@pytest.mark.parametrize(
    ("batch", "queries", "options"), [(1, 1, {}), (3, 1, {"softcap": 5.0}), (2, 3, {"causal": True})]
)
@pytest.mark.parametrize("kept", ["view", "copy", "heads first"])
def test_a_cache_that_grows(target, batch, queries, options, kept, monkeypatch):
    q, cache = normal(target, batch, queries, 4, 64), normal(target, 2, batch, 700, 2, 64)

    def keys(length):
        x = cache[:, :, :length]
        return x if kept == "view" else x.clone() if kept == "copy" else x.transpose(2, 3).contiguous().transpose(2, 3)

    for length in (300, 301, 1, 2, 0, 255, 256, 700):
        agrees(attentile.attention, q, *keys(length), **options)
    with pytest.raises(ValueError, match="v must have the length"):
        attentile.attention(q, keys(400)[0], keys(401)[1], return_lse=True, **options)
    if target.device == "cuda":
        expected = afresh(attentile.attention, q, *keys(555), **options)
        monkeypatch.setattr(batches, "banded", None)
        assert same_bits(attentile.attention(q, *keys(555), return_lse=True, **options)[0], expected)


def test_a_padded_cache_that_grows_with_its_heads_first(target, monkeypatch):
    """As transformers generates for a batch."""
    q, cache = normal(target, 3, 4, 1, 64), normal(target, 2, 3, 2, 700, 64)
    settings = -UNBOUNDED, 0, None, False, 0.0, None, True, False
    for length in (30, 31, 255, 256, 700, 300, 301):
        skips, (k, v) = [0, 7, length - 1], cache[:, :, :, :length].clone()
        first, lengths, last = map(target.index, (skips, [length - x for x in skips], [length - 1] * 3))
        arguments = q, k, v, None, None, None, settings, None, None, None, last, None, first, lengths, first
        real = torch.arange(length, device=target.device) >= first[:, None, None, None]
        expected = attentile.attention(*(x.transpose(1, 2) for x in (q, k, v)), mask=real)
        if length == 301 and target.device == "cuda":
            monkeypatch.setattr(batches, "banded", None)
        for _ in range(2):
            torch.testing.assert_close(attending._attend(*arguments), expected, atol=0.01, rtol=0.02)


def gradients(function, args, options, d_out, saving=lambda x: x):
    """Of the arguments and options that are floats."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
    learned = {"bias": options["bias"].detach().requires_grad_()} if "bias" in options else {}
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), saving):
        out = function(*leaves, **options | learned, deterministic=not learned)
    return torch.autograd.grad(out, [*leaves[:3], *learned.values()], d_out.view(-1)[: out.numel()].view(out.shape))


def test_training_repeats_both_passes_on_the_new_tensors(target, monkeypatch):
    random.seed(0), torch.manual_seed(1)
    first, second, d_out = kinds(target), kinds(target), normal(target, 2, 2, 40, 2, 64)
    first.pop("paged", None)
    expected = {kind: gradients(*second[kind], d_out[1]) for kind in first}
    shortcut.forget()
    for kind in first:
        gradients(*first[kind], d_out[0])
    for kind in first:
        with monkeypatch.context() as patch:
            if kind != "biased":  # its gradient is summed or rounded after the kernels
                patch.setattr(dispatch, "_admit", None)
            results = gradients(*second[kind], d_out[1])
        torch.testing.assert_close(results, expected[kind], **({} if kind == "biased" else {"atol": 0, "rtol": 0}))


def test_saved_tensors_may_come_back_in_another_layout(target):
    plain, d_out = kinds(target)["plain"], normal(target, 2, 40, 2, 64)
    expected = gradients(*plain, d_out)
    for saving in (
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        torch.clone,
        lambda x: torch._neg_view(-x),
    ):
        for _ in range(2):
            assert all(map(same_bits, gradients(*plain, d_out, saving), expected))


def test_a_lazy_zero_is_not_taken_for_a_gradient_with_memory(target):
    x = normal(target, 1, 9, 1, 64).requires_grad_()
    lazy = torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)
    for d_out in (torch.ones_like(x), lazy, lazy):
        (gradient,) = torch.autograd.grad(attentile.attention(x, x, x), x, d_out)
        assert bool(gradient.any()) == (d_out is not lazy)


def test_the_sign_of_a_zero_is_noticed_in_training(target):
    x = normal(target, 1, 9, 1, 64).requires_grad_()
    for zero, causal in ((0.0, True), (-0.0, False), (0.0, True)):
        out = attentile.attention(x, x, x, mask=lambda b, h, i, j, zero=zero: (j <= i) | ((j + 1.0) / zero < 0))
        torch.testing.assert_close(out, attentile.attention(x, x, x, causal=causal))


def test_signatures_do_not_pile_up(target, monkeypatch):
    monkeypatch.setattr(shortcut, "_MOST_SIGNATURES", 8)
    x = normal(target, 1, 9, 1, 64)
    for scale in range(30):
        attentile.attention(x, x, x, scale=scale)
    assert 0 < len(shortcut._known) <= 9


class TestTraining:
    """A repeat has a node of its own, which takes the caller's tensors as they are laid out."""

    LAYOUTS = {  # noqa: RUF012
        "rows first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        "heads first": lambda x: x,
        "one head for all": lambda x: x[:, :1].expand_as(x),
        "one row for all": lambda x: x[:, :1, :1].expand_as(x),
    }

    @staticmethod
    def derivatives(function, tensors, needs, d_out, order=1):
        leaves = [x.detach().requires_grad_(need) for x, need in zip(tensors, needs, strict=True)]
        wanted = [x for x in leaves if x.requires_grad]
        torch.manual_seed(0)
        results = function(*leaves)
        results = (results,) if isinstance(results, torch.Tensor) else results
        seeds = [d_out.view(-1)[: x.numel()].view(x.shape).to(x.dtype) for x in results]
        found = torch.autograd.grad(results, wanted, seeds, create_graph=order > 1)
        if order > 1:
            found = torch.autograd.grad(sum(x.square().sum() for x in found), wanted)
        return type(results[0].grad_fn).__name__, [*results, *found]

    def check(self, target, function, shapes, needs, layout=lambda x: x, order=1):
        """The node of a repeat, whose results must be those of a first call on the same new tensors."""
        torch.manual_seed(1)
        first, second = ([layout(normal(target, *shape)) for shape in shapes] for _ in range(2))
        d_out = normal(target, 1 << 14)
        expected = self.derivatives(function, second, needs, d_out, order)[1]
        for tensors in (first, first, second):
            node, results = self.derivatives(function, tensors, needs, d_out, order)
        torch.testing.assert_close(results, expected)
        assert results[0].stride() == expected[0].stride()
        return node

    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("needs", [(True, True, True), (False, False, True)])
    def test_each_gradient_reaches_its_own_element(self, target, layout, needs):
        """There are as many heads as rows, so that a wrong order of the two has the right shape."""
        sdpa = functools.partial(attentile.scaled_dot_product_attention, dropout_p=0.2, is_causal=True)
        node = self.check(target, sdpa, [(2, 5, 5, 64)] * 3, needs, self.LAYOUTS[layout])
        assert node == "_RepeatBackward" or "for all" in layout

    @pytest.mark.parametrize("order", [1, 2])
    def test_the_lse_and_a_bias(self, target, order):
        def attend(q, k, v, bias):
            return attentile.attention(q, k, v, bias=bias, return_lse=True)

        shapes = [(2, 9, 2, 64), (2, 7, 1, 64), (2, 7, 1, 64), (9, 7)]
        assert self.check(target, attend, shapes, [True] * 4, order=order) == "_RepeatBackward"

    def test_a_second_derivative_passes_through_the_lse_that_nobody_got(self, target):
        sdpa = attentile.scaled_dot_product_attention
        assert self.check(target, sdpa, [(2, 3, 5, 64)] * 3, [True] * 3, order=2) == "_RepeatBackward"

    def test_arguments_that_share_their_memory_keep_their_own_gradients(self, target):
        x, d_out = normal(target, 2, 1, 9, 2, 64)
        expected = self.derivatives(attentile.attention, [x, x.clone(), x.clone()], [True] * 3, d_out)[1]
        for _ in range(3):
            torch.testing.assert_close(self.derivatives(attentile.attention, [x] * 3, [True] * 3, d_out)[1], expected)

    def test_a_checkpoint_recomputes_a_first_call(self, target):
        sdpa, (*tensors, d_out) = attentile.scaled_dot_product_attention, normal(target, 4, 2, 5, 5, 64)
        checkpointed = functools.partial(checkpoint, sdpa, use_reentrant=False)
        first = self.derivatives(checkpointed, tensors, [True] * 3, d_out)[1]
        torch.testing.assert_close(first, self.derivatives(sdpa, tensors, [True] * 3, d_out)[1])

    def test_a_change_in_place_is_noticed(self, target):
        q, k, v = (x.clone() for x in normal(target, 3, 1, 9, 2, 64).requires_grad_())
        attentile.attention(q, k, v)
        out = attentile.attention(q, k, v)
        k.mul_(2)
        with pytest.raises(RuntimeError, match="inplace"):
            out.sum().backward()
