#include "python/binding/calls.h"

#include <unistd.h>

namespace muster::python {
namespace {

const char* ErrorClassFor(StatusCode code) {
  switch (code) {
    case StatusCode::kInvalidArgument:
      return "ArgumentError";
    case StatusCode::kFailedPrecondition:
      return "StateError";
    case StatusCode::kResourceExhausted:
      return "ResourceError";
    case StatusCode::kDeadlineExceeded:
      return "DeadlineError";
    case StatusCode::kCancelled:
    case StatusCode::kAborted:
    case StatusCode::kUnavailable:
      return "CommunicationError";
    default:
      return "Error";
  }
}

}  // namespace

thread_local HeldException* HeldException::current_ = nullptr;

void Raise(const Status& error) {
  // A name that was cut to length may end inside a character.
  const nb::bytes text(error.message().data(), error.message().size());
  const nb::object type = nb::module_::import_("muster.errors").attr(ErrorClassFor(error.code()));
  PyErr_SetObject(type.ptr(), text.attr("decode")("utf-8", "replace").ptr());
  throw nb::python_error();
}

Status HeldException::Hold(StatusCode code, const nb::python_error& thrown) {
  if (current_ != nullptr && !current_->held_) current_->held_ = std::current_exception();
  return {code, nb::repr(thrown.value()).c_str()};
}

bool HeldException::RunSignalHandlers() {
  if (current_ == nullptr || gettid() != getpid()) return false;  // Only the main thread has them.
  return WithGil([] {
    if (!current_->is_held() && PyErr_CheckSignals() != 0) {
      current_->held_ = std::make_exception_ptr(nb::python_error());
    }
    return current_->is_held();
  });
}

void SleepUntilExit() {
  while (true) pause();
}

ReleasedGil::~ReleasedGil() {
  try {
    PyEval_RestoreThread(state_);
  } catch (const abi::__forced_unwind&) {
    SleepUntilExit();
  }
}

}  // namespace muster::python
