// A communicator's life: its unique id, the meeting of its ranks, and its end.
#include <algorithm>
#include <cstring>
#include <random>

#include <cuda.h>

#include "tests/sim/nccl/peek.h"
#include "tests/sim/nccl/state.h"

namespace muster::sim {
namespace {

constexpr int kPollsInProgress = 2;
constexpr std::string_view kIdPrefix = "muster-simulated-nccl/";

// What a rank tells the others when they meet.
struct Identity {
  int num_ranks;
  size_t host_hash;
  CUuuid gpu;
};

Identity IdentityOf(const ncclComm& comm) {
  // NCCL, too, reads it once in a process.
  static const size_t kHostHash = [] {
    const char* host = std::getenv("NCCL_HOSTID");
    return std::hash<std::string_view>()(host != nullptr ? host : "");
  }();
  Identity identity = {comm.size, kHostHash};
  cuDeviceGetUuid_v2(&identity.gpu, comm.device);
  return identity;
}

// Links the rank to every other. What it returns says whether all have answered.
std::function<bool()> Meet(ncclComm& comm) {
  const Identity own = IdentityOf(comm);
  std::vector<Counterpart> answers;
  for (int peer = 0; peer < comm.size; ++peer) {
    if (peer == comm.rank) continue;
    const auto [low, high] = std::minmax(comm.rank, peer);
    const std::string name = comm.id + "/" + std::to_string(low) + "-" + std::to_string(high);
    Link& link = comm.links.try_emplace(peer, name, comm.rank == low).first->second;
    answers.push_back(link.Post(MessageKind::kInit, sizeof(own),
                                {reinterpret_cast<const char*>(&own), sizeof(own)}));
  }
  StartProxy();
  return [&comm, own, answers] {
    const bool are_all_here = HaveArrived(comm, answers);
    for (const Counterpart& answer : answers) {
      const std::optional<std::string>& payload = *answer;
      if (!payload) continue;
      Identity other = {};
      std::memcpy(&other, payload->data(), sizeof(other));
      Require(other.num_ranks == own.num_ranks, "the ranks disagree on their number");
      if (other.host_hash == own.host_hash && std::ranges::equal(other.gpu.bytes, own.gpu.bytes)) {
        comm.error = ncclInvalidUsage;
      }
    }
    return are_all_here;
  };
}

// NCCL frees a communicator only once no graph holds any of its operations.
void OutliveGraphs(Lock& lock, const ncclComm& comm) {
  WaitUntil(lock, "freeing a communicator waits for a graph that is never destroyed", [&] {
    if (comm.in_graphs.use_count() == 1) return true;
    AdvanceDevice(comm.device);
    return false;
  });
}

void Free(ncclComm& comm) {
  comm.gone = true;
  comm.in_progress = nullptr;
  comm.links.clear();
}

}  // namespace

Network& TheNetwork() {
  static auto* network = new Network;
  return *network;
}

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

void Abort(Lock& lock, const std::vector<ncclComm*>& comms) {
  for (ncclComm* comm : comms) {
    Require(!comm->gone, "a communicator is used after it was freed");
    Require(!comm->blocking, "a blocking communicator cannot be aborted");
    Require(TheNetwork().open_groups == 0,
            "a communicator is aborted while a thread is inside a group");
    Free(*comm);
  }
  for (const ncclComm* comm : comms) {
    for (const ncclComm& other : TheNetwork().comms) {
      Require(other.gone || other.device != comm->device || other.num_unfinished == 0,
              "an abort would wait for another communicator's kernel, which may never end");
    }
  }
  for (const ncclComm* comm : comms) OutliveGraphs(lock, *comm);
}

void BreakNetwork(int device) {
  const Lock lock = LockMachine();
  for (ncclComm& comm : TheNetwork().comms) {
    if (comm.device == device) comm.error = ncclRemoteError;
  }
}

CommFacts FactsOf(ncclComm_t comm) {
  const Lock lock = LockMachine();
  RequireUsable(comm);
  return {comm->rank, comm->size, comm->blocking};
}

}  // namespace muster::sim

using namespace muster::sim;  // NOLINT(google-build-using-namespace)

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
  std::random_device random;
  const uint64_t number = std::uniform_int_distribution<uint64_t>()(random);
  *id = {};
  (std::string(kIdPrefix) + std::to_string(number)).copy(id->internal, sizeof(id->internal));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Lock lock = LockMachine();
  Require(config->size == sizeof(*config), "a config did not come from NCCL_CONFIG_INITIALIZER");
  const std::string name(id.internal, strnlen(id.internal, sizeof(id.internal)));
  Require(name.starts_with(kIdPrefix), "a unique id did not come from ncclGetUniqueId");
  Require(rank >= 0 && rank < size, "a rank is out of range");
  for (const ncclComm& other : TheNetwork().comms) {
    Require(other.id != name || other.rank != rank, "a unique id is used twice");
  }
  ncclComm& comm = TheNetwork().comms.emplace_back(
      ncclComm{name, rank, size, CurrentDevice(), config->blocking != 0});
  *handle = &comm;
  const std::function<bool()> have_met = Meet(comm);
  if (comm.blocking) WaitUntil(lock, "a rank never joins a blocking communicator", have_met);
  return Begin(comm, have_met);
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
  Free(*comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Lock lock = LockMachine();
  if (std::optional<OpenGroup>& group = ThreadGroup()) {
    group->aborted.push_back(comm);
  } else {
    Abort(lock, {comm});
  }
  return ncclSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
