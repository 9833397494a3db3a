#include "python/stacks.h"

#include <pthread.h>

#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>

namespace torchkeel::stacks {
namespace {

constexpr std::size_t kMaxDepth = 256;
constexpr std::size_t kMaxStacks = 500'000;  // a bound for programs that keep generating code

struct Registry {
  Registry();

  std::mutex mutex;
  bool stopped = false;
  Table table{.frames = {}, .stacks = {{}}};
  std::map<Frame, std::uint32_t> frame_indexes;
  std::unordered_map<std::uint64_t, StackId> by_fingerprint;
};

Registry& registry = *new Registry;

Registry::Registry() {
  const auto unlock = [] { registry.mutex.unlock(); };
  pthread_atfork([] { registry.mutex.lock(); }, unlock, unlock);
}

std::string_view data_of(PyObject* text) {
  const auto length = static_cast<std::size_t>(PyUnicode_GET_LENGTH(text));
  return {static_cast<const char*>(PyUnicode_DATA(text)), length * PyUnicode_KIND(text)};
}

Text copy_of(PyObject* text) {
  return {static_cast<int>(PyUnicode_KIND(text)), std::string(data_of(text))};
}

std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 32);
}

// We hold no reference, so a code object's address may be reused. Its name, its first line and the
// end of its file name tell the newcomer apart, far cheaper than comparing whole strings would.
std::uint64_t fingerprint(std::span<const TorchkeelFrame> frames) {
  std::uint64_t hash = frames.size();
  for (const auto [code, offset, _] : frames) {
    const std::string_view filename = data_of(code->co_filename);
    const std::size_t length = std::min(filename.size(), sizeof(std::uint64_t));
    std::uint64_t ending = 0;
    std::memcpy(&ending, filename.end() - length, length);
    hash = mix(mix(hash, reinterpret_cast<std::uintptr_t>(code)), ending);
    hash = mix(hash, reinterpret_cast<std::uintptr_t>(code->co_name));
    hash = mix(hash, std::uint64_t(code->co_firstlineno) << 32 | std::uint32_t(offset));
  }
  return hash;
}

StackId add(std::span<const TorchkeelFrame> frames) {
  Table& table = registry.table;
  std::vector<std::uint32_t> stack;
  for (const auto [code, offset, _] : frames) {
    const Frame frame{copy_of(code->co_filename), copy_of(code->co_name),
                      PyCode_Addr2Line(code, offset)};
    auto known = registry.frame_indexes.find(frame);
    if (known == registry.frame_indexes.end()) {
      table.frames.push_back(frame);
      known = registry.frame_indexes.emplace(frame, table.frames.size() - 1).first;
    }
    stack.push_back(known->second);
  }
  table.stacks.push_back(std::move(stack));
  return static_cast<StackId>(table.stacks.size() - 1);
}

StackId find_or_add(std::span<const TorchkeelFrame> frames) {
  if (frames.empty()) return 0;
  const std::uint64_t key = fingerprint(frames);
  const auto known = registry.by_fingerprint.find(key);
  if (known != registry.by_fingerprint.end()) return known->second;
  if (registry.table.stacks.size() >= kMaxStacks) return 0;
  try {
    return registry.by_fingerprint[key] = add(frames);
  } catch (const std::bad_alloc&) {
    return 0;
  }
}

}  // namespace

PyObject* Text::to_python() const {
  const auto length = static_cast<Py_ssize_t>(data.size()) / bytes_per_character;
  return PyUnicode_FromKindAndData(bytes_per_character, data.data(), length);
}

StackId capture() {
  const std::lock_guard lock(registry.mutex);
  if (registry.stopped) return 0;
  TorchkeelFrame frames[kMaxDepth];
  PyThreadState* thread = PyGILState_GetThisThreadState();
  return find_or_add({frames, torchkeel_read_frames(thread, frames, kMaxDepth)});
}

StackId intern(std::span<const TorchkeelFrame> frames) {
  const std::lock_guard lock(registry.mutex);
  return find_or_add(frames);
}

std::vector<std::uint32_t> frames_of(StackId stack) {
  const std::lock_guard lock(registry.mutex);
  return registry.table.stacks.at(stack);
}

Frame frame(std::uint32_t index) {
  const std::lock_guard lock(registry.mutex);
  return registry.table.frames.at(index);
}

Table table() {
  const std::lock_guard lock(registry.mutex);
  return registry.table;
}

void stop_capturing() {
  const std::lock_guard lock(registry.mutex);
  registry.stopped = true;
}

}  // namespace torchkeel::stacks
