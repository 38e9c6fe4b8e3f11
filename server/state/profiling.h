#pragma once

#include <optional>
#include <set>
#include <string>

#include "server/state/roster.h"

namespace muster::server {

// The profiling selection, and the step at which the ranks are to apply it.
class Profiling {
 public:
  // How long a change may take to reach every page. In a large job it is a report interval.
  static constexpr absl::Duration kMargin = absl::Milliseconds(250);

  absl::Status Load(const Records& records, const Roster& roster);
  void Save(Changes& changes);

  // A refusal changes nothing.
  absl::StatusOr<v1::SetProfilingResponse> Set(v1::Selection selection, const Roster& roster,
                                               absl::Time now);
  v1::SetProfilingResponse Receipt(const Roster& roster) const;  // For the latest change.
  // Steps count from 0 again, so the selection holds from the start. One with a window is over.
  void BeginGeneration();
  // Reads the filter anew. One that no longer makes sense matches no rank.
  void FollowLayout(const Roster& roster);
  // Learns a name that a worker uses, which a selection may then list without a warning.
  void AddName(const std::string& name);

  const v1::ScheduledSelection& scheduled() const { return scheduled_; }
  bool Selects(const Roster& roster, int rank) const;
  int CountSelected(const Roster& roster) const;

 private:
  std::vector<std::string> WarningsFor(const v1::Selection& selection, const Roster& roster) const;

  v1::ScheduledSelection scheduled_;
  std::optional<RankFilter> filter_;
  std::set<std::string> names_;
  Changes unsaved_;
};

// The first step that no rank can have begun by the time that it hears of a change made now. It is
// 0, for as soon as possible, if no rank that can be reached has finished a step.
int64_t TargetStep(const Roster& roster, absl::Time now);

}  // namespace muster::server
