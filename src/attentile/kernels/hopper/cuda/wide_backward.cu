// The backward of head dims over 256, where one gradient of 64 rows fills the registers of two warpgroups. So each
// gradient has tiles of its own, which compute the scores again: those of dQ keep queries and stream keys, and those of
// dK and dV, in a second kernel from this source, do the reverse. No two tiles add to the same element.
#include "delta.cuh"
#include "edges.cuh"
#include "parts.cuh"
#include "wide_producers.cuh"
#if HAS_MASK_HOOK
#include "map_kernels.cuh"
#endif

constexpr int SCORES = INNER_ROWS / 2;  // to a thread

// What the weights and dS need of each of a thread's queries. One that gets no weights has a log-sum of +inf.
struct Terms {
  static constexpr int QUERIES = KEYS_OUTER ? SCORES / 2 : 2;
  float top[QUERIES], log_sum[QUERIES], delta[QUERIES];  // the log-sum is in base 2

  DEV static constexpr int place_of(int score) { return KEYS_OUTER ? score / 4 * 2 + score % 2 : half(score); }
  DEV static constexpr int score_of(int place) { return KEYS_OUTER ? place / 2 * 4 + place % 2 : 2 * place; }
};

// The first warpgroup computes the scores and the second dP. They trade those, both form dS or the weights, and each
// multiplies that by its half of the columns.
class Consumer {
 public:
  DEV Consumer(const Parameters& p, Shared& shared, int group)
      : p(p),
        shared(shared),
        group(group),
        outer(shared.outer_barriers),
        passing(shared.passing_barriers),
        kept(shared.kept_barriers),
        last(shared.kept_barriers) {}

  DEV void run(const Tile& tile) {
    float sum[D / 4] = {};
    const bool for_dv = is_for_dv(tile), any = uniform(tile.end) > 0;
    const bool takes_kept = group == 0 && !for_dv, multiplies = group == 0 || !for_dv;
    Blocks whole = interior<INNER_ROWS>(tile, tile.row, 0);
    if (uniform(tile.row + 64 > tile.outer.length)) whole.end = 0;
    if (any) outer.wait();
    u32 packed[SCORES / 2];
    bool owed = false;  // whether the last step's product is still reading its stage
    for_each_step(p, tile, [&](const Walk& walk, int head) {
      float s[SCORES] = {}, dp[SCORES];
      takes_kept ? kept.wait() : passing.wait();
      if (multiplies) issue_abt(s, shared.outer[group], 0, takes_kept ? shared.kept[kept.stage()] : shared.passing);
      mma_commit();
      Terms terms = read_terms(tile, walk.block, head, for_dv);
      mma_wait<1>(), pin(sum), pin(packed);
      if (owed) last.release();
      const MaskBits<SCORES> bits(walk.partial(), p.hooks, [&](int i) { return site(tile, walk.block, head, i); });
      pin(terms.top), pin(terms.log_sum), pin(terms.delta);

      mma_wait<0>(), pin(s);
      trade(s, dp, for_dv);
      differentiate(s, dp, terms, tile, walk.block, head, for_dv, [&](float (&x)[SCORES]) {
        bits.apply(x);
        if (!whole.contains(walk.block)) mask_edges(x, tile, tile.row, walk.block);
      });
      pack(packed, dp);
      kept.wait();
      issue_add_ab(sum, packed, shared.kept[kept.stage()], group * D / 128), mma_commit();
      kept.advance(), owed = true;
    });
    if (any) outer.release();
    mma_wait<0>(), pin(sum), pin(packed);
    if (owed) last.release();
    const Target& target = for_dv ? p.dv : KEYS_OUTER ? p.dk : p.dq;
    UNROLL for (int r = 0; r < 2; r++) {
      target.store(sum, r, for_dv ? 1.f : p.scale, tile.outer, tile.row + own_row(r), tile.part, group * D / 2);
    }
  }

 private:
  enum NamedBarrier { MULTIPLIED = 1, WRITTEN };
  const Parameters& p;
  Shared& shared;
  const int group;
  Pipe<1> outer, passing;
  Pipe<2> kept, last;  // the next stage to read, and the next to release

  DEV static Site site(const Tile& tile, int block, int head, int i) {
    const int row = tile.row + own_row(half(i)), column = block * INNER_ROWS + own_column(i);
    return tile.origin.site(head, KEYS_OUTER ? column : row, KEYS_OUTER ? row : column);
  }

  // `for_dv`, dP is 0, and a delta of -1 makes dS the weights.
  DEV Terms read_terms(const Tile& tile, int block, int head, bool for_dv) const {
    const Span span = KEYS_OUTER ? tile.inner : tile.outer;
    Terms terms;
    UNROLL for (int place = 0; place < Terms::QUERIES; place++) {
      const int query = site(tile, block, head, Terms::score_of(place)).row;
      const u32 at = p.layout.row_index(span, head) + min(query, span.length - 1);
      const auto [top, log_sum] = __ldg(p.stats + at);
      const float delta = __ldg(p.delta + at);
      const bool empty = query >= span.length || log_sum == -INF;
      terms.top[place] = top, terms.log_sum[place] = empty ? INF : log_sum * LOG2E;
      terms.delta[place] = for_dv ? -1.f : empty ? 0.f : delta;
    }
    return terms;
  }

