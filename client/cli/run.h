#pragma once

#include <string>
#include <vector>

#include "control/options.h"

namespace muster::cli {

struct RunRequest {
  JobOptions job;
  LayoutSpec layout;
  int num_workers = 1;
  std::string host;
  bool fresh = false;
  std::vector<std::string> daemon_flags;  // All but --job, --world and --fresh.
  std::vector<std::string> agent_flags;   // All but --job and --nproc, with the command last.
  bool with_daemon = true;                // Otherwise another host has it.
};

// `muster run`: a daemon and this host's agent, as children. Returns the agent's exit status.
int Run(const RunRequest& request);

}  // namespace muster::cli
