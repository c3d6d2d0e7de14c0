// A step's share of dQ, which is dS.T @ K.
#pragma once
#include "backward_shared.cuh"
#include "products.cuh"

DEV void send_warp_tile(const Parameters& p, const Tile& tile, const float (&dq)[DQ_COLUMNS / 2], int head, int row,
                        int column) {
  if (is_one_tile(tile.outer.length)) {
    UNROLL for (int r = 0; r < 2; r++) {
      of_width<DIM>(p.dq).store(dq, r, p.scale, tile.inner, row + 8 * r + lane() / 4, head, column);
    }
  } else if (row < tile.inner.length) {
    const int copy = ORDERED ? (u32)tile.row / BN % p.dq_sum.copies : 0;
    float* const sum = p.dq_sum.at(p.layout, copy, head, tile.sequence, row) + 16 * column;
    UNROLL for (int i = 0; i < DQ_COLUMNS / 2; i++) atomicAdd(sum + 32 * i, dq[i]);
  }
}

// The second role's warps share out its pieces. If the first role WAITS, it joins in.
DEV void send_dq(const Parameters& p, const Tile& tile, Step step, u32 warp) {
  constexpr int DQ_WARPS = WAITS ? 2 * WARPS : WARPS;
  constexpr int ACROSS = D / DQ_COLUMNS, PIECES = ACROSS * BM / (16 * DQ_STACK);
  static_assert(D % DQ_COLUMNS == 0 && BM % (16 * DQ_STACK) == 0);
  NO_UNROLL for (u32 piece = uniform(warp); piece < PIECES; piece += DQ_WARPS) {
    const int first = piece / ACROSS * 16 * DQ_STACK, column = piece % ACROSS * DQ_COLUMNS;
    if (step.block * BM + first >= tile.inner.length) return;
    float dq[DQ_STACK][DQ_COLUMNS / 2] = {};
    add_product<BN>(dq, Columns<BM, true>(Shared::ds(), first), Shared::k(), column);
    UNROLL for (int m = 0; m < DQ_STACK; m++)
        send_warp_tile(p, tile, dq[m], step.head, step.block * BM + first + 16 * m, column);
    if (PIECES <= DQ_WARPS) return;
  }
}
