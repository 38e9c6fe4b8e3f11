#pragma once

#include <chrono>
#include <thread>

namespace muster::internal {

using Clock = std::chrono::steady_clock;

// Paces a polling loop: it spins while an answer is likely to come soon, and sleeps after that.
class Deadline {
 public:
  explicit Deadline(std::chrono::milliseconds timeout) : timeout_(timeout) {}

  // Pauses before the next try. False once the time is up.
  bool Pause() const {
    const Clock::duration waited = Clock::now() - start_;
    if (waited < std::chrono::milliseconds(2)) {
      std::this_thread::yield();
    } else {
      // Oversleeping costs a hundredth of the wait at most.
      std::this_thread::sleep_for(
          std::min<Clock::duration>(waited / 100, std::chrono::milliseconds(1)));
    }
    return waited < timeout_;
  }

 private:
  Clock::time_point start_ = Clock::now();
  std::chrono::milliseconds timeout_;
};

}  // namespace muster::internal
