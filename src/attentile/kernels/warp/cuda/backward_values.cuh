// The backward's first role: it loads the queries, computes the weights, and keeps dV.
#pragma once
#include "backward_dq.cuh"
#include "mask.cuh"

class ValueRole {
 public:
  DEV ValueRole(const Parameters& p, const Tile& tile) : p(p), tile(tile) {}

  DEV void run() const {
    float dv[STACK][DV / 2] = {};
    Steps steps(p, tile);
    Held held;
    if (!steps.done()) HELD ? fetch(held, steps.current()) : load(Shared::stage(0), steps.current());
    NO_UNROLL for (int count = 0; !steps.done(); count++) {
      const Step step = steps.current();
      const Stage stage = Shared::stage(count);
      steps.advance();
      HELD ? put(held) : await_copies();
      sync_roles();
      if (STAGES == 2 && !steps.done()) load(Shared::stage(count + 1), steps.current());
      if (HELD && !steps.done()) fetch(held, steps.current());

      float s[STACK][BM / 2];
      set_product<BM>(s, rows_of(Shared::k(), warp_key()), stage.q);
      weigh(s, step, stage);
      sync_roles();
      add_product<BM>(dv, registers_of(s), stage.d_out);

      if (STAGES == 1 || steps.done()) sync_roles();
      if (WAITS && !steps.done()) load(stage, steps.current());
      if (WAITS) send_dq(p, tile, step, WARPS + role_thread() / 32);
    }
    const float factor = DROPOUT ? p.dropout.scale : UNLIFT;
    UNROLL for (int i = 0; i < 2 * STACK; i++) {
      of_width<DIM_V>(p.dv).store(dv[i / 2], i % 2, factor, tile.outer, Step::key(tile, i / 2, i % 2), tile.part);
    }
  }

 private:
  const Parameters& p;
  const Tile& tile;

  using QueryLoader = Loader<BM, D, DIM, ROLE_THREADS>;
  using GradientLoader = Loader<BM, DV, DIM_V, ROLE_THREADS>;

  // If HELD: the thread's share of the next step's inputs.
  struct Held {
    QueryLoader::Held q;
    GradientLoader::Held d_out;
    uint4 terms;
  };
  static_assert(!HELD || (STAGES == 1 && !WHOLE && BM <= ROLE_THREADS));

  DEV void fetch(Held& held, Step step) const {
    const Span span = tile.inner;
    const int first = step.block * BM, count = min(span.length - first, BM), row = span.start + first;
    const u32 thread = unhoisted(role_thread());
    QueryLoader({}, thread, count).fetch(held.q, p.q.at(span.entry, row, step.head), p.q.strides[1]);
    GradientLoader({}, thread, count).fetch(held.d_out, p.d_out.at(span.entry, row, step.head), p.d_out.strides[1]);
    held.terms = thread < count ? __ldg(p.terms + p.layout.row_index(span, step.head) + first + thread) : uint4{};
  }

  DEV static void put(const Held& held) {
    const Stage stage = Shared::stage(0);
    const u32 thread = unhoisted(role_thread());
    QueryLoader(stage.q, thread, BM).put(held.q), GradientLoader(stage.d_out, thread, BM).put(held.d_out);
    if (thread < BM) store_vector(stage.terms + 16 * thread, held.terms);
  }

  DEV void load(const Stage& stage, Step step) const {
    const Span span = tile.inner;
    const int first = step.block * BM, count = span.length - first, row = span.start + first;
    const u32 thread = unhoisted(role_thread());
    QueryLoader(stage.q, thread, count).copy(p.q.at(span.entry, row, step.head), p.q.strides[1]);
    GradientLoader(stage.d_out, thread, count).copy(p.d_out.at(span.entry, row, step.head), p.d_out.strides[1]);
    if constexpr (WHOLE) {
      const auto keep = [&](int place, uint4 terms) { store_vector(stage.terms + 16 * place, terms); };
      for_each_terms<BM, ROLE_THREADS>(p, span, first, step.head, thread, keep);
    } else {
      const uint4* const terms = p.terms + p.layout.row_index(span, step.head) + first;
      UNROLL for (int base = 0; base < BM; base += ROLE_THREADS) {
        const int place = base + thread;
        if (place < BM) copy_vector(stage.terms + 16 * place, terms + place, place < count);
      }
    }
  }

  // Turns products into the weights that met V, and hands them to the other role. There a dropped one is negative.
  DEV void weigh(float (&s)[STACK][BM / 2], Step step, const Stage& stage) const {
    UNROLL for (int m = 0; m < STACK; m++) {
      if (HANDS_PRODUCTS) Shared::products().write(s[m], m);
      const auto modify = [&](int i, float& x) { x = p.hooks.score(step.site(tile, m, i), x, p.scale); };
      if (SCORE_HOOK) for_each_score<BM / 2>(modify, s[m]);
    }
    // The top is subtracted on its own, so that it cancels exactly however large it is.
    UNROLL for (int own = 0; own < BM / 4; own++) {
      const int i = own / 2 * 4 + own % 2;
      const auto [top, log_sum] = stage.top_and_log_sum(i);
      UNROLL for (int row = 0; row < 2 * STACK; row++) {
        float& x = s[row / 2][i + row % 2 * 2];
        x = fmaf(SCORE_HOOK ? x - top : fmaf(x, p.folded, -top), p.exponent_scale, -log_sum);
      }
    }
    UNROLL for (int m = 0; m < STACK; m++) {
      MaskBits<BM / 2>(step.partial, p.hooks, [&](int i) { return step.site(tile, m, i); }).apply(s[m]);
    }
    const int key = tile.row + warp_key(), column = step.block * BM;
    if (!keeps_all(tile, key, key + WARP_KEYS - 1, column, BM)) {
      UNROLL for (int m = 0; m < STACK; m++)
          mask_edges(s[m], tile, {Step::key(tile, m, 0), Step::key(tile, m, 1)}, column);
    }
    UNROLL for (int m = 0; m < STACK; m++) {
      DropoutKeys<BM> dropout(
          p.dropout, [&](i64 seed, int r) { return key_key(seed, tile.origin, Step::key(tile, m, r)); },
          [&](i64 seed, int own) { return query_key(seed, tile.origin, step.head, column + own); });
      UNROLL for (int i = 0; i < BM / 2; i++) s[m][i] = dropout.keeps(i) ? exp2_fast(s[m][i]) : -exp2_fast(s[m][i]);
      Shared::weights().write(s[m], m);
      UNROLL for (int i = 0; i < BM / 2 && DROPOUT; i++) s[m][i] = s[m][i] < 0.f ? 0.f : s[m][i];
    }
  }
};
