/* Every tvm-ffi function, declared by tvm-ffi's own headers, with good and bad arguments. */
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "check.h"

#define BYTES(text) (&(TVMFFIByteArray){text, sizeof text - 1})
#define CELL(type, object) ((type*)((TVMFFIObject*)(object) + 1))
#define INT(number) ((TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = number})
#define POINTING(index, pointer) ((TVMFFIAny){.type_index = index, .v_ptr = (void*)(pointer)})
#define ARGS(...) (TVMFFIAny[]){__VA_ARGS__}, (int)(sizeof((TVMFFIAny[]){__VA_ARGS__}) / sizeof(TVMFFIAny))

static const char* last_error(void) {
  static char text[1024];
  TVMFFIObjectHandle error;
  TVMFFIErrorMoveFromRaised(&error);
  if (error) {
    TVMFFIErrorCell* cell = CELL(TVMFFIErrorCell, error);
    snprintf(text, sizeof text, "%s: %s", cell->kind.data, cell->message.data);
    TVMFFIObjectDecRef(error);
  }
  return text;
}

static TVMFFIAny result;

static int call(TVMFFIObjectHandle function, TVMFFIAny* args, int count) {
  result = (TVMFFIAny){0};
  return TVMFFIFunctionCall(function, args, count, &result);
}

static int call_global(const char* name, TVMFFIAny* args, int count) {
  TVMFFIObjectHandle function;
  CHECK(TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function) == 0 && function);
  int status = call(function, args, count);
  TVMFFIObjectDecRef(function);
  return status;
}

static int call_method(TVMFFIAny module, const char* name, TVMFFIAny* args, int count) {
  OK(call_global("ffi.ModuleGetFunction", ARGS(module, POINTING(kTVMFFIRawStr, name), INT(1))));
  TVMFFIObjectHandle function = result.v_obj;
  int status = call(function, args, count);
  TVMFFIObjectDecRef(function);
  return status;
}

static int echo(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* out) {
  (void)self;
  if (count == 1) return TVMFFIAnyViewToOwnedAny(args, out);
  TVMFFIErrorSetRaisedFromCStrParts("ValueError", (const char*[]){"bad ", NULL, "7"}, 3);
  return -1;
}

static int same(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* out) {
  return (void)self, (void)count, *out = *args, 0;
}

static void count_call(void* counter) { ++*(int*)counter; }

static void test_functions(void) {
  int deleted = 0;
  TVMFFIObjectHandle function, found;
  OK(TVMFFIFunctionCreate(&deleted, echo, count_call, &function));
  FAILS(TVMFFIFunctionCreate(NULL, NULL, NULL, &found), "null");
  OK(TVMFFIFunctionSetGlobal(BYTES("test.echo"), function, 0));
  TVMFFIMethodInfo info = {.name = *BYTES("test.echo"), .method = POINTING(kTVMFFIFunction, function)};
  FAILS(TVMFFIFunctionSetGlobalFromMethodInfo(&info, 0), "already");
  OK(TVMFFIFunctionSetGlobalFromMethodInfo(&info, 1));
  FAILS(TVMFFIFunctionSetGlobalFromMethodInfo(NULL, 1), "null");
  FAILS(TVMFFIFunctionSetGlobal(BYTES("test.null"), NULL, 0), "function");
  FAILS(TVMFFIFunctionGetGlobal(NULL, &found), "null");
  CHECK(TVMFFIFunctionGetGlobal(BYTES("absent"), &found) == 0 && !found);
  CHECK(TVMFFIEnvModLookupFromImports(NULL, "ffi.String", &found) == 0 && found);
  FAILS(TVMFFIEnvModLookupFromImports(NULL, "absent", &found), "absent");
  OK(TVMFFIFunctionCreate(NULL, same, NULL, &found));
  OK(TVMFFIFunctionSetGlobal(BYTES("test.same"), found, 0));
  OK(TVMFFIObjectDecRef(found));
  OK(TVMFFIEnvModLookupFromImports(NULL, "test.same", &found));
  CHECK(call(found, ARGS(POINTING(kTVMFFIDLTensorPtr, &deleted))) == 0 && result.v_ptr == &deleted);

  OK(call(function, ARGS(POINTING(kTVMFFIRawStr, "7 bytes"))));
  CHECK(result.type_index == kTVMFFISmallStr && strcmp(result.v_bytes, "7 bytes") == 0);
  FAILS(call(function, ARGS(POINTING(40, NULL))), "40");
  FAILS(call_global("vm.builtin.invoke_closure", ARGS(INT(0), info.method)), "ValueError: bad 7");
  FAILS(call_global("ffi.String", NULL, 1), "arguments");
  FAILS(call(NULL, NULL, 0), "function");
  FAILS(TVMFFIFunctionCall(function, NULL, 0, NULL), "null");
  FAILS(TVMFFIAnyViewToOwnedAny(NULL, &result), "null");
  OK(call_global("ffi.FunctionRemoveGlobal", ARGS(POINTING(kTVMFFIRawStr, "test.echo"))));
  CHECK((TVMFFIObjectIncRef(function) | TVMFFIObjectDecRef(function)) == 0 && deleted == 0);
  CHECK(TVMFFIObjectDecRef(function) == 0 && deleted == 1);
  OK(TVMFFIObjectIncRef(NULL) | TVMFFIObjectDecRef(NULL));

  OK(TVMFFIObjectCreateOpaque(&deleted, kTVMFFIOpaquePyObject, count_call, &found));
  FAILS(call(found, NULL, 0), "function");
  CHECK(CELL(TVMFFIOpaqueObjectCell, found)->handle == &deleted);
  CHECK(TVMFFIObjectDecRef(found) == 0 && deleted == 2);
  FAILS(TVMFFIObjectCreateOpaque(NULL, kTVMFFIStr, NULL, &found), "65");
}

