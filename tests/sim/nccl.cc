// The part of NCCL that Muster uses, behind the real header. Ranks are threads of this process.
//
// On a non-blocking communicator every call returns ncclInProgress, and its work reaches the stream
// only after the state has been polled. A peer that has gone hangs the rest, with no error.
#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <set>
#include <vector>

#include <nccl.h>

#include "tests/sim/capture.h"
#include "tests/sim/memory.h"
#include "tests/sim/nccl_peek.h"

namespace {

using namespace muster::sim;  // NOLINT(google-build-using-namespace)

constexpr int kPollsInProgress = 2;

// One rank's side of one transfer or collective.
struct Part {
  enum class Kind { kSend, kReceive, kAllGather, kAllReduce };

  Kind kind;
  int peer;
  const void* from;
  void* to;
  size_t bytes;
  ncclComm* comm;
  bool posted = false;
  bool done = false;
};

// What the ranks of one communicator share. Each queue holds the parts that streams have reached.
struct Clique {
  int size = 0;
  std::map<int, int> devices;                              // By rank.
  std::map<std::pair<int, int>, std::deque<Part*>> sends;  // By source and destination.
  std::map<std::pair<int, int>, std::deque<Part*>> receives;
  std::set<std::pair<int, int>> connected;
  std::map<int, std::deque<Part*>> collectives;  // By rank.
};

}  // namespace

// Where a communicator's latest operation is queued.
struct QueuePosition {
  std::shared_ptr<CUstream_st> stream;
  uint64_t count = 0;
};

struct ncclComm {  // NOLINT(readability-identifier-naming)
  Clique* clique;
  int rank;
  int device;
  bool blocking;
  std::function<bool()> in_progress;  // Returns whether the call has now settled.
  int polls = 0;
  int num_unfinished = 0;
  bool finalized = false;
  bool gone = false;
  ncclResult_t error = ncclSuccess;
  QueuePosition latest;
  // Each captured operation has a copy.
  std::shared_ptr<char> in_graphs = std::make_shared<char>();
  bool was_captured = false;
};

