#include "server/state/event_log.h"

namespace muster::server {
namespace {

constexpr char kEventKind[] = "event";

}  // namespace

absl::Status EventLog::Load(const Records& records) {
  return records.ForEach<v1::Event>(kEventKind,
                                    [&](const std::string& key, const v1::Event& event) {
                                      const int64_t number = ParseInt(key).value_or(0);
                                      last_number_ = std::max(last_number_, number);
                                      ShelfFor(event)[number] = event;
                                    });
}

void EventLog::Add(const v1::Event& event, Changes& changes) {
  std::map<int64_t, v1::Event>& shelf = ShelfFor(event);
  shelf[++last_number_] = event;
  changes.Put(kEventKind, std::to_string(last_number_), event);
  if (shelf.size() > kMaxEvents) {
    changes.Erase(kEventKind, std::to_string(shelf.extract(shelf.begin()).key()));
  }
}

bool EventLog::HasChange(const v1::Caller& caller) const {
  constexpr int kLatest = 100;
  int num_seen = 0;
  for (auto change = shelves_[1].rbegin(); change != shelves_[1].rend(); ++change) {
    if (caller.call_id().empty() || ++num_seen > kLatest) break;
    if (change->second.caller().call_id() == caller.call_id()) return true;
  }
  return false;
}

v1::ListEventsResponse EventLog::List(int64_t last) const {
  std::map<int64_t, const v1::Event*> all;
  for (const auto& shelf : shelves_) {
    for (const auto& [number, event] : shelf) all[number] = &event;
  }
  v1::ListEventsResponse response;
  const int64_t count = last > 0 ? std::min(last, std::ssize(all)) : std::ssize(all);
  for (auto entry = std::prev(all.end(), count); entry != all.end(); ++entry) {
    *response.add_events() = *entry->second;
  }
  return response;
}

}  // namespace muster::server
