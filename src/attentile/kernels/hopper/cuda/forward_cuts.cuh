// How thread blocks share a forward tile. If CUT, they may divide its keys. An output too wide for the registers is
// also divided into SLICES of DV columns, for each of which the scores are computed again.
#pragma once
#include "cuts.cuh"
#include "schedule.cuh"

DEV int cut_of(const Tile& tile) { return (u32)tile.share / SLICES; }
DEV int cuts_of(const Tile& tile) { return CUT ? (u32)tile.shares / SLICES : 1; }
DEV int first_column(const Tile& tile) { return (u32)tile.share % SLICES * DV; }

struct Cutting {
  int* counts;     // each sequence's cuts, for `merge`
  float quota;     // how many cuts to aim for, over all tiles of one head
  int reach;       // the most keys that the band leaves to a tile
  int least;       // blocks to a cut
  int warps;       // of `merge`, to a query
  const int* any;  // may be null. If it holds 0, no sequence has queries.

  DEV bool idle() const { return CUT && any && *any == 0; }
};

// Gives each sequence cuts in proportion to its keys, which only the device may know. Made by a whole warp.
class Cutter {
 public:
  DEV Cutter(const Layout& layout, const Plan& plan, const Cutting& cutting, const Cuts& cuts)
      : layout(layout), cutting(cutting), cuts(cuts) {
    if (!CUT || cuts.most == 1) return;
    float total = 0.f;
    NO_UNROLL for (int sequence = lane(); sequence < layout.batch; sequence += 32) {
      const int queries = layout.queries.used(sequence).length;
      total += (float)blocks(sequence) * (queries > plan.few ? ceil_div(queries, OUTER_ROWS) : 0);
    }
    UNROLL for (int distance = 16; distance > 0; distance /= 2) total += __shfl_xor_sync(WARP, total, distance);
    rate = cutting.quota * reciprocal_fast(fmaxf(total, 1.f));
  }

  DEV int of(int sequence) const {
    if (!CUT || cuts.most == 1) return SLICES;
    const u32 own = blocks(sequence);
    return SLICES * max(min(min(int(own * rate + 0.25f), int(own / cutting.least)), cuts.most), 1);
  }

 private:
  const Layout& layout;
  const Cutting& cutting;
  const Cuts& cuts;
  float rate;  // cuts to a block

  DEV int blocks(int sequence) const { return ceil_div(min(layout.keys.used(sequence).length, cutting.reach), BN); }
};
