/* Times launches and copies on a CUDA or ROCm device, on any runtime that has the tvm-ffi C API.
 *
 *   launches runtime DEVICE VADD.so LIBRARY...    through the runtime that those libraries make up
 *   launches driver  DEVICE VADD.so LIBRARY...    the same work in a hand-written loop on the driver
 *
 * Prints "name nanoseconds" lines, each the median of its rounds. A launch's time is the host's:
 * the rounds are short enough never to fill the driver's queue, and the wait between them is left out.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tvm/ffi/c_api.h>

enum { ROUNDS = 201, LAUNCHES = 200, LEN = 64, SMALL = 4 << 10, LARGE = 64 << 20 };

static int is_cuda, ordinal;
static void *driver;

static void *need(void *symbol, const char *name) {
  if (symbol) return symbol;
  fprintf(stderr, "cannot load %s: %s\n", name, dlerror());
  exit(1);
}

static void check(int status, const char *call) {
  if (status == 0) return;
  fprintf(stderr, "%s failed with %d\n", call, status);
  exit(1);
}

/* Each looks its function up once. */
#define CALL(library, name, ...)                               \
  ({                                                           \
    static int (*entry)();                                     \
    if (!entry) entry = need(dlsym(library, name), name);      \
    check(entry(__VA_ARGS__), name);                           \
  })
#define RUNTIME(name, ...) CALL(RTLD_DEFAULT, #name, __VA_ARGS__)
#define DRIVER(cuda, hip, ...) CALL(driver, is_cuda ? #cuda : #hip, __VA_ARGS__)
#define WAIT() DRIVER(cuCtxSynchronize, hipDeviceSynchronize, 0)

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

static int ascending(const void *a, const void *b) { return *(double *)a > *(double *)b ? 1 : -1; }

#define TIME(name, rounds, repeats, ...)                     \
  {                                                          \
    double times[rounds];                                    \
    for (int round = 0; round < rounds; round++) {           \
      double start = now();                                  \
      for (int i = 0; i < repeats; i++) { __VA_ARGS__; }     \
      times[round] = (now() - start) / repeats;              \
      WAIT();                                                \
    }                                                        \
    qsort(times, rounds, sizeof *times, ascending);          \
    printf("%s %.1f\n", name, times[rounds / 2]);            \
  }

static TVMFFIAny global(const char *name, TVMFFIAny *args, int count) {
  TVMFFIObjectHandle function;
  TVMFFIAny result = {0};
  RUNTIME(TVMFFIFunctionGetGlobal, &(TVMFFIByteArray){name, strlen(name)}, &function);
  RUNTIME(TVMFFIFunctionCall, function, args, count, &result);
  return result;
}

#define TEXT(text) ((TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = text})

static void import(DLManagedTensor *managed, TVMFFIAny args[3]) {
  for (int at = 0; at < 3; at++) {
    args[at].type_index = kTVMFFITensor;
    RUNTIME(TVMFFITensorFromDLPack, managed, 0, 0, &args[at].v_ptr);
  }
}

static void through_runtime(const char *path, DLTensor *tensor, void *stream, char *host) {
  TVMFFIAny module = global("ffi.ModuleLoadFromFile", &TEXT(path), 1), result = {0};
  TVMFFIAny query[] = {module, TEXT("vadd"), {.type_index = kTVMFFIBool, .v_int64 = 1}};
  TVMFFIObjectHandle vadd = global("ffi.ModuleGetFunction", query, 3).v_obj;

  TVMFFIAny lent = {.type_index = kTVMFFIDLTensorPtr, .v_ptr = tensor}, args[3] = {lent, lent, lent};
  TIME("launch_lent", ROUNDS, LAUNCHES, RUNTIME(TVMFFIFunctionCall, vadd, args, 3, &result));

  DLManagedTensor managed = {*tensor};
  import(&managed, args);
  TIME("launch", ROUNDS, LAUNCHES, RUNTIME(TVMFFIFunctionCall, vadd, args, 3, &result));

  /* All that a framework's binding does for one call. */
  void *previous;
  TIME("launch_borrowed", ROUNDS, LAUNCHES, import(&managed, args);
       RUNTIME(TVMFFIEnvSetStream, tensor->device.device_type, ordinal, stream, &previous);
       RUNTIME(TVMFFIFunctionCall, vadd, args, 3, &result);
       RUNTIME(TVMFFIEnvSetStream, tensor->device.device_type, ordinal, previous, NULL);
       for (int at = 0; at < 3; at++) RUNTIME(TVMFFIObjectDecRef, args[at].v_ptr));

  /* Only packrt has both generations' functions. */
  if (!dlsym(RTLD_DEFAULT, "TVMArrayCopyFromBytes")) return;
  *tensor->shape = SMALL / 4;
  TIME("upload_4KiB", ROUNDS, 10, RUNTIME(TVMArrayCopyFromBytes, tensor, host, (size_t)SMALL));
  TIME("download_4KiB", ROUNDS, 10, RUNTIME(TVMArrayCopyToBytes, tensor, host, (size_t)SMALL));
  *tensor->shape = LARGE / 4;
  TIME("upload_64MiB", 21, 1, RUNTIME(TVMArrayCopyFromBytes, tensor, host, (size_t)LARGE));
  TIME("download_64MiB", 21, 1, RUNTIME(TVMArrayCopyToBytes, tensor, host, (size_t)LARGE));
}

