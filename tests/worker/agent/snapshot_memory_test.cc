#include "worker/agent/loop/snapshot_memory.h"

#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "common/limits.h"
#include "common/text.h"
#include "tests/support/matchers.h"
#include "worker/agent/health/kernel_files.h"

namespace muster::agent {
namespace {

using testing::HasSubstr;

struct stat FactsOf(int file) {
  struct stat facts = {};
  fstat(file, &facts);
  return facts;
}

class SnapshotRoom : public testing::Test {
 protected:
  SnapshotRoom() { Write("proc/meminfo", "MemTotal: 204800 kB\nMemAvailable: 184320 kB\n"); }
  ~SnapshotRoom() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }

  const std::filesystem::path root_ = testing::TempDir() + StrCat("snapshot-room-", getpid());
};

TEST_F(SnapshotRoom, TheRanksOfAHostShareHalfOfItsMemory) {
  SnapshotMemory memory(std::nullopt, root_);
  const int file = Must(memory.Open(0, getpid(), {0, 30 * kMiB}));
  EXPECT_EQ(FactsOf(file).st_mode & 0777, 0600U);
  EXPECT_THAT(memory.Open(1, getpid(), {0, 30 * kMiB}).status().message(),
              HasSubstr("is 100 MiB, half of the memory here, and the host's other ranks have 60"));
  EXPECT_FALSE(memory.Open(0, getpid(), {1, 51 * kMiB}).ok());
  EXPECT_EQ(FactsOf(file).st_size, 30 * kMiB);
  memory.KeepOnly({1});
  EXPECT_TRUE(memory.Open(1, getpid(), {0, 30 * kMiB}).ok());
}

TEST_F(SnapshotRoom, ACgroupsLimitAndItsUseCountAndItsCachedFilesDoNot) {
  Write("proc/self/cgroup", "0::/job\n");
  Write("proc/self/mountinfo", "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
  Write("sys/fs/cgroup/job/memory.events", "");
  Write("sys/fs/cgroup/job/memory.max", StrCat(100 * kMiB, "\n"));
  Write("sys/fs/cgroup/job/memory.current", StrCat(95 * kMiB, "\n"));
  Write("sys/fs/cgroup/job/memory.stat", StrCat("active_file 0\ninactive_file ", 20 * kMiB, "\n"));
  SnapshotMemory memory(std::nullopt, root_);
  EXPECT_TRUE(memory.Open(0, getpid(), {0, 6 * kMiB}).ok());
  // What rank 0 has been promised is taken, though it has yet to touch it.
  EXPECT_THAT(memory.Open(1, getpid(), {0, 6 * kMiB}).status().message(),
              HasSubstr("this host can spare only 20 MiB more"));
}

TEST(SnapshotMemory, ASuccessorGetsNothingThatAnEarlierWorkerCouldStillWrite) {
  for (const bool is_gone : {true, false}) {
    const pid_t earlier = fork();
    if (earlier == 0) _exit(pause());
    SnapshotMemory memory(kMiB, "/");
    Must(memory.Open(0, earlier, {0, 1}));
    if (is_gone) kill(earlier, SIGKILL);
    siginfo_t ending = {};
    if (is_gone) waitid(P_PID, earlier, &ending, WEXITED | WNOWAIT);
    EXPECT_EQ(FactsOf(Must(memory.Open(0, getpid(), {0, 0}))).st_size > 0, is_gone);
    kill(earlier, SIGKILL);
    waitpid(earlier, nullptr, 0);
  }
}

}  // namespace
}  // namespace muster::agent
