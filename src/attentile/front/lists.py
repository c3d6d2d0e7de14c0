"""Reads a Problem's Selection on its own device: where each list lies, its prepared form, and its bad values.

Only `check` waits for the device. Bad lengths or offsets give wrong places, so what indexes by them must clamp.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attentile.core.layout import Spans
from attentile.front.problem import Problem

_NOTHING = torch.iinfo(torch.int32).max  # sorts after every block


class Places(NamedTuple):
    """Each list's sequence. All are `(entries of q, lists)`, int64."""

    sequence: Tensor
    query_start: Tensor  # the row of q that is the sequence's first
    queries: Tensor  # how many it has
    key_entry: Tensor
    key_start: Tensor
    keys: Tensor
    query_origin: Tensor  # the positions of its first query and its first key
    key_origin: Tensor
    # The band leaves the list's queries the keys at these positions. `end` is 0 if no sequence uses those queries.
    begin: Tensor
    end: Tensor
    used: Tensor  # bool: whether its sequence has keys, and uses one of its queries. Any other list is never read.


def places(problem: Problem) -> Places:
    (entries, rows, _, _), size, device = problem.q.shape, problem.query_block, problem.q.device
    every = torch.arange(problem.batch, device=device)
    first_row = torch.arange(0, rows, size, device=device)[None]
    if problem.queries.offsets is None:
        sequence = every[:, None]
    else:
        ends = problem.queries.offsets[1:].long().contiguous()
        sequence = torch.searchsorted(ends, first_row, right=True).clamp_(max=problem.batch - 1)
    _, query_start, queries = (x[sequence] for x in _spans(problem.queries, every, rows))
    key_entry, key_start, keys = (x[sequence] for x in _spans(problem.keys, every, problem.key_rows))
    of_queries, of_keys = problem.queries.positions, problem.keys.positions
    key_origin = torch.zeros_like(keys) if of_keys is None else of_keys.long()[sequence]
    query_origin = key_origin + keys - queries if of_queries is None else of_queries.long()[sequence]
    first, past = (first_row - query_start).clamp(min=0), torch.minimum(first_row + size - query_start, queries)
    used = (first < past) & (keys > 0)
    begin = torch.maximum(query_origin + first + problem.band.lower, key_origin)
    end = torch.minimum(query_origin + past + problem.band.upper, key_origin + keys) * used
    fields = sequence, query_start, queries, key_entry, key_start, keys, query_origin, key_origin, begin, end, used
    return Places(*(x.expand(entries, first_row.shape[1]) for x in fields))


def prepared(problem: Problem, at: Places) -> Tensor:
    """`(entries, Hs, lists, at most K)`, int32, contiguous: each list's blocks in rising order, once each, then -1.

    It leaves out bad values, and blocks that the band hides from all the list's queries. So a kernel may trust it.
    """
    indices, size = problem.selection, problem.key_block
    assert indices is not None
    first, past = (at.begin // size).clamp(min=0), -(-at.end // size) * (at.begin < at.end)
    seen = (indices >= first[:, None, :, None]) & (indices < past[:, None, :, None].clamp(max=_NOTHING))
    blocks = torch.where(seen, indices.int(), _NOTHING).sort().values
    blocks[..., 1:].masked_fill_(blocks[..., 1:] == blocks[..., :-1], _NOTHING)
    most = -(-problem.key_rows // size) + (problem.keys.positions is not None)  # that a sequence can touch
    blocks = blocks.sort().values[..., :most]
    return blocks.masked_fill(blocks == _NOTHING, -1).contiguous()


def locate(problem: Problem, at: Places, column: Tensor) -> tuple[Tensor, Tensor]:
    """The entry and the row of k for each column of a sequence, below `key_rows`. `at` must broadcast with them."""
    entries, rows, _, _ = problem.k.shape
    if problem.page_table is None:
        return at.key_entry, (at.key_start + column).clamp_(0, rows - 1)
    return problem.page_table[at.sequence, column // rows].long().clamp_(0, entries - 1), column % rows


def marks(problem: Problem) -> Tensor:
    """Laid out like the LSE: 0 in the rows whose list has a bad value, and -inf in the others."""
    (_, rows, heads, _), device = problem.q.shape, problem.q.device
    bad = _bad_lists(problem, places(problem))
    own_heads = torch.arange(heads, device=device) // (heads // bad.shape[1])
    bad = bad.index_select(1, own_heads).index_select(2, torch.arange(rows, device=device) // problem.query_block)
    return torch.zeros_like(bad, dtype=torch.float32).masked_fill_(~bad, -torch.inf)


def check(problem: Problem) -> None:
    """Raises ValueError for the first bad value. The lengths must be sound."""
    at, indices = places(problem), problem.selection
    assert indices is not None
    for entry, head, number in _bad_lists(problem, at).nonzero()[:1].tolist():
        limit, own_entry = int(_limits(problem, at)[entry, number]), entry if len(indices) > 1 else 0
        values = indices[own_entry, head, number].tolist()
        slot = next(slot for slot, x in enumerate(values) if not -1 <= x < limit)
        place = (own_entry, head, number, slot)[problem.queries.offsets is not None :]
        unit = "keys" if problem.key_block == 1 else f"blocks of {problem.key_block} keys"
        raise ValueError(
            f"the Selection's indices{list(place)} is {values[slot]}, but must be from -1 to {limit - 1}: "
            f"sequence {int(at.sequence[entry, number])} has {limit} {unit}"
        )


def _bad_lists(problem: Problem, at: Places) -> Tensor:
    """`(entries, Hs, lists)`"""
    indices = problem.selection
    assert indices is not None
    if indices.shape[3] == 0:
        return torch.zeros_like(at.used)[:, None]
    return ((indices.amin(3) < -1) | (indices.amax(3) >= _limits(problem, at)[:, None])) & at.used[:, None]


def _limits(problem: Problem, at: Places) -> Tensor:
    return -(-(at.key_origin + at.keys) // problem.key_block)


def _spans(spans: Spans, every: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's entry, first row and length."""
    entry, start, length = every, torch.zeros_like(every), torch.full_like(every, rows)
    if spans.offsets is not None:
        entry, start, length = start, spans.offsets[:-1].long(), spans.offsets.long().diff()
    if spans.skips is not None:
        start, length = start + spans.skips, length - spans.skips
    return entry, start, length if spans.lengths is None else spans.lengths.long()
