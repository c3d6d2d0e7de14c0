"""`Selection` among the rest of the interface. tests/conformance/test_selection.py holds its results to the oracle."""

import copy
import dataclasses
import pickle

import pytest
import torch
from selections import spell_out
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import attentile
from attentile import Selection, masks
from attentile.core.array import Array
from attentile.core.call import Call
from attentile.front import batches, dispatch, faults, lists, onnx_export, options
from attentile.front.backends import hopper, tiled, triton, warp
from attentile.masks import drawing
from attentile.tools.bench.approx import peak_bytes

L = 12


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def operands(length=L, dtype=torch.float64, batch=2, **more):
    return [torch.randn(batch, length, heads, 8, dtype=dtype, **more) for heads in (4, 2, 2)]


def some_lists(length=L):
    return torch.randint(-1, length // 2, (2, 2, length, 3))


def dense(indices):
    return spell_out(indices, 4, indices.shape[2], indices.shape[2], key_block=2)


def odd(b, h, i, j):
    return (i + j) % 3 != 0


ODD = odd(0, 0, torch.arange(L)[:, None], torch.arange(L))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda x: Selection(x.float()), TypeError, "indices must be an int32 or int64 tensor"),
        (lambda x: Selection(x.tolist()), TypeError, "indices must be an int32 or int64 tensor"),
        (lambda x: Selection(x.to_sparse()), TypeError, "indices must be a dense tensor"),
        (lambda x: Selection(x[0, 0]), ValueError, r"indices must be \(B, Hs, lists, K\)"),
        (lambda x: Selection(x, key_block=0), ValueError, "key_block must be from 1"),
        (lambda x: Selection(x, query_block=2.0), TypeError, "query_block must be an int"),
        (lambda x: Selection(x[0], query_block=2), ValueError, "query_block must be 1"),
        (lambda x: Selection(x[0]), ValueError, r"here \(2 or 1, Hs, 12, K\)"),
        (lambda x: Selection(x, query_block=5), ValueError, r"here \(2 or 1, Hs, 3, K\)"),
        (lambda x: Selection(x[:, [0, 0, 1]]), ValueError, r"an Hs of 1, Hk \(2\) or H \(4\)"),
        (lambda x: Selection(x[[0, 0, 1]]), ValueError, r"got shape \(3, 2, 12, 3\)"),
        (lambda x: Selection(x.to("meta")), ValueError, "mask is on meta"),
        (lambda x: Selection(x) & Selection(x), TypeError, "one Selection"),
        (lambda x: Selection(x) & None, TypeError, "joins a Selection to a mask"),
        (lambda x: Selection(x) | masks.causal(), TypeError, "got Selection"),
    ],
)
def test_bad_input(make, error, words):
    with pytest.raises(error, match=words):
        attentile.attention(*operands(), mask=make(some_lists()))


def test_packed_queries_take_three_dims():
    with pytest.raises(ValueError, match=r"must be \(Hs, Tq, K\), here \(Hs, 12, K\)"):
        attentile.attention_varlen(*(x[0] for x in operands()), torch.tensor([0, L]), mask=Selection(some_lists()[:1]))


@pytest.mark.parametrize(
    "join",
    [
        lambda x: x & odd,
        lambda x: odd & x,
        lambda x: attentile.Mask(odd) & x,
        lambda x: ODD & x,
        lambda x: x & masks.window(99, 99) & ODD,
        lambda x: x & create_block_mask(odd, None, None, L, L, device="cpu"),
        lambda x: pickle.loads(pickle.dumps(copy.deepcopy(x & ODD))),
    ],
)
def test_it_joins_any_mask_from_either_side(join):
    qkv, indices = operands(), some_lists()
    selection = Selection(indices, key_block=2)
    assert_close(attentile.attention(*qkv, mask=join(selection)), attentile.attention(*qkv, mask=dense(indices) & ODD))
    assert_close(attentile.attention(*qkv, mask=selection), attentile.attention(*qkv, mask=dense(indices)))


