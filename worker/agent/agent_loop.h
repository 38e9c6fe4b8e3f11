#pragma once

#include "control/process.h"
#include "worker/agent/agent.h"
#include "worker/agent/daemon_link.h"
#include "worker/agent/facts.h"
#include "worker/agent/reporter.h"
#include "worker/agent/worker_port.h"

namespace muster::agent {

inline constexpr size_t kAgentIdBytes = 16;

// What an agent does whoever starts its workers: it follows the daemon's stream, serves the
// workers' socket, and reports. One thread does it all, and never waits for the daemon or for a
// worker.
class AgentLoop : protected Reception {
 public:
  Outcome Run(SignalQueue& signals);

 protected:
  // How long an agent that is to exit tries to hand over its last reports.
  static constexpr std::chrono::seconds kLeavingPatience{2};

  AgentLoop(const JobOptions& job, const v1::Hello& hello, UniqueFd listener);

  // Those that should wake the loop, on top of its own.
  virtual std::vector<int> descriptors() const { return {}; }
  virtual void OnSignal(int signal) = 0;
  // Reads the pages, and notices exits. Returns whether the daemon should hear at once.
  virtual bool Tend() = 0;
  // Acts on directive(), which has replaced `before`.
  virtual void Obey(const v1::Directive& before) = 0;
  virtual void OnSetAside(const std::string& /*why*/) {}
  // `with_timings` is as for WorkerPage::AddTo.
  virtual void FillIn(v1::Report& report, bool with_timings) = 0;
  virtual bool are_workers_gone() const = 0;
  // How the agent ends, once it is time.
  virtual std::optional<Outcome> Verdict() = 0;

  Clock::time_point now() const { return now_; }
  const v1::Directive& directive() const { return directive_; }  // The latest.
  const std::string& address() const { return address_; }        // This host's.
  Batcher& batcher() { return reporter_.batcher(); }
  FactFinder& facts() { return facts_; }
  void ReportSoon() { reporter_.Hurry(); }

  bool is_connected() const { return connected_; }  // The current stream has brought a directive.
  const absl::Status& link_error() const { return link_error_; }
  // Whether trying again is pointless.
  bool is_refused() const;
  absl::Status NoDaemon() const;

  // Waits for the daemon count from the last call to this, or from when it was lost.
  void MarkBusy() { last_busy_ = now_; }
  Clock::duration idle_time() const { return now_ - last_busy_; }
  Clock::duration timeout() const { return timeout_; }

 private:
  void WaitForInput(const SignalQueue& signals) const;
  void On(const DaemonLink::Connected& connected);
  void On(const DaemonLink::Disconnected& disconnected);
  void On(const v1::DaemonMessage& message);
  void Report();

  const JobFolder folder_;
  const Clock::duration timeout_;
  WorkerPort port_;
  DaemonLink link_;
  Reporter reporter_;
  FactFinder facts_;
  v1::Directive directive_;
  std::string address_;

  Clock::time_point now_ = Clock::now();
  bool connected_ = false;
  absl::Status link_error_;
  Clock::time_point link_error_since_;
  Clock::time_point last_busy_ = now_;
};

}  // namespace muster::agent
