// Made-up inputs for a dispatch, on every rank of a group.
#pragma once

#include <random>
#include <vector>

#include <muster/expert_parallel.h>

namespace muster::selftest {

using Floats = std::vector<float>;
using PerRank = std::vector<Floats>;

enum class Skew { kNone, kHalfSkipped, kOneExpert, kFirstRank, kAllSkipped, kSomeBad };

// One of the weights that each expert has.
struct WeightShape {
  DType dtype;
  int cols;
};

struct Problem {
  int num_ranks() const { return static_cast<int>(ids.size()); }
  int experts_per_rank() const { return num_experts / num_ranks(); }
  // Gives each rank its count of tokens. For engine nccl_ep, no token repeats an id.
  void AddTokens(const std::vector<int>& counts, Skew skew, std::mt19937& random);
  // Static mode drops what does not fit.
  ExpertParallelOptions Options() const;

  int num_experts = 1;
  int top_k = 1;
  int hidden = 1;
  int alignment = 1;
  DType dtype = DType::kFloat32;
  DType id_dtype = DType::kInt32;
  int offset = 0;  // In elements, from an aligned address.
  int max_tokens = 0;
  int capacity = 0;
  bool fp8 = false;
  bool overlap = false;
  Engine engine = Engine::kMuster;
  int pair_capacity = 0;
  Transport transport = Transport::kAuto;
  float sum_tolerance = 0;  // For a combine's results. All else but dot products must be exact.

  int spare_experts = 0;
  LoanCost loan_cost;
  std::vector<WeightShape> expert_weights;  // What is borrowed.
  bool lends_in_dispatch = false;           // Otherwise Borrow is a call of its own.

  PerRank ids;     // [T, K]
  PerRank tokens;  // [T, H]
  PerRank weights;
};

float RoundTo(DType dtype, float value);

// Values of 12 bits and weights of 8, so that every product is exact in fp32 and it makes no
// difference whether a device fuses it with the addition. Their sums do round.
Floats RandomValues(std::mt19937& random, size_t count, DType dtype);
Floats RandomWeights(std::mt19937& random, size_t count);
// Values of any type but bool, with up to 24 bits. They are for copying and adding.
Floats RandomElements(std::mt19937& random, size_t count, DType dtype);

}  // namespace muster::selftest
