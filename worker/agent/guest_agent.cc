#include "worker/agent/guest_agent.h"

#include <fcntl.h>

#include <csignal>

#include <absl/time/clock.h>

#include "common/errors.h"
#include "control/host_directory.h"
#include "control/launcher_line.h"
#include "control/log.h"
#include "control/random_id.h"
#include "worker/agent/agent_loop.h"
#include "worker/agent/guests.h"
#include "worker/agent/setup.h"

namespace muster::agent {
namespace {

// After `muster stop`, how long the launcher has to end the workers its own way, and they to go.
constexpr std::chrono::seconds kLauncherGrace(2);
constexpr std::chrono::seconds kGuestGrace(12);

// Signals its workers only on `muster stop`. Whatever else happens to it, they train on.
class GuestAgent final : public AgentLoop {
 public:
  GuestAgent(const JobOptions& job, const v1::Hello& hello, UniqueFd listener, UniqueFd launcher,
             DeviceKind device)
      : AgentLoop(job, hello, std::move(listener)),
        guests_(hello.host().name(), batcher()),
        launcher_(std::move(launcher)),
        is_detached_(!launcher_.valid()),
        device_(device) {}

 private:
  // To a guest, its launch stands for the generation, which the daemon may not have begun yet.
  Result<int64_t> GenerationFor(int64_t theirs) const override {
    if (theirs != guests_.launch()) {
      return FailedPrecondition("the launcher has replaced this worker");
    }
    if (guests_.failure().empty()) return directive().generation();
    return Error(StatusCode::kAborted, "the job has failed: ", guests_.failure());
  }

  Result<Admission> Attach(const ipc::Request& request, pid_t caller) override {
    if (guests_.launch() == 0) MarkBusy();
    MUSTER_ASSIGN_OR_RETURN(const int page,
                            guests_.Admit(request.rank, request.world, caller, now()));
    ReportSoon();
    return Admission{{.layout = {.world = request.world},
                      .rank = request.rank,
                      .device = device_,
                      .generation = guests_.launch(),
                      .is_guest = true,
                      // An agent that a guest has only just started has yet to connect.
                      .expects_placement = link_error().ok() || !has_connected()},
                     page};
  }

  std::vector<int> descriptors() const override {
    std::vector<int> descriptors = guests_.descriptors();
    descriptors.push_back(launcher_.get());
    return descriptors;
  }

  void OnSignal(int signal) override {
    if (signal == SIGUSR1 || signal == SIGUSR2 || signal_ != 0) return;
    signal_ = signal;
    signalled_at_ = now();
    ReportSoon();
  }

  bool Tend() override {
    if (!guests_.are_gone() && has_connected()) MarkBusy();
    const bool eventful = guests_.Tend(now());
    if (now() >= terminate_at_) {
      guests_.Signal(SIGTERM);
      terminate_at_ = Clock::time_point::max();
    }
    if (now() >= kill_at_) guests_.Signal(SIGKILL);
    return ListenToLauncher() || eventful;
  }

  bool ListenToLauncher() {
    if (!launcher_.valid() || !ipc::HasInput(launcher_, {})) return false;
    const Result<ipc::Packet> packet = ipc::Receive(std::exchange(launcher_, {}), {});
    v1::LauncherEnding& ending = ending_.emplace();
    if (!packet.ok() || !packet->bytes.starts_with(launcher_line::kEnded) ||
        !ending.ParseFromString(packet->bytes.substr(launcher_line::kEnded.size()))) {
      ending.set_failure("muster exec was killed");
    }
    guests_.Tend(now());
    if (!ending.failure().empty()) guests_.BlameUnexplained();
    MarkBusy();
    return true;
  }

  void Obey(const v1::Directive& before) override {
    guests_.Direct(directive(), address());
    if (!directive().stop_requested() || before.stop_requested()) return;
    guests_.ExpectEnd();
    if (ipc::Send(launcher_, launcher_line::kStop).ok()) kill(parent_, SIGCHLD);  // To wake it.
    terminate_at_ = now() + kLauncherGrace;
    kill_at_ = now() + kGuestGrace;
  }

  void FillIn(v1::Report& report, bool with_timings) override {
    guests_.AddTo(report, with_timings);
    if (ending_) *report.mutable_launcher() = *ending_;
    report.set_leaving(ending_ || is_abandoned());
  }

  bool are_workers_gone() const override { return guests_.are_gone(); }