@pytest.mark.parametrize(
    ("size", "heads", "function", "options"),
    [
        (16, 1, None, ("selection",)),
        (16, 1, odd, ("selection", "mask")),
        (64, 4, None, ("selection",)),
        (64, 1, None, ("mask",)),  # tiles can skip these blocks
    ],
)
def test_a_block_mask_runs_from_its_lists_where_tiles_are_too_coarse(size, heads, function, options):
    qkv, count = operands(200, torch.float32, requires_grad=True), -(-200 // size)
    order = torch.rand(2, heads, count, count).argsort().int()
    full_counts = torch.randint(2, (2, heads, count)).int()
    counts = torch.randint(2, (2, heads, count)).int() * (size == 16)
    sizes = {"BLOCK_SIZE": size, "mask_mod": function, "seq_lengths": (200, 200)}
    mask = BlockMask.from_kv_blocks(counts, order, full_counts, order.flip(3), **sizes)
    with attentile.explain() as report:
        out = attentile.attention(*qkv, mask=mask)
    if report.rows[0].kind.backend != "cpu":
        pytest.skip("needs a C++ compiler")
    assert report.rows[0].kind.options == options
    outs = out, attentile.attention(*qkv, mask=mask, backend="tiled")
    assert_close(*([x, *torch.autograd.grad(x.sum(), qkv)] for x in outs), atol=1e-4, rtol=1e-4)


def test_lists_that_change_before_the_backward_are_noticed():
    indices = some_lists()
    out = attentile.attention(*operands(requires_grad=True), mask=Selection(indices))
    indices.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_one_graph_serves_any_lists_and_lengths():
    def function(q, k, v, indices):
        return attentile.attention(q, k, v, causal=True, mask=attentile.Mask(odd) & Selection(indices, key_block=2))

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (14, 22):
        qkv, indices = operands(length, requires_grad=True), some_lists(length)
        with torch.compiler.set_stance("default" if length == 14 else "fail_on_recompile"):
            outs = compiled(*qkv, indices), function(*qkv, indices)
        assert_close(*([x, *torch.autograd.grad(x.square().sum(), qkv)] for x in outs))


def test_export_and_vmap():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, indices):
            return attentile.attention(q, k, v, mask=Selection(indices, key_block=2))

    qkv, stack = operands(), torch.stack([some_lists(), some_lists()])
    expected = torch.stack([attentile.attention(*qkv, mask=dense(x)) for x in stack])
    assert_close(torch.export.export(Layer(), (*qkv, stack[0])).module()(*qkv, stack[1]), expected[1])
    assert_close(torch.vmap(Layer(), (None, None, None, 0))(*qkv, stack), expected)


def problem_of(qkv, selection, causal=False):
    problem = batches.dense(*qkv, causal, None, None, False)
    options.apply(problem, mask=selection)
    return problem


def test_what_cannot_honour_it_says_so(monkeypatch):
    x = Array.new("float16", 2, 100, 4, 64)
    call = Call(x, x, x, 1.0, selection=Array.new("int32", 1, 1, 50, 4), query_block=2)
    monkeypatch.setattr(hopper, "_device_declines", lambda device: None)  # as if there were such a GPU
    for backend in (triton, warp):
        monkeypatch.setattr(backend, "declines", lambda call, device: None)
    monkeypatch.setattr(warp, "leads", lambda call, device: False)
    with FakeTensorMode():
        q, indices = torch.empty(1, 4, 2, 64, device="cuda"), torch.empty(1, 1, 4, 2, dtype=torch.int32, device="cuda")
        assert attentile.which_backend(q, q, q, mask=Selection(indices)) == "warp"
    monkeypatch.setattr(warp, "declines", lambda call, device: "its heads are too wide")
    name, reason = dispatch.choose(call, torch.device("cuda"), None)
    assert name == "tiled" and "'triton' back end declined: it has no support for a Selection;" in reason
    with pytest.raises(NotImplementedError, match="no ONNX form for attention with a Selection"):
        onnx_export.attend(problem_of(operands(), Selection(some_lists())))


def test_explain_and_the_flop_counter():
    qkv, selection = operands(), Selection(some_lists(), key_block=2)
    with attentile.explain() as report, FlopCounterMode(display=False) as counter:
        attentile.attention(*qkv, mask=selection)
    assert [(x.kind.options, x.skipped) for x in report.rows] == [(("selection",), None)]
    assert counter.get_total_flops() == 2 * (2 * L * 4) * 6 * 16


def test_the_prepared_form():
    indices = torch.tensor([[[[3, -1, 0, 3, 1], [2, 2, -1, 9, 0], [-1] * 5]]])
    problem = problem_of(operands(batch=1), Selection(indices, query_block=4, key_block=3), causal=True)
    prepared = lists.prepared(problem, lists.places(problem))
    assert prepared.dtype == torch.int32 and prepared.tolist() == [[[[0, 1, -1, -1], [0, 2, -1, -1], [-1] * 4]]]


@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
def test_tiled_reads_no_value_on_the_host(layout):
    """On the meta device, any such read raises."""
    (q, k, v), indices = operands(device="meta"), some_lists().to("meta")
    vector = torch.empty(3, dtype=torch.int32, device="meta")
    problem = {
        "dense": lambda: batches.dense(q, k, v, True, None, None, True),
        "packed": lambda: batches.packed(q[0], k[0], v[0], vector, None, True, None, None, False),
        "paged": lambda: batches.paged(
            q, k, v, indices[0, :, 0], vector[1:], None, vector[1:], True, None, None, False
        ),
    }[layout]()
    options.apply(
        problem, 5.0, sinks=q[0, 0, :, 0], mask=Selection(indices[0] if layout == "packed" else indices) & odd
    )
    out, lse = tiled.forward(problem)
    assert lists.marks(problem).shape == lse.shape
    if layout != "paged":
        assert tiled.backward(dataclasses.replace(problem, out=out, d_out=out, stats=problem.new_stats()))[1].is_meta


