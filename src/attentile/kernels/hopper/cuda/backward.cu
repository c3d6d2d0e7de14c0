// The backward kernel. A block keeps a tile of BN keys and their dK and dV, and streams blocks of BM queries.
//
// Scores are computed transposed (keys by queries), so P and dS are register operands for dV and dK; only dS goes
// through shared memory, for dQ. A tile sums over the query heads that share its keys, in its fp32 accumulators.
#include "backward_helpers.cuh"
#include "backward_producers.cuh"
#include "backward_warpgroup.cuh"
#if HAS_MASK_HOOK
#include "map_kernels.cuh"
#endif

enum NamedBarrier { TURN = 1, WEIGHTS_WRITTEN, DS_WRITTEN };

class Consumer : Warpgroup {
 public:
  using Warpgroup::Warpgroup;

  template <bool BY_KEYS = SPLIT_KEYS>  // templates, so that only the roles in use are compiled
  DEV void run() {
    if constexpr (BY_KEYS && WIDE_KEYS) {
      shared.queue.for_each([&](const Tile& tile) { own_wide_keys<BY_KEYS>(tile); });
    } else if constexpr (BY_KEYS && TALL) {
      shared.queue.for_each([&](const Tile& tile) { own_keys_tall<BY_KEYS>(tile); });
    } else if constexpr (BY_KEYS) {
      shared.queue.for_each([&](const Tile& tile) { own_keys<BY_KEYS>(tile); });
    } else if (group == 0) {
      shared.queue.for_each([&](const Tile& tile) { own_dv<BY_KEYS>(tile); });
    } else {
      shared.queue.for_each([&](const Tile& tile) { own_dk<BY_KEYS>(tile); });
    }
  }

 private:
  static constexpr int FIRST_DQ_COLUMNS = D > 128 ? 128 : D / 2;
  static_assert(SPLIT_KEYS ? BN == 128 && (BM == 128 || (BM == 64 && D > 64)) : BN == 64 && BM == 64);
  static_assert(!TALL || (!JOINT && STAGE_DQ && D <= 128));

  // Head dims to 128: each warpgroup takes 64 of the keys through all five products. The first leads by two of them,
  // so that one's arithmetic runs under the other's products.
  template <bool>
  DEV void own_keys(const Tile& tile) {
    float dk[D / 2] = {}, dv[DV / 2] = {};
    walk(tile, [&](const Step& step) {
      const int stage = input.stage();
      auto& all_ds = shared.ds[ds_count % 2];
      float s[BM / 2], dp[BM / 2], dq[32];
      u32 weights[BM / 4], ds[BM / 4];
      input.wait();
      const ByQuery lse(shared.lse[stage]);
      if (group == 1) named_sync(TURN, 256);
      issue_abt(s, shared.k, key_offset(), shared.inputs[stage].q), mma_commit();
      issue_abt(dp, shared.v, key_offset(), shared.inputs[stage].d_out), mma_commit();
      if (group == 0) named_arrive(TURN, 256);
      const bool huge = is_huge();

      mma_wait<1>(), pin(s);
      JOINT ? step.mask(s) : step.make_exponents(s, lse, huge);
      const ByQuery delta(shared.delta[stage]);
      if (!JOINT) step.exponentiate(s);

      // This wait passes at once. Without it, ptxas would put the exponentials after the wait for dP.
      if (BM == 64 && !JOINT) pin(s), input.wait();
      pin(s), mma_wait<0>(), pin(dp);
      v.release_if(step.last);
      const auto pack_both = [&] { pack(weights, s), pack(ds, dp); };
      if (JOINT) step.differentiate_jointly<true>(s, dp, shared, stage, huge, pack_both);
      if (!JOINT) step.differentiate(s, dp, delta), pack_both();
      publish_ds(all_ds, ds);
      issue_add_ab(dv, weights, shared.inputs[stage].d_out), mma_commit();

      // dQ is split by rows if the block has two panels of them, and otherwise by columns.
      const int row_panel = BM == 128 ? group : 0, column = BM == 128 ? 0 : 64 * group;
      wait_for_ds();
      issue_atb<false>(dq, all_ds, row_panel, shared.k, column), mma_commit();
      issue_add_ab(dk, ds, shared.inputs[stage].q), mma_commit();

      const Share share = outlet.open(step, row_panel, column);
      mma_wait<1>(), pin(dq);
      k.release_if(step.last);
      outlet.gather(dq, share), outlet.deliver(dq, share, step), outlet.close();
      mma_wait<0>(), pin(dk), pin(dv);
      input.release();
    });
    write(p.dv, dv, 1.f, tile), write(p.dk, dk, p.scale, tile);
  }

