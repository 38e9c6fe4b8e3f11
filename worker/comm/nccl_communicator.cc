// The communicator is non-blocking, since NCCL can abort no other kind. Any call may then return
// ncclInProgress, and its work is not on the stream until the communicator's state has settled.
#include <cstring>
#include <set>

#include "kernels/cuda/capture.h"
#include "worker/comm/communicator.h"
#include "worker/comm/deadline.h"
#include "worker/comm/nccl_api.h"
#include "worker/comm/nccl_name.h"
#include "worker/comm/nccl_release.h"

namespace muster::internal {
namespace {

constexpr std::chrono::seconds kFinalizeTimeout(10);

class NcclCommunicator;

// NCCL may abort only while no other thread is inside it, so its calls are made under this lock.
std::mutex nccl_mutex;

// Needs the lock. Never destroyed, since a communicator may be closed as the process exits.
std::set<NcclCommunicator*>& AllCommunicators() {
  static auto* all = new std::set<NcclCommunicator*>;
  return *all;
}

bool Failed(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Membership membership, int device_index)
      : membership_(std::move(membership)), device_index_(device_index) {
    const std::lock_guard lock(nccl_mutex);
    AllCommunicators().insert(this);
  }

  ~NcclCommunicator() override {
    const std::lock_guard lock(nccl_mutex);
    AllCommunicators().erase(this);
  }

  void Close() override {
    const auto finalize = [&] {
      return comm_ != nullptr ? api_->ncclCommFinalize(comm_) : ncclSuccess;
    };
    // Finalizing, too, lasts as long as the graphs do.
    if (!was_captured_ && !Issue(finalize, kFinalizeTimeout).ok()) return;
    std::unique_lock lock(nccl_mutex);
    ncclComm_t comm = std::exchange(comm_, nullptr);
    // Destroying waits for the whole GPU, where another group may hang and need aborting.
    lock.unlock();
    if (comm == nullptr) return;
    ReleaseCommunicators(was_captured_, [api = api_, comm] { api->ncclCommDestroy(comm); });
  }

  Status Connect(Store& store) override {
    MUSTER_RETURN_IF_ERROR(NcclApi::Load().status());
    api_ = &*NcclApi::Load();
    MUSTER_ASSIGN_OR_RETURN(const ncclUniqueId id, ShareUniqueId(store));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 3)
    config.commName = name_.c_str();  // NCCL keeps the pointer.
#endif
    const auto init = [&] {
      return api_->ncclCommInitRankConfig(&comm_, membership_.size(), id, membership_.rank,
                                          &config);
    };
    return Issue(init, membership_.timeout);
  }

  Status AllGather(const void* in, void* out, size_t bytes, Stream stream) override {
    return Enqueue(stream, [&] {
      return api_->ncclAllGather(in, out, bytes, ncclInt8, comm_, AsCuda(stream));
    });
  }

  Status AllReduce(float* values, size_t count, Stream stream) override {
    return Enqueue(stream, [&] {
      return api_->ncclAllReduce(values, values, count, ncclFloat32, ncclSum, comm_,
                                 AsCuda(stream));
    });
  }

  Status Exchange(std::span<const Transfer> sends, std::span<const Transfer> receives,
                  Stream stream) override {
    return Enqueue(stream, [&] {
      // An error inside the group comes out of ncclGroupEnd, which must be called in any case.
      api_->ncclGroupStart();
      for (const auto& [peer, data, bytes] : sends) {
        api_->ncclSend(data, bytes, ncclInt8, peer, comm_, AsCuda(stream));
      }
      for (const auto& [peer, data, bytes] : receives) {
        api_->ncclRecv(data, bytes, ncclInt8, peer, comm_, AsCuda(stream));
      }
      return api_->ncclGroupEnd();
    });
  }

  void Poll() override {
    std::ignore = Call([&] { return State(); });
  }

