"""Attention over flash-attn's KV caches, dense or paged: appends in place, and never waits for the device.

The host checks index values only on the CPU. On a GPU, new keys without a valid place are dropped, and their sequence
goes to the attention kernel with a length or a page out of range, which makes it NaN and reports it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attentile.compat._flash import calls, forward_only, indices, transfer
from attentile.compat._flash.calls import Descales, Settings, check_like, per_sequence
from attentile.compat._flash.rows import Place, Turn
from attentile.core.band import OPEN
from attentile.core.layout import Names, Spans
from attentile.front import arguments, batches, dispatch, indexing, ops, options
from attentile.front.arguments import describe
from attentile.front.problem import FP8, Problem


class Spelling(NamedTuple):
    """What the caller's function calls each index argument, for errors."""

    table: str
    seqlens: str = "cache_seqlens"
    batch_idx: str = "cache_batch_idx"
    leftpad: str = "cache_leftpad"
    positions: str = "rotary_seqlens"


class Cache(NamedTuple):
    names: Spelling
    k: Tensor  # (entries, length, Hk, D), or with a table (pages, page size, Hk, D)
    v: Tensor
    seqlens: Tensor | int | None  # where each sequence ends, before the new keys. None: at the cache's end.
    batch_idx: Tensor | None = None  # each sequence's entry, or its row of the table
    leftpad: Tensor | None = None  # where it starts
    table: Tensor | None = None
    descales: Descales = (None, None, None)


class New(NamedTuple):
    k: Tensor | None = None
    v: Tensor | None = None
    cu_seqlens: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = True
    positions: Tensor | None = None  # (B,): for the rotation, in place of the cache's lengths


NOTHING_NEW = New()


def attend(
    q: Tensor,
    cache: Cache,
    settings: Settings,
    new: New = NOTHING_NEW,
    cu_seqlens_q: Tensor | None = None,
    seqused_q: Tensor | None = None,
    qv: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. Everything is checked before the cache is written to."""
    if not torch.is_grad_enabled():
        return _attend(q, cache, settings, new, cu_seqlens_q, seqused_q, qv)
    with torch.no_grad():
        out, lse = _attend(q, cache, settings, new, cu_seqlens_q, seqused_q, qv)
    inputs = q, cache.k, cache.v, new.k, new.v, new.cos, new.sin, qv, settings.alibi_slopes, *cache.descales
    return forward_only.attach("attention over a KV cache or a block table", out, lse, inputs)


def _attend(
    q: Tensor,
    cache: Cache,
    settings: Settings,
    new: New,
    cu_seqlens_q: Tensor | None,
    seqused_q: Tensor | None,
    qv: Tensor | None,
) -> tuple[Tensor, Tensor]:
    indices.raise_reported()
    problem, starts = _problem(q, cache, settings, cu_seqlens_q)
    if seqused_q is not None:
        calls.use_queries(problem, seqused_q)
    if qv is not None:
        if cache.k.dtype == FP8:
            raise ValueError("qv must be None with a cache of float8_e4m3fn")
        check_like("qv", qv, (*q.shape[:-1], cache.v.shape[3]), q)
    elif cache.leftpad is not None:  # `_join` leaves keys and values laid out alike
        _check_spacing(cache)
    rows = _new_rows(problem, cache, new) if new.k is not None or new.v is not None else 0
    ends = starts = _checked(problem, cache, starts, rows, new.cu_seqlens if new.k is not None else None)
    if new.k is not None or new.cos is not None or new.sin is not None:
        ends = _append(problem, cache, new, starts)
    if qv is not None:
        _join(problem, qv, settings)
    _locate_keys(problem, cache, ends, paged=qv is not None or cache.k.dtype == FP8)
    problem.names = "/".join(_names(cache, new))
    return calls.forward(problem)


def _problem(q: Tensor, cache: Cache, settings: Settings, cu_seqlens_q: Tensor | None) -> tuple[Problem, Tensor]:
    """A problem that lacks its keys' layout, and where each sequence ends in the cache."""
    try:
        q = batches.queries(q, cache.k, cache.v, cu_seqlens_q is not None)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("_pages", "_cache")) from None
    problem, device = batches.banded(q, cache.k, cache.v, *settings.band()), q.device
    if cu_seqlens_q is not None:
        problem.queries = Spans(arguments.offsets("cu_seqlens_q", cu_seqlens_q, device))
    batch, table, names = problem.batch, cache.table, cache.names
    if table is not None:
        arguments.check_indices(names.table, table, device)
        if table.dim() != 2:
            raise ValueError(f"{names.table} must be (sequences, pages to a sequence), got {describe(table)}")
    name, holder = ("k_cache", cache.k) if table is None else (names.table, table)
    if holder.shape[0] < (batch if cache.batch_idx is None else min(batch, 1)):
        raise ValueError(f"{name} holds {holder.shape[0]} sequences, but q has {batch}")
    for name, x in ((names.batch_idx, cache.batch_idx), (names.leftpad, cache.leftpad)):
        if x is not None:
            per_sequence(name, x, batch, device)
    if isinstance(cache.seqlens, Tensor):
        starts = per_sequence(names.seqlens, cache.seqlens, batch, device)
    else:
        length = _room(cache) if cache.seqlens is None else calls.count(names.seqlens, cache.seqlens)
        if length > _room(cache):
            raise ValueError(f"{names.seqlens} is {length}, but must be at most the cache's {_room(cache)} keys")
        starts = torch.full((batch,), length, dtype=torch.int32, device=device)
    if cache.k.dtype == FP8:
        options.set_scales(problem, cache.descales, "descale")
    settings.apply(problem)
    return problem, starts


