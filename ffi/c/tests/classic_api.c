/* Every function of c_runtime_api.h, with good and bad arguments. */
#include <tvm/runtime/c_backend_api.h>

#include "check.h"

static const char* last_error(void) { return TVMGetLastError(); }

typedef struct {
  TVMValue value;
  int code;
} Coded;

#define INT(number) ((Coded){{.v_int64 = number}, kTVMArgInt})
#define TEXT(text) ((Coded){{.v_str = text}, kTVMStr})
#define HANDLE(handle, code) ((Coded){{.v_handle = handle}, code})
#define ARGS(...) (Coded[]){__VA_ARGS__}, (int)(sizeof((Coded[]){__VA_ARGS__}) / sizeof(Coded))

static Coded result;

static int call(TVMFunctionHandle function, const Coded* args, int count) {
  TVMValue values[16];
  int codes[16];
  for (int i = 0; i < count; i++) values[i] = args[i].value, codes[i] = args[i].code;
  return TVMFuncCall(function, values, codes, count, &result.value, &result.code);
}

static int call_global(const char* name, const Coded* args, int count) {
  TVMFunctionHandle function;
  CHECK(TVMFuncGetGlobal(name, &function) == 0 && function);
  int status = call(function, args, count);
  OK(TVMFuncFree(function));
  return status;
}

static int call_method(TVMModuleHandle module, const char* name, const Coded* args, int count) {
  TVMFunctionHandle function;
  CHECK(TVMModGetFunction(module, name, 0, &function) == 0 && function);
  int status = call(function, args, count);
  OK(TVMFuncFree(function));
  return status;
}

static TVMArrayHandle floats(int64_t count) {
  TVMArrayHandle array;
  OK(TVMArrayAlloc(&count, 1, kDLFloat, 32, 1, kDLCPU, 0, &array));
  return array;
}

static int identity(TVMValue* args, int* codes, int count, TVMRetValueHandle ret, void* resource) {
  (void)resource;
  if (count == 0) {
    TVMAPISetLastError("ValueError: bad 7");
    return -1;
  }
  FAILS(TVMCFuncSetReturn(ret, args, codes, 2), "expected 1");
  FAILS(TVMCFuncSetReturn(ret, NULL, codes, 1), "null");
  return TVMCFuncSetReturn(ret, args, codes, 1);
}

static void count_call(void* counter) { ++*(int*)counter; }

