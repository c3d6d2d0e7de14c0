// The forward kernel. A block keeps a tile of queries and streams its keys and values, from the last block back.
#include "forward_rows.cuh"

// A warpgroup's stream of blocks. Each step issues two products, this block's scores and the last block's share of
// the output, and computes the softmax while they or another warpgroup's run. The stream runs on across tiles.
class Consumer : Rows {
 public:
  DEV Consumer(const Parameters& p, Shared& shared, int group) : Rows(p, shared, group), bias(shared.bias_barriers) {}

  DEV void run() {
    Pipe<Queue::SLOTS> taken(shared.queue.barriers), finished(shared.queue.barriers);
    for (bool owed = false;; taken.advance()) {
      taken.wait();
      const Tile& tile = shared.queue.tiles[taken.stage()];
      const int order = uniform(tile.order);
      Walk walk(tile, p.map);
      if (owed || !walk.done()) change_tiles(finished, owed, tile, walk);
      if (order == STOP) return;
      owed = !walk.done();
      if (!owed) {
        if (order != IDLE) write_keyless(tile);
        __syncwarp(), finished.release();
        continue;
      }

      // Every row needs a key, and so a shift, before its first frozen block. Under a band the margin gives it one;
      // under a mask, a whole block does.
      const Blocks whole = interior<BN, HEIGHT>(tile, row(tile), MASK_HOOK ? 0 : 1);
      const auto is_whole = [&] { return whole.contains(walk.block) && !walk.partial(); };
      bool shifted = !MASK_HOOK || is_whole();
      for (walk.advance(); !walk.done();) {
        if (FREEZE && order == WORK && shifted && is_whole()) {
          softmax.freeze(scale());
          NO_UNROLL do step<true>(tile, walk, false), walk.advance();
          while (walk.block >= whole.first && !walk.partial());
          softmax.thaw();
        } else {
          step<false>(tile, walk, !whole.contains(walk.block));
          shifted |= is_whole();
          walk.advance();
        }
      }
      q.advance();
    }
  }

 private:
  Pipe<2> bias;
  u32 weights[BN / 4];  // of the last block, whose product with V is still owed
  float o[DV / 2];
  Softmax softmax;

  DEV float scale() const { return p.exponent_scale(); }

  template <bool FROZEN>
  DEV void step(const Tile& tile, const Walk& walk, bool edge) {
    float s[BN / 2];
    u32 streamed[BN / 4];
    k.wait();
    wait_turn();
    issue_scores(s);
    v.wait();
    issue_output();
    pass_turn();
    read_bias(streamed);
    const auto bits = mask_bits(tile, walk, !FROZEN);
    const bool idle = edge && is_idle(tile, walk);

    mma_wait<1>(), pin(s);
    release_keys(walk.last());
    if (FROZEN) {
      softmax.frozen_step(s, scale());
    } else if (!idle) {
      weigh(s, streamed, bits, tile, walk, edge);
    }
    drop_out(s, tile, walk.block);

    pin(s), mma_wait<0>(), pin(o);
    v.release();
    keep_weights(s, idle);
    if (!FROZEN && !idle) rescale(o, softmax.carry);
    if (FROZEN && !BF16 && softmax.outgrown()) softmax.rein_in(s, scale()), pack(weights, s), rescale(o, softmax.carry);
  }

  // The step between two tiles: the last product and the results of one, if `owed`, and the first block of the next,
  // if it has any. A product that is not needed runs all the same, on stale data: ptxas serializes conditional ones.
  DEV void change_tiles(Pipe<Queue::SLOTS>& finished, bool owed, const Tile& tile, const Walk& walk) {
    float s[BN / 2];
    const bool starts = !walk.done();
    if (starts) q.wait(), k.wait();
    if (owed) v.wait();
    wait_turn();
    issue_output(), issue_scores(s, starts);
    pass_turn();

    mma_wait<1>(), pin(o);
    if (owed) {
      v.release();
      write_results(shared.queue.tiles[finished.stage()]);
      __syncwarp(), finished.release();
    }
    softmax = Softmax();
    const auto bits = mask_bits(tile, walk, starts);
    const bool idle = is_idle(tile, walk);

    mma_wait<0>(), pin(s);
    if (starts) release_keys(walk.last());
    if (starts && !idle) {
      u32 streamed[BN / 4];
      read_bias(streamed);
      weigh(s, streamed, bits, tile, walk, !interior<BN, HEIGHT>(tile, row(tile), 0).contains(walk.block));
      drop_out(s, tile, walk.block);
    }
    keep_weights(s, idle);
    clear(o);
  }

