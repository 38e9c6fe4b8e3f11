#include "worker/programs/selftest/problem.h"

#include <algorithm>
#include <cmath>

#include "kernels/base/scalar.h"

namespace muster::selftest {

void Problem::AddTokens(const std::vector<int>& counts, Skew skew, std::mt19937& random) {
  const int choices =
      skew == Skew::kFirstRank ? num_experts / static_cast<int>(counts.size()) : num_experts;
  for (const size_t count : counts) {
    Floats& own = ids.emplace_back(count * top_k);
    Floats& own_weights = weights.emplace_back(RandomWeights(random, own.size()));
    for (size_t slot = 0; slot < own.size(); ++slot) {
      const bool hot = skew == Skew::kOneExpert && random() % 8 != 0;
      own[slot] = static_cast<float>(hot ? choices - 1 : random() % choices);
      const bool repeated = std::count(&own[slot - slot % top_k], &own[slot], own[slot]) > 0;
      if (skew == Skew::kAllSkipped || (skew == Skew::kHalfSkipped && random() % 2 == 0) ||
          (repeated && engine == Engine::kNcclEp)) {
        own[slot] = -1;
        own_weights[slot] = NAN;
      } else if (skew == Skew::kSomeBad && random() % 4 == 0) {
        own[slot] = random() % 2 == 0 ? static_cast<float>(num_experts) : -7;
      }
    }
    tokens.push_back(RandomValues(random, count * hidden, dtype));
  }
}

ExpertParallelOptions Problem::Options() const {
  ExpertParallelOptions options = {.num_experts = num_experts,
                                   .alignment = alignment,
                                   .max_tokens = max_tokens,
                                   .capacity = capacity,
                                   .overflow = capacity > 0 ? Overflow::kDrop : Overflow::kRaise,
                                   .fp8 = fp8,
                                   .engine = engine,
                                   .pair_capacity = pair_capacity,
                                   .transport = transport};
  if (engine == Engine::kNcclEp || capacity > 0) options.shape = {hidden, top_k, dtype};
  options.spare_experts = spare_experts;
  if (spare_experts > 0) options.loan_cost = loan_cost;
  return options;
}

float RoundTo(DType dtype, float value) {
  if (dtype == DType::kBFloat16) return static_cast<float>(kernels::BFloat16::From(value));
  if (dtype == DType::kFloat8E4M3) return static_cast<float>(kernels::Float8::From(value));
  return dtype == DType::kFloat16 ? static_cast<float>(kernels::Float16::From(value)) : value;
}

Floats RandomValues(std::mt19937& random, size_t count, DType dtype) {
  Floats values(count);
  for (float& value : values) {
    const auto bits = static_cast<int>(random() >> 1);
    value =
        RoundTo(dtype, std::ldexp(static_cast<float>(bits % 8191 - 4095), -12 - (bits >> 16) % 12));
  }
  return values;
}

Floats RandomWeights(std::mt19937& random, size_t count) {
  Floats weights(count);
  for (float& weight : weights) weight = static_cast<float>(random() % 256) / 256;
  return weights;
}

Floats RandomElements(std::mt19937& random, size_t count, DType dtype) {
  const bool are_integers = dtype == DType::kInt32 || dtype == DType::kInt64;
  Floats values(count);
  for (float& value : values) {
    const auto integer = static_cast<float>(static_cast<int32_t>(random()) >> 7);
    value = are_integers ? integer : RoundTo(dtype, std::ldexp(integer, -20));
  }
  return values;
}

}  // namespace muster::selftest
