#include "server/diagnosis/hang.h"

#include <algorithm>

namespace muster::server {
namespace {

using Seat = WaitGraph::Seat;
using Issue = WaitGraph::Issue;

class HangFinder {
 public:
  HangFinder(const WaitGraph& graph, const Roster& roster, absl::Duration patience)
      : graph_(graph), roster_(roster), is_still_(roster.world()) {
    const std::vector<uint64_t> just_reached = JustReached(patience / 2);
    for (int rank = 0; rank < roster.world(); ++rank) {
      // Hosts report one by one, so a rank's report may not show yet that its late peer has come.
      const Seat* seat = SeatOfCurrentOp(rank);
      const bool is_just_released = seat != nullptr && seat->sequence <= just_reached[seat->lane];
      is_still_[rank] = HasExited(rank) || (IdleFor(rank) >= patience && !is_just_released);
    }
    for (const WaitGraph::Lane& lane : graph.lanes()) {
      LaneFacts& facts = facts_.emplace_back();
      for (const Seat* member : graph.MembersOf(lane)) {
        if (!is_still_[member->rank] || HasExited(member->rank)) continue;
        facts.awaited = std::max(facts.awaited, member->sequence);
      }
    }
  }

  Hang Find() const {
    std::optional<Hang> hang = FindMismatch();
    if (!hang) hang = FindAbsence();
    if (!hang) hang = FindDeadlock();
    if (!hang) hang = FindStandstill();
    if (!hang) return {};
    const auto is_in_phase = [&](int rank) {
      return !roster_.WorkerOf(rank).declared_phase().empty();
    };
    if (std::ranges::any_of(hang->roots, is_in_phase)) {
      std::erase_if(hang->roots, std::not_fn(is_in_phase));
      hang->verdict = v1::VERDICT_HEALTHY;
    }
    return *std::move(hang);
  }

 private:
  struct LaneFacts {
    uint64_t awaited = 0;  // The furthest that a member which is still has got.
  };
  struct Vote {
    int rank;
    Issue issue;
  };

  bool HasExited(int rank) const { return !roster_.WorkerOf(rank).ending().empty(); }
  absl::Duration IdleFor(int rank) const {
    return absl::Milliseconds(roster_.WorkerOf(rank).idle_ms());
  }
  // For each lane, the furthest op that is among the last few of a member which has moved `lately`.
  std::vector<uint64_t> JustReached(absl::Duration lately) const {
    constexpr uint32_t kFewOps = 8;
    std::vector<uint64_t> reached(graph_.lanes().size());
    for (int rank = 0; rank < roster_.world(); ++rank) {
      if (IdleFor(rank) >= lately) continue;
      for (const Seat* seat : graph_.SeatsOf(rank)) {
        const std::optional<Issue> last = graph_.IssueAt(*seat, seat->sequence);
        if (!last || last->age >= kFewOps) continue;
        reached[seat->lane] = std::max(reached[seat->lane], seat->sequence);
      }
    }
    return reached;
  }
  bool IsAwaited(const Seat& seat) const { return seat.sequence < facts_[seat.lane].awaited; }
  bool IsWaiting(int rank) const {
    return !HasExited(rank) && std::ranges::any_of(graph_.SeatsOf(rank), [&](const Seat* seat) {
      return graph_.IsAhead(*seat);
    });
  }
  // Null if nobody waits for it. Those who wait become still one by one, so once any has, a lane
  // whose members are yet to is no less the cause.
  const Seat* AwaitedSeat(int rank) const {
    const auto seats = graph_.SeatsOf(rank);
    const auto is_awaited = [&](const Seat* seat) { return IsAwaited(*seat); };
    if (std::ranges::none_of(seats, is_awaited)) return nullptr;
    const Seat* first = nullptr;
    for (const Seat* seat : seats) {
      const bool is_owed = is_still_[rank] ? graph_.IsBehind(*seat) : IsAwaited(*seat);
      if (is_owed && (first == nullptr || ComesFirst(*seat, *first))) first = seat;
    }
    return first;
  }
  // Of two lanes in which a rank is awaited, the one where the waiting began is the likelier cause.
  bool ComesFirst(const Seat& a, const Seat& b) const {
    const auto order = [&](const Seat& seat) {
      const Issue own = graph_.IssueAt(seat, seat.sequence).value_or(Issue{});
      return std::pair(own.step.value_or(INT64_MAX), -int64_t{own.age});
    };
    return order(a) < order(b);
  }
  // By how many steps the rank has left behind the op that it owes.
  int64_t StepsPast(const Seat& seat) const {
    const int64_t own = roster_.WorkerOf(seat.rank).step();
    const std::optional<Issue> owed = graph_.NextFor(seat);
    return own - (owed ? owed->step.value_or(own) : own);
  }

