#include "control/completion.h"

#include <CLI/CLI.hpp>

#include "common/ops.h"
#include "common/text.h"

namespace muster {
namespace {

// An option group is a subcommand with no name, and its flags are its parent's.
std::vector<const CLI::Option*> FlagsOf(const CLI::App& command) {
  std::vector<const CLI::Option*> flags = command.get_options(
      [](const CLI::Option* flag) { return flag->nonpositional() && !flag->get_group().empty(); });
  for (const CLI::App* inner : command.get_subcommands({})) {
    if (inner->get_name().empty()) std::ranges::copy(FlagsOf(*inner), std::back_inserter(flags));
  }
  return flags;
}

// Those that its help lists in braces, or the names of ops.
std::vector<std::string> ChoicesOf(const CLI::Option& flag) {
  const std::string type = flag.get_type_name();
  if (type.find("OPS") != std::string::npos) return {kOpNames.begin(), kOpNames.end()};
  const size_t brace = type.find('{');
  return SplitList(brace == std::string::npos ? "" : type.substr(brace), "{,}");
}

std::vector<std::string> CandidatesFor(const CLI::App& command, const std::string& previous,
                                       const std::string& word) {
  std::vector<std::string> candidates;
  for (const CLI::Option* flag : FlagsOf(command)) {
    if (word.starts_with('-')) {
      for (const std::string& name : flag->get_lnames()) candidates.push_back("--" + name);
    } else if (previous.starts_with('-') && flag->check_name(previous) &&
               flag->get_expected_max() > 0) {
      const std::string earlier_items = word.substr(0, word.rfind(',') + 1);
      for (const std::string& name : ChoicesOf(*flag)) candidates.push_back(earlier_items + name);
      return candidates;
    }
  }
  for (const CLI::App* inner : command.get_subcommands({})) {
    if (!inner->get_name().empty()) candidates.push_back(inner->get_name());
  }
  return candidates;
}

}  // namespace

std::vector<std::string> Completions(const CLI::App& program, std::span<const std::string> words) {
  const CLI::App* command = &program;
  std::string previous;
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    if (words[i] == "--") return {};
    for (const CLI::App* inner : command->get_subcommands({})) {
      if (!words[i].empty() && inner->get_name() == words[i]) command = inner;
    }
    previous = words[i];
  }
  const std::string word = words.empty() ? "" : words.back();
  std::vector<std::string> candidates = CandidatesFor(*command, previous, word);
  std::erase_if(candidates, [&](const std::string& each) { return !each.starts_with(word); });
  std::ranges::sort(candidates);
  candidates.erase(std::ranges::unique(candidates).begin(), candidates.end());
  return candidates;
}

}  // namespace muster
