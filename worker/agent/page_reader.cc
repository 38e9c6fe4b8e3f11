#include "worker/agent/page_reader.h"

#include "common/text.h"
#include "worker/agent/evidence.h"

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
    status.set_applied_revision(applied->revision);
    status.set_applied_step(ClampStep(applied->step));
    status.set_window_over(applied->window_over != 0);
  }
  status.set_lost_peer(page_->lost_peer.load() != 0);
  status.set_observed(page_->observed.load() != 0);
  status.set_step(ClampStep(page_->step.load()));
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
  DropUpTo(page_->num_dropped.load(), batcher);
  ReadSteps(status, batcher);
  page_->groups.Drain([&](const GroupRecord& record) {
    if (!batcher.has_room_for_groups()) return;  // A few bytes can stand for a whole world.
    const std::span runs(record.runs.data(), std::min<size_t>(record.num_runs, record.runs.size()));
    if (const auto ranks = RanksIn(runs, kMaxWorldSize)) {
      batcher.AddGroup(*ranks, Printable(record.hint.view()));
    }
  });

  ReadProgress(now, status);
  ReadStacks(batcher);
  ReadExpertLoads(batcher);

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
  const Progress progress = {page_->num_notes.load(), status.step(), status.finished_steps(),
                             phase};
  if (std::exchange(progress_, progress) != progress || progress == Progress()) {
    last_progress_ = now;
  }
  const auto idle = std::chrono::duration_cast<std::chrono::milliseconds>(now - last_progress_);
  status.set_idle_ms(static_cast<uint32_t>(std::min<int64_t>(idle.count(), UINT32_MAX)));
}

void PageReader::ReadStacks(Batcher& batcher) {
  const uint64_t request = page_->stacks_given.load();
  if (request == stacks_read_ || request != page_->stacks_wanted.load()) return;
  if (const std::optional<StackText> text = page_->stacks.Read()) {
    batcher.AddStacks(rank_, stacks_read_ = request, ParseStacks(text->view()));
  }
}

void PageReader::LearnExpertLayers() {
  const size_t count = std::min<size_t>(page_->num_expert_layers.load(), kMaxExpertLayers);
  while (expert_layers_.size() < count) {
    const ExpertLayer layer = page_->expert_layers[expert_layers_.size()];
    if (layer.num_counted < 0 || layer.num_counted > kMaxExpertsPerLayer) return;
    v1::ExpertLoad load;
    load.set_layer(Printable(layer.name.view()));
    load.set_num_experts(layer.num_experts);
    load.set_num_ranks(layer.num_ranks);
    load.set_first_expert(layer.first_expert);
    load.mutable_rows()->Resize(layer.num_counted, 0);
    const size_t end = expert_counters_.size() + layer.num_counters();
    if (!IsWellFormed(load) || end > kMaxExpertCounters) return;
    expert_counters_.resize(end);
    expert_layers_.push_back(std::move(load));
  }
}

void PageReader::ReadExpertLoads(Batcher& batcher) {
  if (const uint64_t lost = page_->num_lost_loads; lost != std::exchange(num_lost_loads_, lost)) {
    batcher.NoteLostExpertLoad();
  }
  LearnExpertLayers();
  size_t next = 0;
  for (v1::ExpertLoad& load : expert_layers_) {
    bool has_grown = false;
    const auto growth = [&] {
      const uint64_t total =
          std::atomic_ref(page_->expert_counters[next]).load(std::memory_order_relaxed);
      const uint64_t before = std::exchange(expert_counters_[next++], total);
      has_grown |= total > before;
      return total > before ? total - before : 0;
    };
    load.set_dropped(growth());
    for (uint64_t& rows : *load.mutable_rows()) rows = growth();
    if (has_grown) batcher.AddExpertLoad(load);
  }
}

std::string PageReader::SerializeLanes() const {
  return ReadLanes(*page_, names_).SerializeAsString();
}

void PageReader::Close(Batcher& batcher) {
  DropUpTo(std::max(page_->num_selected.load(), num_recorded_) - num_recorded_, batcher);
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
  constexpr size_t kRecentSteps = 15;
  constexpr uint64_t kLeastFirstStepNs = 50'000'000;
  page_->steps.Drain([&](const StepRecord& record) {
    status.set_finished_steps(ClampStep(record.step) + 1);
    if (record.has_loss != 0) status.set_loss(record.loss);
    if (record.step == ClampStep(record.step)) batcher.AddStep(rank_, record);
    // The first step is all of the set-up or none of it, so it only stands in until the second.
    if (status.step_ns() == 0) {
      status.set_step_ns(std::max(record.duration_ns, kLeastFirstStepNs));
      return;
    }
    recent_step_ns_.push_back(std::max<uint64_t>(record.duration_ns, 1));
    if (recent_step_ns_.size() > kRecentSteps) recent_step_ns_.pop_front();
  });
  if (recent_step_ns_.empty()) return;
  std::vector<uint64_t> sorted(recent_step_ns_.begin(), recent_step_ns_.end());
  std::ranges::sort(sorted);
  // The lower median, since guessing too fast a rate is the safe side.
  status.set_step_ns(sorted[(sorted.size() - 1) / 2]);
}

void PageReader::DropUpTo(uint64_t total, Batcher& batcher) {
  if (total > num_dropped_) batcher.AddDropped(rank_, total - std::exchange(num_dropped_, total));
}

}  // namespace muster::agent