static void test_errors_and_text(void) {
  TVMFFIObjectHandle cause, error, moved;
  TVMFFIVersion version;
  DLDataType dtype;
  TVMFFIGetVersion(&version);
  TVMFFIGetVersion(NULL);
  CHECK(version.major == TVM_FFI_VERSION_MAJOR && version.minor == TVM_FFI_VERSION_MINOR);
  OK(TVMFFIErrorCreate(BYTES("KeyError"), BYTES("why"), TVMFFIBacktrace(NULL, 0, NULL, 0), &cause));
  FAILS(TVMFFIErrorCreate(NULL, BYTES(""), BYTES(""), &error), "null");
  OK(TVMFFIErrorCreateWithCauseAndExtraContext(BYTES("E"), BYTES("m"), BYTES("a"), cause, NULL, &error));
  TVMFFIErrorCell* cell = CELL(TVMFFIErrorCell, error);
  cell->update_backtrace(error, BYTES("b"), kTVMFFIBacktraceUpdateModeAppend);
  CHECK(strcmp(cell->backtrace.data, "ab") == 0 && cell->cause_chain == cause);
  TVMFFIErrorSetRaised(error);
  TVMFFIErrorMoveFromRaised(NULL);
  TVMFFIErrorMoveFromRaised(&moved);
  CHECK(moved == error);
  OK(TVMFFIObjectDecRef(cause) | TVMFFIObjectDecRef(error) | TVMFFIObjectDecRef(moved));
  TVMFFIErrorSetRaisedFromCStr(NULL, NULL);
  CHECK(strcmp(last_error(), "RuntimeError: ") == 0);

  CHECK(TVMFFIStringFromByteArray(BYTES("8 bytes!"), &result) == 0 && result.type_index == kTVMFFIStr);
  CHECK(strcmp(CELL(TVMFFIByteArray, result.v_obj)->data, "8 bytes!") == 0);
  OK(TVMFFIObjectDecRef(result.v_obj) | TVMFFIBytesFromByteArray(BYTES("a\0b"), &result));
  CHECK(result.type_index == kTVMFFISmallBytes && result.small_str_len == 3);
  FAILS(TVMFFIStringFromByteArray(&(TVMFFIByteArray){NULL, 1}, &result), "null");
  FAILS(TVMFFIBytesFromByteArray(BYTES(""), NULL), "null");
  const int64_t padded[] = {-5, -1, -1}, wide[] = {-1, 0, 0};
  OK(TVMFFIBigIntFromByteArray(&(TVMFFIByteArray){(const char*)padded, 24}, &result));
  CHECK(result.type_index == kTVMFFIInt && result.v_int64 == -5);
  CHECK(TVMFFIBigIntGetContentByteArray(&result).size == 8);
  OK(TVMFFIBigIntFromByteArray(&(TVMFFIByteArray){(const char*)wide, 24}, &result));
  TVMFFIByteArray words = TVMFFIBigIntGetContentByteArray(&result);
  CHECK(result.type_index == kTVMFFIBigInt && words.size == 16 && !memcmp(words.data, wide, 16));
  OK(TVMFFIObjectDecRef(result.v_obj));
  FAILS(TVMFFIBigIntFromByteArray(BYTES("odd"), &result), "whole");
  CHECK(TVMFFIDataTypeFromString(BYTES("int8x4"), &dtype) == 0 && dtype.lanes == 4);
  CHECK(TVMFFIDataTypeToString(&dtype, &result) == 0 && strcmp(result.v_bytes, "int8x4") == 0);
  FAILS(TVMFFIDataTypeFromString(BYTES("real"), &dtype), "real");
  FAILS(TVMFFIDataTypeToString(&(DLDataType){200, 8, 1}, &result), "200");
}

