// Shuffles, conversions and matrix instructions, as NVIDIA's PTX manual defines them.
#pragma once

#include "fibers.h"

namespace host {

// What each lane of the running warp has brought to one instruction.
using Registers = uint32_t[8];

// Two sets take turns, since a lane may be at the next instruction while others read the last.
const Registers *exchange(const void *own, size_t bytes) {
  static Registers sets[2][WARP];
  static unsigned turns[WARP];
  size_t lane = running->number % WARP;
  Registers *set = sets[turns[lane]++ % 2];
  memcpy(set[lane], own, bytes);
  wait(AT_WARP);
  return set;
}

float from_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
float from_bfloat16(uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); }

// mma.m16n8k8 and mma.m16n8k16, with A by rows, B by columns, and float32 sums.
// The registers are D's four, A's, B's, and C's four. Each of A's and B's has two elements.
void multiply(int depth, float (*widen)(uint16_t), void *const *registers) {
  int a_count = depth / 4, b_count = depth / 8;
  Registers own;
  for (int at = 0; at < a_count + b_count; at++) own[at] = *static_cast<uint32_t *>(registers[4 + at]);
  const Registers *lanes = exchange(own, sizeof own);
  // A lane's groupID is its number over 4, and its threadID_in_group is the remainder.
  auto element = [&](int group, int k, int index) {
    return widen(lanes[group * 4 + k % 8 / 2][index] >> k % 2 * 16);
  };
  int lane = running->number % WARP;
  float sums[4];
  for (int i = 0; i < 4; i++) {
    int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    sums[i] = *static_cast<float *>(registers[4 + a_count + b_count + i]);
    for (int k = 0; k < depth; k++)
      sums[i] += element(row % 8, k, row / 8 + k / 8 * 2) * element(column, k, a_count + k / 8);
  }
  for (int i = 0; i < 4; i++) *static_cast<float *>(registers[i]) = sums[i];
}

}  // namespace host

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
  if (mask != ~0u) host::misuse("a shuffle of part of a warp is not imitated");
  memcpy(&value, host::exchange(&value, sizeof value)[lane % host::WARP], sizeof value);
  return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, host::running->number % host::WARP ^ distance);
}
