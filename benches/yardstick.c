/* Times any TVM-compatible runtime library through its C ABI, so that two runtimes do the same work.
 *
 *   cc -O2 -pthread yardstick.c -ldl -o yardstick
 *   ./yardstick classic LIB            the TVM 0.8-0.20 C API
 *   ./yardstick ffi LIB [LIB ...]      the tvm-ffi C API (TVM splits it over two libraries)
 *
 * Prints one "case nanoseconds" line per case: the median of several rounds. Every case checks its result.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) \
  do { if (!(condition)) { fprintf(stderr, "line %d: %s\n", __LINE__, #condition); exit(1); } } while (0)
#define BIND(name) REQUIRE((*(void **)&name = dlsym(RTLD_DEFAULT, #name "")) != NULL)

typedef struct { const char *data; size_t size; } Bytes;
typedef struct { int32_t type; uint32_t padding; union { int64_t integer; void *pointer; }; } Any;
typedef struct { void *sync; int32_t tasks; } Team;
typedef int (*Task)(int, Team *, void *);

static int (*TVMBackendParallelLaunch)(Task, void *, int);
static int (*TVMBackendParallelBarrier)(int, Team *);
static void *(*TVMBackendAllocWorkspace)(int, int, uint64_t, int, int);
static int (*TVMBackendFreeWorkspace)(int, int, void *);

static int (*TVMFuncCreateFromCFunc)(void *, void *, void *, void **);
static int (*TVMFuncRegisterGlobal)(const char *, void *, int);
static int (*TVMFuncGetGlobal)(const char *, void **);
static int (*TVMFuncFree)(void *);
static int (*TVMFuncCall)(void *, int64_t *, int *, int, int64_t *, int *);
static int (*TVMCFuncSetReturn)(void *, int64_t *, int *, int);
static int (*TVMArrayAlloc)(const int64_t *, int, int, int, int, int, int, void **);
static int (*TVMArrayFree)(void *);
static int (*TVMArrayToDLPack)(void *, void **);
static int (*TVMArrayFromDLPack)(void *, void **);

static int (*TVMFFIFunctionCreate)(void *, void *, void *, void **);
static int (*TVMFFIFunctionSetGlobal)(const Bytes *, void *, int);
static int (*TVMFFIFunctionGetGlobal)(const Bytes *, void **);
static int (*TVMFFIFunctionCall)(void *, Any *, int32_t, Any *);
static int (*TVMFFIObjectDecRef)(void *);

static const char SUM[] = "yardstick.sum_of_three";
static const Bytes SUM_NAME = {SUM, sizeof SUM - 1};
static void *sum;

static double clock_ns(clockid_t clock) {
  struct timespec t;
  clock_gettime(clock, &t);
  return t.tv_sec * 1e9 + t.tv_nsec;
}

/* ---- measuring ---- */

typedef struct { void (*step)(long); long steps; } Work;

static void *run(void *argument) {
  Work *work = argument;
  for (long i = 0; i < work->steps; i++) work->step(i);
  return NULL;
}

