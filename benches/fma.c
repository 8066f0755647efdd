// Prints how many float32 multiply-adds a second one core does from its registers.
#include <stdio.h>
#include <time.h>

#ifdef __AVX512F__
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif
enum { CHAINS = 12, STEPS = 20000000 };
typedef float Vector __attribute__((vector_size(4 * LANES)));

int main(int count, char** words) {
  (void)words;
  Vector sums[CHAINS], factor = (Vector){0} + 0.5f / count, total = {0};
  for (int i = 0; i < CHAINS; i++) sums[i] = factor + (float)i;
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (long step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
  }
  for (int i = 0; i < CHAINS; i++) total += sums[i];
  volatile float used = total[0];
  (void)used;
  clock_gettime(CLOCK_MONOTONIC, &end);
  double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) * 1e-9;
  printf("%f\n", (double)STEPS * CHAINS * LANES / seconds);
}
