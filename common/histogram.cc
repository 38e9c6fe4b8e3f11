#include "common/histogram.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace muster {
namespace {

constexpr uint32_t kSubBucketBits = 4;
constexpr uint32_t kSubBuckets = 1 << kSubBucketBits;

// A value keeps its five leading bits, so values below 32 are exact.
constexpr uint32_t IndexOf(uint64_t value) {
  const auto shift = static_cast<uint32_t>(std::bit_width(value >> (kSubBucketBits + 1)));
  return shift * kSubBuckets + static_cast<uint32_t>(value >> shift);
}

constexpr uint32_t kMaxIndex = IndexOf(std::numeric_limits<uint64_t>::max());

uint64_t MiddleOf(uint32_t index) {
  const uint32_t shift = std::max(index / kSubBuckets, 1U) - 1;
  return (uint64_t{index - shift * kSubBuckets} << shift) + (uint64_t{1} << shift) / 2;
}

}  // namespace

Histogram::Histogram(const std::vector<Bucket>& buckets, uint64_t sum, uint64_t min, uint64_t max)
    : sum_(sum), min_(min), max_(max) {
  buckets_.reserve(buckets.size());
  for (const Bucket& bucket : buckets) {
    AddToBucket({std::min(bucket.index, kMaxIndex), bucket.count});
  }
}

void Histogram::Add(uint64_t value) {
  AddToBucket({IndexOf(value), 1});
  sum_ += value;
  min_ = std::min(min_, value);
  max_ = std::max(max_, value);
}

void Histogram::Merge(const Histogram& other) {
  for (const Bucket& bucket : other.buckets_) AddToBucket(bucket);
  sum_ += other.sum_;
  min_ = std::min(min_, other.min_);
  max_ = std::max(max_, other.max_);
}

uint64_t Histogram::Percentile(double fraction) const {
  const auto wanted = static_cast<uint64_t>(std::ceil(fraction * static_cast<double>(count_)));
  uint64_t seen = 0;
  for (const Bucket& bucket : buckets_) {
    seen += bucket.count;
    if (seen >= wanted) return std::min(std::max(MiddleOf(bucket.index), min_), max_);
  }
  return 0;
}

void Histogram::AddToBucket(Bucket bucket) {
  const bool is_last = buckets_.empty() || buckets_.back().index < bucket.index;
  const auto place = is_last ? buckets_.end()
                             : std::ranges::lower_bound(buckets_, bucket.index, {}, &Bucket::index);
  if (place != buckets_.end() && place->index == bucket.index) {
    place->count += bucket.count;
  } else {
    buckets_.insert(place, bucket);
  }
  count_ += bucket.count;
}

}  // namespace muster
