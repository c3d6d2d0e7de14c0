"""`sdpa.activate()`: calls reach attentile, and PyTorch's own machinery cannot tell. Most run in float64."""

import concurrent.futures
import contextlib

import pytest
import torch
import torch.nn.functional as F
from processes import World
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import CheckpointError, checkpoint

from attentile.compat import sdpa
from attentile.front import dispatch

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|prototype|batching rule)")


@pytest.fixture
def runs(monkeypatch):
    """The problems that reach a back end."""
    seen, forward = [], dispatch.forward
    monkeypatch.setattr(dispatch, "forward", lambda problem, name: seen.append(problem) or forward(problem, name))
    torch.compiler.reset()
    yield seen
    sdpa.deactivate()


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def inputs():
    return draw(2, 3, 5, 8), draw(2, 3, 7, 8), draw(2, 3, 7, 8).flip(0)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Causal(torch.nn.Module):
    def forward(self, q, k, v):
        return causal(q, k, v)


def assert_unnoticed(runs, function, reaches=True, **tolerances):
    expected = function()
    assert not runs
    with sdpa.activate():
        torch.testing.assert_close(function(), expected, **tolerances)
    assert bool(runs) == reaches
    runs.clear()


def gradient(function, q, k, v):
    function(q.requires_grad_(), k, v).square().sum().backward()
    return q.grad


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def test_nests_and_is_undone(runs):
    table = torch._C._dispatch_dump_table("aten::scaled_dot_product_attention")
    sdpa.activate()
    with sdpa.activate():
        pass
    causal(*inputs())
    sdpa.deactivate()
    sdpa.deactivate()
    causal(*inputs())
    assert len(runs) == 1
    assert torch._C._dispatch_dump_table("aten::scaled_dot_product_attention") == table


