// The forward kernel for many keys. A block keeps a tile of queries and streams its keys and values, from the last
// block back. Each is loaded while the other is multiplied, so shared memory holds one block of each.
#include "forward_rows.cuh"
#if HAS_MASK_HOOK
#include "map_kernels.cuh"
#endif

constexpr int THREADS = 32 * WARPS, BM = WARPS * WARP_ROWS;
constexpr int LEAST_CUT = 256 / BN;  // blocks; a shorter one would cost more to merge than it saves
static_assert((BM + BN) * Matrix<D>::PITCH + BN * Matrix<DV>::PITCH + TABLE_BYTES == SHARED_BYTES);

DEV u32 table_of(int block) { return shared_start() + SHARED_BYTES - TABLE_BYTES + block % 2 * BN * 4; }

DEV void load_queries(const Parameters& p, const Tile& tile, Matrix<D> to) {
  if (FEW) return p.packing.load<BM, DIM, THREADS>(to, p.q, tile);
  const Span span = tile.outer;
  const Loader<BM, D, DIM, THREADS> loader(to, threadIdx.x, span.length - tile.row);
  loader.copy(p.q.at(span.entry, span.start + tile.row, tile.head), p.q.strides[1]);
}

template <int USED, int COLUMNS>
DEV void load_block(const Parameters& p, const Tile& tile, int block, const Strided& from, Matrix<COLUMNS> to) {
  const Span span = tile.inner;
  const int key_head = p.sharers.quotient(tile.head), first = block * BN;
  const Loader<BN, COLUMNS, USED, THREADS> loader(to, unhoisted(threadIdx.x), LISTED ? BN : span.length - first);
  if (!PAGED && !LISTED) return loader.copy(from.at(span.entry, span.start + first, key_head), from.strides[1]);
  const Index pages = p.table.row(tile.sequence);
  loader.template gather<FP8>([&](int row) -> const uint4* {
    int key = LISTED ? listed_key(table_of(block), row) : first + row;
    if (LISTED && key < 0) return nullptr;
    if (!PAGED) return from.at(span.entry, span.start + key, key_head);
    const int slot = p.page_slots.take(key);
    return from.at(p.table.clamped(pages[key]), slot, key_head);
  });
}

DEV void attend(const Parameters& p, const Tile& tile, const List& list, Rows& rows) {
  const Matrix<D> q{shared_start()}, k{q.start + BM * q.PITCH};
  const Matrix<DV> v{k.start + BN * k.PITCH};
  Walk walk(tile, p.map);
  load_queries(p, tile, q);
  if (LISTED) list.tabulate(table_of(walk.block), walk.block), __syncthreads();
  load_block<DIM>(p, tile, walk.block, p.k, k), end_copy_group();
  load_block<DIM_V>(p, tile, walk.block, p.v, v), end_copy_group();
  await_copies<false>(), __syncthreads();
  NO_UNROLL while (true) {
    const int column = LISTED ? table_of(walk.block) : walk.block * BN, columns = rows.columns_kept(column);
    const bool partial = walk.partial();
    float s[STACK][BN / 2];
    with_width(columns, [&](auto n) { set_product<n.value>(s, rows_of(q, rows.first), k); });
    if (LISTED && !walk.last()) list.tabulate(table_of(walk.block - 1), walk.block - 1);

    await_copies(), __syncthreads();
    walk.advance();
    if (!walk.done()) load_block<DIM>(p, tile, walk.block, p.k, k);
    with_width(columns, [&](auto n) {
      rows.weigh<n.value>(s, column, partial);
      add_product<n.value>(rows.o, registers_of(s), v);
    });
    if (walk.done()) return;

    await_copies(), __syncthreads();
    load_block<DIM_V>(p, tile, walk.block, p.v, v);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) forward(const __grid_constant__ Parameters p) {
  Tile tile;
  if (!start_tile(p, tile, FEW ? p.packing.height : BM)) return;
  int cut = 0;
  if (FEW) cut = tile.head, tile.head = p.tile_heads.take(cut);
  const List list(p.lists, p.layout, tile, p.packing.height, p.packing.head(tile, 0));
  if (LISTED && tile.row >= tile.outer.length) return;
  if (FEW) {
    const int blocks = max(ceil_div(tile.end - tile.first, p.cuts.most), LEAST_CUT);
    tile.first += cut * blocks, tile.end = min(tile.end, tile.first + blocks);
  }
  if (TILE_MAP) tile.narrow(p.layout, p.map);
  Rows rows(p, tile);
  if (tile.first < tile.end) attend(p, tile, list, rows);
  rows.write_results(cut);
}
