// Mistakes in making and calling a layer with spare experts.
#include <cmath>
#include <span>

#include "tests/support/ranks/harness.h"

#ifdef MUSTER_SIMULATED_GPU
#include "tests/support/sim/simulator.h"
#endif

namespace muster::test {
namespace {

using ::testing::AllOf;
using Shapes = std::vector<WeightShape>;

// Each rank has one expert and one spare slot. All tokens are for rank 0, which lends to the rest.
struct HotExpert {
  explicit HotExpert(Rank& r, Transport transport = Transport::kAuto)
      : r(r),
        experts(r.Experts({.num_experts = r.world.size(),
                           .transport = transport,
                           .spare_experts = 1,
                           .loan_cost = LoanCost()})),
        ones(r.Upload({1, 1}, kFloat)),
        ids(r.Zeros(DType::kInt32, 2)),
        plan(Must(Dispatch({})).plan) {
    EXPECT_EQ(plan.num_loans(), r.world.size() - 1);
  }

  Result<Dispatched> Dispatch(const ExpertWeights& lend) const {
    return experts.Dispatch(ones, ids, ones, r.call, lend);
  }
  // Weight i is full of i + 1.
  ExpertWeights Weights(const Shapes& shapes) {
    ExpertWeights views;
    views.reserve(shapes.size());
    for (const auto [dtype, cols] : shapes) {
      const Floats values(cols, static_cast<float>(views.size() + 1));
      views.push_back(kept.emplace_back(r.Upload(values, dtype, cols)));
    }
    return views;
  }
  void ExpectToWork() {
    const Tensor got = Must(experts.Borrow(Weights({{kFloat, 1}}), plan, r.call)).at(0);
    EXPECT_EQ(r.ReadOne(got), r.rank == 0 ? 0 : 1);
  }

  Rank& r;
  ExpertParallel experts;
  Tensor ones;
  Tensor ids;
  Plan plan;
  std::vector<Tensor> kept;
};

// The ways in which weights or their gradients travel.
enum class Way { kBorrow, kStartBorrow, kDispatch, kReplay, kBackward };

Result<std::vector<Tensor>> Move(HotExpert& layer, Way way, const ExpertWeights& weights) {
  const ExpertParallel& experts = layer.experts;
  const CallOptions& call = layer.r.call;
  if (way == Way::kBorrow) return experts.Borrow(weights, layer.plan, call);
  if (way == Way::kStartBorrow) return experts.StartBorrow(weights, layer.plan, call).Wait();
  if (way == Way::kBackward) return experts.BorrowBackward(weights, layer.plan, call);
  MUSTER_ASSIGN_OR_RETURN(
      const Dispatched sent,
      way == Way::kDispatch ? layer.Dispatch(weights)
                            : experts.Dispatch(layer.ones, layer.plan, layer.ones, call, weights));
  return sent.borrowed;
}

class BalanceErrors : public OnEachDevice {
 protected:
#ifdef MUSTER_SIMULATED_GPU
  void TearDown() override { sim::Installed() = {}; }
#endif

  // Each case of a disagreement costs a new group, which a real NCCL is slow to make.
  static size_t NumCases(size_t all) { return IsRealGpu(GetParam()) ? 1 : all; }

  // Runs two ranks that make different calls. `variant` picks the transport, and what the simulated
  // NCCL does with messages that do not fit each other.
  static void Disagree(int variant, const std::function<void(HotExpert&)>& calls) {
#ifdef MUSTER_SIMULATED_GPU
    sim::Installed().misfit = variant % 4 < 2 ? sim::Misfit::kDeliversGarbage : sim::Misfit::kHangs;
#endif
    Run(2, [&](Rank& r) {
      HotExpert layer(r, variant % 2 == 0 ? Transport::kNetwork : Transport::kPeer);
      r.Finish();
      r.Tell(StrCat("ready/", r.rank));
      r.Hear(StrCat("ready/", 1 - r.rank));
      calls(layer);
    });
  }

  // On the GPU the call may have returned. What should have come from the other rank is then NaN.
  static void ExpectNoWrongNumber(Rank& r, const Result<std::vector<Tensor>>& results,
                                  bool receives) {
    for (const Tensor& result : results.ok() ? *results : std::vector<Tensor>()) {
      for (const float value : r.Read(result)) {
        ASSERT_TRUE(std::isnan(value) || (value == 0 && !receives)) << value;
      }
    }
  }

