#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/layout.h"
#include "common/rank_filter.h"
#include "muster/record/record.pb.h"
#include "server/storage/records.h"

namespace muster::server {

// Names one agent process. A host's name outlives it.
struct AgentId {
  auto operator<=>(const AgentId&) const = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const AgentId& agent) {
    return Hash::combine(std::move(hash), agent.value);
  }

  std::string value;
};

struct Host {
  const std::string& name() const { return saved.info().name(); }
  int first_rank() const { return saved.first_rank(); }
  // Guests' ranks need not be consecutive.
  int RankAt(int local_rank) const {
    return saved.ranks().empty() ? first_rank() + local_rank : saved.ranks(local_rank);
  }
  int LocalRankOf(int rank) const;
  int num_workers() const { return saved.info().devices_size(); }
  AgentId agent() const { return {saved.agent_id()}; }
  const v1::Report& report() const { return saved.report(); }
  // All defaults until the worker has been reported.
  const v1::WorkerStatus& worker(int rank) const;

  record::Host saved;
  int index = 0;  // In rank order.
  bool connected = false;
  absl::Time last_heard;
  // The daemon's clock less the host's, too large by the least delay between them.
  absl::Duration clock_offset = absl::InfiniteDuration();
};

// Which hosts are in the job, which ranks they have, and what they last reported.
//
// Ranks are given once, when the hosts offer exactly enough workers. They depend on the hosts'
// locations and names, and never on who came first. Guests instead bring their ranks, host
// by host, and anew in each generation.
class Roster {
 public:
  enum class Admission {
    kJoined,
    kReconnected,
    kReplaced,  // A new agent has taken the place of a lost one with its host's name.
  };

  // Only guests may have no layout yet.
  Roster(const std::optional<Layout>& layout, bool has_guests);

  absl::Status Load(const Records& records, absl::Time now);
  void Save(Changes& changes);

  // A refusal changes nothing.
  absl::StatusOr<Admission> Admit(const v1::Hello& hello, absl::Time now);
  // Gives a lost host's ranks to a spare. Null if it does not fit.
  const Host* Substitute(const Host& lost, const v1::Hello& spare, absl::Time now);
  // A host that has no ranks yet gives up its place.
  void Disconnect(const AgentId& agent);
  // Keeps the state in a report from a known agent. Returns whether its batch is a new one.
  bool Record(const AgentId& agent, const v1::Report& report, absl::Time now);
  // Forgets the reports and the guests, for a new generation.
  void ForgetWorkers();
  // Gives a host the ranks of its guests, which no other has. Returns whether any are new.
  bool Seat(const AgentId& agent, const v1::Guests& guests);
  // The world may change only while no host has ranks.
  void SetLayout(const Layout& layout);

  bool has_guests() const { return has_guests_; }
  int world() const { return static_cast<int>(by_rank_.size()); }  // 0 until guests have told it.
  const Layout& layout() const { return layout_; }
  bool complete() const { return num_joined_ == world() && world() > 0; }
  bool HasRanks(const Host& host) const {
    return has_guests_ ? host.num_workers() > 0 : complete();
  }
  int num_joined() const { return num_joined_; }
  int num_hosts() const { return static_cast<int>(hosts_.size()); }
  const std::map<std::string, Host>& hosts() const { return hosts_; }  // By name.
  // In rank order, or in the order that ranks will have.
  std::vector<const Host*> HostsInOrder() const;
  const Host* Find(const AgentId& agent) const;
  bool HasHost(const std::string& name) const { return hosts_.contains(name); }
  const Host* HostOf(int rank) const;                // Null while it has none.
  const v1::WorkerStatus& WorkerOf(int rank) const;  // All defaults until it has been reported.

  // Reports slow down as the job grows, and silence is judged accordingly.
  absl::Duration report_interval() const;
  absl::Duration patience() const { return std::max(absl::Seconds(5), 3 * report_interval()); }
  bool IsLost(const Host& host, absl::Time now) const;
  v1::RankState StateOf(int rank, absl::Time now) const;

  // Also checks that the hosts in the filter exist.
  absl::StatusOr<RankFilter> ParseFilter(std::string_view where) const;
  absl::StatusOr<std::vector<int>> RanksWhere(std::string_view where) const;
  bool Matches(const RankFilter& filter, int rank) const;
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  absl::Status CheckNewcomer(const v1::HostInfo& info, const Host* namesake, absl::Time now) const;
  absl::StatusOr<Admission> AdmitHostOfGuests(const v1::Hello& hello, absl::Time now);
  Host& TakeOver(const Host& lost, const v1::Hello& hello, absl::Time now);
  Host& Insert(record::Host saved, absl::Time now);
  void Remove(const Host& host);
  void AssignRanks(absl::Time now);
  void Index();
  void WarnOfSplitGroups();

  bool has_guests_;
  Layout layout_;
  std::map<std::string, Host> hosts_;
  absl::flat_hash_map<AgentId, Host*> by_agent_;
  std::unordered_map<std::string, const Host*> by_gpu_uuid_;
  std::vector<Host*> by_rank_order_;  // Empty until the roster is complete, and with guests.
  std::vector<const Host*> by_rank_;
  int num_joined_ = 0;
  std::vector<std::string> warnings_;
  std::set<std::string> unsaved_;
};

}  // namespace muster::server