  // TALL: the same division, with a fifth fewer operands to read from shared memory for each score. The scores, dP and
  // dQ take turns in the same registers, and dV and dK are issued in parts, to run under the arithmetic for the next.
  template <bool>
  DEV void own_keys_tall(const Tile& tile) {
    float dk[D / 2] = {}, dv[DV / 2] = {};
    walk(tile, [&](const Step& step) {
      const int stage = input.stage();
      const auto& [d_out, q] = shared.inputs[stage];
      float s[BM / 2], dp[BM / 2], dq[D / 2];
      u32 ds[BM / 4];
      TallWeights weights;
      input.wait();
      const ByQuery lse(shared.lse[stage]);
      if (group == 1) named_sync(TURN, 256);
      issue_abt(s, shared.k, key_offset(), q), mma_commit();
      if (group == 0) named_arrive(TURN, 256);
      const bool huge = is_huge();

      mma_wait<0>(), pin(s);
      step.make_exponents(s, lse, huge);
      weights.exponentiate<0, 48>(s), issue_add_part<0, 48>(dv, weights.packed, d_out), mma_commit();
      weights.set_aside(s);
      weights.exponentiate<48, 96>(s), issue_add_part<48, 96>(dv, weights.packed, d_out), mma_commit();
      weights.exponentiate<96, BM>(s), issue_add_part<96, BM>(dv, weights.packed, d_out), mma_commit();

      const PerColumn<BM>::Reader<0> minus_delta(shared.delta[stage]);
      mma_wait<2>();
      UNROLL for (int i = 0; i < BM / 2; i++) dp[i] = minus_delta[i];
      issue_abt<true>(dp, shared.v, key_offset(), d_out), mma_commit();
      outlet.wait_for_others();  // who were reading the last dS

      mma_wait<0>(), pin(dp), pin(dv);
      v.release_if(step.last);
      weights.multiply(dp);
      pack_part<0, 48>(ds, dp), issue_add_part<0, 48>(dk, ds, q), mma_commit();
      pin(dp), pack_part<48, BM>(ds, dp), publish_ds(shared.ds[0], ds);
      issue_add_part<48, BM>(dk, ds, q), mma_commit();

      const Share share = outlet.open(step, group, 0);
      wait_for_ds();
      mma_wait<1>();
      if (!CLEARED) outlet.fetch(dq, share, step);
      issue_atb<!CLEARED>(dq, shared.ds[0], group, shared.k, 0), mma_commit();

      // The first warpgroup's dQ overwrites d_out, which is done with. The second's overwrites q, once both have dK.
      mma_wait<1>(), pin(dk);
      input.release();
      if (group == 1) input.wait_for_others();
      mma_wait<0>(), pin(dq);
      k.release_if(step.last);
      outlet.deliver(dq, share, step), outlet.close();
    });
    outlet.wait_for_others();
    write(p.dv, dv, 1.f, tile), write(p.dk, dk, p.scale, tile);
  }

  // Dims 192/128: the same division, but dK and dV leave no room for the scores and dP at once. So P is packed first,
  // dS is made from that, and dQ goes out in two pieces.
  template <bool>
  DEV void own_wide_keys(const Tile& tile) {
    float dk[D / 2] = {}, dv[DV / 2] = {};
    walk(tile, [&](const Step& step) {
      const int stage = input.stage();
      auto& all_ds = shared.ds[ds_count % 2];
      float s[BM / 2], dp[BM / 2], panel[32], half_panel[16];
      u32 weights[BM / 4], ds[BM / 4];
      input.wait();
      const ByQuery lse(shared.lse[stage]);
      if (group == 1) named_sync(TURN, 256);
      issue_abt(s, shared.k, key_offset(), shared.inputs[stage].q), mma_commit();
      if (group == 0) named_arrive(TURN, 256);
      const bool huge = is_huge();

      mma_wait<0>(), pin(s);
      step.make_exponents(s, lse, huge), step.exponentiate(s);
      pack(weights, s);
      const ByQuery delta(shared.delta[stage]);
      issue_abt(dp, shared.v, key_offset(), shared.inputs[stage].d_out), mma_commit();
      issue_add_ab(dv, weights, shared.inputs[stage].d_out), mma_commit();

      mma_wait<1>(), pin(dp);
      v.release_if(step.last);
      unpack(s, weights), step.differentiate(s, dp, delta);
      pack(ds, dp), publish_ds(all_ds, ds);
      issue_add_ab(dk, ds, shared.inputs[stage].q), mma_commit();
      wait_for_ds();
      mma_wait<0>(), pin(dv), pin(dk);
      input.release();

      issue_atb<false>(panel, all_ds, 0, shared.k, 64 * group), mma_commit();
      const Share share = outlet.open(step, 0, 64 * group), rest = share.from(128 + 32 * group);
      mma_wait<0>(), pin(panel);
      outlet.gather(panel, share), outlet.deliver(panel, share, step);
      issue_atb<false>(half_panel, all_ds, 0, shared.k, rest.column), mma_commit();
      mma_wait<0>(), pin(half_panel);
      k.release_if(step.last);
      outlet.gather(half_panel, rest), outlet.deliver(half_panel, rest, step), outlet.close();
    });
    write(p.dv, dv, 1.f, tile), write(p.dk, dk, p.scale, tile);
  }

