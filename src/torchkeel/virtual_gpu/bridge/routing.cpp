// Kernels that hand a call to another of the operator's kernels, without entering Python.
#include <ATen/native/transformers/attention.h>
#include <c10/util/ScopeExit.h>

#include <string_view>

#include "bridge.h"

namespace torchkeel {
namespace {

thread_local const char* running_structured = "";

template <c10::DispatchKey key>
void hand_to(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(key, *stack);
}

// The composite kernel of a structured operator runs the very checks and allocations of its CUDA
// kernel. Then it calls the `out` overload, which learns from the name that its outputs are ready.
void run_structured(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const char* outer = std::exchange(running_structured, op.operator_name().name.c_str());
  auto restore = c10::make_scope_exit([outer] { running_structured = outer; });
  hand_to<c10::DispatchKey::CompositeExplicitAutogradNonFunctional>(op, stack);
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool causal,
                         std::optional<double> scale, bool grouped) {
  static const auto op = find_operator("aten::_fused_sdp_choice");
  return ask_python(op, {query, key, value, mask, dropout, causal, scale, grouped}).toInt();
}

torch::CppFunction kernel_for(std::string_view route) {
  using Key = c10::DispatchKey;
  using Function = torch::CppFunction;
  if (route == "structured") return Function::makeFromBoxedFunction<run_structured>();
  if (route == "cpu") return Function::makeFromBoxedFunction<hand_to<Key::CPU>>();
  return Function::makeFromBoxedFunction<hand_to<Key::CompositeExplicitAutograd>>();
}

}  // namespace

const char* structured_operator() { return running_structured; }

TORCHKEEL_EXPORT void torchkeel_route(const char* name, const char* route) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", card_key, __FILE__, __LINE__);
  library.impl(name, kernel_for(route));
}

TORCHKEEL_EXPORT void torchkeel_route_attention_choice() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
}

TORCHKEEL_EXPORT const char* torchkeel_structured_operator() { return running_structured; }

}  // namespace torchkeel
