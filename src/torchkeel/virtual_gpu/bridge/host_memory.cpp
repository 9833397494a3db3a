// The host's allocator in a plan. Most large tensors there are never written, so they must not
// count against Linux's overcommit limit, neither when they are made nor at a fork.
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <unordered_map>

#include "host.h"

namespace torchkeel {
namespace {

auto& mapped_sizes = *new std::unordered_map<void*, size_t>;

size_t take_mapped_size(void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 4096 != 0) return 0;  // as most small blocks are
  std::lock_guard lock(table_mutex());
  auto entry = mapped_sizes.extract(address);
  return entry ? entry.mapped() : 0;
}

void release_host_block(void* address) {
  if (size_t size = take_mapped_size(address)) {
    munmap(address, size);
  } else {
    c10::GetDefaultCPUAllocator()->raw_deallocate(address);
  }
}

struct UnreservedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* address = MAP_FAILED;
    if (size > kLargeBytes) address = mmap(nullptr, size, PROT_READ | PROT_WRITE, kFlags, -1, 0);
    if (address == MAP_FAILED) {
      address = c10::GetDefaultCPUAllocator()->raw_allocate(size);  // or PyTorch's own error
    } else {
      std::lock_guard lock(table_mutex());
      mapped_sizes.emplace(address, size);
    }
    return {address, address, release_host_block, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release_host_block; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

void stop_reserving_host_memory() { c10::SetCPUAllocator(new UnreservedAllocator, /*priority=*/1); }

bool is_in_private_ram(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || !tensor.has_storage()) return false;
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const c10::DeleterFnPtr deleter = storage.data_ptr().get_deleter();
  return deleter == release_host_block || deleter == c10::GetDefaultCPUAllocator()->raw_deleter() ||
         is_pinned(storage.data());
}

}  // namespace torchkeel
