#pragma once

#include <functional>
#include <map>
#include <set>

#include "control/measurements.h"
#include "muster/record/record.pb.h"
#include "server/storage/records.h"

namespace muster::server {

// The calls that are summed together.
struct TimingCell {
  TimingCell(int rank, const v1::Op& op, uint64_t size_class)
      : rank(rank),
        op(op.name()),
        label(op.label()),
        group(op.group()),
        group_size(op.group_size()),
        size_class(size_class),
        clock(op.clock()) {}
  auto operator<=>(const TimingCell&) const = default;

  int rank;
  std::string op;
  std::string label;
  std::string group;
  int group_size;
  uint64_t size_class;
  v1::TimeSource clock;
};

// All timings as sums, and the latest ones singly too, so that a range of steps can be asked for.
class TimingStore {
 public:
  using Visitor = std::function<void(const TimingCell&, const TimingSum&)>;
  static constexpr int64_t kMaxSingleTimings = 1'000'000;

  absl::Status Load(const Records& records);
  void Save(Changes& changes);

  void Add(const v1::Batch& batch);
  void Clear();

  void ForEachSum(const Visitor& visit) const;
  // The single timings of steps in [begin, end), summed by cell.
  void ForEachInSteps(int64_t begin, int64_t end, const Visitor& visit) const;
  const record::TimingTotals& totals() const { return totals_; }

 private:
  void AddChunk(int64_t number, record::TimingChunk chunk);
  void EvictOldChunks();
  void MarkIncompleteBelow(int64_t step);

  std::map<TimingCell, TimingSum> sums_;
  std::map<int64_t, record::TimingChunk> chunks_;  // By order of arrival.
  int64_t num_single_timings_ = 0;
  record::TimingTotals totals_;

  std::set<TimingCell> unsaved_sums_;
  bool totals_unsaved_ = false;
  Changes unsaved_;
};

}  // namespace muster::server
