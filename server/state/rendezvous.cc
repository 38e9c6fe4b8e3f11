#include "server/state/rendezvous.h"

#include "control/convert.h"

namespace muster::server {
namespace {

constexpr char kKeyKind[] = "rendezvous";

}  // namespace

void Rendezvous::Load(const Records& records) { values_ = records.OfKind(kKeyKind); }

void Rendezvous::Save(Changes& changes) { changes.Append(std::exchange(unsaved_, {})); }

absl::StatusOr<std::vector<Rendezvous::Answer>> Rendezvous::Handle(
    const AgentId& agent, const v1::StoreRequest& request) {
  const std::string& key = request.key();
  MUSTER_RETURN_IF_ERROR(CheckLabel(key));
  if (request.has_value()) {
    values_[key] = request.value();
    unsaved_.Put(kKeyKind, key, request.value());
  }
  waiting_[key].emplace(agent, request.id());

  std::vector<Answer> answers;
  const auto value = values_.find(key);
  if (value == values_.end()) return answers;
  const auto waiters = waiting_.extract(key);
  for (const auto& [waiter, id] : waiters.mapped()) {
    v1::StoreReply& reply = answers.emplace_back(Answer{waiter}).reply;
    reply.set_id(id);
    reply.set_value(value->second);
  }
  return answers;
}

void Rendezvous::Clear() {
  values_.clear();
  waiting_.clear();
  unsaved_.EraseAll(kKeyKind);
}

}  // namespace muster::server
