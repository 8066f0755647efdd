/* A device address is inaccessible to the host. Its bytes are elsewhere, and end at a guard page. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core.h"

enum { POISON = 0xa5 };

typedef struct Allocation {
  struct Allocation *next;
  char *address, *bytes, *mapping;
  size_t size, mapped;
  int device;
} Allocation;

static Allocation *allocations;

static char *reserve(size_t bytes) {
  char *start = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(start != MAP_FAILED, "the host cannot map %zu bytes", bytes);
  return start;
}

size_t free_memory(int device) {
  size_t left = DEVICE_MEMORY;
  for (Allocation *each = allocations; each; each = each->next)
    if (each->device == device) left -= each->size;
  return left;
}

bool is_pinned(const void *address) {
  for (Allocation *each = allocations; each; each = each->next)
    if (each->address == address) return each->device == HOST;
  return false;
}

int allocate(void **address, size_t bytes, int device) {
  REQUIRE(bytes > 0, "the size is zero");
  if (bytes > free_memory(device)) return STATUS(OUT_OF_MEMORY, OutOfMemory);
  size_t page = (size_t)getpagesize(), rounded = (bytes + page - 1) / page * page;
  char *mapping = reserve(rounded + 2 * page), *start = mapping + page + rounded - bytes;
  REQUIRE(!mprotect(mapping + page, rounded, PROT_READ | PROT_WRITE), "the host is out of memory");
  memset(start, POISON, bytes);

  Allocation *new = malloc(sizeof *new);
  char *visible = device == HOST ? start : reserve(rounded + page);
  *new = (Allocation){allocations, visible, start, mapping, bytes, rounded + 2 * page, device};
  allocations = new;
  live[ALLOCATIONS]++;
  return SET(address, visible);
}

/* Device addresses stay reserved, so that a stale one is never mistaken for a new one. */
int release(void *address, int device) {
  Allocation **link = &allocations;
  while (*link && (*link)->address != address) link = &(*link)->next;
  Allocation *found = *link;
  REQUIRE(found && found->device == device, "%p was not allocated on device %d", address, device);
  *link = found->next;
  munmap(found->mapping, found->mapped);
  free(found);
  live[ALLOCATIONS]--;
  return 0;
}

void *backing(const void *address, size_t bytes, int device) {
  for (Allocation *each = allocations; each; each = each->next) {
    size_t offset = (uintptr_t)address - (uintptr_t)each->address;
    if (offset > each->size) continue;
    REQUIRE(each->device == device, "%p is on device %d, not %d", address, each->device, device);
    REQUIRE(bytes <= each->size - offset, "%zu bytes at offset %zu of %zu", bytes, offset,
            each->size);
    return each->bytes + offset;
  }
  REQUIRE(device == HOST, "%p is not a live address of device %d", address, device);
  return (void *)address;
}

int double_allocate(void **address, size_t bytes, int device) CALL(allocate(address, bytes, device))

int double_is_pinned(const void *address) CALL(is_pinned(address))
