// The backward's shared memory, and the order of steps that all its warps keep.
#pragma once
#include "backward_parameters.cuh"

constexpr int CONSUMER_WARPS = 4 * GROUPS;
constexpr bool WIDE_KEYS = WITH_DK && WITH_DV && D > 128;
// 128 queries of a head over dim 64 leave shared memory no room for a second dS, nor for dQ, which takes the place of
// its step's inputs.
constexpr bool TALL = BM == 128 && D > 64;
constexpr bool APART = WITH_DK != WITH_DV;  // whether q and d_out come free at different times
constexpr int DS_STAGES = TALL || GROUPS == 1 || !WITH_DK ? 1 : 2;

// Where a tile stands among those that meet a block of queries.
struct alignas(2) Ticket {
  bool first, last;
};

// A step, as the warps that sum dQ need to know it.
struct DqTask {
  Order order;
  u32 index, bytes;  // of the block's warp tiles in DqSum
  u32 rank, count;  // how many tiles before this one meet the block (only if the sums are ordered), and how many in all
};

struct Inputs {
  Matrix<BM, DV> d_out;
  Matrix<BM, D> q;
};

struct Shared {
  Matrix<BN, D> k;
  Inputs inputs[STAGES];
  Matrix<BN, BM> ds[DS_STAGES];  // transposed, like the scores
  Optional<WITH_DK, Matrix<BN, DV>, 1> v;
  Optional<STREAMED, Matrix<BM, BN>, STAGES> bias;
  Optional<STAGE_DQ && !TALL, float4[BM * D / 4], 2> dq;  // warp tiles, as in DqSum
  PerColumn<BM> lse[STAGES];                              // see `read_stats`
  PerColumn<BM> delta[STAGES];                            // negated if TALL
  int first_warp_tiles[Queue::SLOTS];                     // of each queued tile's sequence
  Queue queue;
  Ring<DqTask, 8> dq_tasks;
  Barriers<1> k_barriers, v_barriers;
  Barriers<STAGES> step_barriers;                       // of q, d_out, bias, lse and delta together,
  Optional<APART, Barriers<STAGES>, 1> d_out_barriers;  // but for a d_out that is APART
  Barriers<2> dq_barriers;                              // full: the ticket is there, and dq is free
  u64 ds_written;
  u64 dq_sent[2];  // TALL: the stage may be loaded again
  Ticket tickets[2];
  bool huge[STAGES];  // see `read_stats`

  DEV void init(const Plan& plan) {
    queue.init(1 + !WITH_DK + CONSUMER_WARPS, plan), dq_tasks.barriers.init(1, 2);
    k_barriers.init(1, CONSUMER_WARPS), v_barriers.init(1, CONSUMER_WARPS);
    step_barriers.init(1, CONSUMER_WARPS), dq_barriers.init(1, CONSUMER_WARPS);
    barrier_init(address(&ds_written), CONSUMER_WARPS);
    if (APART) d_out_barriers[0].init(1, CONSUMER_WARPS);
    if (TALL) barrier_init(address(&dq_sent[0]), 1), barrier_init(address(&dq_sent[1]), 1);
  }

  DEV float4* dq_stage(int stage) { return TALL ? (float4*)&inputs[stage] : dq[stage]; }

  // The index in DqSum of a block's first warp tile.
  DEV u32 warp_tile_index(const DqSum& sum, const Tile& tile, int block, int head) const {
    return sum.index(head, first_warp_tiles[&tile - queue.tiles] + block * (BM / 16));
  }
};

// Calls `visit(walk, block, head, last)` for each step of a tile. Heads change fastest, so that in ordered sums a tile
// never waits for the blocks that only the tile before it has.
template <class Visit>
DEV void for_each_step(const Parameters& p, const Tile& tile, Visit visit) {
  static_assert(!MIRRORED || !MASK_HOOK);
  const int head = uniform(tile.head) * p.fan, mirror = MIRRORED ? uniform(tile.first + tile.end - 1) : 0;
  const auto block = [&](const Walk& walk) { return MIRRORED ? mirror - walk.block : walk.block; };
  // Out of one loop, ptxas hoists less, and these have no registers to spare.
  if constexpr (MASK_HOOK || (WITH_DK && D > 128) || TALL) {
    int member = 0;
    NO_UNROLL for (Walk walk(tile, p.map); !walk.done();) {
      const bool last = member == p.fan - 1;
      visit(walk, block(walk), head + member, walk.last() && last);
      member = last ? 0 : member + 1;
      if (last) walk.advance();
    }
  } else {
    NO_UNROLL for (Walk walk(tile, p.map); !walk.done(); walk.advance()) {
      NO_UNROLL for (int member = 0; member < p.fan; member++) {
        visit(walk, block(walk), head + member, walk.last() && member == p.fan - 1);
      }
    }
  }
}
