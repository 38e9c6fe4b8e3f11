#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <muster/status.h>

#include "common/layout.h"

namespace muster {

// Picks ranks by coordinate, number or host, as in "pp=1,tp=0", "rank=0-3,8" or "host=n2".
// Different keys must all match, and one key matches any of its values. "" matches every rank.
class RankFilter {
 public:
  static Result<RankFilter> Parse(std::string_view text, const Layout& layout);

  bool Matches(int rank, std::string_view host) const;
  // The host names in the filter, in lower case. Only the caller knows whether they exist.
  const std::set<std::string>& hosts() const { return hosts_; }

 private:
  struct Range {
    int64_t first;
    int64_t last;
  };

  explicit RankFilter(Layout layout) : layout_(std::move(layout)) {}
  Status Add(const std::string& key, std::string_view value);

  Layout layout_;
  std::map<Axis, std::vector<Range>> coordinates_;
  std::vector<Range> ranks_;
  std::set<std::string> hosts_;
};

}  // namespace muster
