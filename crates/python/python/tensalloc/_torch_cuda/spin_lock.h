// A lock for a few dozen instructions. Unlike a mutex, it is released by a plain store.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace tensalloc {

class SpinLock {
  public:
    void lock() {
        if (is_held.exchange(true, std::memory_order_acquire)) [[unlikely]]
            wait();
    }

    void unlock() { is_held.store(false, std::memory_order_release); }

  private:
    // A holder that outlasts this many looks has been preempted, or is taking a snapshot.
    static constexpr int SPINS = 2000;
    static constexpr std::chrono::microseconds NAP{20};

    [[gnu::noinline]] void wait() {
        do {
            for (int looks = 0; is_held.load(std::memory_order_relaxed);) {
                if (looks < SPINS)
                    looks++;
                else
                    std::this_thread::sleep_for(NAP);
            }
        } while (is_held.exchange(true, std::memory_order_acquire));
    }

    std::atomic<bool> is_held = false;
};

} // namespace tensalloc
