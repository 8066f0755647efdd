// Drives llama.cpp as `benches/src/bin/generate.rs` drives packrt. Times are in nanoseconds.
//
//   llama_cpp quantize FROM TO F16|Q8_0|Q4_0
//   llama_cpp speed MODEL FLASH               prompts of 256 and 3,000 tokens, and decoding after each
//   llama_cpp first MODEL FLASH TEXT          one token after a text
//   llama_cpp logits MODEL FLASH IDS OUT      the logits after each of a file's int32 tokens
#include <ggml-cpu.h>
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { CONTEXT = 512, SHORT = 256, LONG = 3000, DECODED = 64 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

static void quiet(enum ggml_log_level level, const char* text, void* unused) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static llama_token next(struct llama_context* context, llama_token* tokens, int count) {
  if (llama_decode(context, llama_batch_get_one(tokens, count))) exit(1);
  const float* logits = llama_get_logits_ith(context, -1);
  int words = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context))), best = 0;
  for (int word = 0; word < words; word++) best = logits[word] > logits[best] ? word : best;
  return best;
}

static void speed(struct llama_context* context, int length) {
  llama_token tokens[LONG];
  for (int i = 0; i < length; i++) tokens[i] = 100 + i * 37 % 40000;
  llama_memory_clear(llama_get_memory(context), false);
  double start = now();
  llama_token token = next(context, tokens, length);
  double first = now();
  for (int i = 0; i < DECODED; i++) token = next(context, &token, 1);
  printf("prompt%d %f\ntoken%d %f\n", length, first - start, length, (now() - first) / DECODED);
}

int main(int count, char** words) {
  llama_log_set(quiet, NULL);
  llama_backend_init();
  if (!strcmp(words[1], "quantize")) {
    llama_model_quantize_params settings = llama_model_quantize_default_params();
    settings.ftype = !strcmp(words[4], "F16")    ? LLAMA_FTYPE_MOSTLY_F16
                     : !strcmp(words[4], "Q8_0") ? LLAMA_FTYPE_MOSTLY_Q8_0
                                                 : LLAMA_FTYPE_MOSTLY_Q4_0;
    return llama_model_quantize(words[2], words[3], &settings);
  }
  struct llama_model* model = llama_model_load_from_file(words[2], llama_model_default_params());
  if (!model) return 1;
  const struct llama_vocab* vocabulary = llama_model_get_vocab(model);
  struct llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = strcmp(words[1], "speed") ? CONTEXT : LONG + DECODED;
  settings.n_threads = settings.n_threads_batch = 2;
  settings.flash_attn_type =
      atoi(words[3]) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  struct llama_context* context = llama_init_from_model(model, settings);
  // As its own programs do, so that the threads outlive a step.
  struct ggml_threadpool_params threads = ggml_threadpool_params_default(2);
  llama_attach_threadpool(context, ggml_threadpool_new(&threads), NULL);

  llama_token tokens[CONTEXT];
  if (!strcmp(words[1], "speed")) {
    speed(context, SHORT);  // which warms up
    speed(context, SHORT);
    if (!getenv("BENCH_ONLY_SHORT")) speed(context, LONG);
  } else if (!strcmp(words[1], "first")) {
    int length = llama_tokenize(vocabulary, words[4], strlen(words[4]), tokens, CONTEXT, true, true);
    printf("%d\n", next(context, tokens, length));
    fflush(stdout);
  } else {
    int length = fread(tokens, sizeof *tokens, CONTEXT, fopen(words[4], "rb"));
    FILE* out = fopen(words[5], "wb");
    for (int i = 0; i < length; i++) {
      next(context, tokens + i, 1);
      fwrite(llama_get_logits_ith(context, -1), sizeof(float), llama_vocab_n_tokens(vocabulary), out);
    }
  }
}
