// Layers with spare experts, against the reference and against layers with none.
#include <deque>

#include "common/lending.h"
#include "common/text.h"
#include "tests/support/ranks/trials.h"
#include "worker/programs/selftest/survey.h"
#include "worker/programs/selftest/whole_layer.h"

#ifdef MUSTER_SIMULATED_GPU
#include "tests/support/sim/simulator.h"
#endif

namespace muster::test {
namespace {

using ::testing::ElementsAre;

constexpr Transport kBothTransports[] = {Transport::kPeer, Transport::kNetwork};

void AddSpares(Problem& problem, std::mt19937& random) {
  problem.spare_experts = Pick(random, {1, 1, 2, 2, 5});
  problem.loan_cost.inside_host = Pick(random, {0, 1, 1, 4});
  problem.loan_cost.between_hosts = problem.loan_cost.inside_host + Pick(random, {0, 0, 6});
  problem.transport = kBothTransports[random() % 2];
  problem.fp8 = random() % 4 == 0;
  problem.overlap = random() % 3 == 0;
  problem.lends_in_dispatch = random() % 2 == 0;
  constexpr DType kTypes[] = {DType::kBFloat16,   DType::kFloat16, DType::kFloat32,
                              DType::kFloat8E4M3, DType::kInt32,   DType::kInt64};
  for (int count = Pick(random, {1, 2, 5}); count > 0; --count) {
    const DType dtype = kTypes[Pick(random, {0, 0, 1, 1, 2, 2, 2, 3, 4, 5})];
    problem.expert_weights.push_back({dtype, Pick(random, {1, 3, 8, 64, 67})});
  }
}

// A layer of fp32 with weights of two types, which lends wherever that saves a row.
Problem Lending(Problem problem, const std::vector<int>& counts, Skew skew, unsigned seed = 1) {
  std::mt19937 random(seed);
  problem.expert_weights = {{DType::kBFloat16, 5}, {kFloat, 16}};
  problem.AddTokens(counts, skew, random);
  return problem;
}

// With the loans that a layer makes for this problem. Collective.
Trial Surveyed(Rank& r, const Problem& problem) {
  const std::optional<Loans> loans = SurveyLoans(problem, r, r.world);
  if (!loans) throw std::runtime_error("there is no reference for these loans");
  std::mt19937 random(3);
  return {problem, random, *loans};
}

std::vector<Loan> PlannedLoans(const Problem& problem, const std::vector<int>& hosts) {
  std::vector<int64_t> counts(problem.num_experts);
  for (const Floats& ids : problem.ids) {
    for (const float id : ids) {
      if (id >= 0) ++counts[static_cast<size_t>(id)];
    }
  }
  return PlanLoans(counts, {hosts, problem.spare_experts, problem.alignment,
                            problem.loan_cost.inside_host, problem.loan_cost.between_hosts});
}

// Three seeds in four give a problem that lends, if there are several ranks.
Problem ProblemOf(int seed, const std::vector<int>& hosts) {
  std::mt19937 random(seed);
  for (int draw = 0; draw < 100; ++draw) {
    Problem problem = RandomProblem(static_cast<int>(hosts.size()), random, AddSpares);
    if (hosts.size() == 1 || seed % 4 == 3 || !PlannedLoans(problem, hosts).empty()) return problem;
  }
  throw std::runtime_error("the planner never lends");
}

// The layer must have given the planner the group's counts and its own terms, and followed it.
void ExpectThePlannersLoans(const Trial& trial, const std::vector<int>& hosts) {
  const Problem& problem = trial.problem;
  const std::vector<Loan> loans = PlannedLoans(problem, hosts);
  EXPECT_EQ(trial.reference.num_loans(), std::ssize(loans));
  for (const auto& [expert, borrower, slot, rows] : loans) {
    const int block = problem.experts_per_rank() + slot;
    EXPECT_EQ(trial.reference.Experts(borrower)[block], expert);
    EXPECT_EQ(trial.reference.RowsPerExpert(borrower)[block],
              (rows + problem.alignment - 1) / problem.alignment * problem.alignment);
  }
}

struct SecondStream final : Workbench {
  using Workbench::Workbench;
  void Complain(const std::string& finding) override { ADD_FAILURE() << finding; }
};

class Balance : public OnEachDevice {
 protected:
  // MUSTER_TEST_SEEDS runs more.
  static void CheckRandom(const std::vector<int>& hosts, int first_seed) {
    const int64_t usual = (GetParam() == DeviceKind::kCpu ? 48 : 14) / (1 + std::ssize(hosts));
    const int64_t num_seeds = ParseInt(Variable("MUSTER_TEST_SEEDS")).value_or(usual);
    const ScopedHosts placed(hosts);
    Run(static_cast<int>(hosts.size()), [&](Rank& r) {
      for (int seed = first_seed; seed < first_seed + num_seeds; ++seed) {
        SCOPED_TRACE(StrCat("seed ", seed));
#ifdef MUSTER_SIMULATED_GPU
        sim::SetThreadOrder(static_cast<sim::ThreadOrder>(seed % 3));
#endif
        const Trial trial = Surveyed(r, ProblemOf(seed, hosts));
        ExpectThePlannersLoans(trial, hosts);
        CheckTrial(trial, r, r.world);
        CheckWholeLayer(trial.problem, r, r.world);
      }
    });
  }
};

TEST_P(Balance, OneRankMatchesTheReference) { CheckRandom({0}, 4100); }
TEST_P(Balance, TwoRanksMatchTheReference) { CheckRandom({0, 0}, 4200); }
TEST_P(Balance, ThreeHostsOfOneMatchTheReference) { CheckRandom({0, 1, 2}, 4300); }
TEST_P(Balance, TwoHostsOfTwoMatchTheReference) { CheckRandom({0, 0, 1, 1}, 4400); }
TEST_P(Balance, InterleavedHostsMatchTheReference) { CheckRandom({0, 1, 0, 1, 0}, 4500); }
TEST_P(Balance, UnequalHostsMatchTheReference) { CheckRandom({0, 1, 1, 2, 2, 2}, 4600); }
TEST_P(Balance, EightRanksMatchTheReference) { CheckRandom(std::vector(8, 0), 4800); }

TEST_P(Balance, OneSpareEachSpreadsOneHotExpertOverAllRanks) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 0, 0, 0, 0, 1, 1, 1}}) {
    const ScopedHosts placed(hosts);
    const int num_ranks = static_cast<int>(hosts.size());
    Problem problem =
        Lending({.num_experts = 2 * num_ranks, .spare_experts = 1, .loan_cost = {1, 2}},
                std::vector(num_ranks, 41), Skew::kNone);
    for (Floats& ids : problem.ids) std::ranges::fill(ids, 3);
    Run(num_ranks, [&](Rank& r) {
      const Trial trial = Surveyed(r, problem);
      CheckTrial(trial, r, r.world);
      EXPECT_THAT(trial.reference.Experts(r.rank),
                  ElementsAre(2 * r.rank, 2 * r.rank + 1, r.rank == 1 ? -1 : 3));
      EXPECT_LE(trial.reference.NumRows(r.rank), 1.05 * 41);
    });
  }
}

