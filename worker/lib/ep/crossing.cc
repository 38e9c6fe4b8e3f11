#include "worker/lib/ep/crossing.h"

#include "worker/lib/session/arena.h"

namespace muster::internal {
namespace {

int64_t PaddedTo(int64_t unit, int64_t bytes) { return kernels::CeilDiv(bytes, unit) * unit; }

int64_t MessageBytes(const kernels::Lane& lane, int64_t record_bytes) {
  return kernels::Lane::kHeaderBytes + lane.room * record_bytes;
}

}  // namespace

// A long row starts a cache line.
RecordLayout RecordLayout::For(int64_t row_bytes, int64_t num_scales, int64_t num_weights,
                               int64_t num_destinations) {
  constexpr int64_t kFloatBytes = sizeof(float);
  constexpr int64_t kDestinationBytes = sizeof(kernels::Destination);
  RecordLayout layout = {PaddedTo(16, row_bytes)};
  layout.weights_at = layout.scales_at + PaddedTo(16, num_scales * kFloatBytes);
  layout.destinations_at = layout.weights_at + PaddedTo(16, num_weights * kFloatBytes);
  layout.bytes = PaddedTo(row_bytes >= 1024 ? 64 : 16,
                          layout.destinations_at + num_destinations * kDestinationBytes);
  return layout;
}

RecordLayout RecordLayout::Largest(const TokenShape& shape) {
  return For(shape.hidden * static_cast<int64_t>(SizeOf(shape.dtype)),
             kernels::ScalesPerRow(shape.hidden), shape.top_k, shape.top_k);
}

Result<Crossing> Crossing::Open(const Operation& op, const GroupTransport& transport,
                                const PlanState& plan, Direction direction, int64_t record_bytes) {
  Crossing crossing(op, transport, plan, direction);
  kernels::Wire& sent = crossing.sent_ = {.lanes = plan.sent.on_device};
  kernels::Wire& received = crossing.received_ = {.lanes = plan.received.on_device};
  sent.record_bytes = received.record_bytes = record_bytes;

  const auto bytes_of = [&](const std::vector<kernels::Lane>& lanes) {
    int64_t bytes = 0;
    for (int peer = 0; peer < std::ssize(lanes); ++peer) {
      if (lanes[peer].room == 0 || crossing.IsMapped(crossing.HopTo(peer))) continue;
      bytes += MessageBytes(lanes[peer], record_bytes);
    }
    return bytes;
  };
  Arena arena;
  arena.Add(sent.buffer, bytes_of(plan.sent.lanes));
  arena.Add(received.buffer, bytes_of(plan.received.lanes));
  MUSTER_ASSIGN_OR_RETURN(crossing.messages_, arena.Allocate(op));

  if (PeerMemory* peers = transport.peers()) {
    MUSTER_RETURN_IF_ERROR(peers->Open(op, plan.peer_lane_bytes));
    sent.mapped = peers->slabs().outboxes;
    received.mapped = peers->slabs().inboxes;
    if (direction == Direction::kToTokens) std::swap(sent.mapped, received.mapped);
  }
  return crossing;
}

bool Crossing::Has(Hop hop) const {
  const HostMap& hosts = transport_->hosts();
  return hop == Hop::kBetweenHosts ? hosts.num_hosts() > 1
                                   : hosts.Around(op_->spec().rank).size() > 1;
}

Hop Crossing::HopTo(int peer) const {
  const std::span<const int32_t> host_of = transport_->hosts().host_of();
  return host_of[peer] == host_of[op_->spec().rank] ? Hop::kInsideHost : Hop::kBetweenHosts;
}

kernels::StampLanes Crossing::StampFor(Hop hop) const {
  if (!op_->needs_marks() || IsMapped(hop)) return {};
  const bool is_outward = direction_ == Direction::kToExperts;
  return {.proof = op_->proof(),
          .hosts = transport_->hosts_on_device(),
          .rank = op_->spec().rank,
          .num_peers = op_->spec().size(),
          .is_inside = hop == Hop::kInsideHost,
          .is_relayed = has_crossed_,
          .out = is_outward ? sent_ : received_,
          .in = is_outward ? received_ : sent_};
}

kernels::StampLanes Crossing::TakeFirstStamp() {
  is_stamped_ = true;
  return StampFor(Has(Hop::kBetweenHosts) ? Hop::kBetweenHosts : Hop::kInsideHost);
}

// Both ends know the sizes, so both leave out the same empty messages.
std::vector<Transfer> Crossing::MessagesOf(Hop hop, const std::vector<kernels::Lane>& lanes,
                                           const kernels::Wire& wire) const {
  std::vector<Transfer> messages;
  for (int peer = 0; peer < std::ssize(lanes); ++peer) {
    if (lanes[peer].room == 0 || HopTo(peer) != hop) continue;
    messages.push_back({peer, wire.buffer + lanes[peer].Offset(wire.record_bytes),
                        static_cast<size_t>(MessageBytes(lanes[peer], wire.record_bytes))});
  }
  return messages;
}

Status Crossing::Cross(Hop hop) {
  if (!Has(hop)) return {};
  // What a relay passes on is only as good as what it has received.
  if (unchecked_.stamped.num_peers > 0) MUSTER_RETURN_IF_ERROR(op_->ForEach(1, unchecked_));
  unchecked_ = {StampFor(hop)};
  has_crossed_ = true;
  if (!std::exchange(is_stamped_, false)) {
    MUSTER_RETURN_IF_ERROR(op_->ForEach(unchecked_.stamped.num_peers, unchecked_.stamped));
  }
  Messages messages;
  if (!IsMapped(hop)) {
    messages = {MessagesOf(hop, plan_->sent.lanes, sent_),
                MessagesOf(hop, plan_->received.lanes, received_)};
    if (direction_ == Direction::kToTokens) std::swap(messages.sends, messages.receives);
  }
  const Messages along = std::exchange(along_, {});
  std::ranges::copy(along.sends, std::back_inserter(messages.sends));
  std::ranges::copy(along.receives, std::back_inserter(messages.receives));
  MUSTER_RETURN_IF_ERROR(op_->Exchange(messages.sends, messages.receives));
  return IsMapped(hop) ? transport_->peers()->Meet(*op_) : Status();
}

Status Crossing::Prove(const std::array<Tensor, 3>& outputs) const {
  PeerMemory* peers = transport_->peers();
  MUSTER_RETURN_IF_ERROR(
      op_->Prove(outputs, unchecked_, peers != nullptr ? peers->latest_call() : nullptr));
  return peers != nullptr ? peers->End(*op_) : Status();
}

}  // namespace muster::internal
