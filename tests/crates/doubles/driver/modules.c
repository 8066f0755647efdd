/* An image is checked, but never executed: what runs is its source, compiled for the host. */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "core.h"
#include "image.h"

enum { MODULE_TAG = 0x4d4f444c, FATBIN_HEADER = 16 };
static const char FATBIN_MAGIC[] = "\x50\xed\x55\xba";

#ifdef __HIP_PLATFORM_AMD__
enum { MACHINE = EM_AMDGPU };
#else
enum { MACHINE = EM_CUDA };
#endif

struct Module {
  int tag, device;
  /* The caller's bytes. Like HIP, the double reads them again after loading. */
  const char *image;
  uint64_t hash;
};

static Module *checked_module(void *handle, int device) {
  Module *module = handle;
  REQUIRE(module && module->tag == MODULE_TAG, "%p is not a loaded module", handle);
  REQUIRE(module->device == device, "the module is another device's");
  return module;
}

Function *checked_function(const void *handle, int device) {
  Function *function = (Function *)handle;
  checked_module(function->module, device);
  return function;
}

int load_module(void **handle, const void *bytes) {
  const char *image = bytes;
  REQUIRE((uintptr_t)image % 8 == 0, "the image is misaligned");
  if (MACHINE == EM_CUDA && !strncmp(image, FATBIN_MAGIC, 4)) image += FATBIN_HEADER;
  bool valid = is_elf(image) ? ((const Elf64_Ehdr *)image)->e_machine == MACHINE
                             : MACHINE == EM_CUDA && strstr(image, ".version ");
  if (!valid) return STATUS(INVALID_IMAGE, InvalidImage);
  /* Only the driver's own functions, such as vprintf, may be left for it to link. */
  if (!is_elf(image) && strstr(image, ".extern .func") && strstr(image, "__nv_"))
    return STATUS(INVALID_IMAGE, InvalidImage);
  Module *module = malloc(sizeof *module);
  *module = (Module){MODULE_TAG, current_device(), image, image_hash(image)};
  live[MODULES]++;
  return SET(handle, module);
}

int unload_module(void *handle) {
  live[MODULES]--;
  return SET(&checked_module(handle, current_device())->tag, 0);
}

static const HostKernel *host_kernel(uint64_t hash, const char *name) {
  char command[512], path[4096];
  snprintf(command, sizeof command, "\"$DOUBLE_BUILD_KERNEL\" %016" PRIx64 " '%s'", hash, name);
  FILE *output = popen(command, "r");
  REQUIRE(output && fgets(path, sizeof path, output) && !pclose(output), "cannot build %s", name);
  void *library = dlopen(path, RTLD_NOW);
  REQUIRE(library, "%s", dlerror());
  return dlsym(library, "host_kernel");
}

/* Where the PTX declares the kernel, the host's form must take parameters of the same sizes. */
static void check_ptx_parameters(const char *entry, const HostKernel *kernel) {
  unsigned count = 0, bits;
  for (const char *at = entry, *end = strchr(entry, ')'); (at = strstr(at + 1, ".param ")) && at < end;) {
    REQUIRE(sscanf(at, ".param .%*c%u", &bits) == 1, "cannot read a PTX parameter");
    REQUIRE(count < kernel->parameter_count && kernel->parameters[count++].size * 8 == bits,
            "the PTX and the source disagree on a parameter");
  }
  REQUIRE(count == kernel->parameter_count, "the PTX has only %u parameters", count);
}

int get_function(void **handle, void *module_handle, const char *name, int max_shared_memory) {
  Module *module = checked_module(module_handle, current_device());
  const char *image = module->image;
  REQUIRE(image_hash(image) == module->hash, "the image changed after it was loaded");
  char marker[256];
  const char *form = !is_elf(image) ? ".entry %s(" : MACHINE == EM_CUDA ? ".text.%s" : "%s.kd";
  size_t len = (size_t)snprintf(marker, sizeof marker, form, name) + (size_t)is_elf(image);
  const char *entry = len < sizeof marker ? memmem(image, image_size(image), marker, len) : NULL;
  if (!entry) return STATUS(NOT_FOUND, NotFound);

  Function *function = malloc(sizeof *function);
  *function = (Function){module, host_kernel(module->hash, name), max_shared_memory, false};
  REQUIRE(function->kernel->parameter_count <= MAX_PARAMETERS, "too many parameters");
  if (!is_elf(image)) check_ptx_parameters(entry, function->kernel);
  return SET(handle, function);
}