static void test_functions(void) {
  int finalized = 0, count;
  TVMFunctionHandle echo, found;
  const char** names;
  CHECK(strcmp(TVMGetLastError(), "") == 0);
  FAILS(TVMFuncCreateFromCFunc(NULL, NULL, NULL, &echo), "TVMFuncCreateFromCFunc");
  OK(TVMFuncCreateFromCFunc(identity, &finalized, count_call, &echo));
  OK(TVMFuncRegisterGlobal("test.echo", echo, 0));
  FAILS(TVMFuncRegisterGlobal("test.echo", echo, 0), "already registered");
  OK(TVMFuncRegisterGlobal("test.echo", echo, 1));
  FAILS(TVMFuncRegisterGlobal(NULL, echo, 1), "null");
  FAILS(TVMFuncRegisterGlobal("test.null", NULL, 1), "null");
  CHECK(TVMFuncGetGlobal("test.absent", &found) == 0 && !found);
  FAILS(TVMFuncGetGlobal(NULL, &found), "null");
  FAILS(TVMFuncGetGlobal("test.echo", NULL), "null");
  OK(TVMFuncListGlobalNames(&count, &names));
  while (count > 0 && strcmp(names[count - 1], "test.echo")) count--;
  CHECK(count > 0);
  FAILS(TVMFuncListGlobalNames(NULL, &names), "null");

  /* Directly, and through the runtime's own values by way of a built-in. */
  for (int through = 0; through < 2; through++) {
#define ECHO(x) \
  (through ? call_global("vm.builtin.invoke_closure", ARGS(INT(0), HANDLE(echo, 10), x)) : call(echo, ARGS(x)))
    TVMByteArray bytes = {"\0\1\0", 3};
    TVMArrayHandle array = floats(2);
    CHECK(ECHO(INT(-5)) == 0 && result.code == kTVMArgInt && result.value.v_int64 == -5);
    CHECK(ECHO(TEXT("some text")) == 0 && strcmp(result.value.v_str, "some text") == 0);
    CHECK(ECHO(HANDLE(&bytes, kTVMBytes)) == 0 && result.code == kTVMBytes);
    TVMByteArray* returned = result.value.v_handle;
    CHECK(returned->size == 3 && returned->data[1] == 1 && TVMByteArrayFree(returned) == 0);
    CHECK(ECHO(((Coded){{.v_type = {kDLUInt, 1, 1}}, kTVMDataType})) == 0);
    CHECK(result.code == kTVMStr && strcmp(result.value.v_str, "bool") == 0);
    CHECK(ECHO(HANDLE(array, kTVMNDArrayHandle)) == 0 && result.code == kTVMNDArrayHandle);
    CHECK(((DLTensor*)result.value.v_handle)->data == array->data);
    OK(TVMArrayFree(array) | TVMArrayFree(result.value.v_handle));
    FAILS(ECHO(((Coded){{0}, 99})), "99");
  }
  FAILS(call(echo, NULL, 0), "ValueError: bad 7");
  FAILS(call(NULL, NULL, 0), "TVMFuncCall");
  FAILS(TVMFuncCall(echo, NULL, NULL, 1, &result.value, &result.code), "TVMFuncCall");
  FAILS(TVMFuncCall(echo, NULL, NULL, -1, &result.value, &result.code), "-1");
  FAILS(TVMFuncCall(echo, NULL, NULL, 0, NULL, NULL), "null");

  Coded kept = HANDLE(&echo, kTVMObjectRValueRefArg), text = TEXT("text");
  CHECK(TVMCbArgToReturn(&kept.value, &kept.code) == 0 && kept.code == kTVMPackedFuncHandle);
  FAILS(TVMCbArgToReturn(&text.value, &text.code), "string");
  FAILS(TVMCbArgToReturn(NULL, NULL), "null");
  OK(TVMFuncRemoveGlobal("test.echo") | TVMFuncRemoveGlobal("test.echo") | TVMFuncFree(echo));
  FAILS(TVMFuncRemoveGlobal(NULL), "null");
  CHECK(finalized == 0 && TVMFuncFree(kept.value.v_handle) == 0 && finalized == 1);
  OK(TVMFuncFree(NULL) | TVMModFree(NULL) | TVMObjectFree(NULL) | TVMArrayFree(NULL));
}

static int references;
static void retain(void* object) { (void)object, references++; }
static void release(void* object) { (void)object, references--; }

static void test_errors(void) {
  TVMAPISetLastError("plain text");
  CHECK(strcmp(TVMGetLastError(), "plain text") == 0 && !TVMGetLastBacktrace());
  TVMAPISetLastError(NULL);
  CHECK(!TVMGetLastPythonError());
  OK(TVMBackendRegisterEnvCAPI("Py_IncRef", (void*)retain));
  OK(TVMBackendRegisterEnvCAPI("Py_DecRef", (void*)release));
  FAILS(TVMBackendRegisterEnvCAPI("Py_Other", NULL), "Py_Other");
  TVMAPISetLastPythonError(&references);
  CHECK(TVMGetLastPythonError() == &references && references == 1);
  TVMDropLastPythonError();
  CHECK(!TVMGetLastPythonError() && references == 0);
}

static void count_deletion(DLManagedTensor* managed) { count_call(managed->manager_ctx); }

