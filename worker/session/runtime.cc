#include "worker/session/runtime.h"

#include <charconv>
#include <csignal>
#include <cstdlib>

#include <muster/interrupt.h>

#include "worker/session/process_bound.h"

namespace muster::internal {
namespace {

constexpr std::chrono::milliseconds kBeatInterval(10);
constexpr std::chrono::seconds kCauseWait(2);
constexpr std::chrono::milliseconds kPeerGrace(500);

Result<std::chrono::milliseconds> OpTimeoutFromEnvironment() {
  const char* variable = std::getenv("MUSTER_OP_TIMEOUT");
  const std::string text(Trim(variable != nullptr ? variable : ""));
  double seconds = text.empty() ? 600 : 0;
  const char* end = text.data() + text.size();
  const bool valid =
      std::from_chars(text.data(), end, seconds).ptr == end && seconds > 0 && seconds <= 1e6;
  if (!valid) {
    return InvalidArgument("MUSTER_OP_TIMEOUT is '", text,
                           "' but must be a number of seconds, above 0 and at most 1000000");
  }
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

}  // namespace

Result<std::shared_ptr<Runtime>> Runtime::Create(DeviceKind kind, int device_index,
                                                 std::shared_ptr<Attachment> attachment) {
  MUSTER_ASSIGN_OR_RETURN(const auto op_timeout, OpTimeoutFromEnvironment());
  if (kind == DeviceKind::kCuda) SetNcclDefaults();
  MUSTER_ASSIGN_OR_RETURN(auto device, Device::Open(kind, device_index));
  MUSTER_ASSIGN_OR_RETURN(Buffer flags, device->AllocatePinned(sizeof(kernels::FaultFlags)));
  auto runtime = MakeProcessBound<Runtime>(std::move(device), std::move(flags), op_timeout);
  if (attachment != nullptr) {
    Recorder& recorder = attachment->recorder();
    MUSTER_ASSIGN_OR_RETURN(auto steps, StepClock::Create(recorder, runtime->device()));
    runtime->profiler_ = std::make_unique<Profiler>(recorder, runtime->device(), std::move(steps));
    MUSTER_ASSIGN_OR_RETURN(runtime->loads_, LoadTable::Create(recorder.page(), runtime->device()));
    runtime->attachment_ = std::move(attachment);
  }
  runtime->background_ = std::jthread(
      [self = runtime.get()](const std::stop_token& stop) { self->RunInBackground(stop); });
  return runtime;
}

Runtime::~Runtime() {
  if (attachment_) Flush();
  background_ = {};  // Stops and joins it.
  if (!attachment_) return;
  attachment_->page().heartbeat.store(0);
  if (attachment_->page().observed == 0) attachment_->recorder().ReleaseTools();
}

void Runtime::Watch(const std::shared_ptr<Communicator>& communicator) {
  const std::lock_guard lock(mutex_);
  communicators_.push_back(communicator);
}

Status Runtime::Explain(const Status& error) const {
  if (error.code() != StatusCode::kUnavailable || !attachment_) return error;
  const bool has_waited = attachment_->page().lost_peer.exchange(1) != 0;
  for (Deadline deadline(kCauseWait); !has_waited && JobFailure().ok() && deadline.Pause();) {
  }
  MUSTER_RETURN_IF_ERROR(JobFailure());
  return error;
}

Status Runtime::Health() {
  const Status passing = faults_.Take();
  LookForFailure();
  MUSTER_RETURN_IF_ERROR(Explain(failure()));
  return passing;
}

std::vector<std::shared_ptr<Communicator>> Runtime::Communicators() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Communicator>> alive;
  for (const auto& watched : communicators_) {
    if (auto communicator = watched.lock()) alive.push_back(std::move(communicator));
  }
  return alive;
}

// Work that was queued on a failed communicator leaves garbage behind, so no step may pass. That
// garbage can look like a fault, but the communicator has its error before any of it is there.
void Runtime::LookForFailure() {
  if (!device_->is_async()) return;
  const Status fatal = faults_.Fatal();
  for (const auto& communicator : Communicators()) failure_.Set(communicator->error());
  failure_.Set(fatal);
}

void Runtime::Flush() {
  const auto pending = [&] { return failure().ok() && !profiler_->Collect(); };
  for (Deadline deadline(op_timeout_); pending() && deadline.Pause();) {
  }
  profiler_->DropUnfinished();
  LookForFailure();
  if (failure().ok()) loads_->Collect();
}

Status Runtime::JobFailure() const {
  const std::optional<FailureText> text =
      attachment_ ? attachment_->page().failure.Read() : std::nullopt;
  return text ? Error(StatusCode::kAborted, "the job has failed: ", text->view()) : Status();
}

void Runtime::RunInBackground(const std::stop_token& stop) {
  sigset_t all_signals;  // They are the trainer's.
  sigfillset(&all_signals);
  pthread_sigmask(SIG_BLOCK, &all_signals, nullptr);
  pthread_setname_np(pthread_self(), "muster");
  failure_.Set(device_->MakeCurrent());
  failure_.Set(device_->IgnoreCaptures());

  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleeper;
  do {
    if (attachment_) attachment_->recorder().Poll(Clock::now());
    Tend();
  } while (!sleeper.wait_for(lock, stop, kBeatInterval, [&] { return stop.stop_requested(); }));
}

void Runtime::Tend() {
  failure_.Set(JobFailure());
  LookForFailure();
  const std::vector<std::shared_ptr<Communicator>> communicators = Communicators();
  for (const auto& communicator : communicators) communicator->Poll();
  LookForFailure();
  const bool is_mismatch = failure().code() == StatusCode::kInvalidArgument;
  for (const auto& communicator : communicators) {
    if (failure().ok() || !communicator->error().ok()) continue;
    // The peers are about to find a mismatch too, which tells them more than a broken connection.
    if (is_mismatch) std::this_thread::sleep_for(kPeerGrace);
    std::ignore = communicator->Abort(failure());
  }
  // What the device finishes after an abort has no true time, loss or load.
  if (!attachment_ || !failure().ok()) return;
  loads_->Collect();
  failure_.Set(profiler_->Poll(op_timeout_));
}

}  // namespace muster::internal

void muster::SetInterruptCheck(bool (*check)()) { internal::interrupt_check = check; }
