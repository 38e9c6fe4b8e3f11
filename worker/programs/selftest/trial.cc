#include "worker/programs/selftest/trial.h"

#include <cmath>

#include "common/must.h"
#include "common/text.h"

// Makes a call of the layer's, at once or by way of its Start form.
#define MUSTER_CALL(method, ...)                                            \
  Must(trial_->problem.overlap ? experts_.Start##method(__VA_ARGS__).Wait() \
                               : experts_.method(__VA_ARGS__))

namespace muster::selftest {
namespace {

Floats AsFloats(const std::vector<int64_t>& counts) { return {counts.begin(), counts.end()}; }

ExpertWeights ViewsOf(const std::vector<Tensor>& tensors) {
  return {tensors.begin(), tensors.end()};
}

// With a row for each of a rank's `num_blocks` blocks from `first_block` on.
Trial::Weight RandomWeight(const Trial& trial, WeightShape shape, int first_block, int num_blocks,
                           std::mt19937& random) {
  Trial::Weight weight = {shape, PerRank(trial.problem.num_ranks())};
  for (int rank = 0; rank < trial.problem.num_ranks(); ++rank) {
    Floats& values = weight.values[rank];
    values = RandomElements(random, size_t{1} * num_blocks * shape.cols, shape.dtype);
    for (size_t i = 0; i < values.size(); ++i) {
      if (trial.reference.Experts(rank)[first_block + i / shape.cols] < 0) values[i] = NAN;
    }
  }
  return weight;
}

}  // namespace

Trial::Trial(Problem given, std::mt19937& random, const Loans& loans)
    : problem(std::move(given)), reference(problem, loans) {
  const auto random_rows = [&](int rank, int cols, DType dtype) {
    Floats values = RandomValues(random, reference.NumRows(rank) * cols, dtype);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (reference.IsEmpty(rank, i / cols)) values[i] = NAN;
    }
    return values;
  };
  for (int rank = 0; rank < problem.num_ranks(); ++rank) {
    outputs.push_back(random_rows(rank, problem.hidden, problem.dtype));
    d_rows.push_back(random_rows(rank, problem.hidden, problem.dtype));
    d_row_weights.push_back(random_rows(rank, 1, kFloat));
    d_combined.push_back(RandomValues(random, problem.tokens[rank].size(), problem.dtype));
  }
  const int share = problem.experts_per_rank();
  for (const WeightShape shape : problem.expert_weights) {
    own.push_back(RandomWeight(*this, shape, 0, share, random));
    if (!IsFloat(shape.dtype)) continue;
    d_borrowed.push_back(RandomWeight(*this, shape, share, problem.spare_experts, random));
  }
}

Attempt::Attempt(const Trial& trial, Workbench& bench, const Group& group, ExpertParallel experts)
    : trial_(&trial),
      bench_(bench),
      rank_(group.rank()),
      hosts_(group.hosts()),
      experts_(std::move(experts)) {
  const Problem& problem = trial.problem;
  const auto rows = [&](const PerRank& values) {
    return bench.Upload(values[rank_], problem.dtype, problem.hidden, problem.offset);
  };
  tokens_ = rows(problem.tokens);
  ids_ = bench.Upload(problem.ids[rank_], problem.id_dtype, problem.top_k, problem.offset);
  weights_ = bench.Upload(problem.weights[rank_], kFloat, problem.top_k, problem.offset);
  outputs_ = rows(trial.outputs);
  d_combined_ = rows(trial.d_combined);
  d_rows_ = rows(trial.d_rows);
  d_row_weights_ = bench.Upload(trial.d_row_weights[rank_], kFloat, 1, problem.offset);
  own_ = Upload(trial.own);
  d_borrowed_ = Upload(trial.d_borrowed);
}

std::vector<Tensor> Attempt::Upload(const std::vector<Trial::Weight>& weights) const {
  std::vector<Tensor> tensors;
  tensors.reserve(weights.size());
  for (const auto& [shape, values] : weights) {
    tensors.push_back(
        bench_.Upload(values[rank_], shape.dtype, shape.cols, trial_->problem.offset));
  }
  return tensors;
}

