// Stands in for warpgroup_ptx.cuh. A product reads shared memory when it is committed, and writes its result only when
// its warp waits for it. If that memory has changed in between, the result is NaN.
#pragma once
#include "ptx.cuh"
#include "wgmma.cuh"

namespace model {

constexpr bool NARROW = SHARED_TYPE == Type::e4m3;
constexpr int DEPTH = NARROW ? 32 : 16;
using Bits = std::conditional_t<NARROW, unsigned char, unsigned short>;

// Nearly all of the model's time goes here, and the rest is not worth a compiler's.
#define HOT __attribute__((optimize("O3"), noinline))

static HOT void decode(float* __restrict to, const Bits* __restrict from, int count, Type type) {
  static float tables[3][1 << 8 * sizeof(Bits)];
  float* const table = tables[(int)type];
  for (u32 i = table[100] ? ~0u : 0; i < 1 << 8 * sizeof(Bits); i++) {
    table[i] = NARROW ? from_e4m3(i) : type == Type::bf16 ? unpack<true>(i).x : unpack<false>(i).x;
  }
  for (int i = 0; i < count; i++) to[i] = table[from[i]];
}

// Copies `count` rows or columns of an operand from `first` on, which lie under the 128-byte swizzle. They become
// [DEPTH][count] if `transposed`, and otherwise [count][DEPTH].
static HOT void read_operand(Bits* to, u32 descriptor, bool transposed, int first, int count) {
  const u32 start = (descriptor & 0x3fff) * 16, line_bytes = (descriptor >> 16) * 16;
  for (u32 row = transposed ? 0 : first; row < (transposed ? DEPTH : first + count); row++) {
    for (u32 n = transposed ? first : 0; n < (transposed ? first + count : 16); n += 8, to += 16 / sizeof(Bits)) {
      const u32 plain = start + row / 8 * GROUP_BYTES + row % 8 * 128 + n / 64 * line_bytes + n % 64 * 2;
      if (plain >= block->shared_bytes) fail("a product reads past the end of shared memory");
      __builtin_memcpy(to, block->shared + (plain ^ (plain >> 7 & 7) << 4), 16);
    }
  }
}

// A warp's 16 rows of one product.
struct WarpProduct {
  Product lanes[32];
  int first_row;
  std::vector<Bits> committed;

  // b, and then a unless that is in registers.
  std::vector<Bits> read() const {
    const Product& x = lanes[0];
    std::vector<Bits> bits(DEPTH * (x.columns + 16));
    read_operand(bits.data(), x.b, x.transpose_b, 0, x.columns);
    if (!x.from_registers) read_operand(&bits[DEPTH * x.columns], x.a[0], x.transpose_a, first_row, 16);
    return bits;
  }

  void finish() {
    const Product& x = lanes[0];
    const float start = read() == committed ? 0.f : NAN;
    for (int i = 0; x.from_registers && i < 16 * 8; i++) {  // as [row][word]
      ((u32*)&committed[DEPTH * x.columns])[i] = lanes[i / 8 % 8 * 4 + i % 4].a[i % 8 / 4 * 2 + i / 64];
    }
    static float values[DEPTH * (256 + 16)];
    decode(values, committed.data(), committed.size(), x.from_registers ? REGISTER_TYPE : SHARED_TYPE);
    add(values + DEPTH * x.columns, values, start);
  }

  HOT void add(const float* a, const float* b, float start) const {
    typedef float Four __attribute__((vector_size(16)));
    const int columns = lanes[0].columns;
    const bool adds = lanes[0].add, by_column = lanes[0].transpose_b;
    static Four right[DEPTH][64];
    for (int k = 0; k < DEPTH; k++) {
      for (int n = 0; n < columns; n++) ((float*)right[k])[n] = b[by_column ? k * columns + n : n * DEPTH + k];
    }
    for (int row = 0; row < 16; row++) {
      Four left[DEPTH];
      for (int k = 0; k < DEPTH; k++) left[k] = Four{} + a[lanes[0].transpose_a ? k * 16 + row : row * DEPTH + k];
      for (int n = 0; n < columns; n += 8) {
        Four low = Four{} + start, high = low;
        for (int k = 0; k < DEPTH; k++) low += left[k] * right[k][n / 4], high += left[k] * right[k][n / 4 + 1];
        for (int i = 0; i < 8; i++) {
          float& c = lanes[row % 8 * 4 + i / 2].c[n / 2 + row / 8 * 2 + i % 2];
          c = (adds ? c : 0.f) + (i < 4 ? low[i] : high[i - 4]);
        }
      }
    }
  }
};

}  // namespace model

template <bool TRANSPOSE_A, bool TRANSPOSE_B, int N>
void mma_shared(float (&c)[N], u32 a, u32 b, int add) {
  model::this_thread().products.push_back({c, 2 * N, add != 0, TRANSPOSE_A, TRANSPOSE_B, false, {a}, b});
}
template <bool TRANSPOSE_B, int N>
void mma_registers(float (&c)[N], const u32* a, u32 b, int add) {
  model::this_thread().products.push_back({c, 2 * N, add != 0, false, TRANSPOSE_B, true, {a[0], a[1], a[2], a[3]}, b});
}

inline void fence_async_shared() {}
inline void mma_fence() {}
inline void mma_commit() {
  model::for_the_warp([] {
    model::Warp& warp = model::this_warp();
    std::vector<model::WarpProduct> group(warp.lanes[0].products.size());
    for (size_t n = 0; n < group.size(); n++) {
      for (int i = 0; i < 32; i++) group[n].lanes[i] = warp.lanes[i].products.at(n);
      group[n].first_row = threadIdx.x / 32 % 4 * 16, group[n].committed = group[n].read();
    }
    for (model::Thread& x : warp.lanes) x.products.clear();
    warp.product_groups.push_back([group = std::move(group)]() mutable {
      for (model::WarpProduct& x : group) x.finish();
    });
    warp.running_groups++, model::later([&warp] { warp.running_groups--; });
  });
}
template <int PENDING>
void mma_wait() {
  model::Warp* const warp = &model::this_warp();
  model::wait_until("its products", [=] { return warp->running_groups <= PENDING; });
  if (lane() != 0) return;
  for (auto& groups = warp->product_groups; groups.size() > PENDING; groups.pop_front()) groups.front()();
}
