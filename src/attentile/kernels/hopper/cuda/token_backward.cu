// The backward over lists of single tokens, where the values are the keys' first columns. A thread block keeps 64 heads
// of one query with their dQ, and gathers the keys of its list. Any other query may have chosen the same ones, so each
// step adds its share of dK + dV to fp32 sums by atomics, which are the limit.
//
// The first warpgroup computes the scores and the second dP. Then they divide the columns of the gradients.
#include "delta.cuh"
#include "exact_sums.cuh"
#include "pipeline.cuh"
#include "token_tiles.cuh"

struct Parameters {
  Strided q, out_rows, d_out_rows;
  const uint4* k;  // contiguous
  Layout layout;
  Lists lists;
  Target dq, dk, dv;         // dv stays zero
  float4* sums;              // [row of k][key head][D / 4], with the columns in their `gathered` order; starts at zero
  Exactness exactness;       // if EXACT, and then the sums are doubles
  const float2* stats;       // (entries, heads, rows): see front/softmax_stats.py
  const float* d_lse;        // likewise; may be null
  float* delta;              // likewise
  u32 query_rows, key_rows;  // of all entries and heads
  float scale, folded, exponent_scale;  // see `exponent_terms` in job.py
};
static_assert(sizeof(Parameters) <= PARAMETER_BYTES && BN == 64);

struct Shared {
  Matrix<64, D> q;
  Matrix<64, DV> d_out;
  Matrix<BN, D> k;
  Matrix<64, BN> weights, ds;

  // dP goes from one warpgroup to the other in the rows where the same warp's P and dS will be.
  DEV float4& handed(int j) {
    return ((float4*)((j < 4 ? weights : ds).bytes + 2048 * warp_in_group()))[j % 4 * 32 + lane()];
  }
};

template <int GROUP>
class Half {
 public:
  DEV Half(const Parameters& p, Shared& shared)
      : p(p), shared(shared), exact(p.exactness, 0), tile(p.layout, p.lists, p.dk.heads, blockIdx.x) {}

  DEV void run() {
    float dq[DV / 4] = {}, dq_end[32] = {};  // the second warpgroup also has the columns that the values lack
    if (tile.count > 0) load_heads(), load_keys(to_gather(0));
    NO_UNROLL for (int start = 0; start < tile.count; start += BN) {
      const int2 next = to_gather(start + BN), own = {key(start + own_row(0)), key(start + own_row(1))};
      wait_for_copies(), fence_async_shared(), meet();
      GROUP == 0 ? make_weights_and_ds(tile.count - start) : hand_over_dp();
      fence_async_shared(), meet();

      u32 ds[BN / 4];
      shared.ds.read(ds);
      issue_add_ab(dq, ds, shared.k, 4 * GROUP);
      if (GROUP == 1) issue_add_ab(dq_end, ds, shared.k, DV / 64);
      mma_commit(), mma_wait<0>(), pin(dq), pin(dq_end), meet();
      if (start + BN < tile.count) load_keys(next);

      NO_UNROLL for (int column = DV / 2 * GROUP; column < DV / 2 * (GROUP + 1); column += 128)
          add_to_keys<128>(column, own);
      if (GROUP == 0) add_to_keys<D - DV>(DV, own);
    }
    exact.finish();
    UNROLL for (int r = 0; r < 2; r++) {
      const int row = own_row(r) < tile.heads ? 0 : 1, head = tile.first_head + own_row(r);
      p.dq.store(dq, r, p.scale, tile.query, row, head, DV / 2 * GROUP);
      if (GROUP == 1) p.dq.store(dq_end, r, p.scale, tile.query, row, head, DV);
    }
  }

 private:
  const Parameters& p;
  Shared& shared;
  ExactSum exact;
  const TokenTile tile;
  float2 by_row[2];  // the first warpgroup's statistics, or the second's delta

  DEV static void meet() { named_sync(1, 256); }

  // The row of k and of the sums, or -1.
  DEV int key(int place) const { return place < tile.count ? tile.key(place) * p.dk.heads + tile.key_head : -1; }
  DEV int2 to_gather(int start) const { return {key(start + gathered_row<256>(0)), key(start + gathered_row<256>(1))}; }

  DEV void load_heads() {
    gather<256>(shared.q, p.k, p.dq.dim, [&](int i) { return tile.row_of(p.q, gathered_row<256>(i)); });
    gather<256>(shared.d_out, p.k, p.dv.dim, [&](int i) { return tile.row_of(p.d_out_rows, gathered_row<256>(i)); });
    UNROLL for (int r = 0; r < 2; r++) {
      const u32 index = p.layout.row_index(tile.query, tile.first_head + min(own_row(r), tile.heads - 1));
      by_row[r] = GROUP == 0 ? __ldg(p.stats + index) : float2{__ldg(p.delta + index)};
      if (GROUP == 0) by_row[r].y = own_row(r) < tile.heads && by_row[r].y != -INF ? by_row[r].y * LOG2E : INF;
    }
  }