TEST_P(Balance, AnEvenLoadLendsNothingAndChangesNoBit) {
  Problem problem = Lending({.num_experts = 6, .top_k = 2, .hidden = 8, .spare_experts = 2},
                            {9, 0, 12}, Skew::kNone);
  for (Floats& ids : problem.ids) {
    for (size_t slot = 0; slot < ids.size(); ++slot) ids[slot] = static_cast<float>(slot % 6);
  }
  Problem unbalanced = problem;
  unbalanced.spare_experts = 0;
  Run(3, [&](Rank& r) {
    const Trial trial = Surveyed(r, problem);
    EXPECT_EQ(trial.reference.num_loans(), 0);
    CheckTrial(trial, r, r.world);
    const std::vector<LayerResult> wanted = RunWholeLayer(unbalanced, r, r.world);
    EXPECT_TRUE(RunWholeLayer(problem, r, r.world) == wanted);
  });
}

TEST_P(Balance, ByDefaultAFewRowsAreNotWorthALoanAndManyAre) {
  Run(2, [](Rank& r) {
    const ExpertParallel experts = r.Experts({.num_experts = 2, .spare_experts = 1});
    const auto num_loans = [&](int64_t num_tokens) {
      const Tensor zeros = r.Zeros(kFloat, num_tokens);
      const Tensor ids = r.Zeros(DType::kInt32, num_tokens);
      return Must(experts.Dispatch(zeros, ids, zeros, r.call)).plan.num_loans();
    };
    EXPECT_EQ(num_loans(4), 0);
    EXPECT_EQ(num_loans(GetParam() == DeviceKind::kCpu ? 500 : 3000), 1);
  });
}

