#pragma once

#include "server/state/roster.h"

namespace muster::server {

// What the daemon's flags say of a job.
struct JobSettings {
  LayoutSpec layout;  // Valid. With guests, its world is not used.
  int max_restarts = 0;
  bool has_guests = false;
  bool layout_is_open = false;
};

// The job's state and generation, and the one order that all agents follow.
//
//   WAIT --all joined--> RUN --a failure, or a stop--> HALT --workers gone--> EXIT
//                        | ^---------restart------------|                      ^
//                        +----------------every worker finished----------------+
//
// A silent agent is no failure: its workers may well be training. With guests the order is RUN from
// the start, and it is their launcher that restarts the job and ends it.
class Lifecycle {
 public:
  static record::Job NewRecord(std::string id, const JobSettings& settings,
                               std::string predecessor_id);
  explicit Lifecycle(record::Job record) : record_(std::move(record)) {}

  // Each of these three has no effect on a job that is past it.
  void Fail(v1::Failure failure, bool may_restart);
  // Restarts without counting against max_restarts, since somebody has ended the host's agent or
  // started its new one on purpose.
  void RestartForNewAgent(const Host& host);
  void Stop();

  // Guests have been started anew.
  void Relaunch();

  void SetLayout(const Layout& layout);
  void MarkLayoutFound() { record_.set_layout_generation(record_.generation()); }
  // Returns whether it is new in this generation.
  bool AddWarning(const std::string& warning);

  // Replaces a failure that has turned out to be the effect of this one.
  void Reblame(v1::Failure failure) { *record_.mutable_failure() = std::move(failure); }

  // Makes whatever moves the hosts' state allows. Returns whether a new generation began.
  bool Advance(const Roster& roster, absl::Time now);

  const record::Job& record() const { return record_; }
  bool has_ended() const { return record_.order() == v1::ORDER_EXIT; }
  // The state is final, though workers may still be on their way out.
  bool is_ending() const;
  // Why the current generation cannot go on, or "".
  std::string current_failure() const;

 private:
  void FollowLaunchers(const Roster& roster, absl::Time now);
  void Move(v1::JobState state, v1::Order order);

  record::Job record_;
};

}  // namespace muster::server
