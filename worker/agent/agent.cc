#include "worker/agent/agent.h"

#include <csignal>

#include "common/errors.h"
#include "control/gpus.h"
#include "control/host_directory.h"
#include "control/log.h"
#include "control/random_id.h"
#include "worker/agent/agent_loop.h"
#include "worker/agent/crew.h"

namespace muster::agent {
namespace {

// Starts this host's workers itself, once in each generation.
class LaunchingAgent final : public AgentLoop {
 public:
  LaunchingAgent(const JobOptions& job, const v1::Hello& hello, UniqueFd listener, Setup setup,
                 AgentAddress contact, const Janitor& janitor, bool is_replaceable)
      : AgentLoop(job, hello, std::move(listener)),
        setup_(std::move(setup)),
        contact_(std::move(contact)),
        janitor_(janitor),
        is_replaceable_(is_replaceable) {}

 private:
  Result<int64_t> GenerationFor(int64_t theirs) const override {
    if (crew_ == nullptr || theirs != directive().generation()) {
      return FailedPrecondition("this worker is of generation ", theirs,
                                ", which is not running; the job is in ", directive().generation());
    }
    if (crew_->failure().empty()) return theirs;
    return Error(StatusCode::kAborted, "the job has failed: ", crew_->failure());
  }

  Result<Admission> Attach(const ipc::Request& request, pid_t caller) override {
    MUSTER_RETURN_IF_ERROR(GenerationFor(request.generation).status());
    Result<Admission> admission = crew_->Attach(request);
    if (admission.ok() && admission->welcome.rank == directive().assignment().first_rank()) {
      facts().SetTrainer(caller);
    }
    return admission;
  }

  void OnSignal(int signal) override {
    if (signal == SIGUSR1 || signal == SIGUSR2) {
      if (crew_ != nullptr) crew_->Notify(signal);
      return;
    }
    if (leaving_on_ == 0) {
      leaving_on_ = signal;
      const bool has_finished =
          crew_ != nullptr && crew_->is_gone() && !is_halted() && crew_->failure().empty();
      hands_over_ = is_replaceable_ && !has_finished;
    }
    if (crew_ != nullptr) crew_->Interrupt(signal, now());
    MarkBusy();
    ReportSoon();
  }

  bool Tend() override {
    if (crew_ == nullptr || crew_->is_gone()) return false;
    MarkBusy();
    return crew_->Tend(now());
  }

  void Obey(const v1::Directive& before) override {
    // The daemon begins a generation only once the workers of the one before are gone.
    if (directive().generation() != before.generation() && crew_ != nullptr) {
      crew_.reset();
      janitor_.Sweep();
    }
    if (directive().order() == v1::ORDER_RUN && crew_ == nullptr && launch_error_.ok()) Launch();
    if (crew_ == nullptr) return;
    crew_->Direct(directive());
    if (is_halted()) crew_->Halt(directive().failure(), now());
  }

  void OnSetAside(const std::string& why) override {
    if (crew_ != nullptr) crew_->Halt(why, now());
  }

  void Launch() {
    const int first = directive().assignment().first_rank();
    LogInfo(StrCat("host ", setup_.host.name(), " starts ",
                   setup_.num_workers() == 1
                       ? StrCat("rank ", first)
                       : StrCat("ranks ", first, "-", first + setup_.num_workers() - 1),
                   " of generation ", directive().generation()));
    setup_.host.set_address(address());
    absl::StatusOr<std::unique_ptr<Crew>> crew =
        Crew::Launch(setup_, contact_, directive(), janitor_, batcher());
    launch_error_ = crew.status();
    if (!crew.ok()) return;
    crew_ = *std::move(crew);
    if (leaving_on_ != 0) crew_->Interrupt(leaving_on_, now());
  }

  void FillIn(v1::Report& report, bool with_timings) override {
    if (crew_ != nullptr) crew_->AddStatuses(report, with_timings);
    report.set_leaving(leaving_on_ != 0 && !hands_over_);
    report.set_hands_over(hands_over_);
  }

  bool are_workers_gone() const override {
    return crew_ != nullptr ? crew_->is_gone() : is_halted();
  }

  std::optional<Outcome> Verdict() override {
    std::optional<absl::Status> status = FinalStatus();
    return status ? std::optional(Outcome{*std::move(status), leaving_on_}) : std::nullopt;
  }

