/* What generated code calls, beyond the C library. It is hidden inside each library, so that
 * a library needs no symbol from the program that loads it. No system header is at hand. */

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

/* packrt and TVM's runtime both fill this variable when they load a library. */
EXPORTED void (*__TVMFFIErrorSetRaisedFromCStr)(const char* kind, const char* message);

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  __TVMFFIErrorSetRaisedFromCStr(kind, message);
}

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int count) {
  __SIZE_TYPE__ length = 0;
  for (int at = 0; at < count; at++) length += parts[at] ? __builtin_strlen(parts[at]) : 0;
  char message[length + 1], *end = message;
  for (int at = 0; at < count; at++) {
    for (const char* letter = parts[at]; letter && *letter;) *end++ = *letter++;
  }
  *end = 0;
  TVMFFIErrorSetRaisedFromCStr(kind, message);
}

#ifdef __x86_64__
/* TVM defines the step from float to half. Rounding to an odd float first keeps the result exact. */
_Float16 __truncdfhf2(double value) {
  union { float number; unsigned bits; } near = {value};
  if (near.number != value && value == value) {
    near.bits -= __builtin_fabs(near.number) > __builtin_fabs(value);
    near.bits |= 1;
  }
  return near.number;
}
#endif

#ifdef _WIN32
/* Code that uses floats names this variable. */
int _fltused;

int rand_s(unsigned* number);

int getentropy(unsigned* words, __SIZE_TYPE__ bytes) {
  for (__SIZE_TYPE__ at = 0; at < bytes / sizeof *words; at++) rand_s(words + at);
  return 0;
}
#endif

#if defined(__APPLE__) && defined(__aarch64__)
int sysctlbyname(const char* name, void* value, __SIZE_TYPE__* size, void* new, __SIZE_TYPE__ new_size);

static unsigned has(const char* feature) {
  int answer = 0;
  __SIZE_TYPE__ size = sizeof answer;
  return sysctlbyname(feature, &answer, &size, 0, 0) == 0 && answer;
}

/* The processor's features as Linux gives them, for `dispatch.py`. Every Mac has dot products. */
unsigned getauxval(unsigned long word) {
  if (word == 16) return 1u << 20;
  return has("hw.optional.arm.FEAT_I8MM") << 13 | has("hw.optional.arm.FEAT_BF16") << 14;
}
#endif
