#include "server/state/roster.h"

#include <algorithm>

#include "control/convert.h"
#include "control/describe.h"
#include "control/limits.h"

namespace muster::server {
namespace {

constexpr char kHostKind[] = "host";

bool OnCpu(const v1::HostInfo& info) { return info.devices(0).name() == "cpu"; }

record::Host RecordOf(const v1::Hello& hello) {
  record::Host saved;
  *saved.mutable_info() = hello.host();
  saved.set_agent_id(hello.agent_id());
  return saved;
}

bool ComesBefore(const Host* a, const Host* b) {
  const auto place = [](const Host* host) {
    return host->saved.ranks().empty() ? INT32_MAX : host->first_rank();
  };
  if (place(a) != place(b)) return place(a) < place(b);
  const std::string& here = a->saved.info().location();
  const std::string& there = b->saved.info().location();
  return here != there ? NaturalLess(here, there) : NaturalLess(a->name(), b->name());
}

}  // namespace

int Host::LocalRankOf(int rank) const {
  if (saved.ranks().empty()) return rank - first_rank();
  return static_cast<int>(std::ranges::lower_bound(saved.ranks(), rank) - saved.ranks().begin());
}

const v1::WorkerStatus& Host::worker(int rank) const {
  const int local_rank = LocalRankOf(rank);
  return local_rank < report().workers_size() ? report().workers(local_rank)
                                              : v1::WorkerStatus::default_instance();
}

Roster::Roster(const std::optional<Layout>& layout, bool has_guests)
    : has_guests_(has_guests),
      layout_(layout.value_or(*Layout::Create({}))),
      by_rank_(layout ? layout->world() : 0) {}

absl::Status Roster::Load(const Records& records, absl::Time now) {
  MUSTER_RETURN_IF_ERROR(records.ForEach<record::Host>(
      kHostKind, [&](const std::string&, record::Host saved) { Insert(std::move(saved), now); }));
  if (hosts_.empty()) return absl::OkStatus();
  bool fits = has_guests_ || complete();
  for (const auto& [name, host] : hosts_) {
    fits &= host.saved.ranks_size() == (has_guests_ ? host.num_workers() : 0);
    for (int i = 0; fits && i < host.num_workers(); ++i) {
      fits = host.RankAt(i) >= 0 && host.RankAt(i) < world();
    }
  }
  if (!fits) return absl::DataLossError("its hosts do not add up to its world size");
  for (auto& [name, host] : hosts_) {
    if (!has_guests_) by_rank_order_.push_back(&host);
  }
  std::ranges::sort(by_rank_order_, {}, &Host::first_rank);
  Index();
  return absl::OkStatus();
}

void Roster::Save(Changes& changes) {
  for (const std::string& name : std::exchange(unsaved_, {})) {
    if (const auto host = hosts_.find(name); host != hosts_.end()) {
      changes.Put(kHostKind, name, host->second.saved);
    } else {
      changes.Erase(kHostKind, name);
    }
  }
}

absl::StatusOr<Roster::Admission> Roster::Admit(const v1::Hello& hello, absl::Time now) {
  if (hello.has_guests() != has_guests_) {
    return absl::FailedPreconditionError(
        has_guests_ ? "the job in this folder runs under `muster exec`"
                    : "the job in this folder is started by muster-worker, not by `muster exec`");
  }
  if (const auto known = by_agent_.find({hello.agent_id()}); known != by_agent_.end()) {
    known->second->connected = true;
    known->second->last_heard = now;
    return Admission::kReconnected;
  }
  const v1::HostInfo& info = hello.host();
  if (!hello.job_id().empty()) {
    return absl::AbortedError(
        StrCat("another agent has taken over the ranks of host ", info.name()));
  }
  const auto named = hosts_.find(info.name());
  const Host* namesake = named != hosts_.end() ? &named->second : nullptr;
  if (namesake != nullptr && namesake->connected) {
    return absl::AlreadyExistsError(StrCat(
        "host ", info.name(), " already has an agent in this job; give each agent its own --host"));
  }
  if (namesake == nullptr && num_hosts() >= kMaxHosts) {
    return absl::ResourceExhaustedError(StrCat("a job has ", kMaxHosts, " hosts at most"));
  }
  if (has_guests_) return AdmitHostOfGuests(hello, now);
  MUSTER_RETURN_IF_ERROR(CheckNewcomer(info, namesake, now));

  if (namesake != nullptr) {
    TakeOver(*namesake, hello, now);
    return Admission::kReplaced;
  }
  Insert(RecordOf(hello), now).connected = true;
  if (complete()) AssignRanks(now);
  return Admission::kJoined;
}

const Host* Roster::Substitute(const Host& lost, const v1::Hello& spare, absl::Time now) {
  if (HasHost(spare.host().name()) || !CheckNewcomer(spare.host(), &lost, now).ok()) return nullptr;
  const Host& host = TakeOver(lost, spare, now);
  WarnOfSplitGroups();
  return &host;
}

Host& Roster::TakeOver(const Host& lost, const v1::Hello& hello, absl::Time now) {
  record::Host saved = RecordOf(hello);
  saved.set_first_rank(lost.first_rank());
  const int index = lost.index;
  unsaved_.insert({lost.name(), hello.host().name()});
  Remove(lost);
  Host& host = *(by_rank_order_[index] = &Insert(std::move(saved), now));
  host.index = index;
  host.connected = true;
  std::fill_n(by_rank_.begin() + host.first_rank(), host.num_workers(), &host);
  return host;
}

// An earlier agent's guests keep their ranks, until new ones show that the job has restarted.
absl::StatusOr<Roster::Admission> Roster::AdmitHostOfGuests(const v1::Hello& hello,
                                                            absl::Time now) {
  Host& host = hosts_[hello.host().name()];
  by_agent_.erase(host.agent());
  v1::HostInfo info = hello.host();
  *info.mutable_devices() = host.saved.info().devices();
  *host.saved.mutable_info() = std::move(info);
  host.saved.set_agent_id(hello.agent_id());
  host.saved.clear_launch();
  host.saved.clear_last_batch();
  host.clock_offset = absl::InfiniteDuration();
  host.connected = true;
  host.last_heard = now;
  by_agent_[host.agent()] = &host;
  unsaved_.insert(host.name());
  return Admission::kJoined;
}

bool Roster::Seat(const AgentId& agent, const v1::Guests& guests) {
  Host& host = *by_agent_.at(agent);
  const auto text = [](const v1::Device& device) { return device.SerializeAsString(); };
  const bool has_new_ranks = !std::ranges::equal(host.saved.ranks(), guests.ranks());
  if (!has_new_ranks &&
      std::ranges::equal(host.saved.info().devices(), guests.devices(), {}, text, text)) {
    return false;
  }
  for (const int rank : host.saved.ranks()) by_rank_[rank] = nullptr;
  for (const int rank : guests.ranks()) by_rank_[rank] = &host;
  num_joined_ += guests.ranks_size() - host.num_workers();
  host.saved.set_launch(guests.launch());
  host.saved.set_first_rank(guests.ranks(0));
  *host.saved.mutable_ranks() = guests.ranks();
  *host.saved.mutable_info()->mutable_devices() = guests.devices();
  unsaved_.insert(host.name());
  if (has_new_ranks) WarnOfSplitGroups();
  return has_new_ranks;
}

void Roster::SetLayout(const Layout& layout) {
  layout_ = layout;
  by_rank_.resize(layout.world());
  WarnOfSplitGroups();
}

absl::Status Roster::CheckNewcomer(const v1::HostInfo& info, const Host* namesake,
                                   absl::Time now) const {
  const std::string who = StrCat("host ", info.name());
  if (namesake != nullptr && !IsLost(*namesake, now)) {
    return absl::UnavailableError(StrCat("the earlier agent of ", who, " may still come back"));
  }
  const int room =
      layout_.world() - num_joined_ + (namesake != nullptr ? namesake->num_workers() : 0);
  if (info.devices_size() > room || (namesake != nullptr && info.devices_size() != room)) {
    return absl::ResourceExhaustedError(StrCat(
        who, " offers ", Plural(info.devices_size(), "worker"), ", but the world of ",
        layout_.world(), " has room for ", room,
        complete() ? "; it could be a --spare, or `musterd --fresh` would begin a new job" : ""));
  }
  if (!hosts_.empty() && OnCpu(hosts_.begin()->second.saved.info()) != OnCpu(info)) {
    return absl::FailedPreconditionError(StrCat(who, " would train on ",
                                                OnCpu(info) ? "the CPU" : "GPUs", ", unlike host ",
                                                hosts_.begin()->first));
  }
  // A host may offer a GPU several times, which its agent does only with --share-gpus.
  for (const v1::Device& device : info.devices()) {
    if (device.gpu_uuid().empty()) continue;
    const auto found = by_gpu_uuid_.find(device.gpu_uuid());
    // A scheduler may give a lost host's GPUs to another host's successor.
    const bool is_free = found == by_gpu_uuid_.end() || found->second == namesake ||
                         (!found->second->connected && IsLost(*found->second, now));
    if (is_free) continue;
    const std::string clash = StrCat(who, " offers ", device.gpu_uuid(), ", which host ",
                                     found->second->name(), " has offered already");
    if (!found->second->connected) return absl::UnavailableError(clash);
    return absl::AlreadyExistsError(
        StrCat(clash, "; only the workers of one agent can share a GPU, with --share-gpus"));
  }
  return absl::OkStatus();
}

void Roster::Disconnect(const AgentId& agent) {
  const auto known = by_agent_.find(agent);
  if (known == by_agent_.end()) return;
  known->second->connected = false;
  if (!complete() && !has_guests_) Remove(*known->second);
}

bool Roster::Record(const AgentId& agent, const v1::Report& report, absl::Time now) {
  Host& host = *by_agent_.at(agent);
  constexpr double kMostDrift = 1e-4;
  host.clock_offset = std::min(host.clock_offset + kMostDrift * (now - host.last_heard),
                               now - absl::FromUnixNanos(report.clock_ns()));
  host.last_heard = now;
  if (!complete() && !has_guests_) return false;

  v1::Report state;
  state.set_generation(report.generation());
  *state.mutable_workers() = report.workers();
  // Its ranks have neither finished nor can they start again, until there is a successor.
  state.set_idle(report.idle() && !report.hands_over());
  state.set_hands_over(report.hands_over());
  state.set_leaving(report.leaving());
  if (report.has_launcher()) *state.mutable_launcher() = report.launcher();
  const bool new_batch = report.batch().sequence() > host.saved.last_batch();
  if (new_batch || state.SerializeAsString() != host.report().SerializeAsString()) {
    *host.saved.mutable_report() = std::move(state);
    if (new_batch) host.saved.set_last_batch(report.batch().sequence());
    unsaved_.insert(host.name());
  }
  return new_batch;
}

void Roster::ForgetWorkers() {
  for (auto& [name, host] : hosts_) {
    unsaved_.insert(name);
    if (!has_guests_) {
      host.saved.clear_report();
      continue;
    }
    for (const int rank : host.saved.ranks()) by_rank_[rank] = nullptr;
    num_joined_ -= host.num_workers();
    host.saved.clear_ranks();
    host.saved.mutable_info()->clear_devices();
    host.saved.mutable_report()->clear_workers();
  }
}

std::vector<const Host*> Roster::HostsInOrder() const {
  std::vector<const Host*> hosts(by_rank_order_.begin(), by_rank_order_.end());
  if (!hosts.empty()) return hosts;
  for (const auto& [name, host] : hosts_) hosts.push_back(&host);
  std::ranges::sort(hosts, ComesBefore);
  return hosts;
}

const Host* Roster::Find(const AgentId& agent) const {
  const auto known = by_agent_.find(agent);
  return known != by_agent_.end() ? known->second : nullptr;
}

const Host* Roster::HostOf(int rank) const {
  return rank >= 0 && rank < world() ? by_rank_[rank] : nullptr;
}

const v1::WorkerStatus& Roster::WorkerOf(int rank) const {
  const Host* host = HostOf(rank);
  return host != nullptr ? host->worker(rank) : v1::WorkerStatus::default_instance();
}

absl::Duration Roster::report_interval() const {
  constexpr int kReportsPerSecond = 2000;
  constexpr int kWorkersPerReport = 16;  // A report of more costs as much as several.
  // Hosts that have yet to join are taken to be like those that have.
  const int64_t expected =
      has_guests_ || num_joined_ == 0 ? num_hosts() : int64_t{num_hosts()} * world() / num_joined_;
  const int64_t reports = std::max<int64_t>(expected, world() / kWorkersPerReport);
  return std::max(absl::Milliseconds(100), absl::Seconds(reports) / kReportsPerSecond);
}

bool Roster::IsLost(const Host& host, absl::Time now) const {
  return now - host.last_heard >= patience();
}

v1::RankState Roster::StateOf(int rank, absl::Time now) const {
  const Host* host = HostOf(rank);
  if (host == nullptr) return v1::RANK_STATE_WAITING;
  const v1::WorkerPhase phase = host->worker(rank).phase();
  if (phase == v1::WORKER_PHASE_DEAD) return v1::RANK_STATE_DEAD;
  if (phase == v1::WORKER_PHASE_FINISHED) return v1::RANK_STATE_FINISHED;
  if (!host->connected || IsLost(*host, now)) return v1::RANK_STATE_UNREACHABLE;
  if (phase == v1::WORKER_PHASE_FROZEN) return v1::RANK_STATE_FROZEN;
  return phase == v1::WORKER_PHASE_RUNNING ? v1::RANK_STATE_RUNNING : v1::RANK_STATE_WAITING;
}

absl::StatusOr<RankFilter> Roster::ParseFilter(std::string_view where) const {
  constexpr size_t kMaxFilterBytes = 4096;
  if (where.size() > kMaxFilterBytes) {
    return absl::InvalidArgumentError(StrCat("a filter has ", kMaxFilterBytes, " bytes at most"));
  }
  MUSTER_ASSIGN_OR_RETURN(RankFilter filter, ToAbsl(RankFilter::Parse(where, layout_)));
  if (filter.hosts().empty() || !complete()) return filter;
  std::set<std::string> unknown = filter.hosts();
  for (const auto& [name, host] : hosts_) unknown.erase(ToLower(name));
  if (unknown.empty()) return filter;
  return absl::InvalidArgumentError(StrCat("the job has no host '", *unknown.begin(), "'"));
}

absl::StatusOr<std::vector<int>> Roster::RanksWhere(std::string_view where) const {
  MUSTER_ASSIGN_OR_RETURN(const RankFilter filter, ParseFilter(where));
  std::vector<int> ranks;
  for (int rank = 0; rank < world(); ++rank) {
    if (Matches(filter, rank)) ranks.push_back(rank);
  }
  return ranks;
}

bool Roster::Matches(const RankFilter& filter, int rank) const {
  const Host* host = filter.hosts().empty() ? nullptr : HostOf(rank);
  return filter.Matches(rank, host != nullptr ? std::string_view(host->name()) : "");
}

Host& Roster::Insert(record::Host saved, absl::Time now) {
  Host& host = hosts_[saved.info().name()];
  host = {.saved = std::move(saved), .last_heard = now};
  by_agent_[host.agent()] = &host;
  for (const v1::Device& device : host.saved.info().devices()) {
    if (!device.gpu_uuid().empty()) by_gpu_uuid_[device.gpu_uuid()] = &host;
  }
  num_joined_ += host.num_workers();
  return host;
}

void Roster::Remove(const Host& host) {
  num_joined_ -= host.num_workers();
  for (const v1::Device& device : host.saved.info().devices()) {
    const auto owner = by_gpu_uuid_.find(device.gpu_uuid());
    if (owner != by_gpu_uuid_.end() && owner->second == &host) by_gpu_uuid_.erase(owner);
  }
  by_agent_.erase(host.agent());
  hosts_.erase(hosts_.find(host.name()));
}

void Roster::AssignRanks(absl::Time now) {
  for (auto& [name, host] : hosts_) by_rank_order_.push_back(&host);
  std::ranges::sort(by_rank_order_, ComesBefore);
  int next_rank = 0;
  for (Host* host : by_rank_order_) {
    host->saved.set_first_rank(std::exchange(next_rank, next_rank + host->num_workers()));
    host->last_heard = now;  // It has had no reason to speak.
    unsaved_.insert(host->name());
  }
  Index();
}

void Roster::Index() {
  for (int index = 0; Host * host : by_rank_order_) host->index = index++;
  for (const auto& [name, host] : hosts_) {
    for (int i = 0; i < host.num_workers(); ++i) by_rank_[host.RankAt(i)] = &host;
  }
  WarnOfSplitGroups();
}

void Roster::WarnOfSplitGroups() {
  warnings_.clear();
  if (!complete()) return;
  for (const std::vector<int>& group : layout_.Groups(*GroupAxes::Parse("tp"))) {
    const Host* first = HostOf(group.front());
    const auto elsewhere = std::ranges::find_if(group, [&](int r) { return HostOf(r) != first; });
    if (elsewhere == group.end() || first == nullptr || HostOf(*elsewhere) == nullptr) continue;
    const Host* last = HostOf(*elsewhere);
    warnings_.push_back(StrCat("the tp group of ranks ", FormatRanks(group), " spans hosts ",
                               first->name(), " and ", last->name(),
                               ", so its traffic crosses the network"));
    return;
  }
}

}  // namespace muster::server
