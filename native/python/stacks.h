// The table of Python stacks that the recorder's events point into. Capturing never takes the GIL,
// so it can't deadlock, whatever locks the allocating thread holds.
#pragma once

#include <compare>
#include <string>
#include <vector>

#include "heap/recorder.h"

namespace torchkeel::stacks {

// A copy of a Python string, in CPython's own form.
struct Text {
  int bytes_per_character;
  std::string data;
  auto operator<=>(const Text&) const = default;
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

StackId capture();
Table table();

// Call before the interpreter frees the states of threads that may still be allocating.
void stop_capturing();

}  // namespace torchkeel::stacks
