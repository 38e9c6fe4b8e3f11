#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace muster {

// Counts durations in buckets, 16 to each power of two, so that a percentile is within 1/32 of the
// true value. Merging histograms gives the same result as adding all their samples to one.
class Histogram {
 public:
  struct Bucket {
    uint32_t index;  // Stored in job folders: the mapping from values to indices must not change.
    uint64_t count;
    bool operator==(const Bucket&) const = default;
  };

  Histogram() = default;
  // Rebuilds a histogram from what its accessors returned.
  Histogram(const std::vector<Bucket>& buckets, uint64_t sum, uint64_t min, uint64_t max);

  void Add(uint64_t value);
  void Merge(const Histogram& other);

  // The nearest-rank percentile, for `fraction` in [0, 1]. 0 when empty.
  uint64_t Percentile(double fraction) const;

  uint64_t count() const { return count_; }
  uint64_t sum() const { return sum_; }
  uint64_t min() const { return min_; }
  uint64_t max() const { return max_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }

  bool operator==(const Histogram&) const = default;

 private:
  void AddToBucket(Bucket bucket);

  std::vector<Bucket> buckets_;  // Only those in use, by index.
  uint64_t count_ = 0;
  uint64_t sum_ = 0;
  uint64_t min_ = std::numeric_limits<uint64_t>::max();
  uint64_t max_ = 0;
};

}  // namespace muster