  Hang HangAt(v1::Verdict verdict, std::vector<int> roots) const {
    const Seat& seat = *AwaitedSeat(roots.front());
    return {verdict, std::move(roots), &graph_.LaneOf(seat), seat.sequence + 1,
            graph_.NextFor(seat)};
  }

  std::optional<Hang> FindMismatch() const {
    std::optional<Hang> earliest;
    const auto step_of = [](const Hang& hang) { return hang.expected.value_or(Issue{}).step; };
    for (size_t index = 0; index < facts_.size(); ++index) {
      const WaitGraph::Lane& lane = graph_.lanes()[index];
      if (lane.is_pair || facts_[index].awaited == 0) continue;
      std::optional<Hang> hang = MismatchIn(lane, facts_[index].awaited);
      if (hang && (!earliest || step_of(*hang) < step_of(*earliest))) earliest = std::move(hang);
    }
    return earliest;
  }

  std::optional<Hang> MismatchIn(const WaitGraph::Lane& lane, uint64_t last) const {
    constexpr uint64_t kLookBack = 8;
    // Ranks may count their steps differently, so only a change in that is a sign.
    bool steps_have_agreed = false;
    std::vector<Vote> votes;
    for (uint64_t back = std::min(last, kLookBack); back-- > 0;) {
      votes.clear();
      for (const Seat* member : graph_.MembersOf(lane)) {
        const auto issue =
            is_still_[member->rank] ? graph_.IssueAt(*member, last - back) : std::nullopt;
        if (issue) votes.push_back({member->rank, *issue});
      }
      const auto all_share = [&](auto field) {
        return std::ranges::all_of(
            votes, [&](Vote& v) { return v.issue.*field == votes[0].issue.*field; });
      };
      const bool has_steps = std::ranges::all_of(votes, [&](const Vote& vote) {
        return vote.issue.step && roster_.WorkerOf(vote.rank).step() > 0;
      });
      const bool by_op = !all_share(&Issue::op);
      const bool steps_agree = all_share(&Issue::step);
      if (by_op || (has_steps && steps_have_agreed && !steps_agree)) {
        return BlameMinority(votes, by_op, {v1::VERDICT_MISMATCH, {}, &lane, last - back});
      }
      if (votes.size() > 1) steps_have_agreed = has_steps && steps_agree;
    }
    return std::nullopt;
  }

  // Between sides of one size, the right one has kept its course, or else is in the earlier step.
  Hang BlameMinority(const std::vector<Vote>& votes, bool by_op, Hang hang) const {
    const auto side_of = [&](const Vote& vote) {
      return by_op ? static_cast<int64_t>(vote.issue.op) : vote.issue.step.value_or(0);
    };
    std::map<int64_t, std::tuple<int, int, int64_t>> merits;
    for (const Vote& vote : votes) {
      auto& [size, course, earliness] = merits[side_of(vote)];
      ++size;
      course -= graph_.IsOffCourse(vote.rank) ? 1 : 0;
      earliness = -vote.issue.step.value_or(0);
    }
    const auto merit_of = [](const auto& side) { return side.second; };
    const auto best = *std::ranges::max_element(merits, {}, merit_of);
    const bool is_tied = std::ranges::count(merits, best.second, merit_of) > 1;
    for (const Vote& vote : votes) {
      const bool is_best = side_of(vote) == best.first;
      if (is_best) hang.expected = vote.issue;
      if (!is_best && !hang.found) hang.found = vote.issue;
      if (!is_best || is_tied) hang.roots.push_back(vote.rank);
    }
    return hang;
  }

