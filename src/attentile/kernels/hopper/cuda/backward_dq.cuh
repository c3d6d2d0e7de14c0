// How a step's share of dQ reaches the DqSum: the two warps that draw tickets, and the consumers' side.
// With STAGE_DQ the share travels through shared memory and the copy engine; otherwise the consumers deliver it.
#pragma once
#include "backward_scores.cuh"

// TALL: lets the stage be loaded again, once the copy engine has read the share from it. Run by one lane.
DEV void return_stage(Shared& shared, int slot) {
  if (TALL) bulk_wait_read(), barrier_arrive_if(address(&shared.dq_sent[slot]), true);
}

// Without a ticket, the stage is free as soon as it has been read.
DEV void add_share(Shared& shared, Pipe<2>& pipe, float4* sum, int slot, u32 bytes) {
  const Pipe<2> published = pipe;
  pipe.publish(), published.wait_released();
  if (!STAGE_DQ || lane() != 0) return;
  fence_async_shared(), bulk_add(sum, address(shared.dq_stage(slot)), bytes);
  TALL ? return_stage(shared, slot) : bulk_wait_read();
}

// Sees a step's share into the sum. That takes several trips to L2, so two warps take the steps in turn.
//
// No wait can close a circle. A share waits only for earlier tickets, and a block draws its tickets in the order of
// its steps. An ordered share waits for tiles that were claimed before its own, and so are already running.
DEV void sum_dq(const Parameters& p, Shared& shared, int slot) {
  Pipe<2> pipe(shared.dq_barriers);
  shared.dq_tasks.for_each([&](const DqTask& task) {
    if (pipe.stage() != slot) return pipe.wait(), pipe.advance();
    const u32 index = uniform(task.index), bytes = uniform(task.bytes), stage = address(shared.dq_stage(slot));
    if (uniform(p.dq_sum.is_crowd(task.count))) {
      if (lane() == 0) shared.tickets[slot] = {false, false};
      return add_share(shared, pipe, p.dq_sum.at(index), slot, bytes);
    }
    u64* const semaphore = p.dq_sum.semaphores + index;
    const u64 seen = !p.dq_sum.ordered && lane() == 0 ? fetch_add_acquire(semaphore, 1) : 0;
    const u32 number = uniform(p.dq_sum.ordered ? task.rank : (u32)seen);
    const Ticket ticket = {number == 0, uniform(number == task.count - 1)};
    const u32 due = p.dq_sum.ordered || ticket.last ? number : !ticket.first;  // shares that must come first
    const bool early = seen >> 32 < due;
    const auto wait_turn = [&] {
      while (early && load_acquire(semaphore) >> 32 < due) continue;
      if (STAGE_DQ) fence_async_global();
    };
    const bool sends = STAGE_DQ && !ticket.last, fetches = STAGE_DQ && !TALL && ticket.last && !ticket.first;

    if (lane() == 0) {
      if (!sends) wait_turn();
      shared.tickets[slot] = ticket;
    }
    const Pipe<2> published = pipe;
    if (fetches) pipe.fill(bytes, [&](u32 barrier) { bulk_load(stage, p.dq_sum.at(index), bytes, barrier); });
    if (!fetches) pipe.publish();
    published.wait_released();
    if (lane() != 0) return;
    if (sends) {
      fence_async_shared();  // on behalf of the consumers, whom it would hold up
      wait_turn();
      ticket.first ? bulk_store(p.dq_sum.at(index), stage, bytes) : bulk_add(p.dq_sum.at(index), stage, bytes);
    }
    return_stage(shared, slot);
    if (sends) bulk_wait_written(), fence_async_global();
    add_release(semaphore, 1ull << 32);
  });
}

// The same for a CLEARED sum.
DEV void add_dq(const Parameters& p, Shared& shared, int slot) {
  Pipe<2> pipe(shared.dq_barriers);
  shared.dq_tasks.for_each([&](const DqTask& task) {
    if (!STAGE_DQ || pipe.stage() != slot) return pipe.advance();
    add_share(shared, pipe, p.dq_sum.at(uniform(task.index)), slot, uniform(task.bytes));
  });
}

