/* An OpenCL loader that can only list its platforms: an empty one, a CPU's, and two GPUs'. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct platform {
    const char *name, *device;
    uint64_t type;
    uint32_t unified;
};

static struct platform platforms[] = {
    {"empty", NULL, 0, 0},
    {"a", "processor", 2, 1},
    {"b", "integrated", 4, 1},
    {"d", "second card", 4, 0},
    {"c", "first card", 4, 0},
};
enum { COUNT = sizeof platforms / sizeof *platforms };

static int answer(const void *from, size_t bytes, size_t room, void *value, size_t *size) {
    if (value) memcpy(value, from, bytes < room ? bytes : room);
    if (size) *size = bytes;
    return 0;
}

#define TEXT(text) answer(text, strlen(text) + 1, room, value, size)
#define VALUE(item) answer(&item, sizeof item, room, value, size)

int clGetPlatformIDs(uint32_t room, struct platform **out, uint32_t *count) {
    for (uint32_t i = 0; i < room; i++) out[i] = &platforms[getenv("REVERSED") ? COUNT - 1 - i : i];
    if (count) *count = COUNT;
    return 0;
}

int clGetPlatformInfo(struct platform *of, uint32_t name, size_t room, void *value, size_t *size) {
    return name == 0x0902 ? TEXT(of->name) : TEXT("OpenCL 1.2 mock");
}

/* A device's handle is its platform's. */
int clGetDeviceIDs(struct platform *of, uint64_t type, uint32_t room, void **out, uint32_t *count) {
    if (!(of->type & type)) return -1;
    if (room) out[0] = of;
    if (count) *count = 1;
    return 0;
}

int clGetDeviceInfo(struct platform *of, uint32_t name, size_t room, void *value, size_t *size) {
    static const uint64_t any_limit = 256;
    switch (name) {
    case 0x1000: return VALUE(of->type);
    case 0x102B: return TEXT(of->device);
    case 0x102D: case 0x102F: case 0x1030: return TEXT("OpenCL 1.2 mock");
    case 0x1031: return VALUE(of);
    case 0x1035: return VALUE(of->unified);
    default: return VALUE(any_limit);
    }
}