CALLERS = {
    "imported earlier": lambda *x: imported_earlier(*x, is_causal=True, scale=0.3),
    "backward": lambda *x: gradient(causal, *x),
    "no_grad": torch.no_grad()(causal),
    "inference_mode": torch.inference_mode()(lambda *x: causal(*map(torch.clone, x))),
    "another thread": lambda *x: concurrent.futures.ThreadPoolExecutor(1).submit(causal, *x).result(),
    "vmap": torch.vmap(causal),
    "grad": torch.func.grad(lambda *x: causal(*x).square().sum()),
    "functionalize": torch.func.functionalize(causal),
    "checkpoint": lambda *x: gradient(lambda *y: checkpoint(causal, *y, use_reentrant=False), *x),
    "reentrant checkpoint": lambda *x: gradient(lambda *y: checkpoint(causal, *y, use_reentrant=True), *x),
    "script": lambda *x: torch.jit.script(causal)(*x),
    "trace": lambda q, k, v: torch.jit.trace(causal, (k, k, k))(q, k, v),
    "fx": lambda *x: torch.fx.symbolic_trace(causal)(*x),
    "export": lambda *x: torch.export.export(Causal(), x).module()(*x),
    "compile": lambda *x: gradient(compiled(causal, dynamic=True), *x),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_every_caller_reaches_attentile(runs, caller):
    assert_unnoticed(runs, lambda: CALLERS[caller](*inputs()))


def test_a_checkpoint_that_is_recomputed_after_the_block_raises():
    q, k, v = inputs()
    with sdpa.activate():
        out = checkpoint(causal, q.requires_grad_(), k, v, use_reentrant=False)
    with pytest.raises(CheckpointError):
        out.sum().backward()


def test_derivatives_that_pytorchs_kernels_lack(runs):
    q, k, v = inputs()

    def derivatives():
        second = torch.func.hessian(lambda x: causal(q * x, k, v).square().sum())(q.new_ones(()))
        return second, torch.func.jvp(causal, (q, k, v), (q, v, k))

    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives()
    with sdpa.activate():
        torch.testing.assert_close(derivatives(), expected)


@pytest.mark.parametrize("name", ["causal_upper_left", "causal_lower_right"])
def test_a_causal_bias_holds_in_a_function_imported_earlier(runs, name):
    from torch.nn.attention import bias

    assert_unnoticed(runs, lambda: imported_earlier(*inputs(), getattr(bias, name)(5, 7)))


def test_torch_function_sees_the_function_that_it_knows(runs):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 2 if function is imported_earlier else result

    def doubled():
        with Doubling():
            return causal(*inputs())

    assert_unnoticed(runs, doubled)


def test_other_kinds_of_tensor_are_left_to_pytorch(runs):
    class Own(torch.Tensor):
        pass

    def others():
        q, k, v = inputs()
        jagged = torch.nested.nested_tensor([draw(4, 3, 8), draw(6, 3, 8)], layout=torch.jagged).transpose(1, 2)
        strided = torch.nested.nested_tensor([draw(3, 4, 8), draw(3, 6, 8)])
        nested = [F.scaled_dot_product_attention(x, x, x).unbind() for x in (jagged, strided)]
        return causal(q.as_subclass(Own), k, v), causal(*[q.to("meta")] * 3).shape, nested

    assert_unnoticed(runs, others, reaches=False)
    assert_unnoticed(runs, torch.inference_mode()(others), reaches=False)


def attend_to_a_shard(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.experimental import context_parallel, register_sharding

    # DTensor has no rule for PyTorch's CPU kernel, and would take a minute to work these out: by head, or by query.
    @register_sharding(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
    def placements(q, k, v, **keywords):
        return [([Shard(1)] * 2, [Shard(1)] * 3), ([Shard(2)] * 2, [Shard(2), Replicate(), Replicate()])]

    whole = [draw(1, 2, 8, 8).roll(n, 2) for n in range(3)]
    shards = [x.clone() for x in whole]
    with sdpa.activate():
        with context_parallel(mesh, buffers=shards, buffer_seq_dims=[2] * 3):  # it shards them in place
            out, queries = F.scaled_dot_product_attention(*shards), shards[0].clone()
        assert F.scaled_dot_product_attention is imported_earlier
        by_head = F.scaled_dot_product_attention(*(distribute_tensor(x, mesh, [Shard(1)]) for x in whole))
    torch.testing.assert_close(out, imported_earlier(queries, *whole[1:]))
    torch.testing.assert_close(by_head.full_tensor(), imported_earlier(*whole))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older DTensors may have no rule for SDPA on the CPU")
@pytest.mark.slow
def test_context_parallel_attends_to_every_shard():
    with contextlib.closing(World(2, [(2,)])) as world:
        world.run((2,), attend_to_a_shard)


def test_only_a_choice_of_the_math_kernel_is_left_to_pytorch(runs):
    for backend, reaches in ((SDPBackend.MATH, False), (SDPBackend.FLASH_ATTENTION, True)):
        with sdpa_kernel(backend):
            assert_unnoticed(runs, lambda: causal(*inputs()), reaches)


def test_autocast_casts_the_mask_too(runs):
    tensors = [x.float() for x in (*inputs(), draw(5, 7))]
    with torch.autocast("cpu", torch.bfloat16):
        assert_unnoticed(runs, lambda: F.scaled_dot_product_attention(*tensors), atol=0.03, rtol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_pytorchs_layers(runs, mode):
    """Without gradients they take their fast path, which does not call SDPA."""
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True, dtype=torch.float64).eval()
    encoder, x = torch.nn.TransformerEncoder(layer, 1).eval(), draw(2, 6, 16)
    padding, future = torch.arange(6) >= torch.tensor([[6], [4]]), torch.ones(6, 6).bool().triu(1)
    with mode():
        for masks in ((None, None), (future, None), (None, padding), (future, padding)):
            assert_unnoticed(runs, lambda masks=masks: layer(x, *masks))
        assert_unnoticed(runs, lambda: layer.self_attn(x, x, x, padding, need_weights=False))
        assert_unnoticed(runs, lambda: layer.self_attn(x, x, x, padding), reaches=False)
        # On the fast path it makes a nested tensor of a padded batch, and so gives zeros for the padding.
        assert_unnoticed(runs, lambda: encoder(x, None, padding), reaches=mode is torch.enable_grad)


def test_an_exported_program_is_the_same_with_and_without(runs):
    layer, x = torch.nn.MultiheadAttention(16, 2, dtype=torch.float64), draw(5, 3, 16)
    programs = []
    for context in (contextlib.nullcontext, sdpa.activate):
        with context():
            program = torch.export.export(layer, (x, x, x), {"need_weights": False})
            programs.append([[node.target for node in y.graph.nodes] for y in (program, program.run_decompositions())])
    assert programs[0] == programs[1]
    assert_unnoticed(runs, lambda: program.module()(x, x, x, need_weights=False))


def test_compiled_code_leaves_attentile_when_the_switch_is_undone(runs, monkeypatch, tmp_path):
    """Neither Dynamo's guards nor the disk cache would know, since the graph names the same function."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    function, tag = torch.compile(causal, fullgraph=True), torch.compiler.config.cache_key_tag
    for stance in ("default", "fail_on_recompile"):
        with sdpa.activate(), torch.compiler.set_stance(stance):
            out = function(*inputs())
    assert len(runs) == 2
    torch.testing.assert_close(function(*inputs()), out)
    assert len(runs) == 2 and torch.compiler.config.cache_key_tag == tag


@pytest.mark.gpu
@pytest.mark.parametrize("caller", ["imported earlier", "backward", "inference_mode", "vmap", "script", "compile"])
def test_on_a_gpu(runs, caller):
    assert_unnoticed(runs, lambda: CALLERS[caller](*(x.cuda() for x in inputs())))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("in_forward", "in_backward"), [(True, True), (False, True), (True, False)])
def test_a_reentrant_checkpoint_recomputes_the_same_dropout_or_raises(in_forward, in_backward, nested):
    def attend(v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)

    def inner(v):
        return torch.utils.checkpoint.checkpoint(attend, v, use_reentrant=True)

    q, k, v = (x.detach() for x in inputs())
    with sdpa.activate() if in_forward else contextlib.nullcontext():
        out = torch.utils.checkpoint.checkpoint(inner if nested else attend, v.requires_grad_(), use_reentrant=True)
    if not in_backward:
        with pytest.raises(RuntimeError, match="Keep the backward pass inside the block"):
            out.sum().backward()
        return
    with sdpa.activate():
        out.sum().backward()
    torch.testing.assert_close((v.grad * v).sum(), out.sum())  # the output is linear in v
