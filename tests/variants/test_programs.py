"""From a Python function to what a kernel computes: tracing, narrowing, derivatives, bounds, printing, dropout."""

import ctypes
import importlib.util
import itertools
import math
import pathlib
import pickle
import shutil
import subprocess
import sys

import expressions
import pytest
import torch
import torch.nn.functional as F
import variant_oracle
from harness import finish, python
from operations import CAPTURED, COLUMNS, ELEMENTWISE_TEXTS, ROWS, TEXTS
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

from attentile import variants
from attentile.front import dropout
from attentile.front.problem import Problem, array_of
from attentile.front.tracing.calling import traced
from attentile.front.tracing.evaluator import Evaluator
from attentile.front.tracing.tile_map import classify
from attentile.variants import graph
from attentile.variants.narrowing import magic
from attentile.variants.variant import Variant

CPU = torch.device("cpu")
INDICES = [x.view(shape) for x, shape in zip(
    map(torch.arange, (2, 4, ROWS, COLUMNS)), [(-1, 1, 1, 1), (1, -1, 1, 1), (1, 1, -1, 1), (1, 1, 1, -1)], strict=True
)]  # fmt: skip
LEAVES = dict(zip((graph.B, graph.H, graph.ROW, graph.COLUMN), (x.int() for x in INDICES), strict=True))
SHAPE = (2, 4, ROWS, COLUMNS)
SCORES = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0), dtype=torch.float64).mul(4).round() / 2


def lowered(function, scores, longest=100, derivatives=False):
    variant = Variant().then(traced(function, CPU, scores), "score/" if scores else "keep/")
    variant = variant._replace(wanted=tuple(x for x, y in enumerate(variant.tensors) if y.requires_grad))
    return variant, variants.bind(
        variant, tuple(array_of(x)[:3] for x in variant.tensors), longest, longest, derivatives
    )


def evaluator(function, scores, **options):
    variant, bound = lowered(function, scores, **options)
    return Evaluator(bound, [x.detach() for x in variant.tensors], torch.float64, CPU)


def for_each_element(function, *tensors):
    return torch.vmap(function)(*(x.expand(SHAPE).flatten() for x in tensors)).view(SHAPE)


