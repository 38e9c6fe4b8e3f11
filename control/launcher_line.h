// What `muster exec` and its agent tell each other, in packets on a socket pair.
#pragma once

#include <string_view>

namespace muster::launcher_line {

// From the agent, as it starts. If it closes the socket instead, its log says why.
inline constexpr std::string_view kListening = "listening";
inline constexpr std::string_view kHostIsTaken = "taken";
// From the agent, after `muster stop`.
inline constexpr std::string_view kStop = "stop";

// From `muster exec`, when the launcher has ended: this, and then a v1::LauncherEnding.
inline constexpr std::string_view kEnded = "ended:";

}  // namespace muster::launcher_line
