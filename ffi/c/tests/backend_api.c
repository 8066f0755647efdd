/* What generated code calls: workspaces, launches, lists and float16, under threads and fork. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <tvm/runtime/c_backend_api.h>
#include <unistd.h>

#include "check.h"

static const char* last_error(void) { return TVMGetLastError(); }

uint16_t __gnu_f2h_ieee(float);
float __gnu_h2f_ieee(uint16_t);
uint16_t __truncdfhf2(double);

static void free_at_thread_exit(void* space) { OK(TVMBackendFreeWorkspace(kDLCPU, 0, space)); }

static void* keep_workspace(void* key) {
  pthread_setspecific(*(pthread_key_t*)key, TVMBackendAllocWorkspace(kDLCPU, 0, 1 << 20, 2, 32));
  return NULL;
}

static void test_workspaces(void) {
  char* spaces[3];
  for (int i = 0; i < 3; i++) {
    spaces[i] = TVMBackendAllocWorkspace(kDLCPU, 0, i * 5000, 2, 32);
    CHECK(spaces[i] && (size_t)spaces[i] % 128 == 0);
    memset(spaces[i], i, i * 5000);
  }
  for (int i = 0; i < 3; i++) OK(TVMBackendFreeWorkspace(kDLCPU, 0, spaces[i]));
  FAILS(TVMBackendFreeWorkspace(kDLCPU, 0, spaces[0]), "holds none");
  FAILS(TVMBackendFreeWorkspace(kDLCPU, 0, NULL), "holds none");
  CHECK(!TVMBackendAllocWorkspace(kDLCPU, 0, UINT64_MAX, 2, 32) && strstr(last_error(), "MemoryError"));
  CHECK(!TVMBackendAllocWorkspace(99, 0, 8, 2, 32) && strstr(last_error(), "99"));

  pthread_key_t key;
  pthread_t thread;
  OK(pthread_key_create(&key, free_at_thread_exit));
  for (int i = 0; i < 100; i++) {
    OK(pthread_create(&thread, NULL, keep_workspace, &key));
    OK(pthread_join(thread, NULL));
  }
}

static int meet(int id, TVMParallelGroupEnv* env, void* arrived) {
  atomic_fetch_add((atomic_int*)arrived, 1);
  return TVMBackendParallelBarrier(id, env) || *(atomic_int*)arrived != env->num_task ? -1 : 0;
}

static int meeting(int tasks) {
  atomic_int arrived = 0;
  return TVMBackendParallelLaunch(meet, &arrived, tasks);
}

static int nest(int id, TVMParallelGroupEnv* env, void* done) {
  (void)id, (void)env, atomic_fetch_add((atomic_int*)done, 1);
  return meeting(0);
}

static int fail_last(int id, TVMParallelGroupEnv* env, void* silently) {
  if (id + 1 < env->num_task) return TVMBackendParallelBarrier(id, env);
  /* Generated code leaves its workspaces behind like this. */
  TVMBackendAllocWorkspace(kDLCPU, 0, 64, 2, 32);
  if (!silently) TVMAPISetLastError("the last task failed");
  return -1;
}

static void* launch_often(void* unused) {
  for (int i = 0; i < 300; i++) {
    OK(meeting(0));
    FAILS(TVMBackendParallelLaunch(fail_last, NULL, 0), "the last task failed");
  }
  return unused;
}

static void test_launches(void) {
  atomic_int done = 0;
  pthread_t threads[8];
  OK(meeting(4));
  FAILS(meeting(9), "9 tasks");
  FAILS(meeting(-1), "-1");
  FAILS(TVMBackendParallelLaunch(NULL, NULL, 0), "null");
  FAILS(TVMBackendParallelBarrier(0, NULL), "null");
  for (int tasks = 0; tasks < 3; tasks++) {
    TVMAPISetLastError("an older error");
    CHECK(TVMBackendParallelLaunch(fail_last, &done, tasks) == -1 && !strstr(last_error(), "older"));
  }
  CHECK(TVMBackendParallelLaunch(nest, &done, 9) == 0 && done == 9);
  for (int i = 0; i < 8; i++) OK(pthread_create(&threads[i], NULL, launch_often, NULL));
  for (int i = 0; i < 8; i++) OK(pthread_join(threads[i], NULL));
}

static void test_fork(void) {
  int status;
  OK(meeting(4));
  pid_t child = fork();
  if (child == 0) {
    alarm(30);
    _exit(meeting(4));
  }
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static int count_run(void* runs) { return ++*(int*)runs, 0; }

static void test_the_rest(void) {
  void* flag = NULL;
  int runs = 0;
  for (int i = 0; i < 2; i++) OK(TVMBackendRunOnce(&flag, count_run, &runs, 0));
  CHECK(runs == 1 && flag);
  FAILS(TVMBackendRunOnce(NULL, count_run, &runs, 0), "null");

  uint64_t list[4] = {0};
  int64_t one = 1;
  TVMValue values[2];
  int codes[2] = {kTVMNDArrayHandle, kTVMNullptr};
  OK(TVMArrayAlloc(&one, 1, 2, 32, 1, 1, 0, (TVMArrayHandle*)&values[0].v_handle));
  OK(TVMBackendAnyListMoveFromPackedReturn(list, 1, values, codes, 0));
  OK(TVMBackendAnyListSetPackedArg(list, 1, values, codes, 1));
  CHECK(codes[1] == kTVMNDArrayHandle && values[1].v_handle == values[0].v_handle);
  OK(TVMBackendAnyListResetItem(list, 1) | TVMBackendAnyListSetPackedArg(list, 1, values, codes, 1));
  CHECK(codes[1] == kTVMNullptr);
  FAILS(TVMBackendAnyListResetItem(NULL, 0), "list");
  FAILS(TVMBackendAnyListSetPackedArg(list, -1, values, codes, 0), "-1");
  FAILS(TVMBackendAnyListMoveFromPackedReturn(list, 0, NULL, codes, 0), "null");

  CHECK(__gnu_f2h_ieee(1.5f) == 0x3E00 && __gnu_h2f_ieee(0xC000) == -2);
  /* Just above a tie, by less than float32 can tell. */
  CHECK(__truncdfhf2(1 + 0x1p-11) == 0x3C00 && __truncdfhf2(1 + 0x1p-11 + 0x1p-50) == 0x3C01);
}

int main(void) {
  setenv("TVM_NUM_THREADS", "4", 1);
  test_workspaces();
  test_launches();
  test_fork();
  test_the_rest();
  puts("backend_api: ok");
  return 0;
}
