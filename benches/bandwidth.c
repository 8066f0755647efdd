// Prints how many bytes a second two threads read from memory.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BYTES = 256 << 20, ROUNDS = 8, AHEAD = 64 };
typedef long Half __attribute__((vector_size(32)));  // of a cache line

static void* read_all(void* memory) {
  for (int round = 0; round < ROUNDS; round++) {
    Half total = {0};
    for (const Half* line = memory; line < (Half*)memory + BYTES / sizeof(Half); line += 2) {
      __builtin_prefetch(line + AHEAD);
      total += line[0] + line[1];
    }
    *(volatile Half*)memory = total;
  }
  return NULL;
}

int main(void) {
  char* memory = memset(aligned_alloc(64, 2L * BYTES), 1, 2L * BYTES);
  struct timespec start, end;
  pthread_t other;
  clock_gettime(CLOCK_MONOTONIC, &start);
  pthread_create(&other, NULL, read_all, memory + BYTES);
  read_all(memory);
  pthread_join(other, NULL);
  clock_gettime(CLOCK_MONOTONIC, &end);
  double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) * 1e-9;
  printf("%f\n", 2.0 * BYTES * ROUNDS / seconds);
}
