#include "common/layout.h"

#include <algorithm>

#include "common/errors.h"

namespace muster {
namespace {

bool IsDenseOnly(Axis axis) { return axis < Axis::kPp; }
bool IsExpertOnly(Axis axis) { return axis > Axis::kPp; }

Result<std::vector<Axis>> ParseAxes(std::string_view names) {
  std::vector<Axis> axes;
  for (const std::string& name : SplitList(names, "-")) {
    MUSTER_ASSIGN_OR_RETURN(const Axis axis, ParseAxis(name));
    if (std::ranges::count(axes, axis) > 0) {
      return InvalidArgument("'", names, "' names ", NameOf(axis), " twice");
    }
    axes.push_back(axis);
  }
  return axes;
}

}  // namespace

std::string_view NameOf(Axis axis) {
  constexpr std::string_view kNames[] = {"tp", "cp", "dp", "pp", "etp", "ep", "edp"};
  return kNames[static_cast<int>(axis)];
}

Result<Axis> ParseAxis(std::string_view name) {
  const std::string lower = ToLower(name);
  if (lower == "sp") return Axis::kCp;
  for (const Axis axis : kAxes) {
    if (lower == NameOf(axis)) return axis;
  }
  return InvalidArgument("unknown axis '", name,
                         "'; the axes are tp, cp (or sp), dp, pp, etp, ep and edp");
}

Result<GroupAxes> GroupAxes::Parse(std::string_view name) {
  if (ToLower(Trim(name)) == "world") {
    return GroupAxes("world", {Axis::kTp, Axis::kCp, Axis::kDp, Axis::kPp});
  }
  MUSTER_ASSIGN_OR_RETURN(std::vector<Axis> axes, ParseAxes(name));
  if (axes.empty()) return InvalidArgument("the group name '", name, "' holds no axis");
  if (std::ranges::any_of(axes, IsDenseOnly) && std::ranges::any_of(axes, IsExpertOnly)) {
    return InvalidArgument("group '", name, "' mixes the dense grid (tp, cp, dp, pp) with the ",
                           "expert grid (etp, ep, edp, pp)");
  }
  std::string canonical;
  for (const Axis axis :
       {Axis::kTp, Axis::kEtp, Axis::kEp, Axis::kDp, Axis::kEdp, Axis::kCp, Axis::kPp}) {
    if (std::ranges::count(axes, axis) > 0) {
      canonical += StrCat(canonical.empty() ? "" : "-", NameOf(axis));
    }
  }
  return GroupAxes(std::move(canonical), std::move(axes));
}

Result<Layout> Layout::Create(const LayoutSpec& spec) {
  Layout layout;
  MUSTER_RETURN_IF_ERROR(layout.SetSizes(spec));
  MUSTER_RETURN_IF_ERROR(layout.SetStrides(spec.order));
  return layout;
}

Status Layout::SetSizes(const LayoutSpec& spec) {
  const int etp = spec.etp.value_or(spec.tp);
  const std::pair<std::string_view, int> stated[] = {{"world", spec.world}, {"tp", spec.tp},
                                                     {"cp", spec.cp},       {"pp", spec.pp},
                                                     {"ep", spec.ep},       {"etp", etp}};
  for (const auto& [name, value] : stated) {
    if (value < 1 || value > kMaxWorldSize) {
      return InvalidArgument(name, " is ", value, " but must be from 1 to ", kMaxWorldSize);
    }
  }
  const int64_t dense = int64_t{spec.tp} * spec.cp * spec.pp;
  if (spec.world % dense != 0) {
    return InvalidArgument("world ", spec.world, " is not divisible by tp x cp x pp = ", spec.tp,
                           " x ", spec.cp, " x ", spec.pp, " = ", dense);
  }
  const int64_t expert = int64_t{etp} * spec.ep * spec.pp;
  if (spec.world % expert != 0) {
    return InvalidArgument("world ", spec.world, " is not divisible by etp x ep x pp = ", etp,
                           " x ", spec.ep, " x ", spec.pp, " = ", expert);
  }
  world_ = spec.world;
  dimension(Axis::kTp).size = spec.tp;
  dimension(Axis::kCp).size = spec.cp;
  dimension(Axis::kDp).size = static_cast<int>(world_ / dense);
  dimension(Axis::kPp).size = spec.pp;
  dimension(Axis::kEtp).size = etp;
  dimension(Axis::kEp).size = spec.ep;
  dimension(Axis::kEdp).size = static_cast<int>(world_ / expert);
  return {};
}

Status Layout::SetStrides(std::string_view order) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Axis> axes, ParseAxes(order));
  constexpr std::array kOrderAxes = {Axis::kTp, Axis::kCp, Axis::kEp, Axis::kDp, Axis::kPp};
  if (!std::ranges::is_permutation(axes, kOrderAxes)) {
    return InvalidArgument("order '", order, "' must list tp, cp, ep, dp and pp once each");
  }
  int dense_stride = 1;
  int expert_stride = 1;
  const auto place = [this](Axis axis, int& stride) {
    dimension(axis).stride = stride;
    stride *= size(axis);
  };
  for (const Axis axis : axes) {
    order_ += StrCat(order_.empty() ? "" : "-", NameOf(axis));
    if (axis == Axis::kPp && size(axis) > 1 && dense_stride != expert_stride) {
      return InvalidArgument("order '", order, "' gives the two grids different pp groups: a ",
                             "stage spans ", dense_stride, " consecutive ranks on the dense grid ",
                             "and ", expert_stride, " on the expert grid");
    }
    if (axis != Axis::kEp) place(axis, dense_stride);
    if (axis == Axis::kEp || axis == Axis::kPp) place(axis, expert_stride);
    if (axis == Axis::kTp) place(Axis::kEtp, expert_stride);
    if (axis == Axis::kDp) place(Axis::kEdp, expert_stride);
  }
  return {};
}

std::vector<int> Layout::Members(const GroupAxes& group, int rank) const {
  std::vector<int> members = {rank};
  for (const Axis axis : group.axes()) {
    std::vector<int> wider;
    wider.reserve(members.size() * size(axis));
    for (int index = 0; index < size(axis); ++index) {
      const int offset = (index - Coordinate(rank, axis)) * dimension(axis).stride;
      for (const int member : members) wider.push_back(member + offset);
    }
    members = std::move(wider);
  }
  std::ranges::sort(members);
  return members;
}

std::vector<std::vector<int>> Layout::Groups(const GroupAxes& group) const {
  std::vector<std::vector<int>> groups;
  for (int rank = 0; rank < world_; ++rank) {
    if (std::ranges::all_of(group.axes(), [&](Axis a) { return Coordinate(rank, a) == 0; })) {
      groups.push_back(Members(group, rank));
    }
  }
  return groups;
}

std::string Layout::FormatCoordinates(int rank) const {
  std::string text;
  for (const Axis axis : kAxes) {
    text += StrCat(text.empty() ? "" : ",", NameOf(axis), "=", Coordinate(rank, axis));
  }
  return text;
}

std::string Layout::ToString() const {
  std::string text = StrCat("world=", world_);
  for (const Axis axis : kAxes) text += StrCat(" ", NameOf(axis), "=", size(axis));
  return StrCat(text, " order=", order_);
}

Status Layout::CheckRank(int64_t rank) const {
  if (rank >= 0 && rank < world_) return {};
  return InvalidArgument("rank ", rank, " is out of range: the job has ranks 0 to ", world_ - 1);
}

}  // namespace muster