static void test_arrays(void) {
  TVMArrayHandle array, other = floats(3);
  int64_t three = 3, step = 2, negative = -1, huge[2] = {1LL << 62, 8}, large = 1LL << 55, zero = 0;
  FAILS(TVMArrayAlloc(NULL, 1, 2, 32, 1, 1, 0, &array), "null");
  FAILS(TVMArrayAlloc(&three, -1, 2, 32, 1, 1, 0, &array), "-1");
  FAILS(TVMArrayAlloc(&negative, 1, 2, 32, 1, 1, 0, &array), "negative");
  FAILS(TVMArrayAlloc(huge, 2, 2, 32, 1, 1, 0, &array), "overflows");
  FAILS(TVMArrayAlloc(&large, 1, 2, 32, 1, 1, 0, &array), "MemoryError");
  FAILS(TVMArrayAlloc(&three, 1, 200, 32, 1, 1, 0, &array), "200");
  FAILS(TVMArrayAlloc(&three, 1, 2, 24, 1, 1, 0, &array), "float24");
  FAILS(TVMArrayAlloc(&three, 1, 2, 32, 0, 1, 0, &array), "0 lanes");
  FAILS(TVMArrayAlloc(&three, 1, 2, 32, 1, 99, 0, &array), "99");
  FAILS(TVMArrayAlloc(&three, 1, 2, 32, 1, 1, -1, &array), "-1");
  FAILS(TVMArrayAlloc(&three, 1, 2, 32, 1, 1, 0, NULL), "null");
  OK(TVMArrayAlloc(&zero, 1, 2, 32, 1, 1, 0, &array) | TVMArrayCopyFromBytes(array, NULL, 0));
  OK(TVMArrayFree(array));
  for (int bits = 1; bits <= 4; bits += 3) {
    OK(TVMArrayAlloc(&three, 1, kDLUInt, bits, 1, 1, 0, &array));
    CHECK(array->dtype.code == kDLUInt && array->dtype.bits == bits);
    OK(TVMArrayCopyFromBytes(array, "\1\0\1", 3) | TVMArrayFree(array));
  }

  float memory[7] = {0, 1, 2, 3, 4, 5, 6}, copy[3];
  unsigned index;
  DLTensor odd = {memory, CPU, 1, F32, &three, &step, sizeof(float)};
  CHECK(!other->strides && other->byte_offset == 0 && (size_t)other->data % 128 == 0);
  CHECK(TVMArrayGetTypeIndex(other, &index) == 0 && index == 2);
  FAILS(TVMArrayGetTypeIndex(NULL, &index), "null");
  OK(TVMArrayCopyFromTo(&odd, other, NULL) | TVMArrayCopyToBytes(other, copy, sizeof copy));
  CHECK(copy[0] == 1 && copy[1] == 3 && copy[2] == 5);
  FAILS(TVMArrayCopyToBytes(other, copy, 8), "expected 12 bytes");
  FAILS(TVMArrayCopyFromBytes(other, NULL, 12), "null");
  FAILS(TVMArrayCopyFromTo(NULL, other, NULL), "null");
  array = floats(4);
  FAILS(TVMArrayCopyFromTo(array, other, NULL), "16 and 12");
  OK(TVMArrayFree(array));

  int deletions = 0;
  DLManagedTensor lent = {odd, &deletions, count_deletion}, *exported;
  OK(TVMArrayFromDLPack(&lent, &array) | TVMArrayToDLPack(array, &exported) | TVMArrayFree(array));
  CHECK(exported->dl_tensor.data == memory && exported->dl_tensor.strides[0] == 2 && !deletions);
  TVMDLManagedTensorCallDeleter(exported);
  TVMDLManagedTensorCallDeleter(NULL);
  CHECK(deletions == 1);
  FAILS(TVMArrayFromDLPack(NULL, &array), "null");
  FAILS(TVMArrayToDLPack(NULL, &exported), "null");
  OK(TVMArrayFree(other));
}

