#include "worker/agent/environment.h"

#include <cstdlib>

#include "common/variables.h"
#include "worker/agent/janitor.h"

namespace muster::agent {

std::map<std::string, std::string> WorkerEnvironment(const v1::Directive& directive,
                                                     const Layout& layout, int local_rank,
                                                     int num_workers, const AgentAddress& agent) {
  using std::to_string;
  const v1::Assignment& assignment = directive.assignment();
  const int rank = assignment.first_rank() + local_rank;
  std::map<std::string, std::string> variables = {
      {"RANK", to_string(rank)},
      {"WORLD_SIZE", to_string(layout.world())},
      {"LOCAL_RANK", to_string(local_rank)},
      {"LOCAL_WORLD_SIZE", to_string(num_workers)},
      {"GROUP_RANK", to_string(assignment.host_index())},
      {"GROUP_WORLD_SIZE", to_string(assignment.num_hosts())},
      {"ROLE_NAME", "default"},
      {"ROLE_RANK", to_string(rank)},
      {"ROLE_WORLD_SIZE", to_string(layout.world())},
      {"MASTER_ADDR", assignment.master_address()},
      {"MASTER_PORT", to_string(assignment.master_port())},
      {"TORCHELASTIC_RUN_ID", directive.job_id()},
      {"TORCHELASTIC_RESTART_COUNT", to_string(directive.generation() - 1)},
      {"TORCHELASTIC_MAX_RESTARTS", to_string(assignment.max_restarts())},
      // Rank 0 then hosts PyTorch's store, and a plain init_process_group() works.
      {"TORCHELASTIC_USE_AGENT_STORE", "False"},
      {"TORCHELASTIC_ERROR_FILE", ""},
      {"MUSTER_COORDS", layout.FormatCoordinates(rank)},
      {"MUSTER_JOB", agent.job_folder},
      {kAgentVariable, agent.socket},
      {kAgentProgramVariable, ""},  // It is no guest, even under `muster exec`.
      {kGenerationVariable, to_string(directive.generation())},
      {kAgentIdVariable, agent.id},
  };
  const auto set_default = [&](const char* name, const char* value) {
    if (std::getenv(name) == nullptr) variables[name] = value;
  };
  set_default("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  if (num_workers > 1) set_default("OMP_NUM_THREADS", "1");
  return variables;
}

}  // namespace muster::agent
