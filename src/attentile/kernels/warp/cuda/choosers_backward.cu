// dK and dV of a Selection in which each query lists whole blocks of keys. A thread block keeps 64 keys, and gathers
// the queries that chose them from one stretch of the rows. So it adds to the sums once, and not once for each query.
//
// Scores are computed transposed, keys by rows. The rows of a step are `fan` heads of each of a few queries.
#include "lists.cuh"
#include "loading.cuh"
#include "products.cuh"
#include "wgmma.cuh"
#if HAS_WARPGROUPS
#include "group_products.cuh"
#endif

struct Parameters {
  Strided q, k, v, d_out;
  Layout layout;
  Numbering tiles;
  Divisor tile_count;    // to a stretch
  Divisor fan, sharers;  // heads to a tile, and how many of the tiles' heads have the same key head
  Lists lists;
  Choosers choosers;
  Target dk, dv;                        // fp32, and zero at the start
  float scale, folded, exponent_scale;  // see `exponent_terms` in job.py
};
static_assert(sizeof(Parameters) <= PARAMETER_BYTES && WARPS == 4 && BN == 64 && STRETCH == 2048);

constexpr int THREADS = 128, STAGE_BYTES = BM * (Matrix<D>::PITCH + Matrix<DV>::PITCH);

struct Shared {
  const Matrix<D> k{shared_start()};
  const Matrix<DV> v{k.start + BN * k.PITCH};
  const u32 stages = v.start + BN * v.PITCH, records = stages + 2 * STAGE_BYTES, table = records + 2 * BM * 16;

  DEV Matrix<D> q(int step) const { return {stages + step % 2 * STAGE_BYTES}; }
  DEV Matrix<DV> d_out(int step) const { return {q(step).start + BM * k.PITCH}; }
  DEV u32 record(int step, int row) const { return records + (step % 2 * BM + row) * 16; }
  DEV int chooser(int place) const { return load_word(table + 4 * place); }  // a row of q
};
static_assert(BN / BM * STAGE_BYTES + 2 * STAGE_BYTES + 2 * BM * 16 + 4 * STRETCH == SHARED_BYTES);

// Lists the rows of the tile's sequence that chose its keys, within a stretch, and counts them. Each warp counts.
DEV int find_choosers(const Parameters& p, const Shared& shared, const Tile& tile, int stretch) {
  const Span span = tile.inner;
  const u32* const bits =
      p.choosers.of(p.lists, span.entry, tile.head * p.fan.value, p.lists.key_block.quotient(tile.row));
  const auto from = [](int bit) { return __funnelshift_lc(0, ~0u, max(bit, 0)); };
  int count = 0;
  UNROLL for (int first = stretch * STRETCH + 32 * lane(), i = 0; i < 2; i++, first += STRETCH / 2) {
    const u32 inside = from(span.start - first) & ~from(span.start + span.length - first);
    u32 word = inside ? bits[first / 32] & inside : 0;
    const int through = running_sum(__popc(word));
    NO_UNROLL for (int at = count + through - __popc(word); word && threadIdx.x < 32; word &= word - 1, at++) {
      store_word(shared.table + 4 * at, first + __ffs(word) - 1);
    }
    count += __shfl_sync(WARP, through, 31);
  }
  return count;
}

// `rows` are those of all steps. The others arrive as zeros, and so add nothing.
DEV void load_step(const Parameters& p, const Shared& shared, const Tile& tile, int step, int rows) {
  const int entry = tile.inner.entry, left = rows - step * BM;
  const auto locate = [&](int own) {
    int place = step * BM + own;
    const int head = tile.head * p.fan.value + p.fan.take(place);
    return int2{shared.chooser(place), head};
  };
  const auto of = [&](const Strided& x) { return [&](int own) { return x.at(entry, locate(own).x, locate(own).y); }; };
  Loader<BM, D, DIM, THREADS>(shared.q(step), unhoisted(threadIdx.x), left).gather(of(p.q));
  Loader<BM, DV, DIM_V, THREADS>(shared.d_out(step), unhoisted(threadIdx.x), left).gather(of(p.d_out));
  if (threadIdx.x >= BM) return;
  const auto [row, head] = locate(min((int)threadIdx.x, left - 1));
  const float4* const from = p.choosers.rows + ((u32)entry * p.layout.queries.rows + row) * p.layout.heads + head;
  copy_vector(shared.record(step, threadIdx.x), (const uint4*)from, threadIdx.x < left);
}

