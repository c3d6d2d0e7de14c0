"""Each node of a speculative tree attends as the last token of its own branch would, and a kept branch goes on."""

import itertools
import random

import oracle
import paged_harness
import pytest
import torch
from harness import CPU, HOPPER, TILED, on
from kvcache_harness import GRAPHS, LAYERS, feed, interrupted, new_cache, run

import attentile

PARENTS = [-1, 0, 0, 2, -1, 3]


def branch(parents, node):
    return [] if node < 0 else [*branch(parents, parents[node]), node]


@on(HOPPER, CPU, TILED)
@pytest.mark.parametrize("window", [None, (2, 0), (9, 0)])
def test_random_trees_grown_in_several_steps_beside_plain_sequences(target, window):
    draw, sizes = random.Random(0), {"kv_heads": 2, "head_dim": 64, "pages": 64, "page_size": 4}
    cache = attentile.PagedCache(layers=2, dtype=target.dtype, device=target.device, window=window, **sizes)
    cache.k.fill_(torch.nan), cache.v.fill_(torch.nan)
    pool, unused = target.packed([600]), itertools.count()  # each token is a row of these
    kept = {cache.add(): [] for _ in range(3)}
    for _ in range(5):
        trees = {x: [] for x in draw.sample(list(kept), 2)}
        rows = {x: [] for x in trees}
        for _ in range(2):
            counts, parents, contexts = {x: draw.randint(1, 6) for x in kept}, {x: [] for x in trees}, []
            for x, token in ((x, next(unused)) for x, count in counts.items() for _ in range(count)):
                if x in trees:
                    parents[x].append(draw.randrange(-1, len(trees[x])))
                    trees[x].append(parents[x][-1]), rows[x].append(token)
                    contexts.append(kept[x] + [rows[x][n] for n in branch(trees[x], len(trees[x]) - 1)])
                else:
                    kept[x].append(token), contexts.append(kept[x][:])
            step, new, seen = cache.extend(counts, parents=parents), [x[-1] for x in contexts], sum(contexts, [])  # noqa: RUF017
            assert step.positions.tolist() == [len(x) - 1 for x in contexts]
            offsets = {"cu_q": target.offsets([1] * len(new)), "cu_k": target.offsets(list(map(len, contexts)))}
            for layer, (k, v) in enumerate([(pool.k, pool.v), (pool.v, pool.k)]):
                results = step.attend(layer, pool.q[new], k[new], v[new], return_lse=True, backend=target.backend)
                case = oracle.Case(pool.q[new], k[seen], v[seen], **offsets)
                paged_harness.verify(oracle.Results(*results), case, window=window)
        chosen = {x: branch(tree, draw.randrange(-1, len(tree))) for x, tree in trees.items()}
        cache.keep(chosen)
        for x, nodes in chosen.items():
            kept[x] += [rows[x][n] for n in nodes]
            assert cache.length(x) == cache.stored(x) == len(kept[x])
    for x in kept:
        cache.free(x)
    assert cache.free_pages == cache.pages


def planted():
    """A sequence of two 0s and a tree, whose node `n` holds `6 * (n + 1)`."""
    cache = new_cache()
    a = cache.add()
    feed(cache, {a: 2}, 0)
    run(cache.extend({a: 6}, parents={a: PARENTS}), 0)
    for node in range(6):
        cache.v.flatten(1, 2)[:, cache._allocator[a].slot(2 + node, 4)] = 6 * (node + 1)
    return cache, a


@pytest.mark.parametrize("kind", GRAPHS)
def test_a_graph_follows_each_step_s_trees(kind):
    cache = kind.new_cache()
    a, b, step = cache.add(), cache.add(), cache.static_step(sequences=3, max_length=16, tokens=6, nodes=4)
    graph = kind(step)
    feed(cache, {a: 1, b: 1}, 0)
    cache.extend({a: 3, b: 2}, parents={a: [-1, -1, 1]}, into=step)
    assert graph.replay(12) == [[6, 6, 8, 6, 8, 0]] * LAYERS
    cache.keep({a: [1]})
    cache.extend({b: 2, a: 1}, parents={b: [-1, -1]}, into=step)
    assert graph.replay(0) == [[6, 6, 4, 0, 0, 0]] * LAYERS
    with pytest.raises(ValueError, match="room for trees of 4 nodes"):
        cache.extend({b: 3}, parents={b: [0, 0, 0]}, into=step)


def test_a_tree_must_end_before_anything_follows_or_shares_it():
    cache, a = planted()
    cache.truncate(a, 5)  # three nodes are left
    for call in (lambda: cache.extend({a: 1}), lambda: cache.fork(a), lambda: cache.remember(a, range(4))):
        with pytest.raises(ValueError, match="ends in a tree"):
            call()
    cache.truncate(a, 2)
    assert feed(cache, {a: 1}, 9) == 3


def test_a_fork_keeps_the_page_that_a_tree_began_in():
    cache = new_cache()
    a = cache.add()
    feed(cache, {a: 2}, 3)
    b = cache.fork(a)
    cache.truncate(a, 1)
    run(cache.extend({a: 2}, parents={a: [-1, -1]}), 99)
    cache.keep({a: [1]})
    assert feed(cache, {b: 1}, 3) == 3


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda c, a: c.extend({a: 2}, parents={a: [0]}), ValueError, "parents has 1 nodes"),
        (lambda c, a: c.extend({a: 1}, parents={a: [6]}), ValueError, "node 6 .* needs -1 or an earlier node"),
        (lambda c, a: c.extend({}, parents={a: []}), ValueError, "counts does not"),
        (lambda c, a: c.extend({a: 1}, parents=[0]), TypeError, "parents must be a dict"),
        (lambda c, a: c.keep({a: [0, 3]}), ValueError, "from each node to a child"),
        (lambda c, a: c.keep({a: [2]}), ValueError, "must start at a root"),
        (lambda c, a: c.keep({a: [-2]}), ValueError, "must start at a root"),
        (lambda c, a: c.keep({a: [0.0]}), TypeError, "tensor of nodes"),
    ],
)
def test_bad_trees_and_branches_change_nothing(call, error, words):
    cache, a = planted()
    with pytest.raises(error, match=words):
        call(cache, a)
    cache.keep({a: torch.tensor([0, 2, 3, 5])})
    assert feed(cache, {a: 1}, 0) == pytest.approx((6 + 18 + 24 + 36) / 7)


def test_options_that_need_positions_are_refused():
    cache, x = new_cache(), torch.zeros(1, 1, 4).double()
    step = cache.extend({(a := cache.add()): 1}, parents={a: [-1]})
    with pytest.raises(NotImplementedError, match="takes no alibi_slopes"):
        step.attend(0, x, x, x, alibi_slopes=x[0, 0, :1])


def test_a_node_that_a_layer_never_stored_cannot_be_kept():
    cache, a = planted()
    run(cache.extend({a: 1}, parents={a: [-1]}), 1, [0])
    with pytest.raises(ValueError, match="layer 1 never stored"):
        cache.keep({a: [6]})


def test_an_interrupted_keep_leaves_the_tree_its_branch_or_neither():
    for line in itertools.count():
        cache, a = planted()
        if not interrupted(line, lambda cache=cache, a=a: cache.keep({a: [0, 2, 3, 5]})):
            break
        if cache.length(a) == 8:
            cache.keep({a: [0, 2, 3, 5]})
        assert feed(cache, {a: 1}, 0) == pytest.approx({3: 0, 7: 12}[cache.length(a)])
        cache.free(a)
        assert cache.free_pages == cache.pages
    assert line > 20
