/* A Vulkan loader that passes everything on to the real one, but admits only to release 1.1. */
#include <dlfcn.h>
#include <string.h>

static int version(unsigned *packed) { return *packed = 1 << 22 | 1 << 12, 0; }

void *vkGetInstanceProcAddr(void *instance, const char *name) {
  if (!strcmp(name, "vkEnumerateInstanceVersion")) return version;
  void *(*real)(void *, const char *) = dlsym(dlopen("libvulkan.so.1", RTLD_NOW), __func__);
  return real(instance, name);
}
