#include <cstdio>
#include <map>
#include <string>

#include "tests/harness.h"

namespace {

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> by_name;
  return by_name;
}

}  // namespace

bool torchkeel::add_test(const char* name, void (*body)()) {
  return tests().emplace(name, body).second;
}

int main() {
  int failures = 0;
  for (const auto& [name, body] : tests()) {
    try {
      body();
      std::printf("ok %s\n", name.c_str());
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", name.c_str(), error.what());
      ++failures;
    } catch (const torchkeel::Shortage& shortage) {
      std::printf("FAILED %s: %zu bytes were refused\n", name.c_str(), shortage.requested);
      ++failures;
    }
    std::fflush(stdout);
  }
  return failures != 0;
}
