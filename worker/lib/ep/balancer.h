#pragma once

#include "kernels/dispatch/split.h"
#include "worker/lib/ep/plan.h"
#include "worker/lib/session/arena.h"

namespace muster::internal {

// Decides an eager dispatch's loans from the group's counts, and gives the device what it needs to
// route by them. It never waits for the device.
class Balancer {
 public:
  // Points into the plan's Lending, but for `on_host`, which lasts until the next dispatch.
  struct Tables {
    kernels::CountTable on_host;  // Every rank's counts, by block.
    kernels::CountTable on_device;
    const int32_t* first_share;
    const kernels::Share* shares;
  };

  Balancer() = default;
  // `placement` is the one for the host.
  static Result<Balancer> Create(const Operation& op, const ExpertParallelOptions& options,
                                 const kernels::Placement& placement);

  std::vector<Loan> Plan(std::span<const int64_t> rows_per_expert) const {
    return PlanLoans(rows_per_expert, terms_);
  }

  // Comes before a dispatch's wait, after which the pinned memory is free for its Upload.
  Status FollowLastUpload(const Operation& op);
  // For `lending` that has loans, and no memory yet.
  Result<Tables> Upload(const Operation& op, const kernels::CountTable& counts, Lending& lending);

 private:
  // The parts of an upload, in one of its two memories.
  struct Parts {
    kernels::CountTable counts;
    int32_t* first_share;
    kernels::Share* shares;
    kernels::Link* returns;
  };

  Balancer(const kernels::Placement& placement, const LendingTerms& terms)
      : placement_(placement), terms_(terms) {}

  Arena LayOut(Parts& parts, int64_t num_loans, int64_t most_borrowers) const;

  kernels::Placement placement_ = {};
  LendingTerms terms_;
  Buffer pinned_;
  std::unique_ptr<Event> uploaded_;
  std::optional<Stream> upload_stream_;  // Until a later wait has followed that event.
};

}  // namespace muster::internal
