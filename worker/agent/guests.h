#pragma once

#include <map>

#include "worker/agent/guest_process.h"
#include "worker/agent/worker_page.h"

namespace muster::agent {

// The workers that another launcher has started on this host, in its latest launch.
class Guests {
 public:
  Guests(std::string host, Batcher& batcher) : host_(std::move(host)), batcher_(batcher) {}

  // Returns its page's descriptor. A rank that the launch already has begins the next, unless the
  // launch is going well: then the caller is some child of a rank, and gets kCancelled.
  Result<int> Admit(int rank, int world, pid_t pid, Clock::time_point now);
  void Direct(const v1::Directive& directive, const std::string& address);
  // Reads the pages, and notices exits. Returns whether the daemon should hear at once.
  bool Tend(Clock::time_point now);
  // The launcher has failed, so a guest whose end could not be read did not end well.
  void BlameUnexplained();
  // The job is being stopped, so none that ends from now on is dead.
  void ExpectEnd() { is_stopping_ = true; }
  void Signal(int signal) const;

  int64_t launch() const { return launch_; }  // 0 before the first.
  const std::string& failure() const { return failure_; }
  bool are_gone() const;
  std::vector<int> descriptors() const;
  void AddTo(v1::Report& report, bool with_timings);

 private:
  struct Guest {
    WorkerPage page;
    GuestProcess process;
    v1::Device device;
    uint64_t device_version = 0;
    int suspicion = 0;  // Above 0 once it has ended badly.
  };

  bool Watch(Guest& guest, Clock::time_point now);
  void Blame(WorkerPage& page);
  void Fail(const std::string& failure);

  const std::string host_;
  Batcher& batcher_;
  int64_t launch_ = 0;
  int world_ = 0;
  std::map<int, Guest> guests_;  // By rank.
  std::optional<Layout> layout_;
  std::optional<int> first_unexplained_;
  std::string failure_;
  bool is_stopping_ = false;
};

}  // namespace muster::agent
