// What follows from an agent's word of its guests: workers that another launcher has started.
#pragma once

#include "server/state/roster.h"

namespace muster::server {

enum class Arrival {
  kStale,    // They belong to a generation that is over.
  kCurrent,  // They can be seated in this one.
  kRestart,  // The launcher has started the job again, so they begin the next.
  kRival,    // Another host's workers have these ranks, and are running.
};

// `has_failed` is whether a worker of this generation has died.
Arrival JudgeArrival(const Roster& roster, const Host& host, const v1::Report& report,
                     bool has_failed, absl::Time now);

}  // namespace muster::server
