#include "server/diagnosis/stall_watch.h"

#include "control/convert.h"
#include "control/describe.h"
#include "server/diagnosis/verdict.h"

namespace muster::server {
namespace {

constexpr char kStallKind[] = "stall";
constexpr int kMostRanksAsked = 4096;
constexpr size_t kLoggedStacks = 4;
constexpr int kLoggedFrames = 12;

// The culprits, and the others evenly.
std::vector<int> RanksToAsk(const v1::Diagnosis& diagnosis, int world) {
  const int count = std::min(diagnosis.culprits_size(), kMostRanksAsked);
  std::set<int> ranks(diagnosis.culprits().begin(), diagnosis.culprits().begin() + count);
  // An odd stride meets every position on a host.
  const int stride = (world - 1) / kMostRanksAsked * 2 + 1;
  for (int rank = 0; rank < world; rank += stride) ranks.insert(rank);
  return {ranks.begin(), ranks.end()};
}

std::string LastOpOf(int rank, const Roster& roster) {
  return roster.WorkerOf(rank).last_op().SerializeAsString();
}

// Those of a few main threads, the first culprit's first.
std::vector<const v1::Stack*> StacksToLog(const v1::GetStacksResponse& answers,
                                          const v1::Diagnosis& diagnosis) {
  std::vector<const v1::Stack*> stacks;
  for (const v1::Stack& stack : answers.stacks()) {
    if (!stack.is_main_thread()) break;
    const bool is_culprit = !diagnosis.culprits().empty() &&
                            std::ranges::binary_search(stack.ranks(), diagnosis.culprits(0));
    stacks.insert(is_culprit ? stacks.begin() : stacks.end(), &stack);
  }
  stacks.resize(std::min(stacks.size(), kLoggedStacks));
  return stacks;
}

}  // namespace

absl::Status StallWatch::Load(const Records& records) { return records.Read(kStallKind, saved_); }

void StallWatch::Save(Changes& changes) {
  if (std::exchange(is_unsaved_, false)) changes.Put(kStallKind, "", saved_);
}

void StallWatch::set_stall_after(absl::Duration limit) {
  saved_.set_after_ns(absl::ToInt64Nanoseconds(limit));
  is_unsaved_ = true;
}

void StallWatch::MarkPassed() {
  saved_.set_has_passed(true);
  sleeper_.reset();
  is_unsaved_ = true;
}

void StallWatch::OnReport(const Host& host, const Roster& roster) {
  const auto is_idle = [&](const v1::WorkerStatus& worker) {
    // Early, so that the lanes are here when the patience is over, or the first peer fails.
    return !worker.ending().empty() ||
           absl::Milliseconds(worker.idle_ms()) >= PatienceFor(worker, roster, stall_after()) / 2;
  };
  if (std::ranges::any_of(host.report().workers(), is_idle)) {
    idle_hosts_.insert(host.name());
  } else {
    idle_hosts_.erase(host.name());
  }
}

StallWatch::News StallWatch::Advance(const Lifecycle& lifecycle, const Roster& roster,
                                     StackStore& stacks, absl::Time now) {
  if (!idle_hosts_.empty()) last_idle_ = now;
  const bool wants =
      !idle_hosts_.empty() || (wants_lanes_ && now - last_idle_ < 10 * roster.report_interval());
  News news = {std::exchange(wants_lanes_, wants) != wants};
  if (sleeper_ && sleeper_->second != LastOpOf(sleeper_->first, roster)) MarkPassed();
  const bool is_watching = stall_after() > absl::ZeroDuration() && (wants_lanes_ || is_stalled());
  if (stack_request_ != 0) {
    CollectStacks(roster, stacks, now, news);
  } else if (is_watching && !lifecycle.is_ending() && now >= next_look_) {
    next_look_ = now + 2 * roster.report_interval();
    LookForStall(lifecycle, roster, stacks, now, news);
  }
  return news;
}

void StallWatch::LookForStall(const Lifecycle& lifecycle, const Roster& roster, StackStore& stacks,
                              absl::Time now, News& news) {
  v1::Diagnosis diagnosis = Diagnose(lifecycle, roster, stall_after(), now);
  const bool is_long = FromProto(diagnosis.stalled_for()) >= stall_after();
  if (is_stalled() && diagnosis.generation() == saved_.diagnosis().generation()) {
    if (diagnosis.verdict() == v1::VERDICT_HEALTHY && !is_long) MarkPassed();
    return;
  }
  if (diagnosis.verdict() <= v1::VERDICT_DEAD || !is_long) return;
  news.lines.push_back(StrCat("at step ", diagnosis.step(), ", ", diagnosis.message()));
  for (const v1::Wait& wait : diagnosis.chain()) {
    news.lines.push_back("waiting: " + DescribeWait(wait));
  }
  asked_ = RanksToAsk(diagnosis, roster.world());
  stack_request_ = stacks.Request(asked_, now);
  stack_deadline_ = now + roster.patience();
  news.all_need_directives = true;
  saved_.clear_stacks();
  saved_.set_has_passed(false);
  sleeper_.reset();
  if (diagnosis.verdict() == v1::VERDICT_ABSENT) {
    const int culprit = diagnosis.culprits(0);
    if (roster.WorkerOf(culprit).idle_ms() >= 1000) sleeper_ = {culprit, LastOpOf(culprit, roster)};
  }
  *saved_.mutable_diagnosis() = std::move(diagnosis);
  is_unsaved_ = true;
}

void StallWatch::CollectStacks(const Roster& roster, const StackStore& stacks, absl::Time now,
                               News& news) {
  v1::GetStacksResponse answers = stacks.Merge(stack_request_, asked_, roster, now);
  if (!answers.settled() && now < stack_deadline_) return;
  for (const v1::Stack* stack : StacksToLog(answers, saved_.diagnosis())) {
    news.lines.push_back(StrCat("the stack of ", DescribeRanks(stack->ranks()), ":"));
    for (int i = 0; i < std::min(stack->frames_size(), kLoggedFrames); ++i) {
      news.lines.push_back("  " + stack->frames(i));
    }
  }
  answers.set_settled(true);
  *saved_.mutable_stacks() = std::move(answers);
  is_unsaved_ = true;
  stack_request_ = 0;
}

}  // namespace muster::server
