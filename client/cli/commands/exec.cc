#include "client/launch/exec.h"

#include "client/cli/launch_command.h"

namespace muster::cli {
namespace {

class ExecCommand final : public LaunchCommand {
 public:
  explicit ExecCommand(const Context& context)
      : LaunchCommand(context, "The daemon, which runs on the first node", "This host's agent") {
    app_.footer("With no layout, it takes that of Megatron-Core, DeepSpeed or a DeviceMesh.");
    Remove(daemon_flags_, {"--world", "--max-restarts", "--host-timeout"});
    Remove(agent_flags_, {"--nproc", "--share-gpus", "--data", "--steps", "--spare-experts",
                          "--log-dir", "--observe", "--grace"});
    app_.add_flag("--require", is_required_, "Fail if Muster cannot start, and run nothing");
  }

  bool takes_command() const override { return true; }

 private:
  absl::StatusOr<int> Launch() override {
    if (agent_.command.empty()) {
      return absl::InvalidArgumentError("`muster exec` needs a LAUNCHER after --");
    }
    daemon_.is_external = true;
    const auto selects = [](const CLI::Option* flag) {
      return flag->get_name().starts_with("--profile");
    };
    return launch::Exec({job(), daemon_, agent_, GivenFlags(daemon_flags_, std::not_fn(selects)),
                         GivenFlags(daemon_flags_, selects), GivenFlags(agent_flags_),
                         is_required_});
  }

  bool is_required_ = false;
};

const bool kExecIsListed = List<ExecCommand>(
    {"exec", Section::kStart, "Run torchrun, deepspeed or an srun task as it is, and observe it",
     "muster exec -- torchrun --nproc-per-node 8 train.py\n"
     "srun muster exec --tp 8 --profile all_reduce -- python train.py"});

}  // namespace
}  // namespace muster::cli
