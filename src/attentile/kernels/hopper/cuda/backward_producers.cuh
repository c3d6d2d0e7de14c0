// The warps that feed the backward.
#pragma once
#include "backward_shared.cuh"

DEV void schedule_and_load_keys(const Parameters& p, Shared& shared) {
  Scheduler<> scheduler(p.layout, p.plan, p.map, shared.queue.section);
  Pipe<Queue::SLOTS> queue(shared.queue.barriers);
  for (u32 loads = 0;;) {
    Tile& tile = shared.queue.next_slot(queue);
    if (!scheduler.next(tile, !MIRRORED)) {
      if (lane() == 0) tile.set_rowless(STOP);
      return queue.publish();
    }
    if (lane() == 0) shared.first_warp_tiles[queue.stage()] = p.layout.queries.first_slot(tile.sequence, 16);
    if (lane() == 0) tile.cut(TILE_MAP ? 1 : p.cuts);
    queue.publish();
    if (uniform(tile.end) == 0) continue;
    const int head = uniform((u32)(tile.head * p.fan) / p.layout.group);
    if (elected()) p.v.prefetch<WITH_DK * DV>(tile.outer, tile.row, head), p.k.prefetch<D>(tile.outer, tile.row, head);
    const auto load = [&](Barriers<1>& barriers, const Source& source, auto& to) {
      Pipe<1> pipe(barriers, loads);
      pipe.wait_free();
      pipe.fill(to.BYTES, [&](u32 barrier) { source.load(to, barrier, tile.outer, tile.row, head); });
    };
    if (WITH_DK) load(shared.v_barriers, p.v, shared.v[0]);  // V comes free first
    load(shared.k_barriers, p.k, shared.k);
    loads++;
  }
}

// Run by a whole warp.
DEV void describe_dq_task(const Parameters& p, const Shared& shared, const Tile& tile, int block, int head,
                          DqTask& task) {
  const int rows = min(tile.inner.length - block * BM, BM), own = tile.row / BN;
  const auto [first, end] = tiles_in_band(tile, block);
  task.order = WORK, task.index = shared.warp_tile_index(p.dq_sum, tile, block, head);
  task.bytes = ceil_div(rows, 16) * p.dq_sum.warp_tile_vectors() * 16;
  if (CLEARED) return;
  task.count = tiles_that_meet(p, tile, block), task.rank = MIRRORED ? end - 1 - own : own - first;
  if (!TILE_MAP || !p.dq_sum.ordered) return;
  const InnerRecord& record = p.map.inner[tile.inner_index + block];
  u32 rank = 0;
  NO_UNROLL for (int back = own - max(first, record.first_tile) - lane(); back > 0; back -= 32) {
    const u32 index = tile.map_index - back;
    rank += p.map.outer[index].kept.contains(block) && p.map.row(index)[block / 32].kept >> block % 32 & 1;
  }
  task.rank = __reduce_add_sync(WARP, rank);
}

// Reads the LSE and delta of every 32nd query from `at` on, of which `rows` lie in the sequence. The LSE is in base 2
// unless there is a SCORE_HOOK, and +inf for a query without weights.
//
// Returns whether the block is huge: whether some query's top is so large that the rounding of its LSE would show in
// the weights. Then `lse` leaves out the log-sum, which the consumers subtract afterwards.
DEV bool read_stats(const Parameters& p, u32 at, int rows, float (&lse)[BM / 32], float (&delta)[BM / 32]) {
  const float unit = unit_of(p);
  float2 stats[BM / 32];
  float most = 0.f;
  UNROLL for (int i = 0; i < BM / 32; i++) stats[i] = 32 * i < rows ? __ldg(p.stats + at + 32 * i) : float2{0.f, -INF};
  UNROLL for (int i = 0; i < BM / 32; i++) most = fmaxf(most, fabsf(stats[i].x));
  const bool huge = uniform(most * unit > 512.f);
  UNROLL for (int i = 0; i < BM / 32; i++) {
    const auto [top, log_sum] = stats[i];
    lse[i] = log_sum == -INF ? INF : fmaf(top, unit, huge ? 0.f : log_sum * (SCORE_HOOK ? 1.f : LOG2E));
    delta[i] = !WITH_DK || log_sum == -INF ? 0.f : __ldg(p.delta + at + 32 * i);
  }
  return huge;
}

