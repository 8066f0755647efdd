/* The C API of TVM 0.8 to 0.20, as packrt implements it.
 *
 * Unless noted, a function returns 0, or -1 with the cause in TVMGetLastError. A null or invalid
 * argument is such a failure. Any thread may call any function. Arguments are borrowed; a handle
 * that comes back through `out` is a reference that the caller frees.
 */
#ifndef TVM_RUNTIME_C_RUNTIME_API_H_
#define TVM_RUNTIME_C_RUNTIME_API_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

/* Generated C code marks its own functions with these, and defines TVM_EXPORTS. */
#ifndef TVM_DLL
#if defined(_WIN32) && defined(TVM_EXPORTS)
#define TVM_DLL __declspec(dllexport)
#elif defined(_WIN32)
#define TVM_DLL __declspec(dllimport)
#else
#define TVM_DLL __attribute__((visibility("default")))
#endif
#endif
#ifdef _MSC_VER
#define TVM_WEAK __declspec(selectany)
#else
#define TVM_WEAK __attribute__((weak))
#endif

/* The last release that had this API. */
#define TVM_VERSION "0.20.0"

#ifdef __cplusplus
extern "C" {
#endif

typedef int64_t tvm_index_t;

/* What a TVMValue holds. Codes travel in an array beside the values. */
typedef enum {
  kTVMArgInt = kDLInt,
  kTVMArgFloat = kDLFloat,
  kTVMOpaqueHandle = 3,
  kTVMNullptr = 4,
  kTVMDataType = 5,
  kDLDevice = 6,
  kTVMDLTensorHandle = 7, /* Any DLTensor*, only lent. */
  kTVMObjectHandle = 8,
  kTVMModuleHandle = 9,
  kTVMPackedFuncHandle = 10,
  kTVMStr = 11,
  kTVMBytes = 12,              /* A TVMByteArray*. */
  kTVMNDArrayHandle = 13,      /* A TVMArrayHandle. */
  kTVMObjectRValueRefArg = 14, /* The address of an object handle; packrt only borrows it. */
  kTVMArgBool = 15,            /* Accepted. Results use kTVMArgInt, which every client knows. */
  kTVMExtBegin = 16,
  kTVMExtEnd = 128
} TVMArgTypeCode;

typedef union {
  int64_t v_int64;
  double v_float64;
  void* v_handle;
  const char* v_str;
  DLDataType v_type;
  DLDevice v_device;
} TVMValue;

typedef struct {
  const char* data;
  size_t size;
} TVMByteArray;

/* The description inside an array object, which starts 16 bytes before it. */
typedef DLTensor* TVMArrayHandle;
typedef void* TVMModuleHandle;
typedef void* TVMFunctionHandle;
typedef void* TVMRetValueHandle;
typedef void* TVMStreamHandle;
typedef void* TVMObjectHandle;

/* A callback. It sets any result with TVMCFuncSetReturn, or an error with TVMAPISetLastError. */
typedef int (*TVMPackedCFunc)(TVMValue* args, int* type_codes, int num_args, TVMRetValueHandle ret,
                              void* resource_handle);
typedef void (*TVMPackedCFuncFinalizer)(void* resource_handle);
typedef int (*TVMExtensionFuncDeclarer)(TVMFunctionHandle register_func_handle);

/* ---- Errors, which are per thread ---- */

/* Text of the form "ValueError: ..." keeps its kind on the way through the runtime. */
TVM_DLL void TVMAPISetLastError(const char* msg);
/* Never null. Valid until it is called again after another error. */
TVM_DLL const char* TVMGetLastError(void);
/* Always null: no backtraces are collected. */
TVM_DLL const char* TVMGetLastBacktrace(void);
/* Makes a Python exception the last error, holding a reference to it. */
TVM_DLL void TVMAPISetLastPythonError(void* py_object);
/* That exception, borrowed, or null if the last error is not one. */
TVM_DLL void* TVMGetLastPythonError(void);
TVM_DLL void TVMDropLastPythonError(void);

/* ---- Modules ---- */

/* Loads a library of either generation, which is trusted. An empty format means the extension. */
TVM_DLL int TVMModLoadFromFile(const char* file_name, const char* format, TVMModuleHandle* out);
/* Lets `mod`'s code call `dep`'s functions. A cycle is refused. */
TVM_DLL int TVMModImport(TVMModuleHandle mod, TVMModuleHandle dep);
/* A missing name gives 0 and null. The function keeps its module alive. */
TVM_DLL int TVMModGetFunction(TVMModuleHandle mod, const char* func_name, int query_imports,
                              TVMFunctionHandle* out);
TVM_DLL int TVMModFree(TVMModuleHandle mod);

/* ---- Functions ---- */

/* The caller owns a returned handle. Returned text lasts until the thread's next returned text. */
TVM_DLL int TVMFuncCall(TVMFunctionHandle func, TVMValue* arg_values, int* type_codes, int num_args,
                        TVMValue* ret_val, int* ret_type_code);
TVM_DLL int TVMFuncFree(TVMFunctionHandle func);
/* `fin`, which may be null, runs when the last reference to the function goes. */
TVM_DLL int TVMFuncCreateFromCFunc(TVMPackedCFunc func, void* resource_handle,
                                   TVMPackedCFuncFinalizer fin, TVMFunctionHandle* out);
/* Copies text, and adds a reference to a handle. `num_ret` must be 1. */
TVM_DLL int TVMCFuncSetReturn(TVMRetValueHandle ret, TVMValue* value, int* type_code, int num_ret);
/* Turns a callback's borrowed handle into an owned one, in place. Text is refused. */
TVM_DLL int TVMCbArgToReturn(TVMValue* value, int* code);
/* Takes its own reference. A taken name fails unless `override` is set. */
TVM_DLL int TVMFuncRegisterGlobal(const char* name, TVMFunctionHandle f, int override);
/* A missing name gives 0 and null. */
TVM_DLL int TVMFuncGetGlobal(const char* name, TVMFunctionHandle* out);
/* The list lasts until the thread's next call of this. */
TVM_DLL int TVMFuncListGlobalNames(int* out_size, const char*** out_array);
/* An unknown name is no error. */
TVM_DLL int TVMFuncRemoveGlobal(const char* name);
/* Does nothing: returned bytes belong to their thread. */
TVM_DLL int TVMByteArrayFree(TVMByteArray* arr);

/* ---- Arrays ---- */

/* Aligned to 128 bytes. Bool is code 1 with 1 bit; codes 6, 7 and 8 are e4m3, e5m2 and float4. */
TVM_DLL int TVMArrayAlloc(const tvm_index_t* shape, int ndim, int dtype_code, int dtype_bits,
                          int dtype_lanes, int device_type, int device_id, TVMArrayHandle* out);
TVM_DLL int TVMArrayFree(TVMArrayHandle handle);
TVM_DLL int TVMArrayGetTypeIndex(TVMArrayHandle handle, unsigned* out_tindex);
/* The three copies take any DLTensor, follow strides and offsets, and need equal sizes. */
TVM_DLL int TVMArrayCopyFromBytes(TVMArrayHandle handle, void* data, size_t nbytes);
TVM_DLL int TVMArrayCopyToBytes(TVMArrayHandle handle, void* data, size_t nbytes);
/* A copy within one GPU is only enqueued; any other has ended on return. */
TVM_DLL int TVMArrayCopyFromTo(TVMArrayHandle from, TVMArrayHandle to, TVMStreamHandle stream);
/* Takes over `from`, in any layout, if it succeeds. */
TVM_DLL int TVMArrayFromDLPack(DLManagedTensor* from, TVMArrayHandle* out);
/* The result keeps the memory until its deleter runs. */
TVM_DLL int TVMArrayToDLPack(TVMArrayHandle from, DLManagedTensor** out);
TVM_DLL void TVMDLManagedTensorCallDeleter(DLManagedTensor* dltensor);

/* ---- Streams. Null is a device's shared stream, and the CPU's only one ---- */

TVM_DLL int TVMStreamCreate(int device_type, int device_id, TVMStreamHandle* out);
TVM_DLL int TVMStreamFree(int device_type, int device_id, TVMStreamHandle stream);
/* Sets the calling thread's stream. On CUDA and ROCm it may be the application's own. */
TVM_DLL int TVMSetStream(int device_type, int device_id, TVMStreamHandle handle);
/* Null waits for the whole device. */
TVM_DLL int TVMSynchronize(int device_type, int device_id, TVMStreamHandle stream);
/* Makes later work on `dst` wait for the work now on `src`. */
TVM_DLL int TVMStreamStreamSynchronize(int device_type, int device_id, TVMStreamHandle src,
                                       TVMStreamHandle dst);

/* ---- Objects: a uint32 type index, an int32 count and a deleter, then the type's fields ---- */

TVM_DLL int TVMObjectGetTypeIndex(TVMObjectHandle obj, unsigned* out_tindex);
TVM_DLL int TVMObjectTypeKey2Index(const char* type_key, unsigned* out_tindex);
/* The caller passes the key to free(). */
TVM_DLL int TVMObjectTypeIndex2Key(unsigned tindex, char** out_type_key);
/* These two also count the references of objects that a client made, and accept null. */
TVM_DLL int TVMObjectRetain(TVMObjectHandle obj);
TVM_DLL int TVMObjectFree(TVMObjectHandle obj);
TVM_DLL int TVMObjectDerivedFrom(uint32_t child_type_index, uint32_t parent_type_index,
                                 int* is_derived);

/* ---- Raw device memory, usable as a DLTensor's `data` ---- */

TVM_DLL int TVMDeviceAllocDataSpace(DLDevice dev, size_t nbytes, size_t alignment,
                                    DLDataType type_hint, void** out_data);
/* The scope is null or "global". */
TVM_DLL int TVMDeviceAllocDataSpaceWithScope(DLDevice dev, int ndim, const int64_t* shape,
                                             DLDataType dtype, const char* mem_scope,
                                             void** out_data);
TVM_DLL int TVMDeviceFreeDataSpace(DLDevice dev, void* ptr);
/* As TVMArrayCopyFromTo. */
TVM_DLL int TVMDeviceCopyDataFromTo(DLTensor* from, DLTensor* to, TVMStreamHandle stream);

#ifdef __cplusplus
}
#endif
#endif