  std::optional<Outcome> Verdict() override {
    if (directive().order() == v1::ORDER_EXIT) return Outcome();
    if (is_refused()) return Outcome{link_error()};
    if (signal_ != 0 && (!is_connected() || now() - signalled_at_ >= kLastReportTime)) {
      return Outcome{absl::CancelledError("exiting on " + SignalName(signal_)), signal_};
    }
    const bool is_needed = !guests_.are_gone() || launcher_.valid();
    if (!has_connected()) {
      // The first host may be slow to start, but it is up by the time that ranks have met.
      const bool has_waited = is_needed ? guests_.launch() > 0 && idle_time() >= timeout()
                                        : idle_time() >= kLeavingPatience;
      return has_waited ? std::optional(Outcome{NoDaemon()}) : std::nullopt;
    }
    const bool awaits_restart = is_detached_ && is_connected();
    const auto patience = kLeavingPatience + (awaits_restart ? timeout() : Clock::duration());
    return !is_needed && idle_time() >= patience ? std::optional(Outcome()) : std::nullopt;
  }

  bool has_connected() const { return !directive().job_id().empty(); }
  bool is_abandoned() const {
    return is_detached_ && guests_.are_gone() && idle_time() >= timeout();
  }

  static constexpr std::chrono::milliseconds kLastReportTime{200};

  Guests guests_;
  UniqueFd launcher_;  // Until it has ended.
  const pid_t parent_ = getppid();
  const bool is_detached_;
  const DeviceKind device_;
  std::optional<v1::LauncherEnding> ending_;
  int signal_ = 0;
  Clock::time_point signalled_at_;
  Clock::time_point terminate_at_ = Clock::time_point::max();
  Clock::time_point kill_at_ = Clock::time_point::max();
};

// Returns in a child that has none of the trainer's output, and the parent exits.
absl::Status Detach(const std::filesystem::path& log_file) {
  const pid_t child = fork();
  if (child < 0) return ErrnoError("cannot fork");
  if (child > 0) _exit(EXIT_SUCCESS);
  setsid();
  const UniqueFd nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  const UniqueFd log = OpenLog(log_file);
  dup2(nothing.get(), STDIN_FILENO);
  dup2(nothing.get(), STDOUT_FILENO);
  dup2((log.valid() ? log : nothing).get(), STDERR_FILENO);
  return absl::OkStatus();
}

absl::StatusOr<Outcome> ServeGuests(const JobOptions& job, const AgentOptions& options,
                                    const GuestOptions& guests) {
  const bool detaches = !guests.detach_at.empty();
  if (detaches) closefrom(STDERR_FILENO + 1);  // They are a trainer's.
  SignalQueue signals({SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2});
  UniqueFd launcher(guests.launcher_fd);
  const JobFolder folder(job.folder);
  v1::Hello hello;
  hello.set_agent_id(RandomId(kAgentIdBytes));
  hello.set_has_guests(true);
  MUSTER_ASSIGN_OR_RETURN(*hello.mutable_host(), DescribeHost(options));

  const std::string& host = hello.host().name();
  const std::filesystem::path path = detaches
                                         ? std::filesystem::path(guests.detach_at).parent_path()
                                         : HostDirectory::PathFor(folder, host);
  const absl::StatusOr<HostDirectory> directory = HostDirectory::Claim(path, host);
  if (absl::IsAlreadyExists(directory.status()) && (detaches || launcher.valid())) {
    // The other agent may be just as new.
    const absl::Time deadline = absl::Now() + absl::Seconds(2);
    while (!ipc::Connect(HostDirectory::SocketIn(path), std::chrono::seconds(1)).ok() &&
           absl::Now() < deadline) {
      absl::SleepFor(absl::Milliseconds(5));
    }
    std::ignore = ipc::Send(launcher, launcher_line::kHostIsTaken);
    return Outcome();
  }
  if (!directory.ok()) return directory.status();
  MUSTER_ASSIGN_OR_RETURN(UniqueFd listener, ToAbsl(ipc::Listen(directory->socket())));
  if (detaches) MUSTER_RETURN_IF_ERROR(Detach(folder.agent_log(host)));
  std::ignore = ipc::Send(launcher, launcher_line::kListening);
  return GuestAgent(job, hello, std::move(listener), std::move(launcher),
                    options.device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda)
      .Run(signals);
}

}  // namespace

Outcome RunGuestAgent(const JobOptions& job, const AgentOptions& options,
                      const GuestOptions& guests) {
  absl::StatusOr<Outcome> outcome = ServeGuests(job, options, guests);
  return outcome.ok() ? *std::move(outcome) : Outcome{outcome.status()};
}

}  // namespace muster::agent
