// The environment variables through which a worker finds its agent.
#pragma once

namespace muster {

inline constexpr char kAgentVariable[] = "MUSTER_AGENT";  // Its socket.
inline constexpr char kGenerationVariable[] = "MUSTER_GENERATION";
// The path of muster-worker, for guests: workers that another launcher starts. One that finds no
// agent on its host runs it.
inline constexpr char kAgentProgramVariable[] = "MUSTER_AGENT_PROGRAM";

}  // namespace muster
