#include "server/diagnosis/verdict.h"

#include "control/convert.h"
#include "control/describe.h"
#include "control/process.h"
#include "server/diagnosis/hang.h"

namespace muster::server {
namespace {

// A first step may compile and tune for minutes. This is half of PyTorch's watchdog.
constexpr absl::Duration kFirstStepPatience = absl::Minutes(5);

// One look at every rank.
struct Census {
  Census(const Roster& roster, absl::Duration stall_after, absl::Time now) {
    const absl::Duration silence = std::max(absl::Seconds(2), 3 * roster.report_interval());
    for (int rank = 0; rank < roster.world(); ++rank) {
      const Host* host = roster.HostOf(rank);
      const v1::WorkerStatus& worker = roster.WorkerOf(rank);
      if (worker.attached()) least_step = std::min(least_step, worker.step());
      is_observed |= worker.step() > 0 || worker.has_last_op();
      has_any_ended |= !worker.ending().empty();
      if (!worker.attached() && worker.ending().empty()) unattached.push_back(rank);
      if (host == nullptr || !worker.ending().empty()) continue;
      is_only_a_record |= host->last_heard == absl::InfinitePast();
      if (now - host->last_heard >= silence) unreachable.push_back(rank);
      if (worker.phase() == v1::WORKER_PHASE_FROZEN) frozen.push_back(rank);
      if (!worker.attached()) continue;
      longest_idle = std::max(longest_idle, absl::Milliseconds(worker.idle_ms()));
      patience = std::max(patience, PatienceFor(worker, roster, stall_after));
      has_all_lanes &= worker.has_lanes();
      is_in_first_step |= worker.step_ns() == 0 && worker.has_last_op();
      is_device_behind |= worker.finished_steps() < worker.step() && worker.step_ns() > 0;
    }
  }

  std::vector<int> unreachable;
  std::vector<int> frozen;
  std::vector<int> unattached;
  bool is_only_a_record = false;
  bool has_any_ended = false;
  bool is_observed = false;
  bool has_all_lanes = true;
  bool is_in_first_step = false;
  bool is_device_behind = false;
  int64_t least_step = INT64_MAX;
  absl::Duration longest_idle;
  absl::Duration patience;
};

// "rank 3 (host n2, tp=1 cp=0 dp=1 pp=0 ep=1)", or "ranks 2-3 (host n2)".
std::string Who(const Roster& roster, const v1::Diagnosis& diagnosis) {
  const auto& ranks = diagnosis.culprits();
  const std::string& host = diagnosis.hosts().empty() ? "?" : diagnosis.hosts(0);
  if (ranks.size() == 1) return DescribeRank(roster.layout(), ranks[0], host);
  const int others = diagnosis.hosts_size() - 1;
  return StrCat("ranks ", FormatRanks(ranks), " (host ", host,
                others > 0 ? " and " + Plural(others, "other") : "", ")");
}

std::string OpOf(const v1::Diagnosis& diagnosis) {
  return StrCat(diagnosis.op().empty() ? "op" : diagnosis.op(), " #", diagnosis.sequence(),
                " of group ", diagnosis.group());
}

// It has ended, and is not known to have failed.
bool HasLeft(const v1::WorkerStatus& worker) {
  return worker.ending() == DescribeEnding(0) || worker.ending() == kUnknownEnding;
}

std::string LeftBefore(const v1::WorkerStatus& worker, const std::string& op) {
  return StrCat(worker.ending() == DescribeEnding(0) ? "exited" : worker.ending() + ",",
                " without entering ", op);
}

v1::Failure EarlyExitFrom(const WaitGraph::Seat& seat, const WaitGraph& graph,
                          const Roster& roster) {
  const std::optional<WaitGraph::Issue> owed = graph.NextFor(seat);
  const std::string op = StrCat(owed ? NameOf(owed->op) : "op", " #", seat.sequence + 1,
                                " of group ", graph.GroupOf(graph.LaneOf(seat)));
  v1::Failure failure;
  failure.set_rank(seat.rank);
  failure.set_host(roster.HostOf(seat.rank)->name());
  failure.set_message(StrCat(DescribeRank(roster.layout(), seat.rank, failure.host()), " ",
                             LeftBefore(roster.WorkerOf(seat.rank), op)));
  return failure;
}

std::string Seconds(absl::Duration duration) {
  return absl::FormatDuration(absl::Trunc(duration, absl::Milliseconds(100)));
}

class Doctor {
 public:
  Doctor(const Roster& roster, absl::Duration stall_after, absl::Time now)
      : roster_(roster), census_(roster, stall_after, now) {
    diagnosis_.set_step(census_.least_step == INT64_MAX ? 0 : census_.least_step);
  }

