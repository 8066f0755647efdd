/* The functions of packrt.h. */
#include <packrt.h>

#include "check.h"

static const char* last_error(void) { return packrt_last_error(); }

#define GIVES(call, status, phrase) CHECK((call) == PACKRT_STATUS_##status && strstr(last_error(), phrase))
#define TENSOR(data, type, rank, ...) &(DLTensor){data, CPU, rank, type, (int64_t[]){__VA_ARGS__}, NULL, 0}
enum { MANY = 100000 };
static const DLDataType I64 = {kDLInt, 64, 1};
static int64_t ids[2 * MANY] = {4, 1};
static float weights[MANY] = {2};

static PackrtStatus run(PackrtModel* model, int batch, PackrtOutput* outputs, int count, double timeout) {
  PackrtInput inputs[] = {{"weights", TENSOR(weights, F32, 1, batch)}, {"input.1", TENSOR(ids, I64, 2, batch, 2)}};
  return packrt_run(model, "main", inputs, 2, outputs, count, timeout);
}

static void check_signature(const PackrtModel* model) {
  const PackrtSignature* main = packrt_signature(model, 1);
  CHECK(!strcmp(main->name, "main") && main->input_count == 2 && main->output_count == 2 && !packrt_signature(model, 2));
  const PackrtPort *input = main->inputs, *rows = main->outputs;
  CHECK(!strcmp(input->name, "input.1") && input->dtype.bits == 64 && input->ndim == 2);
  CHECK(!strcmp(input->axes[0].name, "batch") && input->axes[0].max == -1 && input->axes[1].max == 8);
  CHECK(!rows->axes[2].name && rows->axes[2].min == 2 && rows->axes[2].max == 2 && rows[1].ndim == 0);
}

static void check_runs(PackrtModel* model) {
  _Alignas(64) float rows[4] = {0};
  PackrtOutput outputs[] = {{"total"}, {"rows", TENSOR(rows, F32, 3, 1, 2, 2)}}, wrong[] = {{"total"}, {"row"}};
  GIVES(run(model, MANY, outputs, 1, 0), OUT_OF_MEMORY, "memory limit");
  GIVES(run(model, 1, outputs, 2, -1), TIMEOUT, "deadline");
  GIVES(run(model, 2, outputs, 2, 0), BAD_INPUT, "float32[2, 2, 2]");
  GIVES(run(model, -1, outputs, 1, 0), BAD_INPUT, "-1");
  GIVES(run(model, 1, wrong, 2, 0), BAD_INPUT, "[\"rows\", \"total\"], got \"row\"");
  GIVES(run(NULL, 1, outputs, 2, 0), BAD_INPUT, "packrt_run: expected a model, got NULL");
  GIVES(packrt_run(model, "main", NULL, 0, outputs, 1, 0), BAD_INPUT, "expected the inputs");
  GIVES(packrt_run(model, "main", NULL, 2, outputs, 1, 0), BAD_INPUT, "NULL");
  GIVES(packrt_run(model, "man", NULL, 0, NULL, 0, 0), FAILED, "main");
  CHECK(!outputs[0].result && !wrong[0].result);
  OK(run(model, 1, outputs, 2, 60));
  packrt_free(model);
  CHECK(rows[1] == 80 && !outputs[1].result && *(float*)outputs[0].result->dl_tensor.data == 110);
  outputs[0].result->deleter(outputs[0].result);
}

static void check_weights_apart(void) {
  PackrtModel* model;
  PackrtOutput first = {"0"};
  OK(packrt_load("modern/mlp_params.so", &(PackrtOptions){"cpu", "modern/mlp_params.params"}, &model));
  OK(packrt_run(model, "main", &(PackrtInput){"x", TENSOR(weights, F32, 2, 3, 16)}, 1, &first, 1, 0));
  CHECK(first.result->dl_tensor.shape[0] == 3 && packrt_signature(model, 0)->inputs->ndim == -1);
  first.result->deleter(first.result);
  packrt_free(model);
}

static int append(const char* piece, void* reply) { return strcat(reply, piece), 0; }
static int stop(const char* piece, void* count) { return ++*(int*)count; }

static void check_text(void) {
  PackrtLanguageModel* model;
  PackrtMessage chat = {"user", "What is the capital of France?"}, plain = {NULL, "the cat"};
  const char* greedy = "{\"max_tokens\": 40, \"temperature\": 0}";
  char reply[1000] = "";
  int pieces = 0;
  GIVES(packrt_language_load("modern", NULL, &model), FAILED, "language model");
  OK(packrt_language_load("llm/chat", &(PackrtOptions){.threads = 2}, &model));
  OK(packrt_generate(model, &chat, 1, greedy, append, reply, 0));
  OK(packrt_generate(model, &plain, 1, greedy, stop, &pieces, 60));
  CHECK(pieces == 1);
  GIVES(packrt_generate(model, &chat, 1, "{\"max_token\": 1}", stop, &pieces, 0), BAD_INPUT, "max_token");
  GIVES(packrt_generate(model, &chat, 1, NULL, stop, &pieces, -1), TIMEOUT, "deadline");
  packrt_language_free(model);
  fputs(reply, stdout);
}

int main(void) {
  static char bytes[1 << 20];
  PackrtOptions limits = {.threads = 2, .memory_limit = 1 << 20};
  PackrtModel* model;
  GIVES(packrt_load("absent.so", NULL, &model), FAILED, "absent.so");
  CHECK(!model);
  OK(packrt_load("modern/described.so", &limits, &model));
  check_signature(model);
  check_runs(model);
  FILE* file = fopen("modern/described.so", "rb");
  OK(packrt_load_bytes(bytes, fread(bytes, 1, sizeof bytes, file), &limits, &model));
  fclose(file);
  memset(bytes, 0, sizeof bytes);
  check_runs(model);
  check_weights_apart();
  check_text();
}
