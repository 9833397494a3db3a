// torchkeel.symmetric_memory._native. Its types are in _native.pyi. It trusts its caller's
// addresses.
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "python/without_gil.h"
#include "symmetric/board.h"
#include "symmetric/reduce.h"

namespace nb = nanobind;
using torchkeel::WithoutGil;
using namespace torchkeel::symmetric;

namespace {

using Address = std::uintptr_t;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

[[noreturn]] void raise_os_error(int number) {
  errno = number;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

// An anonymous file whose size can't change. Conda builds Python against a C library that has
// neither this call nor these constants.
int create_file(off_t size) {
  constexpr unsigned kCloseOnExec = 1, kAllowSealing = 2;
  constexpr int kAddSeals = 1033, kSealShrink = 2, kSealGrow = 4;
  const auto descriptor =
      static_cast<int>(syscall(SYS_memfd_create, "torchkeel", kCloseOnExec | kAllowSealing));
  if (descriptor < 0) raise_os_error(errno);
  if (ftruncate(descriptor, size) != 0 ||
      fcntl(descriptor, kAddSeals, kSealShrink | kSealGrow) != 0) {
    const int number = errno;
    close(descriptor);
    raise_os_error(number);
  }
  return descriptor;
}

// Python's mmap would hold a descriptor for each buffer of each peer.
Address map(int descriptor, std::size_t size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) raise_os_error(errno);
  return reinterpret_cast<Address>(address);
}

void reduce(std::string_view dtype, std::string_view operation, Address out,
            const std::vector<Address>& sources, std::size_t offset, std::size_t size) {
  const Reducer reducer = find_reducer(dtype, operation);
  if (!reducer || sources.empty()) throw std::invalid_argument("there is no such reduction");
  std::vector<const void*> starts;
  starts.reserve(sources.size());
  for (const Address source : sources) starts.push_back(at(source + offset));
  reducer(at(out), starts, size);
}

// Joins up to `share` bytes from each source, until `out` has `size`.
void gather(Address out, const std::vector<Address>& sources, std::size_t share, std::size_t size) {
  for (std::size_t rank = 0, done = 0; done < size; ++rank, done += share) {
    std::memcpy(at(out + done), at(sources.at(rank)), std::min(share, size - done));
  }
}

void create_board(Board* board, const std::vector<Address>& addresses, std::size_t rank,
                  double slice_seconds) {
  std::vector<Mailbox*> mailboxes;
  for (const Address address : addresses) mailboxes.push_back(at<Mailbox>(address));
  const std::chrono::duration<double> slice(slice_seconds);
  new (board) Board(std::move(mailboxes), rank, duration_cast<std::chrono::nanoseconds>(slice));
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // they would be printed into the user's program
  module.attr("MAILBOX_SIZE") = sizeof(Mailbox);

  module.def("create_file", create_file);
  module.def("map", map);
  module.def(
      "unmap", [](Address start, std::size_t size) { munmap(at(start), size); }, WithoutGil());
  module.def(
      "copy",
      [](Address to, Address from, std::size_t size) { std::memcpy(at(to), at(from), size); },
      WithoutGil());
  module.def("store", [](Address word, std::uint32_t value) { at<Word>(word)->store(value); });
  module.def("load", [](Address word) { return at<Word>(word)->load(); });
  module.def("reduce", reduce, WithoutGil());
  module.def("gather", gather, WithoutGil());

  nb::class_<Board>(module, "Board")
      .def("__init__", create_board)
      .def("arrive", &Board::arrive)
      .def("wait_for_all", &Board::wait_for_all, WithoutGil())
      .def("absent", &Board::absent)
      .def("unanimous", &Board::unanimous)
      .def("topic_of", &Board::topic_of)
      .def(
          "flip",
          [](const Board& board, std::size_t owner, Address word, std::uint32_t from,
             std::uint32_t to) { return board.flip(owner, *at<Word>(word), from, to); },
          WithoutGil());
}
