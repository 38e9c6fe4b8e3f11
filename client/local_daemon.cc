#include "client/local_daemon.h"

#include <poll.h>

#include <csignal>

#include <absl/strings/strip.h>

#include "common/text.h"
#include "control/convert.h"
#include "control/flags.h"
#include "control/pipe.h"

namespace muster::client {
namespace {

constexpr int kStartTimeoutMs = 120'000;  // A large record may be on a slow file system.

// Until the child has closed its end.
std::string ReadAll(Pipe& pipe) {
  pipe.writer = {};
  std::string text;
  pollfd input = {pipe.reader.get(), POLLIN};
  for (char block[4096]; TEMP_FAILURE_RETRY(poll(&input, 1, kStartTimeoutMs)) > 0;) {
    const ssize_t size = read(pipe.reader.get(), block, sizeof(block));
    if (size <= 0) break;
    text.append(block, size);
  }
  return text;
}

// Beside this program, or for one that only links the client library, on PATH.
std::string DaemonProgram() {
  const std::string shipped = ShippedProgram("bin/musterd");
  return FindCommand(shipped).ok() ? shipped : "musterd";
}

}  // namespace

absl::StatusOr<LocalDaemon> LocalDaemon::Start(const JobFolder& folder,
                                               std::vector<std::string> flags, Errors errors,
                                               int stderr_fd) {
  MUSTER_ASSIGN_OR_RETURN(Pipe ready, Pipe::Open());
  MUSTER_ASSIGN_OR_RETURN(Pipe complaints, Pipe::Open());
  SpawnOptions options = {.argv = {DaemonProgram(), "--job", folder.path(), "--ready-fd",
                                   std::to_string(ready.writer.get())},
                          .descriptors = {{ready.writer.get(), ready.writer.get()}},
                          .signal_when_orphaned = SIGTERM};
  std::ranges::move(flags, std::back_inserter(options.argv));
  options.descriptors[STDERR_FILENO] =
      errors == Errors::kInStatus ? complaints.writer.get() : stderr_fd;
  MUSTER_ASSIGN_OR_RETURN(Process process, Process::Spawn(options));

  if (const std::string json = ReadAll(ready); !json.empty()) {
    MUSTER_ASSIGN_OR_RETURN(ConnectInfo info, ConnectInfo::Parse(json, "musterd's answer"));
    return LocalDaemon{std::move(process), std::move(info)};
  }
  const std::optional<int> ending = process.WaitFor(absl::Seconds(5));
  if (!ending) return absl::DeadlineExceededError("musterd did not get ready");
  const int code = ExitCodeOf(*ending);
  if (code > kExitUsage) return absl::InternalError(StrCat("musterd ", DescribeEnding(*ending)));
  const std::string said(Trim(ReadAll(complaints)));
  return absl::Status(code == kExitUsage ? absl::StatusCode::kInvalidArgument
                                         : absl::StatusCode::kFailedPrecondition,
                      absl::StripPrefix(said, "musterd: "));
}

}  // namespace muster::client
