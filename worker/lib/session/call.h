// What a collective call is, and how two members' calls are held against each other.
#pragma once

#include <deque>
#include <optional>

#include <muster/expert_parallel.h>
#include <muster/loss.h>

#include "common/deadline.h"
#include "kernels/dispatch/counts.h"
#include "worker/ipc/page.h"

namespace muster::internal {

std::string DescribeShape(const TokenShape& shape);
// "weights of 4096 bf16, 16 fp32 for each expert".
std::string DescribeWeights(const kernels::WeightShapes& shapes);

// All that the members must agree on, but for the call's place among the group's.
struct Call {
  enum class Kind : int32_t {
    kNewLayer,
    kDispatch,
    kCombine,
    kDispatchBackward,
    kCombineBackward,
    kBorrow,
    kBorrowBackward,
    kLoss,
    kNewAccumulator,
    kAccumulatedLoss,
    kAllReduce,
  };

  Kind kind = {};
  uint64_t layer = 0;   // Counts the group's layers from 1.
  Name name = {};       // The layer's, which may differ between members.
  uint64_t origin = 0;  // The place of the call that made its plan or its accumulator.
  TokenShape shape;     // Of a static dispatch, which sizes its messages before it hears of others.
  GradReduction grad_reduction = {};
  int64_t count = 0;  // Of an all-reduce.
  kernels::WeightShapes lent = {};
};

// What one member has done at one place.
struct CallRecord {
  using Problem = FixedText<160>;
  enum class Outcome : int32_t {
    kMade,
    kRefused,
    kPutOff,  // Refused, but it may be tried again, so its place is still open.
  };

  // Equal for two records only if they are of the same call. Never 0.
  uint64_t Digest() const;
  // "rank 3 calls ep_combine of layer 2 (moe), on the plan of call 7".
  std::string Describe() const;

  uint64_t place = 0;  // Counts the group's calls from 1.
  int32_t job_rank = 0;
  Outcome outcome = {};
  Call call;             // If it was made.
  Problem problem = {};  // Why it was refused. For one that was made, why it was put off.
};

// Why a group cannot go on, as every member is to hear it.
struct Finding {
  using Text = MismatchNote::Text;

  static Finding Of(std::string_view group, CallRecord one, CallRecord other);

  uint64_t place = 0;  // Of two calls that were made and differ. 0 for any other cause.
  Text text = {};
};

// Compares one member's calls with those of the member before it. If every member does so, any
// disagreement in the group is found. It owns no clock.
class CallComparison {
 public:
  // How long a call that was put off may be tried again, while others wait in it.
  static constexpr std::chrono::seconds kRetryPatience{5};

  explicit CallComparison(std::string group) : group_(std::move(group)) {}

  void AddOwn(const CallRecord& record);
  void AddOthers(const CallRecord& record, Clock::time_point now);
  std::optional<Finding> Compare(Clock::time_point now, bool has_other_left);

 private:
  std::string group_;
  // What the other side has yet to match. Both start at the same place.
  std::deque<CallRecord> own_;
  std::deque<CallRecord> others_;
  std::optional<CallRecord> put_off_;  // The other member's latest, if it was put off.
  Clock::time_point put_off_at_;
  bool has_given_up_ = false;
};

}  // namespace muster::internal
