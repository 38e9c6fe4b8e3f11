#include "common/made_groups.h"

#include <gmock/gmock.h>

#include "common/must.h"

namespace muster {
namespace {

TEST(MadeGroups, AreNamedByTheirAxesAndAHintBreaksTies) {
  const Layout layout = Must(Layout::Create({.world = 16, .tp = 2, .pp = 2, .ep = 4}));
  const auto kind = [&](const std::vector<int>& members, std::string_view hint = "") {
    return KindOfGroup(layout, members, hint).value_or("none");
  };
  EXPECT_EQ(kind({6, 7}), "tp");
  EXPECT_EQ(kind({3, 11}), "pp");
  EXPECT_EQ(kind({0, 1, 8, 9}), "tp-pp");
  EXPECT_EQ(kind({1, 3, 5, 7}), "dp");
  EXPECT_EQ(kind({1, 3, 5, 7}, "ep"), "ep");
  EXPECT_EQ(kind({1, 3, 5, 7}, "tp"), "dp");
  EXPECT_EQ(kind({1, 2}), "none");
  EXPECT_EQ(kind({5}), "none");
  EXPECT_EQ(kind({5}, "cp"), "cp");
  EXPECT_EQ(kind({16, 17}), "none");
}

TEST(MadeGroups, RunsGiveTheRanksBackAndNonsenseIsRefused) {
  const std::vector<int> ranks = {0, 8, 16, 17, 18, 19, 40};
  EXPECT_EQ(RunsOf(ranks).size(), 3);
  EXPECT_EQ(RanksIn(RunsOf(ranks), 41), ranks);
  EXPECT_EQ(RanksIn(RunsOf(ranks), 40), std::nullopt);
  for (const RankRun& run : {RankRun{-1, 1, 2}, {0, 0, 2}, {0, 1, 0}, {1, INT32_MAX, INT32_MAX}}) {
    EXPECT_EQ(RanksIn({&run, 1}, 100), std::nullopt);
  }
}

}  // namespace
}  // namespace muster
