#include "client/analysis/expert_placement.h"

#include <numeric>
#include <random>

#include <google/protobuf/text_format.h>

#include "client/analysis/spare_experts.h"
#include "tests/support/matchers.h"

namespace muster::test {
namespace {

using client::ExpertPlacement;
using client::LendingOutlook;
using client::PlaceExperts;
using ::testing::ElementsAre;

// The least that the busiest rank can have, by trying every placement.
uint64_t BestByBruteForce(const std::vector<uint64_t>& rows, int num_ranks) {
  std::vector<size_t> owners(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) owners[i] = i * num_ranks / rows.size();
  uint64_t best = UINT64_MAX;
  do {
    std::array<uint64_t, 4> by_rank = {};
    for (size_t i = 0; i < rows.size(); ++i) by_rank[owners[i]] += rows[i];
    best = std::min(best, std::ranges::max(by_rank));
  } while (std::ranges::next_permutation(owners).found && owners[0] == 0);  // Ranks are alike.
  return best;
}

// Even, or with a few hot experts.
std::vector<uint64_t> RandomRows(int num_experts, bool is_skewed, std::mt19937& random) {
  std::vector<uint64_t> rows(num_experts);
  for (uint64_t& each : rows) each = is_skewed ? 100'000 / (10 + random() % 200) : random() % 1000;
  return rows;
}

void ExpectConsistent(const ExpertPlacement& placement, const std::vector<uint64_t>& rows) {
  const size_t share = rows.size() / placement.experts.size();
  std::vector<int> times_placed(rows.size());
  int num_moved = 0;
  for (size_t rank = 0; rank < placement.experts.size(); ++rank) {
    uint64_t sum = 0;
    for (const int expert : placement.experts[rank]) {
      sum += rows[expert];
      ++times_placed[expert];
      num_moved += expert / share != rank ? 1 : 0;
    }
    EXPECT_EQ(placement.experts[rank].size(), share);
    EXPECT_EQ(placement.rows[rank], sum);
  }
  EXPECT_THAT(times_placed, ::testing::Each(1));
  EXPECT_EQ(placement.most_rows, std::ranges::max(placement.rows));
  EXPECT_EQ(placement.num_moved, num_moved);
}

TEST(PlaceExperts, PartsTwoHotExperts) {
  const ExpertPlacement placement = PlaceExperts(std::vector<uint64_t>{90, 80, 10, 20, 5, 5}, 3);
  EXPECT_EQ(placement.most_rows, 95);
  const ExpertPlacement pair = PlaceExperts(std::vector<uint64_t>{90, 80, 10, 20}, 2);
  EXPECT_THAT(pair.rows, ElementsAre(100, 100));
  EXPECT_EQ(pair.num_moved, 2);
}

TEST(PlaceExperts, MovesNothingUnlessTheBusiestRankGains) {
  const std::vector<uint64_t> rows = {100, 0, 9, 8, 1, 2};
  for (const int num_ranks : {1, 3, 6}) EXPECT_EQ(PlaceExperts(rows, num_ranks).num_moved, 0);
  EXPECT_THAT(PlaceExperts(std::vector<uint64_t>(4), 2).experts,
              ElementsAre(ElementsAre(0, 1), ElementsAre(2, 3)));
}

TEST(PlaceExperts, IsCloseToBruteForceOnSmallCases) {
  std::mt19937 random(7);
  int num_best = 0;
  double worst = 1;
  for (const auto& [num_experts, num_ranks] : {std::pair(8, 2), {12, 2}, {9, 3}, {8, 4}}) {
    for (int trial = 0; trial < 100; ++trial) {
      const std::vector<uint64_t> rows = RandomRows(num_experts, trial % 2 == 1, random);
      const ExpertPlacement placement = PlaceExperts(rows, num_ranks);
      ExpectConsistent(placement, rows);
      const uint64_t best = BestByBruteForce(rows, num_ranks);
      num_best += placement.most_rows == best ? 1 : 0;
      worst = std::max(worst, static_cast<double>(placement.most_rows) / static_cast<double>(best));
    }
  }
  std::cout << "The best in " << num_best << " of 400, and at worst " << worst << " times it.\n";
  EXPECT_GE(num_best, 300);
  EXPECT_LE(worst, 1.05);
}

TEST(PlaceExperts, NearlyEvensOutALargeLayer) {
  std::mt19937 random(8);
  for (const auto& [num_experts, num_ranks] : {std::pair(256, 32), {4096, 2}, {4096, 256}}) {
    const std::vector<uint64_t> rows = RandomRows(num_experts, /*is_skewed=*/false, random);
    const ExpertPlacement placement = PlaceExperts(rows, num_ranks);
    ExpectConsistent(placement, rows);
    EXPECT_LE(placement.most_rows * num_ranks, std::reduce(rows.begin(), rows.end()) * 101 / 100);
  }
}

LendingOutlook OutlookFor(const std::string& text) {
  v1::GetExpertsResponse answer;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &answer));
  return LendingOutlook::Of(answer);
}

constexpr char kOnlyTotals[] =
    "layers { rows: 400 rows_per_expert: [0, 400, 0, 0] rows_per_rank: [400, 0] }";

TEST(SpareExperts, TotalsGiveALayerAnEstimateAndTheJobNoPromise) {
  const LendingOutlook outlook = OutlookFor(kOnlyTotals);
  EXPECT_TRUE(outlook.layers[0].is_from_totals);
  ASSERT_EQ(outlook.layers[0].what_if.size(), 3);
  for (const WhatIf& it : outlook.layers[0].what_if) {
    EXPECT_EQ(std::tuple(it.imbalance_before(), it.imbalance_after(), it.gain()),
              std::tuple(2, 1, 0.5));
  }
  EXPECT_TRUE(outlook.what_if.empty());
  EXPECT_EQ(outlook.gain, std::nullopt);
}

TEST(SpareExperts, EachLayerWeighsAsMuchAsItsBusiestRanks) {
  const LendingOutlook outlook = OutlookFor(std::string(kOnlyTotals) + R"(
      layers { balancing { spare_experts: 1 busiest_rows_before: 200 gain: 0.5 } }
      layers { balancing { busiest_rows_before: 400 } what_if { spare_experts: 2 gain: 0.125 } })");
  EXPECT_EQ(outlook.gain, 0.1);
  ASSERT_EQ(outlook.what_if.size(), 1);
  EXPECT_EQ(outlook.what_if[0].spare_experts, 2);
  EXPECT_EQ(outlook.what_if[0].gain, 0.05);
  EXPECT_TRUE(outlook.layers[1].lends);
  EXPECT_FALSE(outlook.layers[2].lends || outlook.layers[2].is_from_totals);
}

TEST(SpareExperts, NeedsRowsAndRanksToLendToAndALayerThatDoesNotYet) {
  const LendingOutlook outlook = OutlookFor(R"(
      layers { rows: 0 rows_per_expert: [0, 0] rows_per_rank: [0, 0] }
      layers { rows: 9 rows_per_expert: [9, 0] rows_per_rank: [9] }
      layers { rows: 9 rows_per_expert: [9, 0, 0] }
      layers { rows: 9 rows_per_expert: [9, 0] rows_per_rank: [9, 0]
               balancing { spare_experts: 1 } })");
  ASSERT_EQ(outlook.layers.size(), 4);
  for (const LendingOutlook::Layer& layer : outlook.layers) {
    EXPECT_TRUE(layer.what_if.empty());
    EXPECT_FALSE(layer.is_from_totals);
  }
}

}  // namespace
}  // namespace muster::test
