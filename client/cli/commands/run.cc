#include "client/cli/launch_command.h"
#include "control/os/slurm.h"

namespace muster::cli {
namespace {

class RunCommand final : public LaunchCommand {
 public:
  explicit RunCommand(const Context& context)
      : LaunchCommand(context, "--world is -n unless it is given",
                      "-n is --world unless it is given") {
    app_.add_flag("--spares", has_spares_,
                  "Under srun, tasks that the world has no room for are spares");
  }

  bool takes_command() const override { return true; }

 private:
  absl::StatusOr<int> Launch() override {
    if (!has_world() && !agent_.nproc) {
      return absl::InvalidArgumentError("`muster run` needs -n, the number of workers");
    }
    if (agent_.spare_experts > 0 && agent_.command.empty() && daemon_.layout.ep == 1) {
      return absl::InvalidArgumentError("--spare-experts needs an --ep of 2 or more");
    }
    launch::RunRequest request = Request();
    if (!has_world()) request.layout.world = request.num_workers;
    // Under srun, the tasks that share a world share the first one's daemon.
    request.with_daemon = request.num_workers >= request.layout.world || SlurmTask() == 0;
    if (has_spares_ && SlurmTask() * request.num_workers >= request.layout.world) {
      request.with_daemon = false;
      request.agent_flags.emplace_back("--spare");
    }
    if (!agent_.command.empty()) request.agent_flags.emplace_back("--");
    std::ranges::copy(agent_.command, std::back_inserter(request.agent_flags));
    return launch::Run(request);
  }

  bool has_spares_ = false;
};

const bool kRunIsListed = List<RunCommand>(
    {"run", Section::kStart, "Start a daemon and this host's workers, and wait for the job",
     "muster run -n 4 --ep 4 --data book.txt --steps 100\n"
     "muster run -n 4 --ep 4 --spare-experts 1\n"
     "muster run -n 4 --ep 4 --share-gpus\n"
     "muster run -n 8 --tp 2 -- python train.py"});

}  // namespace
}  // namespace muster::cli