  std::optional<Hang> FindAbsence() const {
    std::vector<int> roots;
    for (int rank = 0; rank < roster_.world(); ++rank) {
      const Seat* seat = AwaitedSeat(rank);
      if (seat == nullptr || MayWaitForItsDevice(rank)) continue;
      // One that is busy may well come yet, unless it has left that step behind.
      if (is_still_[rank] ? !IsWaiting(rank) : StepsPast(*seat) > 1) roots.push_back(rank);
    }
    if (roots.empty()) return std::nullopt;
    if (roots.size() > 1) {
      const std::vector<bool> is_held_up = graph_.HeldUpRanks();
      const auto held_up = [&](int rank) { return is_held_up[rank]; };
      if (!std::ranges::all_of(roots, held_up)) std::erase_if(roots, held_up);
    }
    if (std::optional<Hang> stuck = StuckTogether(roots)) return stuck;
    // One that has left an op out comes to wait a moment later than those who wait for it.
    const bool have_skipped = std::ranges::all_of(roots, [&](int rank) { return IsWaiting(rank); });
    return HangAt(have_skipped ? v1::VERDICT_MISMATCH : v1::VERDICT_ABSENT, std::move(roots));
  }

  // The op that a rank has issued last, unless it has finished a step since.
  const Seat* SeatOfCurrentOp(int rank) const {
    const v1::WorkerStatus& worker = roster_.WorkerOf(rank);
    for (const Seat* seat : graph_.SeatsOf(rank)) {
      const std::optional<Issue> last = graph_.IssueAt(*seat, seat->sequence);
      if (last && last->age == 0 && last->step >= worker.finished_steps()) return seat;
    }
    return nullptr;
  }

  // A host that reads a result, such as its loss, stops behind the hosts that only queue work. It
  // is not the cause if it has ended the step of its last op, and no member's device has.
  bool MayWaitForItsDevice(int rank) const {
    const Seat* seat = is_still_[rank] && !HasExited(rank) ? SeatOfCurrentOp(rank) : nullptr;
    if (seat == nullptr) return false;
    const auto step = graph_.IssueAt(*seat, seat->sequence).value_or(Issue{}).step;
    return step < roster_.WorkerOf(rank).step() &&
           std::ranges::all_of(
               graph_.MembersOf(graph_.LaneOf(*seat)),
               [&](const Seat* member) {
                 return roster_.WorkerOf(member->rank).finished_steps() <= step;
               });
  }

  // A whole group whose last op is the same one is more likely inside it than all absent.
  std::optional<Hang> StuckTogether(const std::vector<int>& roots) const {
    const Seat* seat = SeatOfCurrentOp(roots.front());
    if (seat == nullptr) return std::nullopt;
    const WaitGraph::Lane& lane = graph_.LaneOf(*seat);
    const auto is_inside = [&](const Seat* member) {
      return is_still_[member->rank] && !HasExited(member->rank) &&
             SeatOfCurrentOp(member->rank) == member &&
             std::ranges::binary_search(roots, member->rank);
    };
    if (lane.least != lane.most || lane.num_members < 2 ||
        !std::ranges::all_of(graph_.MembersOf(lane), is_inside)) {
      return std::nullopt;
    }
    return Hang{v1::VERDICT_STUCK, roots, &lane, seat->sequence,
                graph_.IssueAt(*seat, seat->sequence)};
  }

  // Everybody who is waited for waits too. That comes from a rank that has left an op out.
  std::optional<Hang> FindDeadlock() const {
    std::vector<int> strayed;
    std::vector<int> gone_past;
    for (int rank = 0; rank < roster_.world(); ++rank) {
      const Seat* seat = AwaitedSeat(rank);
      if (seat == nullptr) continue;
      if (!is_still_[rank]) return Hang();
      if (graph_.IsOffCourse(rank)) strayed.push_back(rank);
      if (StepsPast(*seat) > 0) gone_past.push_back(rank);
    }
    if (strayed.empty() && gone_past.empty()) return std::nullopt;
    return HangAt(v1::VERDICT_MISMATCH, std::move(strayed.empty() ? gone_past : strayed));
  }

