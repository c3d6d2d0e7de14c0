"""Draws unruly lists, and holds a call to the dense mask that they stand for. Shares no code with the product."""

import random

import torch
import variant_oracle
from torch import Tensor


def draw_lists(draw: random.Random, heads: int, limits: list[int], length: int) -> Tensor:
    """`(heads, lists, length)`, with repeats, gaps and empty lists. List `n` takes indices below `limits[n]`."""

    def one(limit, pool):
        gaps = draw.choice((0.0, 0.0, 0.3, 0.3, 0.9, 1.0))
        allowed = [x for x in pool if x < limit]
        return [draw.choice(allowed) if allowed and draw.random() >= gaps else -1 for _ in range(length)]

    # Nobody chooses the others. The last block is the ragged one.
    pool = [x for x in range(max(limits, default=0)) if x + 1 in limits or draw.random() < 0.7]
    pools = {limit: [x for x in pool if x < limit] for limit in set(limits)}
    lists = [[one(limit, pools[limit]) for limit in limits] for _ in range(heads)]
    return torch.tensor(lists, dtype=torch.int64).view(heads, len(limits), length)


def draw_packed(draw, heads, queries, ends, tail, length, list_heads=1, key_block=1) -> tuple[Tensor, Tensor]:
    """Lists for packed queries, and their `(B, H, queries, keys)` table. Those that no sequence uses hold garbage."""
    parts = [
        draw_lists(draw, list_heads, [-(-end // key_block)] * n, length) for n, end in zip(queries, ends, strict=True)
    ]
    table = torch.zeros(len(parts), heads, max(queries) + 1, max(ends) + 1, dtype=torch.bool)
    for b, part in enumerate(parts):
        table[b, :, : queries[b]] = spell_out(part, heads, queries[b], table.shape[3], 1, key_block)
    return torch.cat([*parts, torch.full((list_heads, tail, length), -7)], 1), table


def spell_out(indices: Tensor, heads: int, queries: int, keys: int, query_block: int = 1, key_block: int = 1) -> Tensor:
    """`(..., Hs, lists, K)` as booleans, `(..., heads, queries, keys)`."""
    blocks = torch.arange(keys, device=indices.device) // key_block
    kept = (indices[..., None] == blocks).any(-2).repeat_interleave(query_block, -2)[..., :queries, :]
    return kept.repeat_interleave(heads // indices.shape[-3], -3)


def poison(kept: Tensor, like: Tensor) -> Tensor:
    """What to add to `(..., keys, Hk, dim)` so that it is NaN in every key that no row of `kept` keeps."""
    chosen = kept.any(-2).unflatten(-2, (like.shape[-2], -1)).any(-2).mT
    return torch.where(chosen, 0.0, torch.nan)[..., None].to(like)


def packed_poison(table: Tensor, firsts: list[int], keys: list[int], like: Tensor) -> Tensor:
    parts = [
        poison(table[b, ..., first : first + n], like) for b, (first, n) in enumerate(zip(firsts, keys, strict=True))
    ]
    return torch.cat([*parts, like.new_full((len(like) - sum(keys), like.shape[1], 1), torch.nan)])


def check(target, case, selection, table, *parameters, options=lambda *_: {}, also=None, nan=None):
    """`table` is `(B, H, queries, keys)`. `also` is a function that is joined to the Selection."""
    nan = poison(table, case.k) if nan is None else nan

    def call(q, k, v, *rest):
        mask = selection if also is None else selection & also
        return target.call(case, q, k + nan, v + nan, mask=mask, **options(*rest))

    def spelt(b, h, i, j):
        return table[b, h, i, j] & (True if also is None else also(b, h, i, j))

    return variant_oracle.check(target, case, options, *parameters, expected={"mask": spelt}, call=call)
