#include "worker/lib/ep/count_exchange.h"

#include <numeric>

#include "worker/lib/ep/crossing.h"
#include "worker/lib/session/arena.h"

namespace muster::internal {
namespace {

using kernels::CountHeader;
using kernels::CountTable;
using kernels::Demand;
using kernels::Judge;

kernels::LayerName ForDevice(std::string_view layer) {
  kernels::LayerName name = {};
  layer.copy(name.text, sizeof(name.text));
  return name;
}

// The table must be where the host can read it.
Status VerdictOf(const Judge& judge, std::string_view layer) {
  for (int32_t r = 0; r < judge.placement.num_ranks; ++r) {
    const auto& [mark, arguments, lent, problem] = judge.counts.header(r);
    if (problem[0] == '\0') continue;
    return InvalidArgument(NameDispatch(layer, arguments.job_rank),
                           std::string_view(problem, strnlen(problem, sizeof(problem))));
  }
  const CountHeader& first = judge.counts.header(0);
  for (int32_t r = 1; r < judge.placement.num_ranks; ++r) {
    const CountHeader& other = judge.counts.header(r);
    if (other.lent.digest == first.lent.digest) continue;
    return InvalidArgument(NameDispatch(layer, other.arguments.job_rank), "it lends ",
                           DescribeWeights(other.lent), ", but rank ", first.arguments.job_rank,
                           " lends ", DescribeWeights(first.lent));
  }
  const int32_t culprit = judge.Culprit();
  return culprit < 0 ? Status() : ErrorFor(judge.FaultOf(culprit, ForDevice(layer)));
}

std::vector<int64_t> RowsPerExpert(const CountTable& on_host, const kernels::Placement& placement) {
  std::vector<int64_t> rows(placement.num_experts);
  for (int32_t source = 0; source < placement.num_ranks; ++source) {
    std::transform(rows.begin(), rows.end(), on_host.bins(source), rows.begin(), std::plus());
  }
  return rows;
}

// Fills in this rank's blocks, once the plan has its loans.
void SizeBlocks(std::span<const int64_t> rows_per_expert, const kernels::Placement& placement,
                PlanState& plan) {
  const int32_t share = plan.lending.share;
  const std::span own = rows_per_expert.subspan(size_t{1} * placement.rank * share, share);
  std::vector<int64_t>& blocks = plan.rows_per_expert;
  blocks.assign(own.begin(), own.end());
  blocks.resize(plan.experts.size());
  for (const Loan& loan : plan.lending.loans) {
    if (placement.OwnerOf(loan.expert) == placement.rank) blocks[loan.expert % share] -= loan.rows;
    if (loan.borrower != placement.rank) continue;
    blocks[share + loan.slot] = loan.rows;
    plan.experts[share + loan.slot] = loan.expert;
  }
  for (int32_t local = 0; local < share; ++local) {
    if (blocks[local] < own[local]) plan.lent.push_back(local);
  }
  for (int64_t& rows : blocks) {
    plan.max_padding = std::max(plan.max_padding, placement.Padded(rows) - rows);
    plan.num_rows += rows = placement.Padded(rows);
  }
}

}  // namespace

CountExchange::CountExchange(const Operation& op, const ExpertParallelOptions& options,
                             GroupTransport transport)
    : options_(options),
      transport_(std::move(transport)),
      placement_{options.num_experts, op.spec().size(), op.spec().rank, options.alignment},
      on_device_(placement_),
      meter_(op, options) {
  if (options.engine != Engine::kMuster) return;  // NVIDIA's finds its own way.
  placement_.hosts = transport_.hosts().view();
  on_device_.hosts = transport_.hosts_on_device();
}

Result<CountExchange> CountExchange::Create(const Operation& op,
                                            const ExpertParallelOptions& options,
                                            const GroupTransport& transport) {
  CountExchange exchange(op, options, transport);
  if (!IsStatic(options)) {
    MUSTER_ASSIGN_OR_RETURN(exchange.balancer_, Balancer::Create(op, options, exchange.placement_));
    MUSTER_ASSIGN_OR_RETURN(exchange.event_, op.device().NewEvent(Device::EventKind::kMarker));
    MUSTER_ASSIGN_OR_RETURN(exchange.host_table_,
                            op.device().AllocatePinned(exchange.table_bytes()));
  } else if (transport.peers() != nullptr && options.shape) {
    MUSTER_RETURN_IF_ERROR(transport.peers()->Reserve(
        op, exchange.PeerLaneBytes(exchange.TrafficOf(exchange.placement_), *options.shape)));
  }
  return exchange;
}

Result<Routing> CountExchange::Run(const Operation& op, const TensorView& tokens,
                                   const TensorView& expert_ids, const kernels::WeightShapes& lent,
                                   const Status& problem) {
  // A rank with bad arguments still takes part, with no tokens, so that all ranks hear of them.
  kernels::Routes routes = {on_device_, {}, 0, 1};
  if (problem.ok()) {
    routes = {on_device_,
              {expert_ids.data, expert_ids.dtype},
              static_cast<int32_t>(expert_ids.rows),
              static_cast<int32_t>(expert_ids.cols),
              /*distinct=*/options_.engine == Engine::kNcclEp};
  }
  CountHeader header = {op.proof().own,
                        {tokens.cols, expert_ids.cols, tokens.dtype,
                         op.spec().ranks[placement_.rank], routes.num_tokens},
                        lent};
  problem.message().copy(header.problem, sizeof(header.problem) - 1);
  MUSTER_ASSIGN_OR_RETURN(Counted counted, op.AbortIfFailed(Count(op, routes, header)));
  if (IsStatic(options_)) {
    SizeStatically(op, counted);
  } else {
    MUSTER_RETURN_IF_ERROR(SizeExactly(op, counted));
  }
  MUSTER_RETURN_IF_ERROR(op.AbortIfFailed(Place(op, counted)));
  if (IsStatic(options_)) MUSTER_RETURN_IF_ERROR(op.AbortIfFailed(ReportStatic(op, counted)));
  return std::move(counted.routing);
}

size_t CountExchange::table_bytes() const {
  return CountTable::BytesPerRank(placement_) * placement_.num_ranks;
}

int32_t CountExchange::capacity() const {
  return IsStatic(options_) ? static_cast<int32_t>(options_.capacity) : kMaxLinks;
}

kernels::Traffic CountExchange::TrafficOf(const kernels::Placement& placement,
                                          const CountTable& on_host) const {
  if (!IsStatic(options_)) return {placement, on_host};
  return {placement, on_host, static_cast<int32_t>(options_.max_tokens),
          static_cast<int32_t>(PairCapacityOf(options_))};
}

Judge CountExchange::JudgeOf(const Operation& op, const CountTable& table, Demand* demands) const {
  return {on_device_,
          table,
          demands,
          capacity(),
          static_cast<int32_t>(PairCapacityOf(options_)),
          options_.overflow == Overflow::kDrop,
          op.proof()};
}

Result<CountTable> CountExchange::Number(const Operation& op, const kernels::Routes& routes,
                                         const CountHeader& header, Counted& counted) const {
  const kernels::Placement& placement = routes.placement;
  const size_t own_bytes = CountTable::BytesPerRank(placement);
  const int32_t pair_capacity = TrafficOf(placement).pair_capacity;
  const bool may_crowd = IsStatic(options_) && pair_capacity < routes.num_tokens;
  kernels::CountRoutesArgs args = {routes, header, {nullptr, own_bytes}};
  kernels::Numbering& numbering = args.numbering;
  numbering = {.num_tiles = op.kernels().NumTiles(routes), .num_bins = placement.num_bins()};
  bool* is_crowded_out = nullptr;

  Arena arena;
  arena.AddBytes(args.counts.data, own_bytes);
  arena.Add(args.tallies, 1);
  arena.Add(numbering.tile_bins, numbering.num_tiles * numbering.num_bins);
  const size_t zeroed_bytes = arena.bytes();
  arena.Add(numbering.ordinals, routes.num_slots());
  arena.Add(is_crowded_out, may_crowd ? routes.num_slots() : 0);
  if (counted.table.data == nullptr) arena.AddBytes(counted.table.data, table_bytes());
  arena.Add(counted.demands, placement.num_ranks);
  arena.Add(counted.bin_start, placement.num_bins());
  MUSTER_ASSIGN_OR_RETURN(counted.routing.scratch, arena.Allocate(op));

  const auto count = [&]() -> Status {
    MUSTER_RETURN_IF_ERROR(op.Fill(args.counts.data, 0, zeroed_bytes));
    return op.kernels().CountRoutes(args, op.limited());
  };
  MUSTER_RETURN_IF_ERROR(count());
  if (may_crowd) {  // Such a slot acts as id -1, so it must not be in the counts.
    MUSTER_RETURN_IF_ERROR(op.kernels().ScanTiles(numbering, op.limited()));
    MUSTER_RETURN_IF_ERROR(op.ForEach(
        routes.num_slots(), kernels::CrowdOut{routes, numbering, pair_capacity, is_crowded_out}));
    args.routes.is_crowded_out = is_crowded_out;
    MUSTER_RETURN_IF_ERROR(count());
  }
  counted.routing.slots = {args.routes, numbering, counted.bin_start, capacity()};
  return args.counts;
}

Result<CountExchange::Counted> CountExchange::Count(const Operation& op,
                                                    const kernels::Routes& routes,
                                                    const CountHeader& header) const {
  Counted counted = {.table = {nullptr, CountTable::BytesPerRank(placement_)}};
  MUSTER_ASSIGN_OR_RETURN(const CountTable own, Number(op, routes, header, counted));
  MUSTER_RETURN_IF_ERROR(
      transport_.AllGather(op, own.data, counted.table.data, own.bytes_per_rank));

  const int32_t share = placement_.experts_per_rank();
  PlanState& plan = counted.routing.plan = {.num_tokens = routes.num_tokens,
                                            .top_k = routes.top_k,
                                            .hidden = header.arguments.hidden,
                                            .dtype = header.arguments.dtype,
                                            .fp8 = options_.fp8,
                                            .lending = {share, options_.spare_experts}};
  plan.experts.assign(share + options_.spare_experts, -1);
  std::iota(plan.experts.begin(), plan.experts.begin() + share, placement_.rank * share);
  return counted;
}

Status CountExchange::SizeExactly(const Operation& op, Counted& counted) {
  const CountTable counts = {host_table_.get(), counted.table.bytes_per_rank};
  MUSTER_RETURN_IF_ERROR(op.AbortIfFailed(op.Copy(counts.data, counted.table.data, table_bytes())));
  MUSTER_RETURN_IF_ERROR(op.AbortIfFailed(balancer_.FollowLastUpload(op)));
  MUSTER_RETURN_IF_ERROR(
      op.AbortIfFailed(op.Synchronize(*event_, "the count exchange of ep_dispatch")));
  std::vector<Demand> demands(placement_.num_ranks);
  const Judge judge = JudgeOf(op, counts, demands.data());
  if (!judge.IsOneCall()) return op.Health();

  const std::vector<int64_t> rows = RowsPerExpert(counts, placement_);
  for (int32_t expert = 0; expert < placement_.num_experts; ++expert) {
    demands[placement_.OwnerOf(expert)].num_rows += placement_.Padded(rows[expert]);
  }
  MUSTER_RETURN_IF_ERROR(VerdictOf(judge, options_.name));

  PlanState& plan = counted.routing.plan;
  plan.lending.loans = balancer_.Plan(rows);
  SizeBlocks(rows, placement_, plan);
  meter_.Add(op, rows, plan.lending.loans);
  kernels::Traffic traffic = TrafficOf(placement_, counts);
  if (!plan.lending.loans.empty()) {
    traffic.placement = WithSpares(placement_, options_.spare_experts);
    MUSTER_ASSIGN_OR_RETURN(traffic.counts, op.AbortIfFailed(Reroute(op, counts, counted)));
  }
  SizeLanes(traffic, plan);
  return {};
}

Result<CountTable> CountExchange::Reroute(const Operation& op, const CountTable& on_host,
                                          Counted& counted) {
  Routing& routing = counted.routing;
  MUSTER_ASSIGN_OR_RETURN(const Balancer::Tables tables,
                          balancer_.Upload(op, on_host, routing.plan.lending));
  kernels::Routes routes = routing.slots.routes;
  MUSTER_ASSIGN_OR_RETURN(routing.blocks, op.NewArray<int32_t>(routes.num_slots()));
  MUSTER_RETURN_IF_ERROR(op.kernels().ScanTiles(routing.slots.numbering, op.limited()));
  MUSTER_RETURN_IF_ERROR(
      op.ForEach(routes.num_slots(),
                 kernels::ChooseBlocks{routes, routing.slots.numbering, options_.spare_experts,
                                       tables.first_share, tables.shares, routing.blocks.get()}));

  routes.placement = WithSpares(on_device_, options_.spare_experts);
  routes.ids = {routing.blocks.get(), DType::kInt32};
  counted.table = tables.on_device;
  MUSTER_RETURN_IF_ERROR(Number(op, routes, {}, counted).status());
  return tables.on_host;
}

void CountExchange::SizeStatically(const Operation& op, Counted& counted) const {
  PlanState& plan = counted.routing.plan;
  plan.num_rows = plan.max_unused = options_.capacity;
  plan.max_padding = options_.alignment - 1;
  SizeLanes(TrafficOf(placement_, op.device().is_async() ? CountTable() : counted.table), plan);
}

void CountExchange::SizeLanes(const kernels::Traffic& traffic, PlanState& plan) const {
  for (const kernels::Side which : {kernels::Side::kSent, kernels::Side::kReceived}) {
    PlanState::Side& side = which == kernels::Side::kSent ? plan.sent : plan.received;
    side.lanes.resize(placement_.num_ranks);
    traffic.LayOut(which, side.lanes.data());
    for (int32_t peer = 0; peer < placement_.num_ranks; ++peer) {
      const bool is_mapped = transport_.peers() != nullptr && traffic.IsInside(peer);
      side.num_moved += is_mapped ? side.lanes[peer].count : side.lanes[peer].room;
    }
  }
  if (options_.engine != Engine::kMuster) return;
  plan.own.num_tokens = plan.num_tokens;
  for (int32_t peer = 0; peer < placement_.num_ranks; ++peer) {
    (traffic.IsInside(peer) ? plan.arrived : plan.relayed).num_tokens +=
        plan.received.lanes[peer].room;
  }
  if (transport_.peers() != nullptr) {
    plan.peer_lane_bytes = PeerLaneBytes(traffic, {plan.hidden, plan.top_k, plan.dtype});
  }
}

size_t CountExchange::PeerLaneBytes(const kernels::Traffic& traffic,
                                    const TokenShape& shape) const {
  const std::span<const int32_t> neighbours = transport_.hosts().Around(placement_.rank);
  int32_t most = 0;
  for (const int32_t from : neighbours) {
    for (const int32_t to : neighbours) most = std::max(most, traffic.Between(from, to).room);
  }
  return most * RecordLayout::Largest(shape).bytes;
}

Status CountExchange::Place(const Operation& op, Counted& counted) const {
  PlanState& plan = counted.routing.plan;
  const int64_t num_local = std::ssize(plan.experts);
  int64_t* rows_per_expert = nullptr;
  Arena arena;
  arena.Add(rows_per_expert, num_local);
  arena.Add(plan.empty_rows, plan.num_blocks() + 1);
  arena.Add(plan.sent.on_device, placement_.num_ranks);
  arena.Add(plan.received.on_device, placement_.num_ranks);
  for (kernels::LinkSet* set : {&plan.own, &plan.relayed, &plan.arrived}) {
    arena.Add(set->by_slot, set->num_tokens * plan.top_k);
    arena.Add(set->by_token, set->num_tokens * plan.top_k);
    if (set != &plan.own) arena.Add(set->origins, set->num_tokens);
  }
  MUSTER_ASSIGN_OR_RETURN(plan.memory, arena.Allocate(op));
  // A static plan is large, and a trainer may keep these counts for long, since it has no others.
  MUSTER_ASSIGN_OR_RETURN(plan.device_rows_per_expert,
                          IsStatic(options_) ? op.NewTensor(DType::kInt64, num_local)
                                             : Tensor({plan.memory, DType::kInt64, num_local}));

  if (plan.num_blocks() < num_local) {
    MUSTER_RETURN_IF_ERROR(op.Fill(rows_per_expert, 0, num_local * sizeof(int64_t)));
  }

  const kernels::Traffic traffic = TrafficOf(counted.routing.slots.routes.placement);
  return op.kernels().PlaceBins(
      {traffic.placement, counted.table, capacity(), traffic.max_tokens, traffic.pair_capacity,
       counted.routing.slots.numbering, counted.bin_start, counted.demands,
       plan.device_rows_per_expert.data<int64_t>(), plan.empty_rows, plan.sent.on_device,
       plan.received.on_device},
      op.limited());
}

Status CountExchange::ReportStatic(const Operation& op, Counted& counted) const {
  PlanState& plan = counted.routing.plan;
  MUSTER_ASSIGN_OR_RETURN(plan.num_dropped, op.NewTensor(DType::kInt64, 2));
  const kernels::ReportFaults report = {
      JudgeOf(op, counted.table, counted.demands), ForDevice(options_.name),
      plan.num_dropped.data<kernels::Dropped>(), &op.group().runtime().faults().flags().dispatch};
  return op.ForEach(placement_.experts_per_rank(),
                    kernels::ReportStaticDispatch{report, meter_.OnDevice(op)});
}

}  // namespace muster::internal
