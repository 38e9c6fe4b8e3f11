#include "client/exec/companions.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <fstream>

#include <absl/strings/strip.h>
#include <absl/time/clock.h>

#include "client/cli/run.h"
#include "client/client.h"
#include "client/local_daemon.h"
#include "common/text.h"
#include "common/variables.h"
#include "control/convert.h"
#include "control/credentials.h"
#include "control/first_selection.h"
#include "control/host_directory.h"
#include "control/launcher_line.h"
#include "control/log.h"
#include "control/observer_variables.h"

namespace muster::cli {
namespace {

constexpr int kAgentStartMs = 10'000;
// For other tasks' ranks to end too. After a failure they may hang until this task has gone.
constexpr absl::Duration kLingerAfterSuccess = absl::Seconds(10);
constexpr absl::Duration kLingerAfterFailure = absl::Seconds(3);

std::string LastLineOf(const std::filesystem::path& log, std::string_view program) {
  std::string last;
  std::ifstream file(log);
  for (std::string line; std::getline(file, line);) last = line;
  return std::string(absl::StripPrefix(last, StrCat(program, ": ")));
}

// No daemon could start with such credentials, so it runs elsewhere.
bool HasOnlyAgentsRole(const JobFolder& folder) {
  const auto has = [&](Role role) {
    std::error_code ignored;
    return std::filesystem::exists(folder.credentials() / FileNameOf(role), ignored);
  };
  return !folder.credentials().empty() && has(Role::kAgent) && !has(Role::kOperator);
}

}  // namespace

Companions::Companions(const ExecRequest& request, SignalRelay& signals)
    : request_(request),
      signals_(signals),
      folder_(request.job.folder),
      host_(HostNameOf(request.agent)),
      shape_(LaunchShape::Of(request.agent.command, Variable)),
      // With either flag, the user has said that there are others.
      has_peers_(shape_.has_peers || !folder_.credentials().empty() ||
                 request.daemon.listen != DaemonOptions().listen) {}

absl::StatusOr<std::unique_ptr<Companions>> Companions::Start(const ExecRequest& request,
                                                              SignalRelay& signals) {
  std::unique_ptr<Companions> self(new Companions(request, signals));
  const JobFolder& folder = self->folder_;
  // A new daemon sets the folder's record aside, so mistakes are looked for first.
  MUSTER_RETURN_IF_ERROR(CheckLayout(request.daemon));
  // A pipe can be read only once, which is left to the daemon.
  if (std::error_code ignored;
      !std::filesystem::is_fifo(request.daemon.profile_config.value_or(""), ignored)) {
    MUSTER_RETURN_IF_ERROR(FirstSelection(request.daemon).status());
  }
  MUSTER_RETURN_IF_ERROR(CheckLabel(self->host_));
  MUSTER_ASSIGN_OR_RETURN(self->variables_, ObserverVariables(request.agent.step_on));
  self->variables_.insert({
      {"MUSTER_JOB", folder.path()},
      {kAgentVariable, HostDirectory::SocketIn(HostDirectory::PathFor(folder, self->host_))},
      {kAgentProgramVariable, ShippedProgram("bin/muster-worker")},
  });
  MUSTER_RETURN_IF_ERROR(folder.Make());

  const bool has_peers = self->has_peers_;
  if (!has_peers && folder.IsLocked()) MUSTER_RETURN_IF_ERROR(folder.Lock().status());
  if (self->shape_.may_be_first && !folder.IsLocked() && !HasOnlyAgentsRole(folder)) {
    const absl::Status started = self->StartDaemon();
    if (!started.ok() && !(has_peers && folder.IsLocked())) return started;
  }
  MUSTER_RETURN_IF_ERROR(self->StartAgent());
  if (!self->agent_ && !has_peers) {
    return absl::AlreadyExistsError(
        StrCat("another job on this host uses ", folder.path().string(), "; pass another --job"));
  }
  if (request.is_required && !self->daemon_) MUSTER_RETURN_IF_ERROR(self->AwaitDaemon());
  return self;
}

absl::Status Companions::StartDaemon() {
  if (!request_.daemon.fresh) {
    MUSTER_RETURN_IF_ERROR(CheckNothingIsTraining(folder_, request_.job, host_));
  }
  std::vector<std::string> flags = request_.daemon_flags;
  if (shape_.spans_hosts && folder_.credentials().empty() &&
      std::ranges::count(flags, "--listen") == 0) {
    flags.insert(flags.end(),
                 {"--listen", Endpoint{ReachableAddress().value_or("127.0.0.1")}.ToString()});
  }
  flags.insert(flags.end(), {"--guests", "--fresh"});
  const UniqueFd log = OpenLog(folder_.daemon_log());
  if (!log.valid()) return ErrnoError("cannot open " + folder_.daemon_log().string());
  const off_t log_size = lseek(log.get(), 0, SEEK_END);
  absl::StatusOr<client::LocalDaemon> daemon = client::LocalDaemon::Start(
      folder_, std::move(flags), client::LocalDaemon::Errors::kOnStderr, log.get());
  if (!daemon.ok() && daemon.status().message().empty()) {
    return {daemon.status().code(), LastLineOf(folder_.daemon_log(), "musterd")};
  }
  if (!daemon.ok()) return daemon.status();
  daemon_ = std::move(daemon->process);
  if (request_.daemon.stall_after_seconds > 0) log_read_to_ = log_size;
  return absl::OkStatus();
}

// Leaves agent_ empty if this host has one already.
absl::Status Companions::StartAgent() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
    return ErrnoError("cannot make a socket");
  }
  line_ = UniqueFd(ends[0]);
  UniqueFd theirs(ends[1]);
  const UniqueFd log = OpenLog(folder_.agent_log(host_));
  if (!log.valid()) return ErrnoError("cannot open " + folder_.agent_log(host_).string());
  SpawnOptions options = {.argv = {ShippedProgram("bin/muster-worker"), "--job", folder_.path(),
                                   "--guests", "--launcher-fd", std::to_string(theirs.get())},
                          .descriptors = {{theirs.get(), theirs.get()},
                                          {STDOUT_FILENO, log.get()},
                                          {STDERR_FILENO, log.get()}},
                          .signal_when_orphaned = SIGTERM};
  std::ranges::copy(request_.agent_flags, std::back_inserter(options.argv));
  MUSTER_ASSIGN_OR_RETURN(Process agent, Process::Spawn(options));
  theirs = {};

  pollfd input = {line_.get(), POLLIN};
  char word[16];
  const ssize_t size =
      poll(&input, 1, kAgentStartMs) > 0 ? read(line_.get(), word, sizeof(word)) : 0;
  const std::string_view answer(word, std::max<ssize_t>(size, 0));
  if (answer == launcher_line::kHostIsTaken) return absl::OkStatus();
  if (answer == launcher_line::kListening) {
    agent_ = std::move(agent);
    return absl::OkStatus();
  }
  if (!agent.WaitFor(absl::Seconds(1))) {
    return absl::DeadlineExceededError("the agent did not start");
  }
  return absl::FailedPreconditionError(LastLineOf(folder_.agent_log(host_), "muster-worker"));
}

