#pragma once

#include "muster/v1/diagnosis.pb.h"
#include "server/state/lifecycle.h"

namespace muster::server {

// Why the job is not advancing, or first failed. `stall_after` is the daemon's flag, or zero.
v1::Diagnosis Diagnose(const Lifecycle& lifecycle, const Roster& roster, absl::Duration stall_after,
                       absl::Time now);

// How long a rank may make no progress.
absl::Duration PatienceFor(const v1::WorkerStatus& worker, const Roster& roster,
                           absl::Duration stall_after);

// A rank that has ended with 0, or in an unknown way, and left others alone in an op. It is
// `dead_rank`, or one that `dead_rank` was waiting for, directly or through others.
std::optional<v1::Failure> FindEarlyExit(const Roster& roster, int dead_rank);

}  // namespace muster::server
