// The backward of a Selection. A thread block keeps a tile of queries with their dQ, and streams the keys of their
// list. Any other tile may have chosen the same keys, so each step adds its share of dK and dV to fp32 sums by atomics.
// If KEYS_APART, it leaves those to choosers_backward.cu.
#include "checks.cuh"
#include "exact_sums.cuh"
#include "lists.cuh"
#include "mask.cuh"
#include "packed_rows.cuh"
#include "products.cuh"

struct Parameters {
  Strided q, k, v, out, d_out;
  Layout layout;
  Numbering tiles;
  Divisor sharers;  // how many of the tiles' heads have the same key head
  Packing packing;
  Lists lists;
  Target dq, dk, dv;    // the last two start at zero
  Choosers choosers;    // if KEYS_APART
  Exactness exactness;  // if EXACT
  const float2* stats;  // (entries, heads, rows): see front/softmax_stats.py
  const float* d_lse;   // likewise; may be null
  float scale;
  float folded, exponent_scale;  // a weight's exponent is (product * folded - top) * exponent_scale, less the log-sum
  Report report;
  Dropout dropout;
  alignas(64) Hooks hooks;
};
static_assert(sizeof(Parameters) - (sizeof(Hooks) + 63) / 64 * 64 == PARAMETER_BYTES);

constexpr int THREADS = 32 * WARPS, BM = 16 * WARPS, SCORES = BN / 2;

struct Shared {
  const Matrix<D> q{shared_start()};
  const Matrix<DV> d_out{q.start + BM * q.PITCH};
  const Matrix<D> k{d_out.start + BM * d_out.PITCH};
  const Matrix<DV> v{k.start + BN * k.PITCH};
  const Matrix<BN> weights{v.start + BN * v.PITCH}, ds{weights.start + BM * weights.PITCH};

  DEV u32 table(int block) const { return ds.start + BM * ds.PITCH + block % 2 * BN * 4; }
};
static_assert((BM + BN) * (Matrix<D>::PITCH + Matrix<DV>::PITCH) + 2 * BM * Matrix<BN>::PITCH + TABLE_BYTES ==
              SHARED_BYTES);

// One of the thread's two rows.
struct Row {
  int query, head;
  float top = 0.f, log_sum = INF, delta = 0.f;  // the log-sum is in base 2; these give a row no weights

  DEV Row(const Parameters& p, const Tile& tile, int row)
      : query(p.packing.query(tile, row)), head(p.packing.head(tile, row)) {
    const Span span = tile.outer;
    float sum = 0.f;
    _Pragma("unroll 4") for (int i = lane() % 4; i < DIM_V * ITEM_BYTES / 16 && query < span.length; i += 4) {
      sum += dot(__ldg(p.out.at(span.entry, span.start + query, head) + i),
                 __ldg(p.d_out.at(span.entry, span.start + query, head) + i));
    }
    sum = row_sum(sum);
    const u32 index = p.layout.row_index(span, head) + query;
    const float2 stats = query < span.length ? __ldg(p.stats + index) : float2{0.f, -INF};
    if (stats.y == -INF) return;
    top = stats.x, log_sum = stats.y * LOG2E, delta = sum - (p.d_lse ? __ldg(p.d_lse + index) : 0.f);
  }

  DEV void keep(const Parameters& p, Span span) const {
    const u32 index = ((u32)span.entry * p.layout.queries.rows + span.start + query) * p.layout.heads + head;
    if (query < span.length && lane() % 4 == 0) p.choosers.rows[index] = {top, log_sum, delta, __int_as_float(query)};
  }
};

// Turns products into the weights that met V, and dP into the gradient of the scaled products.
DEV void differentiate(const Parameters& p, const Tile& tile, const Row (&rows)[2], u32 table, float (&s)[SCORES],
                       float (&dp)[SCORES]) {
  const auto site = [&](int i) {
    const Row& row = half(i) ? rows[1] : rows[0];
    return tile.origin.site(row.head, row.query, max(listed_key(table, own_column(i)), 0));
  };
  float products[SCORES], sums[UNIFORM_GRADIENTS + 1] = {};
  UNROLL for (int i = 0; i < SCORES; i++) products[i] = s[i];
  if (SCORE_HOOK) for_each_score<SCORES>([&](int i, float& x) { x = p.hooks.score(site(i), x, p.scale); }, s);
  // The top is subtracted on its own, so that it cancels exactly however large it is.
  UNROLL for (int i = 0; i < SCORES; i++) {
    const Row& row = rows[half(i)];
    s[i] = fmaf(SCORE_HOOK ? s[i] - row.top : fmaf(s[i], p.folded, -row.top), p.exponent_scale, -row.log_sum);
  }
  MaskBits<SCORES>(MASK_HOOK, p.hooks, site).apply(s);
  mask_listed(s, tile, {rows[0].query, rows[1].query}, table);

  DropoutKeys<BN> dropout(
      p.dropout, [&](i64 seed, int r) { return query_key(seed, tile.origin, rows[r].head, rows[r].query); },
      [&](i64 seed, int column) { return key_key(seed, tile.origin, listed_key(table, column)); });
  float weights[SCORES];
  UNROLL for (int i = 0; i < SCORES; i++) {
    const float kept = !DROPOUT ? 1.f : dropout.keeps(i) ? p.dropout.scale : 0.f;
    weights[i] = exp2_fast(s[i]), s[i] = weights[i] * kept;
    dp[i] = weights[i] * fmaf(dp[i], kept, -rows[half(i)].delta);
  }
  if (!SCORE_HOOK) return;
  const bool adds = !(EXACT && p.exactness.measures);

  // Where the weight is 0, a derivative may be anything.
  const auto through_hook = [&](int i, float& ds, float weight, float product) {
    const Site at = site(i);
    p.hooks.add_gradients(at, product, p.scale, ds, adds && weight != 0.f, sums);
    ds = weight == 0.f ? 0.f : ds * p.hooks.slope(at, product, p.scale);
  };
  for_each_score<SCORES>(through_hook, dp, weights, products);
  p.hooks.add_sums(site(0), sums);
}

