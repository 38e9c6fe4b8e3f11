// Numbers the slots within their bins as a stable counting sort would, in three passes: within
// tiles of slots, across the tiles, and then their sum. No result depends on the order of threads.
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/launch.cuh"

namespace muster::kernels {
namespace {

constexpr int kTileSlots = 4 * kWarpSize;
constexpr int32_t kNoBin = -1;

__host__ __device__ int64_t NumTiles(const Routes& routes) {
  return CeilDiv(routes.num_slots(), kTileSlots);
}

// The workspace starts as zeros. Its first word is the distance from the first bad slot to the end
// of the slots, and a set of bins for each tile follows.
__device__ int32_t* BadSlotFromEnd(const CountRoutesArgs& args) {
  return static_cast<int32_t*>(args.workspace);
}

__device__ int32_t* TileBins(const CountRoutesArgs& args, int64_t tile) {
  return BadSlotFromEnd(args) + 1 + tile * args.routes.placement.num_bins();
}

struct SlotBins {
  int32_t expert = kNoBin;
  int32_t rank = kNoBin;
};

__device__ SlotBins BinsOf(const Routes& routes, int64_t slot) {
  if (slot >= routes.num_slots()) return {};
  const Placement& placement = routes.placement;
  const int64_t id = routes.ids.AsInt(slot);
  if (!placement.IsExpert(id)) return {};
  const bool carries = routes.CarrierOf(slot) == slot;
  return {static_cast<int32_t>(id), carries ? placement.BinOfRank(placement.OwnerOf(id)) : kNoBin};
}

// Called by a whole warp. Lanes with the same bin take its next numbers, in lane order.
__device__ void TakeOrdinal(int32_t* bins, int32_t bin, int32_t* ordinals, int64_t slot) {
  const unsigned same_bin = __match_any_sync(kAllLanes, bin);
  const int lanes_before = __popc(same_bin & ((1U << Lane()) - 1));
  const int32_t taken = bin != kNoBin ? bins[bin] : 0;
  __syncwarp();  // All have read the bin before one writes it.
  if (bin != kNoBin) {
    ordinals[slot] = taken + lanes_before;
    if (lanes_before == 0) bins[bin] = taken + __popc(same_bin);
  }
  __syncwarp();
}

// A warp for each tile.
__global__ void CountWithinTiles(CountRoutesArgs args) {
  const Routes& routes = args.routes;
  const int64_t tile = WarpIndex();
  if (tile >= NumTiles(routes)) return;
  for (int offset = Lane(); offset < kTileSlots; offset += kWarpSize) {
    const int64_t slot = tile * kTileSlots + offset;
    const SlotBins bins = BinsOf(routes, slot);
    TakeOrdinal(TileBins(args, tile), bins.expert, args.expert_ordinal, slot);
    TakeOrdinal(TileBins(args, tile), bins.rank, args.rank_ordinal, slot);
    if (slot < routes.num_slots() && bins.expert == kNoBin && routes.ids.AsInt(slot) != kSkipSlot) {
      atomicMax(BadSlotFromEnd(args), static_cast<int32_t>(routes.num_slots() - slot));
    }
  }
}

__device__ void WriteHeader(const CountRoutesArgs& args) {
  CountHeader& header = args.counts.header(0) = args.header;
  header.bad_slot = -1;
  if (const int32_t from_end = *BadSlotFromEnd(args); from_end > 0) {
    header.bad_slot = static_cast<int32_t>(args.routes.num_slots() - from_end);
    header.bad_id = args.routes.ids.AsInt(header.bad_slot);
  }
}

// A warp for each bin. Replaces each tile's count with the sum of those before it.
__global__ void ScanTiles(CountRoutesArgs args) {
  if (ThreadIndex() == 0) WriteHeader(args);
  const int64_t bin = WarpIndex();
  if (bin >= args.routes.placement.num_bins()) return;
  const int64_t num_tiles = NumTiles(args.routes);
  int32_t total = 0;
  for (int64_t first = 0; first < num_tiles; first += kWarpSize) {
    const int64_t tile = first + Lane();
    const int32_t count = tile < num_tiles ? TileBins(args, tile)[bin] : 0;
    int32_t inclusive = count;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int32_t lower = __shfl_up_sync(kAllLanes, inclusive, distance);
      if (Lane() >= distance) inclusive += lower;
    }
    if (tile < num_tiles) TileBins(args, tile)[bin] = total + inclusive - count;
    total += __shfl_sync(kAllLanes, inclusive, kWarpSize - 1);
  }
  if (Lane() == 0) args.counts.bins(0)[bin] = total;
}

// A thread for each slot.
__global__ void AddEarlierTiles(CountRoutesArgs args) {
  const int64_t slot = ThreadIndex();
  const SlotBins bins = BinsOf(args.routes, slot);
  if (bins.expert == kNoBin) return;
  const int32_t* earlier = TileBins(args, slot / kTileSlots);
  args.expert_ordinal[slot] += earlier[bins.expert];
  if (bins.rank != kNoBin) args.rank_ordinal[slot] += earlier[bins.rank];
}

}  // namespace

Status CudaKernels::LoadCountKernels() {
  return LoadKernels(CountWithinTiles, ScanTiles, AddEarlierTiles);
}

size_t CudaKernels::CountWorkspaceBytes(const Routes& routes) const {
  return (1 + NumTiles(routes) * routes.placement.num_bins()) * sizeof(int32_t);
}

Status CudaKernels::CountRoutes(const CountRoutesArgs& args, Stream stream) const {
  const Routes& routes = args.routes;
  MUSTER_RETURN_IF_ERROR(CudaStatus(cudaMemsetAsync(args.workspace, 0, CountWorkspaceBytes(routes),
                                                    static_cast<cudaStream_t>(stream)),
                                    "clear the routing counts"));
  MUSTER_RETURN_IF_ERROR(LaunchWarps(CountWithinTiles, NumTiles(routes), stream, args));
  MUSTER_RETURN_IF_ERROR(LaunchWarps(ScanTiles, routes.placement.num_bins(), stream, args));
  return LaunchThreads(AddEarlierTiles, routes.num_slots(), stream, args);
}

}  // namespace muster::kernels
