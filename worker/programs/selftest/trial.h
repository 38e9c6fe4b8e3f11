// Runs a problem through libmuster, forward and backward, and compares it with the reference.
#pragma once

#include <optional>

#include "worker/programs/selftest/reference.h"
#include "worker/programs/selftest/workbench.h"

namespace muster::selftest {

// A problem with made-up expert weights, outputs and gradients. Their empty rows and unused slots
// hold NaN, which shows if anything reads them. A problem with spare experts needs its `loans`.
struct Trial {
  struct Weight {
    WeightShape shape;
    PerRank values;  // [local experts, N], or for a gradient [spare experts, N].
  };

  Trial(Problem given, std::mt19937& random, const Loans& loans = {});
  Trial(const Trial&) = delete;

  const Problem problem;
  const Reference reference;
  PerRank outputs;        // [S, H]
  PerRank d_combined;     // [T, H]
  PerRank d_rows;         // [S, H]
  PerRank d_row_weights;  // [S]
  std::vector<Weight> own;
  std::vector<Weight> d_borrowed;  // Of those whose type has gradients.
};

// One rank's part in a trial. The calls only queue work, so they can be captured in a graph.
class Attempt {
 public:
  Attempt(const Trial& trial, Workbench& bench, const Group& group, ExpertParallel experts);

  Attempt& Dispatch();
  Attempt& Borrow();  // Unless the dispatch has, or there is nothing to borrow.
  Attempt& Combine();
  Attempt& Backward();
  Attempt& Replay();  // With other tokens than the plan was made for.
  Attempt& All() { return Dispatch().Borrow().Combine().Backward().Replay(); }

  // Complains to the workbench of each wrong result of the calls so far.
  void Check() const;
  // Puts another trial's inputs, which have the same shapes, in the same buffers.
  void Reload(const Trial& trial);

 private:
  std::vector<Tensor> Upload(const std::vector<Trial::Weight>& weights) const;
  ExpertWeights ToLend() const;
  void ExpectRows(std::string_view name, const Tensor& got, const Floats& wanted,
                  float tolerance = 0) const;
  void CheckPlan(const Plan& plan) const;
  void CheckDispatched(std::string_view name, const Dispatched& got, const PerRank& tokens) const;
  void CheckBorrowed(std::string_view name, const std::vector<Tensor>& got) const;
  void CheckBackward() const;
  void CheckReturnedToOwner() const;

  const Trial* trial_;
  Workbench& bench_;
  int rank_;
  std::vector<int> hosts_;
  ExpertParallel experts_;
  Tensor tokens_, ids_, weights_, outputs_, d_combined_, d_rows_, d_row_weights_;
  std::vector<Tensor> own_, d_borrowed_;

  Dispatched sent_;
  std::optional<Dispatched> replayed_;
  std::optional<std::vector<Tensor>> borrowed_;
  bool has_combined_ = false;
  Tensor combined_, summed_;
  bool has_gradients_ = false;
  CombineGradients of_combined_, of_summed_;
  DispatchGradients returned_;
  std::vector<Tensor> d_own_;
};

// Makes a layer for the trial, and checks all of its calls. Collective.
void CheckTrial(const Trial& trial, Workbench& bench, const Group& group);

}  // namespace muster::selftest
