// The forward's parameters and shared memory, and the four warps that feed it.
#pragma once
#include "checks.cuh"
#include "forward_cuts.cuh"

// A warpgroup's 64 rows are HEIGHT queries of each of FAN heads that share a key head. A few may be left over.
constexpr int BM = 64 * GROUPS, HEIGHT = 64 / FAN;
static_assert(FAN == 1 || !(MASK_HOOK || STREAMED || MERGES || FP8));
constexpr bool FREEZE = !FP8 && !SCORE_HOOK;  // a hook can do anything to a score
constexpr int PER_CELL = FP8 ? 2 : 1;         // elements in the 16 bits that a Matrix and a Source count as one
// A block of keys arrives, and comes free, in K_PARTS ranges of its columns.
constexpr int PART_COLUMNS = D / PER_CELL / K_PARTS;

struct Parameters {
  Source q, k, v, bias;
  Layout layout;
  Plan plan;
  Cutting cutting;  // if CUT
  Cuts cuts;
  Results results;
  Report report;
  const float* sinks;  // may be null
  float scale;         // times log2(e) and, in 16 bits, positive; unless there is a SCORE_HOOK
  int piece;           // if PAGED: the rows of one copy, which divide both a page and a block
  PageTable table;     // FP8 has it for `check` alone
  Dropout dropout;
  TileMap map;
  const float* row_scales;     // FP8: of Q, like the LSE; may be null
  const float2* block_scales;  // FP8: of K and V, as [key head][slot]
  int key_slots;
  alignas(64) Hooks hooks;

  DEV float exponent_scale() const { return SCORE_HOOK ? LOG2E : scale; }
  DEV float unit() const { return SCORE_HOOK ? 1.f : scale * LN2; }
};
static_assert(sizeof(Parameters) - (sizeof(Hooks) + 63) / 64 * 64 == PARAMETER_BYTES);

struct Shared {
  Matrix<64, D / PER_CELL> q[Q_STAGES][GROUPS];
  Matrix<BN, PART_COLUMNS> k[STAGES * K_PARTS];
  Matrix<FP8 ? DV : BN, FP8 ? BN / 2 : DV> v[STAGES];  // FP8: transposed, and each slot is an entry of its Source
  Optional<STREAMED, Matrix<BM, BN>, 2> bias;
  Optional<STAGE_OUT, Matrix<64, 64>, GROUPS> out;
  Queue queue;
  Barriers<Q_STAGES> q_barriers[GROUPS];
  Barriers<STAGES * K_PARTS> k_barriers;
  Barriers<STAGES> v_barriers;
  Barriers<2> bias_barriers;

  DEV void init(const Plan& plan) {
    queue.init(3 + 4 * GROUPS, plan);
    UNROLL for (auto& barriers : q_barriers) barriers.init(1, 4);
    k_barriers.init(1, 4 * GROUPS), v_barriers.init(1, 4 * GROUPS);
    if (STREAMED) bias_barriers.init(1, 4 * GROUPS);
  }
};

DEV void schedule(const Parameters& p, Shared& shared) {
  Scheduler<Cutter> scheduler(p.layout, p.plan, p.map, shared.queue.section, {p.layout, p.plan, p.cutting, p.cuts});
  Pipe<Queue::SLOTS> queue(shared.queue.barriers);
  // Once the tiles run out, every slot must come back once more: its tile may have failed.
  for (int slots_to_drain = -1;;) {
    Tile& tile = shared.queue.next_slot(queue);
    const bool failed = uniform(tile.failed != 0);
    if (failed) {
      if (lane() == 0) tile.redone = tile.failed, tile.failed = 0, tile.order = REDO;
    } else if (slots_to_drain < 0 && !scheduler.next(tile)) {
      slots_to_drain = FREEZE ? Queue::SLOTS : 0;
      if (!MERGES && p.report.mailbox) p.results.clear_unused(p.layout);
    } else if (CUT && slots_to_drain < 0 && lane() == 0) {
      tile.head *= FAN, tile.keep_stretch(cut_of(tile), cuts_of(tile), p.map);
      if (p.cuts.most > 1) p.cutting.counts[tile.sequence] = cuts_of(tile);
    }
    if (slots_to_drain > 0) slots_to_drain--;
    if (!failed && slots_to_drain >= 0 && lane() == 0) tile.set_rowless(slots_to_drain ? IDLE : STOP);
    queue.publish();
    if (!failed && slots_to_drain == 0) return;
  }
}

