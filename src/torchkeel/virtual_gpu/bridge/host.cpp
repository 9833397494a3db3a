// Which host tensors hold invented values in a plan, and how much RAM they would really take.
#include "host.h"

#include <ATen/record_function.h>

#include <string_view>
#include <unordered_map>

namespace torchkeel {
namespace {

// A weak reference keeps a dead storage's address from being reused, but not its bytes.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using Storages = std::unordered_map<const c10::StorageImpl*, WeakStorage>;
auto& invented = *new Storages;
auto& unwritten = *new Storages;  // large, and taking RAM in a real run but not in a plan
size_t peak_unwritten_bytes = 0;

const c10::Storage* host_storage(const at::Tensor& tensor) {
  bool on_host = tensor.defined() && tensor.is_cpu() && tensor.has_storage();
  return on_host ? &tensor.unsafeGetTensorImpl()->unsafe_storage() : nullptr;
}

bool any_invented(c10::ArrayRef<c10::IValue> values) {
  return std::any_of(values.begin(), values.end(), [](const c10::IValue& value) {
    if (value.isList()) return any_invented(value.toListRef());
    return value.isTensor() && is_invented(value.toTensor());
  });
}

void add_invented(const c10::Storage* storage) {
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

void remember(const at::Tensor& tensor) {
  if (const c10::Storage* storage = host_storage(tensor)) {
    add_invented(storage);
    count_as_unwritten(tensor);
  }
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

// Zeros that the program has since overwritten take real RAM, which the system already counts.
bool seems_zero(const c10::StorageImpl& storage) {
  std::string_view bytes(static_cast<const char*>(storage.data()), storage.nbytes());
  return bytes.substr(bytes.size() / 2, 256).find_first_not_of('\0') == bytes.npos;
}

}  // namespace

bool is_invented(const at::Tensor& tensor) {
  const c10::Storage* storage = host_storage(tensor);
  std::lock_guard lock(table_mutex());
  return storage != nullptr && invented.count(storage->unsafeGetStorageImpl()) != 0;
}

void mark_invented(const at::Tensor& tensor) {
  [[maybe_unused]] static const auto observer =
      at::addGlobalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                .needsInputs(true)
                                .needsOutputs(true)
                                .scopes({at::RecordScope::FUNCTION}));
  remember(tensor);
}

void count_as_unwritten(const at::Tensor& tensor) {
  if (!is_in_private_ram(tensor) || tensor.storage().nbytes() <= kLargeBytes) return;
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> alive;  // let go of after the lock is
  std::vector<WeakStorage> dead;
  std::lock_guard lock(table_mutex());
  const c10::Storage& added = tensor.storage();
  if (!unwritten.emplace(added.unsafeGetStorageImpl(), added.getWeakStorageImpl()).second) return;
  size_t total = 0;
  std::erase_if(unwritten, [&](const auto& entry) {
    const auto& storage = alive.emplace_back(entry.second.lock());
    bool counts = storage && (invented.count(entry.first) != 0 || seems_zero(*storage));
    if (counts) total += storage->nbytes();
    if (!counts) dead.push_back(entry.second);
    return !counts;
  });
  peak_unwritten_bytes = std::max(peak_unwritten_bytes, total);
}

TORCH_LIBRARY_FRAGMENT(torchkeel_virtual, library) {
  library.def("is_invented(Tensor tensor) -> bool", is_invented);
  library.def("mark_invented(Tensor tensor) -> ()", mark_invented);
}

TORCHKEEL_EXPORT size_t torchkeel_peak_unwritten_bytes() { return peak_unwritten_bytes; }

}  // namespace torchkeel
