// The backward's arithmetic on one step's scores, which a warpgroup holds as 64 keys by BM queries.
#pragma once
#include "backward_shared.cuh"
#include "edges.cuh"

using ByQuery = PerColumn<BM>::Reader<JOINT || SCORE_HOOK ? 0 : WIDE_KEYS || !WITH_DV ? 2 : BM == 64 ? 4 : 3>;

// One step of a tile, as a warpgroup sees it.
struct Step {
  const Parameters& p;
  const Tile& tile;
  int key;  // the warpgroup's first
  int block, head;
  bool last;
  bool edge;  // whether the band or the sequence's end may drop a score
  MaskBits<BM / 2> bits;

  DEV Step(const Parameters& p, const Tile& tile, int key, int block, int head, bool last, bool edge, bool partial)
      : p(p),
        tile(tile),
        key(SCORE_HOOK ? unhoisted(key) : key),  // or a term for each score would be kept across steps
        block(block),
        head(head),
        last(last),
        edge(edge),
        bits(partial, p.hooks, [&](int i) { return site(i); }) {}

  DEV Site site(int i, float streamed = 0.f) const {
    return tile.origin.site(head, block * BM + own_column(i), key + own_row(half(i)), streamed);
  }

  // Sets what is dropped to -inf.
  DEV void mask(float (&s)[BM / 2]) const {
    bits.apply(s);
    if (edge) mask_edges(s, tile, key, block);
  }

  // Turns products into the weights' exponents, in base 2. A huge block takes the edges' branch, since a branch of its
  // own would cost a register that a TALL step does not have.
  template <class Lse>
  DEV void make_exponents(float (&s)[BM / 2], const Lse& lse, bool huge) const {
    UNROLL for (int i = 0; i < BM / 2; i++) s[i] = exponent(site(i), s[i], lse[i]);
    bits.apply(s);
    if (!(edge | huge)) return;
    if (huge) {
      Remainders remainders;
      UNROLL for (int i = 0; i < BM / 2; i++) s[i] = remainders.subtract(*this, s[i], i);
    }
    mask_edges(s, tile, TALL ? (int)unhoisted(key) : key, block);
  }

  DEV static void exponentiate(float (&s)[BM / 2]) { UNROLL for (int i = 0; i < BM / 2; i++) s[i] = exp2_fast(s[i]); }

  // Turns dP into dS.
  DEV static void differentiate(const float (&weights)[BM / 2], float (&dp)[BM / 2], const ByQuery& delta) {
    UNROLL for (int i = 0; i < BM / 2; i++) dp[i] = weights[i] * (dp[i] - delta[i]);
  }

  // JOINT: turns masked raw scores into the weights that met V. With GRADIENTS, also turns dP into the gradient of the
  // scaled scores, and adds to those of captured tensors. Then calls `pack`, which on each path may overlap that work.
  template <bool GRADIENTS, class Pack>
  DEV void differentiate_jointly(float (&s)[BM / 2], float (&dp)[BM / 2], const Shared& shared, int stage, bool huge,
                                 Pack pack) const {
    if (huge) return through_hooks<GRADIENTS, true>(s, dp, shared, stage), pack();
    through_hooks<GRADIENTS, false>(s, dp, shared, stage), pack();
  }

 private:
  DEV float exponent(const Site& at, float product, float lse) const {
    return SCORE_HOOK ? (p.hooks.score(at, product, p.scale) - lse) * LOG2E : fmaf(product, p.scale * LOG2E, -lse);
  }

  // In a huge block, `lse` is only the top, rounded. Once that has cancelled, two small terms remain to be subtracted:
  // what the rounding lost, and the log-sum. Shared memory has no room for them, so each lane reads some of them.
  class Remainders {
   public:
    // Call for every score in order, with the whole warp.
    DEV float subtract(const Step& step, float exponent, int i) {
      if (i % 16 == 0) read(step, 2 * i + fresh_lane());
      if (half(i) == 0) {
        const int holder = fresh_lane() % 4 * 2 + i % 16 / 4 * 8 + i % 2;
        pair[i % 2] = {SCORE_HOOK ? 0.f : __shfl_sync(WARP, own.x, holder), __shfl_sync(WARP, own.y, holder)};
      }
      return exponent - pair[i % 2].x - pair[i % 2].y;
    }

