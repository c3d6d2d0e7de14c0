// Stands in for warp_ptx.cuh.
#pragma once
#include "ptx.cuh"

inline u32 shared_start() { return 0; }
inline u32 load_word(u32 from) { return model::in_shared<u32>(from); }
inline float2 load_pair(u32 from) { return model::in_shared<float2>(from); }
inline uint4 load_vector(u32 from) { return model::in_shared<uint4>(from); }
inline void store_word(u32 to, u32 x) { model::in_shared<u32>(to) = x; }
inline void store_pair(u32 to, float x, float y) { model::in_shared<float2>(to) = {x, y}; }
inline void add_pair(float2* to, float2 x) { to->x += x.x, to->y += x.y; }

namespace model {
// `a` and `b` are this thread's operands as floats, with PAIR adjacent ones to a register.
template <int PAIR>
void multiply(float* c, const float (&a)[4 * PAIR], const float (&b)[2 * PAIR]) {
  struct Operands {
    float a[4 * PAIR], b[2 * PAIR];
  } own;
  memcpy(own.a, a, sizeof a), memcpy(own.b, b, sizeof b);
  const Note* const board = post(own);
  for (int i = 0; i < 4; i++) {
    double sum = c[i];
    for (int holder = 0; holder < 4; holder++) {
      const auto &left = (const Operands&)board[lane() / 4 * 4 + holder],
                 &right = (const Operands&)board[(lane() % 4 * 2 + i % 2) * 4 + holder];
      for (int k = 0; k < 2 * PAIR; k++) sum += (double)left.a[(k / PAIR * 2 + i / 2) * PAIR + k % PAIR] * right.b[k];
    }
    c[i] = sum;
  }
}
}  // namespace model

inline void mma_16_bits(float* c, const u32* a, const u32* b) {
  float left[8], right[4];
  for (int i = 0; i < 4; i++) left[2 * i] = unpack(a[i]).x, left[2 * i + 1] = unpack(a[i]).y;
  for (int i = 0; i < 2; i++) right[2 * i] = unpack(b[i]).x, right[2 * i + 1] = unpack(b[i]).y;
  model::multiply<2>(c, left, right);
}
inline void mma_tf32(float* c, const u32* a, const u32* b) {
  const auto cut = [](u32 x) { return __uint_as_float(x & 0xffffe000); };
  model::multiply<1>(c, {cut(a[0]), cut(a[1]), cut(a[2]), cut(a[3])}, {cut(b[0]), cut(b[1])});
}
inline u32 round_to_tf32(u32 x) { return (x & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (x + 0x1000) & 0xffffe000; }
