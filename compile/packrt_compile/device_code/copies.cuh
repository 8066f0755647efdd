#ifndef PACKRT_COPIES
#define PACKRT_COPIES
// How many slices of that size fit in shared memory. The host asks for room for the most, and packrt
// gives it as much of that as the device has.
__device__ constexpr int packrt_stages(int bytes, int fixed, int most) {
  int room = (__CUDA_ARCH__ == 900 ? 227 : __CUDA_ARCH__ >= 800 ? 99 : __CUDA_ARCH__ >= 700 ? 64 : 48) * 1024 - fixed;
  return room / bytes < most ? room / bytes : most;
}

// Starts to copy 16 bytes into shared memory, or as many zeros.
__device__ __forceinline__ void packrt_copy(unsigned* to, const void* from, bool is_there) {
#if __CUDA_ARCH__ >= 800
  unsigned address = __cvta_generic_to_shared(to), bytes = is_there ? 16 : 0;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(address), "l"(from), "r"(bytes) : "memory");
#else
  *(uint4*)to = is_there ? *(const uint4*)from : make_uint4(0, 0, 0, 0);
#endif
}

__device__ __forceinline__ void packrt_close_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's batches of copies but the last few.
__device__ __forceinline__ void packrt_await_copies(int pending) {
#if __CUDA_ARCH__ >= 800
#define PACKRT_AWAIT(n) if (pending >= n) asm volatile("cp.async.wait_group " #n ";" ::: "memory")
  PACKRT_AWAIT(7); else PACKRT_AWAIT(6); else PACKRT_AWAIT(5); else PACKRT_AWAIT(4);
  else PACKRT_AWAIT(3); else PACKRT_AWAIT(2); else PACKRT_AWAIT(1); else PACKRT_AWAIT(0);
#endif
}
#endif