  DEV void load_keys(int2 rows) {
    gather<256>(shared.k, p.k, p.dk.dim, [&](int i) {
      const int row = i ? rows.y : rows.x;
      return row < 0 ? nullptr : p.k + (u64)row * (p.dk.dim / 8);
    });
  }

  // `keys` of the block's columns are in use.
  DEV void make_weights_and_ds(int keys) {
    float s[BN / 2], ds[BN / 2];
    u32 packed[BN / 4];
    issue_abt(s, shared.q, 0, shared.k), mma_commit(), mma_wait<0>(), pin(s);
    UNROLL for (int i = 0; i < BN / 2; i++) {
      const auto [top, log_sum] = by_row[half(i)];
      s[i] = own_column(i) < keys ? exp2_fast(fmaf(fmaf(s[i], p.folded, -top), p.exponent_scale, -log_sum)) : 0.f;
    }
    meet();
    UNROLL for (int j = 0; j < BN / 8; j++)((float4*)ds)[j] = shared.handed(j);
    UNROLL for (int i = 0; i < BN / 2; i++) ds[i] *= s[i];
    __syncwarp();
    pack(packed, s), shared.weights.write(packed);
    pack(packed, ds), shared.ds.write(packed);
  }

  DEV void hand_over_dp() {
    float dp[BN / 2];
    issue_abt(dp, shared.d_out, 0, shared.k.columns<0, DV>()), mma_commit(), mma_wait<0>(), pin(dp);
    UNROLL for (int i = 0; i < BN / 2; i++) dp[i] -= by_row[half(i)].x;
    UNROLL for (int j = 0; j < BN / 8; j++) shared.handed(j) = vector(dp, j);
    meet();
  }

  // WIDTH columns of the step's dK, and of its dV unless they are those that the values lack.
  template <int WIDTH>
  DEV void add_to_keys(int column, int2 rows) {
    float x[WIDTH / 2];
    issue_atb<false>(x, shared.ds, 0, shared.q, column), mma_commit(), mma_wait<0>(), pin(x);
    UNROLL for (int i = 0; i < WIDTH / 2; i++) x[i] *= p.scale;
    if (WIDTH > D - DV)
      issue_atb<true>(x, shared.weights, 0, shared.d_out, column), mma_commit(), mma_wait<0>(), pin(x);

    // The lanes of two rows trade halves, so that each atomic covers whole cache lines.
    const bool odd = lane() & 4;
    UNROLL for (int r = 0; r < 2; r++) {
      const int row = r ? rows.y : rows.x, other = __shfl_xor_sync(WARP, row, 4);
      UNROLL for (int start = 0; start < WIDTH; start += 32) {
        float upper[4], lower[4];
        UNROLL for (int i = 0; i < 4; i++) {
          const float* const own = x + start / 2 + 2 * r + i / 2 * 4 + i % 2;
          const float traded = __shfl_xor_sync(WARP, odd ? own[0] : own[8], 4);
          upper[i] = odd ? traded : own[0], lower[i] = odd ? own[8] : traded;
        }
        add(odd ? other : row, column + start, upper), add(odd ? row : other, column + start, lower);
      }
    }
  }

  // Eight lanes add 32 columns to a row of the sums.
  DEV void add(int row, int column, const float (&x)[4]) {
    if (row < 0) return;
    const u64 at = (u64)row * (D / 4) + column / 4 + lane() % 8;
    if (!EXACT) add_vector(p.sums + at, vector(x, 0));
    UNROLL for (int i = 0; i < 4 && EXACT; i++) exact.add((double*)p.sums + 4 * at + i, x[i]);
  }
};

extern "C" __global__ void __launch_bounds__(HELPER_THREADS) prepare(const __grid_constant__ Parameters p) {
  compute_delta(p, (u64)blockIdx.x * HELPER_THREADS + threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(256, 1) token_backward(const __grid_constant__ Parameters p) {
  Shared& shared = shared_memory<Shared>();
  uniform(threadIdx.x < 128) ? Half<0>(p, shared).run() : Half<1>(p, shared).run();
}

// Converts the sums. A thread to four columns.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) finish(const __grid_constant__ Parameters p) {
  const u64 item = (u64)blockIdx.x * HELPER_THREADS + threadIdx.x, row = item / (D / 4);
  const int column = item % (D / 4) * 4;
  if (row >= p.key_rows || column >= p.dk.dim) return;
  const auto sum = [&](int i) {
    const u64 index = row * D + gathered(column + i);
    return EXACT ? (float)((const double*)p.sums)[index] : ((const float*)p.sums)[index];
  };
  store_four(p.dk.data + (row * p.dk.dim + column) * p.dk.item_bytes, {sum(0), sum(1), sum(2), sum(3)},
             p.dk.item_bytes);
}
