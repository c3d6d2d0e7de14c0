// A warpgroup's 64 rows of a tile: what happens to their scores and results, whatever type the products have.
#pragma once
#include "edges.cuh"
#include "forward_producers.cuh"
#include "softmax.cuh"
#if HAS_MASK_HOOK
#include "map_kernels.cuh"
#endif

class Rows {
 protected:
  const Parameters& p;
  Shared& shared;
  const int group;
  Pipe<Q_STAGES> q;
  Pipe<STAGES * K_PARTS> k;
  Pipe<STAGES> v;

  DEV Rows(const Parameters& p, Shared& shared, int group)
      : p(p), shared(shared), group(group), q(shared.q_barriers[group]), k(shared.k_barriers), v(shared.v_barriers) {
    if (TAKE_TURNS && group == 0) named_arrive(1, 256);
  }

  DEV int row(const Tile& tile) const { return tile.row + HEIGHT * group; }

  // What the thread's row `r` stands for. One that is left over gets a query past the end.
  DEV int query(const Tile& tile, int r) const {
    if (FAN == 1) return row(tile) + own_row(r);
    return own_row(r) < HEIGHT * FAN ? row(tile) + own_row(r) % HEIGHT : tile.outer.length;
  }
  DEV int head(const Tile& tile, int r) const { return tile.head + (FAN == 1 ? 0 : min(own_row(r) / HEIGHT, FAN - 1)); }

  // The caller waits for the keys' first part, and releases their last. Unless they are `loaded`, there are none.
  DEV void issue_scores(float (&s)[BN / 2], bool loaded = true) {
    const auto* const parts = (Matrix<64, PART_COLUMNS>*)&shared.q[q.stage()][group];
    issue_abt(s, parts[0], 0, shared.k[k.stage()]), mma_commit();
    UNROLL for (int part = 1; part < K_PARTS; part++) {
      mma_wait<0>();
      if (loaded) k.release(), k.wait();
      issue_abt<true>(s, parts[part], 0, shared.k[k.stage()]), mma_commit();
    }
  }

  DEV void release_keys(bool last) {
    k.release();
    q.release_if(last);
  }

  DEV Site site(const Tile& tile, int block, int i, float streamed = 0.f) const {
    return tile.origin.site(head(tile, half(i)), query(tile, half(i)), block * BN + own_column(i), streamed);
  }

  DEV MaskBits<BN / 2> mask_bits(const Tile& tile, const Walk& walk, bool wanted) const {
    return {wanted && walk.partial(), p.hooks, [&](int i) { return site(tile, walk.block, i); }};
  }

  DEV void drop_out(float (&s)[BN / 2], const Tile& tile, int block) const {
    DropoutKeys<BN> dropout(
        p.dropout, [&](i64 seed, int r) { return query_key(seed, tile.origin, head(tile, r), query(tile, r)); },
        [&](i64 seed, int column) { return key_key(seed, tile.origin, block * BN + column); });
    UNROLL for (int i = 0; i < BN / 2; i++) s[i] = dropout.keeps(i) ? s[i] : 0.f;
  }

  // `total_of(r)` is for the thread's row `r`, and `unit` is that of its top. If MERGES, it joins the result there.
  template <class TotalOf>
  DEV void write(const Tile& tile, const float (&o)[DV / 2], float unit, TotalOf total_of) const {
    const Span span = tile.outer;
    const int column = first_column(tile);
    const Target& out = p.results.out;
    float factors[2], kept[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const bool inside = query(tile, r) < span.length;
      const u32 index = p.results.index(span, query(tile, r), head(tile, r));
      Total total = total_of(r);
      if (p.sinks) total = total.with_sink(p.sinks[head(tile, r)], unit);
      if (MERGES) total = total.with_earlier(inside ? p.results.stats[index] : float2{}, unit, kept[r]), __syncwarp();
      if (inside && column == 0 && lane() % 4 == 0) p.results.set(index, total.lse, total.top, total.log_sum);
      factors[r] = total.factor * (DROPOUT ? p.dropout.scale : 1.f);
    }
    if (STAGE_OUT && out.item_bytes == 2) {
      return store_staged<FAN>(out, o, factors, shared.out[group], span, row(tile), tile.head);
    }
    UNROLL for (int r = 0; r < 2; r++) {
      if (MERGES) out.blend(kept[r], o, r, factors[r], span, query(tile, r), head(tile, r));
      if (STAGE_OUT) out.store_fp32(o, r, factors[r], span, query(tile, r), head(tile, r));
      if (!MERGES && !STAGE_OUT) out.store(o, r, factors[r], span, query(tile, r), head(tile, r), column);
    }
  }

