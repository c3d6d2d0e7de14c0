// What the backward's kernels share: their parameters, each query's terms, and the fp32 sum of dQ.
#pragma once
#include "checks.cuh"
#include "loading.cuh"
#include "numbering.cuh"

// The weights go from warp to warp in 32 bits if anything but the plain softmax depends on them.
constexpr bool WIDE_WEIGHTS = FP32 || SCORE_HOOK || DROPOUT;
// Otherwise float16 ones are raised by this power of two, since those of a long row would lose bits below its range.
constexpr int LIFT = WIDE_WEIGHTS || BF16 ? 0 : 14;
constexpr float UNLIFT = 1.f / (1 << LIFT);

// The sum of dQ over key tiles, as [copy][head][warp tile][D / 2][lane]: in the order in which a warp holds it.
struct DqSum {
  float* data;
  int warp_tiles;  // of a head
  int copies;      // if ORDERED, each thread block that shares a head has one to itself

  DEV float* at(const Layout& layout, int copy, int head, int sequence, int row) const {
    const u32 warp_tile = layout.queries.first_slot(sequence, 16) + row / 16;
    return data + (((u64)copy * layout.heads + head) * warp_tiles + warp_tile) * (16 * D) + lane();
  }
};

struct Parameters {
  Strided q, k, v, out, d_out;
  Layout layout;
  Numbering tiles;
  Numbering warp_tiles;  // of the queries, for `prepare` and `finish`
  // dk and dv have tiles.heads heads. Each sums `fan` query heads over one of `cuts` stretches of the queries.
  // If several make up a key head, they are fp32, and `sum_parts` adds them.
  Target dq, dk, dv;
  int fan, cuts;
  Divisor sharers;  // how many groups of `fan` heads have the same key head
  int repeats;      // if SUMS: sequences to a thread block
  DqSum dq_sum;
  const float2* stats;  // (entries, heads, rows): see front/softmax_stats.py
  const float* d_lse;   // likewise; may be null
  uint4* terms;         // likewise, unless WHOLE: see `for_each_terms`
  float scale;
  float folded, exponent_scale;  // a weight's exponent is (product * folded - top) * exponent_scale, less the log-sum
  Report report;
  Dropout dropout;
  TileMap map;
  alignas(64) Hooks hooks;
};
static_assert(sizeof(Parameters) - (sizeof(Hooks) + 63) / 64 * 64 == PARAMETER_BYTES);

// Whether a sequence's keys are one tile, which then visits every query and writes dQ itself.
DEV bool is_one_tile(int keys) { return WHOLE || (!TILE_MAP && keys <= BN); }

// Calls `visit(place, terms)` for each of ROWS queries from `first` on, in one of THREADS threads. The terms are three
// floats: its top, its log-sum in base 2, and delta, which is rowsum(out * d_out) - d_lse.
template <int ROWS, int THREADS, class Visit>
DEV void for_each_terms(const Parameters& p, Span span, int first, int head, u32 thread, Visit visit) {
  constexpr int VECTORS = Matrix<DV>::VECTORS, LANES = lanes_to_a_row(VECTORS) / 2, STEP = THREADS / LANES;
  _Pragma("unroll (VECTORS <= 8 ? 2 : 1)") for (int base = 0; base < ROWS; base += STEP) {
    const int place = base + thread / LANES, row = first + place;
    const bool inside = place < ROWS && row < span.length, writes = inside && thread % LANES == 0;
    const u32 index = p.layout.row_index(span, head) + row;
    const auto [top, log_sum] = writes ? __ldg(p.stats + index) : float2{};
    const float d_lse = writes && p.d_lse ? __ldg(p.d_lse + index) : 0.f;
    const uint4 *const out = p.out.at(span.entry, span.start + row, head), *const d_out = p.d_out.at(
                                                                               span.entry, span.start + row, head);
    float sum = 0.f;
    _Pragma("unroll 4") for (int vector = 0; vector < VECTORS; vector += LANES) {
      const int own = vector + thread % LANES;
      const bool read = inside && own < DIM_V * ITEM_BYTES / 16;
      sum += dot(read ? __ldg(out + own) : uint4{}, read ? __ldg(d_out + own) : uint4{});
    }
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(WARP, sum, distance);
    // A row without keys gets no weights, whatever its LSE's gradient is.
    const bool empty = log_sum == -INF;
    const float exponent = empty ? INF : fmaf(log_sum, LOG2E, -LIFT), delta = empty ? 0.f : (sum - d_lse) * UNLIFT;
    if (place < ROWS && thread % LANES == 0) {
      visit(place, uint4{__float_as_uint(top), __float_as_uint(exponent), __float_as_uint(delta)});
    }
  }
}
