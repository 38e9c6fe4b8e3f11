#pragma once

#include <optional>

#include "control/process.h"
#include "worker/agent/environment.h"
#include "worker/agent/janitor.h"
#include "worker/agent/setup.h"
#include "worker/agent/worker_page.h"
#include "worker/agent/worker_port.h"

namespace muster::agent {

// This host's workers in one generation: their processes and their pages.
class Crew {
 public:
  // A worker that cannot be started counts as dead.
  static absl::StatusOr<std::unique_ptr<Crew>> Launch(const Setup& setup, const AgentAddress& agent,
                                                      const v1::Directive& directive,
                                                      const Janitor& janitor, Batcher& batcher);

  // Puts the directive's selection and layout on the pages.
  void Direct(const v1::Directive& directive);
  // Once for each worker.
  Result<Admission> Attach(const ipc::Request& request);

  // Reads the pages, notices exits, and sends the signals that are due. The first worker to end
  // badly halts the rest. Returns whether something happened that the daemon should hear at once.
  bool Tend(Clock::time_point now);

  // Ends the workers. With a `failure`, those that use libmuster first get it as an error.
  void Halt(const std::string& failure, Clock::time_point now);
  // Passes on a signal that asks the workers to exit. A scheduler that signals every process of a
  // job makes it come twice, so only a later, second Ctrl-C kills them.
  void Interrupt(int signal, Clock::time_point now);
  // Passes on a signal that asks for nothing of the kind.
  void Notify(int signal) const;

  // The workers have exited, and so has whatever they left in their process groups.
  bool is_gone() const;
  // What the workers were told, or would have been. Empty if nothing has failed.
  const std::string& failure() const { return failure_; }
  void AddStatuses(v1::Report& report, bool with_timings);

 private:
  struct Worker {
    // Neither moves a signal that is already due sooner.
    void TerminateBy(Clock::time_point time) { terminate_at = std::min(terminate_at, time); }
    void KillBy(Clock::time_point time) { kill_at = std::min(kill_at, time); }

    WorkerPage page;
    std::optional<Process> process;  // Until its whole group is gone.
    Clock::time_point terminate_at = Clock::time_point::max();
    Clock::time_point kill_at = Clock::time_point::max();
  };

  Crew(Setup setup, Layout layout, const Janitor& janitor, Batcher& batcher)
      : setup_(std::move(setup)),
        layout_(std::move(layout)),
        janitor_(janitor),
        batcher_(batcher) {}

  Result<int> IndexOfCaller(const ipc::Request& request) const;
  absl::Status Start(Worker& worker, SpawnOptions options);
  // Returns whether the daemon should hear at once.
  bool Watch(Worker& worker, Process& process, Clock::time_point now);
  // Sends the signals that are due. Returns whether the process group is gone.
  bool Escalate(Worker& worker, Process& process, Clock::time_point now);
  void OnEnded(Worker& worker, bool succeeded, const std::string& ending, Clock::time_point now);

  const Setup setup_;
  Layout layout_;
  const Janitor& janitor_;
  Batcher& batcher_;
  std::vector<Worker> workers_;
  bool halted_ = false;
  std::string failure_;
  std::optional<int> interrupted_by_;
  Clock::time_point interrupted_at_;
};

}  // namespace muster::agent
