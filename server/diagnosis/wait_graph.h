#pragma once

#include <span>

#include "common/ops.h"
#include "server/state/roster.h"

namespace muster::server {

// How far each rank has got in each of its lanes, and so who waits for whom. A lane is a group's
// collectives, or the messages from one rank to another: a series that all its members must issue.
class WaitGraph {
 public:
  // One op that a rank has issued.
  struct Issue {
    Op op;
    std::optional<int64_t> step;  // Absent if it was long ago.
    uint32_t age;                 // How many ops the rank has issued since.
  };

  // A rank in a lane.
  struct Seat {
    int rank;
    int lane;
    uint64_t sequence;  // How many of the lane's ops it has issued.
    uint32_t first_issue;
    uint32_t num_issues;
  };

  struct Lane {
    int group;  // Into names_.
    int size;
    bool is_pair;
    uint64_t least = UINT64_MAX;
    uint64_t most = 0;
    uint32_t first_member = 0;
    uint32_t num_members = 0;
  };

  // Ranks that have not sent their lanes are in none.
  explicit WaitGraph(const Roster& roster);

  const std::vector<Lane>& lanes() const { return lanes_; }
  const Lane& LaneOf(const Seat& seat) const { return lanes_[seat.lane]; }
  const std::string& GroupOf(const Lane& lane) const { return names_[lane.group]; }
  std::span<const Seat* const> MembersOf(const Lane& lane) const;
  std::span<const Seat* const> SeatsOf(int rank) const;

  bool IsAhead(const Seat& seat) const { return seat.sequence > LaneOf(seat).least; }
  bool IsBehind(const Seat& seat) const { return seat.sequence < LaneOf(seat).most; }
  // Its latest ops have come in an order that it had not used before.
  bool IsOffCourse(int rank) const { return is_off_course_[rank]; }

  // Nothing unless it is one of the seat's latest few.
  std::optional<Issue> IssueAt(const Seat& seat, uint64_t sequence) const;
  // The op after the seat's last, as a member that is ahead has issued it.
  std::optional<Issue> NextFor(const Seat& seat) const;

  // Ranks that have issued an op which cannot finish, since a member has queued it behind one that
  // waits. On a GPU they look absent from wherever their peers' hosts have run ahead to.
  std::vector<bool> HeldUpRanks() const;

 private:
  void Index(int world);

  const Roster& roster_;
  std::vector<std::string> names_;
  std::vector<Lane> lanes_;
  std::vector<Seat> seats_;
  std::vector<uint32_t> issues_;  // As v1::Lane has them.
  std::vector<bool> is_off_course_;
  std::vector<const Seat*> by_lane_;
  std::vector<const Seat*> by_rank_;
  std::vector<uint32_t> first_seat_;  // Into by_rank_, for each rank and one more.
};

}  // namespace muster::server
