// What an agent reads from a page when the daemon wants to know why a job is stuck. Nothing on the
// page is trusted.
#pragma once

#include <span>

#include "common/page.h"
#include "muster/v1/agent.pb.h"

namespace muster::agent {

v1::Lanes ReadLanes(const Page& page, std::span<const std::string> names);

// From what Python's faulthandler writes. Any other text becomes the main thread's one frame.
std::vector<v1::Stack> ParseStacks(std::string_view text);

}  // namespace muster::agent