  DEV void issue_output() { issue_add_ab(o, weights, shared.v[v.stage()]), mma_commit(); }

  // A tile that is taller than a block has blocks at the band's edge of which a warpgroup keeps nothing.
  DEV bool is_idle(const Tile& tile, const Walk& walk) const {
    return OUTER_ROWS > BN && !STREAMED && beyond<BN, HEIGHT>(tile, row(tile), walk.block);
  }

  DEV void keep_weights(const float (&s)[BN / 2], bool idle) {
    pack(weights, s);
    UNROLL for (int i = 0; i < BN / 4; i++) weights[i] = idle ? 0 : weights[i];
  }

  DEV void read_bias(u32 (&streamed)[BN / 4]) {
    if (STREAMED) bias.wait(), shared.bias[bias.stage()].read(streamed, 64 * group);
  }

  // Turns scores into weights.
  DEV void weigh(float (&s)[BN / 2], u32 (&streamed)[BN / 4], const MaskBits<BN / 2>& bits, const Tile& tile,
                 const Walk& walk, bool edge) {
    const auto modify = [&](int i, float& x) {
      x = p.hooks.score(site(tile, walk.block, i, streamed_element(streamed, i)), x, p.scale);
    };
    if (SCORE_HOOK) for_each_score<BN / 2>(modify, s);
    if (STREAMED) pin(s), bias.release();
    bits.apply(s);
    if (edge && only_ends<BN, HEIGHT>(tile, row(tile), walk.block)) {
      mask_end(s, uniform(tile.inner.length) - walk.block * BN);
    } else if (edge) {
      mask_edges(s, tile, int2{query(tile, 0), query(tile, 1)}, walk.block * BN);
    }
    softmax.step(s, scale());
  }

  // A merge must happen once: a warp that fails leaves its rows alone, and in the REDO only such warps write.
  DEV void write_results(Tile& tile) {
    const u32 warp = 1u << threadIdx.x / 32;
    const auto unsound = [&](int r) { return query(tile, r) < tile.outer.length && !softmax.trustworthy(o, r); };
    const bool fails =
        FREEZE && uniform(!softmax.modest()) && uniform(tile.order == WORK && (unsound(0) || unsound(1)));
    if (fails) atomicOr(&tile.failed, warp);
    if (MERGES && (fails || uniform(tile.order == REDO && !(tile.redone & warp)))) return;
    if (CUT && uniform(cuts_of(tile) > 1)) return keep_cut(tile);
    write(tile, o, p.unit(), [&](int r) { return Total::of(softmax.progress(r), p.unit()); });
  }

  DEV void keep_cut(const Tile& tile) const {
    UNROLL for (int r = 0; r < 2; r++) {
      p.cuts.keep(o, r, 1.f, softmax.progress(r), tile.outer, query(tile, r), head(tile, r), cut_of(tile),
                  first_column(tile));
    }
  }
};

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), BLOCKS) forward(const __grid_constant__ Parameters p) {
  take_roles<Consumer>(p);
}

// Joins the cuts of the sequences that have several. The warps of a query divide its heads and their columns.
DEV void merge_queries(const Parameters& p) {
  constexpr int LANES = DV <= 64 ? 16 : 32, STRIPES = ceil_div(SLICES * DV, 4 * LANES);
  const Side& side = p.layout.queries;
  const u32 number = blockIdx.x * (HELPER_THREADS / 32) + threadIdx.x / 32, slot = number / p.cutting.warps;
  start_next_kernel(), wait_for_last_kernel();
  if (p.cutting.idle()) return;
  const int sequence =
      min(side.offsets ? find_sequence(side, slot, 1, p.layout.batch) : slot / side.rows, p.layout.batch - 1);
  const int row = slot - side.first_slot(sequence, 1);
  const Span span = side.used(sequence);
  if (row < 0 || row >= span.length || span.length <= p.plan.few) return;
  const int count = p.cutting.counts[sequence];
  NO_UNROLL for (u32 i = number % p.cutting.warps; count > 1 && i < p.layout.heads * STRIPES; i += p.cutting.warps) {
    merge_cuts<LANES>(p, span, row, i / STRIPES, i % STRIPES * 4 * LANES, count);
  }
}

extern "C" __global__ void __launch_bounds__(HELPER_THREADS, 4) merge(const __grid_constant__ Parameters p) {
  if constexpr (CUT) merge_queries(p);
}
