// Runs the function KERNEL over a grid. This is compiled after the prelude and the kernel's source.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <type_traits>
#include <utility>

#include "interface.h"

namespace host {

constexpr size_t STACK_SIZE = 64 << 10;

const uint64_t *arguments;

template <class T> T argument(size_t index) {
  T value;
  const void *word = &arguments[index];
  memcpy(&value, sizeof value > 8 ? *static_cast<void *const *>(word) : word, sizeof value);
  return value;
}

template <class> struct Signature;
template <class... T> struct Signature<void(T...)> {
  static constexpr unsigned count = sizeof...(T);
  static constexpr HostParameter parameters[count + 1] = {{sizeof(T), std::is_pointer_v<T>}...};

  template <size_t... I> static void call(void (*kernel)(T...), std::index_sequence<I...>) {
    kernel(argument<T>(I)...);
  }
};
using Kernel = Signature<decltype(KERNEL)>;

void run_thread() { Kernel::call(KERNEL, std::make_index_sequence<Kernel::count>()); }

Extents position(size_t index, Extents size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y),
          unsigned(index / size.x / size.y)};
}

// With barriers, each thread is a fiber, and every round takes all of them to the next barrier.
struct Fiber {
  ucontext_t context;
  char stack[STACK_SIZE];
};
ucontext_t scheduler, *running;
size_t at_barrier;

void run_block_with_barriers(Fiber *fibers, size_t threads) {
  for (Fiber *fiber = fibers; fiber < fibers + threads; fiber++) {
    getcontext(&fiber->context);
    fiber->context.uc_stack = {fiber->stack, 0, STACK_SIZE};
    fiber->context.uc_link = &scheduler;
    makecontext(&fiber->context, run_thread, 0);
  }
  do {
    at_barrier = 0;
    for (size_t thread = 0; thread < threads; thread++) {
      threadIdx = position(thread, blockDim);
      swapcontext(&scheduler, running = &fibers[thread].context);
    }
  } while (at_barrier == threads);
  // Some threads ended while others waited.
  if (at_barrier) abort();
}

void run(const unsigned grid[3], const unsigned block[3], unsigned shared, const uint64_t *values) {
  gridDim = {grid[0], grid[1], grid[2]};
  blockDim = {block[0], block[1], block[2]};
  arguments = values;
  dynamic_shared_memory = shared ? malloc(shared) : nullptr;
  size_t threads = size_t(block[0]) * block[1] * block[2];
  Fiber *fibers = BARRIERS ? static_cast<Fiber *>(malloc(threads * sizeof(Fiber))) : nullptr;
  for (size_t index = 0; index < size_t(grid[0]) * grid[1] * grid[2]; index++) {
    blockIdx = position(index, gridDim);
    if (fibers) {
      run_block_with_barriers(fibers, threads);
      continue;
    }
    for (size_t thread = 0; thread < threads; thread++) {
      threadIdx = position(thread, blockDim);
      run_thread();
    }
  }
  free(fibers);
  free(dynamic_shared_memory);
}

}  // namespace host

static void __syncthreads() {
  host::at_barrier++;
  swapcontext(host::running, &host::scheduler);
}

extern "C" __attribute__((visibility("default")))
const HostKernel host_kernel = {host::Kernel::count, MAX_THREADS, host::Kernel::parameters, host::run};
