// The part of Job that has workers show more than they usually do.
#include "control/log.h"
#include "server/diagnosis/lateness.h"
#include "server/state/job.h"

namespace muster::server {
namespace {

constexpr int64_t kRecentSteps = 20;

int64_t LatestStep(const Roster& roster) {
  int64_t latest = 0;
  for (int rank = 0; rank < roster.world(); ++rank) {
    latest = std::max(latest, roster.WorkerOf(rank).step());
  }
  return latest;
}

}  // namespace

absl::StatusOr<uint64_t> Job::RequestStacks(std::string_view where, absl::Time now) {
  MUSTER_RETURN_IF_ERROR(CheckNotEnded());
  MUSTER_ASSIGN_OR_RETURN(const std::vector<int> ranks, roster_.RanksWhere(where));
  for (const int rank : ranks) {
    if (const Host* host = roster_.HostOf(rank)) needs_directive_.insert(host->agent());
  }
  return stacks_.Request(ranks, now);
}

absl::Status Job::SampleSteps(absl::Time now) {
  MUSTER_RETURN_IF_ERROR(CheckNotEnded());
  const v1::Sample& sample = sampler_.sample();
  const bool is_recent =
      sample.num_steps() > 0 && LatestStep(roster_) < sample.first_step() + kRecentSteps;
  if (sampler_.is_sampling() || (is_recent && !sampler_.records().empty())) return absl::OkStatus();
  if (IsTimingEverything() && Stragglers(/*every_rank=*/false).measured_steps() >= 3) {
    return absl::OkStatus();
  }
  MUSTER_RETURN_IF_ERROR(sampler_.Begin(roster_, now));
  all_need_directives_ = true;
  return absl::OkStatus();
}

// Some of a rank's ops would show only some of its waiting.
bool Job::IsTimingEverything() const {
  const v1::Selection& selection = profiling_.scheduled().selection();
  return selection.enabled() && selection.ops().empty() && !selection.only_listed() &&
         selection.where().empty();
}

v1::GetStragglersResponse Job::Stragglers(bool every_rank) const {
  v1::GetStragglersResponse response;
  if (sampler_.is_sampling() && !lifecycle_.has_ended()) {
    response.set_is_sampling(true);
    return response;
  }
  const std::vector<const v1::TimingSeries*> sampled = sampler_.records();
  if (IsTimingEverything() || sampled.empty()) {
    const int64_t first_step =
        std::max(LatestStep(roster_) - kRecentSteps, timings_.totals().series_complete_from_step());
    response = FindStragglers(timings_.RecordsOf(lifecycle_.record().generation()), first_step,
                              roster_, every_rank);
  }
  if (response.measured_steps() >= 3 || sampled.empty()) return response;
  return FindStragglers(sampled, sampler_.sample().first_step(), roster_, every_rank);
}

void Job::WatchForStalls(absl::Time now) {
  const StallWatch::News news = stall_watch_.Advance(lifecycle_, roster_, stacks_, now);
  all_need_directives_ |= news.all_need_directives;
  for (const std::string& line : news.lines) Alert(StrCat(kStallMark, line));
  sampler_.Advance(roster_, now);
}

}  // namespace muster::server