  std::optional<Hang> FindStandstill() const {
    Hang hang = {v1::VERDICT_STUCK};
    bool is_awaited = false;
    for (int rank = 0; rank < roster_.world(); ++rank) {
      if (!roster_.WorkerOf(rank).attached() && !HasExited(rank)) continue;
      if (!is_still_[rank]) return std::nullopt;
      is_awaited |= AwaitedSeat(rank) != nullptr;
      hang.roots.push_back(rank);
    }
    // The last ranks of a job may take their time, as long as nobody waits.
    const auto exited = [&](int rank) { return HasExited(rank); };
    if (hang.roots.empty() || (!is_awaited && std::ranges::any_of(hang.roots, exited))) {
      return std::nullopt;
    }
    for (const int rank : hang.roots) {
      if (const Seat* seat = SeatOfCurrentOp(rank)) {
        hang.lane = &graph_.LaneOf(*seat);
        hang.expected = graph_.IssueAt(*seat, hang.sequence = seat->sequence);
        break;
      }
    }
    return hang;
  }

  const WaitGraph& graph_;
  const Roster& roster_;
  std::vector<bool> is_still_;
  std::vector<LaneFacts> facts_;  // By lane.
};

// Whether the rank has issued nothing since its last op in this lane.
bool IsLatest(const Seat& seat, const WaitGraph& graph) {
  const std::optional<Issue> last = graph.IssueAt(seat, seat.sequence);
  return last && last->age == 0;
}

// The first op of its lane in which one of the hang's roots does not take part.
uint64_t FirstOwedBy(const Seat& root, const Hang& hang, const WaitGraph& graph) {
  if (&graph.LaneOf(root) == hang.lane && hang.found) return hang.sequence;
  const bool has_stopped_inside =
      hang.verdict == v1::VERDICT_FROZEN && IsLatest(root, graph) && !graph.IsBehind(root);
  return root.sequence + (has_stopped_inside ? 0 : 1);
}

}  // namespace

Hang FindHang(const WaitGraph& graph, const Roster& roster, absl::Duration patience) {
  return HangFinder(graph, roster, patience).Find();
}

std::vector<v1::Wait> ChainOf(const Hang& hang, const WaitGraph& graph, const Roster& roster) {
  constexpr size_t kMaxWaits = 32;
  std::vector<bool> is_reached(roster.world());
  for (const int rank : hang.roots) is_reached[rank] = true;
  std::vector<uint64_t> visited_at(graph.lanes().size(), UINT64_MAX);
  std::vector<v1::Wait> chain;
  for (std::vector<int> ring = hang.roots; !ring.empty() && chain.size() < kMaxWaits;) {
    std::map<std::tuple<std::string_view, std::string_view, uint64_t>, v1::Wait> waits;
    std::vector<int> next_ring;
    for (const int rank : ring) {
      for (const Seat* seat : graph.SeatsOf(rank)) {
        const WaitGraph::Lane& lane = graph.LaneOf(*seat);
        const uint64_t owed = chain.empty() ? FirstOwedBy(*seat, hang, graph) : seat->sequence + 1;
        if (owed > lane.most || owed >= visited_at[seat->lane]) continue;
        visited_at[seat->lane] = owed;
        v1::Wait* wait = nullptr;
        for (const Seat* member : graph.MembersOf(lane)) {
          if (member->sequence < owed || is_reached[member->rank]) continue;
          if (owed == seat->sequence && !hang.found && !IsLatest(*member, graph)) continue;
          if (wait == nullptr) {
            const std::optional<Issue> issue = graph.IssueAt(*member, owed);
            wait = &waits[{graph.GroupOf(lane), issue ? NameOf(issue->op) : "", owed}];
          }
          wait->add_ranks(member->rank);
          is_reached[next_ring.emplace_back(member->rank)] = true;
        }
        for (const Seat* member : graph.MembersOf(lane)) {
          if (wait != nullptr && (member->sequence < owed || member == seat)) {
            wait->add_waiting_for(member->rank);
          }
        }
      }
    }
    for (auto& [key, wait] : waits) {
      wait.set_group(std::string(std::get<0>(key)));
      wait.set_op(std::string(std::get<1>(key)));
      wait.set_sequence(std::get<2>(key));
      std::ranges::sort(*wait.mutable_ranks());
      std::ranges::sort(*wait.mutable_waiting_for());
      if (chain.size() < kMaxWaits) chain.push_back(std::move(wait));
    }
    ring = std::move(next_ring);
  }
  return chain;
}

}  // namespace muster::server
