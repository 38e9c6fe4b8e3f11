#include "server/state/spares.h"

#include "control/limits.h"

namespace muster::server {

absl::Status Spares::Admit(const v1::Hello& hello, absl::Time now) {
  const AgentId agent = {hello.agent_id()};
  for (const auto& [other, spare] : spares_) {
    if (other == agent || spare.hello.host().name() != hello.host().name()) continue;
    return absl::AlreadyExistsError(StrCat("host ", hello.host().name(), " is a spare already"));
  }
  if (spares_.size() == kMaxSpares && !spares_.contains(agent)) {
    return absl::ResourceExhaustedError(StrCat("a job has ", kMaxSpares, " spares at most"));
  }
  spares_[agent] = {hello, now};
  return absl::OkStatus();
}

bool Spares::Hear(const AgentId& agent, absl::Time now) {
  const auto spare = spares_.find(agent);
  if (spare != spares_.end()) spare->second.last_heard = now;
  return spare != spares_.end();
}

const Host* Spares::Replace(const Host& lost, Roster& roster, absl::Time now) {
  std::vector<const Spare*> candidates;
  for (const auto& [agent, spare] : spares_) {
    if (now - spare.last_heard < roster.patience()) candidates.push_back(&spare);
  }
  std::ranges::sort(candidates, {}, [&](const Spare* spare) {
    const v1::HostInfo& info = spare->hello.host();
    return std::pair(info.location() != lost.saved.info().location(), info.name());
  });
  for (const Spare* spare : candidates) {
    if (const Host* host = roster.Substitute(lost, spare->hello, now)) {
      spares_.erase(host->agent());
      return host;
    }
  }
  return nullptr;
}

std::vector<AgentId> Spares::agents() const {
  std::vector<AgentId> agents;
  agents.reserve(spares_.size());
  for (const auto& [agent, spare] : spares_) agents.push_back(agent);
  return agents;
}

}  // namespace muster::server
