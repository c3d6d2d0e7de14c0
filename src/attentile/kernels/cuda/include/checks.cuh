// Finds bad values in a call's index tensors, reports them to the host, and makes the rows concerned NaN.
//
// The main kernels clamp what they read, so they stay inside the tensors. Their results for such a sequence are
// overwritten afterwards, which keeps the check out of their loops.
#pragma once
#include "tensors.cuh"

// In the order of `layout_code` in front/faults.py. The first three are the queries'; the keys' follow them.
enum Fault { BAD_OFFSETS, BAD_SKIPS, BAD_LENGTHS, OF_KEYS, BAD_POSITIONS = 6, BAD_PAGES, BAD_LIST, NO_FAULT };

// See front/faults.py.
struct Report {
  volatile i64* mailbox;  // null if there are no index tensors to check
  i64 code;               // of the first Fault

  DEV void send(int fault, int sequence) const { *mailbox = code + ((i64)fault << 32) + sequence; }
};

// Sequences `first` to `end`. An `end` past the batch also takes in the rows after the last sequence.
struct Sequences {
  int first, end;

  // Calls `visit(span)` for the rows that they own on one side.
  template <class Visit>
  DEV void for_each_span(const Side& side, int batch, Visit visit) const {
    if (side.offsets) {
      const int start = first ? side.offset(first) : 0, stop = end > batch ? side.rows : side.offset(end);
      return visit(Span{0, start, max(stop - start, 0)});
    }
    NO_UNROLL for (int entry = first; entry < min(end, batch); entry++) visit(Span{entry, 0, side.rows});
  }
};

DEV int side_fault(const Side& side, int sequence, int first_fault) {
  const i64 start = side.offsets ? side.offsets.wide(sequence) : 0;
  const i64 end = side.offsets ? side.offsets.wide(sequence + 1) : side.rows;
  const i64 skip = side.skips ? side.skips.wide(sequence) : 0, length = side.lengths ? side.lengths.wide(sequence) : 0;
  if (start < 0 || end < start || end > side.rows || (sequence == 0 && start != 0)) return first_fault + BAD_OFFSETS;
  if (skip < 0 || skip > end - start) return first_fault + BAD_SKIPS;
  return length < 0 || length > end - start - skip ? first_fault + BAD_LENGTHS : NO_FAULT;
}

DEV int sequence_fault(const Layout& layout, bool paged, int sequence) {
  const int fault = min(side_fault(layout.queries, sequence, 0), side_fault(layout.keys, sequence, OF_KEYS));
  if (!paged || !layout.keys.positions) return fault;
  const i64 evicted = layout.keys.positions.wide(sequence), room = MAX_POSITION - layout.keys.lengths[sequence];
  return min(fault, evicted < 0 || evicted > room ? BAD_POSITIONS : NO_FAULT);
}

// A bad sequence spoils its own rows alone, unless its offsets go back. Later sequences then share rows and scratch
// with earlier ones, so all are spoilt from the first that reaches past the place gone back to.
DEV Sequences spoilt_by(const Layout& layout, int sequence) {
  Sequences spoilt = {sequence, sequence + 1};
  const auto include = [&](const Side& side) {
    if (!side.offsets || side.offset(sequence + 1) >= side.offset(sequence)) return;
    int first = 0;
    NO_UNROLL while (first < sequence && side.offset(first + 1) <= side.offset(sequence + 1)) first++;
    spoilt = {min(spoilt.first, first), layout.batch + 1};
  };
  include(layout.queries), include(layout.keys);
  return spoilt;
}

constexpr int PAGES_AT_ONCE = 512;  // to a warp

// How many pages a sequence uses. None if its length is bad, which is a fault of its own.
DEV int pages_in_use(const Layout& layout, const PageTable& table, int sequence) {
  const u64 length = layout.keys.lengths.wide(sequence);
  return length <= layout.keys.rows ? ((u32)length + table.slots - 1) / table.slots : 0;
}

