#pragma once

#include "muster/v1/diagnosis.pb.h"
#include "server/state/lifecycle.h"

namespace muster::server {

// Why the job is not advancing, or first failed. `stall_after` is the daemon's flag, or zero.
v1::Diagnosis Diagnose(const Lifecycle& lifecycle, const Roster& roster, absl::Duration stall_after,
                       absl::Time now);

// How long a rank whose steps take `step_time` may make no progress.
absl::Duration PatienceFor(absl::Duration step_time, const Roster& roster);

}  // namespace muster::server
