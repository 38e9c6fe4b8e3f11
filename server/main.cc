#include <csignal>

#include <CLI/CLI.hpp>

#include "control/flags.h"
#include "control/log.h"
#include "server/daemon.h"

int main(int argc, char** argv) {
  using namespace muster;  // NOLINT(google-build-using-namespace)
  constexpr char kProgram[] = "musterd";
  CLI::App app("Coordinates one training job: its ranks, profiling and timings.", kProgram);
  app.footer("Example:\n  musterd --world 16 --tp 2 --ep 4 --listen 0.0.0.0:7000");
  JobOptions job;
  DaemonOptions options;
  bool read_only = false;
  bool stays = false;
  int ready_fd = -1;
  AddJobFlag(app, job);
  AddDaemonFlags(app, options);
  app.add_flag("--guests", options.has_guests,
               "Another launcher starts the workers, as under `muster exec`")
      ->excludes("--world", "--max-restarts");
  CLI::Option* stay = app.add_flag(
      "--stay", stays, "Go on answering when the job has ended, and never begin a second");
  stay->excludes("--fresh");
  app.add_flag("--read-only", read_only,
               "Answer from the folder's record, and print the connect.json to use")
      ->excludes(stay);
  app.add_option("--ready-fd", ready_fd, "Write connect.json's text here when ready, and close it");
  if (const std::optional<int> status = ParseFlags(app, argc, argv)) return *status;

  InitLogging(kProgram);
  // A scheduler sends the last two to every process of a job, to ask for a checkpoint.
  for (const int signal : {SIGPIPE, SIGUSR1, SIGUSR2}) std::signal(signal, SIG_IGN);
  const JobFolder folder(job.folder);
  if (read_only) {
    UniqueFd ready(ready_fd >= 0 ? ready_fd : dup(STDOUT_FILENO));
    return ReportOutcome(kProgram, server::ServeRecord(folder, options.http, std::move(ready)));
  }
  if (app.count("--world") == 0 && !options.has_guests) {
    return ReportOutcome(kProgram, absl::InvalidArgumentError("--world is required (see --help)"));
  }
  options.declares_layout = HasLayoutFlags(app);
  const absl::StatusOr<bool> job_failed =
      server::ServeJob(folder, options, stays, UniqueFd(ready_fd));
  const int status = ReportOutcome(kProgram, job_failed.status());
  return job_failed.value_or(false) ? kExitFailed : status;
}
