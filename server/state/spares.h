#pragma once

#include "server/state/roster.h"

namespace muster::server {

// Agents that stand by for a host that is lost. They are not saved: each says again what it is
// whenever it connects.
class Spares {
 public:
  absl::Status Admit(const v1::Hello& hello, absl::Time now);
  // Returns whether it is one.
  bool Hear(const AgentId& agent, absl::Time now);
  void Remove(const AgentId& agent) { spares_.erase(agent); }

  // Gives a lost host's ranks to a spare that fits, by preference one in its location. Returns the
  // new host, or null.
  const Host* Replace(const Host& lost, Roster& roster, absl::Time now);

  std::vector<AgentId> agents() const;

 private:
  struct Spare {
    v1::Hello hello;
    absl::Time last_heard;
  };

  std::map<AgentId, Spare> spares_;
};

}  // namespace muster::server
