#include <cmath>
#include <deque>

#include <hwy/targets.h>

#include "tests/library/harness.h"
#include "tests/library/reference.h"

#ifdef MUSTER_SIMULATED_GPU
#include "tests/sim/simulator.h"
#endif

namespace muster::test {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::FloatNear;
using ::testing::Pointwise;

constexpr DType kFloat = DType::kFloat32;
constexpr DType kFloatTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

enum class Skew { kNone, kHalfSkipped, kOneExpert, kFirstRank, kAllSkipped };

void AddTokens(Problem& problem, const std::vector<int>& counts, Skew skew, std::mt19937& random) {
  const int choices = skew == Skew::kFirstRank
                          ? problem.num_experts / static_cast<int>(counts.size())
                          : problem.num_experts;
  for (const size_t count : counts) {
    Floats& ids = problem.ids.emplace_back(count * problem.top_k);
    Floats& weights = problem.weights.emplace_back(RandomWeights(random, ids.size()));
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      const bool hot = skew == Skew::kOneExpert && random() % 8 != 0;
      ids[slot] = static_cast<float>(hot ? choices - 1 : random() % choices);
      if (skew == Skew::kAllSkipped || (skew == Skew::kHalfSkipped && random() % 2 == 0)) {
        ids[slot] = -1;
        weights[slot] = NAN;
      }
    }
    problem.tokens.push_back(RandomValues(random, count * problem.hidden, problem.dtype));
  }
}

Problem RandomProblem(int num_ranks, std::mt19937& random) {
  const auto pick = [&](std::initializer_list<int> options) {
    return options.begin()[random() % options.size()];
  };
  Problem problem = {.num_experts = num_ranks * pick({1, 2, 3, 40}),
                     .top_k = pick({1, 2, 3, 8}),
                     .hidden = pick({1, 3, 8, 16, 40, 67}),
                     .alignment = pick({1, 1, 3, 8}),
                     .dtype = kFloatTypes[random() % 3],
                     .id_dtype = random() % 2 == 0 ? DType::kInt32 : DType::kInt64,
                     .offset = pick({0, 0, 1})};
  std::vector<int> counts(num_ranks);
  for (int& count : counts) count = pick({0, 0, 1, 5, 33, 70});
  AddTokens(problem, counts, static_cast<Skew>(pick({0, 0, 0, 1, 1, 2, 2, 3, 4})), random);
  return problem;
}

// A problem with random expert outputs and gradients, and what the reference makes of them.
class Trial {
 public:
  Trial(Problem given, std::mt19937& random) : problem(std::move(given)), reference_(problem) {
    for (int rank = 0; rank < problem.num_ranks(); ++rank) {
      outputs_.push_back(RandomRows(rank, problem.hidden, problem.dtype, random));
      d_rows_.push_back(RandomRows(rank, problem.hidden, problem.dtype, random));
      d_row_weights_.push_back(RandomRows(rank, 1, kFloat, random));
      d_combined_.push_back(RandomValues(random, problem.tokens[rank].size(), problem.dtype));
    }
    row_weights_ = reference_.SlotsToRows(problem.weights);
  }

  Dispatched CheckDispatch(Rank& r, const ExpertParallel& experts) const {
    Dispatched got = Must(experts.Dispatch(
        Rows(r, problem.tokens), r.Upload(problem.ids[r.rank], problem.id_dtype, problem.top_k),
        r.Upload(problem.weights[r.rank], kFloat, problem.top_k), r.call));
    EXPECT_EQ(got.plan.rows_per_expert(), reference_.RowsPerExpert(r.rank));
    ExpectRows(r, got.rows, reference_.Expand(problem.tokens));
    EXPECT_EQ(r.Read(got.weights), row_weights_[r.rank]);
    return got;
  }

  void CheckCombine(Rank& r, const ExpertParallel& experts, const Dispatched& sent) const {
    ExpectRows(r, Must(experts.Combine(Rows(r, outputs_), sent.plan, sent.weights, r.call)),
               reference_.Reduce(outputs_, &row_weights_));
    ExpectRows(r, Must(experts.Combine(Rows(r, outputs_), sent.plan, {}, r.call)),
               reference_.Reduce(outputs_));
  }

