#include "worker/agent/guest_process.h"

#include <sys/syscall.h>

#include <csignal>

#include "common/text.h"
#include "control/job_folder.h"

namespace muster::agent {
namespace {

// Counted from the field after the command's name.
constexpr size_t kStateField = 0;
constexpr size_t kStartTimeField = 19;
constexpr size_t kExitCodeField = 49;

// Empty if there is no such process.
std::vector<std::string> StatOf(pid_t pid) {
  const std::string line = ReadSmallFile(StrCat("/proc/", pid, "/stat")).value_or("");
  std::vector<std::string> fields = SplitList(line.substr(line.rfind(')') + 1), " \n");
  if (fields.size() <= kStartTimeField) fields.clear();
  return fields;
}

}  // namespace

GuestProcess::GuestProcess(pid_t pid)
    : pid_(pid), handle_(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))) {
  if (const auto stat = StatOf(pid); !stat.empty()) start_time_ = stat[kStartTimeField];
  if (!is_visible()) handle_ = {};
}

std::optional<GuestProcess::Ending> GuestProcess::Poll() const {
  if (!is_visible()) return std::nullopt;
  const std::vector<std::string> stat = StatOf(pid_);
  if (stat.empty() || stat[kStartTimeField] != start_time_) return Ending();
  if (stat[kStateField] != "Z" && stat[kStateField] != "X") return std::nullopt;
  return Ending{stat.size() > kExitCodeField ? ParseInt(stat[kExitCodeField]) : std::nullopt};
}

void GuestProcess::Signal(int signal) const {
  if (is_visible() && !Poll()) kill(pid_, signal);
}

}  // namespace muster::agent
