#include <csignal>

#include <CLI/CLI.hpp>

#include "control/connection/job_folder.h"
#include "control/flags/flags.h"
#include "control/log.h"
#include "control/os/init.h"
#include "worker/agent/external/external_agent.h"
#include "worker/agent/launched/launching_agent.h"

int main(int argc, char** argv) {
  using namespace muster;  // NOLINT(google-build-using-namespace)
  constexpr char kProgram[] = "muster-worker";
  ReserveStandardDescriptors();
  LeaveInitBehind();
  CLI::App app("Runs one host's workers: the COMMAND after --, or the built-in trainer.", kProgram);
  app.footer("Example:\n  muster-worker --nproc 8 -- python train.py");
  JobOptions job;
  AgentOptions options;
  bool check_only = false;
  bool is_replaceable = false;
  AddJobFlag(app, job);
  AddTimeoutFlag(app, job);
  AddAgentFlags(app, options);
  app.add_flag("--check", check_only, "Check the flags, the files and the GPUs, and join no job");
  CLI::Option* is_spare =
      app.add_flag("--spare", options.is_spare, "Stand by for a host that is lost or suspect");
  CLI::Option* replaceable =
      app.add_flag("--replaceable", is_replaceable,
                   "On a signal, leave the ranks to a successor, and end no job");
  agent::ExternalOptions external;
  CLI::Option* is_external =
      app.add_flag("--guests")
          ->description("Another launcher starts the workers, as under `muster exec`");
  is_external->excludes(is_spare, replaceable, app.get_option("--share-gpus"),
                        app.get_option("--grace"), app.get_option("--spare-experts"));
  app.add_option("--launcher-fd", external.launcher_fd)->needs(is_external)->group("");
  app.add_option("--detach-at", external.detach_at)->needs(is_external)->group("");
  if (const std::optional<int> status = ParseFlags(app, argc, argv, &options.command)) {
    return *status;
  }

  InitLogging(kProgram);
  std::signal(SIGPIPE, SIG_IGN);
  // A spare may come from another allocation. A rank's agent has its folder from `muster exec`.
  const bool joins = options.is_spare || !external.detach_at.empty();
  job.folder = (joins ? JobFolder(job.folder) : JobFolder::ForStarting(job.folder)).path();
  if (check_only) return ReportOutcome(kProgram, agent::CheckAgent(job, options));
  if (*is_external && !options.command.empty()) {
    return ReportOutcome(kProgram, absl::InvalidArgumentError("--guests takes no COMMAND"));
  }
  const agent::Outcome outcome = *is_external ? agent::RunExternalAgent(job, options, external)
                                              : agent::RunAgent(job, options, is_replaceable);
  const int status = ReportOutcome(kProgram, outcome.status);
  return status != kExitDone && outcome.signal != 0 ? 128 + outcome.signal : status;
}