// Loads a block of keys from their pages, a piece to each lane. What lies past the sequence's end arrives as zeros.
template <int COLUMNS, int SLOTS>
DEV void gather_block(const Parameters& p, const Source& source, Matrix<BN, COLUMNS>& to, Pipe<SLOTS>& pipe, Span keys,
                      int block, int head, int column) {
  u32 barrier;
  NO_UNROLL for (int round = 0; round < BN; round += 32 * p.piece) {
    const int row = round + lane() * p.piece, key = block * BN + row;
    const int index = (u32)key / p.table.slots, start = index * p.table.slots;
    const int page = key < keys.length ? p.table.clamped(p.table.row(keys.entry)[index]) : 0;
    if (round == 0) {
      pipe.wait_free();
      barrier = pipe.fill(to.BYTES, [](u32) {});
      __syncwarp();
    }
    const Span used = {page, 0, clamp(keys.length - start, 0, p.table.slots)};
    if (row < BN) source.load_piece(to, row, barrier, used, key - start, head, column);
  }
  __syncwarp();
}

template <bool KEYS, class Stage, int SLOTS>
DEV void stream_blocks(const Parameters& p, Queue& queue, const Source& source, Stage (&stages)[SLOTS],
                       Barriers<SLOTS>& barriers) {
  Pipe<SLOTS> pipe(barriers);
  queue.for_each([&](const Tile& tile) {
    const Span keys = {uniform(tile.inner.entry), uniform(tile.inner.start), uniform(tile.inner.length)};
    const int head = uniform((u32)tile.head / p.layout.group);
    const int slot = FP8 && !KEYS ? uniform(p.layout.keys.first_slot(tile.sequence, BN)) : 0;
    const int first = KEYS || SLICES == 1 ? 0 : uniform(first_column(tile));
    const auto load = [&](int block, int column) {
      auto& to = stages[pipe.stage()];
      if constexpr (PAGED) {
        gather_block(p, source, to, pipe, keys, block, head, column);
      } else {
        pipe.wait_free();
        pipe.fill(to.BYTES, [&](u32 barrier) {
          if (FP8 && !KEYS) return source.load(to, barrier, {slot + block}, 0, head);
          source.load(to, barrier, keys, block * BN, head, column);
        });
      }
    };
    Appetite appetite(queue, tile, KEYS);
    NO_UNROLL for (Walk walk(tile, p.map); !walk.done(); walk.advance()) {
      NO_UNROLL for (int part = 0; part < SLOTS / STAGES; part++) load(walk.block, first + part * PART_COLUMNS);
      appetite.loaded(walk);
    }
  });
}

DEV void stream_bias(const Parameters& p, Shared& shared, const Tile& tile, Pipe<2>& pipe) {
  NO_UNROLL for (Walk walk(tile, p.map); !walk.done(); walk.advance()) {
    auto& to = shared.bias[pipe.stage()];
    pipe.wait_free();
    pipe.fill(to.BYTES,
              [&](u32 barrier) { p.bias.load(to, barrier, {tile.sequence}, tile.row, tile.head, walk.block * BN); });
  }
}

DEV void load_queries_and_bias(const Parameters& p, Shared& shared) {
  u32 count = 0;
  Pipe<2> bias(shared.bias_barriers);
  shared.queue.for_each([&](const Tile& tile) {
    if (uniform(tile.end) == 0) return;
    const Span queries = {uniform(tile.outer.entry), uniform(tile.outer.start), uniform(tile.outer.length)};
    const int row = uniform(tile.row), head = uniform(tile.head);
    NO_UNROLL for (int group = 0; group < GROUPS; group++) {
      if (elected()) p.q.prefetch<D / PER_CELL>(queries, row + HEIGHT * group, head);
    }
    NO_UNROLL for (int group = 0; group < GROUPS; group++) {
      Pipe<Q_STAGES> q(shared.q_barriers[group], count);
      auto& to = shared.q[q.stage()][group];
      q.wait_free();
      q.fill(to.BYTES / 64 * HEIGHT * FAN,
             [&](u32 barrier) { p.q.load(to, barrier, queries, row + HEIGHT * group, head); });
    }
    count++;
    if (MERGES) p.results.out.prefetch(queries, row, BM, head);
    if (STREAMED) stream_bias(p, shared, tile, bias);
  });
}
