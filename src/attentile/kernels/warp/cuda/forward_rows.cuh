// A warp's rows of a forward tile: what happens to their scores and results, however the keys arrive.
#pragma once
#include "forward_helpers.cuh"
#include "loading.cuh"
#include "mask.cuh"
#include "products.cuh"

constexpr int WARP_ROWS = 16 * STACK;

template <int N>
struct Width {
  static constexpr int value = N;
};

// Calls `visit` with the least multiple of GRAIN that holds `columns`, as a constant, unless there are none.
template <int N = BN, class Visit>
DEV void with_width(int columns, Visit visit) {
  if (columns > N - GRAIN) return visit(Width<N>());
  if constexpr (N > GRAIN) with_width<N - GRAIN>(columns, visit);
}

class Rows {
 public:
  const int first;  // in the tile
  float o[STACK][DV / 2] = {};

  DEV Rows(const Parameters& p, const Tile& tile) : first(uniform(threadIdx.x / 32) * WARP_ROWS), p(p), tile(tile) {}

  DEV int query(int row) const { return FEW ? p.packing.query(tile, row) : tile.row + row; }
  DEV int head(int row) const { return FEW ? p.packing.head(tile, row) : tile.head; }

  DEV bool any() const { return query(first) < tile.outer.length; }

  // How many columns of the block at `column` the warp has to compute. The band denies it the rest. The warps of a
  // warpgroup compute the same ones.
  DEV int columns_kept(int column) const {
    if (LISTED) return any() ? BN : 0;
    const int start = WARPGROUPS ? first / 64 * 64 : first, last = last_query(WARPGROUPS ? start + 48 : first);
    const int stop = min(last + tile.upper + 1, tile.inner.length);
    return query(start) >= tile.outer.length || column + BN <= query(start) + tile.lower ? 0 : stop - column;
  }

  // Turns the first N columns of a block's products into weights, and rescales the output if the shift moves.
  // `column` is the block's first key, or if LISTED, the address of its table.
  template <int N, int C>
  DEV void weigh(float (&products)[STACK][C], int column, bool partial, bool has_output = true) {
    const auto s = [&](int m) -> float (&)[N / 2] { return (float (&)[N / 2]) products[m]; };
    const auto key = [&](int place) { return LISTED ? max(listed_key(column, place), 0) : column + place; };
    UNROLL for (int m = 0; m < STACK; m++) {
      UNROLL for (int i = 0; i < N / 2 && FP8; i++) s(m)[i] *= factor_of(p.k_scales);
      const auto site = [&](int i) {
        return tile.origin.site(head(own(m, half(i))), query(own(m, half(i))), key(own_column(i)));
      };
      if (SCORE_HOOK) for_each_score<N / 2>([&](int i, float& x) { x = p.hooks.score(site(i), x, p.scale); }, s(m));
      MaskBits<N / 2>(partial, p.hooks, site).apply(s(m));
    }
    if (LISTED) {
      mask_listed(s(0), tile, {query(own(0, 0)), query(own(0, 1))}, column);
    } else if (!keeps_all(tile, query(first), last_query(first), column, N)) {
      UNROLL for (int m = 0; m < STACK; m++) mask_edges(s(m), tile, {query(own(m, 0)), query(own(m, 1))}, column);
    }

    const float scale = p.exponent_scale();
    float base[STACK][2];
    bool behind = false;
    UNROLL for (int m = 0; m < STACK; m++) behind |= softmax[m].falls_behind(s(m), scale, base[m]);
    if (uniform(behind)) {
      UNROLL for (int m = 0; m < STACK; m++) softmax[m].catch_up(s(m), scale, base[m]);
      UNROLL for (int m = 0; m < STACK && has_output; m++) rescale(o[m], softmax[m].carry);
    }
    UNROLL for (int m = 0; m < STACK; m++) {
      softmax[m].exponentiate(s(m), scale, base[m]);
      DropoutKeys<N> dropout(
          p.dropout, [&](i64 seed, int r) { return query_key(seed, tile.origin, head(own(m, r)), query(own(m, r))); },
          [&](i64 seed, int place) { return key_key(seed, tile.origin, key(place)); });
      UNROLL for (int i = 0; i < N / 2; i++) s(m)[i] = dropout.keeps(i) ? s(m)[i] : 0.f;
    }
  }

  DEV void write_results(int cut = 0) const {
    if (!any()) return;
    UNROLL for (int i = 0; i < 2 * STACK; i++) {
      const int m = i / 2, r = i % 2, row = query(own(m, r)), own_head = head(own(m, r));
      const float2 progress = softmax[m].progress(r);
      if (FEW && p.cuts.most > 1) {
        p.cuts.keep(o[m], r, factor_of(p.v_scales), progress, tile.outer, row, own_head, cut);
        continue;
      }
      Total total = Total::of(progress, p.unit());
      if (p.sinks) total = total.with_sink(p.sinks[own_head], p.unit());
      if (row < tile.outer.length && lane() % 4 == 0) {
        p.results.set(p.results.index(tile.outer, row, own_head), total.lse, total.top, total.log_sum);
      }
      const float factor = total.factor * (DROPOUT ? p.dropout.scale : 1.f) * factor_of(p.v_scales);
      of_width<DIM_V>(p.results.out).store(o[m], r, factor, tile.outer, row, own_head);
    }
  }

 private:
  const Parameters& p;
  const Tile& tile;
  Softmax softmax[STACK];

  DEV int own(int m, int r) const { return first + 16 * m + 8 * r + lane() / 4; }
  DEV int last_query(int of_warp) const { return min(query(of_warp + WARP_ROWS - 1), tile.outer.length - 1); }
  DEV float factor_of(const Scales& scales) const {
    return FP8 ? scales.of(tile.sequence, p.sharers.quotient(tile.head)) * FP8_FACTOR : 1.f;
  }
};

// Finds this block's tile, if it has one, and clears its share of the rows that no sequence uses.
DEV bool start_tile(const Parameters& p, Tile& tile, int height) {
  if (ARRAYS && uniform(threadIdx.x < 32)) p.results.clear_unused(p.layout);
  if (!p.tiles.find(tile, blockIdx.x, p.layout.queries, p.layout.batch, LISTED ? 1 : height)) return false;
  if (LISTED) return true;  // its List describes it
  tile.describe(p.layout, height);
  return tile.row < tile.outer.length;
}
