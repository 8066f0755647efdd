/* Assertions for the C tests. Each program defines last_error(). */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char* last_error(void);

#define CHECK(condition)                                                              \
  do {                                                                                \
    if (!(condition)) {                                                               \
      fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, \
              last_error());                                                          \
      exit(1);                                                                        \
    }                                                                                 \
  } while (0)
#define OK(call) CHECK((call) == 0)
#define FAILS(call, phrase) CHECK((call) == -1 && strstr(last_error(), phrase))

/* The tests run in the fixtures' folder. */
static const DLDevice CPU = {kDLCPU, 0};
static const DLDataType F32 = {kDLFloat, 32, 1};
