#pragma once

#include <memory>

#include "server/diagnosis/sampler.h"
#include "server/diagnosis/stall_watch.h"
#include "server/state/event_log.h"
#include "server/state/expert_loads.h"
#include "server/state/host_facts.h"
#include "server/state/lifecycle.h"
#include "server/state/made_groups.h"
#include "server/state/profiling.h"
#include "server/state/rendezvous.h"
#include "server/state/roster.h"
#include "server/state/spares.h"
#include "server/state/step_log.h"
#include "server/state/timing_store.h"

namespace muster::server {

// All that musterd knows and decides. It owns no socket, thread, file or clock: events come in with
// the time, and what follows from them goes out as Effects. A call that is refused changes nothing.
class Job {
 public:
  struct Effects {
    Changes changes;  // To be stored before any message is sent.
    std::vector<std::pair<AgentId, v1::DaemonMessage>> messages;
    std::vector<v1::Event> events;  // For the log.
  };

  static std::unique_ptr<Job> Begin(std::string id, const JobSettings& settings,
                                    std::string predecessor_id = "");
  // Null if the records hold no job.
  static absl::StatusOr<std::unique_ptr<Job>> Resume(const Records& records, absl::Time now);

  // From agents. AgentService.Attach lists the refusals.
  absl::Status OnHello(const v1::Hello& hello, absl::Time now);
  absl::Status OnReport(const AgentId& agent, const v1::Report& report, absl::Time now);
  absl::Status OnStoreRequest(const AgentId& agent, const v1::StoreRequest& request);
  void OnDisconnect(const AgentId& agent);
  // The daemon has not run for a while, so the agents' silence says nothing of them.
  void OnPause() { restarting_since_ = absl::InfiniteFuture(); }

  // From users.
  absl::StatusOr<v1::SetProfilingResponse> SetProfiling(const v1::Selection& selection,
                                                        absl::Time now,
                                                        const v1::Caller& caller = {});
  absl::Status ResetTimings(const v1::Caller& caller = {});
  void Stop(const v1::Caller& caller = {});
  absl::StatusOr<uint64_t> RequestStacks(std::string_view where, absl::Time now);
  absl::Status SampleSteps(absl::Time now);
  void set_stall_after(absl::Duration limit) { stall_watch_.set_stall_after(limit); }

  // Whether somebody is waiting on what Advance would return. If not, calling it can be put off.
  bool is_urgent() const { return urgent_; }
  // Draws the conclusions from the events so far. Call it several times a second. `date`
  // goes on the events and the timings, and no decision depends on it.
  Effects Advance(absl::Time now, absl::Time date = absl::UnixEpoch());

  const Lifecycle& lifecycle() const { return lifecycle_; }
  const Roster& roster() const { return roster_; }
  const Profiling& profiling() const { return profiling_; }
  const TimingStore& timings() const { return timings_; }
  const StepLog& steps() const { return steps_; }
  const Spares& spares() const { return spares_; }
  const EventLog& events() const { return events_; }
  const MadeGroups& made_groups() const { return made_groups_; }
  const ExpertLoads& expert_loads() const { return expert_loads_; }
  const HostFacts& facts() const { return facts_; }
  const StackStore& stacks() const { return stacks_; }
  const StallWatch& stall_watch() const { return stall_watch_; }
  v1::GetStragglersResponse Stragglers(bool every_rank) const;

 private:
  Job(const record::Job& record, const std::optional<Layout>& layout)
      : lifecycle_(record), roster_(layout, record.has_guests()) {}

  static absl::Status Refusal(const Host& host, const absl::Status& fault);

  bool IsRepeated(const v1::Caller& caller) const;
  absl::Status CheckNotEnded() const;
  // False for an agent that has yet to hear of this generation. Its message is to be ignored.
  absl::StatusOr<bool> IsCurrent(const AgentId& agent, int64_t generation) const;
  // Acts on a report that has been checked.
  void Take(const AgentId& agent, const v1::Report& report, absl::Time now);
  void CallInSpares(absl::Time now);
  void BeginGeneration();
  void NoticeFailure(const Host& host, absl::Time now);
  // Saves and passes on any change in the lifecycle.
  void NoteLifecycle();
  void Announce(const record::Job& before);
  v1::Event& Note(v1::EventKind kind, const std::string& message);
  void Tell(const std::string& news) { Note(v1::EVENT_KIND_INFO, news); }
  void Alert(const std::string& warning) { Note(v1::EVENT_KIND_WARNING, warning); }
  void NoteChange(const std::string& change, const v1::Caller& caller);
  v1::DaemonMessage& MessageTo(const AgentId& agent);

  // In job_diagnosis.cc.
  bool IsTimingEverything() const;
  void WatchForStalls(absl::Time now);

  // In job_directives.cc.
  void SendDirectives();
  v1::Directive DirectiveForSpares() const;
  v1::Directive DirectiveFor(const Host& host) const;

  // In job_guests.cc.
  absl::Status OnGuestsReport(const AgentId& agent, const v1::Report& report, absl::Time now);
  void Seat(const Host& host, const v1::Guests& guests);
  void ConsiderLayout(const Host& host, const v1::Layout& found);
  void UseStatedLayout(int world);
  void SetLayout(const Layout& layout);
  // For the log and for `muster status`, once.
  void Warn(const std::string& warning);

  Lifecycle lifecycle_;
  Roster roster_;
  Spares spares_;
  Rendezvous rendezvous_;
  Profiling profiling_;
  TimingStore timings_;
  StepLog steps_;
  MadeGroups made_groups_;
  EventLog events_;
  ExpertLoads expert_loads_;
  HostFacts facts_;
  StackStore stacks_;
  StallWatch stall_watch_;
  Sampler sampler_;

  record::Job saved_record_;
  absl::Duration date_offset_;  // The date less the time.
  absl::Time restarting_since_ = absl::InfiniteFuture();
  std::map<AgentId, absl::Time> rivals_since_;
  std::set<AgentId> needs_directive_;
  bool all_need_directives_ = false;
  // These two are as of the last directives to all.
  absl::Duration told_interval_;
  int num_selected_ = 0;
  bool urgent_ = false;
  Effects effects_;
};

}  // namespace muster::server
