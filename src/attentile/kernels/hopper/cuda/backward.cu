// The backward kernel. A block keeps a tile of BN keys and their dK and dV, and streams blocks of BM queries.
//
// Scores are computed transposed (keys by queries), so P and dS are register operands for dV and dK; only dS goes
// through shared memory, for dQ. A tile sums over the query heads that share its keys, in its fp32 accumulators.
// Each of the GROUPS warpgroups has 64 of the keys.
#include "backward_helpers.cuh"
#include "backward_producers.cuh"
#include "backward_warpgroup.cuh"
#if HAS_MASK_HOOK
#include "map_kernels.cuh"
#endif

class Consumer : Warpgroup {
 public:
  using Warpgroup::Warpgroup;

  template <bool DK = WITH_DK>  // templates, so that only the one in use is compiled
  DEV void run() {
    if constexpr (!DK) {
      shared.queue.for_each([&](const Tile& tile) { dv_alone<DK>(tile); });
    } else if constexpr (DK && !WITH_DV) {
      shared.queue.for_each([&](const Tile& tile) { all_but_dv<DK>(tile); });
    } else if constexpr (DK && WIDE_KEYS) {
      shared.queue.for_each([&](const Tile& tile) { own_wide_keys<DK>(tile); });
    } else if constexpr (DK && TALL) {
      shared.queue.for_each([&](const Tile& tile) { own_keys_tall<DK>(tile); });
    } else if constexpr (DK) {
      shared.queue.for_each([&](const Tile& tile) { own_keys<DK>(tile); });
    }
  }

 private:
  static_assert(GROUPS == 2 ? BM == 128 || (BM == 64 && D > 64) : BM == 64 && D <= 128 && !CLEARED);
  static_assert(!TALL || (!JOINT && STAGE_DQ && D <= 128));

