"""Speculative trees. A tree's nodes are a sequence's last tokens, in the order given, and each comes after its parent.

A node sees the tokens before the tree, its ancestors and itself. Its position is the tree's first plus its depth.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attentile.core.band import UNBOUNDED
from attentile.core.layout import MAX_POSITION
from attentile.front import arguments
from attentile.kvcache.holding import Holding, Tree


def grown(sequence: int, tree: Tree, parents: Tree, count: int) -> Tree:
    """The tree with its new nodes."""
    if len(parents) != count:
        raise ValueError(f"parents has {len(parents)} nodes for sequence {sequence}, but counts gives it {count}")
    for node, parent in enumerate(parents, len(tree)):
        if not -1 <= parent < node:
            raise ValueError(f"node {node} of sequence {sequence} has parent {parent}, but needs -1 or an earlier node")
    return tree + parents


def check_branch(sequence: int, tree: Tree, nodes: Tree) -> None:
    for parent, node in zip((-1, *nodes), nodes, strict=False):
        if not 0 <= node < len(tree) or tree[node] != parent:
            raise ValueError(
                f"the branch of sequence {sequence} must start at a root of its {len(tree)} nodes, and go from each "
                f"node to a child; got {list(nodes)}"
            )


def positions(holding: Holding) -> list[int]:
    """Of each node."""
    found: list[int] = []
    for parent in holding.tree:
        found.append(holding.root if parent < 0 else found[parent] + 1)
    return found


def row_size(nodes: int) -> int:
    return nodes and 1 + 3 * nodes


def rows(holdings: Sequence[Holding], batch: int, nodes: int) -> "array[int]":
    """What the mask reads of each sequence: where its tree begins, then each node's position, rank and end."""
    values = array("q", [MAX_POSITION, *[0] * (3 * nodes)]) * batch
    for b, holding in enumerate(holdings):
        if holding.tree:
            first = b * row_size(nodes)
            values[first] = holding.root
            for part, numbers in enumerate((positions(holding), *_ranks(holding.tree))):
                start = first + 1 + part * nodes
                values[start : start + len(numbers)] = array("q", numbers)
    return values


def _ranks(tree: Tree) -> tuple[list[int], list[int]]:
    """Each node's rank in a depth-first walk, and the rank that follows its last descendant's."""
    sizes = [1] * (len(tree) + 1)  # the last entry of each list is for the parent -1
    for node in reversed(range(len(tree))):
        sizes[tree[node]] += sizes[node]
    ranks, ends = [0] * len(tree), [0] * (len(tree) + 1)
    for node, parent in enumerate(tree):
        ranks[node], ends[node] = ends[parent], ends[parent] + 1
        ends[parent] += sizes[node]
    return ranks, ends[:-1]


def masked(options: dict[str, Any], numbers: Tensor, nodes: int) -> dict[str, Any]:
    """The options of `attention_paged` for a step with trees. `numbers` are its `rows`, `(B, row_size(nodes))`.

    The kernels count a key's position by its place in the sequence, so the mask must apply the window itself.
    """
    for name in ("alibi_slopes", "mask", "score_mod"):
        if options.get(name) is not None:
            raise NotImplementedError(f"a step with trees takes no {name}, which would not get the nodes' positions")
    if not options["causal"]:
        raise ValueError("causal must be True in a step with trees")
    roots, (places, ranks, ends) = numbers[:, 0], torch.split(numbers[:, 1:], nodes, 1)
    left = UNBOUNDED if options["window"] is None else arguments.reaches(options["window"])[0]

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        root = roots[b]
        query, key = (i - root).clamp(0, nodes - 1), (j - root).clamp(0, nodes - 1)
        kept = (j < root) | ((ranks[b, key] <= ranks[b, query]) & (ranks[b, query] < ends[b, key]))
        if left == UNBOUNDED:
            return kept
        return kept & (torch.where(i < root, i, places[b, query]) - torch.where(j < root, j, places[b, key]) <= left)

    return options | {"mask": mask, "window": None if left == UNBOUNDED else (left + nodes, 0)}
