#pragma once

#include "kernels/kernels.h"

namespace muster::kernels {

// Launches on the calling thread's current device.
class CudaKernels final : public Kernels {
 public:
  Status ForEach(int64_t count, const IndexKernel& kernel, Stream stream) const override;
  size_t CountWorkspaceBytes(const Routes& routes) const override;
  Status CountRoutes(const CountRoutesArgs& args, Stream stream) const override;
  Status ExpandRows(const ExpandRowsArgs& args, Stream stream) const override;
  Status ReduceRows(const ReduceRowsArgs& args, Stream stream) const override;
  Status ExpandWeighted(const ExpandWeightedArgs& args, Stream stream) const override;
  Status ZeroRows(const ZeroRowsArgs& args, Stream stream) const override;
  Status SumLosses(const SumLossesArgs& args, Stream stream) const override;
};

}  // namespace muster::kernels