static double round_ns(Work work, int threads) {
  pthread_t other;
  double start = clock_ns(CLOCK_MONOTONIC);
  if (threads == 2) REQUIRE(pthread_create(&other, NULL, run, &work) == 0);
  run(&work);
  if (threads == 2) pthread_join(other, NULL);
  return clock_ns(CLOCK_MONOTONIC) - start;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure(const char *name, void (*step)(long), int threads) {
  enum { ROUNDS = 7 };
  Work work = {step, 1};
  step(0);
  while (round_ns(work, 1) < 15e6) work.steps *= 2;
  double rounds[ROUNDS];
  for (int r = 0; r < ROUNDS; r++) rounds[r] = round_ns(work, threads) / work.steps;
  qsort(rounds, ROUNDS, sizeof *rounds, ascending);
  printf("%s %.2f\n", name, rounds[ROUNDS / 2]);
}

/* ---- classic C API ---- */

static int classic_sum(int64_t *args, int *codes, int count, void *result, void *resource) {
  int64_t total = args[0] + args[1] + args[2];
  int integer = 0;
  return TVMCFuncSetReturn(result, &total, &integer, 1);
}

static void classic_call(long i) {
  int64_t args[3] = {i, 2, 3}, result;
  int codes[3] = {0, 0, 0}, code;
  REQUIRE(TVMFuncCall(sum, args, codes, 3, &result, &code) == 0 && result == i + 5);
}

static void classic_lookup(long i) {
  void *function;
  REQUIRE(TVMFuncGetGlobal(SUM, &function) == 0 && function && TVMFuncFree(function) == 0);
}

static void *float_tensor(int64_t rows, int64_t columns) {
  int64_t shape[2] = {rows, columns};
  void *tensor;
  REQUIRE(TVMArrayAlloc(shape, 2, 2, 32, 1, 1, 0, &tensor) == 0);
  return tensor;
}

static void small_tensor(long i) { REQUIRE(TVMArrayFree(float_tensor(16, 16)) == 0); }

/* Writes to every page, as a kernel would: a fresh mapping pays for its page faults here. */
static void large_tensor(long i) {
  void *tensor = float_tensor(4096, 4096);
  volatile char *data = *(char **)tensor;
  for (size_t at = 0; at < (size_t)4096 * 4096 * 4; at += 4096) data[at] = 1;
  REQUIRE(TVMArrayFree(tensor) == 0);
}

static void dlpack_round_trip(long i) {
  static void *tensor;
  void *managed, *twin;
  if (!tensor) tensor = float_tensor(16, 16);
  REQUIRE(TVMArrayToDLPack(tensor, &managed) == 0 && TVMArrayFromDLPack(managed, &twin) == 0);
  REQUIRE(*(void **)twin == *(void **)tensor && TVMArrayFree(twin) == 0);
}

static void classic_cases(void) {
  BIND(TVMFuncCreateFromCFunc); BIND(TVMFuncRegisterGlobal); BIND(TVMFuncGetGlobal); BIND(TVMFuncFree);
  BIND(TVMFuncCall); BIND(TVMCFuncSetReturn); BIND(TVMArrayAlloc); BIND(TVMArrayFree);
  BIND(TVMArrayToDLPack); BIND(TVMArrayFromDLPack);
  REQUIRE(TVMFuncCreateFromCFunc(classic_sum, NULL, NULL, &sum) == 0 && TVMFuncRegisterGlobal(SUM, sum, 1) == 0);
  measure("call", classic_call, 1);
  measure("lookup", classic_lookup, 1);
  measure("lookup_2_threads", classic_lookup, 2);
  measure("tensor_1KiB", small_tensor, 1);
  measure("tensor_64MiB_touched", large_tensor, 1);
  measure("dlpack_round_trip", dlpack_round_trip, 1);
}

/* ---- tvm-ffi C API ---- */

static int ffi_sum(void *self, const Any *args, int32_t count, Any *result) {
  *result = (Any){.type = 1, .integer = args[0].integer + args[1].integer + args[2].integer};
  return 0;
}

static void ffi_call(long i) {
  Any args[3] = {{.type = 1, .integer = i}, {.type = 1, .integer = 2}, {.type = 1, .integer = 3}}, result = {0};
  REQUIRE(TVMFFIFunctionCall(sum, args, 3, &result) == 0 && result.integer == i + 5);
}

static void ffi_lookup(long i) {
  void *function;
  REQUIRE(TVMFFIFunctionGetGlobal(&SUM_NAME, &function) == 0 && function && TVMFFIObjectDecRef(function) == 0);
}

static void ffi_cases(void) {
  BIND(TVMFFIFunctionCreate); BIND(TVMFFIFunctionSetGlobal); BIND(TVMFFIFunctionGetGlobal);
  BIND(TVMFFIFunctionCall); BIND(TVMFFIObjectDecRef);
  REQUIRE(TVMFFIFunctionCreate(NULL, ffi_sum, NULL, &sum) == 0 && TVMFFIFunctionSetGlobal(&SUM_NAME, sum, 1) == 0);
  measure("call", ffi_call, 1);
  measure("lookup", ffi_lookup, 1);
  measure("lookup_2_threads", ffi_lookup, 2);
}

/* ---- what compiled kernels call, the same in both APIs ---- */

static void three_workspaces(long i) {
  void *spaces[3];
  for (int k = 0; k < 3; k++) REQUIRE((spaces[k] = TVMBackendAllocWorkspace(1, 0, 4096u << (4 * k), 2, 32)));
  for (int k = 2; k >= 0; k--) REQUIRE(TVMBackendFreeWorkspace(1, 0, spaces[k]) == 0);
}

/* Tasks split `items` among themselves by their id, as generated kernels do. */
typedef struct { int items, cost, barriers; atomic_int done; } Job;

static int task(int id, Team *team, void *argument) {
  Job *job = argument;
  int share = (job->items + team->tasks - 1) / team->tasks;
  int begin = id * share, end = begin + share < job->items ? begin + share : job->items;
  for (int item = begin; item < end; item++) {
    uint64_t state = item;
    for (int k = job->cost; k > 0; k--) {
      state = state * 6364136223846793005u + 1;
      __asm__ volatile("" : "+r"(state));
    }
  }
  for (int k = 0; k < job->barriers; k++) REQUIRE(TVMBackendParallelBarrier(id, team) == 0);
  if (end > begin) atomic_fetch_add_explicit(&job->done, end - begin, memory_order_relaxed);
  return 0;
}

static void launch(Job job) { REQUIRE(TVMBackendParallelLaunch(task, &job, 0) == 0 && job.done == job.items); }
static void empty_launch(long i) { launch((Job){.items = 64}); }
static void barrier_launch(long i) { launch((Job){.items = 64, .barriers = 10}); }
static void even_launch(long i) { launch((Job){.items = 64, .cost = 1000}); }

/* Processor time that the process burns in the quarter second after its last launch. */
static void idle_burn(void) {
  empty_launch(0);
  double start = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
  usleep(250000);
  printf("idle_cpu_after_launch %.1f\n", clock_ns(CLOCK_PROCESS_CPUTIME_ID) - start);
}

/* Light, periodic work: the latency of one empty launch each millisecond, and its processor time. */
static void periodic(void) {
  enum { LAUNCHES = 201 };
  double latencies[LAUNCHES], burnt = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
  for (int i = 0; i < LAUNCHES; i++) {
    usleep(1000);
    double start = clock_ns(CLOCK_MONOTONIC);
    empty_launch(0);
    latencies[i] = clock_ns(CLOCK_MONOTONIC) - start;
  }
  printf("periodic_cpu %.1f\n", (clock_ns(CLOCK_PROCESS_CPUTIME_ID) - burnt) / LAUNCHES);
  qsort(latencies, LAUNCHES, sizeof *latencies, ascending);
  printf("periodic_latency %.1f\n", latencies[LAUNCHES / 2]);
}

static void kernel_cases(void) {
  BIND(TVMBackendParallelLaunch); BIND(TVMBackendParallelBarrier);
  BIND(TVMBackendAllocWorkspace); BIND(TVMBackendFreeWorkspace);
  measure("three_workspaces", three_workspaces, 1);
  measure("launch_empty", empty_launch, 1);
  measure("launch_10_barriers", barrier_launch, 1);
  measure("launch_even", even_launch, 1);
  idle_burn();
  periodic();
  measure("launch_even_2_callers", even_launch, 2);
}

int main(int argc, char **argv) {
  if (argc < 3 || (strcmp(argv[1], "classic") && strcmp(argv[1], "ffi"))) {
    fprintf(stderr, "usage: %s classic|ffi LIB [LIB ...]\n", argv[0]);
    return 2;
  }
  for (int i = 2; i < argc; i++) {
    if (!dlopen(argv[i], RTLD_NOW | RTLD_GLOBAL)) {
      fprintf(stderr, "%s\n", dlerror());
      return 1;
    }
  }
  if (strcmp(argv[1], "classic") == 0) classic_cases(); else ffi_cases();
  kernel_cases();
  return 0;
}
