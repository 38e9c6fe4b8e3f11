// Compares libmuster with the reference, on given problems and on random ones.
#pragma once

#include "tests/support/ranks/harness.h"

namespace muster::test {

inline constexpr DType kFloatTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

// Changes a random problem before it gets its tokens, of which no rank has more than kMostTokens.
using Variation = std::function<void(Problem&, std::mt19937&)>;
inline constexpr int kMostTokens = 70;

int Pick(std::mt19937& random, std::initializer_list<int> options);
Problem RandomProblem(int num_ranks, std::mt19937& random, const Variation& vary);
// Static mode, with a capacity that is too small as often as not.
void MakeStatic(Problem& problem, std::mt19937& random);

void CheckOn(DeviceKind device, Problem problem, const std::vector<int>& counts, Skew skew);
void CheckRandomOn(DeviceKind device, int num_ranks, unsigned first_seed, unsigned num_seeds,
                   const Variation& vary);

class Trials : public OnEachDevice {
 protected:
  static void Check(Problem problem, const std::vector<int>& counts, Skew skew = Skew::kNone) {
    CheckOn(GetParam(), std::move(problem), counts, skew);
  }
  static void CheckRandom(int num_ranks, unsigned first_seed, unsigned num_seeds,
                          const Variation& vary = {}) {
    CheckRandomOn(GetParam(), num_ranks, first_seed, num_seeds, vary);
  }
};

}  // namespace muster::test
