// Every operator call starts here. The first of its kind goes on to Python, which works out its
// results, scratch memory, values and time. Meanwhile the core keeps a journal of what that did to
// the card, and a later call with like arguments only does the same again.
//
// A call is never repeated if it read or wrote a tensor's bytes, made a finding, raised an error or
// left memory behind: see `mark_unrepeatable`. Rules may depend only on what `Key` holds.
#include <ATen/Context.h>
#include <torch/csrc/autograd/graph_task.h>

#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "host.h"

namespace torchkeel {
namespace {

using Values = c10::ArrayRef<c10::IValue>;

constexpr size_t kMaxMemoBytes = 32 << 20;  // past this, the memo starts again
constexpr int64_t kAlignment = 16;          // in elements; kernels choose their vectors by it

const void* block_of(const at::Tensor& tensor) { return tensor.storage().data_ptr().get(); }

// PyTorch 2.9 names these by strings, and later releases by enums.
template <class Precision, class Backend, class Operation>
std::array<bool, 3> uses_tf32(Precision (at::Context::*read)(Backend, Operation) const) {
  const at::Context& context = at::globalContext();
  if constexpr (std::is_enum_v<Backend>) {
    auto is_on = [&](Operation in) {
      return (context.*read)(Backend::CUDA, in) == Precision::TF32;
    };
    return {is_on(Operation::MATMUL), is_on(Operation::CONV), is_on(Operation::RNN)};
  } else {
    auto is_on = [&](const char* in) { return (context.*read)("cuda", in) == "tf32"; };
    return {is_on("matmul"), is_on("conv"), is_on("rnn")};
  }
}

// All that a call's effects can depend on.
class Key {
 public:
  Key(const void* kernel, Values arguments) {
    text.reserve(512);
    put(kernel, structured_operator(), pthread_self());  // each thread has its own workspaces
    put_device(current_device());
    put_settings();
    for (size_t index = 0; index < arguments.size(); ++index) {
      put_value(arguments[index]);
      put_overlap(arguments[index], arguments.slice(0, index));
    }
    layout_size_ = text.size();
    for (const void* block : blocks) {
      states.push_back(core->state_of(block));
      is_complete &= states.back() != kWatched;
      put(states.back());
    }
  }

  std::string_view layout() const { return {text.data(), layout_size_}; }

  std::string text;
  bool is_complete = true;
  c10::SmallVector<const void*, 8> blocks;  // of the tensors on the card, in order
  c10::SmallVector<ValueState, 8> states;

 private:
  template <class... Fields>
  void put(const Fields&... fields) {
    (text.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
  }
  void put_bytes(const void* bytes, size_t size) {
    put(static_cast<uint32_t>(size));
    text.append(static_cast<const char*>(bytes), size);
  }
  void put_device(c10::DeviceIndex index) { put(index, current_stream(index)); }

  void put_settings() {
    const at::Context& context = at::globalContext();
    put(torch::autograd::get_current_graph_task_id() >= 0, c10::get_default_dtype_as_scalartype());
    put(context.deterministicAlgorithms(), context.deterministicAlgorithmsWarnOnly());
    put(context.userEnabledCuDNN(), context.deterministicCuDNN(), context.benchmarkCuDNN());
    put(uses_tf32(&at::Context::float32Precision));
  }

  void put_value(const c10::IValue& value) {
    if (value.isTensor()) return put_tensor(value.toTensor());
    if (value.isNone() || value.isGenerator()) {
      return put('n', value.isGenerator(), value.isNone() || value.toGenerator().device().is_cpu());
    }
    if (value.isInt()) return put('i', value.toInt());
    if (value.isDouble()) return put('d', value.toDouble());
    if (value.isBool()) return put('b', value.toBool());
    if (value.isString()) {
      put('s');
      return put_bytes(value.toStringRef().data(), value.toStringRef().size());
    }
    if (value.isDevice()) {
      const c10::Device device = value.toDevice();
      put('v', device.type());
      return put_device(device.has_index() ? device.index() : current_device());
    }
    if (value.isList()) {
      put('l', value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) put_value(item);
      return;
    }
    is_complete = false;
  }

  void put_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) return put('u');
    if (!is_plain(tensor)) {
      is_complete = false;
      return;
    }
    put('t', tensor.key_set().raw_repr(), tensor.scalar_type());
    if (tensor.is_cpu()) {  // a number, which kernels take by value
      put(tensor.unsafeGetTensorImpl()->is_wrapped_number());
      return put_bytes(tensor.const_data_ptr(), tensor.itemsize());
    }
    put_device(tensor.device().index());
    put(static_cast<char>(tensor.storage_offset() % kAlignment));
    put(tensor.nbytes() >= tensor.storage().nbytes());
    put_bytes(tensor.sizes().data(), tensor.dim() * sizeof(int64_t));
    put_bytes(tensor.strides().data(), tensor.dim() * sizeof(int64_t));
    blocks.push_back(block_of(tensor));
  }