  v1::Diagnosis Examine(const Lifecycle& lifecycle, absl::Duration stall_after) && {
    const record::Job& record = lifecycle.record();
    diagnosis_.set_generation(record.generation());
    if (!lifecycle.current_failure().empty()) {
      ExplainFailure(record.failure());
    } else if (lifecycle.is_ending()) {
      Conclude(census_.is_observed ? v1::VERDICT_HEALTHY : v1::VERDICT_UNOBSERVED,
               record.stop_requested() ? "the job was stopped on request" : "the job has finished");
    } else if (census_.is_only_a_record) {
      Conclude(
          v1::VERDICT_UNOBSERVED,
          StrCat("the job's daemon is not running, so nothing is known of its ranks now; `musterd",
                 record.has_guests() ? " --guests`" : "` with its layout", " takes it up again"));
    } else {
      *diagnosis_.mutable_stalled_for() = ToProto(census_.longest_idle);
      ExplainRunning(stall_after);
    }
    return std::move(diagnosis_);
  }

 private:
  void Conclude(v1::Verdict verdict, const std::string& message) {
    diagnosis_.set_verdict(verdict);
    diagnosis_.set_message(Printable(message));
  }

  void Blame(const std::vector<int>& ranks) {
    diagnosis_.mutable_culprits()->Assign(ranks.begin(), ranks.end());
    std::set<const Host*> named;
    for (const int rank : ranks) {
      const Host* host = roster_.HostOf(rank);
      if (host != nullptr && named.insert(host).second) diagnosis_.add_hosts(host->name());
    }
  }

  void ExplainFailure(const v1::Failure& failure) {
    if (failure.has_rank()) diagnosis_.add_culprits(failure.rank());
    if (!failure.host().empty()) diagnosis_.add_hosts(failure.host());
    Conclude(v1::VERDICT_DEAD, failure.message());
  }

  void ExplainRunning(absl::Duration stall_after) {
    if (!census_.unreachable.empty()) {
      return ExplainOutage(v1::VERDICT_UNREACHABLE, census_.unreachable, "the agent of ",
                           " is silent");
    }
    if (!census_.frozen.empty()) {
      return ExplainOutage(v1::VERDICT_FROZEN, census_.frozen, "the heartbeat of ", " has stopped");
    }
    if (!census_.is_observed) return ExplainSilence();
    if (census_.longest_idle <= census_.patience) {
      return Conclude(v1::VERDICT_HEALTHY, StrCat("the job is at step ", diagnosis_.step()));
    }
    if (!census_.has_all_lanes) {
      diagnosis_.set_is_provisional(true);
      return Conclude(v1::VERDICT_HEALTHY, Idleness() + ", and not all have told of their ops yet");
    }
    const WaitGraph graph(roster_);
    const Hang hang = FindHang(graph, roster_, census_.patience);
    Trace(hang, graph);
    const absl::Duration grace =
        stall_after > absl::ZeroDuration() ? stall_after : kFirstStepPatience;
    const bool is_certain = hang.found.has_value();
    if (hang.verdict == v1::VERDICT_HEALTHY) {
      ExplainPause(hang);
    } else if (census_.is_in_first_step && diagnosis_.step() == 0 && !is_certain &&
               census_.longest_idle < grace) {
      Conclude(v1::VERDICT_HEALTHY,
               StrCat("the first step has made no progress for ", Seconds(census_.longest_idle),
                      ", and counts as stalled after ", grace));
    } else {
      ExplainHang(hang);
    }
  }

  void ExplainSilence() {
    const std::vector<int>& missing = census_.unattached;
    if (!missing.empty() && std::ssize(missing) < roster_.world()) {
      return Conclude(v1::VERDICT_UNOBSERVED,
                      StrCat("the job is starting, and waits for ", DescribeRanks(missing)));
    }
    Conclude(v1::VERDICT_UNOBSERVED,
             roster_.complete()
                 ? "no rank has shown an op or a step; one that does not use Muster needs --observe"
                 : "the job is waiting for its workers to join");
  }

  std::string Idleness() const {
    return "some ranks have been idle for " + Seconds(census_.longest_idle);
  }

  void Trace(const Hang& hang, const WaitGraph& graph) {
    for (v1::Wait& wait : ChainOf(hang, graph, roster_)) *diagnosis_.add_chain() = std::move(wait);
    if (hang.lane != nullptr) {
      diagnosis_.set_group(graph.GroupOf(*hang.lane));
      diagnosis_.set_sequence(hang.sequence);
      if (hang.expected) diagnosis_.set_op(std::string(NameOf(hang.expected->op)));
    } else if (!diagnosis_.chain().empty()) {
      diagnosis_.set_group(diagnosis_.chain(0).group());
      diagnosis_.set_sequence(diagnosis_.chain(0).sequence());
      diagnosis_.set_op(diagnosis_.chain(0).op());
    }
  }

  void ExplainOutage(v1::Verdict verdict, const std::vector<int>& ranks, const char* before,
                     const char* after) {
    Blame(ranks);
    Trace({verdict, ranks}, WaitGraph(roster_));
    Conclude(verdict, StrCat(before, Who(roster_, diagnosis_), after, Waiters()));
  }

