#include <csignal>

#include <CLI/CLI.hpp>

#include "control/flags.h"
#include "control/init.h"
#include "control/log.h"
#include "worker/agent/guest_agent.h"

int main(int argc, char** argv) {
  using namespace muster;  // NOLINT(google-build-using-namespace)
  constexpr char kProgram[] = "muster-worker";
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
      app.add_flag("--spare", options.is_spare, "Stand by for a host that is lost");
  CLI::Option* replaceable =
      app.add_flag("--replaceable", is_replaceable,
                   "On a signal, leave the ranks to a successor, and end no job");
  agent::GuestOptions guests;
  CLI::Option* has_guests =
      app.add_flag("--guests")
          ->description("Another launcher starts the workers, as under `muster exec`");
  has_guests->excludes(is_spare, replaceable, app.get_option("--share-gpus"));
  app.add_option("--launcher-fd", guests.launcher_fd)->needs(has_guests)->group("");
  app.add_option("--detach-at", guests.detach_at)->needs(has_guests)->group("");
  if (const std::optional<int> status = ParseFlags(app, argc, argv, &options.command)) {
    return *status;
  }

  InitLogging(kProgram);
  std::signal(SIGPIPE, SIG_IGN);
  if (check_only) return ReportOutcome(kProgram, agent::CheckAgent(job, options));
  if (*has_guests && !options.command.empty()) {
    return ReportOutcome(kProgram, absl::InvalidArgumentError("--guests takes no COMMAND"));
  }
  const agent::Outcome outcome = *has_guests ? agent::RunGuestAgent(job, options, guests)
                                             : agent::RunAgent(job, options, is_replaceable);
  const int status = ReportOutcome(kProgram, outcome.status);
  return status != kExitDone && outcome.signal != 0 ? 128 + outcome.signal : status;
}
