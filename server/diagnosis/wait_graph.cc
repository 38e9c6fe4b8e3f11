#include "server/diagnosis/wait_graph.h"

#include <numeric>

#include "control/issued_op.h"

namespace muster::server {

WaitGraph::WaitGraph(const Roster& roster) : roster_(roster), is_off_course_(roster.world()) {
  absl::flat_hash_map<uint64_t, int> by_key;
  absl::flat_hash_map<std::string, int> by_name;
  std::vector<Seat> peers;  // Of pairs. One that has issued nothing there does not know the lane.
  std::vector<int> num_seats;
  v1::Lanes reported;
  for (int rank = 0; rank < roster.world(); ++rank) {
    if (!reported.ParseFromString(roster.WorkerOf(rank).lanes())) continue;
    is_off_course_[rank] = reported.is_off_course();
    for (const v1::Lane& lane : reported.lanes()) {
      const auto [entry, is_new] = by_key.try_emplace(lane.key(), lanes_.size());
      const int index = entry->second;
      if (is_new) lanes_.push_back({-1, lane.size(), lane.is_pair()});
      if (is_new) num_seats.push_back(0);
      if (lanes_[index].group < 0 || names_[lanes_[index].group].empty()) {
        const auto [name, is_new_name] = by_name.try_emplace(lane.group(), names_.size());
        if (is_new_name) names_.push_back(Printable(lane.group()));
        lanes_[index].group = name->second;
      }
      ++num_seats[index];
      seats_.push_back({rank, index, lane.sequence(), static_cast<uint32_t>(issues_.size()),
                        static_cast<uint32_t>(lane.latest_size())});
      issues_.insert(issues_.end(), lane.latest().begin(), lane.latest().end());
      if (is_new && lane.has_peer()) peers.push_back({lane.peer(), index});
    }
  }
  for (const Seat& peer : peers) {
    if (num_seats[peer.lane] == 1 && roster.WorkerOf(peer.rank).has_lanes()) seats_.push_back(peer);
  }
  // Different groups that cannot be told apart prove nothing.
  std::erase_if(seats_, [&](const Seat& s) { return num_seats[s.lane] > lanes_[s.lane].size; });
  Index(roster.world());
}

void WaitGraph::Index(int world) {
  first_seat_.assign(world + 2, 0);
  for (const Seat& seat : seats_) {
    Lane& lane = lanes_[seat.lane];
    lane.least = std::min(lane.least, seat.sequence);
    lane.most = std::max(lane.most, seat.sequence);
    ++lane.num_members;
    ++first_seat_[seat.rank + 2];
  }
  std::partial_sum(first_seat_.begin(), first_seat_.end(), first_seat_.begin());
  for (uint32_t next = 0; Lane & lane : lanes_) {
    lane.first_member = next;
    next += std::exchange(lane.num_members, 0);
  }
  by_lane_.resize(seats_.size());
  by_rank_.resize(seats_.size());
  for (const Seat& seat : seats_) {
    Lane& lane = lanes_[seat.lane];
    by_lane_[lane.first_member + lane.num_members++] = &seat;
    by_rank_[first_seat_[seat.rank + 1]++] = &seat;
  }
}

std::span<const WaitGraph::Seat* const> WaitGraph::MembersOf(const Lane& lane) const {
  return std::span(by_lane_).subspan(lane.first_member, lane.num_members);
}

std::span<const WaitGraph::Seat* const> WaitGraph::SeatsOf(int rank) const {
  return std::span(by_rank_).subspan(first_seat_[rank], first_seat_[rank + 1] - first_seat_[rank]);
}

std::optional<WaitGraph::Issue> WaitGraph::IssueAt(const Seat& seat, uint64_t sequence) const {
  if (sequence > seat.sequence || seat.sequence - sequence >= seat.num_issues) return std::nullopt;
  const IssuedOp issued = IssuedOp::Unpack(issues_[seat.first_issue + seat.sequence - sequence]);
  Issue issue = {issued.op, std::nullopt, issued.ops_ago};
  if (issued.steps_ago < IssuedOp::kLongAgo) {
    issue.step = roster_.WorkerOf(seat.rank).step() - issued.steps_ago;
  }
  return issue;
}

std::optional<WaitGraph::Issue> WaitGraph::NextFor(const Seat& seat) const {
  for (const Seat* member : MembersOf(LaneOf(seat))) {
    if (const std::optional<Issue> issue = IssueAt(*member, seat.sequence + 1)) return issue;
  }
  return std::nullopt;
}

std::vector<bool> WaitGraph::HeldUpRanks() const {
  std::vector<uint64_t> blocked_from(lanes_.size());
  std::vector<int> pending;
  for (int index = 0; const Lane& lane : lanes_) {
    blocked_from[index] = lane.least < lane.most ? lane.least + 1 : UINT64_MAX;
    if (lane.least < lane.most) pending.push_back(index);
    ++index;
  }
  std::vector<int64_t> blocked_age(roster_.world(), -1);  // Of a rank's earliest such op.
  while (!pending.empty()) {
    const int index = pending.back();
    pending.pop_back();
    for (const Seat* member : MembersOf(lanes_[index])) {
      if (member->sequence < blocked_from[index] || member->num_issues == 0) continue;
      const uint64_t oldest_known = member->sequence - member->num_issues + 1;
      const auto blocked = IssueAt(*member, std::max(blocked_from[index], oldest_known));
      if (!blocked || blocked->age <= blocked_age[member->rank]) continue;
      blocked_age[member->rank] = blocked->age;
      for (const Seat* seat : SeatsOf(member->rank)) {
        uint64_t first = seat->sequence + 1;
        while (IssueAt(*seat, first - 1).value_or(*blocked).age < blocked->age) --first;
        if (first > seat->sequence || first >= blocked_from[seat->lane]) continue;
        blocked_from[seat->lane] = first;
        pending.push_back(seat->lane);
      }
    }
  }
  std::vector<bool> is_held_up(blocked_age.size());
  for (size_t rank = 0; rank < blocked_age.size(); ++rank) {
    is_held_up[rank] = blocked_age[rank] >= 0;
  }
  return is_held_up;
}

}  // namespace muster::server
