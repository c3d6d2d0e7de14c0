// Thin wrappers over the instructions that both families use. Shared-memory addresses are 32-bit.
#pragma once
#include "base.cuh"

// Threads

#if __CUDA_ARCH__ >= 800
DEV int warp_max(int x) { return __reduce_max_sync(WARP, x); }
DEV int warp_min(int x) { return __reduce_min_sync(WARP, x); }
// Tells the compiler that a warp agrees on `x`, so that what depends on it can live in uniform registers.
// A shuffle would do too, but it queues behind the tensor cores' reads of shared memory.
DEV int uniform(int x) { return __reduce_or_sync(WARP, x); }
#else
DEV int warp_max(int x) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2) x = max(x, __shfl_xor_sync(WARP, x, distance));
  return x;
}
DEV int warp_min(int x) { return ~warp_max(~x); }
DEV int uniform(int x) { return x; }
#endif
DEV bool uniform(bool x) { return __any_sync(WARP, x); }
DEV int uniform(u32 x) { return uniform((int)x); }
// Keeps what is computed from `x` inside a loop, where it takes no registers for long.
DEV u32 unhoisted(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}
DEV void named_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEV u32 address(const void* shared) { return (u32)__cvta_generic_to_shared(shared); }

// For a kernel that was launched early, which only Hopper and later cards do: the wait ends when the last kernel's
// writes are all visible.
#if __CUDA_ARCH__ >= 900
DEV void wait_for_last_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEV void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
DEV void wait_for_last_kernel() {}
DEV void start_next_kernel() {}
#endif

// Global memory

DEV void prefetch_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
// An asynchronous copy of 16 bytes, or of zeros unless `read`.
DEV void copy_or_clear(u32 to, const uint4* from, bool read) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(to),
               "l"(from), "r"((u32)read)
               : "memory");
}
DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int GROUPS_LEFT>
DEV void wait_for_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(GROUPS_LEFT) : "memory");
}
DEV void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEV void store_vector(u32 to, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}
// Tensor cores

DEV void load_matrices(u32* r, u32 from) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(from)
               : "memory");
}
DEV void load_matrices_transposed(u32* r, u32 from) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(from)
               : "memory");
}
// Stops the compiler from moving the uses of these registers across this point, such as past an asynchronous product.
template <int N>
DEV void pin(float (&r)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(r[i])::"memory");
}
template <int N>
DEV void pin(u32 (&r)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(r[i])::"memory");
}

// Arithmetic

DEV float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEV float log2_fast(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEV float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Two 16-bit values in one register: bf16 if BRAIN, else fp16.
template <bool BRAIN = BF16>
DEV u32 pack(float low, float high) {
  u32 pair;
  if constexpr (BRAIN) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %2; cvt.rn.f16.f32 b, %1; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(high), "f"(low));
#endif
  }
  return pair;
}
template <bool BRAIN = BF16>
DEV float2 unpack(u32 pair) {
  if constexpr (BRAIN) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 x;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(x.x), "=f"(x.y) : "r"(pair));
  return x;
}
