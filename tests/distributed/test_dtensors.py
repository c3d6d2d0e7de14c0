"""DTensors and FSDP2 on real processes, beside the same work on whole tensors. A function of a `mesh` runs in each."""

import contextlib
import copy
import functools
import importlib.util

import pytest
import torch
import torch.distributed as dist
from distributed_cases import trials
from harness import CPU, TILED
from processes import World
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import attentile
from attentile import masks

pytestmark = [pytest.mark.timeout(600), pytest.mark.slow]
BATCH, LENGTH, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


@pytest.fixture(scope="module")
def world():
    with contextlib.closing(World(4, [(2,), (3,), (1, 2), (2, 2)])) as world:
        yield world


def spread(x, mesh, *placements):
    """Every rank has made the same `x`, so nothing is sent."""
    x = distribute_tensor(x.detach(), mesh, placements, src_data_rank=None)
    return x.requires_grad_(x.is_floating_point())


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


@contextlib.contextmanager
def sending(*expected):
    """The block must run these collectives, and no others."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    assert [x.name for x in profile.events() if x.name.startswith("c10d::")] == [f"c10d::{x}" for x in expected]


def results(function, tensors):
    """What it returns, and the gradients of its floating arguments."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    seeds = [x.detach().nan_to_num(0, 0, 0).sin() for x in outputs]
    return *outputs, *torch.autograd.grad(outputs, [x for x in leaves if x.requires_grad], seeds)


def compare(function, sharded, silent=False, on_shards=None):
    """`function` on these DTensors and on their wholes. Returns the first of its results on the DTensors."""
    expected = results(function, [whole(x) for x in sharded])
    with sending() if silent else contextlib.nullcontext():
        found = results(on_shards or function, sharded)
    torch.testing.assert_close([whole(x) for x in found], list(expected))
    return found[0]


def check_every_option(mesh, placements, target, names):
    every = trials(target)
    for name in names or sorted(every.keys() - {"dropout"}):
        trial = every[name]()
        case = trial.case
        if case.cu_q is not None and BATCH in placements:
            continue
        own = [Shard(x.dim - 1) if case.cu_q is not None and x.is_shard() else x for x in placements]

        def call(q, k, v, *parameters, case=case, trial=trial):
            return target.call(case, q, k, v, **trial.arguments(*parameters))

        try:
            out = compare(call, [*(spread(x, mesh, *own) for x in (case.q, case.k, case.v)), *trial.parameters])
        except Exception as error:
            raise AssertionError(f"{name}: {error}") from error
        assert list(out.placements) == own, name


@pytest.mark.parametrize(
    ("shape", "placements"),
    [((3,), [BATCH]), ((3,), [HEADS]), ((3,), [LENGTH]), ((2, 2), [BATCH, HEADS]), ((2, 2), [HEADS, LENGTH])],
    ids=str,
)
def test_every_option_matches_whole_tensors(world, shape, placements):
    """Three ranks divide neither the batch, nor the heads, nor the length, and one gets no batch entry or head."""
    world.run(shape, check_every_option, placements, TILED, None)


@pytest.mark.parametrize(
    ("placements", "target"), [([HEADS, HEADS], TILED), ([WHOLE, LENGTH], TILED), ([LENGTH, BATCH], CPU)], ids=str
)
def test_other_placements(world, placements, target):
    world.run((2, 2), check_every_option, placements, target, ["one key head", "everything"])


def check_no_collectives(mesh, compiled):
    """Tensors of the options are sharded as q is, or whole."""
    torch.manual_seed(0)
    qkv = [spread(torch.randn(4, 9, heads, 8).double(), mesh, BATCH, HEADS) for heads in (4, 2, 2)]
    bias, sinks = spread(torch.randn(4, 4, 9, 9).double(), mesh, BATCH, Shard(1)), torch.randn(4).double()
    real, slopes = spread(torch.rand(4, 1, 1, 9) > 0.2, mesh, BATCH, WHOLE), spread(sinks / 9, mesh, WHOLE, Shard(0))
    table = spread(torch.randn(4, 4).double(), mesh, WHOLE, WHOLE)

    def call(q, k, v, bias, sinks, real, slopes, table):
        options = {"bias": bias, "sinks": sinks, "mask": real, "alibi_slopes": slopes, "return_lse": True}
        return attentile.attention(q, k, v, score_mod=lambda s, b, h, i, j: s * table[3 - b, h], **options)

    given = [*qkv, bias, spread(sinks, mesh, WHOLE, Shard(0)), real, slopes, table]
    if compiled:
        compare(call, given, on_shards=torch.compile(call, fullgraph=True, backend="aot_eager"))
    compare(call, given, silent=True)

    def sdpa(q, k, v, bias=None):
        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        return attentile.scaled_dot_product_attention(q, k, v, bias, is_causal=True, enable_gqa=True)

    assert compare(sdpa, [*qkv, bias], silent=True).placements == (BATCH, Shard(1))
    compare(sdpa, [qkv[0]] * 3, silent=True)


