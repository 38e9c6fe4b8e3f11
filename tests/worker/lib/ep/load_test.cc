// The load on the experts, as far as the worker's page.
#include "common/text.h"
#include "tests/support/ranks/loads.h"

namespace muster::test {
namespace {

using ExpertLoad = OnEachDevice;
using ::testing::ElementsAre;
using Counters = std::vector<uint64_t>;
using HostCounts = std::vector<int64_t>;

// Two tokens with two slots each.
Result<Dispatched> SendTo(Rank& r, const ExpertParallel& experts, const Floats& ids,
                          const CallOptions& call) {
  return experts.Dispatch(r.Zeros(kFloat, 2, 4), r.Upload(ids, DType::kInt32, 2),
                          r.Zeros(kFloat, 2, 2), call);
}

TEST_P(ExpertLoad, OnlyAFirstDispatchCountsAndPaddingDoesNot) {
  Run(2, [](Rank& r) {
    const Floats ids = r.rank == 0 ? Floats{0, 3, 3, -1} : Floats{3, 3, 1, 0};
    for (const int64_t max_tokens : {0, 2}) {
      const std::string name = StrCat("layer", max_tokens);
      const ExpertParallel experts = r.Experts({4, 4, name, max_tokens, 4 * max_tokens});
      const Dispatched sent = Must(SendTo(r, experts, ids, r.call));
      const Tensor tokens = Must(experts.Combine(sent.rows, sent.plan, sent.weights, r.call));
      Must(experts.Dispatch(tokens, sent.plan, r.Zeros(kFloat, 2, 2), r.call));
      Must(experts.CombineBackward(tokens, sent.rows, sent.plan, sent.weights, r.call));
      Must(experts.DispatchBackward(sent.rows, sent.plan, sent.weights, r.call));
      CallOptions again = r.call;
      again.is_recomputed = true;
      Must(SendTo(r, experts, ids, again));
      EXPECT_EQ(LoadOnPage(r, name), (r.rank == 0 ? Counters{0, 2, 1} : Counters{0, 0, 4}));

      Must(
          experts
              .StartDispatch(tokens, r.Upload(ids, DType::kInt64, 2), r.Zeros(kFloat, 2, 2), r.call)
              .Wait());
      EXPECT_EQ(LoadOnPage(r, name), (r.rank == 0 ? Counters{0, 4, 2} : Counters{0, 0, 8}));
    }
    const ExpertLayer& layer = r.page.expert_layers[0];
    EXPECT_EQ(std::tie(layer.num_experts, layer.num_ranks, layer.first_expert),
              std::tuple(4, 2, 2 * r.rank));
  });
}

TEST_P(ExpertLoad, OverflowAndBadIdsAreDroppedAndARefusedDispatchIsNothing) {
  Run(2, [](Rank& r) {
    const Floats ids = r.rank == 0 ? Floats{0, 1, 1, 1} : Floats{0, 2, 9, 1};
    const ExpertParallel dropping =
        r.Experts({.num_experts = 4, .max_tokens = 2, .capacity = 4, .overflow = Overflow::kDrop});
    Must(SendTo(r, dropping, ids, r.call));
    EXPECT_EQ(LoadOnPage(r, "unnamed0"), (r.rank == 0 ? Counters{2, 2, 4} : Counters{1, 1, 0}));

    EXPECT_THAT(ErrorOf(SendTo(r, r.Experts({.num_experts = 4}), ids, r.call)), Mentions("is 9"));
    EXPECT_THAT(LoadOnPage(r, "unnamed1"), ElementsAre(0, 0, 0));
  });
}

// Each rank sends `num_tokens` to one expert.
Dispatched SendAllTo(Rank& r, const ExpertParallel& experts, float expert, int64_t num_tokens,
                     const CallOptions& call) {
  return Must(experts.Dispatch(r.Zeros(kFloat, num_tokens, 1),
                               r.Upload(Floats(num_tokens, expert), DType::kInt32, 1),
                               r.Zeros(kFloat, num_tokens, 1), call));
}

// The dispatches, their loans and rows, and their busiest ranks' rows before and after lending.
Counters SumsOf(const Rank& r, int layer) {
  const auto& it = r.page.dispatch_counters[layer];
  return {it.count, it.loans, it.rows, it.busiest_rows_before, it.busiest_rows_after};
}

// The rows that were tried, and the busiest ranks' with no spare expert, one, two and four.
Counters TrialsOf(const Rank& r, int layer) {
  const auto& it = r.page.dispatch_counters[layer];
  Counters trials(it.tried_busiest_rows.begin(), it.tried_busiest_rows.end());
  trials.insert(trials.begin(), it.tried_rows);
  return trials;
}

TEST_P(ExpertLoad, LoadThatShiftsIsSeenOnceForTheGroupAndKeepsItsExpertsIds) {
  Run(2, [](Rank& r) {
    ExpertParallelOptions options = {.num_experts = 4, .name = "a", .loan_cost = LoanCost{4, 4}};
    const ExpertParallel plain = r.Experts(options);
    options.name = "b";
    options.spare_experts = 1;
    const ExpertParallel balanced = r.Experts(options);
    CallOptions again = r.call;
    again.is_recomputed = true;
    for (const float expert : {0.0F, 3.0F}) {
      for (const CallOptions& call : {r.call, again}) {
        SendAllTo(r, plain, expert, 20, call);
        EXPECT_EQ(SendAllTo(r, balanced, expert, 20, call).plan.num_loans(), 1);
      }
    }
    // A loan would cost more than these rows.
    for (const ExpertParallel& experts : {plain, balanced}) SendAllTo(r, experts, 1, 2, r.call);

    for (const char* name : {"a", "b"}) {
      EXPECT_EQ(LoadOnPage(r, name), (r.rank == 0 ? Counters{0, 40, 4} : Counters{0, 0, 40}));
    }
    EXPECT_EQ(r.page.expert_layers[1].spare_experts, 1);
    EXPECT_EQ(r.page.dispatch_counters[1].rows_after_lending, r.rank == 0 ? 44 : 40);
    const Counters none(5);
    EXPECT_EQ(SumsOf(r, 0), (r.rank == 0 ? Counters{3, 0, 84, 84, 84} : none));
    EXPECT_EQ(SumsOf(r, 1), (r.rank == 0 ? Counters{3, 2, 84, 84, 44} : none));
    EXPECT_EQ(TrialsOf(r, 0), (r.rank == 0 ? Counters{84, 84, 44, 44, 44} : none));
    EXPECT_EQ(TrialsOf(r, 1), none);
  });
}

TEST_P(ExpertLoad, AStaticLayerIsPromisedNothing) {
  Run(2, [](Rank& r) {
    SendAllTo(r, r.Experts({.num_experts = 2, .max_tokens = 9, .capacity = 18}), 0, 9, r.call);
    EXPECT_THAT(LoadOnPage(r, "unnamed0"), ElementsAre(0, r.rank == 0 ? 18 : 0));
    EXPECT_EQ(SumsOf(r, 0), Counters(5));
    EXPECT_EQ(TrialsOf(r, 0), Counters(5));
  });
}

TEST_P(ExpertLoad, TheSampleOfALongJobStandsForAllOfAPeriodicLoad) {
  Run(2, [](Rank& r) {
    const ExpertParallel experts = r.Experts({.num_experts = 2, .loan_cost = LoanCost{1, 1}});
    r.page.dispatch_counters[0].count = 1 << 20;
    for (int i = 0; i < 256; ++i) SendAllTo(r, experts, 0, i % 2 == 0 ? 4 : 12, r.call);
    if (r.rank != 0) return;
    const uint64_t rows = TrialsOf(r, 0)[0];
    EXPECT_EQ(rows % 32, 0);
    EXPECT_NEAR(rows, 256 * 16, 256 * 4);  // Either half of the period alone is twice as far off.
    EXPECT_EQ(TrialsOf(r, 0)[2], rows / 2);
  });
}

TEST_P(ExpertLoad, ReportsAddUpFromTheHostAndTheDeviceAndFromThreads) {
  Run(1, [](Rank& r) {
    Session& session = *r.session;
    Must(session.ReportExperts("a", r.Upload({1, 0, 2}, DType::kInt32), {}, r.call.stream));
    Must(session.ReportExperts("a", r.Upload({10, 0, 20}, DType::kInt64),
                               r.Upload({3}, DType::kInt32), r.call.stream));
    InThreads(4, [&](int thread) {
      for (int i = 0; i < 100; ++i) {
        Must(session.ReportExperts("a", HostCounts{1, 0, 0}, 1));
        Must(session.ReportExperts(StrCat("b", i), HostCounts{thread}));
      }
    });
    EXPECT_THAT(LoadOnPage(r, "a"), ElementsAre(403, 411, 0, 22));
    EXPECT_THAT(LoadOnPage(r, "b99"), ElementsAre(0, 6));
    EXPECT_EQ(r.page.num_expert_layers, 101);
  });
}

TEST_P(ExpertLoad, ABadReportIsRefusedAndCountsNothing) {
  Run(1, [](Rank& r) {
    const auto error = [&](const auto&... arguments) {
      return ErrorOf(r.session->ReportExperts(arguments...));
    };
    const Tensor two = r.Upload({1, 2}, DType::kInt64);
    EXPECT_THAT(error("", HostCounts{1}), Mentions("name is empty"));
    EXPECT_THAT(error("a", HostCounts{}), Mentions("0 numbers", "from 1 to 4096"));
    EXPECT_THAT(error("a", HostCounts(4097)), Mentions("4097 numbers"));
    EXPECT_THAT(error("a", HostCounts{1, -2}), Mentions("counts[1] is -2"));
    EXPECT_THAT(error("a", HostCounts{1}, -1), Mentions("dropped is -1"));
    EXPECT_THAT(error("a", r.Upload({1}, kFloat)), Mentions("counts is fp32", "int32 or int64"));
    EXPECT_THAT(error("a", r.Upload({1, 2}, DType::kInt32, 2)), Mentions("a vector"));
    EXPECT_THAT(error("a", TensorView{nullptr, DType::kInt32, 2}), Mentions("null"));
    EXPECT_THAT(error("a", two, two), Mentions("dropped is int64 [2, 1]", "one number"));
    EXPECT_EQ(r.page.num_expert_layers, 0);

    const std::string negative =
        error("a", r.Upload({-1, 2}, DType::kInt32), TensorView(), r.call.stream);
    if (GetParam() == DeviceKind::kCpu) {
      EXPECT_THAT(negative, Mentions("counts[0] is -1"));
    } else {
      EXPECT_THAT(LoadOnPage(r, "a"), ElementsAre(0, 0, 2));
    }
  });
}

TEST_P(ExpertLoad, ALayerWithNoRoomIsNotedAndTrainingGoesOn) {
  Run(1, [](Rank& r) {
    Must(SendTo(r, r.Experts({.num_experts = kMaxExpertsPerLayer + 1}), {0, 1, 2, 3}, r.call));
    EXPECT_EQ(r.page.num_lost_loads, 1);
    const HostCounts wide(kMaxExpertsPerLayer, 1);
    for (int i = 0; i < 16; ++i) Must(r.session->ReportExperts(StrCat("wide", i), wide));
    EXPECT_EQ(r.page.num_lost_loads, 2);
    for (size_t i = 15; i <= kMaxExpertLayers; ++i) {
      Must(r.session->ReportExperts(StrCat("narrow", i), HostCounts{5}));
    }
    EXPECT_EQ(r.page.num_lost_loads, 3);
    EXPECT_THAT(LoadOnPage(r, "narrow255"), ElementsAre(0, 5));
  });
}

RUN_ON_EACH_DEVICE(ExpertLoad);

}  // namespace
}  // namespace muster::test
