"""Finds indices into captured tensors that a kernel would clamp, for ATTENTILE_CHECK=1."""

from attentile.backends.tiled.blocks import full_precision, tiles
from attentile.problem import Problem
from attentile.variants import graph


def check_indices(problem: Problem) -> None:
    """Raises IndexError if the mask function has one inside the band, or the score function has one that is kept."""
    assert problem.variant is not None
    hooks, tensors = problem.hooks().hooks, problem.variant.tensors
    of_mask = set(graph.ordered([hooks.mask] if hooks.mask else []))
    by_score = any(x.node.varies & graph.BY_SCORE for x in hooks.loads)
    for tile in tiles(problem, skip=False) if hooks.loads else ():
        for block in tile.blocks:
            given = {}
            if by_score:
                with full_precision(problem.q.device):
                    raw = tile.read_queries() @ block.read(problem.k, problem.k_scale).mT
                given[graph.SCORE] = block.split(raw * problem.scale)
            in_band, kept = block.in_band(), block.kept()
            for node, slot, index in hooks.loads:
                shape, counts = tuple(tensors[slot].shape), in_band if node in of_mask else kept
                for dim, (size, x) in enumerate(zip(shape, block.values(list(index), given), strict=True)):
                    if size == 1 and index[dim] in (graph.B, graph.H):
                        continue  # it broadcasts
                    wild = (x.long() < -size) | (x.long() >= size)
                    wild = wild if counts is None else wild & counts
                    if wild.any():
                        first = int(x.expand_as(wild)[wild][0])
                        raise IndexError(
                            f"a {'mask' if node in of_mask else 'score'} function reads index {first} of dim "
                            f"{dim} of a captured tensor of shape {shape}, which needs one from {-size} to {size - 1}"
                        )
