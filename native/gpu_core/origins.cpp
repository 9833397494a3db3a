#include "gpu_core/origins.h"

#include <pthread.h>

#include <algorithm>

namespace torchkeel::gpu {
namespace {

constexpr std::size_t kMaxDepth = 1024;                // MAX_STACK_DEPTH, in snapshots/parsing.py
constexpr std::uint64_t kAccumulateGrad = UINT64_MAX;  // the number of every such node

std::thread::id main_thread;

void note_main_thread() { main_thread = std::this_thread::get_id(); }

}  // namespace

bool NodeOwners::note(std::int64_t latest_node, Module module) {
  const bool changes = latest_node != latest_ && module != modules_.back();
  latest_ = latest_node;
  if (changes) {
    starts_.push_back(latest_node);
    modules_.push_back(module);
  }
  return changes;
}

Module NodeOwners::find(std::int64_t node) const {
  const auto after = std::upper_bound(starts_.begin() + 1, starts_.end(), node);
  return modules_[after - starts_.begin() - 1];
}

Origins::Origins() : frames_(kMaxDepth) {
  note_main_thread();
  pthread_atfork(nullptr, nullptr, note_main_thread);
}

StackId Origins::read_stack() {
  std::size_t count = own_frames_ = read_thread(PyThreadState_Get(), 0);
  const auto is_pythons = [&] {
    return count &&
           !PyUnicode_CompareWithASCIIString(frames_[count - 1].code->co_name, "_bootstrap");
  };
  if (std::this_thread::get_id() != main_thread && !is_pythons()) {
    count = read_thread(thread_waiting_in_backward(), count);
  }
  return stacks::intern({frames_.data(), count});
}

const PyObject* Origins::called_module(const StackFacts& facts) const {
  if (role_of(facts) != StackFacts::kModuleCall) return nullptr;
  return torchkeel_first_argument(&frames_[facts.depth]);
}

Module Origins::owner(const StackFacts& facts, const Autograd& autograd) {
  const StackFacts::Role role = role_of(facts);
  Module module = role == StackFacts::kNamed ? facts.module : 0;
  if (const PyObject* called = called_module(facts)) module = modules.at(called);
  NodeOwners& own_nodes = nodes_[std::this_thread::get_id()];
  if (!module && autograd.is_running_node) {
    if (autograd.running_node != kAccumulateGrad) {  // that one stores the previous node's result
      // Reentrant checkpointing runs a forward and its backward on autograd's own thread.
      const NodeOwners* nodes = role == StackFacts::kBackwardCall ? &own_nodes : forward_nodes_;
      latest_in_backward_ =
          nodes ? nodes->find(static_cast<std::int64_t>(autograd.running_node)) : 0;
    }
    return latest_in_backward_;
  }
  if (own_nodes.note(autograd.latest_node, module) && module && !autograd.is_running_node) {
    forward_nodes_ = &own_nodes;
  }
  return module;
}

// Adds a thread's frames from `start` on, and returns their end.
std::size_t Origins::read_thread(PyThreadState* thread, std::size_t start) {
  TorchkeelFrame* first = frames_.data() + start;
  const std::size_t count = torchkeel_read_frames(thread, first, kMaxDepth - start);
  const auto is_ours = [&](const TorchkeelFrame& frame) {
    return PyUnicode_Tailmatch(frame.code->co_filename, own_folder, 0, PY_SSIZE_T_MAX, -1) == 1;
  };
  return std::remove_if(first, first + count, is_ours) - frames_.data();
}

// Other threads' frames stand still, since we hold the GIL.
PyThreadState* Origins::thread_waiting_in_backward() const {
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  for (; thread; thread = PyThreadState_Next(thread)) {
    TorchkeelFrame innermost;
    if (thread == PyThreadState_Get() || !torchkeel_read_frames(thread, &innermost, 1)) continue;
    if (PyUnicode_Compare(innermost.code->co_name, starts_backward) == 0) break;
  }
  return thread;
}

// The frames of the thread that waits have no say.
StackFacts::Role Origins::role_of(const StackFacts& facts) const {
  return facts.depth < own_frames_ ? facts.role : StackFacts::kNone;
}

}  // namespace torchkeel::gpu
