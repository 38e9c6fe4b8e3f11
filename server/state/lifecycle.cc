#include "server/state/lifecycle.h"

#include <algorithm>

#include "control/convert.h"

namespace muster::server {

record::Job Lifecycle::NewRecord(std::string id, const Layout& layout, int max_restarts,
                                 std::string predecessor_id) {
  record::Job record;
  record.set_predecessor_id(std::move(predecessor_id));
  record.set_id(std::move(id));
  *record.mutable_layout() = ToProto(layout);
  record.set_max_restarts(max_restarts);
  record.set_state(v1::JOB_STATE_WAITING);
  record.set_order(v1::ORDER_WAIT);
  record.set_generation(1);
  return record;
}

void Lifecycle::Fail(v1::Failure failure, bool may_restart) {
  if (record_.order() != v1::ORDER_RUN) return;  // Only the first failure is a cause.
  *record_.mutable_failure() = std::move(failure);
  const bool restart = may_restart && record_.num_restarts() < record_.max_restarts();
  if (restart) record_.set_num_restarts(record_.num_restarts() + 1);
  Move(restart ? v1::JOB_STATE_RESTARTING : v1::JOB_STATE_FAILED, v1::ORDER_HALT);
}

void Lifecycle::RestartForNewAgent(const Host& host) {
  if (record_.order() != v1::ORDER_RUN) return;
  v1::Failure& failure = *record_.mutable_failure() = {};
  failure.set_host(host.name());
  failure.set_message(StrCat("the agent of host ", host.name(), " was lost and replaced"));
  Move(v1::JOB_STATE_RESTARTING, v1::ORDER_HALT);
}

void Lifecycle::Stop() {
  if (is_ending()) return;
  record_.set_stop_requested(true);
  if (record_.order() == v1::ORDER_WAIT) {
    Move(v1::JOB_STATE_FINISHED, v1::ORDER_EXIT);
  } else {
    record_.set_order(v1::ORDER_HALT);
  }
}

bool Lifecycle::Advance(const Roster& roster, absl::Time now) {
  if (!roster.complete() || has_ended()) return false;
  const std::vector<const Host*> hosts = roster.hosts();
  const auto all = [&](auto holds) { return std::ranges::all_of(hosts, holds); };
  const auto started = [](const Host* host) { return host->report().workers_size() > 0; };
  const auto idle = [](const Host* host) { return host->report().idle(); };
  const auto staying = [](const Host* host) { return !host->report().leaving(); };

  if (record_.order() != v1::ORDER_HALT) {
    Move(all(started) ? v1::JOB_STATE_RUNNING : record_.state(), v1::ORDER_RUN);
    if (all(idle)) Move(v1::JOB_STATE_FINISHED, v1::ORDER_EXIT);
    return false;
  }
  if (!is_ending() && !all(staying)) record_.set_state(v1::JOB_STATE_FAILED);
  if (is_ending()) {
    if (all([&](const Host* host) { return idle(host) || roster.IsLost(*host, now); })) {
      const bool failed = record_.state() == v1::JOB_STATE_FAILED;
      Move(failed ? v1::JOB_STATE_FAILED : v1::JOB_STATE_FINISHED, v1::ORDER_EXIT);
    }
    return false;
  }
  if (!all([&](const Host* host) { return idle(host) && host->connected; })) return false;
  record_.set_generation(record_.generation() + 1);
  record_.set_order(v1::ORDER_RUN);
  return true;
}

bool Lifecycle::is_ending() const {
  return has_ended() || record_.stop_requested() || record_.state() == v1::JOB_STATE_FAILED;
}

std::string Lifecycle::current_failure() const {
  const bool restart_is_due = record_.order() == v1::ORDER_HALT && !is_ending();
  return record_.state() == v1::JOB_STATE_FAILED || restart_is_due ? record_.failure().message()
                                                                   : "";
}

void Lifecycle::Move(v1::JobState state, v1::Order order) {
  record_.set_state(state);
  record_.set_order(order);
}

}  // namespace muster::server
