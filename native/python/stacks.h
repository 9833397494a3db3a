// The table of Python stacks that recorded events point into, on the CPU and the virtual GPU.
// Capturing never takes the GIL, so it can't deadlock, whatever locks the allocating thread holds.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "python/frames.h"

namespace torchkeel {
using StackId = std::uint32_t;  // 0 for none
}

namespace torchkeel::stacks {

// A copy of a Python string, in CPython's own form.
struct Text {
  int bytes_per_character;
  std::string data;
  auto operator<=>(const Text&) const = default;

  PyObject* to_python() const;  // a new reference
};

struct Frame {
  Text filename, name;
  int line;
  auto operator<=>(const Frame&) const = default;
};

struct Table {
  std::vector<Frame> frames;
  std::vector<std::vector<std::uint32_t>> stacks;  // by StackId; indexes of frames, innermost first
};

StackId capture();  // the calling thread's
StackId intern(std::span<const TorchkeelFrame>);

Table table();
std::vector<std::uint32_t> frames_of(StackId);
Frame frame(std::uint32_t index);

// Call before the interpreter frees the states of threads that may still be allocating.
void stop_capturing();

}  // namespace torchkeel::stacks
