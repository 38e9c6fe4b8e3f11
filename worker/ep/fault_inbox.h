#pragma once

#include <mutex>

#include <muster/tensor.h>

#include "kernels/faults.h"

namespace muster::internal {

// How an error about a dispatch begins. `layer` may be empty.
std::string NameDispatch(std::string_view layer, int job_rank);
// Names the rank and the value.
Status ErrorFor(const kernels::Fault& fault, std::string_view layer);

// The host's side of the flag that a worker's static dispatches raise. It holds one fault at a
// time, and reading it never waits for the device. Thread-safe.
class FaultInbox {
 public:
  // `flag` is pinned memory for a FaultFlag.
  explicit FaultInbox(Buffer flag);

  kernels::FaultFlag* flag() const { return static_cast<kernels::FaultFlag*>(flag_.get()); }

  // The fault, if there is one. It lowers the flag, unless the fault is fatal.
  Status Take();
  // Only a fault that leaves the group's messages unmatched, so that it must be aborted.
  Status Fatal();

 private:
  Status Read(bool only_fatal);

  Buffer flag_;
  std::mutex mutex_;
};

}  // namespace muster::internal
