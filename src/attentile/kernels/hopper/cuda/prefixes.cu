// Finds the groups of neighbouring sequences that begin with the same pages. The forward kernel then takes each group
// as one sequence, of all its queries over the prefix, and the decode kernel adds the rest.
#include "layout.cuh"

struct Parameters {
  Layout layout;
  PageTable table;
  int few;      // only the decode kernel's sequences, with up to this many queries, join a group
  int* common;  // the keys that each sequence shares with the one before it
  // The forward's layout, in which a group's first sequence has all of its queries, and any other has none.
  int *offsets, *query_lengths, *key_lengths;
  int* skipped;  // each sequence's blocks that the forward takes
  int* any;      // whether there is a group
};

constexpr int LEAST_PREFIX = 2 * BN;

// Among the queries of all sequences.
DEV int first_row(const Layout& layout, int sequence) {
  return layout.queries.offsets ? layout.queries.offset(sequence) : sequence * layout.queries.rows;
}

// How many of its first keys a sequence can leave to a group: those that all of its queries see.
DEV int shareable(const Parameters& p, int sequence) {
  const int queries = p.layout.queries.used(sequence).length, keys = p.layout.keys.used(sequence).length;
  return queries == 0 || queries > p.few ? 0 : clamp(keys - queries + 1 + p.layout.upper, 0, keys);
}

// How many of their first `pages` pages a sequence and the one before it have in common. Run by a whole warp.
DEV int common_pages(const PageTable& table, int sequence, int pages) {
  constexpr int AT_ONCE = 512;
  const Index own = table.row(sequence), before = table.row(sequence - 1);
  NO_UNROLL for (int base = 0; base < pages; base += AT_ONCE) {
    int first_other = pages;
    UNROLL for (int i = AT_ONCE - 32; i >= 0; i -= 32) {
      const int place = min(base + i + lane(), pages - 1);
      first_other = own[place] == before[place] ? first_other : place;
    }
    if ((first_other = warp_min(first_other)) < pages) return first_other;
  }
  return pages;
}

// A warp to each sequence, and one more. It also lays the sequence out as one that is in no group.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS, 1) compare(const __grid_constant__ Parameters p) {
  wait_for_last_kernel(), start_next_kernel();
  const int sequence = blockIdx.x * (HELPER_THREADS / 32) + threadIdx.x / 32;
  if (sequence > p.layout.batch) return;
  const bool inside = sequence < p.layout.batch;
  int keys = sequence > 0 && inside ? min(shareable(p, sequence - 1), shareable(p, sequence)) : 0;
  keys = min(keys, common_pages(p.table, sequence, ceil_div(keys, p.table.slots)) * p.table.slots) / BN * BN;
  if (lane() != 0) return;
  p.common[sequence] = keys < LEAST_PREFIX ? 0 : keys, p.offsets[sequence] = first_row(p.layout, sequence);
  if (sequence == 0) *p.any = 0;
  if (inside) p.query_lengths[sequence] = p.key_lengths[sequence] = p.skipped[sequence] = 0;
}

// Makes one group of sequences `first` to `end`. Run by a whole warp.
DEV void lay_out(const Parameters& p, int first, int end, int keys) {
  const int start = first_row(p.layout, first), stop = first_row(p.layout, end);
  NO_UNROLL for (int own = first + lane(); own < end; own += 32) {
    p.skipped[own] = keys / BN;
    if (own > first) p.offsets[own] = stop;
  }
  if (lane() == 0) p.query_lengths[first] = stop - start, p.key_lengths[first] = keys, *p.any = 1;
}

// One warp. A sequence joins the group before it if that saves reading, unless it has much more in common with the
// next.
extern "C" __global__ void __launch_bounds__(32) group(const __grid_constant__ Parameters p) {
  wait_for_last_kernel(), start_next_kernel();
  int size = 1, prefix = 0;  // of the group that ends at the last sequence
  const auto common = [&](int sequence) { return p.common[min(sequence, p.layout.batch)]; };
  int2 ahead = {common(lane()), common(lane() + 1)};
  NO_UNROLL for (int base = 0; base <= p.layout.batch; base += 32) {
    const auto [own, next] = ahead;
    ahead = {common(base + 32 + lane()), common(base + 33 + lane())};
    NO_UNROLL for (int start = 0; start < 32;) {
      // It passes at once over the sequences that stay alone, or that join the group and leave its prefix as it is.
      const bool plain = size == 1 ? own == 0 : own >= prefix && next <= 2 * prefix;
      const u32 others = __ballot_sync(WARP, !plain && lane() >= start);
      const int i = others ? __ffs(others) - 1 : 32;
      if (size > 1) size += i - start;
      if (!others) break;
      const int shared = __shfl_sync(WARP, own, i), joint = size == 1 ? shared : min(prefix, shared);
      const bool joins = (i64)size * joint > (i64)(size - 1) * prefix && __shfl_sync(WARP, next, i) <= 2 * joint;
      if (!joins && size > 1) lay_out(p, base + i - size, base + i, prefix);
      size = joins ? size + 1 : 1, prefix = joint, start = i + 1;
    }
  }
}
