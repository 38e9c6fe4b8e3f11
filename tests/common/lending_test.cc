#include "common/lending.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include <gmock/gmock.h>

namespace muster {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Ge;
using ::testing::IsEmpty;
using ::testing::Lt;
using Counts = std::vector<int64_t>;
using HostOf = std::vector<int32_t>;

double ImbalanceAfter(const Counts& rows, const LendingTerms& terms) {
  const Counts by_rank =
      RowsPerRank(rows, static_cast<int>(terms.host_of.size()), PlanLoans(rows, terms));
  return static_cast<double>(std::ranges::max(by_rank) * std::ssize(by_rank)) /
         static_cast<double>(std::reduce(by_rank.begin(), by_rank.end()));
}

Counts SkewedRows(int num_experts, double median, double sigma, std::mt19937& random) {
  std::lognormal_distribution<double> rows(std::log(median), sigma);
  Counts counts(num_experts);
  std::ranges::generate(counts, [&] { return static_cast<int64_t>(rows(random)); });
  return counts;
}

TEST(PlanLoans, LendsTheLargestExpertOfTheBusiestRank) {
  EXPECT_THAT(PlanLoans(Counts{100, 500, 150, 50}, {HostOf{0, 0}, 2}),
              ElementsAre(Loan{1, 1, 0, 200}));
}

TEST(PlanLoans, SpreadsOneHotExpertWithOneSlotOnEachRank) {
  for (const int num_ranks : {2, 8, 64}) {
    for (const int ranks_per_host : {1, 8}) {
      HostOf hosts(num_ranks);
      for (int rank = 0; rank < num_ranks; ++rank) hosts[rank] = rank / ranks_per_host;
      Counts rows(size_t{4} * num_ranks);
      rows[5] = int64_t{4096} * num_ranks;
      EXPECT_EQ(ImbalanceAfter(rows, {hosts, 1, 1, 32, 128}), 1);
    }
  }
}

TEST(PlanLoans, LendsLessWhereEveningAllRanksOutWouldCostTooMuch) {
  const HostOf hosts(64);
  Counts rows(64);
  rows[0] = 6400;
  const std::vector<Loan> loans = PlanLoans(rows, {hosts, 1, 1, 150, 150});
  EXPECT_THAT(loans.size(), AllOf(Ge(1), Lt(42)));  // 42 would cost as much as the whole expert.
}

TEST(PlanLoans, LendsNothingThatWouldNotPay) {
  const HostOf hosts(3);
  EXPECT_THAT(PlanLoans(Counts{0, 0, 0}, {hosts, 1}), IsEmpty());
  EXPECT_THAT(PlanLoans(Counts{7, 7, 7}, {hosts, 1}), IsEmpty());
  EXPECT_THAT(PlanLoans(Counts{900, 0, 0}, {hosts, 0}), IsEmpty());
  EXPECT_THAT(PlanLoans(Counts{900, 0}, {HostOf{0}, 1}), IsEmpty());
  EXPECT_THAT(PlanLoans(Counts{600, 400, 500}, {hosts, 1, 1, 100, 100}), IsEmpty());
  EXPECT_THAT(PlanLoans(Counts{600, 400, 500}, {hosts, 1, 1, 99, 99}),
              ElementsAre(Loan{0, 1, 0, 100}));
  EXPECT_THAT(PlanLoans(Counts{600, 400, 500}, {hosts, 1, 1, 50, 50, 50}), IsEmpty());
  EXPECT_THAT(PlanLoans(Counts{600, 400, 500}, {hosts, 1, 1, 50, 50, 49}),
              ElementsAre(Loan{0, 1, 0, 100}));
  // Both ranks pad to two blocks.
  EXPECT_THAT(PlanLoans(Counts{256, 129}, {HostOf{0, 0}, 1, 128}), IsEmpty());
}

TEST(PlanLoans, LeavesAHostOnlyWhereThatGainsMore) {
  const HostOf hosts = {0, 0, 1, 1};
  const LendingTerms terms = {hosts, 2, 1, 10, 100};
  // Each host can even itself out, though the emptiest rank is on the other one.
  EXPECT_THAT(PlanLoans(Counts{1500, 500, 1900, 100}, terms),
              ElementsAre(Loan{0, 1, 0, 500}, Loan{2, 3, 0, 900}));
  // A loan to the other host would take only 50 rows more off the busiest rank.
  EXPECT_THAT(PlanLoans(Counts{1500, 600, 950, 950}, terms), ElementsAre(Loan{0, 1, 0, 450}));
  EXPECT_EQ(ImbalanceAfter({1500, 1500, 500, 500}, terms), 1);
}

TEST(PlanLoans, TwoSlotsEvenOutLoadsAsSkewedAsRealOnes) {
  std::mt19937 random(1);
  const HostOf hosts(8);
  for (int round = 0; round < 200; ++round) {
    EXPECT_LT(ImbalanceAfter(SkewedRows(64, 20000, 1, random), {hosts, 2, 1, 32, 128}), 1.02);
  }
}

void ExpectSound(const Counts& rows, const LendingTerms& terms, const std::vector<Loan>& loans) {
  const size_t share = rows.size() / terms.host_of.size();
  const auto padded = [&](int64_t count) { return count + (-count & (terms.alignment - 1)); };
  const auto busiest = [&](const Counts& own, std::span<const Loan> made) {
    Counts by_rank(terms.host_of.size());
    for (size_t e = 0; e < own.size(); ++e) by_rank[e / share] += padded(own[e]);
    for (const Loan& loan : made) by_rank[loan.borrower] += padded(loan.rows);
    return std::ranges::max(by_rank);
  };
  Counts left = rows;
  std::set<std::pair<int, int>> slots;
  std::pair previous(-1, -1);
  Counts spent(terms.host_of.size());
  for (const Loan& loan : loans) {
    const size_t owner = loan.expert / share;
    EXPECT_NE(loan.borrower, owner);
    EXPECT_GT(loan.rows, 0);
    EXPECT_GE(left[loan.expert] -= loan.rows, 0);
    EXPECT_LT(loan.slot, terms.spare_experts);
    EXPECT_TRUE(slots.emplace(loan.borrower, loan.slot).second);
    EXPECT_LT(std::exchange(previous, {loan.expert, loan.borrower}),
              std::pair(loan.expert, loan.borrower));
    const bool is_inside = terms.host_of[owner] == terms.host_of[loan.borrower];
    for (const size_t rank : {owner, static_cast<size_t>(loan.borrower)}) {
      spent[rank] += is_inside ? terms.cost_inside_host : terms.cost_between_hosts;
    }
  }
  for (const auto& [rank, slot] : slots) EXPECT_TRUE(slot == 0 || slots.contains({rank, slot - 1}));
  EXPECT_LT(busiest(left, loans) + std::ranges::max(spent), busiest(rows, {}));
}

TEST(PlanLoans, EveryPlanIsSoundAndPays) {
  std::mt19937 random(2);
  const auto up_to = [&](int most) { return static_cast<int32_t>(random() % (most + 1)); };
  int num_lending = 0;
  for (int round = 0; round < 3000; ++round) {
    HostOf hosts(1 + up_to(11));
    std::ranges::generate(hosts, [&] { return up_to(round % 4); });
    const int64_t cost = up_to(1) == 0 ? 0 : up_to(40);
    const LendingTerms terms = {hosts, 1 + up_to(3), 1 << up_to(4), cost, cost * (1 + up_to(4))};
    const Counts rows = SkewedRows(static_cast<int>(hosts.size()) * (1 + up_to(4)), 1 + up_to(200),
                                   0.1 + up_to(2), random);
    const std::vector<Loan> loans = PlanLoans(rows, terms);
    if (loans.empty()) continue;
    ++num_lending;
    SCOPED_TRACE(round);
    ExpectSound(rows, terms, loans);
  }
  EXPECT_GT(num_lending, 1500);
}

}  // namespace
}  // namespace muster
