#include "server/state/profiling.h"

#include <cmath>

#include "common/ops.h"
#include "common/page.h"
#include "control/convert.h"

namespace muster::server {
namespace {

constexpr char kSelectionKind[] = "selection";
constexpr char kNameKind[] = "name";
constexpr size_t kMaxKnownNames = 16 * kMaxNames;

// Checks the selection, and rewrites its ops as the workers compare them.
absl::Status Normalize(v1::Selection& selection) {
  if (selection.steps() < 0 || selection.every() < 0) {
    return absl::InvalidArgumentError(StrCat("steps is ", selection.steps(), " and every is ",
                                             selection.every(), ", but neither may be negative"));
  }
  if (const absl::Duration window = FromProto(selection.duration());
      window < absl::ZeroDuration()) {
    return absl::InvalidArgumentError(StrCat("the duration ", window, " is negative"));
  }
  std::set<std::string> ops;
  for (const std::string& op : selection.ops()) {
    if (Trim(op).empty() || op.size() > kMaxNameBytes) {
      return absl::InvalidArgumentError(
          StrCat("the op name '", op, "' must have 1 to ", kMaxNameBytes, " bytes"));
    }
    ops.insert(CanonicalOpName(op));
  }
  if (ops.size() > kMaxSelectedOps) {
    return absl::InvalidArgumentError(
        StrCat(ops.size(), " ops are listed, and the limit is ", kMaxSelectedOps));
  }
  selection.mutable_ops()->Assign(ops.begin(), ops.end());
  return absl::OkStatus();
}

}  // namespace

int64_t TargetStep(const Roster& roster, absl::Time now) {
  const absl::Duration margin = std::max(Profiling::kMargin, roster.report_interval());
  double target = 0;
  for (const auto& [name, host] : roster.hosts()) {
    if (roster.IsLost(host, now) || !host.connected) continue;
    const double ahead_ns = absl::ToDoubleNanoseconds(now - host.last_heard + margin);
    for (const v1::WorkerStatus& worker : host.report().workers()) {
      if (worker.step_ns() == 0) continue;
      const double steps_ahead = std::ceil(ahead_ns / static_cast<double>(worker.step_ns()));
      target = std::max(target, static_cast<double>(worker.step()) + steps_ahead + 1);
    }
  }
  return static_cast<int64_t>(std::min(target, 0x1p62));
}

absl::Status Profiling::Load(const Records& records, const Roster& roster) {
  MUSTER_RETURN_IF_ERROR(records.Read(kSelectionKind, scheduled_));
  FollowLayout(roster);
  for (const auto& [name, nothing] : records.OfKind(kNameKind)) names_.insert(name);
  return absl::OkStatus();
}

void Profiling::Save(Changes& changes) { changes.Append(std::exchange(unsaved_, {})); }

absl::StatusOr<v1::SetProfilingResponse> Profiling::Set(v1::Selection selection,
                                                        const Roster& roster, absl::Time now) {
  MUSTER_RETURN_IF_ERROR(Normalize(selection));
  MUSTER_ASSIGN_OR_RETURN(filter_, roster.ParseFilter(selection.where()));
  scheduled_.set_revision(scheduled_.revision() + 1);
  scheduled_.set_target_step(TargetStep(roster, now));
  *scheduled_.mutable_selection() = std::move(selection);
  unsaved_.Put(kSelectionKind, "", scheduled_);
  return Receipt(roster);
}

v1::SetProfilingResponse Profiling::Receipt(const Roster& roster) const {
  v1::SetProfilingResponse response;
  response.set_revision(scheduled_.revision());
  response.set_target_step(scheduled_.target_step());
  for (std::string& warning : WarningsFor(scheduled_.selection(), roster)) {
    response.add_warnings(std::move(warning));
  }
  return response;
}

void Profiling::BeginGeneration() {
  if (scheduled_.revision() == 0) return;
  const v1::Selection& selection = scheduled_.selection();
  if (selection.steps() > 0 || FromProto(selection.duration()) > absl::ZeroDuration()) {
    scheduled_.mutable_selection()->set_enabled(false);
  }
  scheduled_.set_target_step(0);
  unsaved_.Put(kSelectionKind, "", scheduled_);
}

void Profiling::FollowLayout(const Roster& roster) {
  Result<RankFilter> filter = RankFilter::Parse(scheduled_.selection().where(), roster.layout());
  filter_ = filter.ok() ? std::optional(*std::move(filter)) : std::nullopt;
}

void Profiling::AddName(const std::string& name) {
  const std::string canonical = CanonicalOpName(name);
  if (names_.size() < kMaxKnownNames && names_.insert(canonical).second) {
    unsaved_.Put(kNameKind, canonical, "");
  }
}

bool Profiling::Selects(const Roster& roster, int rank) const {
  return scheduled_.selection().enabled() && filter_ && roster.Matches(*filter_, rank);
}

int Profiling::CountSelected(const Roster& roster) const {
  int count = 0;
  for (int rank = 0; rank < roster.world(); ++rank) count += Selects(roster, rank) ? 1 : 0;
  return count;
}

std::vector<std::string> Profiling::WarningsFor(const v1::Selection& selection,
                                                const Roster& roster) const {
  std::vector<std::string> warnings;
  if (!selection.enabled()) return warnings;
  std::vector<std::string> known(kOpNames.begin(), kOpNames.end());
  known.insert(known.end(), names_.begin(), names_.end());
  for (const std::string& op : selection.ops()) {
    if (std::ranges::count(known, op) > 0) continue;
    warnings.push_back(StrCat("nothing in this job has the name '", op,
                              "' so far; the nearest is '", NearestName(op, known), "'"));
  }
  if (!roster.complete() && filter_ && !filter_->hosts().empty()) {
    warnings.emplace_back("hosts are still joining, so the filter's host names were not checked");
  }
  if (roster.complete() && CountSelected(roster) == 0) {
    warnings.push_back(StrCat("no rank matches '", selection.where(), "'"));
  }
  return warnings;
}

}  // namespace muster::server
