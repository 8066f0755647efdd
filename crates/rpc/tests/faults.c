/* Kernels that misbehave, in tvm-ffi's convention. */
#include <stdlib.h>
#include <unistd.h>

int __tvm_ffi_crash(void) { return *(volatile int*)0; }

int __tvm_ffi_quit(void) { _exit(3); }

int __tvm_ffi_hang(void) {
  if (fork() < 0) abort();
  for (;;) pause();
}