def _room(cache: Cache) -> int:
    return cache.k.shape[1] * (1 if cache.table is None else cache.table.shape[1])


def _new_rows(problem: Problem, cache: Cache, new: New) -> int:
    """Checks the new keys and values, and counts their rows: those of each sequence, or if packed, of all."""
    if new.k is None or new.v is None:
        raise ValueError("k and v must be given together")
    if cache.seqlens is None:
        raise ValueError(f"k and v need {cache.names.seqlens}, which says where they go")
    arguments.check_tensor("k", new.k, arguments.DENSE if new.cu_seqlens is None else arguments.PACKED)
    rows = new.k.shape[-3]
    lead = (problem.batch, rows) if new.cu_seqlens is None else (rows,)
    for name, x, stored in (("k", new.k, cache.k), ("v", new.v, cache.v)):
        converts = isinstance(x, Tensor) and stored.dtype != FP8 and arguments.autocasts(stored.device)
        check_like(name, x, (*lead, *stored.shape[2:]), stored, x.dtype if converts else None)
    if new.cu_seqlens is None:
        if rows + (0 if isinstance(cache.seqlens, Tensor) else cache.seqlens) > _room(cache):
            raise ValueError(f"{rows} new keys after {cache.names.seqlens} overflow the cache's {_room(cache)}")
        return rows
    offsets = arguments.offsets("cu_seqlens_k_new", new.cu_seqlens, problem.q.device)
    if offsets.shape[0] != problem.batch + 1:
        raise ValueError(f"cu_seqlens_k_new must have {problem.batch + 1} entries, got {offsets.shape[0]}")
    return rows


def _checked(problem: Problem, cache: Cache, starts: Tensor, rows: int, offsets: Tensor | None) -> Tensor:
    """Checks the index values if the host can, and hands on `starts`, so that compiled writes come after the check."""
    traced_on_cpu = problem.q.is_cpu and not ops.is_direct(problem.q)
    if not (traced_on_cpu or indexing.checking(problem.q)):
        return starts
    queries, (_, k, _, _, batch_idx, leftpad, table, _) = problem.queries, cache
    layout = problem.q, queries.offsets, queries.lengths, k, batch_idx, leftpad, table, offsets
    check = _check_operator if traced_on_cpu else _check_values
    return check(starts, *layout, rows, "/".join(cache.names))


