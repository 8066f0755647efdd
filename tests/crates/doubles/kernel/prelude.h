// Enough of CUDA C++ and of OpenCL C to compile the fixtures' kernels as ordinary C++.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <initializer_list>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
// Blocks run one after another.
#define __shared__ static

struct Extents {
  unsigned x, y, z;
};
static Extents gridDim, blockDim, blockIdx, threadIdx;
static void *dynamic_shared_memory;
static void __syncthreads();
template <class T> T __shfl_sync(unsigned mask, T value, int lane);
template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance);
#define __shfl_xor(value, distance) __shfl_xor_sync(~0u, value, distance)

static size_t __cvta_generic_to_shared(const void *pointer);
inline float __fdividef(float a, float b) { return a / b; }

// The script `build` turns inline PTX into calls of these, with its operands in order.
template <class T> void *operand(const T &variable) { return const_cast<T *>(&variable); }
static void run_ptx(const char *instruction, std::initializer_list<void *> operands);
template <class... T> void ptx(const char *instruction, T... operands) {
  run_ptx(instruction, {operands...});
}

struct CUtensorMap {
  unsigned long long words[16];
};
struct float2 {
  float x, y;
};
struct int2 {
  int x, y;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline int2 make_int2(int x, int y) { return {x, y}; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T min(T a, T b) { return b < a ? b : a; }

#define __kernel
#define __global
#define restrict __restrict__
#define convert_int int
#define convert_float float
#define get_group_id(axis) (&blockIdx.x)[axis]
#define get_local_id(axis) (&threadIdx.x)[axis]