  // Head dims to 128: a warpgroup takes its keys through all five products. The first leads by two of them, so that
  // one's arithmetic runs under the other's products. A lone one leaves that to a second thread block.
  template <bool>
  DEV void own_keys(const Tile& tile) {
    constexpr bool LONG_LEAD = BM == 128 && !JOINT;  // the second starts once those two have ended
    float dk[D / 2] = {}, dv[DV / 2] = {};
    walk(tile, [&](const Step& step) {
      const int stage = input.stage();
      auto& all_ds = next_ds();
      float s[BM / 2], dp[BM / 2], dq[32];
      u32 weights[BM / 4], ds[BM / 4];
      input.wait();
      const ByQuery lse(shared.lse[stage]);
      wait_turn();
      issue_abt(s, shared.k, key_offset(), shared.inputs[stage].q), mma_commit();
      issue_abt(dp, shared.v[0], key_offset(), shared.inputs[stage].d_out), mma_commit();
      if (!LONG_LEAD) pass_turn();
      const bool huge = is_huge();

      mma_wait<1>(), pin(s);
      JOINT ? step.mask(s) : step.make_exponents(s, lse, huge);
      const ByQuery delta(shared.delta[stage]);
      if (!JOINT) step.exponentiate(s);

      // This wait passes at once. Without it, ptxas would put the exponentials after the wait for dP.
      if (BM == 64 && !JOINT) pin(s), input.wait();
      pin(s), mma_wait<0>(), pin(dp);
      if (LONG_LEAD) pass_turn();
      v.release_if(step.last);
      const auto pack_both = [&] { pack(weights, s), pack(ds, dp); };
      if (JOINT) step.differentiate_jointly<true>(s, dp, shared, stage, huge, pack_both);
      if (!JOINT) step.differentiate(s, dp, delta), pack_both();
      if (GROUPS == 1) outlet.wait_for_others();  // who were reading the last dS
      publish_ds(all_ds, ds);
      issue_add_ab(dv, weights, shared.inputs[stage].d_out), mma_commit();
      if (GROUPS == 1) return finish_alone(dk, dv, ds, step);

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
    if (GROUPS == 1) outlet.wait_for_others();
    write(p.dv, dv, 1.f, tile), write(p.dk, dk, p.scale, tile);
  }

  // A lone warpgroup has all of dQ's columns, for which it has registers only once dK and dV are done.
  DEV void finish_alone(float (&dk)[D / 2], float (&dv)[DV / 2], u32 (&ds)[BM / 4], const Step& step) {
    float dq[D / 2];
    issue_add_ab(dk, ds, shared.inputs[input.stage()].q), mma_commit();
    wait_for_ds();
    mma_wait<0>(), pin(dk), pin(dv);
    input.release();
    issue_atb<false>(dq, shared.ds[0], 0, shared.k, 0), mma_commit();
    const Share share = outlet.open(step, 0, 0);
    mma_wait<0>(), pin(dq);
    k.release_if(step.last);
    outlet.gather(dq, share), outlet.deliver(dq, share, step), outlet.close();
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
      const PerColumn<BM>::Shuffler lse(shared.lse[stage]);
      wait_turn();
      issue_abt(s, shared.k, key_offset(), q), mma_commit();
      pass_turn();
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
      issue_abt<true>(dp, shared.v[0], key_offset(), d_out), mma_commit();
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
  // and dS is made from that.
  template <bool ON>
  DEV void own_wide_keys(const Tile& tile) {
    float dk[D / 2] = {}, dv[DV / 2] = {};
    walk(tile, [&](const Step& step) {
      const int stage = input.stage();
      auto& all_ds = next_ds();
      float s[BM / 2], dp[BM / 2];
      u32 weights[BM / 4], ds[BM / 4];
      input.wait();
      const ByQuery lse(shared.lse[stage]);
      wait_turn();
      issue_abt(s, shared.k, key_offset(), shared.inputs[stage].q), mma_commit();
      pass_turn();
      const bool huge = is_huge();

      mma_wait<0>(), pin(s);
      step.make_exponents(s, lse, huge), step.exponentiate(s);
      pack(weights, s);
      const ByQuery delta(shared.delta[stage]);
      issue_abt(dp, shared.v[0], key_offset(), shared.inputs[stage].d_out), mma_commit();
      issue_add_ab(dv, weights, shared.inputs[stage].d_out), mma_commit();

      mma_wait<1>(), pin(dp);
      v.release_if(step.last);
      unpack(s, weights), step.differentiate(s, dp, delta);
      pack(ds, dp), publish_ds(all_ds, ds);
      issue_add_ab(dk, ds, shared.inputs[stage].q), mma_commit();
      wait_for_ds();
      mma_wait<0>(), pin(dv), pin(dk);
      input.release();
      share_wide_dq<ON>(all_ds, step);
    });
    write(p.dv, dv, 1.f, tile), write(p.dk, dk, p.scale, tile);
  }

  // Other heads over 128: either of dK and dV fills the registers, so each has a kernel. That computes the scores
  // twice, but a tile of half the keys would move twice the bytes through L2, which is then the limit.
  //
  // As in the forward, a step issues its own scores and the last step's share of dV. The first one's share is of zeros.
  template <bool>
  DEV void dv_alone(const Tile& tile) {
    float dv[DV / 2] = {};
    u32 weights[BM / 4] = {};
    Pipe<STAGES> owed(shared.d_out_barriers[0], input.count);
    const auto issue_dv = [&] {
      owed.wait(), issue_add_ab(dv, weights, shared.inputs[owed.stage()].d_out), mma_commit();
    };
    walk(tile, [&](const Step& step) {
      const int stage = input.stage();
      float s[BM / 2], no_dp[BM / 2] = {};
      input.wait();
      const ByQuery lse(shared.lse[stage]);
      issue_abt(s, shared.k, key_offset(), shared.inputs[stage].q), mma_commit();
      issue_dv();
      const bool huge = is_huge();

      mma_wait<1>(), pin(s);
      k.release_if(step.last);
      if (JOINT) step.mask(s), step.differentiate_jointly<false>(s, no_dp, shared, stage, huge, [] {});
      if (!JOINT) step.make_exponents(s, lse, huge), step.exponentiate(s);
      const bool behind = owed.count != input.count;
      __syncwarp(), input.release();

      pin(s), mma_wait<0>(), pin(dv);
      if (behind) owed.release();
      pack(weights, s);
    });
    if (uniform(tile.end) > 0) issue_dv(), mma_wait<0>(), pin(dv), owed.release();
    write(p.dv, dv, 1.f, tile);
  }

  // K and V leave room for one stage. So dP comes first and dQ last, while q and then d_out are being loaded again.
  template <bool ON>
  DEV void all_but_dv(const Tile& tile) {
    float dk[D / 2] = {};
    walk(tile, [&](const Step& step) {
      const auto& [d_out, q] = shared.inputs[0];
      auto& all_ds = next_ds();
      float s[BM / 2], dp[BM / 2];
      u32 ds[BM / 4];
      Pipe<STAGES> early(shared.d_out_barriers[0], input.count);
      early.wait();
      wait_turn();
      issue_abt(dp, shared.v[0], key_offset(), d_out), mma_commit();
      pass_turn();
      input.wait();
      const ByQuery lse(shared.lse[0]);
      issue_abt(s, shared.k, key_offset(), q), mma_commit();
      const bool huge = is_huge();

      mma_wait<1>(), pin(dp);
      early.release(), v.release_if(step.last);
      mma_wait<0>(), pin(s);
      const auto pack_ds = [&] { pack(ds, dp); };
      if (JOINT) step.mask(s), step.differentiate_jointly<true>(s, dp, shared, 0, huge, pack_ds);
      if (!JOINT) step.make_exponents(s, lse, huge), step.exponentiate(s);
      if (!JOINT) step.differentiate(s, dp, ByQuery(shared.delta[0])), pack_ds();
      publish_ds(all_ds, ds);
      issue_add_ab(dk, ds, q), mma_commit();
      mma_wait<0>(), pin(dk);
      input.release();
      wait_for_ds();
      share_wide_dq<ON>(all_ds, step);
    });
    write(p.dk, dk, p.scale, tile);
  }

  // A warpgroup's share of dQ goes out in two pieces: one of the first two panels, and half of the other columns.
  template <bool, int REST = D / 2 - 64>
  DEV void share_wide_dq(const Matrix<BN, BM>& all_ds, const Step& step) {
    float panel[32], rest[REST / 2];
    issue_atb<false>(panel, all_ds, 0, shared.k, 64 * group), mma_commit();
    const Share share = outlet.open(step, 0, 64 * group), of_rest = share.from(128 + REST * group);
    mma_wait<0>(), pin(panel);
    outlet.gather(panel, share), outlet.deliver(panel, share, step);
    issue_atb<false>(rest, all_ds, 0, shared.k, of_rest.column), mma_commit();
    mma_wait<0>(), pin(rest);
    k.release_if(step.last);
    outlet.gather(rest, of_rest), outlet.deliver(rest, of_rest, step), outlet.close();
  }
};

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), BLOCKS)
    backward(const __grid_constant__ Parameters p) {
  Shared& shared = start_block<Shared>(p.plan, p.q, p.k, p.v, p.d_out);
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) schedule_and_load_keys(p, shared);
    if (warp == 1) stream_queries(p, shared);
    if (warp == 2 && !WITH_DK) stream_d_out(p, shared);
    if (warp == 3 && WITH_DK) clear_unused_rows(p);
    if (warp >= 2 && WITH_DK) CLEARED ? add_dq(p, shared, warp - 2) : sum_dq(p, shared, warp - 2);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, shared, GROUPS == 1 ? 0 : warp / 4 - 1).run();
  }
}
