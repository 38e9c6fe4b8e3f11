// A whole layer, forward and backward, as a trainer runs it.
//
// An expert turns x into scale * gains * x + biases, on the host. Its three weights have three
// types. Every number is positive, so no sum cancels, and rounding stays small beside each result.
#pragma once

#include <string>
#include <vector>

#include "worker/programs/selftest/workbench.h"

namespace muster::selftest {

struct LayerResult {
  bool operator==(const LayerResult&) const = default;

  std::string name;
  DType dtype;
  Floats values;
};

// Routes as `problem` says, with tokens and experts of its own. Returns this rank's output and all
// its gradients. Collective.
std::vector<LayerResult> RunWholeLayer(const Problem& problem, Workbench& bench,
                                       const Group& group);

// Complains unless those are, within rounding, what they are with no spare experts. Collective.
void CheckWholeLayer(const Problem& problem, Workbench& bench, const Group& group);

}  // namespace muster::selftest
