/* Two copies of packrt in one process take each other's objects for foreign ones. */
#include <dlfcn.h>
#include <tvm/ffi/c_api.h>

#include "check.h"

#define IN(copy, name) ((__typeof__(name)*)dlsym(copy, #name))
#define TEXT(text) {.type_index = kTVMFFIRawStr, .v_c_str = text}

static void* last_called;
static TVMFFIAny result;

static const char* last_error(void) {
  TVMFFIObjectHandle error;
  IN(last_called, TVMFFIErrorMoveFromRaised)(&error);
  return error ? ((TVMFFIErrorCell*)((TVMFFIObject*)error + 1))->message.data : "";
}

static int call(void* copy, TVMFFIObjectHandle function, TVMFFIAny* args, int count) {
  last_called = copy;
  result = (TVMFFIAny){0};
  return IN(copy, TVMFFIFunctionCall)(function, args, count, &result);
}

static int call_global(void* copy, const char* name, TVMFFIAny* args, int count) {
  TVMFFIObjectHandle function;
  OK(IN(copy, TVMFFIFunctionGetGlobal)(&(TVMFFIByteArray){name, strlen(name)}, &function));
  return call(copy, function, args, count);
}

int main(int argc, char** argv) {
  void *first = dlopen(argv[1], RTLD_NOW), *second = dlopen(argv[2], RTLD_NOW);
  last_called = first;
  CHECK(argc == 3 && first && second && first != second);

  OK(call_global(first, "ffi.ModuleLoadFromFile", (TVMFFIAny[]){TEXT("modern/kernels.so")}, 1));
  TVMFFIAny lookup[] = {result, TEXT("is_even"), {.type_index = kTVMFFIInt}};
  FAILS(call_global(second, "ffi.ModuleGetFunction", lookup, 3), "module");

  /* A function has a public layout, so any runtime can call it. */
  OK(call_global(first, "ffi.ModuleGetFunction", lookup, 3));
  OK(call(second, result.v_obj, &(TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = 2}, 1));
  CHECK(result.v_int64 == 1);
  return 0;
}
