#ifndef PACKRT_MATRICES
#define PACKRT_MATRICES
// A warp holds 16 x 16 elements as four squares of 8 x 8: the upper and the lower of the left half,
// then those of the right. Lane 4g + t has elements 2t and 2t + 1 of row g of each square.

// Lane 8s + g gives the address of row g of square s.
#if __CUDA_ARCH__ >= 750
#define PACKRT_LOAD(option, element)                                                           \
  unsigned address = __cvta_generic_to_shared(row);                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];"    \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory")
#else
#define PACKRT_LOAD(option, element)                                                           \
  _Pragma("unroll") for (int s = 0; s < 4; s++) {                                              \
    int g = threadIdx.x % 32 / 4, k = threadIdx.x % 4 * 2;                                     \
    auto at = [&](int down, int across) -> unsigned {                                          \
      return ((const unsigned short*)__shfl_sync(~0u, (long long)row, 8 * s + down))[across];  \
    };                                                                                         \
    to[s] = element(0);                                                                        \
    to[s] |= element(1) << 16;                                                                 \
  }
#define PACKRT_STRAIGHT(n) at(g, k + n)
#define PACKRT_TURNED(n) at(k + n, g)
#endif

__device__ __forceinline__ void packrt_load(unsigned* to, const unsigned* row) {
  PACKRT_LOAD("", PACKRT_STRAIGHT);
}

__device__ __forceinline__ void packrt_load_turned(unsigned* to, const unsigned* row) {
  PACKRT_LOAD(".trans", PACKRT_TURNED);
}

// c += a times the transpose of b.
#define PACKRT_DEEP(type)                                                                      \
  _Pragma("unroll") for (int n = 0; n < 2; n++)                                                \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                         \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
        : "+f"(c[4 * n]), "+f"(c[4 * n + 1]), "+f"(c[4 * n + 2]), "+f"(c[4 * n + 3])           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[n]), "r"(b[n + 2]))

// For a GPU that has no such instruction.
#define PACKRT_BY_SHUFFLES(widened)                                                            \
  _Pragma("unroll 1") for (int k = 0; k < 8; k++)                                              \
    _Pragma("unroll") for (int i = 0; i < 16; i++) {                                           \
      auto from = [&](unsigned word, int g) {                                                  \
        unsigned bits = __shfl_sync(~0u, word, 4 * g + k / 2) >> k % 2 * 16;                   \
        return widened;                                                                        \
      };                                                                                       \
      float left = from(a[i / 8 * 2 + i / 2 % 2], threadIdx.x % 32 / 4);                       \
      c[i % 8] += left * from(b[i / 4], threadIdx.x % 4 * 2 + i % 2);                          \
    }

__device__ __forceinline__ void packrt_multiply_float16(float* c, const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 800
  PACKRT_DEEP("f16");
#elif __CUDA_ARCH__ >= 750
#pragma unroll
  for (int i = 0; i < 4; i++)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[i % 2 * 4]), "+f"(c[i % 2 * 4 + 1]), "+f"(c[i % 2 * 4 + 2]), "+f"(c[i % 2 * 4 + 3])
        : "r"(a[i / 2 * 2]), "r"(a[i / 2 * 2 + 1]), "r"(b[i]));
#else
  PACKRT_BY_SHUFFLES(packrt_from_half(bits))
#endif
}

__device__ __forceinline__ void packrt_multiply_bfloat16(float* c, const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 800
  PACKRT_DEEP("bf16");
#else
  PACKRT_BY_SHUFFLES(packrt_bits<float>(bits << 16))
#endif
}

// On Hopper, a group of four warps multiplies straight from shared memory, in the background.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define PACKRT_IN_GROUPS(...) __VA_ARGS__
#else
#define PACKRT_IN_GROUPS(...)
#endif

__device__ constexpr int packrt_groups_of(int warps) { return PACKRT_IN_GROUPS(warps == 4 ||) false; }

__device__ __forceinline__ int packrt_of_first_lane(int number) { return __shfl_sync(~0u, number, 0); }

// An operand that starts so many vectors into `words`.
__device__ __forceinline__ unsigned long long packrt_describe(const unsigned* words, int vectors, unsigned long long layout) {
  unsigned low = (unsigned)__cvta_generic_to_shared(words) % (1 << 18) / 16 + (unsigned)layout + vectors;
  return layout >> 32 << 32 | low;
}

// Between a thread's writes to shared memory and the barrier after which a group reads them.
__device__ __forceinline__ void packrt_show_groups() {
  PACKRT_IN_GROUPS(asm volatile("fence.proxy.async.shared::cta;" ::: "memory"));
}

__device__ __forceinline__ void packrt_open_products() {
  PACKRT_IN_GROUPS(asm volatile("wgmma.fence.sync.aligned;" ::: "memory"));
}

// It then waits for the batch before this one.
__device__ __forceinline__ void packrt_close_products() {
  PACKRT_IN_GROUPS(asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"));
  PACKRT_IN_GROUPS(asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"));
}

__device__ __forceinline__ void packrt_await_products() {
  PACKRT_IN_GROUPS(asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"));
}

// Or the compiler could use the sum before that wait.
__device__ __forceinline__ void packrt_settle(float* sum) { PACKRT_IN_GROUPS(asm volatile("" : "+f"(*sum))); }
#endif
