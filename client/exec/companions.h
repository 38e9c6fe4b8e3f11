#pragma once

#include <map>
#include <memory>

#include "client/exec/exec.h"
#include "client/exec/launch_shape.h"
#include "client/exec/signal_relay.h"
#include "control/job_folder.h"
#include "muster/v1/job.pb.h"

namespace muster::cli {

// What runs beside a launcher: this host's agent and, on the first node, the daemon. Another task
// of the same job may have either. They write to logs in the job's folder, and not to the job's
// output.
class Companions {
 public:
  static absl::StatusOr<std::unique_ptr<Companions>> Start(const ExecRequest& request,
                                                           SignalRelay& signals);

  // For the launcher's environment.
  const std::map<std::string, std::string>& variables() const { return variables_; }

  // What has become of one that has ended too early, once. Otherwise "".
  std::string LookForLoss();
  // What the daemon has logged of stalls since the last call.
  std::vector<std::string> TakeStallReport();
  // Whether `muster stop` has been given since the last call.
  bool TakeStop();
  // Has the launcher's end recorded, with its `failure` if any, and waits for the last reports.
  // Returns what the user should be warned of, or "".
  std::string Finish(const std::string& failure);

 private:
  Companions(const ExecRequest& request, SignalRelay& signals);

  absl::Status StartAgent();
  absl::Status StartDaemon();
  absl::Status AwaitDaemon();
  // Waits for it until `deadline` or a signal, and then ends it. With `may_extend`, the deadline
  // moves on for as long as other tasks' ranks are running.
  std::optional<int> Dismiss(Process& process, absl::Time& deadline, bool may_extend);
  absl::StatusOr<v1::GetStatusResponse> AskStatus() const;

  const ExecRequest& request_;
  SignalRelay& signals_;
  const JobFolder folder_;
  const std::string host_;
  const LaunchShape shape_;
  std::map<std::string, std::string> variables_;

  std::optional<Process> daemon_;
  std::optional<Process> agent_;
  UniqueFd line_;                    // To the agent.
  std::streamoff log_read_to_ = -1;  // In the daemon's log, if it may report stalls.
  bool has_peers_;
  bool has_lost_agent_ = false;
  bool is_stop_due_ = false;
  bool has_stopped_ = false;
};

}  // namespace muster::cli