def test_how_a_gpu_reports_bad_values(monkeypatch):
    """Triton's interpreter runs the kernels that do."""
    pytest.importorskip("triton", "3.7", reason="the interpreter of 3.6 cannot loop with today's NumPy")
    pytest.importorskip("triton_interpreter").prepare(monkeypatch)
    monkeypatch.setattr(dispatch, "_reports_later", lambda x: True)
    qkv, offsets, indices = [x[0] for x in operands(dtype=torch.float32)], torch.tensor([0, 5, L]), some_lists()[0] % 5

    def run():
        return attentile.attention_varlen(*qkv, offsets, mask=Selection(indices), backend="tiled")

    sound = run()
    indices[1, 3, 0] = 5
    out = run()
    with pytest.raises(ValueError, match=r"in an earlier attentile call, a Selection's indices .* for row 3"):
        faults.raise_reported()
    assert out.isnan().any(2).nonzero().tolist() == [[3, 2], [3, 3]]
    assert torch.equal(out.where(~out.isnan(), sound), sound)
    offsets[2] = 10**6
    assert run()[5:].isnan().all()
    with pytest.raises(ValueError, match=r"cu_seqlens_[qk] did not start at 0, decreased or passed"):
        faults.raise_reported()


def test_work_and_memory_follow_the_keys_chosen():
    def cost(length):
        qkv = operands(length, batch=1, requires_grad=True)
        problem = problem_of([x.detach() for x in qkv], Selection(torch.randint(length, (1, 1, length, 16))))
        with FlopCounterMode(display=False) as counter:
            tiled.forward(problem)
        selection = Selection(problem.selection)
        peak = peak_bytes(lambda: attentile.attention(*qkv, mask=selection).sum().backward(), torch.device("cpu"))
        return counter.get_total_flops(), peak

    (work, memory), (more_work, more_memory) = cost(1000), cost(10000)
    assert more_work == 10 * work == 10000 * 4 * 16 * 2 * 16 and more_memory <= 10 * memory


@pytest.mark.parametrize("counts", [[(3, 3), (1, 1)], [(9, 2), (8, 8), (1, 1), (2, 5)]], ids=["even", "ragged"])
@pytest.mark.parametrize("window", [None, (6, 0)])
def test_a_cache_counts_keys_by_position(counts, window):
    (q, k, v), indices, done = operands(20), torch.randint(-1, 20, (2, 2, 20, 6)), [0, 0]
    indices = indices.masked_fill(indices > torch.arange(20)[:, None], -1)
    expected = attentile.attention(q, k, v, causal=True, window=window, mask=spell_out(indices, 4, 20, 20))
    cache = attentile.PagedCache(
        layers=1, kv_heads=2, head_dim=8, pages=30, page_size=2, window=window, dtype=q.dtype, device="cpu"
    )
    sequences = [cache.add(), cache.add()]
    for new in counts:
        step = cache.extend(dict(zip(sequences, new, strict=True)))
        *qkv, own, truth = (
            torch.cat([x[b, done[b] : done[b] + new[b]] for b in (0, 1)])
            for x in (q, k, v, indices.transpose(1, 2), expected)
        )
        with pytest.raises(ValueError, match=rf"here \(Hs, {sum(new)}, K\)"):
            step.attend(0, *qkv, mask=Selection(indices))
        assert_close(step.attend(0, *qkv, mask=Selection(own.transpose(0, 1))), truth)
        done = [x + n for x, n in zip(done, new, strict=True)]


def test_latent_attention_absorbs_its_projections():
    layer = attentile.nn.LatentAttention(16, 4, kv_rank=12, head_dim=8, rope=attentile.nn.RotaryEmbedding(4)).double()
    x, indices, real = torch.randn(2, L, 16).double(), some_lists()[:, :1], torch.rand(2, L) < 0.8
    with attentile.explain() as report:
        out = layer(x, causal=True, key_mask=real, mask=Selection(indices, key_block=2))
    assert [(x.kind.heads, x.kind.dims) for x in report.rows] == [((4, 1), (16, 12))]
    outs = out, layer(x, causal=True, key_mask=real, mask=dense(indices))
    assert_close(*([y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))] for y in outs))

    shape = {"kv_heads": 1, "head_dim": 16, "value_dim": 12, "latent": True}
    cache = attentile.PagedCache(layers=1, pages=4, dtype=x.dtype, device="cpu", **shape)
    with torch.no_grad():
        decoded = layer.decode(x[0], cache.extend({cache.add(): L}), mask=Selection(indices[0], key_block=2))
        assert_close(decoded, layer(x, causal=True, mask=dense(indices))[0])


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    indices = torch.randint(-1, 3, (2, 2, 3, 2))
    selection, kept = Selection(indices, query_block=5, key_block=5), spell_out(indices, 2, L, L, 5, 5)
    assert torch.equal(drawing.survey(selection & odd, L, L, 1, 1, (4, 4)).density, (kept[1, 1] & ODD).float())
    packed = Selection(some_lists()[0], key_block=2)
    assert torch.equal(drawing.survey(packed, L, L, 0, 1, (4, 4)).density, dense(packed.indices[None])[0, 2].float())
    masks.plot(selection, L, path=tmp_path / "selection.png")
    assert (tmp_path / "selection.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="must be from -1 to 0"):
        masks.plot(selection, L, 5)
