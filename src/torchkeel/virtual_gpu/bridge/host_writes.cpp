// Leaves out the CPU kernels that would fill the host's RAM with invented values or zeros.
#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <string_view>

#include "host.h"

namespace torchkeel {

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

namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
// Returns the operator's results, or nothing if its kernel has to run.
using Shortcut = std::optional<torch::jit::Stack> (*)(const c10::OperatorHandle&, Arguments);

bool is_large_float(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() &&
         static_cast<size_t>(tensor.numel() * tensor.itemsize()) > kLargeBytes;
}

bool holds_only_zeros(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) {
    return false;
  }
  const char* bytes = static_cast<const char*>(tensor.const_data_ptr());
  return bytes[0] == 0 && std::memcmp(bytes, bytes + 1, tensor.nbytes() - 1) == 0;
}

// Exact, since a discarded page reads as zeros.
std::optional<torch::jit::Stack> zero_lazily(const c10::OperatorHandle&, Arguments arguments) {
  const at::Tensor& target = arguments[0].toTensor();
  if (!is_large_float(target) || !target.is_non_overlapping_and_dense() ||
      !is_in_private_ram(target)) {
    return std::nullopt;
  }
  torchkeel_discard(reinterpret_cast<uintptr_t>(target.data_ptr()), target.nbytes());
  count_as_unwritten(target);
  return torch::jit::Stack{target};
}

// `torch.full(size, 0.0)`, as DeepSpeed makes its offloaded buffers.
std::optional<torch::jit::Stack> fill_lazily(const c10::OperatorHandle& op, Arguments arguments) {
  const c10::IValue& value = arguments[1];
  bool is_zero = value.isInt() ? value.toInt() == 0
                               : value.isDouble() && std::bit_cast<uint64_t>(value.toDouble()) == 0;
  return is_zero ? zero_lazily(op, arguments) : std::nullopt;
}

// Python decides, since it can see whether a model is being built or loaded.
std::optional<torch::jit::Stack> skip_weights(const c10::OperatorHandle& op, Arguments arguments) {
  static const auto skips = find_operator("torchkeel_virtual::skip_host_write");
  const at::Tensor& target = arguments[0].toTensor();
  if (!is_large_float(target)) return std::nullopt;
  c10::IValue source = arguments[1].isTensor() ? arguments[1] : c10::IValue();
  if (ask_python(skips, {target, source}).toBool()) return torch::jit::Stack{target};
  bool copies_zeros = source.isTensor() && source.toTensor().sizes() == target.sizes() &&
                      holds_only_zeros(source.toTensor());
  return copies_zeros ? zero_lazily(op, arguments) : std::nullopt;
}

bool reads_large_invented(Arguments values) {
  return std::any_of(values.begin(), values.end(), [](const c10::IValue& value) {
    if (value.isList()) return reads_large_invented(value.toListRef());
    return value.isTensor() && is_large_float(value.toTensor()) && is_invented(value.toTensor());
  });
}

at::Tensor empty_on(c10::Device device, const at::Tensor& like) {
  return at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
}

c10::IValue on_meta(const c10::IValue& value) {
  if (value.isDevice()) return c10::Device(c10::kMeta);
  if (value.isTensorList()) {
    c10::List<at::Tensor> tensors;
    for (const c10::IValue& each : value.toListRef()) tensors.push_back(on_meta(each).toTensor());
    return tensors;
  }
  bool has_shape = value.isTensor() && value.toTensor().defined() && value.toTensor().dim() > 0;
  return has_shape ? empty_on(c10::kMeta, value.toTensor()) : value;
}

// A result that comes from invented values is invented too, so only its shape is worked out.
std::optional<torch::jit::Stack> skip_arithmetic(const c10::OperatorHandle& op,
                                                 Arguments arguments) {
  if (!reads_large_invented(arguments)) return std::nullopt;
  torch::jit::Stack shapes;
  for (const c10::IValue& argument : arguments) shapes.push_back(on_meta(argument));
  try {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.callBoxed(shapes);
  } catch (const std::exception&) {
    return std::nullopt;  // the CPU kernel has the right message
  }
  const at::Tensor& shape = shapes[0].toTensor();
  if (!shape.is_meta() || !is_large_float(shape)) return std::nullopt;
  at::Tensor result;
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (op.schema().arguments()[index].alias_info()) result = arguments[index].toTensor();
  }
  if (!result.defined()) {
    result = empty_on(c10::kCPU, shape);
    torchkeel_discard(reinterpret_cast<uintptr_t>(result.data_ptr()), result.storage().nbytes());
  }
  if (result.sizes() != shape.sizes()) return std::nullopt;  // an `out` that has to be resized
  mark_invented(result);
  return torch::jit::Stack{result};
}

