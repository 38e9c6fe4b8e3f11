#include "client/exec/exec.h"

#include "client/cli/answer.h"
#include "client/exec/companions.h"
#include "common/text.h"
#include "control/flags.h"

namespace muster::cli {
namespace {

// As a shell has them.
constexpr int kCannotRun = 126;
constexpr int kNotFound = 127;

int Refuse(const absl::Status& status, int exit_status) {
  ReportOutcome("muster", status);
  return exit_status;
}

// A shell would die and leave what it has started, which might restart the ranks.
void Terminate(pid_t pid) {
  std::error_code ignored;
  const std::string program =
      std::filesystem::read_symlink(StrCat("/proc/", pid, "/exe"), ignored).filename();
  const bool is_shell =
      program == "sh" || program == "bash" || program == "dash" || program == "zsh";
  const std::string children =
      is_shell ? ReadSmallFile(StrCat("/proc/", pid, "/task/", pid, "/children")).value_or("") : "";
  kill(pid, SIGTERM);
  for (const std::string& child : SplitList(children)) {
    if (const auto number = ParseInt(child)) Terminate(static_cast<pid_t>(*number));
  }
}

// Returns the launcher's status as waitpid gives it.
absl::StatusOr<int> Accompany(const ExecRequest& request, Companions* companions,
                              SignalRelay& signals) {
  SpawnOptions options = {request.agent.command};
  if (companions != nullptr) options.environment = companions->variables();
  MUSTER_ASSIGN_OR_RETURN(Process launcher, signals.Start(std::move(options)));

  bool has_warned = false;
  const auto warn_once = [&](const std::string& problem) {
    // Whatever ends the job on purpose may well end Muster too.
    if (!problem.empty() && !signals.is_ending() && !std::exchange(has_warned, true)) Warn(problem);
  };
  std::optional<int> ending;
  while (!(ending = launcher.Poll())) {
    if (signals.PassOn(launcher, absl::Seconds(1)) || companions == nullptr) continue;
    if (const std::string loss = companions->LookForLoss(); !loss.empty()) {
      while (signals.PassOn(launcher, absl::Milliseconds(100))) {
      }
      warn_once("the job goes on, but " + loss);
    }
    std::ranges::for_each(companions->TakeStallReport(), Warn);
    if (companions->TakeStop()) {
      Terminate(launcher.pid());
      has_warned = true;
    }
  }
  if (companions != nullptr) {
    const std::string name = std::filesystem::path(request.agent.command[0]).filename();
    warn_once(companions->Finish(*ending == 0 ? "" : StrCat(name, " ", DescribeEnding(*ending))));
    std::ranges::for_each(companions->TakeStallReport(), Warn);
  }
  return *ending;
}

}  // namespace

int Exec(const ExecRequest& request) {
  if (const auto program = FindCommand(request.agent.command[0]); !program.ok()) {
    return Refuse(program.status(), kNotFound);
  }
  absl::StatusOr<int> ending;
  {
    SignalRelay signals;
    const absl::StatusOr<std::unique_ptr<Companions>> companions =
        Companions::Start(request, signals);
    if (!companions.ok() && (request.is_required || signals.is_ending())) {
      return ReportOutcome("muster", companions.status());
    }
    if (!companions.ok()) Warn(StrCat("the job runs unobserved: ", companions.status().message()));
    ending = Accompany(request, companions.ok() ? companions->get() : nullptr, signals);
  }
  if (!ending.ok()) return Refuse(ending.status(), kCannotRun);
  EndLike(*ending);
}

}  // namespace muster::cli
