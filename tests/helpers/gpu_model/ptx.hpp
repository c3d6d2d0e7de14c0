// Stands in for ptx.cuh, and for the built-in functions that involve other threads.
#pragma once
#include "machine.hpp"

// Threads

inline void __syncwarp() { model::post(0); }
template <class T>
T __shfl_sync(u32, T x, int from) {
  return bits_as<T>(model::post(x)[from % 32]);
}
template <class T>
T __shfl_xor_sync(u32, T x, int distance) {
  return __shfl_sync(WARP, x, lane() ^ distance);
}
template <class T>
T __shfl_up_sync(u32, T x, int distance) {
  return __shfl_sync(WARP, x, lane() < distance ? lane() : lane() - distance);
}
template <class T, class Join>
T over_lanes(T x, Join join) {
  const model::Note* const board = model::post(x);
  x = board[0].words[0];
  for (int i = 1; i < 32; i++) x = join(x, (T)board[i].words[0]);
  return x;
}
template <class T>
T __reduce_add_sync(u32, T x) {
  return over_lanes(x, std::plus());
}
template <class T>
T __reduce_max_sync(u32, T x) {
  return over_lanes(x, max<T, T>);
}
inline u32 __ballot_sync(u32, bool x) { return over_lanes(u32(x) << lane(), std::bit_or()); }
inline bool __any_sync(u32, bool x) { return __ballot_sync(WARP, x); }
inline int warp_max(int x) { return __reduce_max_sync(WARP, x); }
inline int warp_min(int x) { return ~warp_max(~x); }
inline bool uniform(bool x) { return __any_sync(WARP, x); }
// Only where it is an `or` over the lanes may some of them give 0.
inline int uniform(int x) {
  const int all = over_lanes(x, std::bit_or());
  return x == all || (x == 0 && ONLY_HOPPER) ? all : (model::fail("a value is not uniform"), 0);
}
inline int uniform(u32 x) { return uniform((int)x); }
inline u32 unhoisted(u32 x) { return x; }
inline u32 address(const void* shared) { return (const char*)shared - model::block->shared; }
inline void wait_for_last_kernel() {}
inline void start_next_kernel() {}

// Barriers

// Gives the generation that the warp arrived in, to its first lane.
inline u32 named_arrive(u32 id, u32 threads) {
  model::NamedBarrier& barrier = model::block->barriers[id];
  u32 generation = 0;
  model::for_the_warp([&] {
    generation = barrier.generation;
    if ((barrier.arrived += 32) == threads) barrier = {0, generation + 1, false, barrier.any};
  });
  return generation;
}
inline void named_sync(u32 id, u32 threads) {
  const u32 generation = named_arrive(id, threads), *const now = &model::block->barriers[id].generation;
  model::wait_until("a named barrier", [=] { return *now != generation; });
}
inline void __syncthreads() { named_sync(0, blockDim.x); }
inline bool __syncthreads_or(bool x) {
  model::block->barriers[0].any |= x;
  return __syncthreads(), model::block->barriers[0].outcome;
}

// Memory. The target of an asynchronous copy is NaN until it lands.

namespace model {
inline void land_copies(Thread& thread, size_t end) {
  for (; thread.landed < end; thread.landed++, thread.copies.pop_front()) {
    in_shared<uint4>(thread.copies.front().to) = thread.copies.front().value;
  }
}
inline size_t copies_so_far() { return this_thread().landed + this_thread().copies.size(); }
}  // namespace model

inline void prefetch_l2(const void*) {}
inline void store_vector(u32 to, uint4 x) { model::in_shared<uint4>(to) = x; }
inline void copy_or_clear(u32 to, const uint4* from, bool read) {
  if (read && (size_t)from % 16) model::fail("a misaligned copy");
  store_vector(to, {~0u, ~0u, ~0u, ~0u});
  model::this_thread().copies.push_back({to, read ? *from : uint4{}});
}
inline void commit_copies() { model::this_thread().ends.push_back(model::copies_so_far()); }
inline void wait_for_copies() { model::land_copies(model::this_thread(), model::copies_so_far()); }
template <int GROUPS_LEFT>
void wait_for_copies_but() {
  model::Thread& self = model::this_thread();
  for (; self.ends.size() > GROUPS_LEFT; self.ends.pop_front()) model::land_copies(self, self.ends.front());
}

// Tensor cores

inline void load_matrices(u32* r, u32 from) {
  const model::Note* const rows = model::post(model::in_shared<uint4>(from));
  for (int i = 0; i < 4; i++) r[i] = rows[8 * i + lane() / 4].words[lane() % 4];
}
inline void load_matrices_transposed(u32* r, u32 from) {
  const model::Note* const rows = model::post(model::in_shared<uint4>(from));
  const auto at = [&](int row) { return rows[row].words[lane() / 8] >> lane() / 4 % 2 * 16 & 0xffff; };
  for (int i = 0; i < 4; i++) r[i] = at(8 * i + lane() % 4 * 2) | at(8 * i + lane() % 4 * 2 + 1) << 16;
}
template <class T>
void pin(T&) {}

// Arithmetic

inline float exp2_fast(float x) { return x < -126.f ? 0.f : exp2f(x); }
inline float log2_fast(float x) { return log2f(x); }
inline float reciprocal_fast(float x) { return 1.f / x; }
template <bool BRAIN = BF16>
u32 pack(float low, float high) {
  const auto round = [](float x) -> u32 {
    const u32 bits = __float_as_uint(x);
    return !BRAIN ? bits_as<unsigned short>((_Float16)x) : x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}
template <bool BRAIN = BF16>
float2 unpack(u32 pair) {
  if (BRAIN) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return {(float)bits_as<_Float16>((unsigned short)pair), (float)bits_as<_Float16>((unsigned short)(pair >> 16))};
}
inline float from_e4m3(u32 byte) {
  const int exponent = byte >> 3 & 15, fraction = byte & 7;
  const float size = (byte & 127) == 127 ? NAN : ldexpf(fraction + 8 * (exponent > 0), max(exponent, 1) - 10);
  return byte & 128 ? -size : size;
}
