// The backward's second role: it loads the keys and values, computes dS, keeps dK, and sends dQ on its way.
#pragma once
#include "backward_dq.cuh"

class KeyRole {
 public:
  DEV KeyRole(const Parameters& p, const Tile& tile) : p(p), tile(tile) {}

  // A step's dQ needs the dS of every warp, so it is computed during the next step, under the other role's softmax.
  DEV void run() const {
    float dk[STACK][D / 2] = {};
    Steps steps(p, tile);
    if (!steps.done()) load<DIM>(Shared::k(), p.k), load<DIM_V>(Shared::v(), p.v), await_copies(), sync_roles();
    NO_UNROLL for (int count = 0; !steps.done(); count++) {
      const Step step = steps.current();
      const Stage stage = Shared::stage(count);
      steps.advance();

      float ds[STACK][BM / 2];
      set_product<BM>(ds, rows_of(Shared::v(), warp_key()), stage.d_out);
      sync_roles();
      UNROLL for (int m = 0; m < STACK; m++) {
        differentiate(ds[m], m, step, stage), store_accumulator(Shared::ds(), ds[m], warp_key(), 16 * m);
      }
      add_product<BM>(dk, registers_of(ds), stage.q);

      sync_roles();
      if (HELD && !steps.done()) sync_roles();
      send_dq(p, tile, step, role_thread() / 32);
      if (WAITS && !steps.done()) sync_roles();
    }
    UNROLL for (int i = 0; i < 2 * STACK; i++) {
      of_width<DIM>(p.dk).store(dk[i / 2], i % 2, p.scale, tile.outer, Step::key(tile, i / 2, i % 2), tile.part);
    }
  }

  // If SUMS: before the thread block's first sequence, and after its last.
  DEV static void clear_sums(const Parameters& p) {
    NO_UNROLL for (int block = 0; block * BM < p.layout.queries.rows; block++) {
      UNROLL for (int m = 0; m < STACK; m++) Shared::sums(block).write({}, m);
    }
  }
  DEV void send_sums() const {
    NO_UNROLL for (Step step = {0, tile.head}; step.block * BM < p.layout.queries.rows; step.block++) {
      NO_UNROLL for (int m = 0; m < STACK; m++) {
        float ds[BM / 2], uniform_sums[UNIFORM_GRADIENTS + 1] = {};
        Shared::sums(step.block).read(ds, m);
        const auto add = [&](int i, float x) {
          p.hooks.add_gradients(step.site(tile, m, i), 0.f, p.scale, x, x != 0.f, uniform_sums);
        };
        for_each_score<BM / 2>(add, ds);
        p.hooks.add_sums(step.site(tile, m, 0), uniform_sums);
      }
    }
  }

 private:
  const Parameters& p;
  const Tile& tile;

  template <int USED, int COLUMNS>
  DEV void load(Matrix<COLUMNS> to, const Strided& from) const {
    const Span span = tile.outer;
    const uint4* const first = from.at(span.entry, span.start + tile.row, p.sharers.quotient(tile.head));
    Loader<BN, COLUMNS, USED, ROLE_THREADS>(to, role_thread(), span.length - tile.row).copy(first, from.strides[1]);
  }

  // Turns dP into the gradient of the scaled products, and adds to those of captured tensors.
  DEV void differentiate(float (&dp)[BM / 2], int m, Step step, const Stage& stage) const {
    float weights[BM / 2], products[BM / 2] = {}, delta[2];
    Shared::weights().read(weights, m);
    UNROLL for (int i = 0; i < BM / 2; i++) {
      if (half(i) == 0) delta[i % 2] = stage.delta(i);
      const float factor = !DROPOUT ? UNLIFT : __float_as_uint(weights[i]) >> 31 ? 0.f : p.dropout.scale;
      dp[i] = (DROPOUT ? fabsf(weights[i]) : weights[i]) * fmaf(dp[i], factor, -delta[i % 2]);
    }
    if (!SCORE_HOOK) return;

    // Where the weight is 0, a derivative may be anything.
    if (SUMS) {
      float sums[BM / 2];
      Shared::sums(step.block).read(sums, m);
      UNROLL for (int i = 0; i < BM / 2; i++) sums[i] += weights[i] == 0.f ? 0.f : dp[i];
      Shared::sums(step.block).write(sums, m);
    }
    if (HANDS_PRODUCTS) Shared::products().read(products, m);
    float uniform_sums[UNIFORM_GRADIENTS + 1] = {};
    const auto through_hook = [&](int i, float& ds, float weight, float product) {
      const Site at = step.site(tile, m, i);
      if (!SUMS) p.hooks.add_gradients(at, product, p.scale, ds, weight != 0.f, uniform_sums);
      ds = weight == 0.f ? 0.f : ds * p.hooks.slope(at, product, p.scale);
    };
    for_each_score<BM / 2>(through_hook, dp, weights, products);
    if (!SUMS) p.hooks.add_sums(step.site(tile, m, 0), uniform_sums);
  }
};
