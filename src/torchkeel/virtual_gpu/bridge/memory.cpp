// Device and pinned memory, and the few kernels that make or resize a storage.
#include <ATen/EmptyTensor.h>
#include <ATen/SequenceNumber.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/resize_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/function.h>
#include <unistd.h>

#include <unordered_map>

#include "bridge.h"

namespace torchkeel {
namespace {

auto& pinned_blocks = *new std::unordered_map<const void*, c10::DataPtr>;

size_t largest_allocation = SIZE_MAX;

// A program's own allocator, which takes the place of the caching one.
struct Plugin {
  struct Block {
    size_t size;
    int device;
    void* stream;
  };

  void* allocate(const Block& block) {
    void* address = alloc(block.size, block.device, block.stream);
    // Without a driver, cudaMalloc and its kin leave their pointer null, or as it was.
    const uintptr_t page = reinterpret_cast<uintptr_t>(address) & -sysconf(_SC_PAGESIZE);
    TORCH_CHECK(
        msync(reinterpret_cast<void*>(page), 1, MS_ASYNC) == 0,
        "The pluggable allocator gave no memory for a request of ", block.size,
        " bytes. A virtual GPU has no driver, so it must return host memory, as malloc does.");
    std::lock_guard lock(table_mutex());
    blocks.emplace(address, block);
    return address;
  }
  void release(void* address) {
    std::unique_lock lock(table_mutex());
    const auto held = blocks.extract(address);
    lock.unlock();
    if (held) free(address, held.mapped().size, held.mapped().device, held.mapped().stream);
  }

  void* (*alloc)(size_t size, int device, void* stream);
  void (*free)(void* address, size_t size, int device, void* stream);
  std::unordered_map<void*, Block> blocks = {};
};
Plugin* plugin = nullptr;

void queue_free(void* address) { plugin ? plugin->release(address) : core->queue_free(address); }

Autograd position_in_autograd() {
  const auto node = torch::autograd::get_current_node();
  const auto latest = static_cast<int64_t>(at::sequence_number::peek()) - 1;
  return {node != nullptr, node ? node->sequence_nr() : 0, latest};
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return allocate_on(current_device(), size); }
  c10::DeleterFnPtr raw_deleter() const override { return queue_free; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

// Ordinary host memory, which only answers yes to `is_pinned`.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    c10::DataPtr block = c10::GetCPUAllocator()->allocate(std::max<size_t>(size, 1));
    void* address = block.get();
    std::lock_guard lock(table_mutex());
    pinned_blocks.emplace(address, std::move(block));
    return {address, address, release, c10::kCPU};
  }
  static void release(void* address) {
    std::unique_lock lock(table_mutex());
    auto block = pinned_blocks.extract(address);
    lock.unlock();
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

c10::DeviceGuard guard_for(std::optional<c10::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return c10::DeviceGuard(device.value_or(card_type));
}

at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout>, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard = guard_for(device, pinned);
  return at::detail::empty_generic(size, device_allocator(), c10::DispatchKeySet(card_key),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                         std::optional<c10::Device> device, std::optional<bool> pinned) {
  c10::DeviceGuard guard = guard_for(device, pinned);
  return at::detail::empty_strided_generic(size, stride, device_allocator(),
                                           c10::DispatchKeySet(card_key),
                                           c10::dtype_or_default(dtype));
}

at::Tensor first_bytes(c10::Storage storage, int64_t count) {
  at::Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(card_key), caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({count});
  return bytes;
}

// As resize_bytes_cuda does, it holds both blocks while it copies.
void resize_storage(c10::Storage storage, int64_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::Storage fresh = empty({size}, at::kByte, {}, storage.device(), {}, {}).storage();
  if (int64_t kept = std::min<int64_t>(size, storage.nbytes())) {
    first_bytes(fresh, kept).copy_(first_bytes(storage, kept));
  }
  storage.set_data_ptr_noswap(fresh.set_data_ptr({nullptr, storage.device()}));
  storage.set_nbytes(size);
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef size,
                         std::optional<c10::MemoryFormat> format) {
  at::detail::check_size_nonnegative(size);
  size_t needed =
      at::detail::computeStorageNbytesContiguous(size, self.itemsize(), self.storage_offset());
  if (c10::multiply_integers(size) != 0 && needed > self.storage().nbytes()) {
    resize_storage(self.storage(), static_cast<int64_t>(needed));
  }
  return at::native::resize_(self, size, format);
}

// A CPU tensor over the same bytes, which keeps them alive.
at::Tensor host_view(const at::Tensor& tensor) {
  core->mark_unrepeatable();  // what the caller does next may depend on those bytes
  auto* owner = new c10::Storage(tensor.storage());
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  return tensor_like(tensor, c10::DataPtr(owner->mutable_data(), owner, release, c10::kCPU));
}

}  // namespace

at::Tensor tensor_like(const at::Tensor& tensor, c10::DataPtr data) {
  c10::DispatchKeySet keys(data.device().is_cpu() ? c10::DispatchKey::CPU : card_key);
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data));
  at::Tensor like =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  c10::TensorImpl* impl = like.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  impl->_set_conj(tensor.is_conj());
  impl->_set_neg(tensor.is_neg());
  return like;
}

c10::DataPtr allocate_on(c10::DeviceIndex index, size_t size) {
  static const auto clear_obstacle = find_operator("torchkeel_virtual::clear_obstacle");
  static const auto refuse = find_operator("torchkeel_virtual::refuse_allocation");
  const c10::Device device(card_type, index);
  if (size == 0) return {nullptr, device};
  const Gil gil;
  deliver_orderings();  // by one of them, the stream may have joined a graph's capture
  if (plugin) {
    void* address = plugin->allocate({size, index, reinterpret_cast<void*>(current_stream(index))});
    core->set_state(address, 0);  // the core never hears of its frees
    return {address, address, queue_free, device};
  }
  if (size > largest_allocation) ask_python(refuse, {static_cast<int64_t>(size), int64_t{index}});
  void* address;
  while (!(address = core->allocate(size, index, current_stream(index), position_in_autograd()))) {
    ask_python(clear_obstacle, {static_cast<int64_t>(size), int64_t{index}});
  }
  return {address, address, queue_free, device};
}

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  std::lock_guard lock(table_mutex());
  return pinned_blocks.count(address) != 0;
}

TORCH_LIBRARY_FRAGMENT(torchkeel_virtual, library) {
  library.def("clear_obstacle(int size, int device) -> ()");
  library.def("refuse_allocation(int size, int device) -> ()");
  library.def("elapsed_time(int start, int end, float wall_milliseconds) -> float");
  library.def("host_view(Tensor tensor) -> Tensor", host_view);
  library.def("resize_storage(Storage storage, int size) -> ()", resize_storage);
}

TORCHKEEL_EXPORT void torchkeel_limit_allocations(size_t size) { largest_allocation = size; }

// Only before the first allocation, since blocks don't say whose they are.
TORCHKEEL_EXPORT void torchkeel_use_plugin(decltype(Plugin::alloc) alloc,
                                           decltype(Plugin::free) free) {
  plugin = alloc ? new Plugin{alloc, free} : nullptr;
}

TORCHKEEL_EXPORT void torchkeel_register_storage_kernels() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", card_key, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
}

}  // namespace torchkeel
