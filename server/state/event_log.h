#pragma once

#include <array>
#include <map>

#include "muster/v1/job.pb.h"
#include "server/storage/records.h"

namespace muster::server {

// What has happened to the job, and who has changed it. Changes have a limit of their own, so that
// no flood of other events can push one out.
class EventLog {
 public:
  static constexpr size_t kMaxEvents = 10'000;

  absl::Status Load(const Records& records);
  void Add(const v1::Event& event, Changes& changes);
  // Whether one of the latest changes was made by this very call.
  bool HasChange(const v1::Caller& caller) const;
  // Oldest first. 0 for all.
  v1::ListEventsResponse List(int64_t last) const;

 private:
  std::map<int64_t, v1::Event>& ShelfFor(const v1::Event& event) {
    return shelves_[event.kind() == v1::EVENT_KIND_CHANGE ? 1 : 0];
  }

  std::array<std::map<int64_t, v1::Event>, 2> shelves_;  // By order of arrival.
  int64_t last_number_ = 0;
};

}  // namespace muster::server