@pytest.mark.parametrize(("shape", "compiled"), [((2, 2), False), ((1, 2), True)], ids=str)
def test_batch_and_heads_need_no_collective(world, shape, compiled):
    world.run(shape, check_no_collectives, compiled)


def check_pages(mesh):
    torch.manual_seed(0)
    q, pages, scales = torch.randn(4, 2, 4, 8), torch.randn(9, 4, 2, 8).to(torch.float8_e4m3fn), torch.rand(4, 2)
    table, lengths = torch.randint(9, (4, 3)), torch.tensor([12, 3, 7, 9])
    options = {"causal": True, "k_scale": scales, "evicted": lengths // 2, "mask": lambda b, h, i, j: j % 4 != b}
    options |= {"backend": "tiled", "shared_prefixes": True}
    expected = attentile.attention_paged(q, pages, pages, table, lengths, **options)
    pages = DTensor.from_local(pages.chunk(2, 2)[mesh.get_local_rank(1)], mesh, [WHOLE, HEADS])
    with torch.no_grad(), sending():
        out = attentile.attention_paged(spread(q, mesh, BATCH, HEADS), pages, pages, table, lengths, **options)
    torch.testing.assert_close(out.full_tensor(), expected)


def test_pages(world):
    world.run((2, 2), check_pages)


def check_awkward_placements(mesh):
    torch.manual_seed(0)
    x, bias = torch.randn(2, 9, 4, 8).double(), torch.randn(4, 9, 9).double()

    def call(q, k, v, bias):
        return attentile.attention(q, k, v, bias=bias, window=(3, 1))

    half = DTensor.from_local(x / 2, mesh, [Partial(), WHOLE])
    compare(call, [half, spread(x, mesh, LENGTH, HEADS), spread(x, mesh, Shard(3), BATCH), bias])
    compare(call, [spread(x, mesh, HEADS, BATCH), half, half, bias])
    compare(call, [*[spread(x, mesh, LENGTH, LENGTH)] * 3, bias])
    compare(call, [*[spread(x, mesh, LENGTH, HEADS)] * 3, spread(bias, mesh, Shard(1), Shard(0))])

    def arriving(q, *others):
        """Its q and its output's gradient are results of collectives that may still run."""
        if not isinstance(q, DTensor):
            return call(q, *others)
        out = call(q.redistribute(placements=[LENGTH, WHOLE], async_op=True), *others)
        return out.redistribute(placements=[LENGTH, HEADS], async_op=True)

    compare(arriving, [*[spread(x, mesh, LENGTH, HEADS)] * 3, bias])
    shuffled = dist.DeviceMesh("cpu", [3, 1, 0, 2])  # its group numbers them in another order
    own = functools.partial(torch.narrow, dim=1, start=2 * shuffled.get_coordinate()[0], length=2)
    rows = DTensor.from_local(own(x), shuffled, [LENGTH])
    torch.testing.assert_close(call(rows, rows, rows, None).to_local(), own(call(*[x[:, :8]] * 3, None)))

    sharded = spread(x, mesh, BATCH, HEADS)
    with pytest.raises(TypeError, match="must all be DTensors"):
        attentile.attention(x, x, x, sinks=spread(x[0, 0, :, 0], mesh, WHOLE, WHOLE))
    with pytest.raises(ValueError, match="must be on q's mesh"):
        other = dist.DeviceMesh.from_group(mesh.get_group(0), "cpu")
        attentile.attention(sharded, sharded, spread(x, other, WHOLE))


def test_other_placements_are_moved_and_mistakes_are_named(world):
    world.run((2, 2), check_awkward_placements)


def dropped(mesh, placements, seeded_alike, compiled=False):
    """With V the identity, the output is the dropped probabilities, and dV sums those that the backward dropped."""
    torch.manual_seed(0 if seeded_alike else dist.get_rank())
    q, v = torch.zeros(2, 32, 2, 32).double(), torch.eye(32).double()[None, :, None].expand(2, 32, 2, 32)
    q, v = (spread(x, mesh, *placements) for x in (q, v))

    def attend(q, v):
        return attentile.attention(2 * q, q, v, dropout_p=0.5) + 0

    out = (torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend)(q, v)
    assert list(out.placements) == placements
    out.sum().backward()
    torch.testing.assert_close(v.grad.to_local()[..., 0], out.to_local().sum(1).mT)
    return (out.to_local() == 0).flatten().tolist()


def test_dropout_differs_between_shards_and_agrees_between_copies(world):
    first, *others = map(torch.tensor, world.run((2, 2), dropped, [BATCH, HEADS], True))
    assert all(0.4 < (x == first).double().mean() < 0.6 for x in others)
    ranks = world.run((2, 2), dropped, [WHOLE, HEADS], False)
    assert ranks[0] == ranks[2] != ranks[1] == ranks[3]


def test_compiled_dropout_drops_what_eager_does(world):
    assert world.run((2, 2), dropped, [WHOLE, HEADS], False, True) == world.run((2, 2), dropped, [WHOLE, HEADS], False)


def check_llama(mesh):
    import transformers

    attentile.compat.transformers.register()
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3)
    eager = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").double()
    model, ids = copy.deepcopy(eager), torch.randint(50, (2, 11))
    model.set_attn_implementation("attentile")
    plan = {f"model.layers.*.self_attn.{x}_proj": ColwiseParallel(use_local_output=False) for x in "qkv"}
    parallelize_module(model, mesh, plan | {"model.layers.*.self_attn.o_proj": RowwiseParallel()})
    real = torch.arange(11) < torch.tensor([[11], [7]])
    inputs = {"input_ids": ids, "attention_mask": real, "labels": ids.where(real, -100), "use_cache": False}
    # In each layer, o_proj sums its output, and each of the other three sums the gradient of its input.
    with implicit_replication(), sending(*["allreduce_"] * 8):  # the first, since the rotary tables are plain tensors
        loss = model(**inputs).loss
        loss.backward()
    expected = eager(**inputs).loss
    expected.backward()
    found = [loss, *(whole(x.grad) for x in model.parameters())]
    torch.testing.assert_close(found, [expected, *(x.grad for x in eager.parameters())], rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")
def test_a_tensor_parallel_llama_equals_the_whole_one_and_attention_sends_nothing(world):
    world.run((2,), check_llama)


class Layer(torch.nn.Module):
    """Its mask reads ids that `forward` computes, and its score function reads a Parameter."""

    def __init__(self):
        super().__init__()
        self.embedding, self.table = torch.nn.Embedding(5, 48), torch.nn.Parameter(torch.randn(2, 5))

    def forward(self, tokens):
        q, k, v = self.embedding(tokens).unflatten(2, (3, 2, 8)).unbind(2)
        ids = (tokens == 0).cumsum(1)
        return attentile.attention(
            q,
            k,
            v,
            mask=masks.causal() & (lambda b, h, i, j: ids[b, i] == ids[b, j]),
            score_mod=lambda s, b, h, i, j: s + self.table[h, (i - j) % 5],
        )


def check_fsdp(mesh):
    """FSDP2's hooks run outside graphs, so it is the module's `forward` that is compiled whole."""
    torch.manual_seed(0)
    eager = Layer().double()
    model = fully_shard(copy.deepcopy(eager), mesh=mesh, reshard_after_forward=True)
    model.forward = torch.compile(model.forward, fullgraph=True, dynamic=True, backend="aot_eager")
    optimizers = [torch.optim.SGD(x.parameters(), lr=3.0) for x in (model, eager)]
    for step, length in enumerate((11, 23, 17)):
        tokens = torch.randint(5, (6, length))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            model(tokens.chunk(2)[mesh.get_local_rank()].clone()).sin().mean().backward()
        eager(tokens).sin().mean().backward()
        assert eager.table.grad.any()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        torch.testing.assert_close([whole(x) for x in model.parameters()], [*eager.parameters()])


def test_compiled_functions_train_under_fsdp2_with_one_graph(world):
    world.run((2,), check_fsdp)