// A warpgroup's part of a step's share, which starts at this panel of rows and this column.
struct Share {
  Ticket ticket;
  int row_panel, column;
  float4* sum;    // this thread's place in the stage or in the DqSum
  int fragments;  // how many of 8 columns it has there

  DEV Share from(int other) const {
    const int shift = (other - column) / 8;
    return {ticket, row_panel, other, sum + 32 * shift, fragments - shift};
  }
};

class DqOutlet {
 public:
  DEV explicit DqOutlet(Shared& shared) : shared(shared), pipe(shared.dq_barriers) {}

  DEV Share open(const Step& step, int row_panel, int column) const {
    const DqSum& sum = step.p.dq_sum;
    const int warp_tile = 4 * row_panel + warp_in_group();
    float4* const start = STAGE_DQ ? shared.dq_stage(pipe.stage())
                                   : sum.at(shared.warp_tile_index(sum, step.tile, step.block, step.head));
    const bool inside = STAGE_DQ || uniform(step.block * BM + 16 * warp_tile < step.tile.inner.length);
    if ((STAGE_DQ && !TALL) || !CLEARED) pipe.wait();
    const Ticket ticket = shared.tickets[pipe.stage()];
    return {{!CLEARED && uniform(ticket.first), !CLEARED && uniform(ticket.last)},
            row_panel,
            column,
            start + warp_tile * sum.warp_tile_vectors() + column / 8 * 32 + lane(),
            (inside ? sum.fragments : 0) - column / 8};
  }

  // The last ticket takes in the others' sum, after the product.
  template <int C>
  DEV static void gather(float (&dq)[C], const Share& share) {
    if (!share.ticket.last || share.ticket.first) return;
    for_each_vector<C>(share, [&](int j, float4* sum) {
      const float4 x = STAGE_DQ ? *sum : __ldcg(sum);
      UNROLL for (int i = 0; i < 4; i++) dq[4 * j + i] += (&x.x)[i];
    });
  }

  // TALL: likewise, but as the product's start, and straight from L2. The other tickets start from zero.
  template <int C>
  DEV void fetch(float (&dq)[C], const Share& share, const Step& step) const {
    clear(dq);
    if (!share.ticket.last || share.ticket.first) return;
    const DqSum& sum = step.p.dq_sum;
    const int warp_tile = unhoisted(4 * share.row_panel + warp_in_group());
    const float4* const from =
        sum.at(shared.warp_tile_index(sum, step.tile, step.block, step.head) + warp_tile) + lane();
    const int fragments = step.block * BM + 16 * warp_tile < step.tile.inner.length ? sum.fragments : 0;
    UNROLL for (int j = 0; j < C / 4; j++) {
      if (j < fragments) ((float4*)dq)[j] = __ldcg(from + 32 * j);
    }
  }

  // Waits until every warp has closed the last share.
  DEV void wait_for_others() const { pipe.wait_for_others(); }

  template <int C>
  DEV static void deliver(const float (&dq)[C], const Share& share, const Step& step) {
    if (share.ticket.last) {
      UNROLL for (int r = 0; r < 2; r++) {
        const int row = step.block * BM + 64 * share.row_panel + own_row(r);
        write_gradient(step.p.dq, step.p.adds_dq, dq, r, step.p.scale, step.tile.inner, row, step.head, share.column);
      }
    } else if (STAGE_DQ || share.ticket.first) {
      for_each_vector<C>(share, [&](int j, float4* sum) { *sum = vector(dq, j); });
    } else {
      for_each_vector<C>(share, [&](int j, float4* sum) { add_vector(sum, vector(dq, j)); });
    }
  }

  DEV void close() {
    if (STAGE_DQ || !CLEARED) __syncwarp(), pipe.release();
  }

 private:
  Shared& shared;
  Pipe<2> pipe;

  template <int C, class Visit>
  DEV static void for_each_vector(const Share& share, Visit visit) {
    if (!STAGE_DQ && share.fragments <= 0) return;
    UNROLL for (int j = 0; j < C / 4; j++) {
      if (UNCLIPPED || j < share.fragments) visit(j, share.sum + 32 * j);
    }
  }
};