  void CheckBackward(Rank& r, const ExpertParallel& experts, const Dispatched& sent) const {
    const CombineGradients weighted = Must(experts.CombineBackward(
        Rows(r, d_combined_), Rows(r, outputs_), sent.plan, sent.weights, r.call));
    ExpectRows(r, weighted.rows, reference_.Expand(d_combined_, &row_weights_));
    EXPECT_THAT(r.Read(weighted.weights),
                Pointwise(FloatNear(1e-4F), reference_.Dot(outputs_, d_combined_)[r.rank]));
    const CombineGradients plain =
        Must(experts.CombineBackward(Rows(r, d_combined_), {}, sent.plan, {}, r.call));
    ExpectRows(r, plain.rows, reference_.Expand(d_combined_));
    EXPECT_EQ(plain.weights.size(), 0);

    const DispatchGradients returned = Must(experts.DispatchBackward(
        Rows(r, d_rows_), sent.plan, r.Upload(d_row_weights_[r.rank], kFloat), r.call));
    ExpectRows(r, returned.tokens, reference_.Reduce(d_rows_));
    EXPECT_EQ(r.Read(returned.weights), reference_.RowsToSlots(d_row_weights_)[r.rank]);
  }

  // With other tokens than the plan was made for.
  void CheckReplay(Rank& r, const ExpertParallel& experts, const Dispatched& sent) const {
    const Dispatched again =
        Must(experts.Dispatch(Rows(r, d_combined_), sent.plan,
                              r.Upload(problem.weights[r.rank], kFloat, problem.top_k), r.call));
    ExpectRows(r, again.rows, reference_.Expand(d_combined_));
    EXPECT_EQ(r.Read(again.weights), row_weights_[r.rank]);
  }

  void CheckAll(Rank& r, const ExpertParallel& experts) const {
    const Dispatched sent = CheckDispatch(r, experts);
    CheckCombine(r, experts, sent);
    CheckBackward(r, experts, sent);
    CheckReplay(r, experts, sent);
  }

  void CheckAll(Rank& r) const { CheckAll(r, r.Experts({problem.num_experts, problem.alignment})); }

  const Problem problem;

 private:
  // Padding holds NaN, which shows if anything reads it.
  Floats RandomRows(int rank, int cols, DType dtype, std::mt19937& random) const {
    Floats values = RandomValues(random, reference_.NumRows(rank) * cols, dtype);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (reference_.IsPadding(rank, i / cols)) values[i] = NAN;
    }
    return values;
  }

  Tensor Rows(Rank& r, const PerRank& values) const {
    return r.Upload(values[r.rank], problem.dtype, problem.hidden, problem.offset);
  }

  // Exact, and false for a NaN.
  void ExpectRows(const Rank& r, const Tensor& got, const PerRank& wanted) const {
    EXPECT_EQ(got.dtype, problem.dtype);
    EXPECT_EQ(got.cols, problem.hidden);
    EXPECT_EQ(got.data() == nullptr, wanted[r.rank].empty());
    EXPECT_EQ(r.Read(got), wanted[r.rank]);
  }

  Reference reference_;
  PerRank outputs_;
  PerRank d_combined_;
  PerRank d_rows_;
  PerRank d_row_weights_;
  PerRank row_weights_;
};

class Dispatch : public OnEachDevice {
 protected:
  static void Check(Problem problem, const std::vector<int>& counts, Skew skew = Skew::kNone) {
    std::mt19937 random(7);
    AddTokens(problem, counts, skew, random);
    const Trial trial(std::move(problem), random);
    Run(trial.problem.num_ranks(), [&](Rank& r) { trial.CheckAll(r); });
  }

  static void CheckRandom(int num_ranks, unsigned first_seed, unsigned num_seeds) {
    Run(num_ranks, [&](Rank& r) {
      for (unsigned seed = first_seed; seed < first_seed + num_seeds; ++seed) {
        SCOPED_TRACE("seed " + std::to_string(seed));
        std::mt19937 random(seed);
#ifdef MUSTER_SIMULATED_GPU
        sim::SetThreadOrder(static_cast<sim::ThreadOrder>(seed % 3));
#endif
        Trial(RandomProblem(num_ranks, random), random).CheckAll(r);
      }
    });
  }
};

