#include "fast/torch.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>

namespace torchkeel::fast {
namespace {

using Status = std::int32_t;  // of the C interface. Zero is success.

template <typename Value>
using Getter = Status (*)(const Tensor*, Value*);

constexpr std::int32_t kCpu = 0;
constexpr std::int32_t kStrided = 0;

struct {
  void* handle;
  void* undefined_impl;
  Getter<std::int32_t> device_type, layout, dtype;
  Getter<Index> dimensions, numel;
  Getter<const Index*> sizes, strides;
  Getter<void*> address, mutable_address;
  Status (*new_handle)(void***);
  Status (*delete_handle)(void**);
  Tensor (*empty)(Sizes, Dtype, bool pinned, std::optional<std::int8_t> memory_format);
  void* (*context)();
  int (*float32_precision)(void* context, int backend, int operation);
  int (*thread_count)();
  bool (*in_parallel_region)();
  Status (*parallel_for)(Index, Index, Index, void (*)(Index, Index, void*), void*);
} torch;

template <typename Pointer>
void bind(Pointer& pointer, const char* name) {
  pointer = reinterpret_cast<Pointer>(find_symbol(name));
}

template <typename Value>
Value get(Getter<Value> getter, const Tensor* tensor) {
  Value value;
  if (getter(tensor, &value) != 0) throw std::runtime_error("torchkeel could not read a tensor");
  return value;
}

}  // namespace

void* find_symbol(const std::string& name) {
  if (void* found = dlsym(torch.handle, name.c_str())) return found;
  throw Mismatch("its libraries lack the symbol " + name);
}

void attach(const std::string& extension) {
  torch.handle = dlopen(extension.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!torch.handle) throw Mismatch(extension + " is not loaded");
  bind(torch.undefined_impl, "_ZN3c1019UndefinedTensorImpl10_singletonE");
  bind(torch.device_type, "aoti_torch_get_device_type");
  bind(torch.layout, "aoti_torch_get_layout");
  bind(torch.dtype, "aoti_torch_get_dtype");
  bind(torch.dimensions, "aoti_torch_get_dim");
  bind(torch.numel, "aoti_torch_get_numel");
  bind(torch.sizes, "aoti_torch_get_sizes");
  bind(torch.strides, "aoti_torch_get_strides");
  bind(torch.address, "torch_get_const_data_ptr");
  bind(torch.mutable_address, "torch_get_mutable_data_ptr");
  bind(torch.new_handle, "aoti_torch_new_uninitialized_tensor");
  bind(torch.delete_handle, "aoti_torch_delete_tensor_object");
  bind(torch.empty,
       "_ZN2at6detail9empty_cpuEN3c108ArrayRefIlEENS1_10ScalarTypeEbSt8optionalINS1_"
       "12MemoryFormatEE");
  bind(torch.context, "_ZN2at13globalContextEv");
  bind(torch.float32_precision,
       "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE");
  bind(torch.thread_count, "_ZN2at15get_num_threadsEv");
  bind(torch.in_parallel_region, "_ZN2at18in_parallel_regionEv");
  bind(torch.parallel_for, "torch_parallel_for");
}

std::optional<float> Scalar::as_float() const {
  if (tag_ == Tag::kInteger) return value_.integer;
  if (tag_ == Tag::kDouble && std::abs(value_.real) <= FLT_MAX) return value_.real;
  return {};
}

Tensor::Tensor() : impl_(torch.undefined_impl) {}

// A handle of the C interface points to an at::Tensor. Deleting one drops the reference in it.
Tensor::~Tensor() {
  void** handle;
  if (!is_defined() || torch.new_handle(&handle) != 0) return;
  *handle = impl_;
  torch.delete_handle(handle);
}

Tensor Tensor::empty(Sizes sizes) { return torch.empty(sizes, Dtype::kFloat32, false, {}); }

bool Tensor::is_defined() const { return impl_ != torch.undefined_impl; }

bool Tensor::holds(Dtype wanted) const {
  return is_defined() && dtype() == wanted && get(torch.device_type, this) == kCpu &&
         get(torch.layout, this) == kStrided && numel() > 0;
}

bool Tensor::is_plain(Dtype dtype) const {
  if (!holds(dtype)) return false;
  const Sizes shape = sizes();
  const Index* steps = strides();
  Index elements = 1;
  for (std::size_t i = shape.count; i-- > 0; elements *= shape[i]) {
    if (steps[i] != elements) return false;
  }
  return true;
}

bool Tensor::has_sizes(std::initializer_list<Index> expected) const {
  const Sizes shape = sizes();
  return std::equal(expected.begin(), expected.end(), shape.data, shape.data + shape.count);
}

Dtype Tensor::dtype() const { return static_cast<Dtype>(get(torch.dtype, this)); }

Sizes Tensor::sizes() const {
  return {get(torch.sizes, this), static_cast<std::size_t>(get(torch.dimensions, this))};
}

const Index* Tensor::strides() const { return get(torch.strides, this); }
Index Tensor::numel() const { return get(torch.numel, this); }
const void* Tensor::address() const { return get(torch.address, this); }
void* Tensor::mutable_address() const { return get(torch.mutable_address, this); }

bool wants_reduced_precision(Float32Work work) {
  constexpr int kOneDnn = 2, kIeee = 1;  // from ATen/Context.h
  return torch.float32_precision(torch.context(), kOneDnn, static_cast<int>(work)) > kIeee;
}

Index threads_for(Index work, Index grain) {
  if (work < 2 * grain || torch.in_parallel_region()) return 1;
  return std::min<Index>(torch.thread_count(), work / grain);
}

void run_tasks(Index count, void (*run)(const void*, Index), const void* context) {
  struct Job {
    decltype(run) run_task;
    const void* context;
    std::atomic_flag failed{};
    std::exception_ptr error{};
  } job{run, context};
  const auto run_range = [](Index begin, Index end, void* opaque) {
    Job& job = *static_cast<Job*>(opaque);
    try {
      for (Index task = begin; task < end; ++task) job.run_task(job.context, task);
    } catch (...) {  // the C interface would log it and return a status
      if (!job.failed.test_and_set()) job.error = std::current_exception();
    }
  };
  if (torch.parallel_for(0, count, 1, run_range, &job) != 0) {
    throw std::runtime_error("torchkeel could not run a kernel on PyTorch's threads");
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace torchkeel::fast
