#include "worker/profiler/stack_taker.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <system_error>
#include <thread>

#include "common/unique_fd.h"

namespace muster::internal {
namespace {

// Python hands the GIL over within milliseconds, unless native code is holding it.
constexpr std::chrono::seconds kGilPatience(1);

// A function of the Python in this process, or null.
template <typename Signature>
Signature* PythonFunction(const char* name) {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

bool HasPython() {
  const auto is_initialized = PythonFunction<int()>("Py_IsInitialized");
  return is_initialized != nullptr && is_initialized() != 0;
}

// The main thread comes last, so that is the end to keep.
std::string EndOf(const UniqueFd& file) {
  const off_t size = std::max<off_t>(lseek(file.get(), 0, SEEK_END), 0);
  std::string text(std::min<size_t>(size, sizeof(StackText)), '\0');
  std::ignore = pread(file.get(), text.data(), text.size(), size - std::ssize(text));
  return text;
}

// faulthandler stops at 100 threads. This adds the main one, in the same form.
constexpr char kDumpMainThread[] = R"(
import os, sys, threading
frame = sys._current_frames()[threading.main_thread().ident]
text = "\n"
while frame:
    text += f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}\n'
    frame = frame.f_back
os.write(file, text.encode(errors="replace"))
)";

// This and the next use only Python's stable ABI.
template <typename... Arguments>
void CallPython(const char* module_name, const char* function, Arguments... arguments) {
  const auto release = PythonFunction<void(void*)>("Py_DecRef");
  if (void* module = PythonFunction<void*(const char*)>("PyImport_ImportModule")(module_name)) {
    const auto call =
        PythonFunction<void*(void*, const char*, const char*, ...)>("PyObject_CallMethod");
    release(call(module, function, arguments...));
    release(module);
  }
  PythonFunction<void()>("PyErr_Clear")();
}

void DumpWithGil(const UniqueFd& file) {
  const int state = PythonFunction<int()>("PyGILState_Ensure")();
  CallPython("faulthandler", "dump_traceback", "i", file.get());
  if (EndOf(file).ends_with("\n...\n")) {
    CallPython("builtins", "exec", "s{si}", kDumpMainThread, "file", file.get());
  }
  PythonFunction<void(int)>("PyGILState_Release")(state);
}

// What faulthandler's own watchdog does. It is safe only while no Python code runs.
bool DumpWithoutGil(int file) {
  const auto dump = PythonFunction<const char*(int, void*, void*)>("_Py_DumpTracebackThreads");
  return dump != nullptr && dump(file, nullptr, nullptr) == nullptr;
}

UniqueFd NewFile() { return UniqueFd(memfd_create("muster-stacks", MFD_CLOEXEC)); }

}  // namespace

struct StackTaker::Attempt {
  const Clock::time_point began;
  const UniqueFd file = NewFile();
  std::atomic<bool> is_done = false;
};

void StackTaker::Poll(Clock::time_point now) {
  const uint64_t wanted = page_.stacks_wanted.load();
  if (wanted == page_.stacks_given.load()) return;
  const std::lock_guard lock(mutex_);
  const bool is_new = std::exchange(request_, wanted) != wanted;
  if (!HasPython()) return Answer("this process runs no Python");
  if (attempt_ == nullptr || (is_new && attempt_->is_done)) {
    attempt_.reset(new Attempt{now});
    try {
      std::thread([attempt = attempt_] {
        DumpWithGil(attempt->file);
        attempt->is_done = true;
      }).detach();
    } catch (const std::system_error& error) {
      attempt_.reset();
      Answer(error.what());
    }
  } else if (attempt_->is_done) {
    Answer(EndOf(attempt_->file));
  } else if (now - attempt_->began >= kGilPatience) {
    const UniqueFd file = NewFile();
    Answer(DumpWithoutGil(file.get()) ? EndOf(file) : "native code is holding the GIL");
  }
}

void StackTaker::Answer(std::string_view text) {
  page_.stacks.Write(StackText::From(text));
  page_.stacks_given.store(request_);
}

}  // namespace muster::internal
