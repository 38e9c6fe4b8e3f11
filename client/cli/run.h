#pragma once

#include <string>
#include <vector>

#include "control/job_folder.h"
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

// Fails if setting the folder's record aside could end workers that are training. An unfinished job
// whose only agent was this host's is dead, and guests train on whatever becomes of their record.
absl::Status CheckNothingIsTraining(const JobFolder& folder, const JobOptions& job,
                                    const std::string& this_host);

// `muster run`: a daemon and this host's agent, as children. Returns the agent's exit status.
int Run(const RunRequest& request);

}  // namespace muster::cli
