// Loads the library of cpp_styles.cc twice, as a server that swaps models would, and calls it.
#include <tvm/ffi/tvm_ffi.h>

#include <cstdio>

namespace ffi = tvm::ffi;

int main(int, char** argv) {
  float data[4] = {1, 2, 3, 4};
  int64_t four = 4, one = 1;
  DLTensor x{data, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &four, &one, 0};
  for (int load = 0; load < 2; load++) {
    ffi::Any module = ffi::Function::GetGlobalRequired("ffi.ModuleLoadFromFile")(ffi::String(argv[1]));
    auto styles = ffi::Function::GetGlobalRequired("ffi.ModuleGetFunction")(module, "styles", false);
    auto odd = styles.cast<ffi::Function>()(&x).cast<ffi::Array<ffi::Any>>()[1].cast<ffi::Tensor>();
    TVM_FFI_ICHECK_EQ(static_cast<float*>(odd.data_ptr())[2], 5);
  }
  std::puts("cpp_host: ok");
}
