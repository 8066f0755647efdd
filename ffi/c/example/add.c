/* Adds a vector to itself with a compiled kernel of either TVM generation: add LIBRARY FUNCTION */
#include <stdio.h>
#include <stdlib.h>
#include <tvm/runtime/c_runtime_api.h>

static void check(int status) {
  if (status != 0) {
    fprintf(stderr, "%s\n", TVMGetLastError());
    exit(1);
  }
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s LIBRARY FUNCTION\n", argv[0]);
    return 1;
  }
  TVMModuleHandle module;
  TVMFunctionHandle add;
  check(TVMModLoadFromFile(argv[1], "", &module));
  check(TVMModGetFunction(module, argv[2], 0, &add));
  if (!add) {
    fprintf(stderr, "%s has no kernel `%s`\n", argv[1], argv[2]);
    return 1;
  }

  float numbers[3] = {1, 2, 3};
  int64_t shape[1] = {3};
  TVMArrayHandle input, sum;
  check(TVMArrayAlloc(shape, 1, kDLFloat, 32, 1, kDLCPU, 0, &input));
  check(TVMArrayAlloc(shape, 1, kDLFloat, 32, 1, kDLCPU, 0, &sum));
  check(TVMArrayCopyFromBytes(input, numbers, sizeof numbers));

  TVMValue args[3] = {{.v_handle = input}, {.v_handle = input}, {.v_handle = sum}}, result;
  int codes[3] = {kTVMNDArrayHandle, kTVMNDArrayHandle, kTVMNDArrayHandle}, result_code;
  check(TVMFuncCall(add, args, codes, 3, &result, &result_code));
  check(TVMArrayCopyToBytes(sum, numbers, sizeof numbers));
  printf("%g %g %g\n", numbers[0], numbers[1], numbers[2]);

  TVMArrayFree(input);
  TVMArrayFree(sum);
  TVMFuncFree(add);
  TVMModFree(module);
  return 0;
}
