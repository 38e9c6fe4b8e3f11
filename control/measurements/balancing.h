// What lending experts has done for a layer, or would do.
#pragma once

#include <vector>

#include "control/measurements/expert_sums.h"

namespace muster {

using Balancing = v1::GetExpertsResponse::Balancing;
using WhatIf = v1::GetExpertsResponse::WhatIf;

// `sum` has at least one dispatch.
Balancing DescribeBalancing(const ExpertSums::Sum& sum);

// For each number of spare experts that was tried. Empty if none was, or the layer has some now.
std::vector<WhatIf> DescribeWhatIf(const v1::DispatchSums& sums, int num_ranks);

// The same for a layer of which only totals are known. It is as if they were one dispatch, on one
// host, and loans cost nothing.
std::vector<WhatIf> WhatIfFromTotals(const v1::GetExpertsResponse::Layer& layer);

}  // namespace muster
