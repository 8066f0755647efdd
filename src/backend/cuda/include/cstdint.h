// Stands in for <cuda/std/cstdint>, with the names that TVM's kernels take from it.
#pragma once

namespace cuda::std {
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
}  // namespace cuda::std
