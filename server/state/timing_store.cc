#include "server/state/timing_store.h"

namespace muster::server {
namespace {

constexpr char kSumKind[] = "timing_sum";
constexpr char kChunkKind[] = "timing_chunk";
constexpr char kTotalsKind[] = "timing_totals";

// A message with only the fields that say which cell it is.
v1::TimingSum Identify(const TimingCell& cell) {
  v1::TimingSum proto;
  proto.set_rank(cell.rank);
  proto.mutable_op()->set_name(cell.op);
  proto.mutable_op()->set_label(cell.label);
  proto.mutable_op()->set_group(cell.group);
  proto.mutable_op()->set_group_size(cell.group_size);
  proto.mutable_op()->set_clock(cell.clock);
  proto.set_size_class(cell.size_class);
  return proto;
}

// Names are printable, so a tab cannot be part of one.
std::string KeyOf(const TimingCell& cell) {
  return StrCat(cell.rank, "\t", cell.op, "\t", cell.label, "\t", cell.group, "\t", cell.group_size,
                "\t", cell.size_class,
                cell.clock != v1::TIME_SOURCE_UNSPECIFIED ? StrCat("\t", cell.clock) : "");
}

// A series' names take about as much memory as this many timings.
int64_t WeightOf(const v1::TimingSeries& series) { return 16 + series.steps_size(); }

}  // namespace

absl::Status TimingStore::Load(const Records& records) {
  MUSTER_RETURN_IF_ERROR(records.Read(kTotalsKind, totals_));
  MUSTER_RETURN_IF_ERROR(
      records.ForEach<v1::TimingSum>(kSumKind, [&](const std::string&, const v1::TimingSum& sum) {
        sums_[{sum.rank(), sum.op(), sum.size_class()}] = TimingSum::From(sum);
      }));
  return records.ForEach<record::TimingChunk>(
      kChunkKind, [&](const std::string& key, record::TimingChunk chunk) {
        AddChunk(ParseInt(key).value_or(0), std::move(chunk));
      });
}

void TimingStore::Save(Changes& changes) {
  changes.Append(std::exchange(unsaved_, {}));
  for (const TimingCell& cell : std::exchange(unsaved_sums_, {})) {
    v1::TimingSum proto = Identify(cell);
    sums_.at(cell).CopyTo(proto);
    changes.Put(kSumKind, KeyOf(cell), proto);
  }
  if (std::exchange(totals_unsaved_, false)) changes.Put(kTotalsKind, "", totals_);
}

void TimingStore::Add(const v1::Batch& batch) {
  for (const v1::TimingSum& sum : batch.sums()) {
    const TimingCell cell(sum.rank(), sum.op(), sum.size_class());
    sums_[cell].Merge(TimingSum::From(sum));
    unsaved_sums_.insert(cell);
  }
  for (const auto& [rank, count] : batch.dropped()) {
    (*totals_.mutable_dropped())[rank] += count;
    totals_unsaved_ = true;
  }
  MarkIncompleteBelow(batch.series_complete_from_step());
  if (batch.series().empty()) return;

  record::TimingChunk chunk;
  *chunk.mutable_series() = batch.series();
  const int64_t number = chunks_.empty() ? 0 : chunks_.rbegin()->first + 1;
  unsaved_.Put(kChunkKind, std::to_string(number), chunk);
  AddChunk(number, std::move(chunk));
  EvictOldChunks();
}

void TimingStore::Clear() {
  *this = {};
  for (const char* kind : {kSumKind, kChunkKind, kTotalsKind}) unsaved_.EraseAll(kind);
}

void TimingStore::ForEachSum(const Visitor& visit) const {
  for (const auto& [cell, sum] : sums_) visit(cell, sum);
}

void TimingStore::ForEachInSteps(int64_t begin, int64_t end, const Visitor& visit) const {
  for (const auto& [number, chunk] : chunks_) {
    for (const v1::TimingSeries& series : chunk.series()) {
      std::map<uint64_t, TimingSum> by_size;
      for (int i = 0; i < series.steps_size(); ++i) {
        if (series.steps(i) < begin || series.steps(i) >= end) continue;
        by_size[SizeClassOf(series.bytes(i))].Add(series.bytes(i), series.durations_ns(i));
      }
      for (const auto& [size_class, sum] : by_size) {
        visit({series.rank(), series.op(), size_class}, sum);
      }
    }
  }
}

void TimingStore::AddChunk(int64_t number, record::TimingChunk chunk) {
  for (const v1::TimingSeries& series : chunk.series()) num_single_timings_ += WeightOf(series);
  chunks_[number] = std::move(chunk);
}

void TimingStore::EvictOldChunks() {
  while (num_single_timings_ > kMaxSingleTimings) {
    const auto oldest = chunks_.extract(chunks_.begin());
    unsaved_.Erase(kChunkKind, std::to_string(oldest.key()));
    for (const v1::TimingSeries& series : oldest.mapped().series()) {
      num_single_timings_ -= WeightOf(series);
      for (const int64_t step : series.steps()) {
        MarkIncompleteBelow(std::min(step, INT64_MAX - 1) + 1);
      }
    }
  }
}

void TimingStore::MarkIncompleteBelow(int64_t step) {
  if (step <= totals_.series_complete_from_step()) return;
  totals_.set_series_complete_from_step(step);
  totals_unsaved_ = true;
}

}  // namespace muster::server