  // Other wide heads: dK and dV of 64 keys each fill a warpgroup's registers. The first computes P, dV and the first
  // panels of dQ. It hands over P, or if JOINT the masked scores...
  template <bool>
  DEV void own_dv(const Tile& tile) {
    float dv[DV / 2] = {};
    walk(tile, [&](const Step& step) {
      const int stage = input.stage();
      float s[BM / 2], no_dp[BM / 2] = {}, dq[FIRST_DQ_COLUMNS / 2];
      u32 weights[BM / 4];
      const auto hand_over = [&] {
        UNROLL for (int j = 0; j < BM / 8; j++) shared.weights[128 * j + threadIdx.x % 128] = vector(s, j);
        named_arrive(WEIGHTS_WRITTEN, 256);
      };
      input.wait();
      const ByQuery lse(shared.lse[stage]);
      issue_abt(s, shared.k, 0, shared.inputs[stage].q), mma_commit();
      const bool huge = is_huge();

      mma_wait<0>(), pin(s);
      v.release_if(step.last);
      const auto pack_p = [&] { pack(weights, s); };
      if (JOINT) step.mask(s), hand_over(), step.differentiate_jointly<false>(s, no_dp, shared, stage, huge, pack_p);
      if (!JOINT) step.make_exponents(s, lse, huge), step.exponentiate(s), pack_p();
      issue_add_ab(dv, weights, shared.inputs[stage].d_out), mma_commit();
      if (!JOINT) hand_over();

      mma_wait<0>(), pin(dv);
      input.release();
      share_dq<true>(dq, step, 0);
    });
    write(p.dv, dv, 1.f, tile);
  }

  // ...and the second computes dS, dK and the rest of dQ.
  template <bool>
  DEV void own_dk(const Tile& tile) {
    float dk[D / 2] = {};
    walk(tile, [&](const Step& step) {
      const int stage = input.stage();
      float s[BM / 2], dp[BM / 2], dq[(D - FIRST_DQ_COLUMNS) / 2];
      u32 ds[BM / 4];
      input.wait();
      const ByQuery delta(shared.delta[stage]);
      issue_abt(dp, shared.v, 0, shared.inputs[stage].d_out), mma_commit();

      mma_wait<0>(), pin(dp);
      v.release_if(step.last);
      named_sync(WEIGHTS_WRITTEN, 256);
      UNROLL for (int j = 0; j < BM / 8; j++)((float4*)s)[j] = shared.weights[128 * j + threadIdx.x % 128];
      const auto pack_ds = [&] { pack(ds, dp); };
      if (JOINT) step.differentiate_jointly<true>(s, dp, shared, stage, is_huge(), pack_ds);
      if (!JOINT) step.differentiate(s, dp, delta), pack_ds();
      shared.ds[0].write(ds), fence_async_shared();
      issue_add_ab(dk, ds, shared.inputs[stage].q), mma_commit();
      named_sync(DS_WRITTEN, 256);

      mma_wait<0>(), pin(dk);
      input.release();
      share_dq<false>(dq, step, FIRST_DQ_COLUMNS);
    });
    write(p.dk, dk, p.scale, tile);
  }

  template <bool AWAITS_DS, int C>
  DEV void share_dq(float (&dq)[C], const Step& step, int column) {
    const Share share = outlet.open(step, 0, column);
    clear(dq), outlet.gather(dq, share);
    if (AWAITS_DS) named_sync(DS_WRITTEN, 256);
    issue_atb<true>(dq, shared.ds[0], 0, shared.k, column), mma_commit();
    mma_wait<0>(), pin(dq);
    k.release_if(step.last);
    outlet.deliver(dq, share, step), outlet.close();
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) backward(const __grid_constant__ Parameters p) {
  Shared& shared = start_block<Shared>(p.plan, p.q, p.k, p.v, p.d_out);
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) schedule_and_load_keys(p, shared);
    if (warp == 1) stream_queries(p, shared);
    if (warp == 3) clear_unused_rows(p);
    if (warp >= 2) CLEARED ? add_dq(p, shared, warp - 2) : sum_dq(p, shared, warp - 2);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, shared, warp / 4 - 1).run();
  }
}
