// How the ranks of a group wait for each other, through words in memory that they share.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace torchkeel::symmetric {

using Word = std::atomic<std::uint32_t>;
static_assert(Word::is_always_lock_free && sizeof(Word) == 4, "a futex is a plain 32-bit word");

inline constexpr std::size_t kMaxTopic = 1020;

// One rank's page. It begins as zeros, and only `sleepers` is written by other ranks.
struct Mailbox {
  struct Topic {
    std::uint32_t size;
    char text[kMaxTopic];
  };

  alignas(128) Word meetings;  // how many this rank has come to
  alignas(128) Word sleepers;  // threads asleep on `meetings`, or on this rank's signal pads
  // Used in turn. A rank that comes to meeting n + 2 has left n + 1, so everyone has read topic n.
  alignas(128) Topic topics[2];
};

// One rank's view of every mailbox. No wait outlasts `slice`: the caller then looks for signals,
// dead peers and its deadline, and asks again.
class Board {
 public:
  Board(std::vector<Mailbox*> mailboxes, std::size_t rank, std::chrono::nanoseconds slice)
      : mailboxes_(std::move(mailboxes)), own_(*mailboxes_.at(rank)), slice_(slice) {}

  // A meeting is a barrier at which each rank says what it came for. One thread at a time.
  void arrive(std::string_view topic);
  bool wait_for_all() const;
  std::vector<std::size_t> absent() const;
  bool unanimous() const;
  std::string_view topic_of(std::size_t rank) const;

  // Waits until a word of `owner`'s signal pad is `from`, and makes it `to`. Any thread.
  bool flip(std::size_t owner, Word& word, std::uint32_t from, std::uint32_t to) const;

 private:
  bool reached(std::uint32_t meetings) const;

  std::vector<Mailbox*> mailboxes_;
  Mailbox& own_;
  std::chrono::nanoseconds slice_;
};

}  // namespace torchkeel::symmetric
