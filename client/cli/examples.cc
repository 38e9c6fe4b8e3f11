#include "client/cli/examples.h"

#include <CLI/CLI.hpp>

#include "common/text.h"

namespace muster::cli {
namespace {

constexpr std::pair<std::string_view, std::string_view> kExamples[] = {
    {"",
     "muster run -n 4 --ep 4 &\nmuster status --wait\nmuster profile on --wait && muster timings"},
    {"run",
     "muster run -n 4 --ep 4 --data book.txt --steps 100\n"
     "muster run -n 4 --ep 4 --share-gpus\n"
     "muster run -n 8 --tp 2 -- python train.py"},
    {"exec",
     "muster exec -- torchrun --nproc-per-node 8 train.py\n"
     "srun muster exec --tp 8 --profile all_reduce -- python train.py"},
    {"plan", "muster plan --world 64 --tp 4 --pp 2 --ep 8 --groups ep,dp-cp"},
    {"status", "muster status --wait\nmuster status --job /shared/jobs/run1 --watch"},
    {"ranks", "muster ranks --where pp=1,tp=0\nmuster ranks --csv > ranks.csv"},
    {"rank", "muster rank 137"},
    {"topology", "muster topology --groups tp,ep"},
    {"timings", "muster timings --by group,size\nmuster timings --by rank --steps 100:200 --csv"},
    {"steps", "muster steps --last 50"},
    {"events", "muster events --last 10"},
    {"profile", "muster profile on --steps 20 --wait\nmuster profile show"},
    {"profile on",
     "muster profile on --ops ep_dispatch,ep_combine --where pp=1 --steps 20\n"
     "muster profile on --config ds_config.json"},
    {"profile off", "muster profile off --wait"},
    {"profile show", "muster profile show --watch"},
    {"profile reset", "muster profile reset"},
    {"why", "muster why\nmuster why --check --hosts > suspects.txt"},
    {"stacks", "muster stacks --where host=node17"},
    {"stragglers", "muster stragglers --json"},
    {"experts", "muster experts --layer layer12"},
    {"diff", "muster diff .muster/previous/1 .muster"},
    {"trace", "muster trace -o trace.json --where pp=0 --steps 100:110"},
    {"demo", "muster demo --fault slow"},
    {"selftest",
     "muster selftest\nsrun -N 4 muster selftest --world 32 --tp 2 --ep 16 --listen 0.0.0.0:0"},
    {"credentials", "muster credentials --address node1:7000 -o secret"},
    {"stop", "muster stop --job /shared/jobs/run1"},
};

}  // namespace

void AddExamples(CLI::App& muster) {
  for (const auto& [path, examples] : kExamples) {
    CLI::App* command = &muster;
    for (const std::string& name : SplitList(path)) command = command->get_subcommand(name);
    const std::vector<std::string> lines = SplitList(examples, "\n");
    std::string footer = command->get_footer();
    footer += StrCat(footer.empty() ? "" : "\n", lines.size() > 1 ? "Examples:" : "Example:");
    for (const std::string& line : lines) footer += "\n  " + line;
    command->footer(footer);
  }
}

}  // namespace muster::cli
