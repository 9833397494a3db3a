#include "heap/housekeeper.h"

#include <pthread.h>
#include <signal.h>

#include <thread>

namespace torchkeel {
namespace {

constexpr auto kInterval = std::chrono::milliseconds(250);

void* keep_house(void* heap) {
  pthread_setname_np(pthread_self(), "torchkeel-tidy");
  while (true) {
    std::this_thread::sleep_for(kInterval);
    try {
      static_cast<Heap*>(heap)->tidy();
    } catch (const std::bad_alloc&) {  // there is another round
    }
  }
}

}  // namespace

// If no thread can be had, the cache just stays until it is emptied or needed.
void Housekeeper::start() {
  if (running_.exchange(true)) return;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  // The thread inherits our mask, and must never be handed one of the program's signals.
  sigset_t all, original;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &original);
  pthread_t thread;
  pthread_create(&thread, &attributes, keep_house, &heap_);
  pthread_sigmask(SIG_SETMASK, &original, nullptr);
  pthread_attr_destroy(&attributes);
}

}  // namespace torchkeel
