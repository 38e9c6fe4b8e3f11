#pragma once

#include <map>
#include <string>

#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

namespace muster::server {

// A caller earns time as it passes, can save up `burst` of it, and pays for each call.
class Allowance {
 public:
  explicit Allowance(absl::Duration burst) : burst_(burst) {}

  bool HasAny(absl::Time now) const { return paid_until_ < now + burst_; }
  bool IsFull(absl::Time now) const { return paid_until_ <= now; }
  void Pay(absl::Duration cost, absl::Time now) { paid_until_ = std::max(paid_until_, now) + cost; }

 private:
  absl::Duration burst_;
  absl::Time paid_until_ = absl::InfinitePast();
};

// An Allowance for each caller. Any thread may use it.
class RateLimit {
 public:
  explicit RateLimit(absl::Duration burst) : burst_(burst) {}

  bool Allows(const std::string& caller, absl::Time now) const {
    const absl::MutexLock lock(&mutex_);
    const auto known = callers_.find(caller);
    return known == callers_.end() || known->second.HasAny(now);
  }

  void Charge(const std::string& caller, absl::Duration cost, absl::Time now) {
    const absl::MutexLock lock(&mutex_);
    if (now >= next_sweep_) {
      std::erase_if(callers_, [&](const auto& entry) { return entry.second.IsFull(now); });
      next_sweep_ = now + burst_;
    }
    callers_.try_emplace(caller, burst_).first->second.Pay(cost, now);
  }

 private:
  const absl::Duration burst_;
  mutable absl::Mutex mutex_;
  std::map<std::string, Allowance> callers_ ABSL_GUARDED_BY(mutex_);
  absl::Time next_sweep_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace muster::server
