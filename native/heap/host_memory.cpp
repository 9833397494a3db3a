#include "heap/host_memory.h"

#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <string_view>

namespace torchkeel {
namespace {

std::string read_file(const std::string& path) {
  std::string text(8 * KiB, '\0');
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return {};
  const ssize_t length = read(file, text.data(), text.size());
  close(file);
  text.resize(static_cast<std::size_t>(std::max<ssize_t>(length, 0)));
  return text;
}

std::optional<std::size_t> leading_number(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(' ')));
  std::size_t value = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value);
  return result.ec == std::errc() ? std::optional(value) : std::nullopt;
}

std::optional<std::size_t> counter(const std::string& text, const std::string& key) {
  const std::size_t line = ("\n" + text).find("\n" + key + " ");
  if (line == std::string::npos) return std::nullopt;
  return leading_number(std::string_view(text).substr(line + key.size()));
}

std::optional<std::size_t> available_in(const CgroupLimit& group) {
  const bool v1 = group.version == 1;
  const auto charged = leading_number(
      read_file(group.directory + (v1 ? "/memory.usage_in_bytes" : "/memory.current")));
  if (!charged) return std::nullopt;
  // These lists hold neither shared memory nor locked pages, which can't be dropped.
  const std::string stat = read_file(group.directory + "/memory.stat");
  const std::string prefix = v1 ? "total_" : "";
  const std::size_t file_cache = counter(stat, prefix + "active_file").value_or(0) +
                                 counter(stat, prefix + "inactive_file").value_or(0);
  const std::size_t used = *charged - std::min(*charged, file_cache);
  return group.bytes - std::min(group.bytes, used);
}

}  // namespace

std::optional<std::size_t> HostMemory::available() const {
  std::optional<std::size_t> least = counter(read_file(meminfo_path), "MemAvailable:");
  if (least) *least *= KiB;
  for (const CgroupLimit& group : cgroups) {
    if (const auto room = available_in(group)) least = std::min(*room, least.value_or(*room));
  }
  return least;
}

}  // namespace torchkeel
