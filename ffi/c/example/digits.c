/* Runs a Relax model, the digit classifier: digits examples/assets/digits.so < examples/assets/digits.txt */
#include <stdio.h>
#include <stdlib.h>
#include <tvm/runtime/c_runtime_api.h>

static void check(int status) {
  if (status != 0) {
    fprintf(stderr, "%s\n", TVMGetLastError());
    exit(1);
  }
}

/* Calls one of a module's functions, and gives the handle that it returns. */
static void* call(TVMModuleHandle module, const char* name, TVMValue* args, int* codes, int count) {
  TVMFunctionHandle function;
  TVMValue result;
  int code;
  check(TVMModGetFunction(module, name, 0, &function));
  if (!function) {
    fprintf(stderr, "the module has no function `%s`\n", name);
    exit(1);
  }
  check(TVMFuncCall(function, args, codes, count, &result, &code));
  TVMFuncFree(function);
  return result.v_handle;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s LIBRARY < IMAGES\n", argv[0]);
    return 1;
  }
  TVMModuleHandle library;
  check(TVMModLoadFromFile(argv[1], "", &library));
  TVMModuleHandle vm = call(library, "vm_load_executable", NULL, NULL, 0);
  /* A device type, a device id, and TVM's number for an allocator, which is ignored. */
  TVMValue device[3] = {{.v_int64 = kDLCPU}, {.v_int64 = 0}, {.v_int64 = 2}};
  call(vm, "vm_initialization", device, (int[]){kTVMArgInt, kTVMArgInt, kTVMArgInt}, 3);

  TVMFunctionHandle get_item;
  TVMArrayHandle image;
  check(TVMFuncGetGlobal("runtime.ArrayGetItem", &get_item));
  check(TVMArrayAlloc((int64_t[]){1, 64}, 2, kDLFloat, 32, 1, kDLCPU, 0, &image));
  for (int label; scanf("%d", &label) == 1;) {
    float pixels[64] = {0};
    for (int i = 0; i < 64 && scanf("%f", &pixels[i]) == 1; i++) pixels[i] /= 16;
    check(TVMArrayCopyFromBytes(image, pixels, sizeof pixels));

    /* The result is a tuple of the scores and the digit. */
    void* tuple = call(vm, "main", &(TVMValue){.v_handle = image}, (int[]){kTVMNDArrayHandle}, 1);
    TVMValue second[2] = {{.v_handle = tuple}, {.v_int64 = 1}}, item;
    int code;
    int64_t digit;
    check(TVMFuncCall(get_item, second, (int[]){kTVMObjectHandle, kTVMArgInt}, 2, &item, &code));
    check(TVMArrayCopyToBytes(item.v_handle, &digit, sizeof digit));
    printf("the image shows a %d; the model says %d\n", label, (int)digit);
    TVMArrayFree(item.v_handle);
    TVMObjectFree(tuple);
  }
  TVMArrayFree(image);
  TVMFuncFree(get_item);
  TVMModFree(vm);
  TVMModFree(library);
  return 0;
}