  // A thread to a row.
  DEV void write_keyless(const Tile& tile) const {
    const int place = threadIdx.x % 128, own = row(tile) + place % HEIGHT, head = tile.head + place / HEIGHT;
    if (MERGES || place >= HEIGHT * FAN || own >= tile.outer.length) return;
    if (cuts_of(tile) > 1) {
      p.cuts.progress[p.cuts.index(tile.outer, own, head) + cut_of(tile)] = {-INF, 0.f};
    } else {
      const float lse = p.sinks ? p.sinks[head] : -INF;
      p.results.out.clear_row(tile.outer, own, head);
      p.results.set(p.results.index(tile.outer, own, head), lse, 0.f, lse);
    }
  }

  // The warpgroups go in turn, so that one's softmax runs under the next one's products.
  DEV void wait_turn() const {
    if (TAKE_TURNS) named_sync(1 + group, 256);
  }
  DEV void pass_turn() const {
    if (TAKE_TURNS) named_arrive(1 + (group + 1) % GROUPS, 256);
  }
};

// Follows the main kernel, if the call has index tensors. It reads them while that kernel's last tiles are running.
// `merge` comes after it, and must leave the spoilt rows alone.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) check(const __grid_constant__ Parameters p) {
  start_next_kernel();
  check_results(p.layout, p.table, p.report, gridDim.x, p.results, [&](Sequences spoilt) {
    const int end = CUT && p.cutting.counts ? min(spoilt.end, p.layout.batch) : 0;
    NO_UNROLL for (int sequence = spoilt.first + lane(); sequence < end; sequence += 32) p.cutting.counts[sequence] = 1;
  });
  wait_for_last_kernel();
}

// A pair of counters for each stream or graph: the launches of one never overlap, and each leaves its pair at zero.
__device__ u32 stream_counters[2 * STREAM_SLOTS];

// Rows that are left over are never loaded, yet they take part in their warp's votes.
DEV void clear_queries(Shared& shared) {
  NO_UNROLL for (u32 i = threadIdx.x; i < sizeof(shared.q) / 16; i += blockDim.x)((uint4*)shared.q)[i] = {};
  fence_async_shared();
}

// Four producer warps schedule tiles, load K, load V, and load Q and a dense bias. GROUPS warpgroups consume.
template <class Consumer>
DEV void take_roles(const Parameters& p) {
  if (HEIGHT * FAN < 64) clear_queries(shared_memory<Shared>());
  Shared& shared = start_block<Shared>(p.plan, p.q, p.k, p.v);
  const int warp = uniform(threadIdx.x / 32);
  wait_for_last_kernel(), start_next_kernel();
  if (p.cutting.idle()) return;
  if (warp < 4) {
    if (GROUPS * BLOCKS > 1) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) schedule(p, shared);
    if (warp == 1) stream_blocks<true>(p, shared.queue, p.k, shared.k, shared.k_barriers);
    if (warp == 2) stream_blocks<false>(p, shared.queue, p.v, shared.v, shared.v_barriers);
    if (warp == 3) load_queries_and_bias(p, shared);
  } else {
    if (GROUPS * BLOCKS > 1) grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, shared, warp / 4 - 1).run();
  }
}