/* The device code that is inside the library: PTX, or else the second ELF file. */
static void *device_code(const char *path) {
  static char file[1 << 20];
  size_t len = fread(file, 1, sizeof file, need(fopen(path, "rb"), path));
  char *start = need(is_cuda ? memmem(file, len, ".version ", 9) : memmem(file + 1, len, "\177ELF", 4), "code");
  char *end = is_cuda ? memmem(start, file + len - start, "\n}\n", 3) + 3 : file + len;
  return memcpy(calloc(sizeof file, 1), start, end - start);
}

static void by_hand(const char *path, void *data, void *stream, char *host) {
  void *module, *kernel;
  int64_t len = LEN;
  DRIVER(cuModuleLoadData, hipModuleLoadData, &module, device_code(path));
  DRIVER(cuModuleGetFunction, hipModuleGetFunction, &kernel, module, "vadd_kernel");
  void *parameters[] = {&data, &data, &data, &len};
#define LAUNCH(on) DRIVER(cuLaunchKernel, hipModuleLaunchKernel, kernel, 1, 1, 1, LEN, 1, 1, 0, on, parameters, NULL)
  TIME("launch_lent", ROUNDS, LAUNCHES, LAUNCH(NULL));
  TIME("launch", ROUNDS, LAUNCHES, LAUNCH(NULL));
  TIME("launch_borrowed", ROUNDS, LAUNCHES, LAUNCH(stream));
#define FINISH() DRIVER(cuStreamSynchronize, hipStreamSynchronize, NULL)
#define UP(bytes) DRIVER(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, data, host, (size_t)bytes, NULL); FINISH()
#define DOWN(bytes) DRIVER(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, host, data, (size_t)bytes, NULL); FINISH()
  TIME("upload_4KiB", ROUNDS, 10, UP(SMALL));
  TIME("download_4KiB", ROUNDS, 10, DOWN(SMALL));
  TIME("upload_64MiB", 21, 1, UP(LARGE));
  TIME("download_64MiB", 21, 1, DOWN(LARGE));
}

int main(int count, char **words) {
  if (count < 4 || !strchr(words[2], ':')) return fputs("see the top of launches.c\n", stderr), 2;
  is_cuda = !strncmp(words[2], "cuda", 4), ordinal = atoi(strchr(words[2], ':') + 1);
  const char *name = is_cuda ? "libcuda.so.1" : "libamdhip64.so";
  driver = need(dlopen(name, RTLD_NOW), name);
  for (int at = 4; at < count; at++) need(dlopen(words[at], RTLD_NOW | RTLD_GLOBAL), words[at]);

  void *context, *data, *stream;
  DRIVER(cuInit, hipInit, 0);
  if (is_cuda) CALL(driver, "cuDevicePrimaryCtxRetain", &context, ordinal);
  DRIVER(cuCtxSetCurrent, hipSetDevice, is_cuda ? context : (void *)(long)ordinal);
  DRIVER(cuMemAlloc_v2, hipMalloc, &data, (size_t)LARGE);
  DRIVER(cuStreamCreate, hipStreamCreateWithFlags, &stream, 1);
  char *host = memset(malloc(LARGE), 1, LARGE);
  int64_t len = LEN, stride = 1;
  DLTensor tensor = {data, {is_cuda ? kDLCUDA : kDLROCM, ordinal}, 1, {kDLFloat, 32, 1}, &len, &stride};
  if (!strcmp(words[1], "driver")) by_hand(words[3], data, stream, host);
  else through_runtime(words[3], &tensor, stream, host);
}
