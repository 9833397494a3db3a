// Host tensors in a plan: which of them hold invented values, and the writes that it leaves out.
#include <ATen/record_function.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <string_view>
#include <unordered_map>

#include "bridge.h"

namespace torchkeel {
namespace {

// A weak reference keeps a dead storage's address from being reused, but not its bytes.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
auto& invented = *new std::unordered_map<const c10::StorageImpl*, WeakStorage>;

const c10::Storage* host_storage(const at::Tensor& tensor) {
  bool on_host = tensor.defined() && tensor.is_cpu() && tensor.has_storage();
  return on_host ? &tensor.unsafeGetTensorImpl()->unsafe_storage() : nullptr;
}

bool is_invented(const at::Tensor& tensor) {
  const c10::Storage* storage = host_storage(tensor);
  std::lock_guard lock(table_mutex());
  return storage != nullptr && invented.count(storage->unsafeGetStorageImpl()) != 0;
}

bool any_invented(c10::ArrayRef<c10::IValue> values) {
  return std::any_of(values.begin(), values.end(), [](const c10::IValue& value) {
    if (value.isList()) return any_invented(value.toListRef());
    return value.isTensor() && is_invented(value.toTensor());
  });
}

void remember(const at::Tensor& tensor) {
  const c10::Storage* storage = host_storage(tensor);
  if (storage == nullptr) return;
  std::vector<WeakStorage> dead;  // destroyed after the lock is released
  std::lock_guard lock(table_mutex());
  invented.emplace(storage->unsafeGetStorageImpl(), storage->getWeakStorageImpl());
  static size_t next_sweep = 1024;
  if (invented.size() < next_sweep) return;
  for (auto entry = invented.begin(); entry != invented.end();) {
    bool expired = entry->second.expired();
    if (expired) dead.push_back(entry->second);
    entry = expired ? invented.erase(entry) : std::next(entry);
  }
  next_sweep = 2 * invented.size() + 1024;
}

void remember_all(c10::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isList()) remember_all(value.toListRef());
    if (value.isTensor()) remember(value.toTensor());
  }
}

// An observer carries the mark through host arithmetic, on every thread, changing no dispatch.
std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  struct ReadsInvented : at::ObserverContext {};
  std::string_view name = call.name();
  bool reads_only_shapes = name.find("_like") != name.npos || name.find("::new_") != name.npos;
  c10::ArrayRef<c10::IValue> inputs(call.inputs().data(), call.inputs().size());
  if (reads_only_shapes || !any_invented(inputs)) return nullptr;
  return std::make_unique<ReadsInvented>();
}

void after_operator(const at::RecordFunction& call, at::ObserverContext* reads_invented) {
  if (reads_invented != nullptr) remember_all(call.outputs());
}

void mark_invented(const at::Tensor& tensor) {
  [[maybe_unused]] static const auto observer =
      at::addGlobalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                .needsInputs(true)
                                .needsOutputs(true)
                                .scopes({at::RecordScope::FUNCTION}));
  remember(tensor);
}

// Runs an in-place CPU kernel, unless its tensor is large and Python says to leave it unwritten.
struct SkippableWrite final : c10::OperatorKernel {
  SkippableWrite(c10::SafeKernelFunction kernel, size_t min_bytes)
      : kernel(std::move(kernel)), min_bytes(min_bytes) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    static const auto skips = find_operator("torchkeel_virtual::skip_host_write");
    size_t count = op.schema().arguments().size();
    c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, count);
    const at::Tensor& target = arguments[0].toTensor();
    if (target.is_floating_point() && target.numel() * target.itemsize() > min_bytes) {
      c10::IValue source = count > 1 && arguments[1].isTensor() ? arguments[1] : c10::IValue();
      if (ask_python(skips, {target, source}).toBool()) return torch::jit::drop(*stack, count - 1);
    }
    kernel.callBoxed(op, keys, stack);
  }

  c10::SafeKernelFunction kernel;
  size_t min_bytes;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchkeel_virtual, library) {
  library.def("skip_host_write(Tensor target, Tensor? source) -> bool");
  library.def("is_invented(Tensor tensor) -> bool", is_invented);
  library.def("mark_invented(Tensor tensor) -> ()", mark_invented);
}

TORCHKEEL_EXPORT void torchkeel_make_skippable(const char* name, size_t min_bytes) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  c10::OperatorHandle op = find_operator(name);
  auto kernel = std::make_unique<SkippableWrite>(
      op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU), min_bytes);
  library.impl(name, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

// Zeroes a range of private memory, and gives its whole pages back to the system.
TORCHKEEL_EXPORT void torchkeel_discard(uintptr_t start, size_t size) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  uintptr_t end = start + size;
  uintptr_t first = std::min(end, (start + page - 1) / page * page);
  uintptr_t last = std::max(first, end / page * page);
  std::memset(reinterpret_cast<void*>(start), 0, first - start);
  madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
  std::memset(reinterpret_cast<void*>(last), 0, end - last);
}

}  // namespace torchkeel
