// What `muster selftest` checks and measures. Each function is collective over its group.
#pragma once

#include "worker/programs/selftest/workbench.h"

namespace muster::selftest {

enum class Variant { kEager, kStatic, kFp8, kOverlap };

// Dispatch and combine, forward and backward, with ragged, skewed and empty ranks.
void CheckExperts(Workbench& bench, const Group& group, Engine engine, Variant variant);
// The same with spare experts, on loads that must make a group of several ranks lend. A whole layer
// must then match an unbalanced one.
void CheckBalancing(Workbench& bench, const Group& group, LoanCost loan_cost = {1, 2});
// All three forms, with an empty rank whose loss is NaN.
void CheckLoss(Workbench& bench, const Group& group);
void CheckAllReduce(Workbench& bench, const Group& group);

// One rank's average for one call.
struct Timing {
  float bytes;  // For a layer, a row for each other rank that a token reaches.
  float seconds;
};

struct ExpertTimings {
  Timing dispatch;
  Timing combine;
};

Timing TimeAllReduce(Workbench& bench, const Group& group);
ExpertTimings TimeExperts(Workbench& bench, const Group& group, Engine engine);

}  // namespace muster::selftest
