#include "common/histogram.h"

#include <algorithm>
#include <cmath>
#include <random>

#include <gtest/gtest.h>

namespace muster {
namespace {

TEST(Histogram, PercentilesAreWithinAThirtySecondAndMergingLosesNothing) {
  std::mt19937_64 random(1);
  std::lognormal_distribution<double> durations(12, 4);
  std::vector<uint64_t> samples;
  Histogram whole;
  Histogram parts[3];
  for (int i = 0; i < 10'000; ++i) {
    whole.Add(samples.emplace_back(static_cast<uint64_t>(durations(random))));
    parts[i % 3].Add(samples.back());
  }
  std::ranges::sort(samples);
  for (int percent = 1; percent <= 100; ++percent) {
    const auto exact =
        static_cast<double>(samples[static_cast<size_t>(std::ceil(percent / 100.0 * 10'000)) - 1]);
    EXPECT_NEAR(static_cast<double>(whole.Percentile(percent / 100.0)), exact, exact / 32)
        << percent;
  }
  Histogram merged;
  for (const Histogram& part : parts) merged.Merge(part);
  EXPECT_EQ(merged, whole);
}

TEST(Histogram, OneSampleIsExactAtAnySize) {
  for (const uint64_t value : {uint64_t{0}, uint64_t{31}, uint64_t{1'000'003}, UINT64_MAX}) {
    Histogram histogram;
    histogram.Add(value);
    EXPECT_EQ(histogram.Percentile(0.5), value);
  }
  EXPECT_EQ(Histogram().Percentile(0.5), 0);
}

TEST(Histogram, BucketIndicesAreThoseThatJobFoldersHold) {
  Histogram histogram;
  for (const uint64_t value : {31, 32, 1'000'000}) histogram.Add(value);
  EXPECT_EQ(histogram.buckets(), (std::vector<Histogram::Bucket>{{31, 1}, {32, 1}, {270, 1}}));
}

}  // namespace
}  // namespace muster