// c = the tile's keys or values @ b.T
template <int COLUMNS>
DEV void multiply_rows(float (&c)[1][BM / 2], Matrix<COLUMNS> a, Matrix<COLUMNS> b) {
#if HAS_WARPGROUPS
  set_group_product(c[0], a, b);
#else
  set_product<BM>(c, rows_of(a, threadIdx.x / 32 * 16), b);
#endif
}

// c += a @ b
template <int COLUMNS>
DEV void add_rows(float (&c)[1][COLUMNS / 2], const float (&a)[1][BM / 2], Matrix<COLUMNS> b) {
#if HAS_WARPGROUPS
  add_group_product(c[0], a[0], b);
#else
  add_product<BM>(c, registers_of(a), b);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) choosers_backward(const __grid_constant__ Parameters p) {
  Tile tile;
  int stretch = blockIdx.x;
  if (!p.tiles.find(tile, p.tile_count.take(stretch), p.layout.keys, p.layout.batch, BN)) return;
  tile.describe(p.layout);
  if (tile.row >= tile.outer.length) return;
  const Shared shared;
  const int rows = find_choosers(p, shared, tile, stretch) * p.fan.value, key_head = p.sharers.quotient(tile.head);
  if (rows == 0) return;
  const Span keys = tile.outer;
  const auto first_key = [&](const Strided& x) { return x.at(keys.entry, keys.start + tile.row, key_head); };
  Loader<BN, D, DIM, THREADS>(shared.k, threadIdx.x, keys.length - tile.row).copy(first_key(p.k), p.k.strides[1]);
  Loader<BN, DV, DIM_V, THREADS>(shared.v, threadIdx.x, keys.length - tile.row).copy(first_key(p.v), p.v.strides[1]);
  __syncthreads(), load_step(p, shared, tile, 0, rows);

  const auto key = [&](int r) { return tile.row + int(threadIdx.x / 32 * 16) + 8 * r + lane() / 4; };
  float dk[1][D / 2] = {}, dv[1][DV / 2] = {};
  NO_UNROLL for (int step = 0; step * BM < rows; step++) {
    await_copies();
#if HAS_WARPGROUPS
    fence_async_shared();
#endif
    __syncthreads();
    if ((step + 1) * BM < rows) load_step(p, shared, tile, step + 1, rows);

    float s[1][BM / 2], dp[1][BM / 2];
    multiply_rows(s, shared.k, shared.q(step)), multiply_rows(dp, shared.v, shared.d_out(step));
    UNROLL for (int own = 0; own < BM / 4; own++) {
      const int i = own / 2 * 4 + own % 2;
      const uint4 record = load_vector(shared.record(step, own_column(i)));
      const float top = __uint_as_float(record.x), log_sum = __uint_as_float(record.y),
                  delta = __uint_as_float(record.z);
      UNROLL for (int r = 0; r < 2; r++) {
        const int distance = (int)record.w - key(r), at = i + 2 * r;
        const bool kept = tile.lower <= distance && distance <= tile.upper;
        s[0][at] = kept ? exp2_fast(fmaf(fmaf(s[0][at], p.folded, -top), p.exponent_scale, -log_sum)) : 0.f;
        dp[0][at] = s[0][at] * (dp[0][at] - delta);
      }
    }
    add_rows<DV>(dv, s, shared.d_out(step)), add_rows<D>(dk, dp, shared.q(step));
  }
  UNROLL for (int r = 0; r < 2; r++) {
    p.dv.for_each_pair<DV / 2>(keys, key(r), key_head, 0,
                               [&](int j, float2* to) { add_pair(to, Target::scaled_pair(dv[0], j, r, 1.f)); });
    p.dk.for_each_pair<D / 2>(keys, key(r), key_head, 0,
                              [&](int j, float2* to) { add_pair(to, Target::scaled_pair(dk[0], j, r, p.scale)); });
  }
}
