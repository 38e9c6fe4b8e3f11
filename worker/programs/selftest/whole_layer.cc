#include "worker/programs/selftest/whole_layer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <iomanip>

#include "common/must.h"
#include "common/text.h"

namespace muster::selftest {
namespace {

// One of an expert's weights, with a row for each of a rank's blocks.
struct Parameter {
  const char* name;
  WeightShape shape;
  Floats values;
  std::vector<double> gradients;
};

class WholeLayer {
 public:
  WholeLayer(const Problem& problem, Workbench& bench, const Group& group)
      : problem_(problem),
        bench_(bench),
        rank_(group.rank()),
        hidden_(problem.hidden),
        random_(rank_),
        experts_(Must(ExpertParallel::Create(group, problem.Options()))),
        parameters_{{{"gains", {DType::kBFloat16, problem.hidden}},
                     {"biases", {DType::kFloat16, problem.hidden}},
                     {"scales", {kFloat, 1}}}} {}

  std::vector<LayerResult> Run() {
    Dispatch();
    const Tensor outputs = UploadRows(Forward());
    Keep("the output", Must(experts_.Combine(outputs, sent_.plan, sent_.weights, bench_.call)));

    const CombineGradients d_outputs = Must(
        experts_.CombineBackward(RandomTokens(), outputs, sent_.plan, sent_.weights, bench_.call));
    const Tensor d_rows = UploadRows(Backward(bench_.Read(d_outputs.rows)));
    const DispatchGradients d_inputs =
        Must(experts_.DispatchBackward(d_rows, sent_.plan, d_outputs.weights, bench_.call));
    Keep("the gradient of the tokens", d_inputs.tokens);
    Keep("the gradient of the slots' weights", d_inputs.weights);
    KeepGradientsOfExperts();
    return std::move(results_);
  }

 private:
  bool is_balanced() const { return problem_.spare_experts > 0; }
  void Keep(const char* name, const Tensor& tensor) {
    results_.push_back({name, tensor.dtype, bench_.Read(tensor)});
  }
  Tensor UploadRows(const Floats& values) const {
    return bench_.Upload(values, problem_.dtype, problem_.hidden, problem_.offset);
  }
  Tensor RandomTokens() {
    return UploadRows(Random(problem_.tokens[rank_].size(), problem_.dtype));
  }

  // From 1/4 to 1.
  Floats Random(size_t count, DType dtype) {
    Floats values(count);
    for (float& value : values) {
      value = RoundTo(dtype, static_cast<float>(1024 + random_() % 3072) / 4096);
    }
    return values;
  }

  void Dispatch() {
    std::vector<Tensor> own;
    own.reserve(parameters_.size());
    for (auto& [name, shape, values, gradients] : parameters_) {
      values = Random(size_t{1} * problem_.experts_per_rank() * shape.cols, shape.dtype);
      own.push_back(bench_.Upload(values, shape.dtype, shape.cols, problem_.offset));
    }
    const ExpertWeights lend(own.begin(), own.end());
    const bool at_once = is_balanced() && problem_.lends_in_dispatch;
    sent_ = Must(experts_.Dispatch(
        RandomTokens(), bench_.Upload(problem_.ids[rank_], problem_.id_dtype, problem_.top_k),
        bench_.Upload(problem_.weights[rank_], kFloat, problem_.top_k), bench_.call,
        at_once ? lend : ExpertWeights()));
    if (is_balanced() && !at_once) {
      sent_.borrowed = Must(experts_.Borrow(lend, sent_.plan, bench_.call));
    }
    for (size_t i = 0; is_balanced() && i < parameters_.size(); ++i) {
      std::ranges::copy(bench_.Read(sent_.borrowed.at(i)),
                        std::back_inserter(parameters_[i].values));
    }

    rows_ = bench_.Read(sent_.rows);
    if (!problem_.fp8) return;
    const Floats scales = bench_.Read(sent_.scales);
    for (size_t i = 0; i < rows_.size(); ++i) {
      rows_[i] *= scales.at(i / hidden_ * sent_.scales.cols + i % hidden_ / kScaleBlock);
    }
  }

  // Maps each element of the rows. `map` gets its index, its block, and its index in the gains.
  Floats MapRows(const std::function<float(size_t, size_t, size_t)>& map) const {
    Floats mapped;
    const std::vector<int64_t>& counts = sent_.plan.rows_per_expert();
    for (size_t block = 0; block < counts.size(); ++block) {
      for (size_t i = 0; i < counts[block] * hidden_; ++i) {
        mapped.push_back(map(mapped.size(), block, block * hidden_ + i % hidden_));
      }
    }
    return mapped;
  }

