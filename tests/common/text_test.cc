#include "common/text.h"

#include <algorithm>

#include <gtest/gtest.h>

#include "common/ops.h"

namespace muster {
namespace {

TEST(Text, NumbersInNamesSortAsNumbers) {
  const std::vector<std::string> sorted = {"a",    "n",     "n01", "n1",
                                           "n2",   "n2a",   "n10", "n99999999999999999999999",
                                           "r1n9", "r1n10", "r2n1"};
  for (size_t i = 0; i < sorted.size(); ++i) {
    for (size_t j = 0; j < sorted.size(); ++j) {
      EXPECT_EQ(NaturalLess(sorted[i], sorted[j]), i < j) << sorted[i] << " " << sorted[j];
    }
  }
}

TEST(Text, RanksAreFormattedAsRuns) {
  const std::vector<int> ranks = {0, 1, 2, 5, 7, 8};
  EXPECT_EQ(FormatRanks(ranks), "0-2, 5, 7-8");
  EXPECT_EQ(FormatRanks(ranks, 1), "0-2 and 3 more");
}

TEST(Text, PrintableKeepsUtf8AndNothingThatATerminalActsOn) {
  EXPECT_EQ(Printable("nœud-节点"), "nœud-节点");
  EXPECT_EQ(Printable("a\033[2J\n"), "a?[2J?");
  EXPECT_EQ(Printable("\xC2\x9B|\xC0\x80|\xED\xA0\x80|\xE8\x8A"), "??|??|???|??");
}

TEST(Text, PrintableKeepsRightToLeftLettersButNoControlOfDirection) {
  EXPECT_EQ(Printable("\u05D0\u0627\u2027\u202F"), "\u05D0\u0627\u2027\u202F");
  EXPECT_EQ(Printable("\xD8\x9C"), "??");
  for (const int code : {0x200E, 0x200F, 0x2028, 0x2029, 0x202A, 0x202E, 0x2066, 0x2069}) {
    const std::string control = {'\xE2', static_cast<char>(0x80 | (code >> 6 & 0x3F)),
                                 static_cast<char>(0x80 | (code & 0x3F))};
    EXPECT_EQ(Printable(control), "???") << code;
  }
}

TEST(Ops, OtherToolsNamesAreUnderstood) {
  EXPECT_EQ(CanonicalOpName(" All_Gather_Into_Tensor"), "all_gather");
  EXPECT_EQ(CanonicalOpName("isend"), "send");
  EXPECT_EQ(CanonicalOpName("Load Batch"), "load_batch");
}

TEST(Ops, BusBandwidthIsThatOfNcclTests) {
  EXPECT_EQ(BusBandwidthFactor("all_reduce", 2), 1);
  EXPECT_EQ(BusBandwidthFactor("all_reduce", 8), 1.75);
  EXPECT_EQ(BusBandwidthFactor("reduce_scatter_tensor", 4), 0.75);
  EXPECT_EQ(BusBandwidthFactor("all_to_all", 1), 0);
  EXPECT_EQ(BusBandwidthFactor("broadcast", 8), 1);
  EXPECT_EQ(BusBandwidthFactor("barrier", 8), std::nullopt);
  EXPECT_EQ(BusBandwidthFactor("all_reduce", 0), std::nullopt);
}

}  // namespace
}  // namespace muster