def _check_values(
    starts: Tensor,
    q: Tensor,
    cu_seqlens_q: Tensor | None,
    seqused_q: Tensor | None,
    k_cache: Tensor,
    batch_idx: Tensor | None,
    leftpad: Tensor | None,
    table: Tensor | None,
    cu_seqlens_new: Tensor | None,
    rows: int,
    spelling: str,
) -> Tensor:
    names, (pool, size) = Spelling(*spelling.split("/")), k_cache.shape[:2]
    Spans(cu_seqlens_q, None, seqused_q).read(q.shape[0], q.shape[1], *calls.NAMES[:3])
    if cu_seqlens_new is not None:
        Spans(cu_seqlens_new).read(1, rows, "cu_seqlens_k_new")
    ends = starts + (rows if cu_seqlens_new is None else cu_seqlens_new.diff())
    room, holder = (size, "k_cache") if table is None else (size * table.shape[1], names.table)
    indices.check_range(f"to fit {holder}, {names.seqlens}", starts, room)
    indices.check_range(f"to fit {holder}, {names.seqlens} plus the new keys", ends, room)
    if leftpad is not None:
        indices.check_range(names.leftpad, leftpad, ends)
    if batch_idx is not None:
        indices.check_range(names.batch_idx, batch_idx, (pool if table is None else len(table)) - 1)
    if table is not None:
        used = torch.arange(table.shape[1], device=table.device) * size < ends[:, None]
        if leftpad is not None:
            used &= torch.arange(1, table.shape[1] + 1, device=table.device) * size > leftpad[:, None]
        own = table[: len(ends)] if batch_idx is None else table[batch_idx]
        indices.check_range(f"a page in use in {names.table}", own[used], pool - 1)
    return starts.clone()


_check_operator = torch.library.custom_op("attentile::check_cache", _check_values, mutates_args=())
_check_operator.register_fake(lambda starts, *_: torch.empty_like(starts))


def _names(cache: Cache, new: New) -> Names:
    """The kernels' lengths and pages are each made from several of the caller's arguments."""
    names = cache.names
    lengths, pages = names.seqlens, names.batch_idx if cache.table is None else names.table
    if new.k is not None:
        lengths += " plus the new keys" if new.cu_seqlens is None else " plus the new keys of cu_seqlens_k_new"
    if cache.leftpad is not None:
        lengths += f" less {names.leftpad}"
    if cache.table is not None and cache.batch_idx is not None:
        pages += f" at {names.batch_idx}"
    return Names(query_lengths="seqused_q", key_skips=names.leftpad, key_lengths=lengths, page_table=pages)


def _append(problem: Problem, cache: Cache, new: New, starts: Tensor) -> Tensor:
    """Also rotates the problem's queries. Returns where each sequence now ends, which is out of range for a bad one."""
    if new.k is None or new.v is None:
        raise ValueError("rotary_cos and rotary_sin need new keys and values, k and v")
    if problem.batch == 0:
        return starts
    k, v, place = new.k.to(cache.k.dtype), new.v.to(cache.v.dtype), Place(starts, cache.batch_idx, cache.table)
    first, source, offsets, turn = starts, cache.names.seqlens, new.cu_seqlens, None
    if new.positions is not None:
        first, source = (
            per_sequence(cache.names.positions, new.positions, problem.batch, k.device),
            cache.names.positions,
        )
    if offsets is not None:  # each row becomes an entry of its own
        k, v, rows, counts = k[:, None], v[:, None], k.shape[0], offsets.diff()
        sequences, keys = indices.locate(offsets, rows, starts, 1, -1)
        place = Place(keys, sequences if cache.batch_idx is None else cache.batch_idx[sequences], cache.table)
    if new.cos is not None or new.sin is not None:
        turn = for_queries = Turn(new.cos, new.sin, bool(new.interleaved), first, source)  # type: ignore[arg-type]
        if offsets is not None:
            turn = turn.per_row(offsets, rows, "cu_seqlens_k_new")
        turn.check(k, "rotary_cos and rotary_sin")
        _rotate_queries(problem, for_queries)
    ends = transfer.store(k, v, cache.k, cache.v, place, turn)
    if offsets is None:
        return ends
    return torch.where(indices.orderly(offsets, counts) & (offsets[1:] <= rows) & (starts >= 0), starts + counts, -1)


def _rotate_queries(problem: Problem, turn: Turn) -> None:
    """Without a band, all of a sequence's queries stand at its first new position."""
    q, offsets = problem.q, problem.queries.offsets
    turn = turn._replace(step=0 if problem.band == OPEN else 1)
    if offsets is not None:
        q, turn = q.transpose(0, 1), turn.per_row(offsets, q.shape[1], "cu_seqlens_q")
    turn.check(q, "rotary_cos and rotary_sin")
    q = transfer.rotated(q, turn)
    problem.q = q if offsets is None else q.transpose(0, 1)


