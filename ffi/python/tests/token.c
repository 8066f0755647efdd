/* Hands out an object that Python has no form for, and recognises it again. */
#include <tvm/ffi/c_api.h>

/* It keeps one strong and one weak reference to itself, so it needs no deleter. */
static TVMFFIObject token = {.combined_ref_count = 1 | 1ull << 32, .type_index = kTVMFFIObject};

int __tvm_ffi_make(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  token.combined_ref_count++;
  *result = (TVMFFIAny){.type_index = kTVMFFIObject, .v_obj = &token};
  return 0;
}

int __tvm_ffi_is_token(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  *result = (TVMFFIAny){.type_index = kTVMFFIBool, .v_int64 = count == 1 && args->v_obj == &token};
  return 0;
}