ExpertWeights Attempt::ToLend() const {
  return trial_->problem.lends_in_dispatch ? ViewsOf(own_) : ExpertWeights();
}

void Attempt::Reload(const Trial& trial) {
  trial_ = &trial;
  bench_.Overwrite(tokens_, trial.problem.tokens[rank_]);
  bench_.Overwrite(ids_, trial.problem.ids[rank_]);
  bench_.Overwrite(weights_, trial.problem.weights[rank_]);
  bench_.Overwrite(outputs_, trial.outputs[rank_]);
  bench_.Overwrite(d_combined_, trial.d_combined[rank_]);
  bench_.Overwrite(d_rows_, trial.d_rows[rank_]);
  bench_.Overwrite(d_row_weights_, trial.d_row_weights[rank_]);
}

Attempt& Attempt::Dispatch() {
  sent_ = MUSTER_CALL(Dispatch, tokens_, ids_, weights_, bench_.call, ToLend());
  return *this;
}

Attempt& Attempt::Borrow() {
  if (own_.empty() || trial_->problem.lends_in_dispatch) return *this;
  borrowed_ = MUSTER_CALL(Borrow, ViewsOf(own_), sent_.plan, bench_.call);
  return *this;
}

Attempt& Attempt::Combine() {
  combined_ = MUSTER_CALL(Combine, outputs_, sent_.plan, sent_.weights, bench_.call);
  summed_ = MUSTER_CALL(Combine, outputs_, sent_.plan, {}, bench_.call);
  has_combined_ = true;
  return *this;
}

Attempt& Attempt::Backward() {
  of_combined_ =
      MUSTER_CALL(CombineBackward, d_combined_, outputs_, sent_.plan, sent_.weights, bench_.call);
  of_summed_ = MUSTER_CALL(CombineBackward, d_combined_, {}, sent_.plan, {}, bench_.call);
  returned_ = MUSTER_CALL(DispatchBackward, d_rows_, sent_.plan, d_row_weights_, bench_.call);
  if (!d_borrowed_.empty()) {
    d_own_ = MUSTER_CALL(BorrowBackward, ViewsOf(d_borrowed_), sent_.plan, bench_.call);
  }
  has_gradients_ = true;
  return *this;
}

Attempt& Attempt::Replay() {
  replayed_ = MUSTER_CALL(Dispatch, d_combined_, sent_.plan, weights_, bench_.call, ToLend());
  return *this;
}

void Attempt::Check() const {
  const Problem& problem = trial_->problem;
  CheckPlan(sent_.plan);
  CheckDispatched("dispatch", sent_, problem.tokens);
  if (replayed_) CheckDispatched("a replayed dispatch", *replayed_, trial_->d_combined);
  if (borrowed_) CheckBorrowed("borrow", *borrowed_);
  if (has_combined_) {
    const Reference& reference = trial_->reference;
    ExpectRows("combine", combined_,
               reference.Reduce(rank_, trial_->outputs, /*weighted=*/true, hosts_),
               problem.sum_tolerance);
    ExpectRows("an unweighted combine", summed_,
               reference.Reduce(rank_, trial_->outputs, /*weighted=*/false, hosts_),
               problem.sum_tolerance);
  }
  if (has_gradients_) CheckBackward();
}

void Attempt::CheckPlan(const Plan& plan) const {
  const bool is_static = trial_->problem.capacity > 0;
  const std::vector<int64_t>& counts = trial_->reference.RowsPerExpert(rank_);
  bench_.Expect("the rows per expert", plan.device_rows_per_expert(), DType::kInt64, 1,
                AsFloats(counts));
  if (plan.rows_per_expert() != (is_static ? std::vector<int64_t>() : counts)) {
    bench_.Complain("the rows per expert on the host are wrong");
  }
  if (plan.experts() != trial_->reference.Experts(rank_)) {
    bench_.Complain("the experts of the plan's blocks are wrong");
  }
  if (plan.lent() != trial_->reference.Lent(rank_)) {
    bench_.Complain("the plan's list of lent experts is wrong");
  }
  if (plan.num_loans() != trial_->reference.num_loans()) {
    bench_.Complain(StrCat("the plan counts ", Plural(plan.num_loans(), "loan"), ", not ",
                           trial_->reference.num_loans()));
  }
  if (is_static) {
    bench_.Expect("the count of drops", plan.num_dropped(), DType::kInt64, 1,
                  AsFloats(trial_->reference.NumDropped(rank_)));
  }
}