absl::Status Companions::AwaitDaemon() {
  const absl::Duration timeout = absl::Seconds(request_.job.timeout_seconds);
  for (const absl::Time deadline = absl::Now() + timeout; !signals_.is_ending();) {
    const auto status = AskStatus();
    if (status.ok() && !status->read_only() && status->has_guests()) return absl::OkStatus();
    if (absl::Now() >= deadline) break;
    signals_.Take(absl::Milliseconds(200));
  }
  return absl::UnavailableError(
      StrCat("the first node has no daemon in ", folder_.path().string()));
}

std::string Companions::LookForLoss() {
  if (const std::optional<int> ending = agent_ ? agent_->Poll() : std::nullopt) {
    agent_.reset();
    has_lost_agent_ = *ending != 0;
    if (WIFSIGNALED(*ending)) return "this host's agent " + DescribeEnding(*ending);
    if (has_lost_agent_) {
      return "this host's agent has gone: " + LastLineOf(folder_.agent_log(host_), "muster-worker");
    }
  }
  if (const std::optional<int> ending = daemon_ ? daemon_->Poll() : std::nullopt) {
    daemon_.reset();
    const auto status = AskStatus();
    // The agent beside `muster exec -- srun` has no ranks, and so was not told.
    is_stop_due_ = status.ok() && status->stop_requested();
    if (status.ok() && client::HasEnded(status->state())) return "";
    return StrCat("musterd ", DescribeEnding(*ending), "; see ", folder_.daemon_log().string());
  }
  return "";
}