// Adds `factor * by_key.T @ by_query` to the rows of the block's keys. The warps share out its pieces.
template <int COLUMNS>
DEV void add_to_keys(const Target& sum, ExactSum& exact, Matrix<BN> by_key, Matrix<COLUMNS> by_query, float factor,
                     Span keys, int head, u32 table) {
  constexpr int WIDTH = COLUMNS % 64 == 0 ? 64 : COLUMNS % 32 == 0 ? 32 : 16, ACROSS = COLUMNS / WIDTH;
  NO_UNROLL for (int piece = uniform(threadIdx.x / 32); piece < BN / 16 * ACROSS; piece += WARPS) {
    const int first = piece / ACROSS * 16, column = piece % ACROSS * WIDTH;
    float x[1][WIDTH / 2] = {};
    add_product<BM>(x, Columns<BN, true>(by_key, first), by_query, column);
    UNROLL for (int r = 0; r < 2; r++) {
      const int key = listed_key(table, first + 8 * r + lane() / 4), row = key < 0 ? keys.length : key;
      const auto pair = [&](int j) { return Target::scaled_pair(x[0], j, r, factor); };
      if (EXACT) {
        sum.for_each_pair<WIDTH / 2, double[2]>(keys, row, head, column, [&](int j, double (*to)[2]) {
          exact.add(*to, pair(j).x), exact.add(*to + 1, pair(j).y);
        });
      } else {
        sum.for_each_pair<WIDTH / 2>(keys, row, head, column, [&](int j, float2* to) { add_pair(to, pair(j)); });
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) listed_backward(const __grid_constant__ Parameters p) {
  const Layout& layout = p.layout;
  if (ARRAYS && uniform(threadIdx.x < 32)) layout.queries.for_each_gap(layout.batch, [&](Span gap) { p.dq.fill(gap); });
  Tile tile;
  if (!p.tiles.find(tile, blockIdx.x, layout.queries, layout.batch, 1)) return;
  const List list(p.lists, layout, tile, p.packing.height, p.packing.head(tile, 0));
  if (tile.row >= tile.outer.length) return;
  const Shared shared;
  const int first = uniform(threadIdx.x / 32) * 16, key_head = p.sharers.quotient(tile.head), end = uniform(tile.end);
  const auto load_keys = [&](int block) {
    const auto of = [&](const Strided& from) {
      return [&](int row) {
        const int key = listed_key(shared.table(block), row);
        return key < 0 ? nullptr : from.at(tile.inner.entry, tile.inner.start + key, key_head);
      };
    };
    Loader<BN, D, DIM, THREADS>(shared.k, threadIdx.x, BN).gather(of(p.k));
    Loader<BN, DV, DIM_V, THREADS>(shared.v, threadIdx.x, BN).gather(of(p.v));
  };

  if (end > 0) {
    p.packing.load<BM, DIM, THREADS>(shared.q, p.q, tile),
        p.packing.load<BM, DIM_V, THREADS>(shared.d_out, p.d_out, tile);
    list.tabulate(shared.table(0), 0), __syncthreads(), load_keys(0);
  }
  const Row rows[2] = {{p, tile, first + lane() / 4}, {p, tile, first + 8 + lane() / 4}};
  if (KEYS_APART) {
    list.tell(p.choosers, tile, p.packing.head(tile, 0));
    UNROLL for (const Row& row : rows) row.keep(p, tile.outer);
  }
  float dq[1][D / 2] = {};
  ExactSum of_dk(p.exactness, 0), of_dv(p.exactness, 1);
  NO_UNROLL for (int block = 0; block < end; block++) {
    const u32 table = shared.table(block);
    await_copies(), __syncthreads();
    list.tabulate(shared.table(block + 1), block + 1);
    float s[1][SCORES], dp[1][SCORES];
    set_product<BN>(s, rows_of(shared.q, first), shared.k), set_product<BN>(dp, rows_of(shared.d_out, first), shared.v);
    differentiate(p, tile, rows, table, s[0], dp[0]);
    add_product<BN>(dq, registers_of(dp), shared.k);
    if (!KEYS_APART) store_accumulator(shared.weights, s[0], first), store_accumulator(shared.ds, dp[0], first);

    __syncthreads();
    if (block + 1 < end) load_keys(block + 1);
    if (KEYS_APART) continue;
    add_to_keys(p.dv, of_dv, shared.weights, shared.d_out, 1.f, tile.inner, key_head, table);
    add_to_keys(p.dk, of_dk, shared.ds, shared.q, p.scale, tile.inner, key_head, table);
  }
  of_dk.finish(), of_dv.finish();
  UNROLL for (int r = 0; r < 2; r++) of_width<DIM>(p.dq).store(dq[0], r, p.scale, tile.outer, rows[r].query,
                                                               rows[r].head);
}

// Comes last, if the call has index tensors.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) check(const __grid_constant__ Parameters p) {
  check_gradients(p.layout, p.report, p.dq, p.dk, p.dv);
}
