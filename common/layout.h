// Where each rank sits on Megatron-Core's two grids, and which ranks form a group.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <muster/status.h>

namespace muster {

// The dense grid is tp x cp x dp x pp. The expert grid is etp x ep x edp x pp, over the same ranks.
enum class Axis { kTp, kCp, kDp, kPp, kEtp, kEp, kEdp };

inline constexpr std::array kAxes = {Axis::kTp,  Axis::kCp, Axis::kDp, Axis::kPp,
                                     Axis::kEtp, Axis::kEp, Axis::kEdp};
inline constexpr std::string_view kDefaultOrder = "tp-cp-ep-dp-pp";
inline constexpr int kMaxWorldSize = 1 << 18;

// The groups that listings show.
inline constexpr std::array<std::string_view, 8> kStandardGroups = {"tp",    "cp", "pp",  "dp",
                                                                    "dp-cp", "ep", "etp", "edp"};

std::string_view NameOf(Axis axis);
// Accepts any letter case, and "sp" for cp.
Result<Axis> ParseAxis(std::string_view name);

// The axes along which the members of a group differ: one axis, several of one grid, or the world.
class GroupAxes {
 public:
  static Result<GroupAxes> Parse(std::string_view name);

  // The same for every spelling: "cp-dp" and "DP-SP" are both "dp-cp".
  const std::string& name() const { return name_; }
  const std::vector<Axis>& axes() const { return axes_; }

 private:
  GroupAxes(std::string name, std::vector<Axis> axes)
      : name_(std::move(name)), axes_(std::move(axes)) {}

  std::string name_;
  std::vector<Axis> axes_;
};

// A layout as the user states it.
struct LayoutSpec {
  int world = 1;
  int tp = 1;
  int cp = 1;
  int pp = 1;
  int ep = 1;
  std::optional<int> etp;            // tp when absent.
  std::string order{kDefaultOrder};  // The fastest-varying axis first.
};

class Layout {
 public:
  static Result<Layout> Create(const LayoutSpec& spec);

  int world() const { return world_; }
  int size(Axis axis) const { return dimension(axis).size; }
  const std::string& order() const { return order_; }

  int Coordinate(int rank, Axis axis) const { return rank / dimension(axis).stride % size(axis); }
  // The ranks that share a group with `rank`, ascending.
  std::vector<int> Members(const GroupAxes& group, int rank) const;
  // Every group of this kind, ordered by lowest rank.
  std::vector<std::vector<int>> Groups(const GroupAxes& group) const;

  // "tp=0,cp=1,dp=0,pp=0,etp=0,ep=1,edp=0", which is also a rank filter.
  std::string FormatCoordinates(int rank) const;
  // "world=4 tp=1 cp=2 dp=2 pp=1 etp=1 ep=2 edp=2 order=tp-cp-ep-dp-pp".
  std::string ToString() const;

  Status CheckRank(int64_t rank) const;

  bool operator==(const Layout&) const = default;

 private:
  struct Dimension {
    int size = 1;
    int stride = 1;
    bool operator==(const Dimension&) const = default;
  };

  Layout() = default;
  Dimension& dimension(Axis axis) { return dimensions_[static_cast<int>(axis)]; }
  const Dimension& dimension(Axis axis) const { return dimensions_[static_cast<int>(axis)]; }
  Status SetSizes(const LayoutSpec& spec);
  Status SetStrides(std::string_view order);

  int world_ = 1;
  std::array<Dimension, kAxes.size()> dimensions_;
  std::string order_;
};

}  // namespace muster
