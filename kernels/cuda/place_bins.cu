#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/launch.cuh"

namespace muster::kernels {
namespace {

// A warp for each rank, whose lanes take its experts and scan their blocks' sizes.
__global__ void PlaceBinsOfRanks(PlaceBinsArgs args) {
  const Placement& placement = args.placement;
  if (WarpIndex() >= placement.num_ranks) return;
  const auto owner = static_cast<int32_t>(WarpIndex());
  const int32_t share = placement.experts_per_rank();

  Demand demand = {0, 0};
  for (int32_t local = Lane(); local - Lane() < share; local += kWarpSize) {
    const int32_t expert = owner * share + local;
    const auto tally = local < share ? args.TallyOf(expert) : PlaceBinsArgs::Tally();
    const int64_t start = WarpScan(placement.Padded(tally.num_rows), demand.num_rows);
    if (local < share) demand.num_overflowed += args.PlaceExpert(expert, start, tally);
  }
  demand.num_overflowed = WarpSum(demand.num_overflowed);

  int64_t wire_start = 0;
  for (int32_t lower = Lane(); lower < owner; lower += kWarpSize) {
    wire_start += args.WireTokens(lower);
  }
  wire_start = WarpSum(wire_start);
  if (Lane() == 0) args.PlaceRank(owner, wire_start, demand);
}

}  // namespace

Status CudaKernels::LoadOffsetKernels() { return LoadKernels(PlaceBinsOfRanks); }

Status CudaKernels::PlaceBins(const PlaceBinsArgs& args, Stream stream) const {
  return LaunchWarps(PlaceBinsOfRanks, args.placement.num_ranks, stream, args);
}

}  // namespace muster::kernels
