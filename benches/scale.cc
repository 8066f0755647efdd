// `scale` of examples/kernels, with the same checks, in C++.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

using tvm::ffi::TensorView;

static float* Floats(TensorView tensor) {
  TVM_FFI_CHECK(tensor.dtype() == (DLDataType{kDLFloat, 32, 1}), TypeError) << "expected float32";
  TVM_FFI_CHECK(tensor.device().device_type == kDLCPU, ValueError) << "expected the CPU";
  TVM_FFI_CHECK(tensor.IsContiguous(), ValueError) << "expected a contiguous tensor";
  return reinterpret_cast<float*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset());
}

static void Scale(TensorView x, double factor, TensorView out) {
  TVM_FFI_CHECK(x.ndim() == out.ndim(), ValueError) << "expected equal ranks";
  for (int axis = 0; axis < x.ndim(); ++axis) {
    TVM_FFI_CHECK(x.size(axis) == out.size(axis), ValueError) << "expected equal shapes";
  }
  float *to = Floats(out), *from = Floats(x);
  for (int64_t at = 0, count = x.numel(); at < count; ++at) to[at] = from[at] * static_cast<float>(factor);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, Scale);
