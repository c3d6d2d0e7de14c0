"""Bad index values in the flash-attn adapters.

The CPU raises before it writes. A GPU spoils only the rows concerned, and the next call raises. Without a GPU, its way
is followed on CPU tensors with the host's checks turned off, in plain PyTorch and in Triton's interpreter.
"""

import contextlib
import itertools
import random

import harness
import pytest
import torch
from flash_attn_cases import draw, run, scene
from harness import FP32, HOPPER, TILED, Target, on

from attentile.compat import flash_attn as fa2
from attentile.compat import flash_attn_3 as fa3
from attentile.compat._flash import indices
from attentile.compat.flash_attn import bert_padding
from attentile.compat.flash_attn.flash_attn_interface import _flash_attn_varlen_forward
from attentile.compat.flash_attn.layers import rotary
from attentile.compat.flash_attn_3.flash_attn_interface import _flash_attn_backward, _flash_attn_forward
from attentile.front import faults, indexing

ERRORS = ValueError, IndexError
PAGED, INDEXED, PADDED, PACKED = {"page": 4}, {"indexed": True}, {"padded": True}, {"packed": True}
NOTHING_NEW = {"append": False}
# The scene, the argument, and the value that its element for the last sequence gets. That sequence has 41 keys of 48.
FAULTS = [
    *(({**x}, "cache_seqlens", 48) for x in ({}, PAGED, INDEXED, PAGED | PADDED, {"pairs": 2})),
    *(({**x}, "cache_seqlens", -1) for x in ({}, PAGED, PADDED, PACKED, NOTHING_NEW)),
    ({}, "cache_seqlens", 2**31 - 1),
    (PAGED | PADDED | NOTHING_NEW, "cache_seqlens", 49),
    *((INDEXED | x, "cache_batch_idx", n) for x in ({}, PAGED, PADDED, PAGED | NOTHING_NEW) for n in (-1, 4)),
    *((PADDED | x, "cache_leftpad", n) for x in ({}, PAGED, INDEXED) for n in (-1, 47)),
    *((PAGED | x, "page_table", n) for x in ({}, PADDED, NOTHING_NEW) for n in (-1, 48)),
    *(({"pairs": 2, "rotary_seqlens": [5, 30, 0], "causal": True, **x}, "rotary_seqlens", 47) for x in ({}, PACKED)),
    ({"pairs": 2, "rotary_seqlens": [5, 30, 0]}, "rotary_seqlens", -1),
    (PACKED, "cu_seqlens_k_new", 9),
    (PACKED | {"pairs": 2}, "cu_seqlens_q", 12),
]
every_fault = pytest.mark.parametrize(
    ("options", "name", "value"), FAULTS, ids=lambda x: "+".join(x) if type(x) is dict else x
)


def spoil(x, name, value):
    """Gives the last sequence a bad value. For a page, it is the one that holds key 41."""
    x.given[name][(2, 10) if name == "page_table" else -1] = value


def others_pages(x):
    """The cache's pages, or its entries, that the last sequence does not own."""
    entry = 2 if "cache_batch_idx" not in x.given else int(x.given["cache_batch_idx"][2])
    own = x.given["page_table"][entry].tolist() if "page_table" in x.given else [entry]
    return [page for page in range(len(x.given["k_cache"])) if page not in own]


def assert_others_stored(x, pages):
    for name, expected in zip(("k_cache", "v_cache"), x.after, strict=True):
        torch.testing.assert_close(x.given[name][pages], expected[pages], equal_nan=True)


@pytest.fixture(autouse=True)
def _no_report_is_left():
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    faults.raise_reported()


@contextlib.contextmanager
def reported(name, monkeypatch):
    """The block runs to its end, as it does when the GPU lags behind, and the next call raises."""
    with monkeypatch.context() as patch:
        patch.setattr(faults, "raise_reported", lambda: None)
        yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    with pytest.raises(ERRORS, match=f"earlier attentile call.*{name}"):
        bert_padding.index_first_axis(torch.zeros(1), torch.tensor([0]))


@pytest.fixture(params=["plain", "interpreted"])
def unchecked(request, monkeypatch):
    if request.param == "interpreted":
        request.getfixturevalue("fused")
    for module in (indexing, bert_padding):
        monkeypatch.setattr(module, "checking", lambda x: False)