def _join(problem: Problem, qv: Tensor, settings: Settings) -> None:
    """With `qv`, the values are part of the keys. MLA's caches are two slices of one buffer, so a view will do."""
    k, v = problem.k, problem.v
    if not torch.compiler.is_compiling():
        shared = k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr() and k.stride() == v.stride()
        for left, right in ((v, k), (k, v)):
            if shared and right.storage_offset() - left.storage_offset() == left.shape[3] * left.stride(3):
                problem.k = left.as_strided((*k.shape[:3], k.shape[3] + v.shape[3]), left.stride())
                calls.join_queries(problem, qv, settings, first=left is v)
                return
        dispatch.warn(
            "with qv, the cache is copied at each call unless v_cache and k_cache are adjacent slices of one tensor"
        )
    problem.k = torch.cat([v, k], 3)
    problem.v = problem.k[..., : v.shape[3]]
    calls.join_queries(problem, qv, settings)


def _locate_keys(problem: Problem, cache: Cache, ends: Tensor, paged: bool) -> None:
    """A dense cache whose entries are not simply the sequences is a paged one, with an entry to a page."""
    batch, table, skips = problem.batch, cache.table, cache.leftpad
    if table is None and cache.batch_idx is None and not paged:
        if problem.k.shape[0] != batch:
            problem.k, problem.v = problem.k[:batch], problem.v[:batch]
        problem.keys = Spans(None, skips, ends if skips is None else ends - skips)
        return
    if table is not None and cache.batch_idx is not None:
        rows = cache.batch_idx.clamp(0, table.shape[0] - 1)
        table = torch.where((rows == cache.batch_idx)[:, None], table[rows], -1)
    elif table is None:
        table = (torch.arange(batch, device=ends.device) if cache.batch_idx is None else cache.batch_idx)[:, None]
    elif table.shape[0] != batch:
        table = table[:batch]
    problem.page_table, problem.keys = table, Spans(None, None, ends)
    if skips is not None and table.numel() and problem.k.numel() and problem.v.numel():
        _skip(problem, table, skips, ends)


def _skip(problem: Problem, table: Tensor, skips: Tensor, ends: Tensor) -> None:
    """A paged sequence starts with a page. So the cache is viewed as pages of one key, and the padding is not listed.

    A mask would do without the longer table, but would let NaN in the padding through.
    """
    k, v = problem.k, problem.v
    pool, size = k.shape[:2]
    # A view's pages are evenly spaced. Pages and slots are each a whole number of those spaces apart.
    (k_space, *steps), (v_space, *_) = _spacing(k), _spacing(v)
    count = (pool - 1) * steps[0] + (size - 1) * steps[1] + 1
    problem.k, problem.v = (
        x.as_strided((count, 1, *x.shape[2:]), (space, space, *x.stride()[2:]))
        for x, space in ((k, k_space), (v, v_space))
    )
    room = size * table.shape[1]
    keys = (skips[:, None] + torch.arange(room, device=table.device)).clamp(0, room - 1)
    # A page outside the pool must give no place in the view, whichever slot is added to it.
    firsts = torch.where((table >= 0) & (table < pool), table.long() * steps[0], -count)
    problem.page_table = firsts.gather(1, keys // size) + keys % size * steps[1]
    problem.keys = Spans(None, None, torch.where((skips >= 0) & (ends >= 0) & (ends <= room), ends - skips, -1))


def _check_spacing(cache: Cache) -> None:
    """`_skip` views keys and values with one table."""
    k, v = cache.k, cache.v
    paged = cache.table is not None or cache.batch_idx is not None or k.dtype == FP8
    if paged and _spacing(k)[1:] != _spacing(v)[1:]:
        raise ValueError(
            f"with {cache.names.leftpad}, k_cache and v_cache must be laid out alike; "
            f"got strides {k.stride()} and {v.stride()}"
        )


def _spacing(x: Tensor) -> tuple[int, int, int]:
    page, slot = (x.stride(dim) if x.shape[dim] > 1 else 0 for dim in (0, 1))
    # `gcd` would fix symbolic strides to the example's.
    space = slot if slot and page % slot == 0 else math.gcd(page, slot) or x.shape[2] * x.shape[3] or 1
    return space, page // space, slot // space