  static std::string FailureOf(Rank& r) {
    Await([&] { return !r.world.Health().ok(); });
    return ErrorOf(r.world.Health());
  }
};

TEST_P(BalanceErrors, WhatCannotBalanceIsRefusedByName) {
  Run(2, [](Rank& r) {
    const auto with = [&](ExpertParallelOptions options) {
      options.num_experts = 2;
      return ErrorOf(ExpertParallel::Create(r.world, options));
    };
    EXPECT_THAT(with({.max_tokens = 4, .capacity = 8, .spare_experts = 1}),
                Mentions("spare_experts", "static mode"));
    EXPECT_THAT(with({.max_tokens = 4,
                      .engine = Engine::kNcclEp,
                      .shape = {{8, 1, DType::kBFloat16}},
                      .spare_experts = 1}),
                Mentions("spare_experts", "nccl_ep"));
    EXPECT_THAT(with({.spare_experts = -1}), Mentions("spare_experts is -1"));
    EXPECT_THAT(with({.spare_experts = INT32_MAX}), Mentions("spare_experts is 2147483647"));
    for (const LoanCost cost : {LoanCost{-1, 1}, {1, -1}}) {
      EXPECT_THAT(with({.spare_experts = 1, .loan_cost = cost}), Mentions("loan_cost", "-1"));
    }
    EXPECT_EQ(with({.spare_experts = 1}), "OK");
  });
}

TEST_P(BalanceErrors, RanksThatWouldPlanOtherLoansCannotMakeALayer) {
  Run(2, [](Rank& r) {
    const auto with = [&](int spare_experts, std::optional<LoanCost> cost) {
      return ErrorOf(ExpertParallel::Create(
          r.world, {.num_experts = 2, .spare_experts = spare_experts, .loan_cost = cost}));
    };
    EXPECT_THAT(with(r.rank, {}), Mentions("rank 1 has", "spare"));
    EXPECT_THAT(with(r.rank + 1, {}), Mentions("rank 1 has", "spare"));
    EXPECT_THAT(with(1, LoanCost{r.rank, 7}), Mentions("rank 1 has", "loan_cost"));
    EXPECT_THAT(with(1, LoanCost{1, 7 + r.rank}), Mentions("rank 1 has", "loan_cost"));
    EXPECT_THAT(with(1, r.rank == 0 ? std::nullopt : std::optional(LoanCost())),
                Mentions("rank 1 has", "loan_cost"));
  });
}

TEST_P(BalanceErrors, BadWeightsAreRefusedBeforeAnythingIsSent) {
  Run(2, [](Rank& r) {
    HotExpert layer(r);
    const HotExpert other(r);
    const TensorView good = layer.Weights({{kFloat, 4}})[0];
    const auto* bytes = static_cast<const char*>(good.data);
    const std::pair<TensorView, const char*> cases[] = {{{bytes, kFloat, 2, 2}, "fp32 [2, 2]"},
                                                        {{bytes, kFloat, 0, 4}, "fp32 [0, 4]"},
                                                        {{bytes, kFloat, 1, -4}, "fp32 [1, -4]"},
                                                        {{nullptr, kFloat, 1, 4}, "null"},
                                                        {{bytes + 1, kFloat, 1, 2}, "not aligned"}};
    for (const auto& [bad, words] : cases) {
      const ExpertWeights weights = {good, r.rank == 1 ? bad : good};
      const Status heard = Move(layer, Way::kDispatch, weights).status();
      EXPECT_EQ(heard.code(), StatusCode::kInvalidArgument);
      EXPECT_THAT(heard.message(), Mentions("rank 1", words));
      // Only one rank tries these, so any of them that sent something would derail what follows.
      for (const Way way : {Way::kBorrow, Way::kStartBorrow, Way::kReplay, Way::kBackward}) {
        if (r.rank == 0) break;
        EXPECT_THAT(ErrorOf(Move(layer, way, weights)), Mentions(words));
      }
      layer.ExpectToWork();
    }
    if (r.rank == 1) {
      EXPECT_THAT(ErrorOf(Move(layer, Way::kBackward, layer.Weights({{DType::kInt32, 4}}))),
                  Mentions("int32", "bf16, fp16 or fp32"));
      for (const Plan& plan : {Plan(), other.plan}) {
        EXPECT_THAT(ErrorOf(layer.experts.Borrow({good}, plan, r.call)), Mentions("plan"));
        EXPECT_THAT(ErrorOf(layer.experts.BorrowBackward({good}, plan, r.call)), Mentions("plan"));
      }
    }
    layer.ExpectToWork();
  });
}

TEST_P(BalanceErrors, AnIdOfASpareSlotIsABadId) {
  Run(2, [](Rank& r) {
    HotExpert layer(r);
    const Tensor ids = r.Upload({0, r.rank == 1 ? 2.0F : 0.0F}, DType::kInt32);
    EXPECT_THAT(ErrorOf(layer.experts.Dispatch(layer.ones, ids, layer.ones, r.call)),
                Mentions("rank 1", "expert_ids[1, 0] is 2", "0 to 1"));
    layer.ExpectToWork();
  });
}

// Most of these pairs make messages of the same size.
TEST_P(BalanceErrors, RanksThatDifferInTheirWeightsGetNoWrongNumber) {
  const Shapes usual = {{DType::kBFloat16, 32}, {kFloat, 16}};
  const Shapes others[] = {{{DType::kFloat16, 32}, {kFloat, 16}},
                           {{kFloat, 16}, {DType::kBFloat16, 32}},
                           {{DType::kBFloat16, 16}, {kFloat, 24}},
                           {{DType::kBFloat16, 31}, {kFloat, 16}},
                           {{DType::kBFloat16, 64}},
                           {{DType::kBFloat16, 32}, {kFloat, 4096}}};
  int variant = 0;
  for (const Way way : {Way::kBorrow, Way::kDispatch, Way::kReplay, Way::kBackward}) {
    ++variant;  // So each pair meets each transport.
    for (const Shapes& other : std::span(others).first(NumCases(std::size(others)))) {
      Disagree(++variant, [&](HotExpert& layer) {
        Rank& r = layer.r;
        SCOPED_TRACE(StrCat("variant ", variant));
        Shapes shapes = r.rank == 0 ? usual : other;
        shapes.resize(shapes.size() + 3, {kFloat, 1});  // No weight may escape for being late.
        const auto results = Move(layer, way, layer.Weights(shapes));
        ExpectNoWrongNumber(r, results, r.rank == (way == Way::kBackward ? 0 : 1));
        const auto names_both = Mentions("rank 0", "rank 1", "32 bf16, 16 fp32");
        if (way != Way::kDispatch) {
          EXPECT_THAT(FailureOf(r), AllOf(Mentions("disagree on its call 3"), names_both));
          return;
        }
        EXPECT_THAT(ErrorOf(results), names_both);
        layer.ExpectToWork();
      });
    }
  }
}

TEST_P(BalanceErrors, ARankThatLeavesItsPartOutIsNamed) {
  int variant = 0;
  for (const Way way : {Way::kBorrow, Way::kReplay, Way::kBackward}) {
    for (size_t i = 0; i < NumCases(4); ++i) {
      const int culprit = i < 2 ? 1 : 0;
      Disagree(++variant, [&](HotExpert& layer) {
        Rank& r = layer.r;
        SCOPED_TRACE(StrCat("variant ", variant));
        const ExpertWeights weights = layer.Weights({{kFloat, 1}});
        if (r.rank != culprit) {
          ExpectNoWrongNumber(r, Move(layer, way, weights),
                              r.rank == (way == Way::kBackward ? 0 : 1));
        } else if (way == Way::kReplay) {
          std::ignore = Move(layer, way, {});
        }
        const Result<Tensor> sums = layer.experts.Combine(layer.ones, layer.plan, {}, r.call);
        for (const float sum : sums.ok() ? r.Read(*sums) : Floats()) {
          EXPECT_TRUE(std::isnan(sum) || sum == 1) << sum;
        }
        EXPECT_THAT(FailureOf(r), Mentions("disagree on its call 3", "rank 0", "rank 1"));
      });
    }
  }
}

TEST_P(BalanceErrors, SoIsOneWhoseDispatchLendsNothing) {
  Run(2, [](Rank& r) {
    HotExpert layer(r);
    const ExpertWeights weights = layer.Weights({{kFloat, 3}});
    for (const int culprit : {0, 1}) {
      EXPECT_THAT(ErrorOf(layer.Dispatch(r.rank == culprit ? ExpertWeights() : weights)),
                  Mentions("rank 0", "rank 1", "3 fp32"));
      layer.ExpectToWork();
    }
  });
}

RUN_ON_EACH_DEVICE(BalanceErrors);

}  // namespace
}  // namespace muster::test