TEST_P(Dispatch, MatchesTheReferenceOnOneRank) { CheckRandom(1, 100, 30); }
TEST_P(Dispatch, MatchesTheReferenceOnTwoRanks) { CheckRandom(2, 200, 40); }
TEST_P(Dispatch, MatchesTheReferenceOnThreeRanks) { CheckRandom(3, 300, 30); }
TEST_P(Dispatch, MatchesTheReferenceOnEightRanks) { CheckRandom(8, 800, 6); }

TEST_P(Dispatch, ARankWithNoTokensPassesNullAndStillGetsItsRows) {
  Run(2, [](Rank& r) {
    const ExpertParallel experts = r.Experts({.num_experts = 2});
    const Tensor tokens = r.Upload(r.rank == 0 ? Floats{1, 2} : Floats{}, kFloat, 2);
    const Tensor ids = r.Upload(r.rank == 0 ? Floats{1} : Floats{}, DType::kInt64);
    const Tensor weights = r.Upload(r.rank == 0 ? Floats{0.5} : Floats{}, kFloat);
    ASSERT_EQ(tokens.data() == nullptr && ids.data() == nullptr, r.rank == 1);

    const Dispatched sent = Must(experts.Dispatch(tokens, ids, weights, r.call));
    EXPECT_EQ(r.Read(sent.rows), (r.rank == 1 ? Floats{1, 2} : Floats{}));
    const Tensor combined = Must(experts.Combine(sent.rows, sent.plan, sent.weights, r.call));
    EXPECT_EQ(r.Read(combined), (r.rank == 0 ? Floats{0.5, 1} : Floats{}));
    const CombineGradients back =
        Must(experts.CombineBackward(tokens, sent.rows, sent.plan, sent.weights, r.call));
    const DispatchGradients home =
        Must(experts.DispatchBackward(back.rows, sent.plan, back.weights, r.call));
    EXPECT_EQ(r.Read(home.tokens), (r.rank == 0 ? Floats{0.5, 1} : Floats{}));
    EXPECT_EQ(r.Read(home.weights), (r.rank == 0 ? Floats{5} : Floats{}));
  });
}

TEST_P(Dispatch, NoRankHasAnyTokens) {
  Check({.num_experts = 3, .top_k = 2, .hidden = 8}, {0, 0, 0});
}

TEST_P(Dispatch, EveryTokenGoesToRankZero) {
  Check({.num_experts = 8, .top_k = 2, .hidden = 16}, {9, 4, 0, 20}, Skew::kFirstRank);
}

TEST_P(Dispatch, ExpertsWithNoRowsMayReturnAnyEmptyTensor) {
  Run(2, [](Rank& r) {
    const ExpertParallel experts = r.Experts({.num_experts = 2});
    const Tensor tokens = r.Upload({1, 2, 3}, DType::kBFloat16, 3);
    const Dispatched sent =
        Must(experts.Dispatch(tokens, r.Upload({0}, DType::kInt32), r.Upload({2}, kFloat), r.call));
    const bool empty = r.rank == 1;
    const TensorView outputs = empty ? TensorView() : sent.rows;
    EXPECT_THAT(r.Read(Must(experts.Combine(outputs, sent.plan, sent.weights, r.call))),
                ElementsAre(2, 4, 6));

    const CombineGradients back =
        Must(experts.CombineBackward(tokens, outputs, sent.plan, sent.weights, r.call));
    const DispatchGradients home =
        Must(empty ? experts.DispatchBackward({}, sent.plan, {}, r.call)
                   : experts.DispatchBackward(back.rows, sent.plan, back.weights, r.call));
    EXPECT_THAT(r.Read(home.tokens), ElementsAre(2, 4, 6));
    EXPECT_THAT(r.Read(home.weights), ElementsAre(14));
  });
}