namespace {

// Nothing is ever removed, so that a handle used too late can be told from a live one.
struct Network {
  std::map<uint64_t, Clique> cliques;
  std::list<ncclComm> comms;
  uint64_t last_id = 0;
  int open_groups = 0;
};

Network& TheNetwork() {
  static auto* network = new Network;
  return *network;
}

struct OpenGroup {
  std::vector<Part> parts;
  cudaStream_t stream = nullptr;
  std::vector<ncclComm*> aborted;
};

thread_local std::optional<OpenGroup> open_group;

void RequireUsable(const ncclComm* comm) {
  Require(comm != nullptr && !comm->gone, "a communicator is used after it was freed");
  Require(!comm->in_progress, "a communicator is used while an earlier call is in progress");
  Require(!comm->finalized, "a communicator is used after ncclCommFinalize");
}

ncclResult_t Begin(ncclComm& comm, std::function<bool()> settle) {
  if (comm.blocking) return settle() ? comm.error : ncclInternalError;
  comm.in_progress = std::move(settle);
  comm.polls = 0;
  return ncclInProgress;
}

void Copy(const Part& source, const Part& destination, size_t offset) {
  const DeviceAccess here(source.comm->device);
  const DeviceAccess there(destination.comm->device);
  if (source.bytes > 0) {
    std::memmove(static_cast<char*>(destination.to) + offset, source.from, source.bytes);
  }
}

void MatchTransfers(Clique& clique, std::pair<int, int> route) {
  auto& sends = clique.sends[route];
  auto& receives = clique.receives[route];
  for (; !sends.empty() && !receives.empty(); sends.pop_front(), receives.pop_front()) {
    Require(sends[0]->bytes == receives[0]->bytes, "a send and its receive differ in size");
    Copy(*sends[0], *receives[0], 0);
    sends[0]->done = receives[0]->done = true;
  }
}

void AllReduce(const std::vector<Part*>& parts) {
  std::vector<float> sum(parts[0]->bytes / sizeof(float));
  for (const Part* part : parts) {
    const DeviceAccess access(part->comm->device);
    std::transform(sum.begin(), sum.end(), static_cast<const float*>(part->from), sum.begin(),
                   std::plus());
  }
  for (const Part* part : parts) {
    const DeviceAccess access(part->comm->device);
    std::ranges::copy(sum, static_cast<float*>(part->to));
  }
}

void MatchCollective(Clique& clique) {
  std::vector<Part*> parts;
  for (int rank = 0; rank < clique.size; ++rank) {
    if (clique.collectives[rank].empty()) return;
    parts.push_back(clique.collectives[rank].front());
  }
  for (Part* part : parts) {
    Require(part->kind == parts[0]->kind && part->bytes == parts[0]->bytes,
            "the ranks of a collective differ in its kind or size");
    clique.collectives[part->comm->rank].pop_front();
    part->done = true;
  }
  if (parts[0]->kind == Part::Kind::kAllReduce) return AllReduce(parts);
  for (const Part* source : parts) {
    for (const Part* other : parts) Copy(*source, *other, source->comm->rank * source->bytes);
  }
}

void Post(Part& part) {
  Clique& clique = *part.comm->clique;
  const int rank = part.comm->rank;
  if (part.kind == Part::Kind::kSend) {
    clique.sends[{rank, part.peer}].push_back(&part);
    MatchTransfers(clique, {rank, part.peer});
  } else if (part.kind == Part::Kind::kReceive) {
    clique.receives[{part.peer, rank}].push_back(&part);
    MatchTransfers(clique, {part.peer, rank});
  } else {
    clique.collectives[rank].push_back(&part);
    MatchCollective(clique);
  }
}

// The parts become one task, as they would become one kernel. As in NCCL, it waits for the
// communicator's operation before it, on whichever stream that is.
void QueueParts(const std::vector<Part>& parts, CUstream_st& stream) {
  ncclComm& comm = *parts[0].comm;
  stream.tasks.emplace_back(
      [&comm, earlier = comm.latest, shared = std::make_shared<std::vector<Part>>(parts)] {
        if (comm.gone) return true;  // Aborted, and the output is left as it was.
        if (comm.error != ncclSuccess) return false;
        if (earlier.stream != nullptr) {
          RunTasks(*earlier.stream, earlier.count);
          if (earlier.stream->num_finished < earlier.count) return false;
        }
        for (Part& part : *shared) {
          if (!std::exchange(part.posted, true)) Post(part);
        }
        const bool done = std::ranges::all_of(*shared, &Part::done);
        if (done) --comm.num_unfinished;
        return done;
      });
  comm.latest = {stream.shared_from_this(), stream.num_queued()};
  ++comm.num_unfinished;
}

ncclResult_t SubmitParts(std::vector<Part> parts, cudaStream_t handle) {
  ncclComm& comm = *parts[0].comm;
  if (comm.error != ncclSuccess) return comm.error;
  CUstream_st& stream = StreamOf(handle);
  Require(stream.device == comm.device, "a communicator is given another device's stream");
  ++ThreadCounters().collectives;
  comm.was_captured |= stream.capture != nullptr;
  return Begin(comm, [&comm, &stream, capture = stream.capture, parts = std::move(parts)] {
    Require(stream.capture == capture, "a capture begins or ends while a call is in progress");
    Submit(stream, [parts, held = comm.in_graphs](CUstream_st& on) { QueueParts(parts, on); });
    return true;
  });
}

ncclResult_t Add(const Part& part, cudaStream_t stream) {
  const Lock lock = LockMachine();
  RequireUsable(part.comm);
  const bool sends = part.kind != Part::Kind::kReceive;
  const bool receives = part.kind != Part::Kind::kSend;
  Require(part.bytes == 0 || ((!sends || DeviceOf(part.from) == part.comm->device) &&
                              (!receives || DeviceOf(part.to) == part.comm->device)),
          "NCCL is given memory that is not on its device");
  if (sends != receives) {
    Require(part.peer >= 0 && part.peer < part.comm->clique->size, "a peer is out of range");
    Require(part.peer != part.comm->rank, "a send to oneself upsets NCCL's profiler events");
    // The first message to a peer connects to it, which waits for that peer's host.
    if (sends && part.comm->clique->connected.emplace(part.comm->rank, part.peer).second) {
      Require(StreamOf(stream).capture == nullptr, "two ranks first meet during a capture");
      ++ThreadCounters().host_syncs;
    }
  }
  if (!receives) ThreadCounters().bytes_sent += static_cast<int64_t>(part.bytes);
  if (!open_group) return SubmitParts({part}, stream);
  Require(open_group->parts.empty() ||
              (open_group->parts[0].comm == part.comm && open_group->stream == stream),
          "only groups with one communicator and one stream are simulated");
  open_group->parts.push_back(part);
  open_group->stream = stream;
  return ncclSuccess;
}

// NCCL frees a communicator only once no graph holds any of its operations.
void OutliveGraphs(Lock& lock, const ncclComm& comm) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (comm.in_graphs.use_count() > 1) {
    Require(std::chrono::steady_clock::now() < deadline,
            "freeing a communicator waits for a graph that is never destroyed");
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
    AdvanceDevice(comm.device);
  }
}

