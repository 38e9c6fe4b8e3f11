#pragma once

#include <mutex>

#include <muster/tensor.h>

#include "kernels/faults.h"

namespace muster::internal {

// How an error about a dispatch begins. `layer` may be empty.
std::string NameDispatch(std::string_view layer, int job_rank);
// Names the rank and the value.
Status ErrorFor(const kernels::Fault& fault, std::string_view layer);

// The host's side of the flags that a worker's static dispatches raise. Reading them never waits
// for the device. Thread-safe.
class FaultInbox {
 public:
  // `memory` is pinned, for FaultFlags.
  explicit FaultInbox(Buffer memory);

  kernels::FaultFlags* flags() const { return static_cast<kernels::FaultFlags*>(memory_.get()); }

  // A fault that leaves the group's messages unmatched, so that it must be aborted.
  Status Fatal() const;
  // The first other fault since this was last called.
  Status Take();

 private:
  Buffer memory_;
  std::mutex mutex_;
};

}  // namespace muster::internal