  // Gives each thread the scores and dP, of which it had one in `s` and its twin in the other warpgroup the other. They
  // pass through the block that both are done with, or `for_dv`, through the room of V.
  DEV void trade(float (&s)[SCORES], float (&dp)[SCORES], bool for_dv) {
    float4* const room = (for_dv ? (float4*)&shared.outer[1] : (float4*)&shared.passing) + threadIdx.x % 128;
    passing.wait(), passing.release_if(for_dv);
    named_sync(MULTIPLIED, 256);
    UNROLL for (int j = 0; j < SCORES / 4; j++) room[128 * (2 * j + group)] = vector(s, j);
    named_sync(WRITTEN, 256);
    UNROLL for (int j = 0; j < SCORES / 4; j++)((float4*)s)[j] = room[256 * j], ((float4*)dp)[j] = room[256 * j + 128];
    pin(s), pin(dp), fence_async_shared(), __syncwarp();
    passing.release_if(!for_dv), passing.advance();
  }

  // Turns dP into the gradient of the scaled products, or `for_dv`, into the weights that met V.
  template <class Mask>
  DEV void differentiate(float (&s)[SCORES], float (&dp)[SCORES], const Terms& terms, const Tile& tile, int block,
                         int head, bool for_dv, Mask mask) const {
    float weights[SCORES], sums[UNIFORM_GRADIENTS + 1] = {};
    UNROLL for (int i = 0; i < SCORES; i++) weights[i] = s[i];
    const auto modify = [&](int i, float& x) { x = p.hooks.score(site(tile, block, head, i), x, p.scale); };
    if (SCORE_HOOK) for_each_score<SCORES>(modify, weights);
    // The top is subtracted on its own, so that it cancels exactly however large it is.
    UNROLL for (int i = 0; i < SCORES; i++) {
      const float x = weights[i], top = terms.top[Terms::place_of(i)], log_sum = terms.log_sum[Terms::place_of(i)];
      weights[i] = fmaf(SCORE_HOOK ? x - top : fmaf(x, p.folded, -top), p.exponent_scale, -log_sum);
    }
    mask(weights);

    const auto key_of = [&](i64 seed, int row, bool of_query) {
      return of_query ? query_key(seed, tile.origin, head, row) : key_key(seed, tile.origin, row);
    };
    DropoutKeys<INNER_ROWS> dropout(
        p.dropout, [&](i64 seed, int r) { return key_of(seed, tile.row + own_row(r), !KEYS_OUTER); },
        [&](i64 seed, int column) { return key_of(seed, block * INNER_ROWS + column, KEYS_OUTER); });
    UNROLL for (int i = 0; i < SCORES; i++) {
      const float kept = !DROPOUT ? 1.f : dropout.keeps(i) ? p.dropout.scale : 0.f;
      weights[i] = exp2_fast(weights[i]);
      dp[i] = weights[i] * (DROPOUT && for_dv ? kept : fmaf(dp[i], kept, -terms.delta[Terms::place_of(i)]));
    }
    if (!SCORE_HOOK || for_dv) return;

    // Where the weight is 0, a derivative may be anything. The gradients of captured tensors must be added to once.
    const bool adds = !KEYS_OUTER && group == 0;
    const auto through_hook = [&](int i, float& ds, float weight, float product) {
      const Site at = site(tile, block, head, i);
      if (adds) p.hooks.add_gradients(at, product, p.scale, ds, weight != 0.f, sums);
      ds = weight == 0.f ? 0.f : ds * p.hooks.slope(at, product, p.scale);
    };
    for_each_score<SCORES>(through_hook, dp, weights, s);
    if (adds) p.hooks.add_sums(site(tile, block, head, 0), sums);
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) wide_backward(const __grid_constant__ Parameters p) {
  Shared& shared = start_block<Shared>(p.plan, p.q, p.k, p.v, p.d_out);
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) schedule_and_load_outer(p, shared);
    if (warp == 1) stream_inner(p, shared.queue, shared.kept, shared.kept_barriers);
    if (warp == 2) stream_inner(p, shared.queue, &shared.passing, shared.passing_barriers);
    if (warp == 3) clear_unused_rows(p);
  } else {
    grow_registers<232>();
    Consumer consumer(p, shared, warp / 4 - 1);
    shared.queue.for_each([&](const Tile& tile) { consumer.run(tile); });
  }
}

extern "C" __global__ void __launch_bounds__(HELPER_THREADS) prepare(const __grid_constant__ Parameters p) {
  const u64 thread = (u64)blockIdx.x * HELPER_THREADS + threadIdx.x;
  compute_delta(p, thread);
  if (thread < 2) p.plan.counters[thread] = 0;
}

// Comes before `sum_parts`, if the call has index tensors.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) check(const __grid_constant__ Parameters p) {
  check_gradients(p.layout, p.report, p.dq, p.dk, p.dv);
}
