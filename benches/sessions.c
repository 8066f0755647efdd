/* Times one call by names, on packrt or with -DONNX_RUNTIME on that. Usage: sessions FOLDER */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

typedef struct {
  const char *name, *inputs[3], *output;
  int count, is_float, calls;
} Case;

static const Case CASES[] = {
    {"tiny", {"x"}, "y", 1, 1, 200000},
    {"large", {"input_ids", "attention_mask", "token_type_ids"}, "last_hidden_state", 3, 0, 60},
};
static int64_t shape[] = {1, 32};
static _Alignas(64) int64_t ones[32];

#ifdef ONNX_RUNTIME
#include <onnxruntime_c_api.h>
#define ENDING "onnx"
static const OrtApi* api;
static OrtSession* session;
static OrtValue* inputs[3];

static int prepare(const char* path, const Case* it) {
  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtMemoryInfo* host;
  api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  int failed = api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "", &environment) || api->CreateSessionOptions(&options) ||
               api->SetIntraOpNumThreads(options, it->is_float ? 1 : 2) ||
               api->CreateSession(environment, path, options, &session) ||
               api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &host);
  int type = it->is_float ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT : ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
  for (int at = 0; at < it->count; at++)
    failed |= !!api->CreateTensorWithDataAsOrtValue(host, ones, sizeof ones, shape, 2, type, inputs + at);
  return failed;
}

static int call(const Case* it) {
  OrtValue* output = NULL;
  if (api->Run(session, NULL, it->inputs, (const OrtValue**)inputs, it->count, &it->output, 1, &output)) return 1;
  api->ReleaseValue(output);
  return 0;
}
#else
#include <packrt.h>
#define ENDING "so"
static PackrtModel* model;
static PackrtInput inputs[3];
static DLTensor tensor;

static int prepare(const char* path, const Case* it) {
  DLDataType type = it->is_float ? (DLDataType){kDLFloat, 32, 1} : (DLDataType){kDLInt, 64, 1};
  tensor = (DLTensor){ones, {kDLCPU, 0}, 2, type, shape};
  for (int at = 0; at < it->count; at++) inputs[at] = (PackrtInput){it->inputs[at], &tensor};
  return packrt_load(path, NULL, &model);
}

static int call(const Case* it) {
  PackrtOutput output = {it->output};
  if (packrt_run(model, "main", inputs, it->count, &output, 1, 0)) return 1;
  output.result->deleter(output.result);
  return 0;
}
#endif

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int count, char** words) {
  for (const Case* it = CASES; it < CASES + 2; it++) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s." ENDING, words[1], it->name);
    for (int at = 0; at < 32; at++) ones[at] = !it->is_float;
    if (prepare(path, it)) abort();
    double start = 0;
    for (int done = -it->calls / 4; done < it->calls; done++) {
      if (done == 0) start = now();
      if (call(it)) abort();
    }
    printf("%s %f\n", it->name, (now() - start) / it->calls);
  }
}
