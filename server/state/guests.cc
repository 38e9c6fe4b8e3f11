#include "server/state/guests.h"

namespace muster::server {

Arrival JudgeArrival(const Roster& roster, const Host& host, const v1::Report& report,
                     bool has_failed, absl::Time now) {
  const v1::Guests& guests = report.guests();
  const bool is_known = guests.launch() == host.saved.launch();
  const bool is_seated = host.num_workers() > 0;
  const auto has_ended = [](const v1::WorkerStatus& worker) { return !worker.ending().empty(); };
  // Guests that are all running belong to the job as it is now, whichever host told of it first.
  if (is_known && !is_seated && std::ranges::any_of(report.workers(), has_ended)) {
    return Arrival::kStale;
  }

  std::set<const Host*> rivals;
  if (guests.world() != roster.world()) {
    for (const auto& [name, other] : roster.hosts()) rivals.insert(&other);
  } else {
    for (const int rank : guests.ranks()) rivals.insert(roster.HostOf(rank));
  }
  std::erase_if(rivals, [&](const Host* other) {
    return other == nullptr || other == &host || other->num_workers() == 0;
  });
  for (const Host* rival : rivals) {
    const bool is_training = std::ranges::none_of(rival->report().workers(), has_ended);
    if (is_training && rival->connected && !roster.IsLost(*rival, now)) return Arrival::kRival;
  }
  const bool follows_failure = has_failed && std::ranges::none_of(report.workers(), has_ended);
  return !rivals.empty() || (!is_known && (is_seated || follows_failure)) ? Arrival::kRestart
                                                                          : Arrival::kCurrent;
}

}  // namespace muster::server
