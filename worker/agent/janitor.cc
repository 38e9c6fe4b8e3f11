#include "worker/agent/janitor.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <set>

#include "common/text.h"
#include "control/convert.h"
#include "control/pipe.h"

namespace muster::agent {
namespace {

namespace fs = std::filesystem;

bool HasInEnvironment(const fs::path& process, const std::string& entry) {
  std::ifstream environment(process / "environ");
  for (std::string next; std::getline(environment, next, '\0');) {
    if (next == entry) return true;
  }
  return false;
}

// Goes round until it finds nobody new, since a process may fork as it is being killed.
void KillHeirsOf(const std::string& agent_id) {
  const std::string entry = StrCat(kAgentIdVariable, "=", agent_id);
  std::set<int64_t> killed;
  for (bool found = true; std::exchange(found, false);) {
    std::error_code error;
    for (fs::directory_iterator process("/proc", error), end; process != end;
         process.increment(error)) {
      const std::optional<int64_t> pid = ParseInt(process->path().filename().string());
      if (!pid || !HasInEnvironment(process->path(), entry) || !killed.insert(*pid).second) {
        continue;
      }
      kill(static_cast<pid_t>(*pid), SIGKILL);
      found = true;
    }
  }
}

[[noreturn]] void Serve(const UniqueFd& pipe, const std::string& agent_id,
                        const fs::path& directory) {
  setsid();
  prctl(PR_SET_NAME, "muster-janitor");
  std::set<pid_t> groups;
  for (pid_t word = 0; TEMP_FAILURE_RETRY(read(pipe.get(), &word, sizeof(word))) == sizeof(word);) {
    if (word > 0) groups.insert(word);
    if (word < 0) groups.erase(-word);
  }
  for (const pid_t group : groups) kill(-group, SIGKILL);
  KillHeirsOf(agent_id);
  std::error_code ignored;
  fs::remove_all(directory, ignored);
  _exit(EXIT_SUCCESS);
}

}  // namespace

absl::StatusOr<Janitor> Janitor::Start(const std::string& agent_id, const fs::path& directory) {
  MUSTER_ASSIGN_OR_RETURN(Pipe lifeline, Pipe::Open());
  const pid_t pid = fork();
  if (pid < 0) return ErrnoError("cannot start the janitor");
  if (pid > 0) return Janitor(agent_id, pid, std::move(lifeline.writer));
  lifeline.writer = {};
  Serve(lifeline.reader, agent_id, directory);
}

Janitor::~Janitor() {
  if (!pipe_.valid()) return;
  pipe_ = {};
  waitpid(pid_, nullptr, 0);
}

void Janitor::Sweep() const { KillHeirsOf(agent_id_); }

void Janitor::Tell(pid_t word) const { std::ignore = write(pipe_.get(), &word, sizeof(word)); }

}  // namespace muster::agent
