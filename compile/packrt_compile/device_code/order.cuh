#ifndef PACKRT_ORDER
#define PACKRT_ORDER
// Waits for the launch before this one, and lets the one after it start. The other order is slower.
__device__ __forceinline__ void packrt_follow() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Into the second-level cache. Both numbers are multiples of 16.
__device__ __forceinline__ void packrt_prefetch(const void* first, int bytes) {
#if __CUDA_ARCH__ > 900 || defined(__CUDA_ARCH_FEAT_SM90_ALL)  // NVRTC 11 knows Hopper, but not this
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(first), "r"(bytes));
#endif
}
#endif
