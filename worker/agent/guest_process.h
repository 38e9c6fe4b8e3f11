#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "common/unique_fd.h"

namespace muster::agent {

// A process that is not this one's child, seen through /proc.
class GuestProcess {
 public:
  struct Ending {
    // As waitpid gives it. Before Linux 6.15, it can be read only until the parent has waited.
    std::optional<int> wait_status;
  };

  explicit GuestProcess(pid_t pid);

  // False for one in a namespace that this process cannot see. That one never seems to end.
  bool is_visible() const { return !start_time_.empty(); }
  // Readable once it has ended. Invalid before Linux 5.3.
  int descriptor() const { return handle_.get(); }

  std::optional<Ending> Poll() const;
  // Does nothing once it has ended.
  void Signal(int signal) const;

 private:
  pid_t pid_;
  std::string start_time_;  // Tells it from a later process with its id.
  UniqueFd handle_;
};

}  // namespace muster::agent