// Adam's first step decays its zeroed state, before any invented value has been added to it.
std::optional<torch::jit::Stack> skip_scaling(const c10::OperatorHandle& op, Arguments arguments) {
  const at::Tensor& target = arguments[0].toTensor();
  const at::Tensor factor = arguments[1].isTensor() ? arguments[1].toTensor() : at::Tensor();
  if (is_large_float(target) && factor.defined() && factor.is_cpu() && factor.dim() == 0 &&
      factor.is_floating_point() && !is_invented(target)) {
    const double value = factor.item<double>();
    if (0 < value && value <= 1 && holds_only_zeros(target)) return torch::jit::Stack{target};
  }
  return skip_arithmetic(op, arguments);
}

std::optional<torch::jit::Stack> never_skip(const c10::OperatorHandle&, Arguments) {
  return std::nullopt;
}

// Such a tensor can be allocated, but Linux would kill some process once it was written.
void refuse_beyond_ram(Arguments arguments) {
  static const size_t room = [] {
    struct sysinfo machine = {};
    sysinfo(&machine);
    return (machine.totalram + machine.totalswap) * machine.mem_unit;
  }();
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const at::Tensor& tensor = argument.toTensor();
    const size_t size = tensor.numel() * tensor.itemsize();
    TORCH_CHECK(size <= room || !is_in_private_ram(tensor) || size > tensor.storage().nbytes(),
                "torchkeel can't compute a host tensor of ", size,
                " bytes, which is more than this machine's RAM. A plan leaves out weights, but not "
                "data: plan with less of it, or on a larger machine");
  }
}

struct KernelWithShortcut final : c10::OperatorKernel {
  KernelWithShortcut(c10::SafeKernelFunction kernel, Shortcut shortcut)
      : kernel(std::move(kernel)), shortcut(shortcut) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    size_t count = op.schema().arguments().size();
    std::optional<torch::jit::Stack> results = shortcut(op, torch::jit::last(*stack, count));
    if (!results) {
      refuse_beyond_ram(torch::jit::last(*stack, count));
      return kernel.callBoxed(op, keys, stack);
    }
    torch::jit::drop(*stack, count);
    stack->insert(stack->end(), results->begin(), results->end());
  }

  c10::SafeKernelFunction kernel;
  Shortcut shortcut;
};

Shortcut shortcut_for(const c10::OperatorHandle& op) {
  auto is_one_of = [&](std::initializer_list<std::string_view> names) {
    return std::find(names.begin(), names.end(), op.operator_name().name) != names.end();
  };
  if (is_one_of({"aten::zero_"})) return zero_lazily;
  if (is_one_of({"aten::fill_"})) return fill_lazily;
  if (is_one_of({"aten::mul_"})) return skip_scaling;
  // Initialisers, casts and loaders are made of these.
  if (is_one_of({"aten::copy_", "aten::normal_", "aten::uniform_"})) return skip_weights;
  if (is_one_of({"aten::random_"})) return never_skip;  // only to be refused beyond RAM
  // Those that gather outputs and score them, and the pointwise ones of an offloaded optimizer.
  bool is_arithmetic =
      is_one_of({"aten::cat", "aten::new_full", "aten::_softmax", "aten::_log_softmax"}) ||
      (op.hasTag(at::Tag::pointwise) && op.hasKernelForDispatchKey(c10::DispatchKey::CPU));
  const auto& returns = op.schema().returns();
  bool makes_one_tensor = returns.size() == 1 && *returns[0].type() == *c10::TensorType::get();
  return is_arithmetic && makes_one_tensor ? skip_arithmetic : nullptr;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchkeel_virtual, library) {
  library.def("skip_host_write(Tensor target, Tensor? source) -> bool");
}

TORCHKEEL_EXPORT void torchkeel_skip_large_host_writes() {
  stop_reserving_host_memory();
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (Shortcut shortcut = op && name.name.starts_with("aten::") ? shortcut_for(*op) : nullptr) {
      auto kernel = std::make_unique<KernelWithShortcut>(
          op->getComputedKernelForDispatchKey(c10::DispatchKey::CPU), shortcut);
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
    }
  }
}

}  // namespace torchkeel