   private:
    float2 own, pair[2];

    DEV void read(const Step& step, int column) {
      const Parameters& p = step.p;
      const int query = min(step.block * BM + column, step.tile.inner.length - 1);
      const auto [top, log_sum] = __ldg(p.stats + p.layout.row_index(step.tile.inner, step.head) + query);
      own = {fmaf(top, unit_of(p), -__fmul_rn(top, unit_of(p))), log_sum == -INF ? 0.f : log_sum * LOG2E};
    }
  };

  template <bool GRADIENTS, bool HUGE>
  DEV void through_hooks(float (&s)[BM / 2], float (&dp)[BM / 2], const Shared& shared, int stage) const {
    const ByQuery lse(shared.lse[stage]), delta(shared.delta[stage]);
    const Origin& origin = tile.origin;
    DropoutKeys<BM> dropout(
        p.dropout, [&](i64 seed, int r) { return key_key(seed, origin, key + own_row(r)); },
        [&](i64 seed, int column) { return query_key(seed, origin, head, block * BM + column); });
    float sums[UNIFORM_GRADIENTS + 1] = {};
    u32 bias[4];
    Remainders remainders;
    const auto differentiate_one = [&](int i, float& score, float& gradient) {
      if (STREAMED && i % 8 == 0) shared.bias[stage].read_transposed(bias, 2 * i, threadIdx.x / 256 * 64);
      const Site at = site(i, streamed_element(bias, i % 8));
      const float product = score;
      const float rough = exponent(at, product, lse[i]);
      const float corrected = HUGE ? remainders.subtract(*this, rough, i) : rough;
      const float weight = exp2_fast(product == -INF ? -INF : corrected);
      const float kept = !DROPOUT ? 1.f : dropout.keeps(i) ? p.dropout.scale : 0.f;
      score = weight * kept;
      if (GRADIENTS) {
        // Where the weight is 0, a derivative may be anything.
        const float ds = weight * (gradient * kept - delta[i]);
        const float sloped = ds * p.hooks.slope(at, product, p.scale);
        gradient = SCORE_HOOK && weight == 0.f ? 0.f : sloped;
        p.hooks.add_gradients(at, product, p.scale, ds, weight != 0.f, sums);
      }
    };
    for_each_score<BM / 2>(differentiate_one, s, dp);
    if (GRADIENTS) p.hooks.add_sums(site(0), sums);
  }
};

// A TALL step's P, in 16 bits, from the exponentials until it meets dP.
//
// ptxas keeps what products read and write in 212 registers, of which dK, dV and dP take 192. So only the last 80
// columns can stay where dV read them, and the first 48 are set aside in other registers.
class TallWeights {
 public:
  u32 packed[BM / 4];

  template <int FROM, int TO>
  DEV void exponentiate(float (&s)[BM / 2]) {
    if (FROM > 0) pin(s);
    UNROLL for (int i = FROM / 2; i < TO / 2; i++) s[i] = exp2_fast(s[i]);
    pack_part<FROM, TO>(packed, s);
  }

  // Each pair is swapped, or the compiler would see that it has these values already.
  DEV void set_aside(const float (&s)[BM / 2]) {
    UNROLL for (int i = 0; i < ASIDE; i++) swapped[i] = pack(s[2 * i + 1], s[2 * i]);
  }

  DEV void multiply(float (&x)[BM / 2]) {
    pin(swapped), pin((u32(&)[BM / 4 - ASIDE]) packed[ASIDE]);
    UNROLL for (int i = 0; i < BM / 4; i++) {
      x[2 * i] *= i < ASIDE ? unpack(swapped[i]).y : unpack(packed[i]).x;
      x[2 * i + 1] *= i < ASIDE ? unpack(swapped[i]).x : unpack(packed[i]).y;
    }
  }

 private:
  static constexpr int ASIDE = 48 / 4;
  u32 swapped[ASIDE];
};
