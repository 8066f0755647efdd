// Inline PTX, as NVIDIA's manual defines it. What runs in the background happens as late as it may.
#pragma once

#include <functional>
#include <vector>

#include "warp.h"

namespace host {

// Only dynamic shared memory is reached by address.
size_t shared_bytes;
char *shared_at(size_t address) {
  if (address >= shared_bytes) misuse("an address is past the launch's shared memory");
  return static_cast<char *>(dynamic_shared_memory) + address;
}

template <class T> T &as(void *operand) { return *static_cast<T *>(operand); }

// A thread's work that has been started, in the batches that it has committed.
struct Background {
  std::vector<std::vector<std::function<void()>>> batches{1};

  void wait_for_all_but(size_t pending) {
    for (; batches.size() > pending + 1; batches.erase(batches.begin()))
      for (auto &work : batches.front()) work();
  }
};
Background &background(bool of_products) {
  static std::vector<Background> all(2 * 1024);
  return all[2 * running->number + of_products];
}

// cp.async of 16 bytes. Until it is waited for, its destination holds NaNs.
void copy(char *to, const char *from, unsigned bytes) {
  if ((uintptr_t)to % 16 || (bytes && (uintptr_t)from % 16)) misuse("a copy is not aligned");
  memset(to, 0xff, 16);
  background(false).batches.back().push_back([=] { memcpy(memset(to, 0, 16), from, bytes); });
}

// ldmatrix.x4. The registers are four results and an address.
void load_matrices(bool is_transposed, void *const *registers) {
  const Registers *lanes = exchange(registers[4], 4);
  int group = running->number % WARP / 4, first = running->number % 4 * 2;
  for (int matrix = 0; matrix < 4; matrix++)
    for (int at = 0; at < 2; at++) {
      int row = is_transposed ? first + at : group, column = is_transposed ? group : first + at;
      unsigned address = lanes[8 * matrix + row][0];
      if (address % 16) misuse("a row of a matrix is not aligned");
      static_cast<uint16_t *>(registers[matrix])[at] = as<uint16_t>(shared_at(address + 2 * column));
    }
}

// An element of a K-major operand of wgmma, without swizzling or with that of 128 bytes.
uint16_t described(uint64_t descriptor, int row, int k) {
  auto field = [&](int shift) { return (descriptor >> shift & 0x3fff) * 16; };
  size_t address = field(0) + row / 8 * field(32);
  if (descriptor >> 62 == 0) return as<uint16_t>(shared_at(address + k / 8 * field(16) + row % 8 * 16 + k % 8 * 2));
  if (descriptor >> 62 != 1) misuse("that swizzling is not imitated");
  address += row % 8 * 128 + k * 2;
  return as<uint16_t>(shared_at(address ^ (address >> 7 & 7) << 4));
}

// wgmma.m64nNk16. The registers are the sums and two descriptors.
void multiply_in_group(float (*widen)(uint16_t), std::vector<void *> registers) {
  size_t count = registers.size() - 2, thread = running->number % (4 * WARP);
  uint64_t a = as<uint64_t>(registers[count]), b = as<uint64_t>(registers[count + 1]);
  background(true).batches.back().push_back([=] {
    for (size_t i = 0; i < count; i++) {
      int row = thread / WARP * 16 + thread % WARP / 4 + i / 2 % 2 * 8;
      int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
      for (int k = 0; k < 16; k++)
        as<float>(registers[i]) += widen(described(a, row, k)) * widen(described(b, column, k));
    }
  });
}

}  // namespace host

static size_t __cvta_generic_to_shared(const void *pointer) { return (char *)pointer - host::shared_at(0); }

static void run_ptx(const char *instruction, std::initializer_list<void *> operands) {
  using namespace host;
  std::vector<void *> named;
  for (const char *at = instruction; (at = strchr(at, '%'));) named.push_back(operands.begin()[atoi(++at)]);
  void **registers = named.data();
  auto is = [&](const char *name, size_t count, int since) {
    bool is_named = !strncmp(instruction, name, strlen(name)) && strchr(" ;", instruction[strlen(name)]);
    return is_named && named.size() == count && __CUDA_ARCH__ >= since;
  };
  auto pending = [&] { return atoi(strchr(instruction, ' ')); };
  unsigned columns;
  char type[8];
  if (is("cvt.f32.f16", 2, 0))
    as<float>(registers[0]) = from_float16(as<uint16_t>(registers[1]));
  else if (is("cvt.rn.f16.f32", 2, 0))
    as<_Float16>(registers[0]) = as<float>(registers[1]);
  else if (is("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32", 11, 750))
    multiply(8, from_float16, registers);
  else if (is("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", 14, 800))
    multiply(16, from_float16, registers);
  else if (is("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", 14, 800))
    multiply(16, from_bfloat16, registers);
  else if (is("ldmatrix.sync.aligned.m8n8.x4.shared.b16", 5, 750))
    load_matrices(false, registers);
  else if (is("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", 5, 750))
    load_matrices(true, registers);
  else if (is("cp.async.cg.shared.global", 3, 800))
    copy(shared_at(as<unsigned>(registers[0])), as<char *>(registers[1]), as<unsigned>(registers[2]));
  else if (is("cp.async.commit_group", 0, 800) || is("wgmma.commit_group.sync.aligned", 0, 900))
    background(*instruction == 'w').batches.emplace_back();
  else if (is("cp.async.wait_group", 0, 800) || is("wgmma.wait_group.sync.aligned", 0, 900))
    background(*instruction == 'w').wait_for_all_but(pending());
  else if (sscanf(instruction, "wgmma.mma_async.sync.aligned.m64n%uk16.f32.%4[bf16]", &columns, type) == 2 &&
           named.size() == columns / 2 + 2 && __CUDA_ARCH__ == 900)
    multiply_in_group(*type == 'b' ? from_bfloat16 : from_float16, named);
  else if (is("cp.async.bulk.prefetch.L2.global", 2, 900)) {
    unsigned bytes = as<unsigned>(registers[1]);
    if ((as<uintptr_t>(registers[0]) | bytes) % 16) misuse("a prefetch is not aligned");
    as<volatile char *>(registers[0])[bytes - 1];
  } else if (*instruction && !is("griddepcontrol.wait", 0, 900) && !is("griddepcontrol.launch_dependents", 0, 900) &&
             !is("fence.proxy.async.shared::cta", 0, 900) && !is("wgmma.fence.sync.aligned", 0, 900))
    misuse(instruction);
}