TEST_P(Balance, ResultsRepeatBitForBitOnEitherTransport) {
  const ScopedHosts placed({0, 0, 1, 1});
  const Problem problem = Lending(
      {.num_experts = 8, .top_k = 3, .hidden = 8, .dtype = DType::kBFloat16, .spare_experts = 2},
      {20, 9, 0, 14}, Skew::kOneExpert);
  std::vector<LayerResult> first[4];  // Each rank touches only its own.
  for (const Transport transport : {Transport::kPeer, Transport::kPeer, Transport::kNetwork}) {
    Run(4, [&](Rank& r) {
      Problem again = problem;
      again.transport = transport;
      again.lends_in_dispatch = !first[r.rank].empty();
      const std::vector<LayerResult> results = RunWholeLayer(again, r, r.world);
      if (first[r.rank].empty()) first[r.rank] = results;
      EXPECT_TRUE(results == first[r.rank]);
      EXPECT_GE(Surveyed(r, again).reference.num_loans(), 3);
    });
  }
}

// The dispatches alternate between two streams, and nothing waits in between but for their counts.
TEST_P(Balance, SeveralPlansOfOneLayerKeepTheirOwnLoans) {
  const ScopedHosts placed({0, 0, 1});
  Run(3, [](Rank& r) {
    SecondStream aside(r.world);
    for (const Transport transport : kBothTransports) {
      const Problem shape = {
          .num_experts = 6, .top_k = 2, .hidden = 8, .transport = transport, .spare_experts = 2};
      const Trial trials[] = {Surveyed(r, Lending(shape, {9, 3, 0}, Skew::kFirstRank)),
                              Surveyed(r, Lending(shape, {5, 30, 11}, Skew::kOneExpert)),
                              Surveyed(r, Lending(shape, {2, 2, 2}, Skew::kAllSkipped)),
                              Surveyed(r, Lending(shape, {0, 4, 3}, Skew::kFirstRank))};
      EXPECT_NE(trials[0].reference.Experts(r.rank), trials[1].reference.Experts(r.rank));
      const ExpertParallel experts = r.Experts(shape.Options());
      std::deque<Attempt> attempts;
      for (const Trial& trial : trials) {
        Workbench* const benches[] = {&r, &aside};
        attempts.emplace_back(trial, *benches[attempts.size() % 2], r.world, experts);
      }
      for (Attempt& attempt : attempts) attempt.Dispatch();
      for (const int i : {2, 0, 3, 1}) attempts[i].Borrow();
      for (const int i : {1, 3, 2, 0}) attempts[i].Replay().Combine().Backward();
      for (const Attempt& attempt : attempts) attempt.Check();
    }
  });
}

