#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include <muster/types.h>

#include "control/options.h"
#include "muster/v1/agent.pb.h"

namespace muster::agent {

// What this host will run, and on what.
struct Setup {
  int num_workers() const { return host.devices_size(); }

  v1::HostInfo host;  // Its address is empty unless the user gave one, and it has no port yet.
  DeviceKind device = DeviceKind::kCpu;
  std::vector<std::string> command;
  std::filesystem::path log_dir;  // Empty to share the agent's output.
};

// Checks all that can be checked before joining, so that a mistake here disturbs no job.
absl::StatusOr<Setup> Prepare(const AgentOptions& options);

}  // namespace muster::agent