 private:
  Result<ncclUniqueId> ShareUniqueId(Store& store) {
    const std::string key = membership_.Key("nccl_id");
    ncclUniqueId id = {};
    if (membership_.rank == 0) {
      MUSTER_RETURN_IF_ERROR(Call([&] { return api_->ncclGetUniqueId(&id); }).status());
      MUSTER_RETURN_IF_ERROR(store.Set(key, std::string(id.internal, sizeof(id))));
      return id;
    }
    MUSTER_ASSIGN_OR_RETURN(const std::string bytes, store.Get(key, membership_.timeout));
    if (bytes.size() != sizeof(id)) return InvalidArgument("key '", key, "' holds no NCCL id");
    std::memcpy(&id, bytes.data(), sizeof(id));
    return id;
  }

  // Needs the lock.
  ncclResult_t State() {
    ncclResult_t state = ncclSuccess;
    if (comm_ == nullptr) return state;
    const ncclResult_t asked = api_->ncclCommGetAsyncError(comm_, &state);
    return asked != ncclSuccess ? asked : state;
  }

  // Makes a call under the lock, and aborts if it fails. Returns whether it has settled.
  template <typename Function>
  Result<bool> Call(Function function) {
    MUSTER_RETURN_IF_ERROR(error());  // Without waiting for an abort that is under way.
    std::unique_lock lock(nccl_mutex);
    MUSTER_RETURN_IF_ERROR(error());
    const ncclResult_t result = function();
    if (!Failed(result)) return result == ncclSuccess;
    const Status failure =
        Error(StatusCode::kUnavailable, "NCCL failed in group ", membership_.name, ": ",
              api_->ncclGetErrorString(result), ". ", api_->ncclGetLastError(comm_));
    lock.unlock();
    return Abort(failure);
  }

  // Makes a call, and waits for NCCL's own thread to queue its work. That is no wait for the GPU.
  template <typename Function>
  Status Issue(Function function, std::chrono::milliseconds timeout) {
    MUSTER_ASSIGN_OR_RETURN(bool settled, Call(function));
    for (Deadline deadline(timeout); !settled;) {
      if (!deadline.Pause()) {
        return Abort(deadline.Missed(StrCat("an NCCL call in group ", membership_.name)));
      }
      MUSTER_ASSIGN_OR_RETURN(settled, Call([&] { return State(); }));
    }
    return {};
  }

  template <typename Function>
  Status Enqueue(Stream stream, Function function) {
    if (CaptureOf(stream)) was_captured_ = true;
    return Issue(function, membership_.timeout);
  }

  // An abort waits for all of the GPU's kernels, and another communicator's may be hanging too. So
  // the communicators of one GPU go together, in a group, which lets NCCL stop them all first.
  void Interrupt() override {
    const std::lock_guard lock(nccl_mutex);
    if (comm_ == nullptr) return;
    std::vector<ncclComm_t> comms;
    bool were_captured = false;
    for (NcclCommunicator* each : AllCommunicators()) {
      if (each->device_index_ != device_index_ || each->comm_ == nullptr) continue;
      each->SetError(error());
      comms.push_back(std::exchange(each->comm_, nullptr));
      were_captured |= each->was_captured_;
    }
    ReleaseCommunicators(were_captured, [api = api_, comms] {
      api->ncclGroupStart();
      for (ncclComm_t comm : comms) api->ncclCommAbort(comm);
      api->ncclGroupEnd();
    });
  }

  const Membership membership_;
  const std::string name_ = StrCat(kOwnCommunicatorPrefix, membership_.name);
  const int device_index_;
  const NcclApi* api_ = nullptr;
  ncclComm_t comm_ = nullptr;  // Guarded by nccl_mutex. Null before Connect and after an abort.
  std::atomic<bool> was_captured_ = false;
};

}  // namespace

std::shared_ptr<Communicator> NewNcclCommunicator(const Membership& membership, int device_index) {
  return std::make_shared<NcclCommunicator>(membership, device_index);
}

}  // namespace muster::internal
