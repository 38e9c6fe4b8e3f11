#pragma once

#include "worker/lib/ep/plan.h"

namespace muster::internal {

// Checks the argument of a borrow, or of its backward pass.
Status CheckOwnWeights(std::string_view name, const ExpertWeights& own, int32_t num_local_experts);
Status CheckLentGradients(const ExpertWeights& gradients, const Lending& lending, int32_t rank);

kernels::WeightShapes ShapesOf(const ExpertWeights& weights);

// Carries a plan's lent weights to their borrowers, or their gradients home.
//
// Weights are few and large, so each goes straight from its tensor to its place, through the
// communicator. Peer memory would add two copies, and room for them in every lane.
class WeightExchange {
 public:
  static Result<WeightExchange> Out(const Operation& op, const Lending& lending,
                                    const ExpertWeights& own);
  static Result<WeightExchange> Home(const Operation& op, const Lending& lending,
                                     const ExpertWeights& gradients);

  // The caller exchanges these, alone or together with its own.
  const Messages& messages() const { return messages_; }
  uint64_t bytes_sent() const { return bytes_sent_; }

  // Follows that. On the GPU, the results are NaN unless all that has arrived belongs to this call.
  Result<std::vector<Tensor>> Close();

 private:
  // A loan that this rank has a part in: the other rank, and the row of the tensors here.
  struct End {
    int peer;
    int64_t row;
  };

  explicit WeightExchange(const Operation& op) : op_(&op) {}

  std::vector<End> BorrowersEnds(const Lending& lending) const;
  Status List(const ExpertWeights& from, std::span<const End> sent, std::span<const End> received);
  Status AddUpReturns();

  const Operation* op_;
  const Lending* returning_ = nullptr;  // Only on the way home.
  Messages messages_;
  uint64_t bytes_sent_ = 0;
  std::vector<Tensor> arrivals_;
  Array<kernels::CallMark> marks_;
  int64_t num_marks_ = 0;
};

}  // namespace muster::internal
