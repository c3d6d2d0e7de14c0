// The forward over lists of single tokens, where the values are the keys' first columns.
//
// Of four warpgroups, the loader gathers keys, the scorer turns them into weights, and two adders each keep half of the
// output's columns. The adders are held back by a block, so that their products run during the next block's softmax.
#include "pipeline.cuh"
#include "softmax.cuh"
#include "token_tiles.cuh"

struct Parameters {
  Strided q, k;  // each row of k is an entry
  Layout layout;
  Lists lists;
  Results results;
  const float* sinks;  // may be null
  u32 tiles;
  int key_heads, dim;
  float unit, folded;  // see job.py
};
static_assert(sizeof(Parameters) <= PARAMETER_BYTES);

// Columns of the queries that stay in registers, which makes room for a third stage of keys.
constexpr int HELD = 384;
constexpr int LOADER_REGISTERS = 32, SCORER_REGISTERS = 160, ADDER_REGISTERS = 160;

struct Shared {
  Matrix<BN, D> k[STAGES];
  // Tiles alternate between these. They need no barrier: a tile passes at least two stages of k, so the tile before
  // the last has released all of its own when this one gets its first.
  Matrix<64, D - HELD> q_rest[2];
  Matrix<64, BN> weights[2];
  float factors[2][64];  // by which each row of the output is first multiplied
  Barriers<STAGES> k_barriers;
  Barriers<2> weights_barriers;

  // The held columns reach the registers through the stage before their tile's first keys.
  DEV Matrix<64, HELD>& q_held(int stage) { return (Matrix<64, HELD>&)k[stage]; }
};
static_assert(STAGES == 3 && sizeof(Matrix<64, HELD>) <= sizeof(Matrix<BN, D>));

template <class Visit>
DEV void for_each_tile(const Parameters& p, Visit visit) {
  NO_UNROLL for (u32 number = blockIdx.x; number < p.tiles; number += gridDim.x) {
    visit(TokenTile(p.layout, p.lists, p.key_heads, number));
  }
}

DEV void load(const Parameters& p, Shared& shared) {
  Pipe<STAGES> k(shared.k_barriers);
  u32 turn = 0;
  for_each_tile(p, [&](const TokenTile& tile) {
    if (tile.count == 0) return;
    const auto query = [&](int i) { return tile.row_of(p.q, gathered_row<128>(i)); };
    k.wait_free();
    gather<128>(shared.q_held(k.stage()), p.k.data, p.dim, query);
    gather<128>(shared.q_rest[turn ^= 1], p.k.data, p.dim, query, HELD);
    k.publish_copies();
    NO_UNROLL for (int start = 0; start < tile.count; start += BN) {
      int rows[BN / 16];
      UNROLL for (int i = 0; i < BN / 16; i++) rows[i] = tile.key(start + gathered_row<128>(i));
      k.wait_free();
      gather<128>(shared.k[k.stage()], p.k.data, p.dim,
                  [&](int i) { return rows[i] < 0 ? nullptr : p.k.at(rows[i], 0, tile.key_head); });
      k.publish_copies();
    }
  });
  wait_for_copies();
}

// Gives the factors that normalise the thread's two rows, and writes their LSE.
DEV void conclude(float (&factors)[2], const Parameters& p, const TokenTile& tile, const Softmax& softmax) {
  UNROLL for (int r = 0; r < 2; r++) {
    const int head = tile.first_head + min(own_row(r), tile.heads - 1);
    Total total = Total::of(softmax.progress(r), p.unit);
    if (p.sinks) total = total.with_sink(p.sinks[head], p.unit);
    if (lane() % 4 == 0 && own_row(r) < tile.heads)
      p.results.set(p.results.index(tile.query, 0, head), total.lse, total.top, total.log_sum);
    factors[r] = total.factor;
  }
}

DEV void score(const Parameters& p, Shared& shared) {
  Pipe<STAGES> k(shared.k_barriers);
  Pipe<2> weights(shared.weights_barriers);
  u32 turn = 0;
  const auto write_factors = [&](const float (&factors)[2]) {
    UNROLL for (int r = 0; r < 2; r++) shared.factors[weights.stage()][own_row(r)] = factors[r];
  };
  for_each_tile(p, [&](const TokenTile& tile) {
    Softmax softmax;
    if (tile.count > 0) {
      u32 q[HELD / 4];
      k.wait(), shared.q_held(k.stage()).read(q), turn ^= 1;
      __syncwarp(), k.release_if(true), k.release();  // once for each adder, since those skip this stage
      NO_UNROLL for (int start = 0; start < tile.count; start += BN) {
        float s[BN / 2];
        u32 packed[BN / 4];
        k.wait(), fence_async_shared();
        const Matrix<BN, D>& keys = shared.k[k.stage()];
        const Matrix<64, D - HELD>& rest = shared.q_rest[turn];
        issue_abt(s, q, keys.columns<0, HELD>(), 0);
        issue_abt<true>(s, rest.columns<0, DV - HELD>(), 0, keys.columns<HELD, DV>());
        if (start > 0) weights.publish();  // the last block's, so that the adders start as the scores end
        issue_abt<true>(s, rest.columns<DV - HELD, D - HELD>(), 0, keys.columns<DV, D>());
        mma_commit(), k.advance(), weights.wait_free();
        mma_wait<0>(), pin(s);
        if (p.folded != 1.f || start + BN > tile.count) {
          UNROLL for (int i = 0; i < BN / 2; i++) s[i] = own_column(i) < tile.count - start ? s[i] * p.folded : -INF;
        }
        softmax.lazy_step(s, p.unit * LOG2E);
        pack(packed, s), shared.weights[weights.stage()].write(packed), write_factors(softmax.carry);
      }
      fence_async_shared(), weights.publish();
    }
    float factors[2];
    conclude(factors, p, tile, softmax);
    weights.wait_free(), write_factors(factors), weights.publish();
  });
}

DEV void add_values(const Parameters& p, Shared& shared, int column) {
  Pipe<STAGES> k(shared.k_barriers);
  Pipe<2> weights(shared.weights_barriers);
  const auto receive = [&](float (&factors)[2]) {
    weights.wait();
    UNROLL for (int r = 0; r < 2; r++) factors[r] = shared.factors[weights.stage()][own_row(r)];
  };
  for_each_tile(p, [&](const TokenTile& tile) {
    float o[DV / 4] = {}, factors[2];
    if (tile.count > 0) k.advance();  // past the queries
    NO_UNROLL for (int start = 0; start < tile.count; start += BN) {
      receive(factors), rescale(o, factors);
      issue_add_ab(o, shared.weights[weights.stage()], shared.k[k.stage()], column / 64);
      mma_commit(), mma_wait<0>(), pin(o);
      k.release(), weights.release();
    }
    receive(factors), __syncwarp(), weights.release();
    UNROLL for (int r = 0; r < 2; r++) {
      p.results.out.store(o, r, factors[r], tile.query, own_row(r) >= tile.heads, tile.first_head + own_row(r), column);
    }
  });
}

extern "C" __global__ void __launch_bounds__(512, 1) token_forward(const __grid_constant__ Parameters p) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.k_barriers.init(128, 8), shared.weights_barriers.init(4, 8);
  __syncthreads();
  const int group = uniform(threadIdx.x / 128);
  if (group == 0) {
    shrink_registers<LOADER_REGISTERS>(), load(p, shared);
  } else if (group == 1) {
    grow_registers<SCORER_REGISTERS>(), score(p, shared);
  } else {
    grow_registers<ADDER_REGISTERS>(), add_values(p, shared, DV / 2 * (group - 2));
  }
}