  static bool is_plain(const at::Tensor& tensor) {
    if (!tensor.has_storage() || tensor.is_nested() || tensor.is_quantized()) return false;
    return is_on_card(tensor) || (tensor.is_cpu() && tensor.dim() == 0 && !is_invented(tensor));
  }

  // Kernels ask whether `out` is `self`, and refuse arguments that overlap in part.
  void put_overlap(const c10::IValue& value, Values earlier) {
    if (!is_complete || !value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor& tensor = value.toTensor();
    for (size_t index = 0; index < earlier.size(); ++index) {
      if (!earlier[index].isTensor()) continue;
      const at::Tensor& other = earlier[index].toTensor();
      if (!other.defined() || !tensor.is_alias_of(other)) continue;
      put('o', index, tensor.is_same(other), tensor.storage_offset() - other.storage_offset());
    }
  }

  size_t layout_size_;
};

struct Result {
  enum Kind { kConstant, kArgument, kNewTensor, kTensorList } kind;
  c10::IValue constant = {};
  // That of the argument, or of the effect that allocates the tensor. An empty tensor has none.
  std::optional<size_t> index = {};
  c10::DeviceIndex device = 0;
  c10::ScalarType dtype = {};
  c10::DimVector sizes = {}, strides = {};
  ValueState state = 0;
  std::vector<Result> items = {};
};

// What one call did, and so what every call with the same key does.
class Recipe {
 public:
  // Null if the call did anything that a recipe can't say.
  static std::shared_ptr<const Recipe> learn(const Key& before, const Key& after,
                                             c10::ArrayRef<Effect> journal, Values arguments,
                                             Values results) {
    auto recipe = std::make_shared<Recipe>();
    Allocations unfreed;
    bool is_whole = after.is_complete && before.layout() == after.layout() &&
                    before.blocks == after.blocks && recipe->learn_effects(journal, unfreed) &&
                    recipe->learn_states(before, after);
    for (const c10::IValue& value : results) {
      is_whole = is_whole && learn_result(value, arguments, unfreed, recipe->results_);
    }
    return is_whole && unfreed.empty() ? recipe : nullptr;
  }

  // Replaces the arguments on the stack with the results.
  void repeat(const Key& key, size_t argument_count, torch::jit::Stack& stack) const {
    std::vector<c10::DataPtr> blocks(effects_.size());
    for (size_t index = 0; index < effects_.size(); ++index) {
      const Effect& effect = effects_[index];
      if (effect.kind == Effect::kAllocate)
        blocks[index] = allocate_on(effect.device, effect.amount);
      if (effect.kind == Effect::kFree) blocks[effect.amount].clear();
      if (effect.kind == Effect::kCount) core->count(effect.activity);
      if (effect.kind == Effect::kTime) core->time(effect.amount);
    }
    for (const auto& [index, state] : new_states_) core->set_state(key.blocks[index], state);
    c10::SmallVector<c10::IValue, 4> results;
    for (const Result& result : results_) {
      results.push_back(make(result, torch::jit::last(stack, argument_count), blocks));
    }
    torch::jit::drop(stack, argument_count);
    for (c10::IValue& result : results) stack.push_back(std::move(result));
  }

  size_t bytes() const {
    size_t results = results_.size();
    for (const Result& result : results_) results += result.items.size();
    return sizeof(Recipe) + effects_.size() * sizeof(Effect) + results * sizeof(Result);
  }

 private:
  // The index and the size of each allocation among the effects, by its address.
  using Allocations = std::unordered_map<const void*, std::pair<size_t, size_t>>;

  // A free is kept with the index of its allocation as its amount.
  bool learn_effects(c10::ArrayRef<Effect> journal, Allocations& unfreed) {
    for (Effect effect : journal) {
      if (effect.kind == Effect::kUnrepeatable) return false;
      if (effect.kind == Effect::kAllocate)
        unfreed[effect.address] = {effects_.size(), effect.amount};
      if (effect.kind == Effect::kFree) {
        const auto allocation = unfreed.extract(effect.address);
        if (!allocation) return false;
        effect.amount = allocation.mapped().first;
      }
      effects_.push_back(effect);
    }
    return true;
  }

  bool learn_states(const Key& before, const Key& after) {
    std::unordered_set<const void*> changed;
    for (size_t index = 0; index < after.states.size(); ++index) {
      if (after.states[index] == before.states[index]) continue;
      // Of two arguments in one block, we couldn't tell which was written.
      if (!changed.insert(after.blocks[index]).second) return false;
      new_states_.emplace_back(index, after.states[index]);
    }
    return true;
  }