  Floats Forward() const {
    const Parameter& gains = parameters_[0];
    const Parameter& biases = parameters_[1];
    const Parameter& scales = parameters_[2];
    return MapRows([&](size_t i, size_t block, size_t at) {
      return scales.values.at(block) * gains.values.at(at) * rows_.at(i) + biases.values.at(at);
    });
  }

  Floats Backward(const Floats& d_outputs) {
    for (Parameter& each : parameters_) each.gradients.resize(each.values.size());
    Parameter& gains = parameters_[0];
    Parameter& biases = parameters_[1];
    Parameter& scales = parameters_[2];
    return MapRows([&](size_t i, size_t block, size_t at) {
      gains.gradients[at] += d_outputs.at(i) * scales.values[block] * rows_[i];
      biases.gradients[at] += d_outputs[i];
      scales.gradients[block] += d_outputs[i] * gains.values[at] * rows_[i];
      return d_outputs[i] * scales.values[block] * gains.values[at];
    });
  }

  void KeepGradientsOfExperts() {
    const size_t first = results_.size();
    std::vector<Tensor> d_borrowed;
    for (const auto& [name, shape, values, gradients] : parameters_) {
      const auto spare = gradients.begin() + int64_t{problem_.experts_per_rank()} * shape.cols;
      results_.push_back({StrCat("the gradient of the experts' ", name), shape.dtype,
                          Floats(gradients.begin(), spare)});
      d_borrowed.push_back(bench_.Upload(Floats(spare, gradients.end()), shape.dtype, shape.cols));
    }
    if (!is_balanced()) return;
    if (sent_.plan.experts().at(problem_.experts_per_rank()) < 0) {  // It has borrowed nothing.
      for (Tensor& unused : d_borrowed) unused = {nullptr, unused.dtype, 0, unused.cols};
    }
    const std::vector<Tensor> returned = Must(
        experts_.BorrowBackward({d_borrowed.begin(), d_borrowed.end()}, sent_.plan, bench_.call));
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const Floats terms = bench_.Read(returned.at(i));
      for (size_t at = 0; at < terms.size(); ++at) results_[first + i].values.at(at) += terms[at];
    }
  }

  const Problem& problem_;
  Workbench& bench_;
  const int rank_;
  const size_t hidden_;
  std::mt19937 random_;
  const ExpertParallel experts_;
  std::array<Parameter, 3> parameters_;
  Dispatched sent_;
  Floats rows_;
  std::vector<LayerResult> results_;
};

// Either layer rounds a result up to three times, on its way from rank to relay to rank. In fp32
// each addition rounds too.
float RelativeTolerance(DType dtype) {
  if (dtype == DType::kBFloat16) return 7 * 0x1p-8F;
  return dtype == DType::kFloat16 ? 7 * 0x1p-11F : 0x1p-17F;
}

void ExpectWithinRounding(Workbench& bench, const LayerResult& got, const LayerResult& wanted) {
  if (got.dtype != wanted.dtype || got.values.size() != wanted.values.size()) {
    return bench.Complain(StrCat("with balancing, ", got.name, " has another type or size"));
  }
  for (size_t i = 0; i < got.values.size(); ++i) {
    const float tolerance = RelativeTolerance(wanted.dtype) * wanted.values[i];
    if (std::abs(got.values[i] - wanted.values[i]) <= tolerance) continue;  // False for a NaN.
    return bench.Complain(StrCat(got.name, " at [", i, "] is ", std::setprecision(9), got.values[i],
                                 " with balancing, and ", wanted.values[i], " without"));
  }
}

}  // namespace

std::vector<LayerResult> RunWholeLayer(const Problem& problem, Workbench& bench,
                                       const Group& group) {
  return WholeLayer(problem, bench, group).Run();
}

void CheckWholeLayer(const Problem& problem, Workbench& bench, const Group& group) {
  Problem unbalanced = problem;
  unbalanced.spare_experts = 0;
  const std::vector<LayerResult> wanted = RunWholeLayer(unbalanced, bench, group);
  const std::vector<LayerResult> got = RunWholeLayer(problem, bench, group);
  for (size_t i = 0; i < got.size(); ++i) ExpectWithinRounding(bench, got[i], wanted[i]);
}

}  // namespace muster::selftest
