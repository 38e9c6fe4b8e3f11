#include <algorithm>
#include <numeric>

#include "common/made_groups.h"
#include "common/rank_filter.h"
#include "common/text.h"
#include "tests/fuzz/fuzzers.h"

namespace muster::fuzz {
namespace {

constexpr int kMaxListedRanks = 256;  // Larger worlds get only the checks that list no group.

void CheckGroups(const Layout& layout, const GroupAxes& kind, int rank) {
  const std::vector<int> members = layout.Members(kind, rank);
  REQUIRE(std::ranges::binary_search(members, rank));
  REQUIRE(RanksIn(RunsOf(members), layout.world()) == members);
  REQUIRE(KindOfGroup(layout, members, kind.name()) == kind.name());

  std::vector<int> seen;
  for (const std::vector<int>& group : layout.Groups(kind)) {
    REQUIRE(group.size() == members.size());
    REQUIRE(std::ranges::binary_search(group, rank) == (group == members));
    seen.insert(seen.end(), group.begin(), group.end());
  }
  std::ranges::sort(seen);
  std::vector<int> everyone(layout.world());
  std::iota(everyone.begin(), everyone.end(), 0);
  REQUIRE(seen == everyone);
}

}  // namespace

// Three lines: "WORLD TP CP PP EP ETP RANK", the order, and a group's name.
void FuzzLayout(std::string_view input) {
  std::vector<std::string> lines = SplitList(input, "\n");
  lines.resize(3);
  std::vector<int> n;
  for (const std::string& word : SplitList(lines[0])) {
    n.push_back(static_cast<int>(ParseInt(word).value_or(1)));
  }
  n.resize(7, 1);

  const Result<GroupAxes> kind = GroupAxes::Parse(lines[2]);
  if (kind.ok()) {
    const Result<GroupAxes> again = GroupAxes::Parse(kind->name());
    REQUIRE(again.ok() && again->name() == kind->name());
    REQUIRE(std::ranges::is_permutation(again->axes(), kind->axes()));
  }
  LayoutSpec spec = {n[0], n[1], n[2], n[3], n[4], n[5], lines[1]};
  const Result<Layout> layout = Layout::Create(spec);
  if (!layout.ok()) return;
  spec.order = layout->order();
  const Result<Layout> again = Layout::Create(spec);
  REQUIRE(again.ok() && *again == *layout);

  const int rank = layout->CheckRank(n[6]).ok() ? n[6] : 0;
  const Result<RankFilter> filter = RankFilter::Parse(layout->FormatCoordinates(rank), *layout);
  REQUIRE(filter.ok() && filter->Matches(rank, ""));
  if (layout->world() > kMaxListedRanks) return;
  for (int other = 0; other < layout->world(); ++other) {
    REQUIRE(filter->Matches(other, "") == (other == rank));
  }
  if (kind.ok()) CheckGroups(*layout, *kind, rank);
}

void FuzzFilter(std::string_view input) {
  static const Layout kLayout = *Layout::Create({.world = 16, .tp = 2, .cp = 2, .pp = 2, .ep = 2});
  // The ranks that it matches, as bits.
  const auto matches = [](std::string_view text) -> std::optional<int> {
    const Result<RankFilter> filter = RankFilter::Parse(text, kLayout);
    if (!filter.ok()) return std::nullopt;
    int ranks = 0;
    for (int rank = 0; rank < kLayout.world(); ++rank) {
      ranks |= static_cast<int>(filter->Matches(rank, rank < 8 ? "n1" : "N2")) << rank;
    }
    return ranks;
  };
  const std::string lower = ToLower(input);
  const std::optional<int> ranks = matches(input);
  REQUIRE(matches(" " + lower + "\n") == ranks);
  if (!ranks) return;
  REQUIRE(matches(StrCat(input, ",", input)) == ranks);
  // Another key narrows it, and another value of a key that it has widens it.
  const std::optional<int> with_ranks = matches(StrCat(input, ",rank=4-7"));
  REQUIRE(with_ranks.has_value() && (*with_ranks & *ranks & 0xF0) == (*ranks & 0xF0));
  if (lower.find("rank") == lower.npos) REQUIRE(with_ranks == (*ranks & 0xF0));
}

}  // namespace muster::fuzz
