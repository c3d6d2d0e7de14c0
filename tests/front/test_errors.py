"""Bad input raises before any launch, in a message that names the argument, what was given and what is needed."""

import inspect
import warnings

import oracle
import pytest
import torch
from harness import BF16, CPU, FP32, FP64, HOPPER, TILED, TILED_CUDA, Target, on, replace_backend

import attentile
from attentile.front import dispatch

SHAPES = {"q": (2, 5, 4, 8), "k": (2, 7, 2, 8), "v": (2, 7, 2, 6)}
zeros = torch.zeros


def dense(**changes):
    return {name: zeros(shape) for name, shape in SHAPES.items()} | changes


def packed(**changes):
    offsets = {"cu_seqlens_q": torch.tensor([0, 2, 5]), "cu_seqlens_k": torch.tensor([0, 3, 7])}
    return {name: zeros(shape[1:]) for name, shape in SHAPES.items()} | offsets | changes


FUNCTIONS = {"attention": dense, "attention_varlen": packed, "which_backend": dense}


@pytest.fixture
def refused(monkeypatch):
    """Asserts that a call raises `error`, says all of `words`, and reaches no kernel."""
    for name in dispatch.BACKENDS:
        replace_backend(monkeypatch, name, prepare=None)

    def check(function, changes, error, words):
        with pytest.raises(error) as raised:
            getattr(attentile, function)(**FUNCTIONS[function](**changes))
        for word in words:
            assert word in str(raised.value)

    return check


def table(*rows):
    ids = [f"{'-'.join(changes)}-{index}" for index, (changes, *_) in enumerate(rows)]
    return pytest.mark.parametrize(("changes", "error", "words"), [(x[0], x[1], x[2:]) for x in rows], ids=ids)


@pytest.mark.parametrize("function", ["attention", "which_backend"])
@table(
    ({"q": zeros(5, 4, 8)}, ValueError, "q must have 4 dims", "(batch, length, heads, dim)", "(5, 4, 8)"),
    ({"v": zeros(1, 2, 7, 2, 6)}, ValueError, "v must have 4 dims", "(1, 2, 7, 2, 6)"),
    ({"k": zeros(1, 7, 2, 8)}, ValueError, "same batch size", "k (1, 7, 2, 8)", "q (2, 5, 4, 8)"),
    ({"v": zeros(3, 7, 2, 6)}, ValueError, "same batch size", "v (3, 7, 2, 6)"),
    ({"k": zeros(2, 7, 2, 9)}, ValueError, "k must have the head dim of q", "k (2, 7, 2, 9)"),
    ({"v": zeros(2, 6, 2, 6)}, ValueError, "v must have the length and the heads of k", "v (2, 6, 2, 6)"),
    ({"v": zeros(2, 7, 1, 6)}, ValueError, "v must have the length and the heads of k", "v (2, 7, 1, 6)"),
    ({"q": zeros(2, 5, 3, 8)}, ValueError, "heads of q must be a multiple", "q (2, 5, 3, 8)"),
    ({"q": zeros(2, 5, 1, 8)}, ValueError, "heads of q must be a multiple", "q (2, 5, 1, 8)"),
    ({"k": zeros(2, 7, 0, 8), "v": zeros(2, 7, 0, 6)}, ValueError, "must be a multiple", "k (2, 7, 0, 8)"),
    ({"q": zeros(SHAPES["q"]).to_sparse()}, TypeError, "q must be a dense torch.Tensor", "sparse"),
    ({"q": zeros(SHAPES["q"]).long()}, TypeError, "q must be float16, bfloat16, float32 or float64", "int64"),
    ({"q": zeros(SHAPES["q"]).cfloat()}, TypeError, "q must be float16", "complex64"),
    ({"k": zeros(SHAPES["k"]).half()}, TypeError, "one dtype", "k torch.float16", "q torch.float32"),
    ({"v": zeros(SHAPES["v"]).double()}, TypeError, "one dtype", "v torch.float64"),
    ({"v": zeros(SHAPES["v"], device="meta")}, ValueError, "one device", "v on meta", "q on cpu"),
)
def test_bad_tensors(refused, function, changes, error, words):
    refused(function, changes, error, words)


