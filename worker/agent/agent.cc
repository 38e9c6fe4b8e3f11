#include "worker/agent/agent.h"

#include <poll.h>

#include <csignal>

#include "common/text.h"
#include "control/log.h"
#include "control/random_id.h"
#include "worker/agent/daemon_link.h"
#include "worker/agent/host_directory.h"
#include "worker/agent/worker_port.h"

namespace muster::agent {
namespace {

using std::chrono::seconds;

constexpr int kPagePollMs = 20;
constexpr size_t kAgentIdBytes = 16;
// A new daemon answers a moment before it has replaced the old one's connect.json.
constexpr seconds kStaleFilePatience(2);
// How long an agent that was told to exit tries to hand over its last reports.
constexpr seconds kLeavingPatience(2);

// One thread does all the work here, and never waits for the daemon or for a worker.
class Agent {
 public:
  Agent(Setup setup, AgentAddress address, const Janitor& janitor, WorkerPort port,
        DaemonLink& link, Clock::duration timeout)
      : setup_(std::move(setup)),
        address_(std::move(address)),
        janitor_(janitor),
        port_(std::move(port)),
        link_(link),
        timeout_(timeout) {}

  Outcome Run(SignalQueue& signals) {
    while (true) {
      WaitForInput(signals);
      now_ = Clock::now();
      while (const std::optional<int> signal = signals.Take()) OnSignal(*signal);
      // Before the daemon's news, so that a worker that died first is not taken for one it halted.
      if (crew_ != nullptr && !crew_->is_gone()) {
        report_now_ |= crew_->Tend(now_, batcher_);
        last_busy_ = now_;
      }
      for (const DaemonLink::Event& event : link_.TakeEvents()) {
        std::visit([this](const auto& what) { On(what); }, event);
      }
      port_.Serve(crew_.get(), directive_.generation());
      if (connected_) Report();
      if (std::optional<absl::Status> status = Verdict()) return {*std::move(status), leaving_on_};
    }
  }

 private:
  void WaitForInput(const SignalQueue& signals) const {
    std::vector<pollfd> inputs = {{signals.descriptor(), POLLIN}, {link_.descriptor(), POLLIN}};
    for (const int descriptor : port_.descriptors()) inputs.push_back({descriptor, POLLIN});
    poll(inputs.data(), inputs.size(), kPagePollMs);
  }

  void OnSignal(int signal) {
    if (signal == SIGCHLD) return;  // It has woken the loop, which is all that it is for.
    if (signal == SIGUSR1 || signal == SIGUSR2) {
      if (crew_ != nullptr) crew_->Notify(signal);
      return;
    }
    if (leaving_on_ == 0) leaving_on_ = signal;
    if (crew_ != nullptr) crew_->Interrupt(signal, now_);
    last_busy_ = now_;
    report_now_ = true;
  }

  void On(const DaemonLink::Connected& connected) {
    if (has_ranks()) LogInfo("the daemon is back");
    setup_.host.set_address(connected.address);
    link_error_ = absl::OkStatus();
    batcher_.OnReconnected();
    port_.OnReconnected();
  }

  void On(const DaemonLink::Disconnected& disconnected) {
    if (std::exchange(connected_, false)) last_busy_ = now_;
    if (disconnected.why.code() != link_error_.code()) {
      link_error_since_ = now_;
      if (has_ranks() && directive_.order() != v1::ORDER_EXIT &&
          !absl::IsAborted(disconnected.why)) {
        LogWarning(StrCat("going on without the daemon: ", disconnected.why.message()));
      }
    }
    link_error_ = disconnected.why;
    if (absl::IsAborted(link_error_) && crew_ != nullptr) {
      crew_->Halt(std::string(link_error_.message()), now_);
    }
  }

  void On(const v1::DaemonMessage& message) {
    if (message.has_stored_batch()) batcher_.OnStored(message.stored_batch());
    if (message.has_store_reply()) port_.OnReply(message.store_reply());
    if (message.has_directive()) Obey(message.directive());
  }

  void Obey(const v1::Directive& directive) {
    // The daemon begins a generation only once the workers of the one before are gone.
    if (directive.generation() != directive_.generation() && crew_ != nullptr) {
      crew_.reset();
      janitor_.Sweep();
    }
    directive_ = directive;
    connected_ = true;
    report_now_ = true;
    if (directive.order() == v1::ORDER_RUN && crew_ == nullptr && launch_error_.ok()) Launch();
    if (crew_ == nullptr) return;
    crew_->Select(directive);
    if (is_halted()) crew_->Halt(directive.failure(), now_);
  }

  void Launch() {
    const int first = directive_.assignment().first_rank();
    LogInfo(StrCat("host ", setup_.host.name(), " starts ",
                   setup_.num_workers() == 1
                       ? StrCat("rank ", first)
                       : StrCat("ranks ", first, "-", first + setup_.num_workers() - 1),
                   " of generation ", directive_.generation()));
    absl::StatusOr<std::unique_ptr<Crew>> crew =
        Crew::Launch(setup_, address_, directive_, janitor_);
    launch_error_ = crew.status();
    if (!crew.ok()) return;
    crew_ = *std::move(crew);
    if (leaving_on_ != 0) crew_->Interrupt(leaving_on_, now_);
  }