void Abort(Lock& lock, const std::vector<ncclComm*>& comms) {
  for (ncclComm* comm : comms) {
    Require(!comm->gone, "a communicator is used after it was freed");
    Require(!comm->blocking, "a blocking communicator cannot be aborted");
    Require(TheNetwork().open_groups == 0,
            "a communicator is aborted while a thread is inside a group");
    comm->gone = true;
    comm->in_progress = nullptr;
    Clique& clique = *comm->clique;
    clique.collectives.erase(comm->rank);
    std::erase_if(clique.sends, [&](const auto& entry) { return entry.first.first == comm->rank; });
    std::erase_if(clique.receives,
                  [&](const auto& entry) { return entry.first.second == comm->rank; });
  }
  for (const ncclComm* comm : comms) {
    for (const ncclComm& other : TheNetwork().comms) {
      Require(other.gone || other.device != comm->device || other.num_unfinished == 0,
              "an abort would wait for another communicator's kernel, which may never end");
    }
  }
  for (const ncclComm* comm : comms) OutliveGraphs(lock, *comm);
}

size_t BytesOf(size_t count, ncclDataType_t type) {
  Require(type == ncclInt8 || type == ncclFloat32, "only ncclInt8 and ncclFloat32 are simulated");
  return type == ncclInt8 ? count : count * sizeof(float);
}

}  // namespace

void muster::sim::BreakNetwork(int device) {
  const Lock lock = LockMachine();
  for (ncclComm& comm : TheNetwork().comms) {
    if (comm.device == device) comm.error = ncclRemoteError;
  }
}

muster::sim::CommFacts muster::sim::FactsOf(ncclComm_t comm) {
  const Lock lock = LockMachine();
  RequireUsable(comm);
  return {comm->rank, comm->clique->size, comm->blocking};
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "This is the simulated NCCL."; }

ncclResult_t ncclGetVersion(int* version) {
  *version = Installed().nccl_version;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Lock lock = LockMachine();
  TheNetwork().cliques[++TheNetwork().last_id] = {};
  *id = {};
  std::memcpy(id->internal, &TheNetwork().last_id, sizeof(uint64_t));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Lock lock = LockMachine();
  Require(config->size == sizeof(*config), "a config did not come from NCCL_CONFIG_INITIALIZER");
  uint64_t number = 0;
  std::memcpy(&number, id.internal, sizeof(number));
  Require(TheNetwork().cliques.contains(number), "a unique id did not come from ncclGetUniqueId");
  Clique& clique = TheNetwork().cliques[number];
  Require(clique.size == 0 || clique.size == size, "the ranks disagree on their number");
  Require(rank >= 0 && rank < size && clique.devices.emplace(rank, CurrentDevice()).second,
          "a rank is out of range, or a unique id is used twice");
  clique.size = size;
  ncclComm& comm = TheNetwork().comms.emplace_back(
      ncclComm{&clique, rank, CurrentDevice(), config->blocking != 0});
  *handle = &comm;
  while (comm.blocking && std::ssize(clique.devices) < size) {
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
  }
  return Begin(comm, [&comm, &clique] {
    for (const auto& [other, device] : clique.devices) {
      if (other != comm.rank && device == comm.device) comm.error = ncclInvalidUsage;
    }
    return std::ssize(clique.devices) == clique.size;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Lock lock = LockMachine();
  Require(!comm->gone, "a communicator is used after it was freed");
  if (comm->in_progress && ++comm->polls > kPollsInProgress && comm->in_progress()) {
    comm->in_progress = nullptr;
  }
  *state = comm->error == ncclSuccess && comm->in_progress ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Lock lock = LockMachine();
  RequireUsable(comm);
  comm->finalized = true;
  return Begin(*comm, [comm] {
    AdvanceDevice(comm->device);
    return comm->num_unfinished == 0 && comm->in_graphs.use_count() == 1;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  Lock lock = LockMachine();
  const bool may_block = comm->blocking || comm->was_captured;
  Require(!comm->gone && (comm->finalized || may_block) && !comm->in_progress,
          "ncclCommDestroy may block unless ncclCommFinalize has finished");
  OutliveGraphs(lock, *comm);
  comm->gone = true;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Lock lock = LockMachine();
  if (open_group) {
    open_group->aborted.push_back(comm);
  } else {
    Abort(lock, {comm});
  }
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  const Lock lock = LockMachine();
  Require(!open_group, "nested groups are not simulated");
  open_group.emplace();
  ++TheNetwork().open_groups;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Lock lock = LockMachine();
  if (!open_group) return ncclInvalidUsage;
  OpenGroup group = std::move(*open_group);
  open_group.reset();
  --TheNetwork().open_groups;
  Abort(lock, group.aborted);
  return group.parts.empty() ? ncclSuccess : SubmitParts(std::move(group.parts), group.stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Add({Part::Kind::kSend, peer, from, nullptr, BytesOf(count, type), comm}, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Add({Part::Kind::kReceive, peer, nullptr, to, BytesOf(count, type), comm}, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Add({Part::Kind::kAllGather, 0, from, to, BytesOf(count, type), comm}, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  Require(type == ncclFloat32 && op == ncclSum, "only sums of floats are simulated");
  return Add({Part::Kind::kAllReduce, 0, from, to, BytesOf(count, type), comm}, stream);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