// Two ranks have most tokens, whose slots travel in threes. So their messages have room for more
// records than they carry. Zeros there would pass for a row's index, and ones for a wild one.
TEST_P(Balance, WhatWasInMemoryBeforeMakesNoDifference) {
  const ScopedHosts placed({0, 0, 1, 1});
  Run(4, [](Rank& r) {
    for (const Transport transport : kBothTransports) {
      const Trial trial = Surveyed(r, Lending({.num_experts = 8,
                                               .top_k = 3,
                                               .hidden = 4,
                                               .alignment = 2,
                                               .transport = transport,
                                               .spare_experts = 2},
                                              {0, 24, 2, 30}, Skew::kOneExpert));
      EXPECT_GE(trial.reference.num_loans(), 3);
      const ExpertParallel experts = r.Experts(trial.problem.Options());
      const ExpertParallel other = r.Experts({.num_experts = 4, .transport = transport});
      const Tensor everyone = r.Upload({0, 1, 2, 3}, DType::kInt32, 4);
      for (const uint8_t byte : {0x00, 0x01}) {
        r.garbage = byte;
        const auto soil_peer_memory = [&] {
          const Tensor token = {Must(r.call.allocator->Allocate(8192, r.call.stream)), kFloat, 1,
                                2048};
          Must(other.Dispatch(token, everyone, r.Zeros(kFloat, 1, 4), r.call));
        };
        Attempt attempt(trial, r, r.world, experts);
        for (const auto call : {&Attempt::Dispatch, &Attempt::Borrow, &Attempt::Combine,
                                &Attempt::Backward, &Attempt::Replay}) {
          soil_peer_memory();
          (attempt.*call)();
        }
        attempt.Check();
      }
    }
  });
}

// A GPU counts slots in tiles, and a loan's rows begin and end inside some of them.
TEST_P(Balance, ManyTokensAndLargeWeightsMatchTheReference) {
  Run(3, [](Rank& r) {
    for (const Transport transport : kBothTransports) {
      Problem problem =
          Lending({.num_experts = 6, .top_k = 8, .transport = transport, .spare_experts = 2},
                  {100, 0, 45}, Skew::kFirstRank);
      problem.lends_in_dispatch = transport == Transport::kPeer;
      problem.expert_weights = {{DType::kFloat8E4M3, 3}, {DType::kFloat16, 9001}, {kFloat, 4096}};
      const Trial trial = Surveyed(r, problem);
      EXPECT_GE(trial.reference.num_loans(), 2);
      CheckTrial(trial, r, r.world);
    }
  });
}

// The second stream is behind. The first gets the plan's memory back, and overwrites it.
TEST_P(Balance, APlanOutlivesCallsOnAnotherStreamAndThread) {
  Run(2, [](Rank& r) {
    const ExpertParallel experts =
        r.Experts({.num_experts = 2, .spare_experts = 1, .loan_cost = LoanCost()});
    const Tensor ones = r.Upload({1, 1}, kFloat);
    const Tensor own = r.Upload({r.rank == 0 ? 5.0F : 7.0F}, kFloat);
    Plan plan = Must(experts.Dispatch(ones, r.Zeros(DType::kInt32, 2), ones, r.call)).plan;
    r.Finish();

    SecondStream aside(r.world);
    std::swap(r.call, aside.call);
    r.Sleep(std::chrono::milliseconds(20));
    std::swap(r.call, aside.call);
    const Tensor borrowed = Must(experts.Borrow({own}, plan, aside.call)).at(0);
    Tensor returned;
    InThreads(1, [&](int /*only*/) {
      returned = Must(experts.BorrowBackward({own}, std::exchange(plan, {}), aside.call)).at(0);
    });
    std::vector<Buffer> taken(16);
    r.garbage = 0x80;
    for (Buffer& buffer : taken) buffer = Must(r.call.allocator->Allocate(256, r.call.stream));
    r.Finish();
    EXPECT_THAT(aside.Read(borrowed), ElementsAre(r.rank == 0 ? 0 : 5));
    EXPECT_EQ(aside.Read(returned), (r.rank == 0 ? Floats{7} : Floats{}));
  });
}

RUN_ON_EACH_DEVICE(Balance);

}  // namespace
}  // namespace muster::test