TEST_P(Dispatch, SkippedSlotsLeaveExactZeros) {
  Run(2, [](Rank& r) {
    const ExpertParallel experts = r.Experts({.num_experts = 4});
    const bool sends = r.rank == 0;
    const Dispatched sent = Must(
        experts.Dispatch(r.Upload(sends ? Floats{1, 2, 3, 4} : Floats{}, kFloat, 2),
                         r.Upload(sends ? Floats{3, -1, -1, -1} : Floats{}, DType::kInt32, 2),
                         r.Upload(sends ? Floats{1, NAN, NAN, NAN} : Floats{}, kFloat, 2), r.call));
    EXPECT_THAT(sent.plan.rows_per_expert(), ElementsAre(0, sends ? 0 : 1));
    EXPECT_EQ(r.Read(Must(experts.Combine(sent.rows, sent.plan, sent.weights, r.call))),
              (sends ? Floats{1, 2, 0, 0} : Floats{}));
  });
}

TEST_P(Dispatch, ARepeatedIdCountsInEachSlot) {
  Run(2, [](Rank& r) {
    const ExpertParallel experts = r.Experts({.num_experts = 4});
    const Dispatched sent =
        Must(experts.Dispatch(r.Upload({10}, kFloat), r.Upload({2, 2}, DType::kInt32, 2),
                              r.Upload({0.3F, 0.7F}, kFloat, 2), r.call));
    EXPECT_THAT(sent.plan.rows_per_expert(), ElementsAre(r.rank == 1 ? 4 : 0, 0));
    EXPECT_THAT(r.ReadOne(Must(experts.Combine(sent.rows, sent.plan, sent.weights, r.call))),
                FloatEq(10));
    const Tensor of_weights = r.Upload(r.rank == 1 ? Floats{1, 2, 3, 4} : Floats{}, kFloat);
    EXPECT_EQ(
        r.Read(Must(experts.DispatchBackward(sent.rows, sent.plan, of_weights, r.call)).weights),
        (r.rank == 0 ? Floats{1, 2} : Floats{3, 4}));
  });
}

TEST_P(Dispatch, RaggedCountsGrowFromStepToStep) {
  std::mt19937 random(3);
  std::deque<Trial> steps;
  for (const int more : {0, 40, 700}) {
    Problem problem = {.num_experts = 8, .top_k = 2, .hidden = 4};
    AddTokens(problem, {5 + more, 4096 + more, more, 17 + more}, Skew::kNone, random);
    steps.emplace_back(std::move(problem), random);
  }
  Run(4, [&](Rank& r) {
    const ExpertParallel experts = r.Experts({.num_experts = 8});
    for (const Trial& step : steps) step.CheckCombine(r, experts, step.CheckDispatch(r, experts));
  });
}

TEST_P(Dispatch, OddWidthsAndUnalignedViewsTakeTheTailPath) {
  for (const DType dtype : kFloatTypes) {
    for (const auto& [hidden, offset] :
         {std::pair(1, 0), {7, 0}, {2880, 0}, {2881, 0}, {2880, 1}}) {
      SCOPED_TRACE(::testing::Message() << NameOf(dtype) << " " << hidden << " at " << offset);
      Check({.num_experts = 4,
             .top_k = 3,
             .hidden = hidden,
             .alignment = 2,
             .dtype = dtype,
             .offset = offset},
            {3, 2});
    }
  }
}

TEST_P(Dispatch, ThreePlansAreCombinedInAnotherOrder) {
  std::mt19937 random(5);
  std::deque<Trial> trials;
  for (const int count : {3, 20, 9}) {
    Problem problem = {.num_experts = 6, .top_k = 2, .hidden = 8};
    AddTokens(problem, {count, 2 * count, 1}, Skew::kNone, random);
    trials.emplace_back(std::move(problem), random);
  }
  Run(3, [&](Rank& r) {
    const ExpertParallel experts = r.Experts({.num_experts = 6});
    const Dispatched sent[] = {trials[0].CheckDispatch(r, experts),
                               trials[1].CheckDispatch(r, experts),
                               trials[2].CheckDispatch(r, experts)};
    for (const int i : {1, 2, 0}) trials[i].CheckCombine(r, experts, sent[i]);
  });
}

