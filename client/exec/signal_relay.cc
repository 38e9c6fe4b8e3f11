#include "client/exec/signal_relay.h"

#include <sys/resource.h>
#include <sys/wait.h>

#include <absl/time/clock.h>

#include "common/text.h"
#include "control/job_folder.h"

namespace muster::cli {
namespace {

// A scheduler signals a job's processes one by one.
constexpr absl::Duration kWitnessPatience = absl::Milliseconds(50);

sigset_t CurrentMask() {
  sigset_t mask;
  sigprocmask(SIG_BLOCK, nullptr, &mask);
  return mask;
}

}  // namespace

SignalRelay::SignalRelay()
    : original_mask_(CurrentMask()),
      queue_({SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU,
              SIGURG}) {}

absl::StatusOr<Process> SignalRelay::Start(SpawnOptions options) {
  options.stand_in_mask = original_mask_;
  absl::StatusOr<Process> child = Process::Spawn(options);
  PostWitness();
  return child;
}

// It is another program, so that `pkill muster` misses it. Without one, every signal is passed on.
void SignalRelay::PostWitness() {
  absl::StatusOr<Process> witness =
      Process::Spawn({.argv = {"sleep", "2147483647"}, .stand_in_mask = CurrentMask()});
  witness_ = witness.ok() ? std::optional(*std::move(witness)) : std::nullopt;
}

uint64_t SignalRelay::AskWitness() const {
  constexpr std::string_view kPending = "ShdPnd:";
  if (!witness_) return 0;
  const std::string status =
      ReadSmallFile(StrCat("/proc/", witness_->pid(), "/status")).value_or("");
  const size_t found = status.find(kPending);
  return found == status.npos ? 0 : std::strtoull(&status[found + kPending.size()], nullptr, 16);
}

std::optional<int> SignalRelay::Take(absl::Duration timeout) {
  const std::optional<int> signal = queue_.Take(timeout);
  if (!signal || signal == SIGCHLD) return std::nullopt;
  is_ending_ |= signal == SIGHUP || signal == SIGINT || signal == SIGQUIT || signal == SIGTERM;
  return signal;
}

bool SignalRelay::PassOn(const Process& child, absl::Duration timeout) {
  const std::optional<int> signal = Take(timeout);
  if (!signal) return false;
  const uint64_t bit = uint64_t{1} << (*signal - 1);
  const absl::Time deadline = absl::Now() + kWitnessPatience;
  while (((witnessed_ | AskWitness()) & bit) == 0 && absl::Now() < deadline) {
    absl::SleepFor(absl::Milliseconds(2));
  }
  if (const uint64_t pending = AskWitness(); pending != 0) {
    witnessed_ |= pending;
    PostWitness();  // A blocked signal stays pending for good.
  }
  if ((witnessed_ & bit) == 0) child.Signal(*signal);
  witnessed_ &= ~bit;
  return true;
}

void EndLike(int wait_status) {
  if (WIFSIGNALED(wait_status)) {
    const int signal = WTERMSIG(wait_status);
    const rlimit no_core = {};
    setrlimit(RLIMIT_CORE, &no_core);
    std::signal(signal, SIG_DFL);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, signal);
    sigprocmask(SIG_UNBLOCK, &only, nullptr);
    raise(signal);
  }
  _exit(ExitCodeOf(wait_status));
}

}  // namespace muster::cli
