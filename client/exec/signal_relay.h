#pragma once

#include "control/process.h"

namespace muster::cli {

// Passes this process's signals to a child in its process group, so that the child gets each once.
//
// A terminal or a scheduler signals the whole group, and a second SIGTERM would cut torchrun's
// shutdown short. So an idle witness stays in the group too, and what it gets is not passed on.
class SignalRelay {
 public:
  // Blocks the signals. Create it before any thread.
  SignalRelay();

  // Starts a child that has the signal mask, and all else, that this process was started with.
  absl::StatusOr<Process> Start(SpawnOptions options);
  // Waits for a signal, or for some child to end. Returns whether it was a signal.
  bool PassOn(const Process& child, absl::Duration timeout);
  // The same, with nobody to pass it to.
  std::optional<int> Take(absl::Duration timeout);

  // Whether a signal has come that asks for an exit.
  bool is_ending() const { return is_ending_; }

 private:
  void PostWitness();
  // The signals that it has had, as a mask.
  uint64_t AskWitness() const;

  sigset_t original_mask_;
  SignalQueue queue_;
  std::optional<Process> witness_;
  uint64_t witnessed_ = 0;  // By an earlier witness, and not yet taken from the queue.
  bool is_ending_ = false;
};

// Ends this process as a child ended, by its signal or with its status.
[[noreturn]] void EndLike(int wait_status);

}  // namespace muster::cli
