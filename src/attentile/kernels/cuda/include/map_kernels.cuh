// Builds the TileMap of a mask function. Include it after struct Parameters.
#pragma once
#include "tile.cuh"

template <class T>
DEV void widen_over_warp(T& low, T& high) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2) {
    low = min(low, __shfl_xor_sync(WARP, low, distance)), high = max(high, __shfl_xor_sync(WARP, high, distance));
  }
}

// The exact ranges of one side's terms over the ROWS rows of a slot. Run by a whole warp.
template <bool KEYS, int ROWS>
DEV Ranges<KEYS> find_ranges(const Parameters& p, int head, int slot) {
  const Side& side = KEYS ? p.layout.keys : p.layout.queries;
  const int sequence = side.sequence_of(slot, ROWS, p.layout.batch), length = side.used(sequence).length;
  const int start = (slot - side.first_slot(sequence, ROWS)) * ROWS;
  const Origin origin = p.layout.origin(sequence);
  Ranges<KEYS> ranges;
  UNROLL_MASK for (int offset = 0; offset < ROWS; offset += 32) {
    const int row = max(min(start + min(offset + lane(), ROWS - 1), length - 1), 0);
    ranges.include(p.hooks, origin.site(head, row, row), offset == 0);
  }
  ranges.for_each([](auto& low, auto& high) { widen_over_warp(low, high); });
  return ranges;
}

// A warp to each record.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS) map_ranges(const __grid_constant__ Parameters p) {
  const u32 item = blockIdx.x * (HELPER_THREADS / 32) + threadIdx.x / 32;
  const int slots = p.map.outer_slots + p.map.inner_slots, head = item / slots, slot = item % slots;
  if (head >= (MASK_BY_HEAD ? p.layout.heads : 1)) return;
  if (slot < p.map.outer_slots) {
    const auto ranges = find_ranges<KEYS_OUTER, OUTER_ROWS>(p, head, slot);
    if (lane() == 0) p.map.outer[head * p.map.outer_slots + slot] = {{0, 0}, ranges};
  } else {
    const auto ranges = find_ranges<!KEYS_OUTER, INNER_ROWS>(p, head, slot - p.map.outer_slots);
    if (lane() == 0) p.map.inner[head * p.map.inner_slots + slot - p.map.outer_slots] = {0, 1 << 30, ranges};
  }
}

template <bool KEYS>
DEV Verdict bound_block(const Hooks& hooks, const Site& at, const Ranges<KEYS>& outer, const Ranges<!KEYS>& inner) {
  if constexpr (KEYS) {
    return bound(hooks, at, inner, outer);
  } else {
    return bound(hooks, at, outer, inner);
  }
}

DEV bool is_chosen(const Parameters& p, const Tile& tile, int block) {
  const int query = KEYS_OUTER ? block * INNER_ROWS : tile.row, key = KEYS_OUTER ? tile.row : block * INNER_ROWS;
  return !SELECTED || p.map.chosen.keeps(p.layout, tile.sequence, tile.head, query, key);
}

// Evaluates the mask over a block until it has both kept and dropped a score. Run by a whole warp, with lanes along
// keys as a mask tensor lies. Each round takes queries that are far apart, so that most edges show in the first.
DEV Verdict evaluate_block(const Parameters& p, const Tile& tile, int block) {
  constexpr int QUERIES = KEYS_OUTER ? INNER_ROWS : OUTER_ROWS, KEYS = KEYS_OUTER ? OUTER_ROWS : INNER_ROWS;
  const int query = KEYS_OUTER ? block * INNER_ROWS : tile.row, key = KEYS_OUTER ? tile.row : block * INNER_ROWS;
  const int last_query = (KEYS_OUTER ? tile.inner : tile.outer).length - 1;
  const int last_key = min((KEYS_OUTER ? tile.outer : tile.inner).length, key + KEYS) - 1;
  Verdict seen = {false, false};
  NO_UNROLL for (int round = 0; round < QUERIES / 4 && !(seen.keeps && seen.drops); round++) {
    UNROLL_MASK for (int i = 0; i < QUERIES; i += QUERIES / 4) {
      UNROLL_MASK for (int j = 0; j < KEYS; j += 32) {
        const int row = min(query + i + round, last_query), column = min(key + j + lane(), last_key);
        const bool kept = p.hooks.mask(tile.origin.site(tile.head, row, column));
        seen.keeps |= kept, seen.drops |= !kept;
      }
    }
    seen = {uniform(seen.keeps), uniform(seen.drops)};
  }
  return seen;
}

