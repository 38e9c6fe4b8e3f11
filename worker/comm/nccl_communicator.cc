// The communicator is non-blocking, since NCCL can abort no other kind. Any call may then return
// ncclInProgress, and its work is not on the stream until the communicator's state has settled.
#include <cstring>

#include "worker/comm/communicator.h"
#include "worker/comm/deadline.h"
#include "worker/comm/nccl_api.h"

namespace muster::internal {
namespace {

constexpr std::chrono::seconds kFinalizeTimeout(10);

// NCCL may abort only while no other thread is inside it, so every call holds this. No call waits
// for a peer, so nobody holds it for long.
std::mutex nccl_mutex;

bool Failed(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }
cudaStream_t AsCuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

class NcclCommunicator final : public Communicator {
 public:
  explicit NcclCommunicator(Membership membership) : membership_(std::move(membership)) {}

  ~NcclCommunicator() override {
    if (comm_ == nullptr) return;
    if (!Issue([&] { return api_->ncclCommFinalize(comm_); }, kFinalizeTimeout).ok()) return;
    const std::lock_guard lock(nccl_mutex);
    api_->ncclCommDestroy(comm_);
  }

  Status Connect(Store& store) override {
    MUSTER_RETURN_IF_ERROR(NcclApi::Load().status());
    api_ = &*NcclApi::Load();
    MUSTER_ASSIGN_OR_RETURN(const ncclUniqueId id, ShareUniqueId(store));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 3)
    config.commName = membership_.name.c_str();  // NCCL keeps the pointer.
#endif
    return Issue([&] {
      return api_->ncclCommInitRankConfig(&comm_, membership_.size(), id, membership_.rank,
                                          &config);
    });
  }

  Status AllGather(const void* in, void* out, size_t bytes, Stream stream) override {
    return Issue(
        [&] { return api_->ncclAllGather(in, out, bytes, ncclInt8, comm_, AsCuda(stream)); });
  }

  Status AllReduce(float* values, size_t count, Stream stream) override {
    return Issue([&] {
      return api_->ncclAllReduce(values, values, count, ncclFloat32, ncclSum, comm_,
                                 AsCuda(stream));
    });
  }

  Status Exchange(std::span<const Transfer> sends, std::span<const Transfer> receives,
                  Stream stream) override {
    return Issue([&] {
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
    for (const Deadline deadline(timeout); !settled;) {
      if (!deadline.Pause()) {
        return Abort(TimedOut(StrCat("an NCCL call in group ", membership_.name), timeout));
      }
      MUSTER_ASSIGN_OR_RETURN(settled, Call([&] { return State(); }));
    }
    return {};
  }

  template <typename Function>
  Status Issue(Function function) {
    return Issue(function, membership_.timeout);
  }

  void Interrupt() override {
    const std::lock_guard lock(nccl_mutex);
    if (comm_ != nullptr) api_->ncclCommAbort(std::exchange(comm_, nullptr));
  }

  const Membership membership_;
  const NcclApi* api_ = nullptr;
  ncclComm_t comm_ = nullptr;  // Guarded by nccl_mutex. Null before Connect and after an abort.
};

}  // namespace

std::shared_ptr<Communicator> NewNcclCommunicator(const Membership& membership) {
  return std::make_shared<NcclCommunicator>(membership);
}

}  // namespace muster::internal
