#pragma once

#include "worker/lib/ep/plan.h"

namespace muster::internal {

// Where each part of a token's record lies. The row comes first.
struct RecordLayout {
  static RecordLayout For(int64_t row_bytes, int64_t num_scales, int64_t num_weights,
                          int64_t num_destinations = 0);
  // No call on such tokens has a larger one.
  static RecordLayout Largest(const TokenShape& shape);

  int64_t scales_at;
  int64_t weights_at;
  int64_t destinations_at;
  int64_t bytes;
};

enum class Direction { kToExperts, kToTokens };
enum class Hop { kBetweenHosts, kInsideHost };

// One call's use of a plan's lanes. The caller fills the records of a hop, crosses it, and reads
// those that have arrived. A lane is one message, or lies in the reader's peer memory.
class Crossing {
 public:
  // Collective, as all else here is.
  static Result<Crossing> Open(const Operation& op, const GroupTransport& transport,
                               const PlanState& plan, Direction direction, int64_t record_bytes);

  // By the side that they have in a dispatch, whichever the direction is.
  const kernels::Wire& sent() const { return sent_; }
  const kernels::Wire& received() const { return received_; }

  // For a caller that runs it in a kernel of its own, before the first hop.
  kernels::StampLanes TakeFirstStamp();
  // Adds messages for any peers to the first hop.
  void TakeAlong(const Messages& messages) { along_ = messages; }
  // Does nothing if this rank has no such hop.
  Status Cross(Hop hop);

  // On the GPU, `outputs` become NaN unless all that has arrived belongs to this call.
  template <typename T>
  Result<T> Close(T outputs) {
    MUSTER_RETURN_IF_ERROR(Prove(OutputsOf(outputs)));
    return outputs;
  }

 private:
  Crossing(const Operation& op, const GroupTransport& transport, const PlanState& plan,
           Direction direction)
      : op_(&op), transport_(&transport), plan_(&plan), direction_(direction) {}

  bool Has(Hop hop) const;
  bool IsMapped(Hop hop) const { return hop == Hop::kInsideHost && transport_->peers() != nullptr; }
  Hop HopTo(int peer) const;
  kernels::StampLanes StampFor(Hop hop) const;
  std::vector<Transfer> MessagesOf(Hop hop, const std::vector<kernels::Lane>& lanes,
                                   const kernels::Wire& wire) const;
  Status Prove(const std::array<Tensor, 3>& outputs) const;

  const Operation* op_;
  const GroupTransport* transport_;
  const PlanState* plan_;
  Direction direction_;
  Buffer messages_;
  kernels::Wire sent_ = {};
  kernels::Wire received_ = {};
  Messages along_;
  bool is_stamped_ = false;
  bool has_crossed_ = false;
  kernels::CheckLanes unchecked_ = {};  // The latest hop's messages.
};

}  // namespace muster::internal
