// The backward's shared memory, and the order of steps that all its warps keep.
#pragma once
#include "backward_parameters.cuh"

constexpr int CONSUMER_WARPS = 8;
// Plain attention takes its exponentials while dP is still running. A score function or dropout needs both at once.
constexpr bool JOINT = SCORE_HOOK || DROPOUT;
constexpr bool WIDE_KEYS = SPLIT_KEYS && D > 128;

// Where a tile stands among those that meet a block of queries.
struct alignas(2) Ticket {
  bool first, last;
};

// A step, as the warps that sum dQ need to know it.
struct Errand {
  Order order;
  u32 index, bytes;  // of the block's strips in DqSum
  u32 rank, count;  // how many tiles before this one meet the block (only if the sums are ordered), and how many in all
};

struct Shared {
  Matrix<BN, D> k;
  Matrix<BN, DV> v;
  Matrix<BM, D> q[STAGES];
  Matrix<BM, DV> d_out[STAGES];
  Matrix<BN, BM> ds[SPLIT_KEYS ? 2 : 1];  // transposed, like the scores
  Optional<STREAMED, Matrix<BM, BN>, STAGES> bias;
  float4 dq[2][STAGE_DQ ? BM * D / 4 : 1];       // strips, as in DqSum
  float4 weights[SPLIT_KEYS ? 1 : BN * BM / 4];  // from one warpgroup to the other, in register order
  PerColumn<BM> lse[STAGES], delta[STAGES];      // the LSE in base 2 unless JOINT; +inf where a row has no weights
  int first_strips[Queue::SLOTS];                // of each queued tile's sequence
  Ticket tickets[2];
  Queue queue;
  Ring<Errand, 8> errands;
  Barriers<1> k_barriers, v_barriers;
  Barriers<STAGES> step_barriers;  // of q, d_out, bias, lse and delta together
  Barriers<2> dq_barriers;         // full: the ticket is there, and dq is free
  u64 ds_written;

  DEV void init(const Plan& plan) {
    queue.init(1 + CONSUMER_WARPS, plan), errands.barriers.init(1, 2);
    k_barriers.init(1, CONSUMER_WARPS), v_barriers.init(1, CONSUMER_WARPS);
    step_barriers.init(1, CONSUMER_WARPS), dq_barriers.init(1, CONSUMER_WARPS);
    barrier_init(address(&ds_written), CONSUMER_WARPS);
  }

  // The index in DqSum of a block's first strip.
  DEV u32 strip_index(const DqSum& sum, const Tile& tile, int block, int head) const {
    return sum.index(head, first_strips[&tile - queue.tiles] + block * (BM / 16));
  }
};

// Calls `visit(walk, head, last)` for each step of a tile. Heads change fastest, so that in ordered sums a tile never
// waits for the blocks that only the tile before it has.
template <class Visit>
DEV void for_each_step(const Parameters& p, const Tile& tile, Visit visit) {
  const int head = uniform(tile.head) * p.fan;
  if constexpr (MASK_HOOK || WIDE_KEYS) {  // out of one loop, ptxas hoists less, and these have no registers to spare
    int member = 0;
    NO_UNROLL for (Walk walk(tile, p.map); !walk.done();) {
      const bool last = member == p.fan - 1;
      visit(walk, head + member, walk.last() && last);
      member = last ? 0 : member + 1;
      if (last) walk.advance();
    }
  } else {
    NO_UNROLL for (Walk walk(tile, p.map); !walk.done(); walk.advance()) {
      NO_UNROLL for (int member = 0; member < p.fan; member++) {
        visit(walk, head + member, walk.last() && member == p.fan - 1);
      }
    }
  }
}