@pytest.fixture(
    params=["plain", "interpreted", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("cuda", "plain cuda"))]
)
def device(request, monkeypatch):
    if request.param == "interpreted":
        request.getfixturevalue("fused")
    elif request.param == "plain cuda":
        monkeypatch.setattr(indexing, "on_triton", lambda x: False)
    for module in (indexing, bert_padding):
        monkeypatch.setattr(module, "checking", lambda x: False)
    return "cuda" if "cuda" in request.param else "cpu"


@every_fault
def test_the_cpu_names_the_argument_before_it_writes(options, name, value):
    x = scene(TILED, **options)
    spoil(x, name, value)
    before = x.given["k_cache"].clone()
    for version in (3,) if "packed" in options or "rotary_seqlens" in options else (2, 3):
        with pytest.raises(ValueError, match=name.replace("page_", "block_") if version == 2 else name):
            run(x, version)
    assert harness.same_bits(x.given["k_cache"], before)


@pytest.mark.parametrize(("name", "value"), [("cache_seqlens", 48), ("page_table", 48), ("rotary_seqlens", 47)])
def test_so_does_compiled_code(name, value):
    x = scene(TILED, page=4, pairs=2, rotary_seqlens=[5, 30, 0])
    spoil(x, name, value)
    before = x.given["k_cache"].clone()
    with torch.no_grad(), pytest.raises(ERRORS, match=name):  # this back end would leave gradients off after an error
        torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="eager")(**x.given)
    assert harness.same_bits(x.given["k_cache"], before)


@every_fault
def test_unchecked_values_harm_no_other_sequence_and_reach_the_kernel(unchecked, monkeypatch, options, name, value):
    """The CPU's back end raises for the layout that a GPU's would report."""
    x = scene(Target("cpu", "cpu", FP32), **options)
    pages = others_pages(x)
    spoil(x, name, value)
    if name == "rotary_seqlens":
        with reported(name, monkeypatch):
            out = run(x)[0]
        others, own = (out[:4], out[5:9]) if "packed" in options else (out[:2], out[2, 1:])
        assert others.isfinite().all() and own.isnan().all()
    else:
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=name):
            patch.setattr(faults, "raise_reported", lambda: None)
            run(x)
        if "pairs" in options:  # the rotation finds it too
            with pytest.raises(IndexError, match=name):
                faults.raise_reported()
    assert_others_stored(x, pages)


@pytest.mark.parametrize("offsets", [[0, 5, 3, 6], [1, 2, 6, 6], [0, -1, 6, 6]])
def test_new_keys_of_no_certain_sequence_are_all_dropped(unchecked, offsets):
    x = scene(Target("cpu", "cpu", FP32), packed=True)
    x.given["cu_seqlens_k_new"], before = torch.tensor(offsets), x.given["k_cache"].clone()
    with pytest.raises(ValueError, match="cu_seqlens_k_new"):
        run(x)
    assert harness.same_bits(x.given["k_cache"], before)


@on(HOPPER)
@every_fault
@pytest.mark.parametrize("replayed", [False, True])
def test_a_gpu_spoils_one_sequence_and_the_next_call_raises(target, monkeypatch, options, name, value, replayed):
    good, x = (scene(target, dim=64, **options) for _ in range(2))
    expected, pages = run(good)[0], others_pages(x)
    if replayed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = run(x)[0]
    spoil(x, name, value)
    with reported(name, monkeypatch):
        if replayed:
            graph.replay()
        else:
            out = run(x)[0]
    others, own = (slice(4), slice(5, 9)) if "packed" in options else (slice(2), (2, slice(1, None)))
    torch.testing.assert_close(out[others], expected[others])
    assert out[own].isnan().all()
    for cache in ("k_cache", "v_cache"):
        assert harness.same_bits(x.given[cache][pages], good.given[cache][pages])


