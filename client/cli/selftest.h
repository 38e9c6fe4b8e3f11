#pragma once

#include <optional>

#include "client/cli/run.h"

namespace muster::cli {

struct SelftestRequest {
  RunRequest run;  // Its world, its number of workers and its command are yet to be chosen.
  std::optional<int> world;
  std::optional<int> num_workers;
  bool has_layout = false;
  bool may_use_gpus = true;
  bool may_share_gpus = false;
  bool nccl_ep = false;
  bool json = false;
};

// `muster selftest`: this host's part in a job of its own, which leaves the user's job alone.
int Selftest(SelftestRequest request);

}  // namespace muster::cli