static void test_devices(void) {
  TVMStreamHandle stream = &stream;
  CHECK(TVMStreamCreate(kDLCPU, 0, &stream) == 0 && !stream);
  OK(TVMSetStream(kDLCPU, 0, stream) | TVMStreamStreamSynchronize(kDLCPU, 0, stream, NULL));
  OK(TVMSynchronize(kDLCPU, 0, stream) | TVMStreamFree(kDLCPU, 0, stream));
  FAILS(TVMStreamCreate(kDLCPU, 0, NULL), "null");
  FAILS(TVMStreamCreate(99, 0, &stream), "99");
  FAILS(TVMSetStream(99, 0, NULL), "99");
  FAILS(TVMSynchronize(99, 0, NULL), "99");
  FAILS(TVMStreamStreamSynchronize(99, 0, NULL, NULL), "99");
  FAILS(TVMStreamFree(99, 0, NULL), "99");

  void *first, *second;
  int64_t one = 1;
  OK(TVMDeviceAllocDataSpace(CPU, 4, 4096, F32, &first));
  OK(TVMDeviceAllocDataSpaceWithScope(CPU, 1, &one, F32, "global", &second));
  DLTensor from = {first, CPU, 1, F32, &one, NULL, 0}, to = {second, CPU, 1, F32, &one, NULL, 0};
  *(float*)first = 7;
  CHECK((size_t)first % 4096 == 0 && TVMDeviceCopyDataFromTo(&from, &to, NULL) == 0);
  CHECK(*(float*)second == 7);
  FAILS(TVMDeviceCopyDataFromTo(&from, NULL, NULL), "null");
  OK(TVMDeviceFreeDataSpace(CPU, first) | TVMDeviceFreeDataSpace(CPU, second));
  FAILS(TVMDeviceFreeDataSpace(CPU, first), "not allocated");
  FAILS(TVMDeviceAllocDataSpace(CPU, (size_t)-1, 64, F32, &first), "MemoryError");
  FAILS(TVMDeviceAllocDataSpace(CPU, 4, 3, F32, &first), "power of two");
  FAILS(TVMDeviceAllocDataSpaceWithScope(CPU, 1, &one, F32, "texture", &first), "texture");
  CHECK(call_global("runtime.GetDeviceAttr", ARGS(INT(99), INT(0), INT(0))) == 0);
  CHECK(result.value.v_int64 == 0);
  FAILS(call_global("runtime.RuntimeEnabled", ARGS(TEXT("abacus"))), "abacus");
}

/* A string that the client allocated, as the Rust bindings do. It does not end in a NUL. */
typedef struct OwnString {
  uint32_t type_index;
  int32_t count;
  void (*deleter)(struct OwnString*);
  const char* data;
  uint64_t size;
} OwnString;

static void mark_deleted(OwnString* string) { string->data = NULL; }

static void test_objects(void) {
  unsigned index;
  char* key;
  int derived;
  OwnString own = {3, 1, mark_deleted, "abcdef", 3};
  CHECK(TVMObjectRetain(&own) == 0 && own.count == 2 && TVMObjectFree(&own) == 0 && own.data);
  OK(call_global("runtime.Array", ARGS(HANDLE(&own, kTVMObjectHandle))));
  Coded array = result;
  CHECK(TVMObjectGetTypeIndex(array.value.v_handle, &index) == 0 && index == 4);
  OK(call_global("runtime.ArrayGetItem", ARGS(array, INT(0))));
  OwnString* item = result.value.v_handle;
  CHECK(result.code == kTVMObjectHandle && item->type_index == 3 && item->size == 3);
  CHECK(memcmp(item->data, "abc", 3) == 0);
  FAILS(call_global("runtime.ArrayGetItem", ARGS(array, INT(1))), "IndexError");
  FAILS(call(array.value.v_handle, NULL, 0), "expected a function");
  CHECK((TVMObjectFree(item) | TVMObjectFree(array.value.v_handle) | TVMObjectFree(&own)) == 0);
  CHECK(!own.data);

  CHECK(TVMObjectTypeKey2Index("runtime.ShapeTuple", &index) == 0 && index == 6);
  CHECK(TVMObjectTypeIndex2Key(7, &key) == 0 && strcmp(key, "runtime.PackedFunc") == 0);
  free(key);
  CHECK(TVMObjectDerivedFrom(2, 0, &derived) == 0 && derived);
  CHECK(TVMObjectDerivedFrom(2, 1, &derived) == 0 && !derived);
  FAILS(TVMObjectTypeKey2Index("no.such", &index), "no.such");
  FAILS(TVMObjectTypeIndex2Key(999, &key), "999");
  FAILS(TVMObjectDerivedFrom(999, 0, &derived), "999");
  FAILS(TVMObjectGetTypeIndex(NULL, &index), "null");
}

