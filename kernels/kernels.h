// All the computing that dispatch, combine and loss ask of a device.
#pragma once

#include <variant>

#include <muster/status.h>
#include <muster/types.h>

#include "kernels/base/meeting.h"
#include "kernels/dispatch/copies.h"
#include "kernels/dispatch/counts.h"
#include "kernels/dispatch/faults.h"
#include "kernels/dispatch/links.h"
#include "kernels/dispatch/load.h"
#include "kernels/dispatch/offsets.h"
#include "kernels/dispatch/rows.h"
#include "kernels/loss/loss.h"

namespace muster::kernels {

// Kernels that are written once for both devices, as a function of one index.
using IndexKernel =
    std::variant<ReportStaticDispatch, CountReportedRows, CrowdOut, LinkOwnTokens, AdoptTokens,
                 KeepRoutedIds, LinkRowsToThemselves, ScatterWeights, GatherWeights, WeighMeanLoss,
                 MarkLoss, TotalLoss, AddMicroBatch, CheckMicroBatches, ClaimReplayedLoss,
                 LossGradient, StampLanes, CheckLanes, StampDigits, CheckDigits, SpoilUnlessProved,
                 ChooseBlocks, EmptyRecords, StampLoans, CheckLoans>;

// A stream, and how much of the GPU a kernel on it may take.
struct LimitedStream {
  LimitedStream(Stream stream, int max_sms = 0) : stream(stream), max_sms(max_sms) {}
  LimitedStream(std::nullptr_t) {}

  Stream stream = nullptr;
  int max_sms = 0;  // 0 for all of them.
};

// On the GPU a call only queues its work. Arguments are not checked, and a pointer to no elements
// may be null. The same input always gives the same bits.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // Calls `kernel` for each index below `count`, in no particular order.
  virtual Status ForEach(int64_t count, const IndexKernel& kernel, LimitedStream on) const = 0;

  virtual int64_t NumTiles(const Routes& routes) const = 0;
  virtual Status CountRoutes(const CountRoutesArgs& args, LimitedStream on) const = 0;
  virtual Status ScanTiles(const Numbering& numbering, LimitedStream on) const = 0;
  virtual Status PlaceBins(const PlaceBinsArgs& args, LimitedStream on) const = 0;

  virtual Status ExpandRows(const ExpandRowsArgs& args, LimitedStream on) const = 0;
  virtual Status QuantizeRows(const QuantizeRowsArgs& args, LimitedStream on) const = 0;
  virtual Status ReduceRows(const ReduceRowsArgs& args, LimitedStream on) const = 0;
  virtual size_t DotWorkspaceBytes(const ExpandWeightedArgs& args) const = 0;
  virtual Status ExpandWeighted(const ExpandWeightedArgs& args, LimitedStream on) const = 0;
  virtual Status ZeroRows(const ZeroRowsArgs& args, LimitedStream on) const = 0;

  virtual Status SumLosses(const SumLossesArgs& args, LimitedStream on) const = 0;
};

const Kernels& CpuKernels();

}  // namespace muster::kernels
