"""A Mask or a ScoreMod means what its function means at the time of the call, whatever has changed before."""

import contextlib
import copy
import functools
import io
import pickle

import pytest
import torch
from harness import TILED
from processes import World
from torch.nn.attention.flex_attention import and_masks
from torch.utils.checkpoint import checkpoint
from variant_oracle import naive

import attentile
from attentile import masks

CASE = TILED.dense(9, 12, heads=2, dim=4)
QKV = CASE.q, CASE.k, CASE.v


class Layer(torch.nn.Module):
    """Its functions read a Parameter, a tensor derived from it, a buffer, a float and an int."""

    def __init__(self, seed=0, closures=False):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 12, generator=torch.Generator().manual_seed(seed)).double())
        self.register_buffer("ids", torch.arange(12) // (4 + seed))
        self.gain, self.reach = 0.5, 2
        score, keep = self.score, self.keep
        if closures:
            score, keep = (lambda *x: self.score(*x)), and_masks(functools.partial(self.keep))
        self.score_mod, self.mask = attentile.ScoreMod(score), attentile.Mask(keep) | masks.window(0, 0)

    def score(self, s, b, h, i, j):
        return s * (1 + self.table[0, 0]) * self.gain + self.table.exp()[h, j] + self.table[h, i] * s

    def keep(self, b, h, i, j):
        return (self.ids[i] == self.ids[j]) | (j < self.reach)

    def forward(self, q, k, v):
        return attentile.attention(q, k, v, mask=self.mask, score_mod=self.score_mod)

    def expected(self):
        return naive(CASE, *QKV, mask=lambda *x: self.keep(*x) | (x[3] == x[2] + 3), score_mod=self.score)[0]


def assert_right(out, layer, table=None):
    """`table` is the Parameter that stands for the layer's own in `out`."""
    expected = layer.expected()
    torch.testing.assert_close(out, expected)
    gradient = torch.autograd.grad(out, layer.table if table is None else table, CASE.d_out)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, layer.table, CASE.d_out))


def checkpointed(layer):
    return lambda *x: checkpoint(layer, *x, use_reentrant=False)


def compiled(layer, backend="aot_eager", **options):
    return torch.compile(layer, fullgraph=True, backend=backend, **options)


RUNNERS = {
    "eager": lambda layer: layer,
    "checkpointed": checkpointed,
    "compiled": compiled,
    "dynamic": functools.partial(compiled, dynamic=True),
    "compiled checkpoint": lambda layer: compiled(checkpointed(layer)),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("runner", RUNNERS)
def test_every_change_to_a_module_is_seen(runner):
    layer = Layer()
    run = RUNNERS[runner](layer)
    changes = [
        lambda: None,
        lambda: layer.table.detach().mul_(0.5),
        lambda: layer.load_state_dict(Layer(1).state_dict(), assign=True),
        lambda: setattr(layer, "ids", layer.ids.flip(0)),
        lambda: vars(layer).update(gain=-1.5, reach=5),
        lambda: layer.to(torch.bfloat16).double(),
    ]
    for change in changes:
        change()
        assert_right(run(*QKV), layer)


@pytest.mark.parametrize("runner", ["eager", "compiled"])
def test_functional_call(runner):
    layer, other = Layer(), Layer(1)
    run = RUNNERS[runner](lambda state: torch.func.functional_call(layer, state, QKV))
    assert_right(run(other.state_dict(keep_vars=True)), other)
    assert_right(layer(*QKV), layer)


def test_an_ensemble_under_vmap():
    layers = [Layer(0), Layer(1)]
    run = torch.vmap(lambda x: torch.func.functional_call(layers[0], x, QKV))
    outs = run(torch.func.stack_module_state(layers))
    torch.testing.assert_close(outs, torch.stack([x.expected() for x in layers]))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_follows_the_weights_loaded_into_it(strict):
    file, other = io.BytesIO(), Layer(1)
    torch.export.save(torch.export.export(Layer(), tuple(x.clone() for x in QKV), strict=strict), file)
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    module.load_state_dict(other.state_dict())
    assert_right(module(*QKV), other, module.table)


@pytest.mark.parametrize(
    ("clone", "closures"),
    [(copy.deepcopy, False), (copy.deepcopy, True), (lambda x: pickle.loads(pickle.dumps(x)), False)],
    ids=["deepcopy", "deepcopy of closures", "pickle"],
)
def test_a_copy_of_a_module_reads_its_own_state(clone, closures):
    layer = Layer(closures=closures)
    twin = clone(layer)
    twin.load_state_dict(Layer(1).state_dict(), assign=True)
    twin.gain, twin.reach = 2.0, 4
    assert_right(twin(*QKV), twin)
    assert_right(layer(*QKV), layer)


def test_a_deep_copy_shares_what_lies_outside_the_module():
    layer, ids, width = Layer(), torch.zeros(12), 1
    layer.mask = attentile.Mask(lambda b, h, i, j, own=layer.ids: (ids[j] + own[j] == 0) & (j < width))
    twin, index = copy.deepcopy(layer), torch.arange(12)
    ids[1], twin.ids[2], width = 1, 1, 4
    assert twin.mask(0, 0, 0, index).nonzero().flatten().tolist() == [0, 3]
    assert layer.mask(0, 0, 0, index).nonzero().flatten().tolist() == [0, 2, 3]


def test_a_deep_copy_finds_a_parameter_that_it_has_yet_to_reach():
    model = torch.nn.Sequential(Layer(), Layer())
    table = model[1].table
    model[0].score_mod = attentile.ScoreMod(lambda s, b, h, i, j: s + table[h, j])
    twin, alone = copy.deepcopy({"model": model})["model"], copy.deepcopy(model[0])
    twin[1].table.detach().fill_(1)
    table.detach().fill_(2)
    assert [x.score_mod(torch.zeros(()), 0, 0, 0, 0) for x in (twin[0], model[0], alone)] == [1, 2, 2]


def test_pickling_a_lambda_says_what_to_write():
    with pytest.raises((pickle.PicklingError, AttributeError), match="give it a method or a function at the top level"):
        pickle.dumps(Layer(closures=True))
    mask, index = masks.tree(torch.tensor([-1, 0, 0]), 1) | masks.window(0, 1), torch.arange(4)
    assert torch.equal(pickle.loads(pickle.dumps(mask))(0, 0, index[:, None], index), mask(0, 0, index[:, None], index))


def train_sharded(mesh):
    """In a process of its own. FSDP2 swaps the Parameter for a shard, and for another Parameter during each pass."""
    from torch.distributed.fsdp import fully_shard

    for compiles in (False, True):
        layer, plain = Layer(), Layer()
        if compiles:
            layer.forward = compiled(layer.forward)
        fully_shard(layer, mesh=mesh)
        optimizer = torch.optim.SGD([layer.table, plain.table], lr=0.1, foreach=False)
        for _ in range(3):
            optimizer.zero_grad()
            (layer(*QKV).square().sum() + plain.expected().square().sum()).backward()
            optimizer.step()
        assert not torch.equal(plain.table, Layer().table)
        torch.testing.assert_close(layer.table.full_tensor(), plain.table)


@pytest.mark.slow
def test_a_table_trains_under_fsdp2():
    with contextlib.closing(World(1, [(1,)])) as world:
        world.run((1,), train_sharded)
