// The wide backward's parameters and shared memory, and the warps that feed it.
#pragma once
#include "checks.cuh"
#include "schedule.cuh"

struct Parameters {
  Source q, k, v, d_out;
  Layout layout;
  Plan plan;
  Target dq, dk, dv;  // dk and dv are as in backward_parameters.cuh
  int fan, cuts;      // likewise; both are 1 for dQ
  Strided out_rows, d_out_rows;
  const float2* stats;  // (entries, heads, rows): see front/softmax_stats.py
  const float* d_lse;   // likewise; may be null
  float* delta;         // likewise
  u32 query_rows;       // entries * rows * heads
  float scale;
  float folded, exponent_scale;  // a weight's exponent is (product * folded - top) * exponent_scale, less the log-sum
  Report report;
  Dropout dropout;
  TileMap map;
  alignas(64) Hooks hooks;
};
static_assert(sizeof(Parameters) - (sizeof(Hooks) + 63) / 64 * 64 == PARAMETER_BYTES);
static_assert(OUTER_ROWS == 64 && D == DV);

using Block = Matrix<INNER_ROWS, D>;

// Of a step's two inner blocks, the one that the last product needs has two stages, and the other has one.
struct Shared {
  Matrix<64, D> outer[2];  // Q and d_out, or K and V
  Block kept[2], passing;
  Queue queue;
  Barriers<1> outer_barriers, passing_barriers;
  Barriers<2> kept_barriers;

  DEV void init(const Plan& plan) {
    queue.init(2 + 8, plan);
    outer_barriers.init(1, 8), passing_barriers.init(1, 8), kept_barriers.init(1, 8);
  }
};

// Each tile of keys comes twice: for dK, and for dV.
DEV bool is_for_dv(const Tile& tile) { return KEYS_OUTER && uniform(tile.share) == 1; }

// Calls `visit(walk, head)` for each step of a tile, with the head of its queries.
template <class Visit>
DEV void for_each_step(const Parameters& p, const Tile& tile, Visit visit) {
  const int head = uniform(tile.head) * p.fan;
  NO_UNROLL for (Walk walk(tile, p.map); !walk.done(); walk.advance()) {
    NO_UNROLL for (int member = 0; member < (KEYS_OUTER ? p.fan : 1); member++) visit(walk, head + member);
  }
}

DEV void schedule_and_load_outer(const Parameters& p, Shared& shared) {
  Scheduler<FixedShares<1 + KEYS_OUTER>> scheduler(p.layout, p.plan, p.map, shared.queue.section);
  Pipe<Queue::SLOTS> queue(shared.queue.barriers);
  for (Pipe<1> pipe(shared.outer_barriers);;) {
    Tile& tile = shared.queue.next_slot(queue);
    if (!scheduler.next(tile)) {
      if (lane() == 0) tile.set_rowless(STOP);
      return queue.publish();
    }
    if (lane() == 0) tile.cut(MASK_HOOK ? 1 : p.cuts);
    queue.publish();
    if (uniform(tile.end) == 0) continue;
    const int head = uniform(KEYS_OUTER ? (u32)(tile.head * p.fan) / p.layout.group : tile.head);
    const bool both = !is_for_dv(tile);
    pipe.wait_free();
    pipe.fill(shared.outer[0].BYTES << both, [&](u32 barrier) {
      (KEYS_OUTER ? p.k : p.q).load(shared.outer[0], barrier, tile.outer, tile.row, head);
      if (both) (KEYS_OUTER ? p.v : p.d_out).load(shared.outer[1], barrier, tile.outer, tile.row, head);
    });
  }
}

template <int STAGES>
DEV void stream_inner(const Parameters& p, Queue& queue, Block* stages, Barriers<STAGES>& barriers) {
  constexpr bool KEPT = STAGES == 2;
  Pipe<STAGES> pipe(barriers);
  queue.for_each([&](const Tile& tile) {
    const Source& source = KEPT != is_for_dv(tile) ? (KEYS_OUTER ? p.q : p.k) : (KEYS_OUTER ? p.d_out : p.v);
    Appetite appetite(queue, tile, KEPT);
    for_each_step(p, tile, [&](const Walk& walk, int head) {
      Block& to = stages[pipe.stage()];
      if (!KEYS_OUTER) head = (u32)head / p.layout.group;
      pipe.wait_free();
      pipe.fill(to.BYTES, [&](u32 barrier) { source.load(to, barrier, tile.inner, walk.block * INNER_ROWS, head); });
      appetite.loaded(walk);
    });
  });
}

DEV void clear_unused_rows(const Parameters& p) {
  p.layout.outer().for_each_gap(p.layout.batch,
                                [&](Span gap) { KEYS_OUTER ? p.dk.fill(gap), p.dv.fill(gap) : p.dq.fill(gap); });
}