static int refuse(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                  void (*set_error)(void*, const char*, const char*)) {
  (void)prototype, (void)out, set_error(context, "MemoryError", "the host said no");
  return -1;
}

static void test_tensors(void) {
  int64_t four = 4, two = 2;
  DLTensor prototype = {NULL, CPU, 1, F32, &four, NULL, 0};
  TVMFFIObjectHandle tensor, view, twin;
  DLManagedTensor* legacy;
  DLManagedTensorVersioned* versioned;
  DLPackManagedTensorAllocator previous;
  OK(TVMFFIEnvSetDLPackManagedTensorAllocator(refuse, 0, &previous));
  CHECK(!previous && TVMFFIEnvGetDLPackManagedTensorAllocator() == refuse);
  FAILS(TVMFFIEnvTensorAlloc(&prototype, &tensor), "the host said no");
  OK(TVMFFIEnvSetDLPackManagedTensorAllocator(NULL, 1, NULL) | TVMFFIEnvTensorAlloc(&prototype, &tensor));
  FAILS(TVMFFIEnvTensorAlloc(NULL, &view), "null");

  float* data = CELL(DLTensor, tensor)->data;
  prototype = (DLTensor){data + 1, CPU, 1, F32, &two, &two, 0};
  OK(TVMFFITensorCreateUnsafeView(tensor, &prototype, &view) | TVMFFIObjectDecRef(tensor));
  FAILS(TVMFFITensorCreateUnsafeView(NULL, &prototype, &twin), "tensor");
  OK(TVMFFITensorToDLPack(view, &legacy) | TVMFFITensorToDLPackVersioned(view, &versioned));
  FAILS(TVMFFITensorFromDLPack(legacy, 64, 0, &twin), "aligned");
  FAILS(TVMFFITensorFromDLPackVersioned(versioned, 0, 1, &twin), "contiguous");
  OK(TVMFFITensorFromDLPack(legacy, 4, 0, &twin) | TVMFFIObjectDecRef(twin));
  OK(TVMFFITensorFromDLPackVersioned(versioned, 0, 0, &twin));
  CHECK(CELL(DLTensor, twin)->data == data + 1 && CELL(DLTensor, twin)->strides[0] == 2);
  OK(TVMFFIObjectDecRef(twin) | TVMFFIObjectDecRef(view));
  FAILS(TVMFFITensorFromDLPack(NULL, 0, 0, &twin), "null");
  FAILS(TVMFFITensorToDLPack(NULL, &legacy), "tensor");
}