void Attempt::CheckDispatched(std::string_view name, const Dispatched& got,
                              const PerRank& tokens) const {
  const Problem& problem = trial_->problem;
  const Reference& reference = trial_->reference;
  bench_.Expect(StrCat("the weights of ", name), got.weights, kFloat, 1,
                reference.SlotsToRows(rank_, problem.weights));
  if (problem.lends_in_dispatch || !got.borrowed.empty()) CheckBorrowed(name, got.borrowed);
  if (!problem.fp8) {
    return ExpectRows(name, got.rows, reference.Expand(rank_, tokens, problem.hidden));
  }
  const Reference::Quantized quantized = reference.Quantize(tokens);
  const int num_blocks = (problem.hidden + kScaleBlock - 1) / kScaleBlock;
  bench_.Expect(name, got.rows, DType::kFloat8E4M3, problem.hidden,
                reference.Expand(rank_, quantized.values, problem.hidden));
  bench_.Expect(StrCat("the scales of ", name), got.scales, kFloat, num_blocks,
                reference.Expand(rank_, quantized.scales, num_blocks));
}

void Attempt::CheckBorrowed(std::string_view name, const std::vector<Tensor>& got) const {
  if (got.size() != own_.size()) {
    return bench_.Complain(StrCat(name, " lent ", got.size(), " weights, not ", own_.size()));
  }
  for (size_t i = 0; i < got.size(); ++i) {
    const auto& [shape, values] = trial_->own[i];
    bench_.Expect(StrCat("borrowed weight ", i, " of ", name), got[i], shape.dtype, shape.cols,
                  trial_->reference.Borrow(rank_, values, shape.cols));
  }
}

void Attempt::CheckBackward() const {
  const Problem& problem = trial_->problem;
  const Reference& reference = trial_->reference;
  const Floats row_weights = reference.SlotsToRows(rank_, problem.weights);
  ExpectRows("combine's backward", of_combined_.rows,
             reference.Expand(rank_, trial_->d_combined, problem.hidden, &row_weights));
  bench_.Expect("the weights of combine's backward", of_combined_.weights, kFloat, 1,
                reference.Dot(rank_, trial_->outputs, trial_->d_combined), 1e-4F);
  ExpectRows("an unweighted combine's backward", of_summed_.rows,
             reference.Expand(rank_, trial_->d_combined, problem.hidden));
  bench_.Expect("the weights of an unweighted combine's backward", of_summed_.weights, kFloat, 1,
                {});
  ExpectRows("dispatch's backward", returned_.tokens,
             reference.Reduce(rank_, trial_->d_rows, /*weighted=*/false, hosts_),
             problem.sum_tolerance);
  bench_.Expect("the weights of dispatch's backward", returned_.weights, kFloat, problem.top_k,
                reference.RowsToSlots(rank_, trial_->d_row_weights));
  CheckReturnedToOwner();
}

void Attempt::CheckReturnedToOwner() const {
  if (d_own_.size() != d_borrowed_.size()) {
    return bench_.Complain(
        StrCat("borrow's backward gave ", d_own_.size(), " gradients, not ", d_borrowed_.size()));
  }
  for (size_t i = 0; i < d_own_.size(); ++i) {
    const auto& [shape, values] = trial_->d_borrowed[i];
    bench_.Expect(StrCat("gradient ", i, " of borrow's backward"), d_own_[i], shape.dtype,
                  shape.cols, trial_->reference.Return(rank_, values, shape));
  }
}

void Attempt::ExpectRows(std::string_view name, const Tensor& got, const Floats& wanted,
                         float tolerance) const {
  bench_.Expect(name, got, trial_->problem.dtype, trial_->problem.hidden, wanted, tolerance);
}

void CheckTrial(const Trial& trial, Workbench& bench, const Group& group) {
  Attempt(trial, bench, group, Must(ExpertParallel::Create(group, trial.problem.Options())))
      .All()
      .Check();
}

}  // namespace muster::selftest
