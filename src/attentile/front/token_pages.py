"""Runs a Selection of single tokens as a paged call: each query is a sequence, and each key a page of one slot.

A decode kernel then gathers a query's keys once for all its heads. Nothing is copied but the lists, and nothing waits
for the device. A query loses its positions on the way, so the call can have no functions and no dropout.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attentile.core.band import OPEN
from attentile.core.layout import WHOLE, Spans
from attentile.front import lists
from attentile.front.problem import Problem


def attend(run: Callable[[Problem], Sequence[Tensor]], problem: Problem) -> tuple[Tensor, Tensor]:
    """The forward, for lists that all heads share, and values that are the keys' first columns."""
    at = lists.places(problem)
    out, lse = run(_paged(problem, at))
    lse = lse.view(problem.q.shape[:3])
    if not problem.queries.whole:  # a sink would count in the rows that no sequence uses
        row = torch.arange(problem.q.shape[1], device=lse.device) - at.query_start
        lse = lse.masked_fill(((row < 0) | (row >= at.queries))[..., None], -torch.inf)
    return out.view(problem.out_shape), lse.mT.contiguous()


def _paged(problem: Problem, at: lists.Places) -> Problem:
    """Its table and lengths are sound, whatever the caller's were. Those are checked apart."""
    chosen = lists.prepared(problem, at)[:, 0]  # (entries, rows, K), already cut to the band
    if chosen.shape[2] == 0:  # a paged call needs room for a key
        chosen = chosen.new_full((*chosen.shape[:2], 1), -1)
    by_slot = lists.Places(*(x[..., None] for x in at))
    entry, row = lists.locate(problem, by_slot, (chosen - by_slot.key_origin).clamp_(0, problem.key_rows - 1))
    pages, pitch = _single_slots(problem.k)
    k_scale, v_scale = (x if x is None else x[at.sequence.flatten()] for x in (problem.k_scale, problem.v_scale))
    return dataclasses.replace(
        problem,
        q=problem.q.flatten(0, 1)[:, None],
        k=pages,
        v=pages[..., : problem.v.shape[3]],
        band=OPEN,
        queries=WHOLE,
        keys=Spans(lengths=(chosen >= 0).sum(2).flatten()),
        page_table=row.add_(entry, alpha=pitch).flatten(0, 1).int(),
        k_scale=k_scale,
        v_scale=v_scale,
        selection=None,
        shared_prefixes=False,
        into=None,
    )


def _single_slots(k: Tensor) -> tuple[Tensor, int]:
    """A view with a page for each row, and the pages from one entry to the next. That must be a whole number."""
    entries, rows, heads, dim = k.shape
    step = k.stride(1 if rows > 1 else 0)
    pitch = k.stride(0) // step if entries > 1 else 0
    return k.as_strided(((entries - 1) * pitch + rows, 1, heads, dim), (step, step, *k.stride()[2:])), pitch
