#pragma once

#include <memory>
#include <mutex>

#include "common/page.h"
#include "worker/comm/deadline.h"

namespace muster::internal {

// Puts the process's Python stacks on the page when the agent asks. It sends no signal and needs
// nothing of the trainer's threads, which may be blocked in native code, even with the GIL.
class StackTaker {
 public:
  explicit StackTaker(Page& page) : page_(page) {}

  // For a background thread. It never waits.
  void Poll(Clock::time_point now);

 private:
  struct Attempt;

  void Answer(std::string_view text);

  Page& page_;
  std::mutex mutex_;
  uint64_t request_ = 0;
  std::shared_ptr<Attempt> attempt_;  // The latest, which may still be waiting for the GIL.
};

}  // namespace muster::internal
