/* Recognises the images that the drivers load. The compiler's spy and the doubles both use this. */
#pragma once

#include <elf.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline int is_elf(const void *image) { return !strncmp(image, ELFMAG, SELFMAG); }

/* The drivers are told no size: an ELF file ends with its tables, and PTX with a NUL. */
static inline size_t image_size(const void *image) {
  if (!is_elf(image)) return strlen(image);
  const Elf64_Ehdr *header = image;
  size_t sections = header->e_shoff + (size_t)header->e_shnum * header->e_shentsize;
  size_t segments = header->e_phoff + (size_t)header->e_phnum * header->e_phentsize;
  return sections > segments ? sections : segments;
}

static inline uint64_t image_hash(const void *image) {
  uint64_t hash = 0xcbf29ce484222325;
  for (size_t i = 0, size = image_size(image); i < size; i++)
    hash = (hash ^ ((const unsigned char *)image)[i]) * 0x100000001b3;
  return hash;
}
