// Numbers the slots within their bins as a stable counting sort would, in three passes: within
// tiles of slots, across the tiles, and then their sum. No result depends on the order of threads.
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/launch.cuh"

namespace muster::kernels {
namespace {

constexpr int kTileSlots = 2 * kWarpSize;  // 4,096 tokens with top-8 then give every SM a block.
constexpr int32_t kNoBin = -1;

__host__ __device__ int64_t NumTiles(const Routes& routes) {
  return CeilDiv(routes.num_slots(), kTileSlots);
}

// The workspace starts as zeros. It has one of these for each flaw, and then bins for each tile.
struct FlawTally {
  int32_t count;
  int32_t first_from_end;  // The distance from the first flawed slot to the end of the slots.
};

__device__ FlawTally* FlawTallies(const CountRoutesArgs& args) {
  return static_cast<FlawTally*>(args.workspace);
}

__device__ int32_t* TileBins(const CountRoutesArgs& args, int64_t tile) {
  return reinterpret_cast<int32_t*>(FlawTallies(args) + kNoFlaw) +
         tile * args.routes.placement.num_bins();
}

struct SlotBins {
  int32_t expert = kNoBin;
  int32_t rank = kNoBin;
};

__device__ SlotBins BinsOf(const Routes& routes, int64_t slot) {
  if (slot >= routes.num_slots()) return {};
  const int32_t expert = routes.ExpertOf(slot);
  if (expert == kSkipSlot) return {};
  const int32_t owner = routes.placement.OwnerOf(expert);
  const bool carries = routes.CarrierOf(slot, owner) == slot;
  return {expert, carries ? routes.placement.BinOfRank(owner) : kNoBin};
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
    if (slot >= routes.num_slots() || bins.expert != kNoBin) continue;
    if (const Flaw flaw = routes.FlawOf(slot); flaw != kNoFlaw) {
      FlawTally& tally = FlawTallies(args)[flaw];
      atomicAdd(&tally.count, 1);
      atomicMax(&tally.first_from_end, static_cast<int32_t>(routes.num_slots() - slot));
    }
  }
}

__device__ void WriteHeader(const CountRoutesArgs& args) {
  CountHeader& header = args.counts.header(0) = args.header;
  for (int flaw = 0; flaw < kNoFlaw; ++flaw) {
    const FlawTally tally = FlawTallies(args)[flaw];
    if (tally.count == 0) continue;
    const auto first = static_cast<int32_t>(args.routes.num_slots() - tally.first_from_end);
    header.arguments.flawed[flaw] = {tally.count, first, args.routes.ids.AsInt(first)};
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
    const int32_t before = WarpScan(tile < num_tiles ? TileBins(args, tile)[bin] : 0, total);
    if (tile < num_tiles) TileBins(args, tile)[bin] = before;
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
  return kNoFlaw * sizeof(FlawTally) +
         NumTiles(routes) * routes.placement.num_bins() * sizeof(int32_t);
}

Status CudaKernels::CountRoutes(const CountRoutesArgs& args, Stream stream) const {
  const Routes& routes = args.routes;
  MUSTER_RETURN_IF_ERROR(
      CudaStatus(cudaMemsetAsync(args.workspace, 0, CountWorkspaceBytes(routes), AsCuda(stream)),
                 "clear the routing counts"));
  MUSTER_RETURN_IF_ERROR(LaunchWarps(CountWithinTiles, NumTiles(routes), stream, args));
  MUSTER_RETURN_IF_ERROR(LaunchWarps(ScanTiles, routes.placement.num_bins(), stream, args));
  return LaunchThreads(AddEarlierTiles, routes.num_slots(), stream, args);
}

}  // namespace muster::kernels