static void test_modules(void) {
  TVMModuleHandle classic, modern, ptx;
  TVMFunctionHandle function;
  FAILS(TVMModLoadFromFile("absent.so", "", &classic), "absent.so");
  FAILS(TVMModLoadFromFile("classic/mlp.params", "so", &classic), "file of weights");
  FAILS(TVMModLoadFromFile("classic/kernels.so", "wasm", &classic), "wasm");
  FAILS(TVMModLoadFromFile(NULL, "", &classic), "null");
  OK(TVMModLoadFromFile("classic/kernels.so", "so", &classic));
  OK(TVMModLoadFromFile("modern/kernels.so", NULL, &modern));
  OK(TVMModLoadFromFile("classic/kernels_cuda.ptx", "", &ptx));
  OK(call_global("runtime.ModuleGetSource", ARGS(HANDLE(ptx, 9), TEXT(""))));
  CHECK(strstr(result.value.v_str, ".entry") && TVMModFree(ptx) == 0);
  OK(TVMModImport(classic, modern));
  FAILS(TVMModImport(modern, classic), "cycle");
  FAILS(TVMModImport(classic, NULL), "null");
  CHECK(TVMModGetFunction(classic, "add_f32", 0, &function) == 0 && !function);
  FAILS(TVMModGetFunction(NULL, "add_f32", 0, &function), "null");
  FAILS(call_method(classic, "vector_add", ARGS(INT(1))), "TVMError: ");
  CHECK(TVMBackendGetFuncFromEnv(classic, "is_even", &function) == 0);
  CHECK(call(function, ARGS(INT(4))) == 0 && result.value.v_int64 == 1);
  FAILS(TVMBackendGetFuncFromEnv(classic, "add_int", &function), "add_int");

  /* The caller's own memory, misaligned and with an offset, for kernels of both generations. */
  float memory[8] = {0, 1, 2, 3};
  int64_t three = 3, bad = -3;
  DLTensor in = {memory, CPU, 1, F32, &three, NULL, 4}, out = in, broken = in;
  out.byte_offset = 20, broken.shape = &bad;
  OK(call_method(classic, "vector_add", ARGS(HANDLE(&in, 7), HANDLE(&in, 7), HANDLE(&out, 7))));
  OK(TVMModGetFunction(classic, "add_f32", 1, &function) | TVMModFree(classic) | TVMModFree(modern));
  OK(call(function, ARGS(HANDLE(&in, 7), HANDLE(&out, 7), HANDLE(&out, 7))));
  CHECK(memory[3] == 3 && memory[4] == 0 && memory[5] == 3 && memory[7] == 9);
  FAILS(call(function, ARGS(HANDLE(&broken, 7), HANDLE(&in, 7), HANDLE(&out, 7))), "negative");
  FAILS(call(function, ARGS(HANDLE(NULL, 7), HANDLE(&in, 7), HANDLE(&out, 7))), "add_f32");
  OK(TVMFuncFree(function));
}

static void test_zero_copy_graph(void) {
  TVMModuleHandle factory;
  OK(TVMModLoadFromFile("classic/pair_factory.so", "", &factory));
  OK(call_method(factory, "default", ARGS(((Coded){{.v_device = CPU}, kDLDevice}))));
  TVMModuleHandle executor = result.value.v_handle;
  float memory[6] = {1, 1};
  int64_t two = 2;
  for (int i = 0; i < 3; i++) {
    DLTensor part = {memory + 2 * i, CPU, 1, F32, &two, NULL, 0};
    const char* method = i ? "set_output_zero_copy" : "set_input_zero_copy";
    OK(call_method(executor, method, ARGS(INT(i ? i - 1 : 0), HANDLE(&part, 7))));
  }
  OK(TVMModFree(factory) | call_method(executor, "run", NULL, 0) | TVMModFree(executor));
  CHECK(memory[2] == 1 && memory[3] == 1 && memory[4] == 2 && memory[5] == 2);
}

static void test_linked_system_library(void) {
  OK(call_global("runtime.SystemLib", NULL, 0));
  TVMModuleHandle system = result.value.v_handle;
  CHECK(call_method(system, "add_int", ARGS(INT(2), INT(3))) == 0 && result.value.v_int64 == 5);
  FAILS(TVMBackendRegisterSystemLibSymbol("f", NULL), "null");
  OK(TVMModFree(system));
}

int main(void) {
  test_functions();
  test_errors();
  test_arrays();
  test_devices();
  test_objects();
  test_modules();
  test_zero_copy_graph();
  test_linked_system_library();
  puts("classic_api: ok");
  return 0;
}
