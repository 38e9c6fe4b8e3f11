#include "tests/support/ranks/harness.h"
#include "worker/programs/selftest/checks.h"
#include "worker/programs/selftest/survey.h"
#include "worker/programs/selftest/whole_layer.h"

namespace muster::test {
namespace {

// Flips the sign of one element of the n-th tensor that is read back and has any but zeros.
class Saboteur final : public Workbench {
 public:
  using Workbench::Workbench;

  Floats Read(const TensorView& tensor) const override {
    Floats values = Workbench::Read(tensor);
    const auto largest = std::ranges::max_element(values, {}, [](float x) { return std::abs(x); });
    if (largest != values.end() && *largest != 0 && num_reads++ == victim) *largest *= -1;
    return values;
  }
  void Complain(const std::string& /*finding*/) override { ++num_complaints; }

  int victim = -1;
  mutable int num_reads = 0;
  int num_complaints = 0;
};

using Selftest = OnEachDevice;

TEST_P(Selftest, ItsChecksPass) {
  Run(2, [](Rank& r) {
    CheckExperts(r, r.world, Engine::kMuster, Variant::kStatic);
    CheckBalancing(r, r.world);
    CheckLoss(r, r.world);
    CheckAllReduce(r, r.world);
  });
}

TEST_P(Selftest, AnyOneWrongNumberIsNoticed) {
  Run(1, [](Rank& r) {
    std::mt19937 random(2);
    Problem problem = {
        .num_experts = 2, .top_k = 2, .hidden = 8, .max_tokens = 3, .capacity = 4, .fp8 = true};
    problem.AddTokens({3}, Skew::kNone, random);
    const Trial trial(std::move(problem), random);
    Saboteur bench(r.world);
    const auto check = [&] {
      bench.num_reads = bench.num_complaints = 0;
      CheckTrial(trial, bench, r.world);
      CheckLoss(bench, r.world);
      CheckAllReduce(bench, r.world);
      return bench.num_complaints;
    };
    ASSERT_EQ(check(), 0);
    ASSERT_EQ(bench.num_reads, 20);
    for (bench.victim = 0; bench.victim < 20; ++bench.victim) EXPECT_EQ(check(), 1) << bench.victim;
  });
}

TEST_P(Selftest, SoIsAnyInABalancedLayer) {
  Run(2, [](Rank& r) {
    std::mt19937 random(2);
    Problem problem = {.num_experts = 2,
                       .hidden = 3,
                       .spare_experts = 1,
                       .expert_weights = {{kFloat, 2}, {DType::kInt32, 1}}};
    problem.AddTokens({3, 3}, Skew::kFirstRank, random);
    const Trial trial(problem, random, SurveyLoans(problem, r, r.world).value_or(Loans()));
    ASSERT_EQ(trial.reference.num_loans(), 1);
    Saboteur bench(r.world);
    // Over both ranks: the tensors that `check` has read, and whether it has complained.
    const auto outcome = [&](int rank, int victim, const std::function<void()>& check) {
      bench.victim = r.rank == rank ? victim : -1;
      bench.num_reads = bench.num_complaints = 0;
      check();
      const Tensor sums = r.Upload({r.rank == rank ? static_cast<float>(bench.num_reads) : 0,
                                    static_cast<float>(bench.num_complaints)},
                                   kFloat);
      Must(r.world.AllReduce(sums.data<float>(), 2, r.call));
      const Floats both = r.Read(sums);
      return std::pair(static_cast<int>(both[0]), both[1] > 0);
    };
    const std::function<void()> checks[] = {[&] { CheckTrial(trial, bench, r.world); },
                                            [&] { CheckWholeLayer(problem, bench, r.world); }};
    for (const auto& check : checks) {
      for (const int rank : {0, 1}) {
        const auto [num_reads, has_complained] = outcome(rank, -1, check);
        ASSERT_GE(num_reads, 10);
        ASSERT_FALSE(has_complained);
        for (int victim = 0; victim < num_reads; ++victim) {
          EXPECT_TRUE(outcome(rank, victim, check).second) << victim << " on rank " << rank;
        }
      }
    }
    EXPECT_TRUE(outcome(1, 0, [&] { EXPECT_FALSE(SurveyLoans(problem, bench, r.world)); }).second);
  });
}

TEST_P(Selftest, ItComplainsIfNothingIsLent) {
  Run(2, [](Rank& r) {
    Saboteur bench(r.world);
    CheckBalancing(bench, r.world, {1000, 1000});
    EXPECT_EQ(bench.num_complaints, 2);  // Once for each of its problems.
  });
}

RUN_ON_EACH_DEVICE(Selftest);

}  // namespace
}  // namespace muster::test
