#include "worker/observer/nccl/plugin.h"

#include <algorithm>
#include <cstdio>

#include "worker/comm/nccl_name.h"
#include "worker/observer/observer.h"

namespace muster::internal::nccl {
namespace {

// A handle is a number with its kind in the low bits, and never a pointer. NCCL stops a CollApi
// handle again and again once the mask has fallen, and a ProxyOp's parent may be another process's.
enum class Kind : uint8_t { kNone, kOp, kOwnOp, kBatch, kLaunch, kChannel };
constexpr int kKindBits = 4;

void* HandleOf(Kind kind, uint64_t value) {
  if (value == 0) return nullptr;
  return reinterpret_cast<void*>(value << kKindBits | static_cast<uint64_t>(kind));
}

// 0 if it is of another kind.
uint64_t ValueOf(void* handle, Kind kind) {
  const auto bits = reinterpret_cast<uintptr_t>(handle);
  return bits % (1 << kKindBits) == static_cast<uint64_t>(kind) ? bits >> kKindBits : 0;
}

DeviceTimes::Token OpOf(void* handle) {
  return ValueOf(handle, Kind::kOp) | ValueOf(handle, Kind::kOwnOp);
}

// The call that this thread is in, when the plugin is alone.
struct OwnCall {
  DeviceTimes::Token token = 0;
  OutsideTools::Range range = 0;
};
thread_local OwnCall own_call;

// NCCL calls uint8 "Unknown".
uint64_t ElementBytes(std::string_view datatype) {
  if (datatype.ends_with("64")) return 8;
  if (datatype.ends_with("32")) return 4;
  return datatype.ends_with("16") ? 2 : 1;
}

std::optional<Op> OpCalled(std::string_view func) {
  constexpr std::pair<std::string_view, Op> kFuncs[] = {
      {"AllReduce", Op::kAllReduce}, {"AllGather", Op::kAllGather},
      {"Broadcast", Op::kBroadcast}, {"ReduceScatter", Op::kReduceScatter},
      {"Reduce", Op::kReduce},       {"AlltoAll", Op::kAllToAll},
      {"Gather", Op::kGather},       {"Scatter", Op::kScatter},
      {"Send", Op::kSend},           {"Recv", Op::kRecv}};
  const auto* known = std::ranges::find(kFuncs, func, [](const auto& each) { return each.first; });
  return known != std::end(kFuncs) ? std::optional(known->second) : std::nullopt;
}

template <typename Call>
void* BeginOwnOp(Observer& observer, ObservedGroup& group, const Call& call, uint64_t batch) {
  const std::optional<Op> op = OpCalled(call.func != nullptr ? call.func : "");
  if (!op) return nullptr;
  uint64_t bytes = call.count * ElementBytes(call.datatype != nullptr ? call.datatype : "");
  // The count of these is for each rank.
  for (const Op spread :
       {Op::kAllGather, Op::kReduceScatter, Op::kAllToAll, Op::kGather, Op::kScatter}) {
    if (op == spread) bytes *= group.size;
  }
  Recorder& recorder = observer.recorder();
  // NCCL tells the peer of a send or a receive only later, so those have no lane.
  const std::optional<TimingRecord> record = recorder.Note(
      group.Identify(*op), observer.LaneOf(group, *op, /*peer=*/-1), bytes, /*asked_for=*/false);
  if (!record) return nullptr;

  const Stopwatch stopwatch = observer.mask().stopwatch();
  DeviceTimes& times = observer.device_times();
  const DeviceTimes::Token token =
      times.Begin(*record, stopwatch, observer.mask().has_just_changed());
  if (token == 0) return nullptr;
  // NCCL has read the mask already. If that lagged behind the selection, no kernel will be seen.
  if (observer.mask().Allows(stopwatch)) times.OnAnnounced(token, batch);
  observer.mask().Follow(/*is_timing=*/true);
  own_call = {token, recorder.tools().BeginRange(*record)};
  return HandleOf(Kind::kOwnOp, token);
}

template <typename Call>
void* OnCall(Observer& observer, ObservedGroup* group, const Call& call, void* parent) {
  if (group == nullptr || call.graph_captured) return nullptr;
  const uint64_t batch = ValueOf(parent, Kind::kBatch);
  if (observer.mask().is_alone()) return BeginOwnOp(observer, *group, call, batch);
  observer.device_times().OnAnnounced(op_in_hand, batch);
  return HandleOf(Kind::kOp, op_in_hand);
}

void* OnEvent(Observer& observer, ObservedGroup* group, const Event& event) {
  static std::atomic<uint64_t> last_batch = 0;
  DeviceTimes& times = observer.device_times();
  const DeviceTimes::Token op = OpOf(event.parent);
  switch (event.type) {
    case kGroupApi:
      if (!event.group_api.graph_captured) return HandleOf(Kind::kBatch, ++last_batch);
      observer.mask().DistrustChannelTimers();
      return nullptr;
    case kCollApi:
      return OnCall(observer, group, event.coll_api, event.parent);
    case kP2pApi:
      return OnCall(observer, group, event.p2p_api, event.parent);
    case kColl:
      times.OnQueued(op, event.coll.num_channels);
      return HandleOf(Kind::kOp, op);
    case kP2p:
      if (event.p2p.peer == event.rank) observer.mask().DistrustChannelTimers();
      times.OnQueued(op, event.p2p.peer == event.rank ? 0 : event.p2p.num_channels);
      return HandleOf(Kind::kOp, op);
    case kKernelCh:
      times.OnChannelStart(op, event.kernel_ch.gpu_ns);
      return HandleOf(Kind::kChannel, op);
    case kKernelLaunch: {
      const uint64_t batch = ValueOf(event.parent, Kind::kBatch);
      const bool is_wanted = batch != 0 && times.Awaits(batch);
      const auto launch =
          is_wanted ? times.launches().Begin(batch, event.kernel_launch.stream) : std::nullopt;
      return launch ? HandleOf(Kind::kLaunch, *launch + 1) : nullptr;
    }
    default:
      return nullptr;
  }
}

// The communicators that this process has. One with several GPUs has each several times.
class Communicators {
 public:
  static Communicators& Get() {
    static auto& all = *new Communicators;
    return all;
  }
  // Null if it has this one already.
  ObservedGroup* Add(uint64_t id, int size) {
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = groups_.try_emplace(id);
    if (is_new) entry->second.size = size;
    return is_new ? &entry->second : nullptr;
  }
  void Remove(const void* group) {
    const std::lock_guard lock(mutex_);
    std::erase_if(groups_, [&](const auto& entry) { return &entry.second == group; });
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, ObservedGroup> groups_;
};

void WarnOfSeveralGpus(const Observer& observer) {
  static std::atomic<bool> has_warned = false;
  if (observer.world() == 1 || ClaimFromEnvironment() || has_warned.exchange(true)) return;
  std::fputs(
      "muster: warning: this process has several GPUs but is one rank; if it is the only "
      "one, set RANK=0 WORLD_SIZE=1\n",
      stderr);
}

std::string GroupNameOf(const Observer& observer, uint64_t id, std::string_view name, int size) {
  if (!name.empty()) return std::string(name);
  return size == observer.world() ? "world" : StrCat("nccl-", std::hex, id);
}

}  // namespace

int Init(void** context, uint64_t id, int* mask, const char* name, int /*num_nodes*/, int num_ranks,
         int rank, void* /*log*/) {
  *context = nullptr;
  const RankClaim claim = ClaimFromEnvironment().value_or(RankClaim{rank, num_ranks});
  const bool is_first_try = !Observer::has_tried();
  const Result<Observer*> started = Observer::Start(claim);
  if (!started.ok()) {
    std::atomic_ref(*mask).store(0);
    if (is_first_try && claim.rank == 0 && started.status().code() != StatusCode::kCancelled) {
      std::fprintf(stderr, "muster: warning: the job goes on unobserved: %s\n",
                   started.status().message().c_str());
    }
    return 0;
  }
  Observer& observer = **started;
  observer.recorder().page().observed = 1;
  observer.mask().Follow(observer.recorder().is_timing());
  observer.mask().Attach(mask);

  const std::string_view given = name != nullptr ? name : "";
  if (given.starts_with(kOwnCommunicatorPrefix)) return 0;
  ObservedGroup* group = Communicators::Get().Add(id, num_ranks);
  if (group == nullptr) {
    WarnOfSeveralGpus(observer);
    return 0;
  }
  observer.NoteContext(/*is_certain=*/true);
  if (observer.mask().is_alone()) {
    group->name = observer.recorder().Intern(GroupNameOf(observer, id, given, num_ranks));
    group->lane = observer.recorder().lanes().OfId(id, num_ranks);
  }
  *context = group;
  return 0;
}

int StartEvent(void* context, void** handle, const Event* event) {
  Observer* observer = Observer::Current();
  *handle = observer != nullptr ? OnEvent(*observer, static_cast<ObservedGroup*>(context), *event)
                                : nullptr;
  return 0;
}

int StopEvent(void* handle) {
  Observer* observer = Observer::Current();
  if (observer == nullptr) return 0;
  if (const uint64_t launch = ValueOf(handle, Kind::kLaunch); launch != 0) {
    observer->device_times().launches().End(launch - 1);
  } else if (own_call.token != 0 && ValueOf(handle, Kind::kOwnOp) == own_call.token) {
    observer->device_times().EndCall(own_call.token, /*succeeded=*/true);
    observer->recorder().tools().EndRange(own_call.range);
    own_call = {};
  }
  return 0;
}

int RecordState(void* handle, int state, const uint64_t* argument) {
  Observer* observer = Observer::Current();
  if (observer != nullptr && state == kKernelChStop) {
    observer->device_times().OnChannelEnd(ValueOf(handle, Kind::kChannel),
                                          argument != nullptr ? *argument : 0);
  }
  return 0;
}

int Finalize(void* context) {
  Communicators::Get().Remove(context);
  return 0;
}

}  // namespace muster::internal::nccl
