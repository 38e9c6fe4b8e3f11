#pragma once

#include <chrono>
#include <future>
#include <thread>

namespace muster::internal {

// Runs `release`, which destroys or aborts NCCL communicators. For one that was ever captured, NCCL
// stops its kernels at once but then blocks until the last of its graphs is destroyed, and the
// trainer may do that only after this has returned. So it gets a thread, and only a short wait.
template <typename Release>
void ReleaseCommunicators(bool were_captured, Release release) {
  if (!were_captured) return release();
  std::packaged_task<void()> task(std::move(release));
  const std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  done.wait_for(std::chrono::milliseconds(500));
}

}  // namespace muster::internal
