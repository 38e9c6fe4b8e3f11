#pragma once

#include "kernels/kernels.h"

namespace muster::kernels {

// Launches on the calling thread's current device.
class CudaKernels final : public Kernels {
 public:
  // CUDA would load each kernel at its first launch, and wait for the running ones to do so. Behind
  // a collective, that is a wait for the slowest rank.
  static Status Load() {
    for (const auto load : {LoadIndexKernels, LoadCountKernels, LoadOffsetKernels, LoadCopyKernels,
                            LoadQuantizeKernels, LoadSumKernels, LoadLossKernels}) {
      MUSTER_RETURN_IF_ERROR(load());
    }
    return {};
  }

  Status ForEach(int64_t count, const IndexKernel& kernel, Stream stream) const override;
  size_t CountWorkspaceBytes(const Routes& routes) const override;
  Status CountRoutes(const CountRoutesArgs& args, Stream stream) const override;
  Status PlaceBins(const PlaceBinsArgs& args, Stream stream) const override;
  Status ExpandRows(const ExpandRowsArgs& args, Stream stream) const override;
  Status QuantizeRows(const QuantizeRowsArgs& args, Stream stream) const override;
  Status ReduceRows(const ReduceRowsArgs& args, Stream stream) const override;
  size_t DotWorkspaceBytes(const ExpandWeightedArgs& args) const override;
  Status ExpandWeighted(const ExpandWeightedArgs& args, Stream stream) const override;
  Status ZeroRows(const ZeroRowsArgs& args, Stream stream) const override;
  Status SumLosses(const SumLossesArgs& args, Stream stream) const override;

 private:
  static Status LoadIndexKernels();
  static Status LoadCountKernels();
  static Status LoadOffsetKernels();
  static Status LoadCopyKernels();
  static Status LoadQuantizeKernels();
  static Status LoadSumKernels();
  static Status LoadLossKernels();
};

}  // namespace muster::kernels
