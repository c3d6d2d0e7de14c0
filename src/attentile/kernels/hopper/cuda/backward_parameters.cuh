// What the backward's kernels share: their parameters, and the layout of the fp32 sum of dQ.
#pragma once
#include "checks.cuh"
#include "schedule.cuh"

// The sum of dQ over key tiles, as [head][warp tile][dim / 8][lane] of float4. A warp tile is 16 rows in the order that
// a warp holds them, so adding to it needs no shuffling. Each sequence starts a new warp tile.
//
// The tiles that meet a block of queries each draw a ticket. The first stores its share, so the sum is never cleared.
// The last reads the sum, adds its own share and writes dQ, while the sum is still in L2. The others add in any order.
// With very many shares, tickets cost more than they save. So the sum of a block that a crowd of tiles meets is cleared
// first, and `finish` converts it. A CLEARED kernel does that for every block, and is a little faster for knowing it.
struct DqSum {
  float4* data;
  u64* semaphores;  // [head][warp tile], at a block's first warp tile: tickets drawn (low word), and shares delivered
                    // (high word)
  int warp_tiles;   // of a head
  int fragments;    // of 8 columns each, to a warp tile: dim / 8
  int ordered;      // tickets follow the keys (from the last if MIRRORED), and each share waits for the one before
  int crowd;        // how many tiles make one; 0 if no number does

  DEV bool is_crowd(int tiles) const { return crowd > 0 && tiles >= crowd; }
  DEV u32 index(int head, int warp_tile) const { return (u32)head * warp_tiles + warp_tile; }
  DEV int warp_tile_vectors() const { return fragments * 32; }
  DEV float4* at(u32 index) const { return data + (u64)index * (u32)warp_tile_vectors(); }
};

struct Parameters {
  Source q, k, v, d_out, bias;
  Layout layout;
  Plan plan;
  // dk and dv have plan.heads heads. Each sums `fan` query heads over one of `cuts` stretches of the queries.
  // If several make up a key head, they are fp32, and `sum_parts` adds them.
  Target dq, dk, dv;
  DqSum dq_sum;
  Strided out_rows, d_out_rows;
  const float2* stats;  // (entries, heads, rows): see front/softmax_stats.py
  const float* d_lse;   // likewise; may be null
  float* delta;         // likewise: rowsum(out * d_out) - d_lse
  uint4* scratch;       // the counters, and the semaphores or the CLEARED sum, which start at zero
  i64 scratch_vectors;
  u32 query_rows;  // entries * rows * heads
  int fan, cuts;
  float scale;
  int adds_dq, adds_dk;  // if ADDS: whether dq, and dk and dv, are fp32 sums to add to
  Report report;
  Dropout dropout;
  TileMap map;
  alignas(64) Hooks hooks;
};
static_assert(sizeof(Parameters) - (sizeof(Hooks) + 63) / 64 * 64 == PARAMETER_BYTES);

// What turns a query's top into the LSE's term: in base 2, unless there is a SCORE_HOOK.
DEV float unit_of(const Parameters& p) { return SCORE_HOOK ? 1.f : fabsf(p.scale * LOG2E); }

// The key tiles that the band lets meet a block of queries.
DEV Blocks tiles_in_band(const Tile& tile, int block) {
  const int last_query = min(block * BM + BM, tile.inner.length) - 1;
  return {max(block * BM - tile.upper, 0) / BN, min(last_query - tile.lower, tile.outer.length - 1) / BN + 1};
}

// How many meet it.
DEV int tiles_that_meet(const Parameters& p, const Tile& tile, int block) {
  if (TILE_MAP) return p.map.inner[tile.inner_index + block].tiles;
  return tiles_in_band(tile, block).end - tiles_in_band(tile, block).first;
}

// Takes the arguments of Target::store.
template <class... Arguments>
DEV void write_gradient(const Target& target, bool adds, const Arguments&... arguments) {
  if (ADDS && adds) return add_to(target, arguments...);
  target.store(arguments...);
}
