// What CUDA C++ has built in, as far as it needs no other thread.
#pragma once
#include <cmath>
#include <cstring>
#include <type_traits>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct int2 {
  int x, y;
};
struct int3 {
  int x, y, z;
};
static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From>
To bits_as(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}
inline float __int_as_float(int x) { return bits_as<float>(x); }
inline int __float_as_int(float x) { return bits_as<int>(x); }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return (std::common_type_t<A, B>)a < (std::common_type_t<A, B>)b ? a : b;
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return (std::common_type_t<A, B>)a < (std::common_type_t<A, B>)b ? b : a;
}
template <class T>
T __ldg(const T* from) {
  return *from;
}
template <class T>
T __ldcs(const T* from) {
  return *from;
}
template <class T>
T __ldcg(const T* from) {
  return *from;
}
template <class T, class X>
T atomicAdd(T* to, X x) {
  const T before = *to;
  return *to += x, before;
}
inline unsigned atomicInc(unsigned* to, unsigned most) {
  const unsigned before = *to;
  return *to = before < most ? before + 1 : 0, before;
}
template <class T>
void atomicOr(T* to, T x) {
  *to |= x;
}
template <class T>
void atomicAnd(T* to, T x) {
  *to &= x;
}
template <class T>
void atomicMax(T* to, T x) {
  *to = max(*to, x);
}
template <class T>
void atomicMin(T* to, T x) {
  *to = min(*to, x);
}
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned places) {
  unsigned x = 0;
  for (int i = 0; i < 4; i++) x |= (((unsigned long long)high << 32 | low) >> (places >> 4 * i & 7) * 8 & 255) << 8 * i;
  return x;
}
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }

#include "base.cuh"
