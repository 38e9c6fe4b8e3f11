// The examples at the end of each command's --help.
#pragma once

#include "control/flags.h"

namespace muster::cli {

void AddExamples(CLI::App& muster);

}  // namespace muster::cli
