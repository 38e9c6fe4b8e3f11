// muster-worker --guests: the agent of a host whose workers another launcher starts.
#pragma once

#include "worker/agent/agent.h"

namespace muster::agent {

struct GuestOptions {
  // A socket to `muster exec`, which speaks control/launcher_line.h.
  int launcher_fd = -1;
  // Instead: the socket to listen at, in the background, unless another agent does.
  std::string detach_at;
};

// It fails only if it could not do its own work. What the job comes to is the launcher's to tell.
Outcome RunGuestAgent(const JobOptions& job, const AgentOptions& options,
                      const GuestOptions& guests);

}  // namespace muster::agent
