// The forward kernel for few keys, where the time goes to memory's latency. A block asks for all of its inputs at once,
// and then each warp works alone. The launch sets how many warps there are and how many keys they hold, so one kernel
// fits every length. A sequence with more keys takes several rounds.
#include "forward_rows.cuh"
#include "wgmma.cuh"
#if HAS_WARPGROUPS
#include "group_products.cuh"
#endif

// Takes in N keys, which start at `column`.
template <int N>
DEV void step(Rows& rows, Matrix<D> q, Matrix<D> k, Matrix<DV> v, int column, bool has_output) {
  float s[STACK][N / 2];
#if HAS_WARPGROUPS
  set_group_product(s[0], q.from(rows.first / 64 * 64), k);
  if (rows.any()) rows.weigh<N>(s, column, MASK_HOOK, has_output);
  add_group_product(rows.o[0], s[0], v);
#else
  set_product<N>(s, rows_of(q, rows.first), k);
  rows.weigh<N>(s, column, MASK_HOOK, has_output);
  add_product<N>(rows.o, registers_of(s), v);
#endif
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS) forward_short(const __grid_constant__ Parameters p) {
  Tile tile;
  if (!start_tile(p, tile, p.packing.height)) return;
  const Matrix<D> q{shared_start()}, k{q.start + p.packing.height * q.PITCH};
  const Matrix<DV> v{k.start + p.held_keys * k.PITCH};
  const Span queries = tile.outer, keys = tile.inner;
  const int key_head = p.sharers.quotient(tile.head), start = tile.first * BN, stop = min(tile.end * BN, keys.length);
  Rows rows(p, tile);

  NO_UNROLL for (int first = start; first < stop; first += p.held_keys) {
    if (first == start) {
      const int count = min(queries.length - tile.row, p.packing.height);
      load_rows<DIM, WARP_ROWS>(q, p.q.at(queries.entry, queries.start + tile.row, tile.head), p.q.strides[1], count);
    } else {
      __syncthreads();
    }
    const int count = min(stop - first, p.held_keys);
    load_rows<DIM, GRAIN>(k, p.k.at(keys.entry, keys.start + first, key_head), p.k.strides[1], count);
    load_rows<DIM_V, GRAIN>(v, p.v.at(keys.entry, keys.start + first, key_head), p.v.strides[1], count);
    await_copies();
#if HAS_WARPGROUPS
    fence_async_shared();
#endif
    __syncthreads();

    NO_UNROLL for (int row = 0; row < count; row += BN) {
      const int column = first + row;
      with_width(rows.columns_kept(column),
                 [&](auto n) { step<n.value>(rows, q, k.from(row), v.from(row), column, column > start); });
    }
    if (!ARRAYS) break;  // one round is then enough, and a compiler that knows it saves registers
  }
  rows.write_results();
}
