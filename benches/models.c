/* Times compiled models on any runtime that has the tvm-ffi C API, so that two do the same work.
 *
 *   models CASE FILE [ARGUMENT]     link against the runtime; CASE is one of those in main()
 *
 * Prints "name value" lines. Times are medians in nanoseconds; `checksum` shows what was computed.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tvm/ffi/c_api.h>

#define INT(number) ((TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = number})
#define TEXT(text) ((TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = text})
#define ARGS(...) (TVMFFIAny[]){__VA_ARGS__}, (int)(sizeof((TVMFFIAny[]){__VA_ARGS__}) / sizeof(TVMFFIAny))
#define CELL(type, object) ((type*)((TVMFFIObject*)(object) + 1))

static void check(int status) {
  if (status == 0) return;
  TVMFFIObjectHandle error;
  TVMFFIErrorMoveFromRaised(&error);
  TVMFFIByteArray message = CELL(TVMFFIErrorCell, error)->message;
  fprintf(stderr, "%.*s\n", (int)message.size, message.data);
  exit(1);
}

static TVMFFIAny call(TVMFFIObjectHandle function, TVMFFIAny* args, int count) {
  TVMFFIAny result = {0};
  check(TVMFFIFunctionCall(function, args, count, &result));
  return result;
}

static TVMFFIAny global(const char* name, TVMFFIAny* args, int count) {
  TVMFFIObjectHandle function;
  check(TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function));
  return call(function, args, count);
}

static TVMFFIObjectHandle function_of(TVMFFIAny module, const char* name) {
  return global("ffi.ModuleGetFunction", ARGS(module, TEXT(name), INT(1))).v_obj;
}

static TVMFFIObjectHandle main_of(TVMFFIAny executable) {
  TVMFFIAny vm = call(function_of(executable, "vm_load_executable"), NULL, 0);
  call(function_of(vm, "vm_initialization"), ARGS(INT(kDLCPU), INT(0), INT(2)));
  return function_of(vm, "main");
}

/* Floats run from 0 to 1 in steps; integers count from `first` by `step`. */
static TVMFFIAny tensor(uint8_t code, int rank, const int64_t* shape, int64_t first, int64_t step) {
  int64_t count = 1, *extents = memcpy(malloc(32), shape, rank * 8);
  for (int axis = 0; axis < rank; axis++) count *= shape[axis];
  void* data = aligned_alloc(128, (count * 8 + 127) / 128 * 128);
  for (int64_t i = 0; i < count; i++) {
    if (code == kDLInt) ((int64_t*)data)[i] = first + i * step;
    else ((float*)data)[i] = i % 17 / 17.0f;
  }
  DLManagedTensor* managed = calloc(1, sizeof *managed);
  managed->dl_tensor = (DLTensor){data, {kDLCPU, 0}, rank, {code, code == kDLInt ? 64 : 32, 1}, extents};
  TVMFFIAny value = {.type_index = kTVMFFITensor};
  check(TVMFFITensorFromDLPack(managed, 0, 0, &value.v_ptr));
  return value;
}

typedef struct { TVMFFIObjectHandle function; TVMFFIAny args[3]; int count; long calls; } Work;

static Work sentences(TVMFFIObjectHandle function, int64_t batch, int64_t length) {
  int64_t shape[2] = {batch, length};
  return (Work){function, {tensor(kDLInt, 2, shape, 2000, 7), tensor(kDLInt, 2, shape, 1, 0), tensor(kDLInt, 2, shape, 0, 0)}, 3, 1};
}

