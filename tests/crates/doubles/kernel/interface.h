/* What a kernel that was compiled for the host exports, as `host_kernel`. */
#pragma once

#include <stdint.h>

typedef struct {
  unsigned size, is_pointer;
} HostParameter;

typedef struct {
  unsigned parameter_count, max_threads;
  const HostParameter *parameters;
  /* Each argument is in the low bytes of a word, or behind a word if it is larger. */
  void (*run)(const unsigned grid[3], const unsigned block[3], unsigned shared_memory,
              const uint64_t *arguments);
} HostKernel;