// A thread block to each outer tile. Its threads bound the mask over one inner block each, and its warps then share
// out the blocks that are left undecided.
extern "C" __global__ void __launch_bounds__(MAP_THREADS) map_tiles(const __grid_constant__ Parameters p) {
  __shared__ MapWord words[MAP_THREADS / 32];
  __shared__ int undecided[MAP_THREADS], count;
  const int slot = blockIdx.x % p.map.outer_slots, warp = threadIdx.x / 32;
  Tile tile;
  tile.head = blockIdx.x / p.map.outer_slots;
  tile.sequence = p.layout.outer().sequence_of(slot, OUTER_ROWS, p.layout.batch);
  tile.row = (slot - p.layout.outer().first_slot(tile.sequence, OUTER_ROWS)) * OUTER_ROWS;
  if (tile.row < 0 || tile.row >= p.layout.outer().used(tile.sequence).length) return;
  tile.describe(p.layout);
  const auto ranges = p.map.outer[blockIdx.x].ranges;
  InnerRecord* const inner = p.map.inner + p.map.inner_index(p.layout, tile.sequence, tile.head);
  Blocks kept = {tile.end, 0};
  if (threadIdx.x == 0) count = 0;
  __syncthreads();

  for (int base = tile.first / 32 * 32; base < tile.end; base += MAP_THREADS) {
    const int block = base + threadIdx.x;
    Verdict verdict = {false, false};
    if (tile.first <= block && block < tile.end && is_chosen(p, tile, block)) {
      verdict = bound_block(p.hooks, tile.origin.site(tile.head, 0, 0), ranges, inner[block].ranges);
    }
    if (verdict.keeps && verdict.drops) undecided[atomicAdd(&count, 1)] = threadIdx.x;
    words[warp] = {__ballot_sync(WARP, verdict.keeps), __ballot_sync(WARP, verdict.keeps && verdict.drops)};
    __syncthreads();

    for (int i = warp; i < count; i += MAP_THREADS / 32) {
      const Verdict seen = evaluate_block(p, tile, base + undecided[i]);
      MapWord& word = words[undecided[i] / 32];
      if (lane() == 0 && !seen.keeps) atomicAnd(&word.kept, ~(1u << undecided[i] % 32));
      if (lane() == 0 && !seen.drops) atomicAnd(&word.partial, ~(1u << undecided[i] % 32));
    }
    __syncthreads();

    MapWord word = words[warp];
    const u32 others = lane() < MAP_THREADS / 32 ? words[lane()].kept : 0;
    const int others_end = others ? base + 32 * lane() + 32 - __clz(others) : 0;
    word.before = max(warp_max(lane() < warp ? others_end : 0), kept.end) - 1;
    kept.first = warp_min(min(others ? base + 32 * lane() + __ffs(others) - 1 : tile.end, kept.first));
    kept.end = max(warp_max(others_end), kept.end);
    if (lane() == 0 && block < tile.end) p.map.row(blockIdx.x)[block / 32] = word;
    if (KEYS_OUTER && word.kept >> lane() & 1) {
      atomicAdd(&inner[block].tiles, 1), atomicMin(&inner[block].first_tile, tile.row / OUTER_ROWS);
    }
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
  }
  if (threadIdx.x == 0 && kept.end > 0) p.map.outer[blockIdx.x].kept = kept;
}