  std::optional<absl::Status> FinalStatus() const {
    if (!launch_error_.ok()) return launch_error_;
    if (crew_ != nullptr && !crew_->is_gone()) return std::nullopt;
    if (directive().order() == v1::ORDER_EXIT) return Ending(directive().failure());
    if (leaving_on_ != 0 && !has_ranks()) {
      return absl::CancelledError("interrupted before the job began");
    }

    const bool out_of_time = leaving_on_ != 0 ? idle_time() >= kLeavingPatience
                                              : !link_error().ok() && idle_time() >= timeout();
    if (!out_of_time && !is_refused()) return std::nullopt;
    if (hands_over_) {
      return absl::CancelledError(StrCat("exiting on ", SignalName(leaving_on_),
                                         "; the job waits for a new agent of host ",
                                         setup_.host.name()));
    }
    if (!has_ranks()) return is_refused() ? link_error() : NoDaemon();
    if (!is_connected()) LogWarning("exiting without the daemon, which may lack the last reports");
    const bool told = !directive().failure().empty() || crew_ == nullptr;
    return Ending(told ? directive().failure() : crew_->failure());
  }

  static absl::Status Ending(const std::string& failure) {
    return failure.empty() ? absl::OkStatus() : absl::AbortedError("the job failed: " + failure);
  }

  bool has_ranks() const { return directive().has_assignment(); }
  bool is_halted() const {
    return directive().order() == v1::ORDER_HALT || directive().order() == v1::ORDER_EXIT;
  }

  Setup setup_;
  const AgentAddress contact_;
  const Janitor& janitor_;
  const bool is_replaceable_;
  std::unique_ptr<Crew> crew_;
  absl::Status launch_error_;
  int leaving_on_ = 0;
  bool hands_over_ = false;
};

absl::StatusOr<HostDirectory> ClaimDirectory(const JobOptions& job, const AgentOptions& options) {
  const std::string host = HostNameOf(options);
  return HostDirectory::Claim(HostDirectory::PathFor(JobFolder(job.folder), host), host);
}

absl::StatusOr<Outcome> SetUpAndRun(const JobOptions& job, const AgentOptions& options,
                                    bool is_replaceable) {
  SignalQueue signals({SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2});
  MUSTER_ASSIGN_OR_RETURN(const HostDirectory directory, ClaimDirectory(job, options));
  AgentAddress contact = {RandomId(kAgentIdBytes), directory.socket(),
                          JobFolder(job.folder).path()};
  MUSTER_ASSIGN_OR_RETURN(const Janitor janitor, Janitor::Start(contact.id, directory.path()));
  MUSTER_ASSIGN_OR_RETURN(Setup setup, Prepare(options));
  if (setup.device == DeviceKind::kCpu && !setup.is_cpu_wanted) {
    LogInfo(StrCat("no GPU is visible (", WhyNoGpuIsVisible(), "), so the workers use the CPU"));
  }
  if (setup.shares_gpus()) {
    LogInfo(StrCat(Plural(setup.num_workers(), "worker"), " take turns on ",
                   Plural(setup.num_shared_gpus, "GPU"), ", so their times say nothing of speed"));
  }
  MUSTER_ASSIGN_OR_RETURN(UniqueFd listener, ToAbsl(ipc::Listen(contact.socket)));

  v1::Hello hello;
  hello.set_agent_id(contact.id);
  hello.set_is_spare(options.is_spare);
  *hello.mutable_host() = setup.host;
  return LaunchingAgent(job, hello, std::move(listener), std::move(setup), std::move(contact),
                        janitor, is_replaceable)
      .Run(signals);
}

}  // namespace

Outcome RunAgent(const JobOptions& job, const AgentOptions& options, bool is_replaceable) {
  absl::StatusOr<Outcome> outcome = SetUpAndRun(job, options, is_replaceable);
  return outcome.ok() ? *std::move(outcome) : Outcome{outcome.status()};
}

absl::Status CheckAgent(const JobOptions& job, const AgentOptions& options) {
  MUSTER_RETURN_IF_ERROR(ClaimDirectory(job, options).status());
  return Prepare(options).status();
}

}  // namespace muster::agent
