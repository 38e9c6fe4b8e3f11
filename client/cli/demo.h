#pragma once

#include <string>

#include "control/options.h"

namespace muster::cli {

// `muster demo`: runs a small job on the CPU, plants the fault "hang", "slow" or "crash" in it, and
// prints the command that finds it. Returns an exit status once the job has ended.
int Demo(const JobOptions& job, const std::string& fault);

}  // namespace muster::cli
