// The CPU's row arithmetic, in the widest vectors that this machine has.
#pragma once

#include "kernels/rows.h"

namespace muster::kernels::cpu {

void ReduceRows(const ReduceRowsArgs& args);
void ExpandWeighted(const ExpandWeightedArgs& args);

}  // namespace muster::kernels::cpu
