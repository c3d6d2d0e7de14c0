// The backward kernel. A thread block keeps a tile of keys and streams queries. Scores are transposed, keys by queries,
// which makes the weights and dS left operands that need not leave the registers.
//
// Two warps share each range of keys: one keeps dV and the other dK. Each thus holds twice the keys that it otherwise
// could, and reads the queries from shared memory half as often, which is what limits these products.
#include "backward_helpers.cuh"
#include "backward_keys.cuh"
#include "backward_values.cuh"
#if HAS_MASK_HOOK
#include "map_kernels.cuh"
#endif

// Fills in a tile from its sequence, its row and its head in the numbering. Gives whether there is such a tile.
DEV bool describe(const Parameters& p, Tile& tile, int head) {
  tile.head = head;
  tile.describe(p.layout);
  const bool alone = is_one_tile(tile.outer.length);
  if (alone) tile.first = 0, tile.end = ceil_div(tile.inner.length, BM);
  tile.cut(p.cuts);
  if (tile.row >= max(tile.outer.length, int(alone))) return false;
  if (TILE_MAP) tile.narrow(p.layout, p.map);
  return true;
}

// If SUMS, a thread block's sequences come one after the other, and each would wait for memory. So the second role has
// the inputs of the next one brought into L2.
DEV void prefetch_next_sequence(const Parameters& p, const Tile& tile) {
  const int sequence = tile.sequence + 1, key_head = p.sharers.quotient(tile.head);
  if (sequence == p.layout.batch) return;
  const Span queries = {sequence, 0, p.layout.queries.rows}, keys = {sequence, 0, p.layout.keys.rows};
  prefetch_rows<DIM>(p.k, keys, key_head, role_thread(), ROLE_THREADS);
  prefetch_rows<DIM_V>(p.v, keys, key_head, role_thread(), ROLE_THREADS);
  prefetch_rows<DIM>(p.q, queries, tile.head, role_thread(), ROLE_THREADS);
  prefetch_rows<DIM_V>(p.out, queries, tile.head, role_thread(), ROLE_THREADS);
  prefetch_rows<DIM_V>(p.d_out, queries, tile.head, role_thread(), ROLE_THREADS);
  if (role_thread() < queries.length) prefetch_l2(p.stats + p.layout.row_index(queries, tile.head) + role_thread());
}

// Calls `visit()` with `tile` set to each of the thread block's in turn. If ORDERED, those are every few tiles of one
// head, whose shares of dQ one thread adds in one order. If SUMS, they are the same keys of several sequences.
template <class Visit>
DEV void for_each_tile(const Parameters& p, Tile& tile, Visit visit) {
  const int head = tile.head;
  int left = SUMS ? p.repeats : 1;
  tile.sequence *= left;
  NO_UNROLL while (describe(p, tile, head)) {
    visit();
    if (!ORDERED && (--left == 0 || tile.sequence + 1 == p.layout.batch)) return;
    sync_roles();
    ORDERED ? tile.row += p.dq_sum.copies * BN : tile.sequence++;
  }
}

extern "C" __global__ void __launch_bounds__(2 * ROLE_THREADS, BLOCKS) backward(const __grid_constant__ Parameters p) {
  const Layout& layout = p.layout;
  if (ARRAYS && uniform(threadIdx.x < 32)) {
    layout.queries.for_each_gap(layout.batch, [&](Span gap) { p.dq.fill(gap); });
    layout.keys.for_each_gap(layout.batch, [&](Span gap) { p.dk.fill(gap), p.dv.fill(gap); });
  }
  Tile tile = {};
  if (!p.tiles.find(tile, blockIdx.x, layout.keys, layout.batch, BN)) return;
  if (uniform(threadIdx.x < ROLE_THREADS)) return for_each_tile(p, tile, [&] { ValueRole(p, tile).run(); });

  const KeyRole role(p, tile);
  if (SUMS) role.clear_sums(p);
  for_each_tile(p, tile, [&] {
    if (WHOLE && SUMS) prefetch_next_sequence(p, tile);
    role.run();
  });
  if (SUMS) role.send_sums();
}
