#include "common/rank_filter.h"

#include <algorithm>

#include "common/errors.h"

namespace muster {

Result<RankFilter> RankFilter::Parse(std::string_view text, const Layout& layout) {
  // Spaces separate terms, as commas do, except around '='.
  std::string tight;
  for (size_t equals = text.find('='); equals != text.npos; equals = text.find('=')) {
    tight += StrCat(Trim(text.substr(0, equals)), "=");
    text.remove_prefix(equals + 1);
  }
  tight += Trim(text);

  RankFilter filter(layout);
  std::string key;
  for (const std::string& term : SplitList(ToLower(tight))) {
    const size_t equals = term.find('=');
    if (equals != term.npos) key = term.substr(0, equals);
    const std::string value = equals == term.npos ? term : term.substr(equals + 1);
    if (key.empty() || value.empty()) {
      return InvalidArgument("'", term, "' is not KEY=VALUE, such as pp=1, rank=0-3 or host=n2");
    }
    MUSTER_RETURN_IF_ERROR(filter.Add(key, value));
  }
  return filter;
}

Status RankFilter::Add(const std::string& key, std::string_view value) {
  if (key == "host") {
    hosts_.emplace(value);
    return {};
  }
  std::vector<Range>* ranges = &ranks_;
  int size = layout_.world();
  if (key != "rank") {
    const Result<Axis> axis = ParseAxis(key);
    if (!axis.ok()) return InvalidArgument(axis.status().message(), "; rank and host also work");
    ranges = &coordinates_[*axis];
    size = layout_.size(*axis);
  }
  const size_t dash = value.find('-', 1);
  const std::optional<int64_t> first = ParseInt(value.substr(0, dash));
  const std::optional<int64_t> last = dash == value.npos ? first : ParseInt(value.substr(dash + 1));
  if (!first || !last || *first > *last) {
    return InvalidArgument(key, "=", value, " is not a number or a range such as 0-3");
  }
  if (*first < 0 || *last >= size) {
    return InvalidArgument(key, "=", value, " is out of range: ", key, " runs from 0 to ",
                           size - 1);
  }
  ranges->push_back({*first, *last});
  return {};
}

bool RankFilter::Matches(int rank, std::string_view host) const {
  const auto allows = [](const std::vector<Range>& ranges, int value) {
    return ranges.empty() || std::ranges::any_of(ranges, [value](const Range& range) {
             return range.first <= value && value <= range.last;
           });
  };
  for (const auto& [axis, ranges] : coordinates_) {
    if (!allows(ranges, layout_.Coordinate(rank, axis))) return false;
  }
  return allows(ranks_, rank) && (hosts_.empty() || hosts_.contains(ToLower(host)));
}

}  // namespace muster