std::vector<std::string> Companions::TakeStallReport() {
  std::vector<std::string> lines;
  if (log_read_to_ < 0) return lines;
  std::ifstream log(folder_.daemon_log());
  log.seekg(log_read_to_);
  for (std::string line; std::getline(log, line) && !log.eof(); log_read_to_ = log.tellg()) {
    const size_t mark = line.find(kStallMark);
    if (mark != std::string::npos) lines.push_back(line.substr(mark));
  }
  return lines;
}

bool Companions::TakeStop() {
  char word[16];
  const ssize_t size = recv(line_.get(), word, sizeof(word), MSG_DONTWAIT);
  is_stop_due_ |= size > 0 && std::string_view(word, size) == launcher_line::kStop;
  return std::exchange(is_stop_due_, false) && !std::exchange(has_stopped_, true);
}

std::string Companions::Finish(const std::string& failure) {
  std::string problem = LookForLoss();
  const bool may_extend = failure.empty() && has_peers_;
  absl::Time deadline = absl::Now() + (failure.empty() ? kLingerAfterSuccess : kLingerAfterFailure);
  // Only an agent can tell the daemon.
  if (has_lost_agent_ && folder_.IsLocked()) StartAgent().IgnoreError();
  if (agent_) {
    v1::LauncherEnding ending;
    ending.set_failure(Printable(failure.substr(0, kMaxSentenceBytes)));
    ending.set_ends_job(daemon_.has_value());
    const std::string packet = StrCat(launcher_line::kEnded, ending.SerializeAsString());
    send(line_.get(), packet.data(), packet.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (Dismiss(*agent_, deadline, may_extend) == W_EXITCODE(1, 0) && problem.empty()) {
      problem = "the job ran unobserved: " + LastLineOf(folder_.agent_log(host_), "muster-worker");
    }
  }
  if (!daemon_) return problem;
  Dismiss(*daemon_, deadline, may_extend);
  if (!problem.empty() || !failure.empty()) return problem;
  const auto status = AskStatus();
  if (!status.ok() || status->has_layout()) return "";
  return "no rank was observed: none made a PyTorch process group or an NCCL communicator with the "
         "environment that the launcher was given";
}

absl::StatusOr<v1::GetStatusResponse> Companions::AskStatus() const {
  return client::Client(folder_, absl::ZeroDuration()).GetStatus();
}

std::optional<int> Companions::Dismiss(Process& process, absl::Time& deadline, bool may_extend) {
  absl::Time next_look = absl::Now() + kLingerAfterSuccess / 2;
  while (!process.Poll() && absl::Now() < deadline && !signals_.Take(absl::Milliseconds(100))) {
    if (!may_extend || absl::Now() < next_look) continue;
    const auto status = AskStatus();
    next_look = absl::Now() + kLingerAfterSuccess / 2;
    if (status.ok() && status->num_running() > 0) deadline = absl::Now() + kLingerAfterSuccess;
  }
  process.Signal(SIGINT);  // Under Slurm, the daemon would take its time over SIGTERM.
  return process.WaitFor(absl::Seconds(1));
}

}  // namespace muster::cli
