#include <packrt.h>
#include <stdio.h>
#define ROW(...) &(DLTensor){(int64_t[]){__VA_ARGS__}, {kDLCPU, 0}, 2, {kDLInt, 64, 1}, (int64_t[]){1, 4}}

int main(void) {
  PackrtInput inputs[] = {{"input_ids", ROW(101, 7592, 2088, 102)}, /* "hello world" */
                          {"attention_mask", ROW(1, 1, 1, 1)}, {"token_type_ids", ROW(0, 0, 0, 0)}};
  PackrtOutput hidden = {"last_hidden_state"};
  PackrtModel* model;
  if (packrt_load("minilm.so", NULL, &model) || packrt_run(model, "main", inputs, 3, &hidden, 1, 5.0))
    return fprintf(stderr, "%s\n", packrt_last_error()), 1;
  printf("%.3f\n", ((float*)hidden.result->dl_tensor.data)[0]);
  hidden.result->deleter(hidden.result);
  packrt_free(model);
}
