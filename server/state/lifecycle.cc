#include "server/state/lifecycle.h"

#include <algorithm>

#include "control/convert.h"

namespace muster::server {
namespace {

constexpr int kMaxWarnings = 16;

v1::Layout StatedLayout(const LayoutSpec& spec) {
  v1::Layout layout;
  layout.set_world(spec.world);
  layout.set_tp(spec.tp);
  layout.set_cp(spec.cp);
  layout.set_pp(spec.pp);
  layout.set_ep(spec.ep);
  layout.set_etp(spec.etp.value_or(spec.tp));
  layout.set_order(spec.order);
  return layout;
}

}  // namespace

record::Job Lifecycle::NewRecord(std::string id, const JobSettings& settings,
                                 std::string predecessor_id) {
  record::Job record;
  record.set_predecessor_id(std::move(predecessor_id));
  record.set_id(std::move(id));
  *record.mutable_stated_layout() = StatedLayout(settings.layout);
  if (!settings.has_guests) *record.mutable_layout() = ToProto(*Layout::Create(settings.layout));
  record.set_has_guests(settings.has_guests);
  record.set_layout_is_open(settings.layout_is_open);
  record.set_max_restarts(settings.max_restarts);
  record.set_state(v1::JOB_STATE_WAITING);
  record.set_order(settings.has_guests ? v1::ORDER_RUN : v1::ORDER_WAIT);
  record.set_generation(1);
  return record;
}

void Lifecycle::Fail(v1::Failure failure, bool may_restart) {
  // Only the first failure is a cause.
  if (record_.order() != v1::ORDER_RUN || !current_failure().empty()) return;
  *record_.mutable_failure() = std::move(failure);
  if (record_.has_guests()) return record_.set_failed_generation(record_.generation());
  const bool restart = may_restart && record_.num_restarts() < record_.max_restarts();
  if (restart) record_.set_num_restarts(record_.num_restarts() + 1);
  Move(restart ? v1::JOB_STATE_RESTARTING : v1::JOB_STATE_FAILED, v1::ORDER_HALT);
}

void Lifecycle::RestartForNewAgent(const Host& host) {
  if (record_.order() != v1::ORDER_RUN) return;
  v1::Failure& failure = *record_.mutable_failure() = {};
  failure.set_host(host.name());
  const bool has_left = host.report().hands_over();
  failure.set_message(StrCat("the agent of host ", host.name(),
                             has_left ? " left on a signal" : " was lost and replaced"));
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

void Lifecycle::Relaunch() {
  record_.set_generation(record_.generation() + 1);
  record_.set_state(v1::JOB_STATE_RESTARTING);
  record_.clear_warnings();
}

void Lifecycle::SetLayout(const Layout& layout) { *record_.mutable_layout() = ToProto(layout); }

bool Lifecycle::AddWarning(const std::string& warning) {
  if (record_.warnings_size() == kMaxWarnings ||
      std::ranges::count(record_.warnings(), warning) > 0) {
    return false;
  }
  record_.add_warnings(warning);
  return true;
}

void Lifecycle::FollowLaunchers(const Roster& roster, absl::Time now) {
  if (roster.complete()) record_.set_state(v1::JOB_STATE_RUNNING);
  const Host* failed = nullptr;
  bool main_has_ended = false;
  bool any_leaving = false;
  bool all_leaving = true;
  bool all_idle = true;
  for (const auto& [name, host] : roster.hosts()) {
    const v1::Report& report = host.report();
    const bool is_lost = roster.IsLost(host, now);
    const bool is_main = report.launcher().ends_job();
    // Another host's launcher may have failed in a generation that the job has got over.
    if (!report.launcher().failure().empty() && (is_main || (!failed && roster.HasRanks(host)))) {
      failed = &host;
    }
    main_has_ended |= is_main;
    any_leaving |= report.leaving();
    all_leaving &= report.leaving() || is_lost;
    all_idle &= report.idle() || is_lost;
  }
  const bool is_over = all_idle && (main_has_ended || (any_leaving && all_leaving));
  if (!is_over && (failed == nullptr || !failed->report().launcher().ends_job())) return;
  if (failed != nullptr) {
    v1::Failure failure;
    failure.set_host(failed->name());
    failure.set_message(StrCat(failed->report().launcher().failure(), " on host ", failed->name()));
    Fail(std::move(failure), /*may_restart=*/false);
  }
  Move(current_failure().empty() ? v1::JOB_STATE_FINISHED : v1::JOB_STATE_FAILED,
       is_over ? v1::ORDER_EXIT : v1::ORDER_HALT);
}

bool Lifecycle::Advance(const Roster& roster, absl::Time now) {
  if (has_ended() || !(roster.complete() || roster.has_guests())) return false;
  if (roster.has_guests() && record_.order() == v1::ORDER_RUN) {
    FollowLaunchers(roster, now);
    return false;
  }
  const auto all = [&](auto holds) {
    return std::ranges::all_of(roster.hosts(), [&](auto& entry) { return holds(&entry.second); });
  };
  const auto started = [](const Host* host) { return host->report().workers_size() > 0; };
  const auto idle = [](const Host* host) { return host->report().idle(); };
  const auto staying = [](const Host* host) { return !host->report().leaving(); };

  if (record_.order() != v1::ORDER_HALT) {
    const bool is_running = record_.state() == v1::JOB_STATE_RUNNING || all(started);
    Move(is_running ? v1::JOB_STATE_RUNNING : record_.state(), v1::ORDER_RUN);
    if (all(idle)) Move(v1::JOB_STATE_FINISHED, v1::ORDER_EXIT);
    return false;
  }
  if (!is_ending() && !all(staying)) record_.set_state(v1::JOB_STATE_FAILED);
  if (is_ending()) {
    const auto is_gone = [&](const Host* host) {
      return idle(host) || roster.IsLost(*host, now) ||
             (roster.complete() && !roster.HasRanks(*host));
    };
    if (all(is_gone)) {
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
  if (record_.has_guests()) {
    return record_.failed_generation() == record_.generation() ? record_.failure().message() : "";
  }
  const bool restart_is_due = record_.order() == v1::ORDER_HALT && !is_ending();
  return record_.state() == v1::JOB_STATE_FAILED || restart_is_due ? record_.failure().message()
                                                                   : "";
}

void Lifecycle::Move(v1::JobState state, v1::Order order) {
  record_.set_state(state);
  record_.set_order(order);
}

}  // namespace muster::server