def test_the_other_functions_name_their_own_arguments():
    x, cu, lse = torch.zeros(2, 5, 1, 8, dtype=torch.float64), torch.tensor([0, 2, 5]), torch.zeros(2, 1, 5).double()
    packed, fits, bad, table = (
        (x[0], x[0], x[0], cu, cu, 3, 3),
        cu.diff(),
        torch.tensor([1, 6]),
        torch.tensor([[0], [1]]),
    )
    for name, call in [
        ("seqused_q", lambda: fa3.flash_attn_varlen_func(*packed, bad)),
        ("seqused_k", lambda: fa3.flash_attn_varlen_func(*packed, fits, bad)),
        ("seqused_k", lambda: fa3.flash_attn_varlen_func(x[0], x, x, cu, None, 3, 5, None, bad)),
        ("leftpad_k", lambda: _flash_attn_varlen_forward(*packed, 0.0, 1.0, False, leftpad_k=bad, seqused_k=fits)),
        ("cu_seqlens ", lambda: fa2.flash_attn_varlen_qkvpacked_func(torch.stack(packed[:3], 1), cu * 2, 3)),
        ("cu_seqlens_k", lambda: fa2.flash_attn_varlen_func(x[0], x, x, cu, cu * 2, 3, 5, block_table=table)),
        ("block_table", lambda: fa2.flash_attn_varlen_func(x[0], x, x, cu, cu, 3, 5, block_table=table + 1)),
        ("kv_batch_idx", lambda: _flash_attn_forward(x, x, x, kv_batch_idx=bad)),
        ("seqused_k", lambda: _flash_attn_forward(x, x, x, page_table=table, seqused_k=bad)),
        ("sequed_k", lambda: _flash_attn_backward(x, x, x, x, x, lse, sequed_k=bad)),
        ("seqlen_offsets", lambda: rotary.apply_rotary_emb(x, x[0, :, 0, :4], x[0, :, 0, :4], seqlen_offsets=bad)),
        ("indices", lambda: bert_padding.index_first_axis(x, bad)),
        ("indices", lambda: bert_padding.pad_input(x[0, :2], bad, 2, 3)),
        (
            "attention_mask_in_length",
            lambda: bert_padding.unpad_input_for_concatenated_sequences(x, cu.new_full((2, 5), 2)),
        ),
        (
            "attention_mask_in_length",
            lambda: bert_padding.unpad_input_for_concatenated_sequences(x, -cu.new_ones(2, 5)),
        ),
    ]:
        with pytest.raises(ERRORS, match=name):
            call()


@pytest.mark.parametrize("inplace", [False, True])
def test_rows_beyond_the_rotary_tables_are_nan(device, monkeypatch, inplace):
    x, (cos, sin) = draw(3, 3, 2, 8).to(device), draw(2, 5, 4).to(device)
    expected = rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=2)
    with reported("seqlen_offsets", monkeypatch):
        out = rotary.apply_rotary_emb(x.clone(), cos, sin, False, inplace, torch.tensor([-1, 2, 3], device=device))
    assert out.isnan().flatten(2).all(2).tolist() == [[True, False, False], [False] * 3, [False, False, True]]
    torch.testing.assert_close(out[1], expected[1])
    for offsets, spoilt in (([0, 4, 10], [False] * 4 + [True] * 5), ([0, 4, 3, 7], [True] * 9)):
        with reported("cu_seqlens", monkeypatch):
            cu_seqlens = torch.tensor(offsets, device=device)
            out = rotary.apply_rotary_emb(x.flatten(0, 1).clone(), cos, sin, False, inplace, 0, cu_seqlens)
        assert out.isnan().flatten(1).any(1).tolist() == spoilt


def test_padding_leaves_out_a_row_with_a_bad_index(device, monkeypatch):
    x, places = torch.arange(1.0, 5.0, device=device)[:, None], torch.tensor([2, 4, 0, -1], device=device)
    with reported("element 1 of indices", monkeypatch):
        rows = bert_padding.index_first_axis(x, places)
    assert rows.nan_to_num(-1).flatten().tolist() == [3, -1, 1, -1]
    with reported("element 1 of indices", monkeypatch):
        padded = bert_padding.pad_input(x.requires_grad_(), places, 2, 2)
    assert padded.flatten().tolist() == [3, 0, 1, 4]
    assert torch.autograd.grad(padded.sum(), x)[0].flatten().tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("batch", [1, 2, 7, 600])
def test_every_packed_row_is_located(device, batch):
    lengths = random.Random(batch).choices([0, 1, 3], k=batch)
    offsets, first = (
        torch.tensor([0, *itertools.accumulate(lengths)], device=device),
        torch.arange(batch, device=device),
    )
    sequences, values = indices.locate(offsets, sum(lengths) + 2, first * 10, 2, -5)
    assert sequences[:-2].tolist() == [b for b, length in enumerate(lengths) for _ in range(length)]
    assert values.tolist() == [10 * b + 2 * t for b, length in enumerate(lengths) for t in range(length)] + [-5, -5]
