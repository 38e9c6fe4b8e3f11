#pragma once

#include <optional>

#include "control/process.h"
#include "worker/agent/environment.h"
#include "worker/agent/janitor.h"
#include "worker/agent/page_reader.h"
#include "worker/agent/setup.h"
#include "worker/ipc/messages.h"
#include "worker/ipc/shared_page.h"

namespace muster::agent {

// This host's workers in one generation: their processes and their pages.
class Crew {
 public:
  struct Attachment {
    ipc::Welcome welcome;
    int page_descriptor;
  };

  // A worker that cannot be started counts as dead.
  static absl::StatusOr<std::unique_ptr<Crew>> Launch(const Setup& setup, const AgentAddress& agent,
                                                      const v1::Directive& directive,
                                                      const Janitor& janitor);

  // Puts the directive's selection on the pages.
  void Select(const v1::Directive& directive);
  // Once for each worker.
  Result<Attachment> Attach(int local_rank);

  // Reads the pages, notices exits, and sends the signals that are due. The first worker to end
  // badly halts the rest. Returns whether something happened that the daemon should hear at once.
  bool Tend(Clock::time_point now, Batcher& batcher);

  // Ends the workers. With a `failure`, those that use libmuster first get it as an error.
  void Halt(const std::string& failure, Clock::time_point now);
  // Passes on a signal that asks the workers to exit. A second one kills them.
  void Interrupt(int signal, Clock::time_point now);
  // Passes on a signal that asks for nothing of the kind.
  void Notify(int signal) const;

  bool is_gone() const;
  // What the workers were told, or would have been. Empty if nothing has failed.
  const std::string& failure() const { return failure_; }
  void AddStatuses(v1::Report& report) const;

 private:
  struct Worker {
    bool is_running() const { return status.ending().empty(); }

    int rank;
    ipc::SharedPage page;
    PageReader reader;
    std::optional<Process> process;
    v1::WorkerStatus status;
    std::optional<Clock::time_point> terminate_at;
  };

  Crew(Setup setup, Layout layout, const Janitor& janitor)
      : setup_(std::move(setup)), layout_(std::move(layout)), janitor_(janitor) {}

  absl::Status Start(Worker& worker, SpawnOptions options);
  void OnEnded(Worker& worker, bool succeeded, std::string ending, Clock::time_point now);

  const Setup setup_;
  const Layout layout_;
  const Janitor& janitor_;
  std::vector<Worker> workers_;
  uint64_t selection_revision_ = 0;
  bool halted_ = false;
  std::string failure_;
  std::optional<int> interrupted_by_;
  std::optional<Clock::time_point> kill_at_;
};

}  // namespace muster::agent
