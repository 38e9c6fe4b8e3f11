#include "worker/agent/reporting/page_reader.h"

#include <cmath>
#include <span>

#include "common/text.h"
#include "worker/agent/reporting/op_sequences.h"

namespace muster::agent {
namespace {

// The daemon adds to steps, so they stay far from overflow.
int64_t ClampStep(int64_t step) { return std::clamp<int64_t>(step, 0, int64_t{1} << 62); }

}  // namespace

void PageReader::Read(Clock::time_point now, v1::WorkerStatus& status, Batcher& batcher) {
  if (const uint64_t beat = page_->heartbeat.load(); beat != std::exchange(heartbeat_, beat)) {
    heartbeat_changed_ = now;
  }
  // Read before the timings, so that those made under the selection before it are all seen with it.
  if (const std::optional<AppliedSelection> applied = page_->applied.Read()) {
    if (!applied_ || applied_->revision != applied->revision ||
        applied_->window_over != applied->window_over) {
      applied_at_ = now;
    }
    applied_ = applied;
  }
  status.set_lost_peer(page_->lost_peer.load() != 0);
  status.set_observed(page_->observed.load() != 0);
  status.set_has_left(page_->has_left.load() != 0);
  const uint64_t in_op_as_of = page_->in_op_as_of.load();
  status.set_is_in_last_op(in_op_as_of != 0 && in_op_as_of == page_->num_notes.load());
  status.set_is_computing(page_->is_computing.load() != 0);
  status.set_has_unseen_ops(page_->has_unseen_ops.load() != 0);
  status.set_step(ClampStep(page_->step.load()));
  const EndedSample sample = page_->ended_sample.Read().value_or(EndedSample{});
  LearnNames(batcher);
  page_->timings.Drain([&](TimingRecord record) {
    record.step = ClampStep(record.step);
    v1::Op op = OpOf(record.identity, batcher);
    if (const int clock = static_cast<int>(record.clock); v1::TimeSource_IsValid(clock)) {
      op.set_clock(static_cast<v1::TimeSource>(clock));
    }
    if (record.is_sampled != 0) batcher.AddSample(rank_, op, record);
    if (record.is_only_sampled != 0) return;
    batcher.AddTiming(rank_, op, record);
    ++num_recorded_;
  });
  page_->spans.Drain([&](SpanRecord record) {
    record.step = ClampStep(record.step);
    batcher.AddSpan(rank_, record);
  });
  DropUpTo(page_->num_dropped.load(), batcher);
  Acknowledge(now, status);
  ReadSteps(status, batcher);
  if (status.finished_steps() >= sample.end_step) {
    status.set_finished_sample(sample.first_step);
  }
  page_->groups.Drain([&](const GroupRecord& record) {
    if (!batcher.has_room_for_groups()) return;  // A few bytes can stand for a whole world.
    const std::span runs(record.runs.data(), std::min<size_t>(record.num_runs, record.runs.size()));
    if (const auto ranks = RanksIn(runs, kMaxWorldSize)) {
      batcher.AddGroup(*ranks, Printable(record.hint.view()));
    }
  });

  ReadProgress(now, status);
  ReadOpenPauses(now, status);
  if (const std::optional<RestoredStep> restored = page_->restored.Read()) {
    status.set_restored_step(restored->step < 0 ? -1 : ClampStep(restored->step));
  }
  ReadMismatch(status);
  loads_.Read(*page_, batcher);

  const uint64_t latest = page_->num_notes.load() - 1;
  if (const std::optional<OpNote> note = page_->notes[latest % page_->notes.size()].Read()) {
    v1::IssuedOp& issued = *status.mutable_last_op();
    *issued.mutable_op() = OpOf(note->identity, batcher);
    issued.set_step(ClampStep(note->step));
    issued.set_sequence(note->sequence);
  }
}

void PageReader::ReadProgress(Clock::time_point now, v1::WorkerStatus& status) {
  const NameId phase = page_->phase.load();
  status.set_declared_phase(phase < names_.size() ? names_[phase] : "");
  if (const std::optional<FoundPhase> found = page_->found_phase.Read()) {
    status.set_found_phase(Printable(found->name.view()));
    status.set_found_phase_patience_ms(found->patience_ms);
  }
  if (const uint64_t ops = page_->num_ops_aside; ops != std::exchange(num_ops_aside_, ops)) {
    last_op_aside_ = now;
  }
  if (last_op_aside_ == now || page_->num_notes != std::get<0>(progress_)) {
    status.clear_steps_without_ops();
  }
  is_busy_aside_ = now < last_op_aside_ + kBusyAside;
  const Progress progress = {page_->num_notes.load(), status.step(), status.finished_steps(), phase,
                             page_->activity.load()};
  if (std::exchange(progress_, progress) != progress || progress == Progress()) {
    last_progress_ = now;
  }
  if (const uint64_t work = page_->work; work != std::exchange(work_, work)) last_work_ = now;
  const auto ms_since = [now](Clock::time_point then) {
    const int64_t ms = (now - then) / std::chrono::milliseconds(1);
    return static_cast<uint32_t>(std::min<int64_t>(ms, UINT32_MAX));
  };
  status.set_idle_ms(ms_since(last_progress_));
  if (work_ != 0) status.set_since_work_ms(ms_since(last_work_));
}

void PageReader::ReadOpenPauses(Clock::time_point now, v1::WorkerStatus& status) const {
  std::optional<OpenPauses> open = page_->open_pauses.Read();
  if (!open) return;
  const int64_t now_ns = std::chrono::nanoseconds(now.time_since_epoch()).count();
  if (open->since_ns > 0 && open->since_ns < now_ns && open->current <= kPauses.back()) {
    open->ended[open->current] += now_ns - open->since_ns;
  }
  *status.mutable_open_pauses() = ToProto(open->ended);
}

void PageReader::ReadMismatch(v1::WorkerStatus& status) const {
  const std::optional<MismatchNote> note = page_->mismatch.Read();
  if (!note || note->step < status.step()) return status.clear_mismatch();
  v1::CallMismatch& mismatch = *status.mutable_mismatch();
  mismatch.set_group_key(note->group_key);
  mismatch.set_group_size(
      static_cast<int>(std::clamp<int64_t>(note->group_size, 0, kMaxWorldSize)));
  mismatch.set_group(Printable(note->group.view()));
  mismatch.set_place(note->place);
  mismatch.set_own_digest(note->own_digest);
  mismatch.set_text(Printable(note->text.view()));
}

void PageReader::Acknowledge(Clock::time_point now, v1::WorkerStatus& status) const {
  if (!applied_) return;
  const uint64_t num_known = std::min(num_recorded_ + num_dropped_, applied_->num_selected);
  if (num_known < applied_->num_selected && now < applied_at_ + kUnfinishedPatience) return;
  status.set_unfinished_ops(applied_->num_selected - num_known);
  status.set_applied_revision(applied_->revision);
  status.set_applied_step(ClampStep(applied_->step));
  status.set_window_over(applied_->window_over != 0);
}

std::string PageReader::SerializeOpSequences() const {
  // A side thread that keeps going is not what the job waits for.
  return ReadOpSequences(*page_, names_, /*with_those_aside=*/!is_busy_aside_).SerializeAsString();
}

void PageReader::Close(v1::WorkerStatus& status, Batcher& batcher) {
  DropUpTo(std::max(page_->num_selected.load(), num_recorded_) - num_recorded_, batcher);
  Acknowledge(Clock::time_point::max(), status);
}

void PageReader::LearnNames(Batcher& batcher) {
  const size_t count = std::min<size_t>(page_->num_names.load(), kMaxNames);
  while (names_.size() < count) {
    const Name name = page_->names[names_.size()];
    batcher.AddName(names_.emplace_back(Printable(name.view())));
  }
}

v1::Op PageReader::OpOf(const OpIdentity& identity, Batcher& batcher) {
  LearnNames(batcher);
  const auto name = [&](NameId id) { return id < names_.size() ? names_[id] : "?"; };
  v1::Op op;
  op.set_name(name(identity.op));
  op.set_label(name(identity.label));
  op.set_group(name(identity.group));
  op.set_group_size(std::clamp(identity.group_size, 0, kMaxWorldSize));
  return op;
}

void PageReader::ReadSteps(v1::WorkerStatus& status, Batcher& batcher) {
  constexpr int64_t kRecentSteps = 15;
  constexpr uint64_t kLeastFirstStepNs = 50'000'000;
  page_->steps.Drain([&](StepRecord record) {
    if (record.has_loss != 0) {
      has_reported_loss_ |= record.is_own_loss == 0;
      if (record.is_own_loss != 0) own_loss_until_ = ClampStep(record.step) + kRecentSteps;
      // Only a rank's own loss shows where a NaN began, but the one that it reports is the job's.
      if (record.is_own_loss != 0 || record.step >= own_loss_until_) CountNanSteps(record, status);
      if (record.is_own_loss != 0 && has_reported_loss_) return;
      status.set_loss(record.loss);
    }
    if (record.step == ClampStep(record.step)) batcher.AddStep(rank_, record);
    if (record.is_only_loss != 0) return;
    status.set_finished_steps(ClampStep(record.step) + 1);
    status.set_steps_without_ops(status.steps_without_ops() + 1);
    // The first step is all of the set-up or none of it, so it only stands in until the second.
    if (status.step_ns() == 0) {
      status.set_step_ns(std::max(record.duration_ns, kLeastFirstStepNs));
      return;
    }
    recent_step_ns_.push_back(std::max<uint64_t>(record.duration_ns, 1));
    if (std::ssize(recent_step_ns_) > kRecentSteps) recent_step_ns_.pop_front();
  });
  if (recent_step_ns_.empty()) return;
  std::vector<uint64_t> sorted(recent_step_ns_.begin(), recent_step_ns_.end());
  std::ranges::sort(sorted);
  // The lower median, since guessing too fast a rate is the safe side.
  status.set_step_ns(sorted[(sorted.size() - 1) / 2]);
}

void PageReader::CountNanSteps(const StepRecord& record, v1::WorkerStatus& status) {
  constexpr int kMostSkips = 100;  // By then the scale is far too small to be the reason.
  status.set_steps_with_loss(ClampStep(record.step) + 1);
  const bool is_finite = std::isfinite(record.loss);
  num_nan_skips_ = is_finite ? 0 : num_nan_skips_ + (record.was_skipped != 0 ? 1 : 0);
  if (is_finite) return status.clear_nan_steps();
  if (record.was_skipped != 0 && num_nan_skips_ <= kMostSkips) return;
  v1::NanSteps& steps = *status.mutable_nan_steps();
  if (steps.count() == 0) {
    steps.set_first_step(ClampStep(record.step - (record.was_skipped != 0 ? kMostSkips : 0)));
  }
  steps.set_count(steps.count() + 1);
}

void PageReader::DropUpTo(uint64_t total, Batcher& batcher) {
  if (total > num_dropped_) batcher.AddDropped(rank_, total - std::exchange(num_dropped_, total));
}

}  // namespace muster::agent
