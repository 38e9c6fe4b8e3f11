#include "worker/agent/guest_process.h"

#include <sys/ioctl.h>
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

// Asks with PIDFD_GET_INFO, which is newer than Debian 12's headers.
std::optional<int> WaitStatusOfReaped(const UniqueFd& process) {
  constexpr uint64_t kExitInfo = 1 << 3;
  struct {
    uint64_t mask = kExitInfo;
    uint32_t ids[13] = {};
    int32_t wait_status = 0;
  } info;
  const bool is_known =
      ioctl(process.get(), _IOWR(0xFF, 11, info), &info) == 0 && (info.mask & kExitInfo) != 0;
  return is_known ? std::optional(info.wait_status) : std::nullopt;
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
  if (stat.empty() || stat[kStartTimeField] != start_time_) {
    return Ending{WaitStatusOfReaped(handle_)};
  }
  if (stat[kStateField] != "Z" && stat[kStateField] != "X") return std::nullopt;
  return Ending{stat.size() > kExitCodeField ? ParseInt(stat[kExitCodeField]) : std::nullopt};
}

void GuestProcess::Signal(int signal) const {
  if (is_visible() && !Poll()) kill(pid_, signal);
}

}  // namespace muster::agent
