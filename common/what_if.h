// What spare experts would do for a layer that has none.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace muster {

struct LendingTerms;

inline constexpr std::array kTriedSpareExperts = {0, 1, 2, 4};
using TriedRows = std::array<int64_t, kTriedSpareExperts.size()>;

// The busiest rank's rows, with each of those in place of `terms.spare_experts`.
TriedRows BusiestWithSpareExperts(std::span<const int64_t> rows_per_expert, LendingTerms terms);

}  // namespace muster