static void test_types(void) {
  int32_t base = TVMFFITypeGetOrAllocIndex(BYTES("test.Base"), -1, 1, 2, 1, kTVMFFIObject), index;
  int32_t child = TVMFFITypeGetOrAllocIndex(BYTES("test.Child"), -1, 2, 0, 1, base);
  CHECK(base >= kTVMFFIDynObjectBegin && child == base + 1);
  CHECK(TVMFFITypeKeyToIndex(BYTES("test.Child"), &index) == 0 && index == child);
  FAILS(TVMFFITypeKeyToIndex(BYTES("test.None"), &index), "test.None");
  FAILS(TVMFFITypeGetOrAllocIndex(BYTES("test.Orphan"), -1, 1, 0, 1, 9999), "9999");
  CHECK(!TVMFFIGetTypeInfo(9999));

  for (int i = 0; i < 2; i++) {
    OK(TVMFFITypeRegisterField(child, &(TVMFFIFieldInfo){.name = {&"ab"[i], 1}, .offset = 24}));
    OK(TVMFFITypeRegisterMethod(child, &(TVMFFIMethodInfo){.name = *BYTES("m"), .method = INT(i)}));
    OK(TVMFFITypeRegisterMetadata(child, &(TVMFFITypeMetadata){.total_size = 32}));
  }
  OK(TVMFFITypeRegisterAttr(child, BYTES("colour"), &INT(3)));
  const TVMFFITypeInfo* info = TVMFFIGetTypeInfo(child);
  CHECK(info->type_depth == 2 && info->type_ancestors[1]->type_index == base);
  CHECK(info->num_fields == 2 && info->fields[1].name.data[0] == 'b' && info->metadata->total_size == 32);
  CHECK(info->num_methods == 1 && info->methods[0].method.v_int64 == 1);
  const TVMFFITypeAttrColumn* column = TVMFFIGetTypeAttrColumn(BYTES("colour"));
  CHECK(column->data[child - column->begin_index].v_int64 == 3 && !TVMFFIGetTypeAttrColumn(NULL));
  FAILS(TVMFFITypeRegisterField(child, NULL), "null");
  FAILS(TVMFFITypeRegisterMethod(9999, &(TVMFFIMethodInfo){0}), "9999");
  FAILS(TVMFFITypeRegisterMetadata(child, NULL), "null");
  FAILS(TVMFFITypeRegisterAttr(9999, BYTES("colour"), &INT(3)), "9999");
}

static int handles;
static int make_handle(void** out) { return *out = &handles, handles++, 0; }
static int drop_handle(void* handle) { return --*(int*)handle; }
static int signal_pending(void) { return -1; }

static void test_environment(void) {
  void *handle = NULL, *previous = &handle;
  for (int i = 0; i < 2; i++) OK(TVMFFIHandleInitOnce(&handle, make_handle));
  CHECK(handles == 1 && TVMFFIHandleDeinitOnce(&handle, drop_handle) == 0 && !handle && !handles);
  FAILS(TVMFFIHandleInitOnce(NULL, make_handle), "null");
  FAILS(TVMFFIHandleDeinitOnce(&handle, NULL), "null");
  OK(TVMFFIEnvSetStream(kDLHexagon, 1, &handles, &previous));
  CHECK(!previous && TVMFFIEnvGetStream(kDLHexagon, 1) == &handles && !TVMFFIEnvGetStream(kDLCPU, 0));
  FAILS(TVMFFIEnvSetStream(-1, 0, NULL, NULL), "-1");
  OK(TVMFFIEnvCheckSignals() | TVMFFIEnvRegisterCAPI("PyErr_CheckSignals", (void*)signal_pending));
  CHECK(TVMFFIEnvCheckSignals() == -1);
  OK(TVMFFIEnvModRegisterContextSymbol("__unused_slot", &handles));
  FAILS(TVMFFIEnvModRegisterContextSymbol(NULL, NULL), "null");
  FAILS(TVMFFIEnvModRegisterSystemLibSymbol(NULL, &handles), "null");
}

/* A Relax model, the way TVM's own C hosts run one. */
static void run_model(TVMFFIAny executable) {
  float input[16] = {1}, sum = 0;
  DLTensor x = {input, CPU, 2, F32, (int64_t[]){1, 16}, NULL, 0};
  OK(call_method(executable, "vm_load_executable", NULL, 0));
  TVMFFIAny vm = result;
  OK(call_method(vm, "vm_initialization", ARGS(INT(kDLCPU), INT(0), INT(2))));
  OK(call_method(vm, "main", ARGS(POINTING(kTVMFFIDLTensorPtr, &x))));
  TVMFFIAny* outputs = CELL(TVMFFISeqCell, result.v_obj)->data;
  for (int i = 0; i < 4; i++) sum += ((float*)CELL(DLTensor, outputs[0].v_obj)->data)[i];
  CHECK(sum > 0.999 && sum < 1.001);
  OK(TVMFFIObjectDecRef(result.v_obj) | TVMFFIObjectDecRef(vm.v_obj) | TVMFFIObjectDecRef(executable.v_obj));
}

int main(void) {
  test_functions();
  test_errors_and_text();
  test_tensors();
  test_types();
  test_environment();
  OK(call_global("ffi.ModuleLoadFromFile", ARGS(POINTING(kTVMFFIRawStr, "modern/mlp_compiled.so"))));
  run_model(result);
  OK(call_global("ffi.SystemLib", ARGS(POINTING(kTVMFFIRawStr, "mlp_"))));
  run_model(result);
  puts("ffi_api: ok");
  return 0;
}
