#pragma once

#include "worker/lib/ep/balancer.h"
#include "worker/lib/ep/load_meter.h"
#include "worker/lib/ep/options.h"

namespace muster::internal {

// The first half of a dispatch: the group exchanges its counts, judges everyone's arguments, and
// works out the loans, the row of every slot and the size of every lane.
class CountExchange {
 public:
  // The options have been checked. Collective.
  static Result<CountExchange> Create(const Operation& op, const ExpertParallelOptions& options,
                                      const GroupTransport& transport);

  const kernels::Placement& placement() const { return placement_; }

  // Collective. In eager mode it waits for the device once, and every member gets the same verdict
  // on `problem`, which is what CheckArguments said. In static mode there must be none.
  Result<Routing> Run(const Operation& op, const TensorView& tokens, const TensorView& expert_ids,
                      const kernels::WeightShapes& lent, const Status& problem);

 private:
  // What is in Routing::scratch, besides what its slots point to.
  struct Counted {
    Routing routing;
    kernels::CountTable table;  // Every rank's.
    kernels::Demand* demands;
    int32_t* bin_start;
  };

  CountExchange(const Operation& op, const ExpertParallelOptions& options,
                GroupTransport transport);

  size_t table_bytes() const;
  int32_t capacity() const;
  kernels::Traffic TrafficOf(const kernels::Placement& placement,
                             const kernels::CountTable& on_host = {}) const;
  kernels::Judge JudgeOf(const Operation& op, const kernels::CountTable& table,
                         kernels::Demand* demands) const;

  // Counts this rank's slots, and numbers them. `counted` gets new scratch.
  Result<kernels::CountTable> Number(const Operation& op, const kernels::Routes& routes,
                                     const kernels::CountHeader& header, Counted& counted) const;
  Result<Counted> Count(const Operation& op, const kernels::Routes& routes,
                        const kernels::CountHeader& header) const;
  Status SizeExactly(const Operation& op, Counted& counted);
  // Routes by blocks from here on. Returns the counts by block, on the host.
  Result<kernels::CountTable> Reroute(const Operation& op, const kernels::CountTable& on_host,
                                      Counted& counted);
  void SizeStatically(const Operation& op, Counted& counted) const;
  void SizeLanes(const kernels::Traffic& traffic, PlanState& plan) const;
  size_t PeerLaneBytes(const kernels::Traffic& traffic, const TokenShape& shape) const;
  Status Place(const Operation& op, Counted& counted) const;
  Status ReportStatic(const Operation& op, Counted& counted) const;

  ExpertParallelOptions options_;
  GroupTransport transport_;
  kernels::Placement placement_;  // For the host. The next has the device's tables.
  kernels::Placement on_device_;
  LoadMeter meter_;
  // For eager mode.
  Balancer balancer_;
  Buffer host_table_;  // Pinned. Holds the latest counts.
  std::unique_ptr<Event> event_;
};

}  // namespace muster::internal
