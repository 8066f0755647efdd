// Runs the function KERNEL over a grid. This is compiled after the prelude and the kernel's source.
#include <string.h>

#include <type_traits>
#include <utility>

#include "fibers.h"
#include "interface.h"
#include "ptx.h"

namespace host {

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

void run(const unsigned grid[3], const unsigned block[3], unsigned shared, const uint64_t *values) {
  gridDim = {grid[0], grid[1], grid[2]};
  blockDim = {block[0], block[1], block[2]};
  arguments = values, shared_bytes = shared;
  dynamic_shared_memory = shared ? malloc(shared) : nullptr;
  size_t threads = size_t(block[0]) * block[1] * block[2];
  Fiber *fibers = COOPERATES ? start_fibers(threads, run_thread) : nullptr;
  for (size_t index = 0; index < size_t(grid[0]) * grid[1] * grid[2]; index++) {
    blockIdx = position(index, gridDim);
    if (fibers) {
      run_block(fibers, threads, index % 2);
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

extern "C" __attribute__((visibility("default")))
const HostKernel host_kernel = {host::Kernel::count, MAX_THREADS, host::Kernel::parameters, host::run};