  static bool learn_result(const c10::IValue& value, Values arguments, Allocations& unfreed,
                           std::vector<Result>& results) {
    if (value.isTensorList()) {
      Result& list = results.emplace_back(Result{Result::kTensorList});
      for (const c10::IValue& item : value.toListRef()) {
        if (!item.isTensor() || !learn_result(item, {}, unfreed, list.items)) return false;
      }
      return true;
    }
    if (!value.isTensor() || !value.toTensor().defined()) {
      results.push_back({Result::kConstant, value});
      return value.isTensor() || value.isNone() || value.isInt();
    }
    const at::Tensor& tensor = value.toTensor();
    for (size_t index = 0; index < arguments.size(); ++index) {
      if (!arguments[index].isTensor() || !tensor.is_same(arguments[index].toTensor())) continue;
      results.push_back({Result::kArgument, {}, index});
      return true;
    }
    const bool is_plain = is_on_card(tensor) && tensor.has_storage() && !tensor.is_nested() &&
                          !tensor.is_conj() && !tensor.is_neg() && tensor.storage_offset() == 0;
    if (!is_plain) return false;
    Result& made = results.emplace_back(Result{Result::kNewTensor,
                                               {},
                                               {},
                                               tensor.device().index(),
                                               tensor.scalar_type(),
                                               c10::DimVector(tensor.sizes()),
                                               c10::DimVector(tensor.strides())});
    if (block_of(tensor) == nullptr) return tensor.storage().nbytes() == 0;
    const auto allocation = unfreed.extract(block_of(tensor));
    if (!allocation || allocation.mapped().second != tensor.storage().nbytes()) return false;
    made.index = allocation.mapped().first;
    made.state = core->state_of(block_of(tensor));
    return made.state != kWatched;
  }

  c10::IValue make(const Result& result, Values arguments,
                   std::vector<c10::DataPtr>& blocks) const {
    if (result.kind == Result::kConstant) return result.constant;
    if (result.kind == Result::kArgument) return arguments[*result.index];
    if (result.kind == Result::kTensorList) {
      c10::List<at::Tensor> list;
      for (const Result& item : result.items) list.push_back(make(item, {}, blocks).toTensor());
      return list;
    }
    const size_t size = result.index ? effects_[*result.index].amount : 0;
    c10::DataPtr data = size ? std::move(blocks[*result.index]) : allocate_on(result.device, 0);
    if (size) core->set_state(data.get(), result.state);
    c10::Storage storage(c10::Storage::use_byte_size_t(), size, std::move(data), device_allocator(),
                         /*resizable=*/true);
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(card_key), c10::scalarTypeToTypeMeta(result.dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(result.sizes),
                                                        c10::IntArrayRef(result.strides));
    return tensor;
  }

  std::vector<Effect> effects_;
  std::vector<std::pair<size_t, ValueState>> new_states_;  // by their index in the key's blocks
  std::vector<Result> results_;
};

// The GIL guards it. Python may run, and so change it, while a recipe is being repeated.
struct Memo {
  std::unordered_map<std::string, std::shared_ptr<const Recipe>> recipes;
  size_t bytes = 0;
  uint64_t version = 0;
};
Memo& memo = *new Memo;

class Journal {
 public:
  ~Journal() {
    if (start_) close();
  }
  c10::ArrayRef<Effect> close() {
    size_t count = 0;
    const Effect* effects = core->close_journal(*std::exchange(start_, std::nullopt), &count);
    return {effects, count};
  }

 private:
  std::optional<size_t> start_ = core->open_journal();
};

struct Memoised final : c10::OperatorKernel {
  explicit Memoised(c10::SafeKernelFunction kernel) : kernel(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const Gil gil;
    deliver_orderings();
    const uint64_t version = core->memo_version();
    if (version == 0) return kernel.callBoxed(op, keys, stack);
    if (memo.version != version || memo.bytes > kMaxMemoBytes) memo = {{}, 0, version};
    const size_t count = op.schema().arguments().size();
    const Key key(this, torch::jit::last(*stack, count));
    if (!key.is_complete) return kernel.callBoxed(op, keys, stack);
    if (const auto known = memo.recipes.find(key.text); known != memo.recipes.end()) {
      return std::shared_ptr(known->second)->repeat(key, count, *stack);
    }

    const std::vector<c10::IValue> arguments = torch::jit::last(*stack, count).vec();
    Journal journal;
    kernel.callBoxed(op, keys, stack);
    const Key after(this, arguments);
    const Values results = torch::jit::last(*stack, op.schema().returns().size());
    auto recipe = Recipe::learn(key, after, journal.close(), arguments, results);
    if (!recipe || core->memo_version() != version) return;
    memo.bytes += key.text.size() + recipe->bytes();
    memo.recipes.emplace(key.text, std::move(recipe));
  }

  c10::SafeKernelFunction kernel;
};

}  // namespace

// Puts the memo in front of the card's kernel that a built-in operator has now.
TORCHKEEL_EXPORT void torchkeel_memoise(const char* name, const char* overload) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", card_key, __FILE__, __LINE__);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  auto memoised = std::make_unique<Memoised>(op.getComputedKernelForDispatchKey(card_key));
  library.impl(c10::toString(op.operator_name()).c_str(),
               torch::CppFunction::makeFromBoxedFunctor(std::move(memoised)));
}

}  // namespace torchkeel
