// The part of Job that tells the agents what it wants of them.
#include "control/limits.h"
#include "server/state/job.h"

namespace muster::server {
namespace {

constexpr int kRanksTimedPerSecond = 4096;
// Fewer than this for each rank would not cover a step.
constexpr int64_t kFewestSingleTimings = 32;

}  // namespace

void Job::SendDirectives() {
  const auto send = [&](const Host& host) {
    if (host.connected) *MessageTo(host.agent()).mutable_directive() = DirectiveFor(host);
  };
  const std::set<AgentId> some = std::exchange(needs_directive_, {});
  const absl::Duration interval = roster_.report_interval();
  const bool pace_is_stale = interval > 1.5 * told_interval_ || told_interval_ > 1.5 * interval;
  if (!std::exchange(all_need_directives_, false) && !pace_is_stale) {
    for (const AgentId& agent : some) {
      if (const Host* host = roster_.Find(agent)) send(*host);
    }
    return;
  }
  told_interval_ = interval;
  num_selected_ = profiling_.CountSelected(roster_);
  for (const auto& [name, host] : roster_.hosts()) send(host);
  for (const AgentId& spare : spares_.agents()) {
    *MessageTo(spare).mutable_directive() = DirectiveForSpares();
  }
}

v1::Directive Job::DirectiveForSpares() const {
  v1::Directive directive;
  directive.set_job_id(lifecycle_.record().id());
  directive.set_generation(lifecycle_.record().generation());
  directive.set_order(lifecycle_.has_ended() ? v1::ORDER_EXIT : v1::ORDER_WAIT);
  *directive.mutable_report_interval() = ToProto(roster_.report_interval());
  return directive;
}

v1::Directive Job::DirectiveFor(const Host& host) const {
  const record::Job& record = lifecycle_.record();
  v1::Directive directive;
  directive.set_job_id(record.id());
  directive.set_generation(record.generation());
  const bool may_leave = roster_.has_guests() && host.report().leaving() && host.report().idle();
  directive.set_order(may_leave ? v1::ORDER_EXIT : record.order());
  directive.set_failure(lifecycle_.current_failure());
  // A host for which the job has no ranks may be running another job.
  const bool is_stranger =
      rivals_since_.contains(host.agent()) || (roster_.complete() && !roster_.HasRanks(host));
  directive.set_stop_requested(record.stop_requested() && !is_stranger);
  // Until it has ranks, a host has nothing to report, and the daemon has others to let in.
  const int slower = record.order() == v1::ORDER_WAIT ? 10 : 1;
  *directive.mutable_report_interval() = ToProto(slower * roster_.report_interval());
  if (!roster_.HasRanks(host)) return directive;

  *directive.mutable_selection() = profiling_.scheduled();
  for (int local_rank = 0; local_rank < host.num_workers(); ++local_rank) {
    directive.add_selected(profiling_.Selects(roster_, host.RankAt(local_rank)));
    if (const uint64_t request = stacks_.RequestOf(host.RankAt(local_rank)); request != 0) {
      directive.mutable_stack_requests()->Resize(local_rank, 0);
      directive.add_stack_requests(request);
    }
  }
  directive.set_wants_lanes(stall_watch_.wants_lanes());
  if (sampler_.is_sampling()) *directive.mutable_sample() = sampler_.sample();
  if (num_selected_ > 0) {
    *directive.mutable_timing_interval() =
        ToProto(absl::Seconds(num_selected_) / kRanksTimedPerSecond);
    // Half of the room, so that one round of batches does not push out the whole of the last.
    const int64_t share = kMaxSingleTimings / 2 / num_selected_;
    const int64_t num_here = std::ranges::count(directive.selected(), true);
    if (num_here > 0) {
      directive.set_max_single_timings(share < kFewestSingleTimings ? 0 : share * num_here);
    }
  }
  v1::Assignment& assignment = *directive.mutable_assignment();
  *assignment.mutable_layout() = record.layout();
  assignment.set_layout_is_open(record.layout_is_open());
  if (roster_.has_guests()) {
    assignment.set_launch(host.saved.launch());
    *assignment.mutable_ranks() = host.saved.ranks();
    return directive;
  }
  assignment.set_first_rank(host.first_rank());
  assignment.set_host_index(host.index);
  assignment.set_num_hosts(roster_.num_hosts());
  const v1::HostInfo& master = roster_.HostOf(0)->saved.info();
  assignment.set_master_address(master.address());
  assignment.set_master_port(master.free_port());
  assignment.set_max_restarts(record.max_restarts());
  return directive;
}

}  // namespace muster::server
