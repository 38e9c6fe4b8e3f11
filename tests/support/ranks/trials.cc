#include "tests/support/ranks/trials.h"

#ifdef MUSTER_SIMULATED_GPU
#include "tests/support/sim/simulator.h"
#endif

namespace muster::test {

Problem RandomProblem(int num_ranks, std::mt19937& random, const Variation& vary) {
  Problem problem = {.num_experts = num_ranks * Pick(random, {1, 2, 3, 40}),
                     .top_k = Pick(random, {1, 2, 3, 8}),
                     .hidden = Pick(random, {1, 3, 8, 16, 40, 67}),
                     .alignment = Pick(random, {1, 1, 3, 8}),
                     .dtype = kFloatTypes[random() % 3],
                     .id_dtype = random() % 2 == 0 ? DType::kInt32 : DType::kInt64,
                     .offset = Pick(random, {0, 0, 1})};
  if (vary) vary(problem, random);
  std::vector<int> counts(num_ranks);
  for (int& count : counts) count = Pick(random, {0, 0, 1, 5, 33, kMostTokens});
  const bool bad_ids = problem.capacity > 0 && random() % 4 == 0;
  const auto skew = static_cast<Skew>(Pick(random, {0, 0, 0, 1, 1, 2, 2, 3, 4}));
  problem.AddTokens(counts, bad_ids ? Skew::kSomeBad : skew, random);
  return problem;
}

int Pick(std::mt19937& random, std::initializer_list<int> options) {
  return options.begin()[random() % options.size()];
}

void MakeStatic(Problem& problem, std::mt19937& random) {
  problem.max_tokens = kMostTokens + Pick(random, {0, 3});
  problem.capacity = problem.alignment * Pick(random, {1, 7, 30, 100});
  problem.pair_capacity = Pick(random, {0, 0, 1, 20, 200});
}

void CheckOn(DeviceKind device, Problem problem, const std::vector<int>& counts, Skew skew) {
  std::mt19937 random(7);
  problem.AddTokens(counts, skew, random);
  const Trial trial(std::move(problem), random);
  RunRanks(device, {.world = trial.problem.num_ranks()},
           [&](Rank& r) { CheckTrial(trial, r, r.world); });
}

void CheckRandomOn(DeviceKind device, int num_ranks, unsigned first_seed, unsigned num_seeds,
                   const Variation& vary) {
  RunRanks(device, {.world = num_ranks}, [&](Rank& r) {
    for (unsigned seed = first_seed; seed < first_seed + num_seeds; ++seed) {
      SCOPED_TRACE("seed " + std::to_string(seed));
      std::mt19937 random(seed);
#ifdef MUSTER_SIMULATED_GPU
      sim::SetThreadOrder(static_cast<sim::ThreadOrder>(seed % 3));
#endif
      CheckTrial(Trial(RandomProblem(num_ranks, random, vary), random), r, r.world);
    }
  });
}

}  // namespace muster::test