  void Report() {
    for (v1::StoreRequest& request : port_.TakeRequests()) {
      v1::AgentMessage message;
      *message.mutable_store_request() = std::move(request);
      link_.Send(std::move(message));
    }
    const bool workers_gone = crew_ != nullptr ? crew_->is_gone() : is_halted();
    const bool due = report_now_ || now_ >= next_report_ || (workers_gone && batcher_.can_send());
    if (!due || link_.is_backed_up()) return;

    v1::AgentMessage message;
    v1::Report& report = *message.mutable_report();
    report.set_generation(directive_.generation());
    if (std::optional<v1::Batch> batch = batcher_.Next()) {
      *report.mutable_batch() = *std::move(batch);
    }
    if (crew_ != nullptr) crew_->AddStatuses(report, report.has_batch() || batcher_.all_sent());
    report.set_idle(workers_gone && batcher_.all_sent());
    report.set_leaving(leaving_on_ != 0);
    link_.Send(std::move(message));
    report_now_ = false;
    next_report_ = now_ + absl::ToChronoNanoseconds(FromProto(directive_.report_interval()));
  }

  // How the agent ends, once it is time.
  std::optional<absl::Status> Verdict() const {
    if (!launch_error_.ok()) return launch_error_;
    if (crew_ != nullptr && !crew_->is_gone()) return std::nullopt;
    if (directive_.order() == v1::ORDER_EXIT) return Ending(directive_.failure());
    if (leaving_on_ != 0 && !has_ranks()) {
      return absl::CancelledError("interrupted before the job began");
    }

    const bool out_of_time = leaving_on_ != 0 ? now_ - last_busy_ >= kLeavingPatience
                                              : !link_error_.ok() && now_ - last_busy_ >= timeout_;
    if (!out_of_time && !is_refused()) return std::nullopt;
    if (is_refused() && !has_ranks()) return link_error_;
    if (!has_ranks()) {
      return absl::UnavailableError(StrCat("no daemon for ", address_.job_folder, " after ",
                                           absl::FromChrono(timeout_), ": ",
                                           link_error_.message()));
    }
    if (!connected_) LogWarning("exiting without the daemon, which may lack the last reports");
    const bool told = !directive_.failure().empty() || crew_ == nullptr;
    return Ending(told ? directive_.failure() : crew_->failure());
  }

  static absl::Status Ending(const std::string& failure) {
    return failure.empty() ? absl::OkStatus() : absl::AbortedError("the job failed: " + failure);
  }

  // Whether trying again is pointless.
  bool is_refused() const {
    switch (link_error_.code()) {
      case absl::StatusCode::kAborted:
      case absl::StatusCode::kAlreadyExists:
      case absl::StatusCode::kFailedPrecondition:
      case absl::StatusCode::kInvalidArgument:
      case absl::StatusCode::kResourceExhausted:
        return true;
      case absl::StatusCode::kDataLoss:
      case absl::StatusCode::kUnauthenticated:
        return now_ - link_error_since_ >= kStaleFilePatience;
      default:
        return false;
    }
  }

  bool has_ranks() const { return directive_.has_assignment(); }
  bool is_halted() const {
    return directive_.order() == v1::ORDER_HALT || directive_.order() == v1::ORDER_EXIT;
  }

  Setup setup_;
  const AgentAddress address_;
  const Janitor& janitor_;
  WorkerPort port_;
  DaemonLink& link_;
  const Clock::duration timeout_;

  v1::Directive directive_;  // The latest.
  std::unique_ptr<Crew> crew_;
  absl::Status launch_error_;
  Batcher batcher_;
  int leaving_on_ = 0;

  Clock::time_point now_ = Clock::now();
  bool connected_ = false;  // The current stream has brought a directive.
  absl::Status link_error_;
  Clock::time_point link_error_since_;
  Clock::time_point last_busy_ = now_;  // Waits for the daemon count from here.
  bool report_now_ = false;
  Clock::time_point next_report_;
};

absl::StatusOr<Outcome> SetUpAndRun(const JobOptions& job, const AgentOptions& options) {
  SignalQueue signals({SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2});
  const JobFolder folder(job.folder);
  MUSTER_ASSIGN_OR_RETURN(const auto directory, HostDirectory::Claim(folder, HostNameOf(options)));
  AgentAddress address = {RandomId(kAgentIdBytes), directory.socket(), folder.path()};
  MUSTER_ASSIGN_OR_RETURN(const Janitor janitor, Janitor::Start(address.id, directory.path()));
  MUSTER_ASSIGN_OR_RETURN(Setup setup, Prepare(options));
  if (options.device == "auto" && setup.device == DeviceKind::kCpu) {
    LogInfo("no GPU is visible, so the workers use the CPU");
  }
  MUSTER_ASSIGN_OR_RETURN(UniqueFd listener, ToAbsl(ipc::Listen(address.socket)));

  v1::Hello hello;
  hello.set_protocol(v1::PROTOCOL_1);
  hello.set_agent_id(address.id);
  *hello.mutable_host() = setup.host;
  DaemonLink link(folder, std::move(hello));
  Agent agent(std::move(setup), std::move(address), janitor, WorkerPort(std::move(listener)), link,
              absl::ToChronoNanoseconds(absl::Seconds(job.timeout_seconds)));
  return agent.Run(signals);
}

}  // namespace

Outcome RunAgent(const JobOptions& job, const AgentOptions& options) {
  absl::StatusOr<Outcome> outcome = SetUpAndRun(job, options);
  return outcome.ok() ? *std::move(outcome) : Outcome{outcome.status()};
}

absl::Status CheckAgent(const JobOptions& job, const AgentOptions& options) {
  MUSTER_RETURN_IF_ERROR(HostDirectory::Claim(JobFolder(job.folder), HostNameOf(options)).status());
  return Prepare(options).status();
}

}  // namespace muster::agent