@pytest.mark.parametrize("function", FUNCTIONS)
@table(
    ({"q": [[1.0]]}, TypeError, "q must be a dense torch.Tensor", "list"),
    ({"k": None}, TypeError, "k must be a dense torch.Tensor", "None"),
    ({"causal": "False"}, TypeError, "causal must be True or False", "'False'"),
    ({"causal": None}, TypeError, "causal must be True or False", "None"),
    ({"causal": torch.ones(5, 7, dtype=torch.bool)}, TypeError, "causal must be True or False", "(5, 7)"),
    ({"deterministic": 2}, TypeError, "deterministic must be True or False", "2"),
    ({"return_lse": "yes"}, TypeError, "return_lse must be True or False", "'yes'"),
    ({"window": 128}, TypeError, "window must be a pair (left, right)", "128"),
    ({"window": (1, 2, 3)}, TypeError, "window must be a pair", "(1, 2, 3)"),
    ({"window": (1.5, 0)}, TypeError, "window must be a pair", "an int or None", "1.5"),
    ({"window": (True, 0)}, TypeError, "window must be a pair", "True"),
    ({"scale": "0.1"}, TypeError, "scale must be a Python number", "'0.1'"),
    ({"scale": torch.tensor(0.1, requires_grad=True)}, TypeError, "scale must be a Python number", "tensor"),
    ({"scale": True}, TypeError, "scale must be a Python number", "True"),
    ({"scale": torch.nan}, ValueError, "scale must be finite", "nan"),
    ({"scale": -torch.inf}, ValueError, "scale must be finite", "-inf"),
    ({"scale": 1e300}, ValueError, "scale must be finite", "1e+300"),
    ({"dropout_p": "0"}, TypeError, "dropout_p must be a Python number", "'0'"),
    ({"dropout_p": zeros(3)}, TypeError, "dropout_p must be a Python number", "(3,)"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p must be from 0 to 1", "-0.1"),
    ({"backend": "flash"}, ValueError, "backend must be None or one of", "'tiled'", "'flash'"),
    ({"backend": ""}, ValueError, "backend must be None or one of", "''"),
    ({"backend": ["cpu"]}, ValueError, "backend must be None or one of", "['cpu']"),
    ({"backend": "hopper"}, ValueError, "backend='hopper'", "CUDA", "cpu"),
    ({"is_causal": True}, TypeError, "is_causal"),
)
def test_bad_options(refused, function, changes, error, words):
    refused(function, changes, error, words)


@table(
    ({"q": zeros(SHAPES["q"])}, ValueError, "q must have 3 dims", "(tokens, heads, dim)", "(2, 5, 4, 8)"),
    ({"v": zeros(6, 2, 6)}, ValueError, "v must have the length", "v (6, 2, 6)"),
    ({"cu_seqlens_q": [0, 2, 5]}, TypeError, "cu_seqlens_q must be an int32 or int64 tensor", "list"),
    ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q must be an int32 or int64 tensor", "None"),
    ({"cu_seqlens_k": zeros(3)}, TypeError, "cu_seqlens_k must be an int32 or int64 tensor", "float32"),
    ({"cu_seqlens_k": zeros(3).short()}, TypeError, "cu_seqlens_k must be an int32 or int64 tensor", "int16"),
    ({"cu_seqlens_q": zeros(1, 3).int()}, ValueError, "cu_seqlens_q must have shape (sequences + 1,)", "(1, 3)"),
    ({"cu_seqlens_q": zeros(0).int()}, ValueError, "cu_seqlens_q must have shape (sequences + 1,)", "(0,)"),
    ({"cu_seqlens_k": zeros(4).int()}, ValueError, "cu_seqlens_k has 4 entries", "3"),
    ({"cu_seqlens_k": zeros(3, device="meta").int()}, ValueError, "cu_seqlens_k is on meta", "cpu"),
    ({"max_seqlen_q": 3.0}, TypeError, "max_seqlen_q must be an int", "3.0"),
    ({"max_seqlen_k": torch.tensor([4])}, TypeError, "max_seqlen_k must be an int or a 0-d", "(1,)"),
    ({"max_seqlen_k": -1}, ValueError, "max_seqlen_k must not be negative", "-1"),
    ({"bias": zeros(5, 7)}, TypeError, "bias"),
    ({"k": zeros(0, 2, 8), "v": zeros(0, 2, 6)}, ValueError, "cu_seqlens_k ends at 7", "0 tokens"),
)
def test_bad_packed_arguments(refused, changes, error, words):
    refused("attention_varlen", changes, error, words)


@table(
    ({"precision": "fp4"}, ValueError, "precision must be None or 'fp8'", "fp4"),
    ({"precision": torch.float8_e4m3fn}, ValueError, "precision must be None or 'fp8'", "float8_e4m3fn"),
    ({"precision": "fp8"}, TypeError, "precision='fp8' needs q, k and v of float16 or bfloat16", "got torch.float"),
    ({"q_scale": 2.0}, ValueError, "q_scale is for a q of float8_e4m3fn", "torch.float"),
    ({"k_scale": torch.tensor(2.0)}, ValueError, "k_scale is for inputs of float8_e4m3fn", "torch.float"),
    ({"v_scale": 0.0}, ValueError, "v_scale is for inputs of float8_e4m3fn", "torch.float"),
)
def test_an_option_that_cannot_be_honoured_raises(refused, changes, error, words):
    for function in FUNCTIONS:
        refused(function, changes, error, words)


def test_which_backend_takes_every_option_of_attention():
    parameters = inspect.signature(attentile.attention).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.kind is x.KEYWORD_ONLY}
    assert attentile.which_backend(**dense(**defaults | {"backend": "tiled"})) == "tiled"


