#include "client/cli/run.h"

#include <csignal>

#include <absl/strings/match.h>

#include "client/client.h"
#include "client/local_daemon.h"
#include "common/text.h"
#include "control/convert.h"
#include "control/flags.h"

namespace muster::cli {
namespace {

using client::LocalDaemon;

// Passes signals on until the agent has ended. Returns its exit status.
absl::StatusOr<int> RunAgent(const RunRequest& request, const JobFolder& folder, bool check_only,
                             SignalQueue& signals) {
  SpawnOptions options = {{ShippedProgram("bin/muster-worker"), "--job", folder.path(), "--nproc",
                           std::to_string(request.num_workers)}};
  if (check_only) options.argv.emplace_back("--check");
  std::ranges::copy(request.agent_flags, std::back_inserter(options.argv));
  MUSTER_ASSIGN_OR_RETURN(Process agent, Process::Spawn(options));
  while (true) {
    if (const std::optional<int> ending = agent.Poll()) return ExitCodeOf(*ending);
    const int signal = signals.Take(absl::Seconds(1)).value_or(SIGCHLD);
    if (signal != SIGCHLD) agent.Signal(signal);
  }
}

absl::StatusOr<int> RunBoth(const RunRequest& request) {
  SignalQueue signals({SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2});

  // A new daemon sets the folder's record aside, so mistakes are looked for first.
  MUSTER_RETURN_IF_ERROR(ToAbsl(Layout::Create(request.layout).status()));
  if (request.num_workers > request.layout.world) {
    return absl::InvalidArgumentError(
        StrCat(request.num_workers, " workers are too many for a world of ", request.layout.world));
  }
  const JobFolder folder(request.job.folder);
  if (!request.with_daemon) return RunAgent(request, folder, /*check_only=*/false, signals);
  if (folder.IsLocked()) MUSTER_RETURN_IF_ERROR(folder.Lock().status());
  MUSTER_ASSIGN_OR_RETURN(const int checked,
                          RunAgent(request, folder, /*check_only=*/true, signals));
  if (checked != kExitDone) return checked;
  if (!request.fresh) {
    MUSTER_RETURN_IF_ERROR(CheckNothingIsTraining(folder, request.job, request.host));
  }

  std::vector<std::string> flags = {"--fresh", "--world", std::to_string(request.layout.world)};
  std::ranges::copy(request.daemon_flags, std::back_inserter(flags));
  MUSTER_ASSIGN_OR_RETURN(LocalDaemon daemon, LocalDaemon::Start(folder, std::move(flags),
                                                                 LocalDaemon::Errors::kOnStderr));
  absl::StatusOr<int> status = RunAgent(request, folder, /*check_only=*/false, signals);
  // It exits by itself if the job has ended, and would wait for the agent to return if not.
  // Under Slurm, it would take its time over SIGTERM.
  if (!daemon.process.WaitFor(absl::Seconds(1))) daemon.process.Signal(SIGINT);
  daemon.process.WaitFor(absl::Seconds(10));
  return status;
}

}  // namespace

absl::Status CheckNothingIsTraining(const JobFolder& folder, const JobOptions& job,
                                    const std::string& this_host) {
  if (!folder.has_database()) return absl::OkStatus();
  client::Client client(folder, absl::Seconds(job.timeout_seconds));
  const absl::StatusOr<v1::GetStatusResponse> status = client.GetStatus();
  // A daemon that was killed as it began, or found the disk full, leaves an empty database.
  if (absl::EndsWith(status.status().message(), "holds no job")) return absl::OkStatus();
  MUSTER_RETURN_IF_ERROR(status.status());
  if (client::HasEnded(status->state()) || status->stop_requested() || status->has_guests()) {
    return absl::OkStatus();
  }
  MUSTER_ASSIGN_OR_RETURN(const v1::GetTopologyResponse topology, client.GetTopology({}));
  for (const v1::Host& host : topology.hosts()) {
    if (host.name() == this_host) continue;
    return absl::FailedPreconditionError(
        StrCat(folder.path().string(), " holds an unfinished job, which host ", host.name(),
               " may still be running; resume it with musterd, or end it with --fresh"));
  }
  return absl::OkStatus();
}

int Run(const RunRequest& request) {
  const absl::StatusOr<int> status = RunBoth(request);
  return status.ok() ? *status : ReportOutcome("muster", status.status());
}

}  // namespace muster::cli
