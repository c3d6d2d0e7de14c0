// Stands in for hopper_ptx.cuh. The target of a load is NaN until it lands, at a random later time.
#pragma once
#include "warpgroup_ptx.cuh"

// As `_tensor_map` in __init__.py writes it.
struct alignas(64) TensorMap {
  u64 start, sizes[5], byte_strides[4], box[5], unused;
};

// Threads

inline int warp_in_group() { return threadIdx.x / 32 % 4; }
inline u32 fresh_lane() { return lane(); }
inline bool elected() { return __syncwarp(), lane() == 0; }
template <int>
void shrink_registers() {}
template <int>
void grow_registers() {}

// Barriers and fences

namespace model {
struct Barrier {
  int bytes;  // expected, and not yet landed
  u32 arrivals : 15, missing : 15, phase : 1, unready : 1;

  static Barrier& at(u32 place) {
    Barrier& x = in_shared<Barrier>(place);
    return x.unready ? (fail("a barrier was not initialised"), x) : x;
  }

  void count(int arrived, int expected) {
    if (arrived > missing) fail("a barrier got more arrivals than it expects");
    missing -= arrived, bytes += expected;
    if (missing == 0 && bytes == 0) missing = arrivals, phase ^= 1;
  }
};
}  // namespace model

inline void barrier_init(u32 barrier, u32 arrivals) {
  model::in_shared<model::Barrier>(barrier) = {0, arrivals, arrivals};
}
inline void barrier_arrive_if(u32 barrier, bool condition) {
  if (condition) model::Barrier::at(barrier).count(1, 0);
}
inline void barrier_arrive_expecting(u32 barrier, u32 bytes) { model::Barrier::at(barrier).count(1, bytes); }
inline void barrier_wait(u32 barrier, u32 parity) {
  const model::Barrier* const x = &model::Barrier::at(barrier);
  model::wait_until("a barrier in shared memory", [=] { return x->phase != parity; });
}
inline void fence_async_global() {}
inline void barrier_arrive_after_copies(u32 barrier) {
  model::later([=, self = &model::this_thread(), end = model::copies_so_far()] {
    model::land_copies(*self, end), model::Barrier::at(barrier).count(1, 0);
  });
}

// Global memory

inline void copy_out_if(bool condition, uint4* to, u32 from) {
  const uint4 x = model::in_shared<uint4>(from);
  if (condition) *to = x;
}
inline u64 load_acquire(const u64* from) { return model::stop(model::Thread::SPINS), *from; }
inline u64 fetch_add_acquire(u64* to, u64 value) { return atomicAdd(to, value); }
inline void add_release(u64* to, u64 value) { *to += value; }
inline void add_vector(float2* to, float2 x) { to->x += x.x, to->y += x.y; }
inline void add_vector(float4* to, float4 x) { to->x += x.x, to->y += x.y, to->z += x.z, to->w += x.w; }

// The copy engine (TMA)

namespace model {
template <class Land>
void load_later(u32 to, u32 bytes, u32 barrier, Land land) {
  in_shared<uint4>(to + bytes - 16), memset(&in_shared<uint4>(to), -1, bytes);
  later([=] { land(), Barrier::at(barrier).count(0, -bytes); });
}

inline void store_later(float4* to, u32 from, u32 bytes, bool add) {
  const float* const values = (in_shared<uint4>(from + bytes - 16), (const float*)&in_shared<uint4>(from));
  this_thread().stores.push_back({(float*)to, from, add, false, {values, values + bytes / 4}});
}
}  // namespace model

inline void tma_load(u32 to, const TensorMap& map, u32 barrier, int c0, int c1, int c2, int c3, int c4) {
  if (to % 128 || c0 % 8 || map.start % 16) model::fail("a misaligned load by TMA");
  const u32 rows = map.box[1] * map.box[2];
  model::load_later(to, 128 * rows, barrier, [=] {
    for (u32 row = 0; row < rows; row++) {
      const i64 index[4] = {c1 + i64(row % map.box[1]), c2 + i64(row / map.box[1]), c3, c4};
      u64 from = map.start + 2 * c0;
      int columns = min<i64>(max<i64>(map.sizes[0] - c0, 0), 64);
      for (int axis = 0; axis < 4; axis++) {
        from += index[axis] * map.byte_strides[axis];
        if ((u64)index[axis] >= map.sizes[axis + 1]) columns = 0;
      }
      uint4 line[8] = {};
      memcpy(line, (const void*)from, 2 * columns);
      for (u32 i = 0, at = to + 128 * row; i < 8; i++) store_vector(at + 16 * (i ^ at / 128 % 8), line[i]);
    }
  });
}
inline void tma_prefetch(const TensorMap&, int, int, int, int, int) {}
inline void tma_prefetch_map(const TensorMap&) {}
inline void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  model::load_later(to, bytes, barrier, [=] { memcpy(model::block->shared + to, from, bytes); });
}
inline void bulk_prefetch(const void*, u32) {}
inline void bulk_store(float4* to, u32 from, u32 bytes) { model::store_later(to, from, bytes, false); }
inline void bulk_add(float4* to, u32 from, u32 bytes) { model::store_later(to, from, bytes, true); }
inline void bulk_wait_read() {
  for (model::BulkStore& x : model::this_thread().stores) {
    const bool changed = !x.read && memcmp(x.values.data(), model::block->shared + x.from, 4 * x.values.size());
    if (changed) model::fail("shared memory changed while the copy engine was reading it");
    x.read = true;
  }
}
inline void bulk_wait_written() { bulk_wait_read(), model::write_stores(); }

// Tensor cores

inline void store_matrices(u32 to, const u32* r) {
  const model::Note* const board = model::post(uint4{r[0], r[1], r[2], r[3]});
  const auto word = [&](int i) { return board[lane() % 8 * 4 + i].words[lane() / 8]; };
  store_vector(to, {word(0), word(1), word(2), word(3)});
  __syncwarp();
}

// FP8

inline u32 pack_fp8(float a, float b, float c, float d) {
  const auto round = [](float x) -> u32 {
    if (x != x) return 127;
    const float size = fminf(fabsf(x), 448.f);
    const int exponent = size < 0x1p-6f ? -6 : ilogbf(size);
    return std::signbit(x) << 7 | 8 * (exponent + 6) + (int)rintf(ldexpf(size, 3 - exponent));
  };
  return round(a) | round(b) << 8 | round(c) << 16 | round(d) << 24;
}
template <bool BRAIN>
uint2 widen_fp8(u32 four) {
  const auto pair = [](u32 x) { return pack<BRAIN>(from_e4m3(x & 255), from_e4m3(x >> 8 & 255)); };
  return {pair(four), pair(four >> 16)};
}