static void* run(void* argument) {
  Work* work = argument;
  for (long i = 0; i < work->calls; i++) {
    TVMFFIAny result = call(work->function, work->args, work->count);
    if (result.type_index >= kTVMFFIObject) TVMFFIObjectDecRef(result.v_obj);
  }
  return NULL;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

static double timed(Work* work) {
  double start = now();
  run(work);
  return (now() - start) / work->calls;
}

static int ascending(const void* a, const void* b) { return (*(double*)a > *(double*)b) - (*(double*)a < *(double*)b); }

static void latency(Work work) {
  TVMFFIAny result = call(work.function, work.args, work.count);
  if (result.type_index == kTVMFFIArray) result = *(TVMFFIAny*)CELL(TVMFFISeqCell, result.v_obj)->data;
  if (result.type_index == kTVMFFINone) result = work.args[work.count - 1];
  printf("checksum %a\n", ((float*)CELL(DLTensor, result.v_obj)->data)[1]);
  while (timed(&work) * work.calls < 5e6) work.calls *= 2;
  double times[256], start = now();
  int rounds = 0;
  while (rounds < 256 && (rounds < 5 || now() - start < 7e8)) times[rounds++] = timed(&work);
  qsort(times, rounds, sizeof *times, ascending);
  printf("time %.1f\n", times[rounds / 2]);
}

static long status_bytes(const char* field) {
  char line[256];
  FILE* status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status) && strncmp(line, field, strlen(field))) {}
  fclose(status);
  return atol(line + strlen(field) + 1) * 1024;
}

/* TVM's VM is not safe to share, so there each caller gets its own over the same weights. */
static void throughput(TVMFFIAny module, int callers, int shared) {
  pthread_t threads[8];
  Work works[8];
  for (int i = 0; i < callers; i++) {
    works[i] = sentences(shared && i ? works[0].function : main_of(module), 3, 11);
    /* Warming up here would let TVM pin this thread, and the callers would inherit its one core. */
    pthread_create(&threads[i], NULL, run, &works[i]);
    pthread_join(threads[i], NULL);
    works[i].calls = 48 / callers;
  }
  double start = now();
  for (int i = 0; i < callers; i++) pthread_create(&threads[i], NULL, run, &works[i]);
  for (int i = 0; i < callers; i++) pthread_join(threads[i], NULL);
  printf("time %.1f\n", (now() - start) / 48);
}

static void growth(TVMFFIObjectHandle function) {
  long before = 0;
  for (int length = 1; length <= 64; length++) {
    Work work = sentences(function, 1, length * 2);
    run(&work);
    if (length == 1) before = status_bytes("VmRSS");
  }
  printf("growth %ld\n", status_bytes("VmRSS") - before);
}

int main(int argc, char** argv) {
  if (argc < 3) return fprintf(stderr, "usage: %s CASE FILE [ARGUMENT]\n", argv[0]);
  double start = now();
  TVMFFIAny module = global("ffi.ModuleLoadFromFile", ARGS(TEXT(argv[2])));
#define CASE(name) (strcmp(argv[1], name) == 0)
  if (CASE("triangular")) {
    int64_t shape[1] = {1024};
    latency((Work){function_of(module, "triangular"), {tensor(kDLFloat, 1, shape, 0, 0), tensor(kDLFloat, 1, shape, 0, 0)}, 2, 1});
    return 0;
  }
  TVMFFIObjectHandle function = main_of(module);
  printf("load %.1f\npeak %ld\n", now() - start, status_bytes("VmHWM"));
  if (CASE("mlp")) latency((Work){function, {tensor(kDLFloat, 2, (int64_t[]){1, 16}, 0, 0)}, 1, 1});
  if (CASE("minilm")) latency(sentences(function, 3, 11));
  if (CASE("growth")) growth(function);
  if (CASE("shared") || CASE("separate")) throughput(module, atoi(argv[3]), CASE("shared"));
  if (CASE("resnet")) {
    global("vm.builtin.tensor_cache.load", ARGS(TEXT(argv[3]), INT(kDLCPU), INT(0)));
    TVMFFIAny weights = global("vm.builtin.param_array_from_cache", ARGS(TEXT("param"), INT(-1)));
    latency((Work){function, {tensor(kDLFloat, 4, (int64_t[]){1, 224, 224, 3}, 0, 0), weights}, 2, 1});
  }
  return 0;
}
