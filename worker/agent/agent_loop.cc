#include "worker/agent/agent_loop.h"

#include <poll.h>

#include <csignal>

#include "common/text.h"
#include "control/log.h"

namespace muster::agent {
namespace {

constexpr int kPagePollMs = 20;
// A new daemon answers a moment before it has replaced the old one's connect.json.
constexpr std::chrono::seconds kStaleFilePatience(2);

}  // namespace

AgentLoop::AgentLoop(const JobOptions& job, const v1::Hello& hello, UniqueFd listener)
    : folder_(job.folder),
      timeout_(absl::ToChronoNanoseconds(absl::Seconds(job.timeout_seconds))),
      port_(std::move(listener)),
      link_(folder_, hello) {}

Outcome AgentLoop::Run(SignalQueue& signals) {
  while (true) {
    WaitForInput(signals);
    now_ = Clock::now();
    while (const std::optional<int> signal = signals.Take()) {
      if (signal != SIGCHLD) OnSignal(*signal);  // That one is only for waking the loop.
    }
    // Before the daemon's news, so that a worker that died first is not taken for one it halted.
    if (Tend()) ReportSoon();
    for (const DaemonLink::Event& event : link_.TakeEvents()) {
      std::visit([this](const auto& what) { On(what); }, event);
    }
    port_.Serve(*this);
    if (connected_) Report();
    if (std::optional<Outcome> outcome = Verdict()) return *std::move(outcome);
  }
}

void AgentLoop::WaitForInput(const SignalQueue& signals) const {
  std::vector<pollfd> inputs = {{signals.descriptor(), POLLIN}, {link_.descriptor(), POLLIN}};
  for (const std::vector<int>& some : {port_.descriptors(), descriptors()}) {
    for (const int descriptor : some) inputs.push_back({descriptor, POLLIN});
  }
  poll(inputs.data(), inputs.size(), kPagePollMs);
}

void AgentLoop::On(const DaemonLink::Connected& connected) {
  if (directive_.has_assignment()) LogInfo("the daemon is back");
  address_ = connected.address;
  link_error_ = absl::OkStatus();
  batcher().OnReconnected();
  port_.OnReconnected();
  facts_.OnReconnected();
}

void AgentLoop::On(const DaemonLink::Disconnected& disconnected) {
  if (std::exchange(connected_, false)) MarkBusy();
  if (disconnected.why.code() != link_error_.code()) {
    link_error_since_ = now_;
    if (directive_.has_assignment() && directive_.order() != v1::ORDER_EXIT &&
        !absl::IsAborted(disconnected.why)) {
      LogWarning(StrCat("going on without the daemon: ", disconnected.why.message()));
    }
  }
  link_error_ = disconnected.why;
  if (absl::IsAborted(link_error_)) OnSetAside(std::string(link_error_.message()));
}

void AgentLoop::On(const v1::DaemonMessage& message) {
  if (message.has_stored_batch()) batcher().OnStored(message.stored_batch());
  if (message.has_store_reply()) port_.OnReply(message.store_reply());
  if (!message.has_directive()) return;
  // A new selection has its answer once the workers have applied it.
  const bool only_selects =
      message.directive().selection().revision() != directive_.selection().revision() &&
      message.directive().order() == directive_.order() &&
      message.directive().generation() == directive_.generation();
  if (!std::exchange(connected_, true) || !only_selects) ReportSoon();
  Obey(std::exchange(directive_, message.directive()));
}

void AgentLoop::Report() {
  if (link_.is_backed_up()) return;
  for (v1::StoreRequest& request : port_.TakeRequests()) {
    v1::AgentMessage message;
    *message.mutable_store_request() = std::move(request);
    link_.Send(std::move(message));
  }
  const auto fill = [this](v1::Report& report, bool with_timings) { FillIn(report, with_timings); };
  if (std::optional<v1::Report> report =
          reporter_.Next(now_, directive_, are_workers_gone(), fill)) {
    facts_.AddTo(*report);
    v1::AgentMessage message;
    *message.mutable_report() = *std::move(report);
    link_.Send(std::move(message));
  }
}

bool AgentLoop::is_refused() const {
  switch (link_error_.code()) {
    case absl::StatusCode::kAborted:
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kPermissionDenied:
    case absl::StatusCode::kResourceExhausted:
      return true;
    case absl::StatusCode::kDataLoss:
    case absl::StatusCode::kUnauthenticated:
      return now_ - link_error_since_ >= kStaleFilePatience;
    default:
      return false;
  }
}

absl::Status AgentLoop::NoDaemon() const {
  return absl::UnavailableError(
      StrCat("no daemon for ", folder_.path().string(), " after ",
             absl::Trunc(absl::FromChrono(idle_time()), absl::Milliseconds(100)), ": ",
             link_error_.message()));
}

}  // namespace muster::agent