def test_numpy_numbers_are_numbers():
    numpy = pytest.importorskip("numpy")
    case = TILED.dense(20, causal=True, window=(3, 0), scale=0.5)
    window, scale = (numpy.int32(3), numpy.int64(0)), numpy.float32(0.5)
    oracle.check(TILED.run(case, window=window, scale=scale, causal=numpy.True_), case)


@on(HOPPER, CPU, TILED)
def test_the_automatic_choice(target):
    case = target.dense(20)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert attentile.which_backend(case.q, case.k, case.v, causal=True) == target.backend
        out = attentile.attention(case.q, case.k, case.v)
    oracle.check(oracle.Results(out), case)


@on(CPU)
def test_a_named_back_end_that_declines(target):
    case = TILED.dense(20)
    with pytest.raises(ValueError, match=r"backend='cpu' cannot run this call: .*float64"):
        target.run(case)


@on(HOPPER)
def test_what_hopper_declines(target):
    for case, reason, other in (
        (TILED_CUDA.dense(20), "float32", "warp"),
        (target.dense(20, dim=520), "520", "triton"),
    ):
        assert attentile.which_backend(case.q, case.k, case.v) == other
        with pytest.raises(ValueError, match=f"backend='hopper' cannot run this call: .*{reason}"):
            target.run(case)
    case = target.packed([5, 6])
    with pytest.raises(ValueError, match="cu_seqlens_q is on cpu"):
        attentile.attention_varlen(case.q, case.k, case.v, case.cu_q.cpu())


@pytest.mark.parametrize("gradients", [False, True], ids=["inference", "training"])
def test_falling_back_warns_once(monkeypatch, gradients):
    monkeypatch.setattr(dispatch, "_warned", set())
    replace_backend(monkeypatch, "cpu", declines=lambda call, device: "it has no compiler")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype, backend, count in [(FP64, None, 0), (FP32, "tiled", 0), (FP32, None, 1), (BF16, None, 1)]:
            case = Target("tiled", "cpu", dtype).dense(20)
            out = attentile.attention(case.q.requires_grad_(gradients), case.k, case.v, backend=backend)
            oracle.check(oracle.Results(out), case)
            assert len(caught) == count
    assert "'tiled'" in str(caught[0].message) and "it has no compiler" in str(caught[0].message)
    assert caught[0].filename == __file__
