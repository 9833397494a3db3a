// Tells which stack and which nn.Module an allocation is for, from what Python has said of each.
//
// In forward, the module is the innermost one on the Python stack. In backward, it is the one whose
// forward made the running autograd node. Hooks would be simpler, but torch.compile notices them.
#pragma once

#include <Python.h>

#include <optional>
#include <span>
#include <thread>
#include <unordered_map>

#include "bridge/core.h"
#include "gpu_core/blocks.h"
#include "python/stacks.h"

namespace torchkeel::gpu {

// What Python has made of a stack. One frame of it, at `depth`, may have a role.
struct StackFacts {
  enum Role { kNone, kModuleCall, kBackwardCall, kNamed };
  Site site;
  Role role;
  std::size_t depth;
  Module module;  // if it is kNamed, as a loss function is
};

// The modules that made one thread's autograd nodes.
class NodeOwners {
 public:
  // Gives the latest node to `module` if it is new. Returns whether the owner changed.
  bool note(std::int64_t latest_node, Module module);
  Module find(std::int64_t node) const;

 private:
  std::vector<std::int64_t> starts_{-1};
  std::vector<Module> modules_{0};
  std::int64_t latest_ = -1;
};

class Origins {
 public:
  Origins();

  PyObject* own_folder = nullptr;       // frames of its files are left out of stacks
  PyObject* starts_backward = nullptr;  // the name of the function that waits for autograd
  std::unordered_map<StackId, StackFacts> stacks;
  std::unordered_map<const PyObject*, Module> modules;

  // Reads the program's frames, innermost first. Autograd's device threads have none of their own,
  // so they continue with those of the thread that waits in `backward`.
  StackId read_stack();
  // The module whose call has that role in the stack just read, if any.
  const PyObject* called_module(const StackFacts&) const;
  // The module that an allocation from the stack just read is for.
  Module owner(const StackFacts&, const Autograd&);

 private:
  std::size_t read_thread(PyThreadState*, std::size_t start);
  PyThreadState* thread_waiting_in_backward() const;
  StackFacts::Role role_of(const StackFacts&) const;

  std::vector<TorchkeelFrame> frames_;
  std::size_t own_frames_ = 0;
  std::unordered_map<std::thread::id, NodeOwners> nodes_;
  NodeOwners* forward_nodes_ = nullptr;  // those of the latest thread to run a forward
  Module latest_in_backward_ = 0;
};

}  // namespace torchkeel::gpu
