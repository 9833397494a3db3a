#include "symmetric/board.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <stdexcept>

#include "heap/relax.h"

// Every atomic here is sequentially consistent. That publishes the data written before a word, and
// it rules out a lost wake-up: either the waker sees the sleeper's count, or the sleeper the word.

namespace torchkeel::symmetric {
namespace {

using namespace std::chrono;

constexpr int kSpins = 64;
// Longer than waking a core takes, or two ranks would keep sending each other back to sleep.
constexpr microseconds kYieldFor{200};

void wake(Word& word, const Word& sleepers) {
  if (sleepers.load() != 0) syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Spins, then offers the core to ranks that share it, then sleeps. False after `slice` or a signal.
template <class Ready>
bool await(Word& word, Word& sleepers, nanoseconds slice, Ready ready) {
  for (int spin = 0; spin < kSpins; ++spin) {
    if (ready(word.load())) return true;
    relax();
  }
  for (const auto end = steady_clock::now() + kYieldFor; steady_clock::now() < end;) {
    sched_yield();
    if (ready(word.load())) return true;
  }
  ++sleepers;
  if (const std::uint32_t seen = word.load(); !ready(seen)) {
    const timespec timeout{duration_cast<seconds>(slice).count(), (slice % 1s).count()};
    syscall(SYS_futex, &word, FUTEX_WAIT, seen, &timeout, nullptr, 0);
  }
  --sleepers;
  return ready(word.load());
}

}  // namespace

void Board::arrive(std::string_view topic) {
  if (topic.size() > kMaxTopic) throw std::length_error("the topic of a meeting is too long");
  const std::uint32_t meeting = own_.meetings.load() + 1;
  Mailbox::Topic& slot = own_.topics[meeting % 2];
  // A loop repeats its topics, and lines that aren't written stay in the peers' caches.
  if (std::string_view(slot.text, slot.size) != topic) {
    slot.size = static_cast<std::uint32_t>(topic.copy(slot.text, kMaxTopic));
  }
  own_.meetings.store(meeting);
  wake(own_.meetings, own_.sleepers);
}

bool Board::wait_for_all() const {
  return std::ranges::all_of(mailboxes_, [this](Mailbox* box) {
    return await(box->meetings, box->sleepers, slice_, [this](auto n) { return reached(n); });
  });
}

std::vector<std::size_t> Board::absent() const {
  std::vector<std::size_t> ranks;
  for (std::size_t rank = 0; rank < mailboxes_.size(); ++rank) {
    if (!reached(mailboxes_[rank]->meetings.load())) ranks.push_back(rank);
  }
  return ranks;
}

bool Board::unanimous() const {
  for (std::size_t rank = 1; rank < mailboxes_.size(); ++rank) {
    if (topic_of(rank) != topic_of(0)) return false;
  }
  return true;
}

std::string_view Board::topic_of(std::size_t rank) const {
  const Mailbox::Topic& slot = mailboxes_.at(rank)->topics[own_.meetings.load() % 2];
  return {slot.text, std::min<std::size_t>(slot.size, kMaxTopic)};
}

bool Board::flip(std::size_t owner, Word& word, std::uint32_t from, std::uint32_t to) const {
  Word& sleepers = mailboxes_.at(owner)->sleepers;
  if (!await(word, sleepers, slice_, [from](auto value) { return value == from; })) return false;
  if (!word.compare_exchange_strong(from, to)) return false;
  wake(word, sleepers);
  return true;
}

// The counts wrap around, and are never more than one apart.
bool Board::reached(std::uint32_t meetings) const {
  return static_cast<std::int32_t>(meetings - own_.meetings.load()) >= 0;
}

}  // namespace torchkeel::symmetric
