// The part of Job that deals with workers whose ranks or layout it did not give them.
#include "server/state/guests.h"
#include "server/state/job.h"
#include "server/state/report_checks.h"

namespace muster::server {
namespace {

// For word that the ranks' earlier owners have ended.
constexpr absl::Duration kRivalPatience = absl::Seconds(5);

}  // namespace

absl::Status Job::OnGuestsReport(const AgentId& agent, const v1::Report& report, absl::Time now) {
  const Host& host = *roster_.Find(agent);
  const absl::Status valid = CheckReport(report, [](int rank) {
    return rank >= 0 && rank < kMaxWorldSize;  // It may hold the last of an earlier launch.
  });
  if (!valid.ok()) return Refusal(host, valid);
  Arrival arrival = Arrival::kStale;
  if (report.has_guests()) {
    arrival = JudgeArrival(roster_, host, report, !lifecycle_.current_failure().empty(), now);
  }
  if (arrival == Arrival::kRestart && lifecycle_.is_ending()) arrival = Arrival::kStale;
  if (arrival == Arrival::kRestart) {
    lifecycle_.Relaunch();
    BeginGeneration();
    all_need_directives_ = urgent_ = true;
  }
  if (arrival != Arrival::kRival) {
    rivals_since_.erase(agent);
  } else if (now - rivals_since_.try_emplace(agent, now).first->second >= kRivalPatience) {
    rivals_since_.erase(agent);
    return absl::AlreadyExistsError(
        "another job in this folder has these ranks; give each its own --job");
  }
  const bool is_seated = arrival == Arrival::kCurrent || arrival == Arrival::kRestart;
  if (is_seated) Seat(host, report.guests());

  v1::Report kept = report;
  if (!is_seated) {
    *kept.mutable_workers() = host.report().workers();
    kept.clear_found_layout();
    kept.mutable_batch()->clear_groups();
  }
  const int64_t current = lifecycle_.record().generation();
  kept.set_generation(is_seated || !report.has_guests() ? current
                                                        : std::max<int64_t>(current - 1, 1));
  if (arrival == Arrival::kRival) {
    kept.clear_batch();
    kept.mutable_batch()->set_sequence(report.batch().sequence());
  }
  // One that is about to leave waits to hear that this is stored.
  if (report.leaving() && report.idle()) needs_directive_.insert(agent);
  Take(agent, kept, now);
  return absl::OkStatus();
}

void Job::Seat(const Host& host, const v1::Guests& guests) {
  if (guests.world() != roster_.world()) UseStatedLayout(guests.world());
  if (!roster_.Seat(host.agent(), guests)) return;
  needs_directive_.insert(host.agent());
  urgent_ = true;
}

void Job::ConsiderLayout(const Host& host, const v1::Layout& found) {
  const absl::StatusOr<Layout> layout = FromProto(found);
  if (!layout.ok() || layout->world() != roster_.world() || *layout == roster_.layout()) return;
  if (lifecycle_.record().layout_is_open()) {
    // Hosts might differ, so only the first can change a layout that has been found.
    const bool is_found =
        lifecycle_.record().layout_generation() == lifecycle_.record().generation();
    if (is_found && roster_.HostOf(0) != &host) return;
    Tell("the trainer's layout is " + layout->ToString());
    lifecycle_.MarkLayoutFound();
    SetLayout(*layout);
    return;
  }
  const auto differs = [&](Axis axis) {
    const GroupAxes kind = *GroupAxes::Parse(NameOf(axis));
    return layout->Members(kind, 0) != roster_.layout().Members(kind, 0);
  };
  if (std::ranges::any_of(kAxes, differs)) {
    Warn("the trainer's layout is not the declared one, but " + layout->ToString());
  }
}

void Job::UseStatedLayout(int world) {
  LayoutSpec spec = SpecOf(lifecycle_.record().stated_layout());
  spec.world = world;
  const Result<Layout> layout = Layout::Create(spec);
  if (!layout.ok()) Warn("the declared layout is left aside: " + layout.status().message());
  SetLayout(layout.ok() ? *layout : *Layout::Create({.world = world}));
}

void Job::SetLayout(const Layout& layout) {
  lifecycle_.SetLayout(layout);
  roster_.SetLayout(layout);
  profiling_.FollowLayout(roster_);
  made_groups_.Rename(layout);
  all_need_directives_ = urgent_ = true;
}

void Job::Warn(const std::string& warning) {
  if (lifecycle_.AddWarning(warning)) Alert(warning);
}

}  // namespace muster::server
