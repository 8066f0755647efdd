/* A program finds the built-ins for language models without asking for them. */
#include <tvm/runtime/c_runtime_api.h>

#include "check.h"

static const char* last_error(void) { return TVMGetLastError(); }

int main(void) {
  _Alignas(64) float logits[] = {1, 3, 2};
  DLTensor tensor = {logits, CPU, 1, F32, (int64_t[]){3}, NULL, 0};
  TVMValue args[] = {{.v_handle = &tensor}, {.v_float64 = 0}, {.v_float64 = 1}, {.v_float64 = 0.5}}, token;
  int types[] = {kTVMDLTensorHandle, kDLFloat, kDLFloat, kDLFloat}, type;
  TVMFunctionHandle sample;
  CHECK(TVMFuncGetGlobal("vm.builtin.sample_top_p_from_logits", &sample) == 0 && sample);
  CHECK(TVMFuncCall(sample, args, types, 4, &token, &type) == 0 && token.v_int64 == 1);
  return TVMFuncFree(sample);
}
