// What spare experts have gained a job, and what they would gain it.
#pragma once

#include <optional>
#include <vector>

#include "control/measurements/balancing.h"

namespace muster::client {

struct LendingOutlook {
  static LendingOutlook Of(const v1::GetExpertsResponse& answer);

  struct Layer {
    bool lends = false;           // It has spare experts, or has lent some earlier.
    std::vector<WhatIf> what_if;  // Empty if it has some, or fewer than two ranks, or no rows.
    bool is_from_totals = false;  // No dispatch of it was tried, so it may be unable to lend.
  };
  struct Gain {
    int spare_experts;
    double gain;
  };

  std::vector<Layer> layers;  // In the answer's order.
  // These are shares of the busiest ranks' rows in all layers, since each waits for its own.
  std::optional<double> gain;  // If a layer lends.
  std::vector<Gain> what_if;   // A layer that is known only from totals is taken to gain nothing.
};

}  // namespace muster::client