DEV void load_d_out_apart(const Parameters& p, Shared& shared, const Tile& tile, int start, int head, u32 count) {
  Pipe<STAGES> pipe(shared.d_out_barriers[0], count);
  auto& to = shared.inputs[pipe.stage()].d_out;
  pipe.wait_free();
  pipe.fill(to.BYTES, [&](u32 barrier) {
    p.d_out.load(to, barrier, tile.inner, start, head);
    if (STAGES == 1) p.q.prefetch<D>(tile.inner, start, head);  // which will have little time to arrive
  });
}

// For dV alone, d_out comes free a step after q. A warp of its own waits for that, so that q need not.
DEV void stream_d_out(const Parameters& p, Shared& shared) {
  u32 count = 0;
  shared.queue.for_each([&](const Tile& tile) {
    for_each_step(p, tile, [&](const Walk&, int block, int head, bool) {
      load_d_out_apart(p, shared, tile, block * BM, head, count++);
    });
  });
}

DEV void stream_queries(const Parameters& p, Shared& shared) {
  constexpr u32 BYTES = APART ? sizeof(Inputs::q) : sizeof(Inputs) + STREAMED * sizeof(shared.bias[0]);
  Pipe<STAGES> pipe(shared.step_barriers);
  const auto dq_tasks = [&](u32 count) { return Pipe<8>(shared.dq_tasks.barriers, count); };
  static_assert(STAGES <= 2, "the dQ tasks are counted by the steps' pipe");
  shared.queue.for_each([&](const Tile& tile) {
    Appetite appetite(shared.queue, tile);
    for_each_step(p, tile, [&](const Walk& walk, int block, int head, bool) {
      const int start = block * BM, stage = pipe.stage();
      float lse[BM / 32], delta[BM / 32];
      const u32 at = p.layout.row_index(tile.inner, head) + start + lane();
      const bool huge = read_stats(p, at, tile.inner.length - start - lane(), lse, delta);
      if (APART && WITH_DK) load_d_out_apart(p, shared, tile, start, head, pipe.count);
      TALL ? barrier_wait(address(&shared.dq_sent[stage]), pipe.count / 2 % 2 ^ 1) : pipe.wait_free();
      UNROLL for (int i = 0; i < BM / 32; i++) {
        shared.lse[stage].set(32 * i + lane(), lse[i]);
        shared.delta[stage].set(32 * i + lane(), TALL ? -delta[i] : delta[i]);
      }
      shared.huge[stage] = huge;
      pipe.fill(BYTES, [&](u32 barrier) {
        p.q.load(shared.inputs[stage].q, barrier, tile.inner, start, head);
        if (!APART) p.d_out.load(shared.inputs[stage].d_out, barrier, tile.inner, start, head);
        if (STREAMED) p.bias.load(shared.bias[stage], barrier, {tile.sequence}, start, head, tile.row);
      });
      appetite.loaded(walk);
      if (!WITH_DK) return;
      auto last = dq_tasks(pipe.count - 1);
      last.wait_free();
      describe_dq_task(p, shared, tile, block, head, shared.dq_tasks.tiles[last.stage()]);
      last.publish();
    });
  });
  if (!WITH_DK) return;
  auto end = dq_tasks(pipe.count);
  end.wait_free();
  shared.dq_tasks.tiles[end.stage()].order = STOP;
  end.publish();
}

DEV void clear_unused_rows(const Parameters& p) {
  if (!ADDS || !p.adds_dq) p.layout.queries.for_each_gap(p.layout.batch, [&](Span gap) { p.dq.fill(gap); });
  if (ADDS && p.adds_dk) return;
  p.layout.keys.for_each_gap(p.layout.batch, [&](Span gap) { p.dk.fill(gap), p.dv.fill(gap); });
}
