// What TVM's kernels take from the headers of the host, which NVRTC does not read.
#pragma once

#ifndef INFINITY
#define INFINITY (__int_as_float(0x7f800000))
#endif
#ifndef NAN
#define NAN (__int_as_float(0x7fffffff))
#endif

#define __asm__ asm
#define __volatile__ volatile

// The headers of the 4-bit to 8-bit floats use these without including their definitions.
#define __NV_SILENCE_DEPRECATION_BEGIN
#define __NV_SILENCE_DEPRECATION_END

#ifdef PACKRT_DEFINE_TENSOR_MAP
typedef struct alignas(64) CUtensorMap_st {
  unsigned long long words[16];
} CUtensorMap;
#endif
