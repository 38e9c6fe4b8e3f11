#pragma once

#include <string>
#include <vector>

#include "control/job_folder.h"
#include "control/process.h"

namespace muster::client {

// A musterd that is a child of this process.
struct LocalDaemon {
  enum class Errors { kInStatus, kOnStderr };

  // Waits until it answers calls. With kOnStderr, it shares this process's standard error, and a
  // failure that it has explained there has an empty message.
  static absl::StatusOr<LocalDaemon> Start(const JobFolder& folder, std::vector<std::string> flags,
                                           Errors errors, int stderr_fd = STDERR_FILENO);

  Process process;
  ConnectInfo connect_info;
};

}  // namespace muster::client