@pytest.mark.parametrize("text", TEXTS + ELEMENTWISE_TEXTS)
def test_an_operation_means_what_it_does_in_pytorch(text):
    """In value and in slope. Scores are multiples of a half, so ties and roundings to even occur."""
    function, scores = eval(f"lambda s, b, h, i, j: {text}", CAPTURED), SCORES.clone().requires_grad_()
    expected = function(scores, *INDICES) if text in TEXTS else for_each_element(function, scores, *INDICES)
    expected = torch.as_tensor(expected).double().expand(SHAPE)
    evaluate = evaluator(function, True, derivatives=True)
    hooks = evaluate.hooks
    if hooks.score is None:
        assert torch.equal(expected, SCORES)
        return
    value, slope = evaluate([hooks.score, hooks.slope], LEAVES | {graph.SCORE: SCORES})
    torch.testing.assert_close(value.double().expand(SHAPE), expected.detach(), rtol=1e-6, atol=1e-6)
    differentiable = expected.requires_grad and "//" not in text
    true_slope = torch.autograd.grad(expected.sum(), scores)[0] if differentiable else torch.zeros_like(SCORES)
    torch.testing.assert_close(slope.double().expand(SHAPE), true_slope, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("text", ["t[h][i]", "t[:, i][h]", "t[..., i][h]", "t[h, :][i]", "t[h, ...][i]"])
def test_indexing_in_steps(text):
    whole, steps = (lowered(eval(f"lambda s, b, h, i, j: {x}", CAPTURED), True)[1] for x in ("t[h, i]", text))
    assert steps == whole


def assert_mask_is_traced(function):
    evaluate = evaluator(function, False)
    (kept,) = evaluate([evaluate.hooks.mask or graph.TRUE], LEAVES)
    assert torch.equal(kept.expand(SHAPE), function(*INDICES).expand(SHAPE))


def test_flex_attention_helpers():
    def causal(b, h, i, j):
        return i >= j

    assert_mask_is_traced(or_masks(and_masks(causal, noop_mask, lambda b, h, i, j: i - j < 9), lambda *x: x[3] < 4))
    assert_mask_is_traced(noop_mask)


def test_transformers_mask_functions():
    masking = pytest.importorskip("transformers.masking_utils")
    padding, ids = torch.arange(200).view(2, 100) % 7 > 0, torch.arange(200).view(2, 100) // 30
    packed = masking.and_masks(
        masking.sliding_window_causal_mask_function(9), masking.packed_sequence_mask_function(ids)
    )
    chunked = masking.chunked_causal_mask_function(16, torch.tensor([0, 5]))
    padded = masking.and_masks(masking.or_masks(packed, chunked), masking.padding_mask_function(padding))
    assert_mask_is_traced(masking.add_offsets_to_mask_function(padded, torch.tensor(20), 3))


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("s if i > j else 0", TypeError, "cannot branch.*torch.where"),
        ("s * (i > j and j > 0)", TypeError, "`and`.*`&`"),
        ("s * (0 < i < j)", TypeError, r"\(a < b\) & \(b < c\)"),
        ("max(s, 0)", TypeError, "torch.maximum"),
        ("math.log(i)", TypeError, r"math module.*torch.log"),
        ("[1, 2][h]", TypeError, "indexing a list.*index a tensor"),
        ("s.item()", TypeError, r"\.item\(\)"),
        ("torch.cumsum(s, 0)", TypeError, "torch.cumsum is not supported.*compute it beforehand"),
        ("torch.stack([i, j])", TypeError, "torch.stack.* is not supported"),
        ("s.softmax(0)", TypeError, "Tensor.softmax is not supported"),
        ("s.max()", TypeError, "max with one argument"),
        ("torch.add(s, s, alpha=2)", TypeError, "add with options"),
        ("F.gelu(s, approximate='tanh')", TypeError, "gelu with options"),
        ("s + t[h]", TypeError, r"uses \(70,\) elements.*t\[h, i\]"),
        ("t[h] * 2", TypeError, "Give every dim an index"),
        ("t[h].sum()", TypeError, "Give every dim an index"),
        ("s * xyz[b, i]", TypeError, r"got 3\. Reduce them"),
        ("(xyz[b, i] * chosen[b, i]).sum()", ValueError, r"different lengths: \[3, 5\]"),
        ("xyz[b, i].sum(-1, keepdim=True)", TypeError, "sum with these options"),
        ("xyz[b, i].norm(1)", TypeError, "norm with these options"),
        ("xyz[b, i].max(-1)", TypeError, "max"),
        ("xyz[b, i].cumsum(0)", TypeError, "cumsum of a vector"),
        ("xyz[b].sum()", TypeError, "Give every dim an index"),
        ("torch.searchsorted(chosen[b], j)", TypeError, "one dim of a captured tensor"),
        ("s * t", TypeError, "Give every dim an index"),
        ("t[h, i, j]", IndexError, "too many indices"),
        ("t[h, s]", TypeError, "indexed by integers"),
        ("t[h, 1:][i]", TypeError, "a slice beside an index"),
        ("t.cfloat()[h, i]", TypeError, "complex64"),
        ("s > 0 & s", TypeError, "Put comparisons in parentheses"),
        ("torch.where(i, s, s)", TypeError, "must be boolean"),
        ("s + 'x'", TypeError, "got str"),
        ("s + 2**64", ValueError, "must fit in 64 bits"),
        ("i > j", TypeError, "Pass it as mask"),
        ("None", TypeError, "must return one value"),
        ("sum([s] * 1001)", ValueError, "1,000 operations"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(text, error, words):
    with pytest.raises(error, match=words):
        traced(eval(f"lambda s, b, h, i, j: {text}", CAPTURED), CPU, True)


def test_a_thousand_operations_in_a_row():
    evaluate = evaluator(lambda s, b, h, i, j: sum([s] * 1000), True, derivatives=True)
    hooks = pickle.loads(pickle.dumps(evaluate.hooks))
    assert hooks == evaluate.hooks
    assert evaluate([hooks.score, hooks.slope], {graph.SCORE: torch.tensor(2.0)}) == [2000, 1000]


def test_numbers_and_tensors_are_not_structure():
    def hooks(width, ids, longest=100):
        return lowered(lambda b, h, i, j: (ids[i] == ids[j]) & ((i - j) % width < 3), False, longest)[1].hooks

    narrow = hooks(7, torch.zeros(10))
    assert narrow is hooks(1, torch.ones(1)) is hooks(3, torch.ones(4000)[::2], 1 << 28)
    wide = hooks(1 << 31, torch.zeros(10))
    assert wide != narrow and {x.type for x in wide.numbers} == {"int64"}
    huge = torch.zeros(1).expand(1 << 31)
    assert (
        wide is hooks(0, torch.zeros(10)) is hooks(-7, torch.zeros(10)) is hooks(7, huge) is hooks(7, huge[:9], 1 << 30)
    )


def test_magic_numbers_divide():
    generator = torch.Generator().manual_seed(0)
    top = (1 << 31) - 1
    for divisor in [
        1,
        2,
        3,
        7,
        641,
        1 << 30,
        (1 << 30) + 1,
        top,
        *torch.randint(1, top, (200,), generator=generator).tolist(),
    ]:
        factor, shift = magic(divisor)
        assert -(1 << 31) <= factor < 1 << 31
        for n in (0, 1, divisor - 1, divisor, top // divisor * divisor - 1, top // divisor * divisor, top):
            assert 2 * n * (factor % (1 << 32)) >> 32 + shift == n // divisor


def tile_verdicts(function, rows, columns, longest=100):
    """What the bounds say of each tile, and the truth: (may keep, may drop), (keeps, drops)."""
    evaluate = evaluator(function, False, longest=longest)
    kept = function(*INDICES).expand(SHAPE)
    truth = [F.max_pool2d(x.float(), (rows, columns), ceil_mode=True) > 0 for x in (kept, ~kept)]
    if evaluate.hooks.mask is None:
        return truth, truth
    assert torch.equal(evaluate([evaluate.hooks.mask], LEAVES)[0].expand(SHAPE), kept)
    return [x.expand_as(truth[0]) for x in classify(evaluate, LEAVES, rows, columns)], truth


def assert_sound(function):
    for rows, columns, longest in [(16, 8, 100), (3, 2, 1 << 31)]:
        (may_keep, may_drop), (keeps, drops) = tile_verdicts(function, rows, columns, longest)
        assert not (keeps & ~may_keep).any(), "a tile with a kept element was called empty"
        assert not (drops & ~may_drop).any(), "a tile with a dropped element was called full"


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_bounds_of_random_masks_are_sound(first):
    for seed in range(first, first + 50):
        text = f"lambda b, h, i, j: {expressions.source('c', seed)}"
        print(text)
        assert_sound(expressions.function(text))


@pytest.mark.parametrize(
    "text",
    [
        "(i - j) * 2**61 > 0",
        "(i + j) * 2**56 + (i - j) * 2**56 < 0",
        "abs((i - j) * 2**62 * 2) >= 0",
        "-((i + j) % 2 * -(2**63)) < 0",
        "(i - 40.0).log() + j > 3",
        "1 / (i - 40) - 1 / (j - 40) < 1e9",
        "(i - j) / (j - i) == -1",
        "(i - j) * math.inf != math.inf",
        "(i - j).sqrt() >= 0",
        "(i + j) * math.nan < 1",
        "torch.where(i > j, (i - j).log(), 0) < 2",
        "(i * 0.1 + j * 0.1).floor() == 7",
        "torch.exp((i - j) / 9) > 2",
    ],
)
def test_overflow_and_nan_give_no_wrong_verdict(text):
    assert_sound(eval(f"lambda b, h, i, j: {text}", CAPTURED))


@pytest.mark.parametrize(
    "text",
    [
        "i >= j",
        "abs(i - j) <= 20 + h",
        "i // 24 == j // 24",
        "n[i] // 30 == n[j] // 30",
        "(i >= j) | (j < three * 9)",
        "torch.where(j < 32, i >= j, i - j > -8)",
        "(i - j) % 64 < 30",
        "(i - j) * 0.5 < 3.2",
        "t[h, i // 16 + j // 8 * 5] > 0",
    ],
)
def test_bounds_decide_common_masks_exactly(text):
    verdicts, truth = tile_verdicts(eval(f"lambda b, h, i, j: {text}", CAPTURED), 16, 8)
    assert all(map(torch.equal, verdicts, truth))


def many_programs():
    """Every operation, and random integer expressions. Each fourth is not narrowed."""
    texts = [f"lambda s, b, h, i, j: {expressions.source('n', seed)}" for seed in range(40)]
    functions = [*map(expressions.function, texts), *(eval(f"lambda s, b, h, i, j: {x}", CAPTURED) for x in TEXTS)]
    return texts + TEXTS, functions, [lowered(x, True, 100 if n % 4 else 1 << 31) for n, x in enumerate(functions)]


def assert_printed(text, function, out, scores):
    expected = torch.as_tensor(function(scores, *INDICES)).double().expand(SHAPE)[tuple(map(slice, out.shape))]
    torch.testing.assert_close(out, expected, rtol=1e-5, atol=1e-5, msg=lambda x: f"{text}: {x}")


def c_function(name, variant, bound, output):
    """C++ that fills `out` with `output` at every element."""
    hooks, names = bound.hooks, ["b", "h", "i", "j"]
    given = dict(zip(LEAVES, names, strict=True)) | {graph.SCORE: "*scores"}
    for node, value in zip(hooks.numbers, bound.numbers, strict=True):
        given[node] = variants.C.literal(graph.constant(value, node.type))
    tensors = [
        f"(const {variants.C_ELEMENTS[x]}*){y.data_ptr()}" for x, y in zip(hooks.dtypes, variant.tensors, strict=True)
    ]
    statements, (result,) = variants.emit(variants.C, [output], given, tensors)
    loops = "".join(f"for (int {x} = 0; {x} < {size}; ++{x}) " for x, size in zip(names, SHAPE, strict=True))
    body = f"{loops}{{ {' '.join(statements)} *out++ = {result}; ++scores; }}"
    return f'extern "C" void {name}(double* out, const float* scores) {{ {body} }}'


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_printed_c_computes_what_pytorch_does(tmp_path):
    texts, functions, programs = many_programs()
    sources = [c_function(f"f{x}", *y, y[1].hooks.score or graph.SCORE) for x, y in enumerate(programs)]
    (tmp_path / "all.cpp").write_text("\n".join([f'#include "{variants.C_PRELUDE}"', *sources]))
    subprocess.run(
        ["c++", "-std=c++17", "-fwrapv", "-shared", "-fPIC", "all.cpp", "-o", "all.so"], cwd=tmp_path, check=True
    )
    library, out, scores = ctypes.CDLL(str(tmp_path / "all.so")), torch.empty_like(SCORES), SCORES.float()
    for index, (text, function) in enumerate(zip(texts, functions, strict=True)):
        library[f"f{index}"](*(ctypes.c_void_p(x.data_ptr()) for x in (out, scores)))
        assert_printed(text, function, out, scores)


def run_printed_triton(folder):
    """In a process of its own, where Triton interprets. One program computes all of the first head's first rows."""
    importlib.import_module("triton_interpreter").prepare(pytest.MonkeyPatch())
    texts, functions, programs = many_programs()
    lines = ["import triton", "import triton.language as tl", "from attentile.variants.prelude_triton import *"]
    for index, (_, (hooks, numbers)) in enumerate(programs):
        given = dict(zip(LEAVES, ["tl.full([], 0, tl.int32)"] * 2 + ["i", "j"], strict=True)) | {graph.SCORE: "s"}
        given |= {
            x: variants.TRITON.literal(graph.constant(y, x.type)) for x, y in zip(hooks.numbers, numbers, strict=True)
        }
        tensors = [f"t{slot}" for slot in range(len(hooks.dtypes))]
        statements, (result,) = variants.emit(variants.TRITON, [hooks.score or graph.SCORE], given, tensors)
        start = [
            "i, j = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]",
            f"s = tl.load(scores + i * {COLUMNS} + j)",
        ]
        body = "\n    ".join([*start, *statements, f"tl.store(out + i * 64 + j, {result})"])
        lines.append(f"@triton.jit\ndef f{index}({', '.join(['out', 'scores', *tensors])}):\n    {body}")
    pathlib.Path(folder, "printed.py").write_text("\n".join(lines))
    sys.path.insert(0, folder)
    module, out, scores = importlib.import_module("printed"), torch.empty(1, 1, 64, 64), SCORES.float()
    for index, (text, function, (variant, _)) in enumerate(zip(texts, functions, programs, strict=True)):
        getattr(module, f"f{index}")[(1,)](out, scores, *variant.tensors)
        assert_printed(text, function, out.double(), scores)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.slow
def test_printed_triton_computes_what_pytorch_does(tmp_path):
    script = "import sys, tests.variants.test_programs as x; x.run_printed_triton(sys.argv[1]); print('checked')"
    assert finish(python(script, tmp_path, TRITON_INTERPRET=1)) == "checked"


def survivors(seed, rate=0.5, b=0, h=0, size=512):
    problem, index = Problem(*torch.empty(3, 0), 1.0, dropout_p=rate, seed=torch.tensor([seed])), torch.arange(size)
    return dropout.keep(problem, torch.tensor(b), torch.tensor(h), index[:, None], index)


def test_dropout_is_the_hash_that_the_oracle_expects():
    for seed in (0, 5, (1 << 62) - 3):
        expected = variant_oracle.survivors(seed, 0.3, 2, 4, range(64), range(64))[3]
        assert torch.equal(survivors(seed, 0.3, 2, 3, 64), expected)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_dropout_is_fair_and_independent(rate):
    """Each statistic is a standard normal if elements are independent."""

    def standard(**where):
        return (survivors(**{"seed": 1, **where}, rate=rate).double() - (1 - rate)) / math.sqrt(rate * (1 - rate))

    def z(x, dim=None):
        return x.sum(dim) / math.sqrt(x.numel() if dim is None else x.shape[dim])

    x = standard()
    statistics = [z(x), *(z(x * x.roll(step, dim)) for step in (1, 2, 8, 64) for dim in (0, 1)), z((x * x.T).triu(1))]
    for down, across in itertools.product((1, 8), repeat=2):  # the corners of rectangles
        statistics.append(z(x * x.roll(down, 0) * x.roll(across, 1) * x.roll((down, across), (0, 1))))
    statistics += [z(x * standard(**where)) for where in ({"h": 1}, {"b": 1}, {"seed": 2}, {"seed": 1 + (1 << 32)})]
    statistics.append(z(standard(b=1, seed=0) * standard(b=0, seed=1)))
    assert torch.stack(statistics).abs().max() < 4.5
    for sums in (z(x, 0), z(x, 1), (x @ x.T / math.sqrt(512))[tuple(torch.triu_indices(512, 512, 1))]):
        assert abs(sums.var() - 1) < 0.25
