"""Allocates results and launches the kernels."""

import dataclasses
from typing import Any

from torch import Tensor

from attentile.front.backends.triton import arguments, checks, device, hooks, tile_map, tiles, unit
from attentile.front.backends.triton.arguments import aligned_if_possible
from attentile.front.backends.triton.kernels.backward import key_gradients, query_gradients
from attentile.front.backends.triton.kernels.dropout import Dropout
from attentile.front.backends.triton.kernels.forward import attend, merge
from attentile.front.backends.triton.kernels.jvp import tangents_of
from attentile.front.backends.triton.kernels.layout import hide
from attentile.front.backends.triton.kernels.scores import Scoring
from attentile.front.backends.triton.plan import Plan, with_tiling
from attentile.front.problem import Problem

_FEW_QUERIES = 64  # to a sequence. Up to here, the query heads of a group share tiles.


class _Call:
    """What the launches of one pass share."""

    def __init__(self, problem: Problem, *, derivatives: bool) -> None:
        q, seed = problem.q, problem.seed
        self.problem, self.card, self.layout = problem, device.card(q.device), arguments.layout(problem)
        self.hooks, values = hooks.of(problem, derivatives=derivatives)
        drops = None if seed is None else Dropout(seed, hide(problem.dropout_threshold), problem.dropout_scale)
        self.scoring = Scoring(float(problem.scale), values, drops)
        self.shape = tiles.Shape(q.shape[3], problem.v.shape[3], q.element_size(), self.hooks.score_bytes)

    def launch(
        self, kernel: Any, plan: Plan, splits: int, columns: int, matrices: list[Tensor], *more: Any, **fixed: Any
    ) -> None:
        """`columns` is the width of the results, which a streamed kernel produces in slices. `fixed` joins the Spec."""
        tiling, aligned = plan.tiling, all(map(arguments.is_aligned, matrices))
        kernel[plan.programs, splits, -(-columns // tiling.columns) if tiling.columns else 1](
            *[arguments.view(x, aligned) for x in matrices],
            *more,
            self.layout,
            plan.grid(plan.entries, plan.heads),
            tile_map.build(plan, self.layout, self.scoring),
            self.scoring,
            plan.spec(aligned=aligned, **fixed),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=False,  # so a score is rounded alike in every kernel, and as PyTorch would
        )


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    call, (out, lse) = _Call(problem, derivatives=False), problem.new_outputs()
    entries, rows, heads, dim_v = out.shape
    paged = problem.page_table is not None
    q = aligned_if_possible(problem.q)
    k, v = (arguments.readable(x if paged else aligned_if_possible(x), call.card) for x in (problem.k, problem.v))
    aliased = k.data_ptr() == v.data_ptr() and k.stride() == v.stride()
    latent = aliased and tiles.parts(k.shape[3], 0)[0] == dim_v <= k.shape[3]

    # A sequence's bits depend on the tiling and the splits, so to be the same in any batch, those must ignore it.
    invariant = paged and problem.deterministic
    typical = _FEW_QUERIES // problem.group or 1 if invariant else -(-entries * rows // problem.batch)
    packed = problem.group > 1 and (typical <= _FEW_QUERIES or paged) and not call.hooks.mask_by_head
    tile_rows = tiles.power_of_two(min(typical * problem.group if packed else typical, 128))
    ragged = typical <= _FEW_QUERIES and not problem.keys.whole
    more = (
        problem.sinks,
        arguments.pages(problem),
        *map(arguments.scales, (problem.k_scale, problem.v_scale)),
    )

    def run(tiling: tiles.Tiling) -> None:
        plan = Plan(problem, call.hooks, tiling, packed=packed)
        splits = 1 if invariant else tiles.key_splits(call.card, plan.programs, plan.other_rows, out.numel(), ragged)
        parts, lses = out, lse
        if splits > 1:
            parts = lse.new_empty(entries * splits, rows, heads, dim_v)
            lses = lse.new_empty(entries * splits, heads, rows, 3)
        fixed = {"split": splits > 1, "page_size": k.shape[1] if paged else 0, "latent": latent and not tiling.columns}
        fixed["in_order"] = invariant
        call.launch(
            attend, plan, splits, dim_v, [q, k, v, parts], lses, None if splits > 1 else problem.stats, *more, **fixed
        )
        if splits > 1:
            sizes = splits, rows, heads, dim_v, tiles.power_of_two(dim_v), problem.sinks is not None
            merge[(lse.numel(),)](
                parts, lses, out, lse, problem.stats, float(unit(problem)), *sizes, enable_fp_fusion=False
            )

    with device.current(q.device):
        with_tiling("forward", call.card, call.shape._replace(rows=tile_rows, latent=latent), run)
    if problem.indexed:
        checks.check_forward(problem, out, lse)
    return out, lse


def backward(problem: Problem) -> tuple[Tensor, ...]:
    out, stats, d_out, d_lse = problem.out, problem.stats, problem.d_out, problem.d_lse
    assert out is not None and stats is not None and d_out is not None
    call, (dq, dk, dv), buffers = _Call(problem, derivatives=True), problem.new_gradients(), problem.new_buffers()
    q, k, v, out, d_out = map(aligned_if_possible, (problem.q, problem.k, problem.v, out, d_out))
    stats, d_lse = stats.contiguous(), None if d_lse is None else d_lse.contiguous()
    row_terms = tuple(stats.new_empty(stats.shape[:3]) for _ in range(3))  # top, log-sum and delta

    def run_queries(tiling: tiles.Tiling) -> None:
        plan, matrices = Plan(problem, call.hooks, tiling), [q, k, v, out, d_out, dq]
        call.launch(query_gradients, plan, 1, q.shape[3], matrices, stats, d_lse, row_terms, buffers)

    def run_keys(tiling: tiles.Tiling) -> None:
        plan, columns = Plan(problem, call.hooks, tiling, transposed=True), max(k.shape[3], v.shape[3])
        splits = tiles.head_splits(call.card, plan.programs, problem.group)
        sums = [x if splits == 1 else stats.new_empty(x.shape[0] * splits, *x.shape[1:]) for x in (dk, dv)]
        for fixed in ({"sums_dv": False}, {"sums_dk": False}) if tiling.twice else ({},):
            call.launch(key_gradients, plan, splits, columns, [q, k, v, d_out, *sums], row_terms, **fixed)
        if splits > 1:
            for gradient, parts in zip((dk, dv), sums, strict=True):
                gradient.copy_(parts.view(-1, splits, *parts.shape[1:]).sum(1))

    with device.current(q.device):
        with_tiling("queries", call.card, call.shape, run_queries)
        with_tiling("keys", call.card, call.shape, run_keys)
    if problem.indexed:
        checks.check_backward(problem, dq, dk, dv)
    return dq, dk, dv, *buffers


def jvp(problem: Problem, out: Tensor, tangents: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    call, (t_out, t_lse) = _Call(problem, derivatives=True), problem.new_outputs()
    matrices = [*map(aligned_if_possible, (problem.q, problem.k, problem.v, *tangents[:3], out)), t_out]

    def run(tiling: tiles.Tiling) -> None:
        plan = Plan(problem, call.hooks, tiling)
        call.launch(tangents_of, plan, 1, out.shape[3], matrices, t_lse, problem.sinks, tuple(tangents[3:]))

    with device.current(out.device):
        with_tiling("jvp", call.card, call.shape, run)
    if problem.indexed:
        checks.check_forward(dataclasses.replace(problem, stats=None), t_out, t_lse)
    return t_out, t_lse