TEST_P(Dispatch, BackwardMayComeFromAnotherThread) {
  Run(2, [](Rank& r) {
    std::mt19937 random(9);
    Problem problem = {.num_experts = 4, .top_k = 2, .hidden = 8};
    AddTokens(problem, {6, 11}, Skew::kNone, random);
    const Trial trial(std::move(problem), random);
    const ExpertParallel experts = r.Experts({.num_experts = 4});
    const Dispatched sent = trial.CheckDispatch(r, experts);
    InThreads(1, [&](int /*only*/) { trial.CheckBackward(r, experts, sent); });
  });
}

TEST_P(Dispatch, InfinityAndNanSurviveInEveryType) {
  Run(1, [](Rank& r) {
    const ExpertParallel experts = r.Experts({.num_experts = 1});
    for (const DType dtype : kFloatTypes) {
      Floats values(35, 1);  // Two vectors at least, and a tail.
      values[0] = values[34] = -INFINITY;
      values[1] = values[33] = NAN;
      const Dispatched sent =
          Must(experts.Dispatch(r.Upload(values, dtype, 35), r.Upload({0}, DType::kInt32),
                                r.Upload({1}, kFloat), r.call));
      EXPECT_THAT(r.Read(Must(experts.Combine(sent.rows, sent.plan, sent.weights, r.call))),
                  Pointwise(::testing::NanSensitiveFloatEq(), values));
    }
  });
}

TEST_P(Dispatch, OffsetsPassTwoToThe31) {
  if (std::getenv("MUSTER_TEST_LARGE") == nullptr) {
    GTEST_SKIP() << "needs 10 GB: set MUSTER_TEST_LARGE=1";
  }
#ifdef MUSTER_SIMULATED_GPU
  GTEST_SKIP() << "too large for the simulator";
#endif
  Run(1, [](Rank& r) {
    constexpr int64_t kTokens = 38'000;
    constexpr int64_t kHidden = 7168;
    constexpr int kTopK = 8;
    const auto value_of = [](int64_t token) { return static_cast<float>(token % 251); };
    Floats values(kTokens * kHidden);
    for (int64_t t = 0; t < kTokens; ++t) std::fill_n(&values[t * kHidden], kHidden, value_of(t));
    Floats ids(kTokens * kTopK);
    for (size_t slot = 0; slot < ids.size(); ++slot) ids[slot] = static_cast<float>(slot % kTopK);
    const Tensor tokens = r.Upload(std::exchange(values, {}), DType::kBFloat16, kHidden);
    const ExpertParallel experts = r.Experts({.num_experts = kTopK});

    const Dispatched sent =
        Must(experts.Dispatch(tokens, r.Upload(ids, DType::kInt32, kTopK),
                              r.Upload(Floats(ids.size(), 1), kFloat, kTopK), r.call));
    ASSERT_GT(sent.rows.size(), int64_t{1} << 31);
    const Tensor combined = Must(experts.Combine(sent.rows, sent.plan, sent.weights, r.call));
    const CombineGradients back =
        Must(experts.CombineBackward(tokens, sent.rows, sent.plan, sent.weights, r.call));
    const auto row = [&](const Tensor& tensor, int64_t index) {
      return r.Read({tensor.data<uint16_t>() + index * kHidden, tensor.dtype, 1, kHidden});
    };
    for (const int64_t token : {int64_t{1}, kTokens / 2, kTokens - 1}) {
      EXPECT_EQ(row(sent.rows, 7 * kTokens + token), Floats(kHidden, value_of(token)));
      EXPECT_EQ(row(back.rows, 7 * kTokens + token), Floats(kHidden, value_of(token)));
      EXPECT_EQ(row(combined, token), Floats(kHidden, kTopK * value_of(token)));
    }
  });
}

RUN_ON_EACH_DEVICE(Dispatch);

TEST(CpuKernels, EveryInstructionSetMatchesTheReference) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    for (const DType dtype : kFloatTypes) {
      std::mt19937 random(11);
      Problem problem = {.num_experts = 6, .top_k = 4, .hidden = 67, .dtype = dtype};
      AddTokens(problem, {9, 4, 6}, Skew::kNone, random);
      const Trial trial(std::move(problem), random);
      RunRanks(DeviceKind::kCpu, {.world = 3}, [&](Rank& r) { trial.CheckAll(r); });
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace muster::test