  void ExplainPause(const Hang& hang) {
    if (hang.roots.empty()) {
      return Conclude(v1::VERDICT_HEALTHY,
                      Idleness() + (census_.has_any_ended ? ", and others have finished"
                                                          : ", and others work"));
    }
    Conclude(v1::VERDICT_HEALTHY,
             StrCat(DescribeRanks(hang.roots), hang.roots.size() == 1 ? " is" : " are",
                    " in the phase '", roster_.WorkerOf(hang.roots[0]).declared_phase(), "'"));
  }

  void ExplainHang(const Hang& hang) {
    diagnosis_.set_basis(v1::BASIS_ISSUED);
    if (hang.verdict == v1::VERDICT_STUCK) return ExplainStandstill(hang);
    Blame(hang.roots);
    const std::string who = Who(roster_, diagnosis_);
    std::string what = "never entered " + OpOf(diagnosis_);
    if (hang.found && hang.expected && hang.found->op != hang.expected->op) {
      what = StrCat("issued ", NameOf(hang.found->op), " in place of ", OpOf(diagnosis_));
    } else if (hang.found && hang.expected) {
      what = StrCat("issued ", OpOf(diagnosis_), " in step ", hang.found->step.value_or(0),
                    ", and not in step ", hang.expected->step.value_or(0));
    } else if (hang.verdict == v1::VERDICT_MISMATCH) {
      what = StrCat("left out ", OpOf(diagnosis_), ", and went on to wait in another");
    } else if (!roster_.WorkerOf(hang.roots[0]).ending().empty()) {
      what = LeftBefore(roster_.WorkerOf(hang.roots[0]), OpOf(diagnosis_));
    }
    Conclude(hang.verdict, StrCat(who, " ", what, Waiters()));
  }

  void ExplainStandstill(const Hang& hang) {
    std::string what = "no rank is in a collective";
    if (hang.lane != nullptr) {
      what = hang.lane->least == hang.lane->most
                 ? StrCat("every member has issued ", OpOf(diagnosis_), ", and none has gone on")
                 : "ranks wait for each other, in " + OpOf(diagnosis_) + " and elsewhere";
    }
    if (census_.is_device_behind) {
      diagnosis_.set_basis(v1::BASIS_COMPLETED);
      what += "; the devices have not finished the steps that their hosts have ended";
    }
    Conclude(v1::VERDICT_STUCK,
             StrCat("no progress for ", Seconds(census_.longest_idle), ": ", what, Waiters()));
  }

  std::string Waiters() const {
    int count = 0;
    for (const v1::Wait& wait : diagnosis_.chain()) count += wait.ranks_size();
    if (count == 0) return "";
    return StrCat("; ", Plural(count, "other"), count == 1 ? " waits" : " wait", " for that");
  }

  const Roster& roster_;
  const Census census_;
  v1::Diagnosis diagnosis_;
};

}  // namespace

absl::Duration PatienceFor(const v1::WorkerStatus& worker, const Roster& roster,
                           absl::Duration stall_after) {
  absl::Duration by_steps = 3 * absl::Nanoseconds(worker.step_ns());
  if (worker.step() <= 1) by_steps = std::min(by_steps, kFirstStepPatience);
  if (stall_after > absl::ZeroDuration()) by_steps = std::min(by_steps, stall_after);
  // In a large job, the reports that are compared can be seconds apart.
  return std::max({absl::Seconds(2), by_steps, 3 * roster.report_interval()});
}

std::optional<v1::Failure> FindEarlyExit(const Roster& roster, int dead_rank) {
  const WaitGraph graph(roster);
  const auto own = graph.SeatsOf(dead_rank);
  std::vector<const WaitGraph::Seat*> awaited(own.begin(), own.end());
  std::vector<uint64_t> followed_to(graph.lanes().size());
  for (size_t next = 0; next < awaited.size(); ++next) {
    const WaitGraph::Seat& seat = *awaited[next];
    if (graph.IsBehind(seat) && HasLeft(roster.WorkerOf(seat.rank))) {
      return EarlyExitFrom(seat, graph, roster);
    }
    for (const WaitGraph::Seat* waiter : graph.SeatsOf(seat.rank)) {
      if (waiter->sequence <= followed_to[waiter->lane]) continue;
      const uint64_t followed = std::exchange(followed_to[waiter->lane], waiter->sequence);
      for (const WaitGraph::Seat* member : graph.MembersOf(graph.LaneOf(*waiter))) {
        if (member->sequence >= followed && member->sequence < waiter->sequence) {
          awaited.push_back(member);
        }
      }
    }
  }
  return std::nullopt;
}

v1::Diagnosis Diagnose(const Lifecycle& lifecycle, const Roster& roster, absl::Duration stall_after,
                       absl::Time now) {
  return Doctor(roster, stall_after, now).Examine(lifecycle, stall_after);
}

}  // namespace muster::server
