// What a consumer of the backward does around its products, whichever of them it has.
#pragma once
#include "backward_dq.cuh"

class Warpgroup {
 public:
  DEV Warpgroup(const Parameters& p, Shared& shared, int group)
      : p(p),
        shared(shared),
        group(group),
        k(shared.k_barriers),
        v(shared.v_barriers),
        input(shared.step_barriers),
        outlet(shared) {}

 protected:
  const Parameters& p;
  Shared& shared;
  const int group;
  Pipe<1> k, v;
  Pipe<STAGES> input;
  DqOutlet outlet;
  u32 ds_count = 0;

  DEV int key_offset() const { return 64 * group; }
  DEV Matrix<BN, BM>& next_ds() const { return shared.ds[ds_count % DS_STAGES]; }

  // The second warpgroup starts a step's products after the first.
  DEV void wait_turn() const {
    if (GROUPS == 2 && group == 1) named_sync(1, 256);
  }
  DEV void pass_turn() const {
    if (GROUPS == 2 && group == 0) named_arrive(1, 256);
  }

  DEV bool is_huge() const { return uniform(shared.huge[input.stage()]); }

  template <class Body>
  DEV void walk(const Tile& tile, Body body) {
    if (uniform(tile.end) == 0) return;
    const int key = uniform(tile.row) + key_offset();
    Blocks whole = interior<BM>(tile, key, 0);
    if (uniform(key + 64 > tile.outer.length)) whole.end = 0;
    k.wait();
    if (WITH_DK) v.wait();
    for_each_step(p, tile, [&](const Walk& walk, int block, int head, bool last) {
      body(Step(p, tile, key, block, head, last, !whole.contains(block), walk.partial()));
    });
    k.advance(), v.count = k.count;
  }

  template <int C>
  DEV void write(const Target& target, const float (&x)[C], float factor, const Tile& tile) const {
    if (target.item_bytes == 2) {
      // Both warpgroups are done with the next step's dS, and each warp takes the rows that it will write then.
      auto& stage = ((Matrix<64, 64>*)&next_ds())[group];
      return store_staged(target, x, {factor, factor}, stage, tile.outer, tile.row + key_offset(), tile.part);
    }
    UNROLL for (int r = 0; r < 2; r++) {
      write_gradient(target, p.adds_dk, x, r, factor, tile.outer, tile.row + key_offset() + own_row(r), tile.part);
    }
  }

  // dQ needs the dS of both warpgroups' keys.
  DEV void publish_ds(Matrix<BN, BM>& all_ds, const u32 (&ds)[BM / 4]) {
    all_ds.write(ds, key_offset());
    __syncwarp(), barrier_arrive_if(address(&shared.ds_written), lane() == 0);
  }
  DEV void wait_for_ds() { barrier_wait(address(&shared.ds_written), ds_count++ % 2), fence_async_shared(); }
};
