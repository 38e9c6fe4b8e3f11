#pragma once

#include "server/state/roster.h"
#include "server/state/timing_store.h"

namespace muster::server {

absl::Status CheckSteps(const v1::StepRange& steps);

// Merges the stored timings into the rows that a request asks for.
absl::StatusOr<v1::GetTimingsResponse> TabulateTimings(const TimingStore& store,
                                                       const Roster& roster,
                                                       const v1::GetTimingsRequest& request,
                                                       absl::Time now);

}  // namespace muster::server