// Whether a page lies outside the pool, among PAGES_AT_ONCE from `first` and before `end`. Run by a whole warp.
DEV bool has_bad_page(const PageTable& table, int sequence, int first, int end) {
  Index words = table.row(sequence);
  bool bad = false;
  NO_UNROLL for (int word = 0; 4 * word < words.item_bytes; word++, words.data += 4) {
    u32 most = 0;
    UNROLL for (int i = 0; i < PAGES_AT_ONCE; i += 32) {
      most = max(most, first + i + lane() < end ? (u32)words[first + i + lane()] : 0);
    }
    bad |= most >= (word ? 1 : table.pages);  // an int64's high word must be 0
  }
  return uniform(bad);
}

// Calls `visit(fault, sequence)` with the whole warp, for each fault in the share of warp number `warp` of `warps`.
template <class Visit>
DEV void for_each_fault(const Layout& layout, const PageTable& table, u32 warp, u32 warps, Visit visit) {
  NO_UNROLL for (u32 base = 32 * (warps - 1 - warp); base < layout.batch; base += 32 * warps) {
    const bool inside = base + lane() < layout.batch;
    const int fault = inside ? sequence_fault(layout, bool(table.numbers), base + lane()) : NO_FAULT;
    NO_UNROLL for (u32 bad = __ballot_sync(WARP, fault != NO_FAULT); bad; bad &= bad - 1) {
      visit(__shfl_sync(WARP, fault, __ffs(bad) - 1), base + __ffs(bad) - 1);
    }
  }
  if (!table.numbers) return;
  // A sequence's pages are dealt to the warps in turn. A prime step between sequences spreads the short ones evenly.
  NO_UNROLL for (u32 base = 0; base < layout.batch; base += 32) {
    const int own_end = base + lane() < layout.batch ? pages_in_use(layout, table, base + lane()) : 0;
    const int own_first = (warp + 997 * (base + lane()) % warps) % warps * PAGES_AT_ONCE;
    NO_UNROLL for (u32 left = __ballot_sync(WARP, own_first < own_end); left; left &= left - 1) {
      const int owner = __ffs(left) - 1, end = __shfl_sync(WARP, own_end, owner);
      NO_UNROLL for (int first = __shfl_sync(WARP, own_first, owner); first < end; first += warps * PAGES_AT_ONCE) {
        if (has_bad_page(table, base + owner, first, end)) visit(BAD_PAGES, base + owner);
      }
    }
  }
}

// Reports the faults, and calls `spoil(sequences)` with the whole warp for each. Run by the first `blocks` blocks.
template <class Spoil>
DEV void check_layout(const Layout& layout, const PageTable& table, const Report& report, u32 blocks, Spoil spoil) {
  const u32 warps = blockDim.x / 32;
  for_each_fault(layout, table, blockIdx.x * warps + threadIdx.x / 32, blocks * warps, [&](int fault, int sequence) {
    if (lane() == 0) report.send(fault, sequence);
    spoil(spoilt_by(layout, sequence));
  });
}

// It also calls `also(sequences)` for those that it spoils.
template <class Also>
DEV void check_results(const Layout& layout, const PageTable& table, const Report& report, u32 blocks,
                       const Results& results, Also also) {
  check_layout(layout, table, report, blocks, [&](Sequences spoilt) {
    wait_for_last_kernel();
    spoilt.for_each_span(layout.queries, layout.batch, [&](Span rows) { results.fill(rows, true); });
    also(spoilt);
  });
}
DEV void check_results(const Layout& layout, const PageTable& table, const Report& report, u32 blocks,
                       const Results& results) {
  check_results(layout, table, report, blocks, results, [](Sequences) {});
}

DEV void check_gradients(const Layout& layout, const Report& report, const Target& dq, const Target& dk,
                         const Target& dv) {
  check_layout(layout, PageTable{}, report, gridDim.x, [&](Sequences spoilt) {
    spoilt.for_each_span(layout.queries, layout.batch, [&](Span rows) { dq.fill(rows, true); });
    spoilt.for_each_span(layout.keys, layout.batch, [&](Span rows) { dk.fill(rows, true), dv.fill(rows, true); });
  });
}
