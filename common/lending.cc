#include "common/lending.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

namespace muster {
namespace {

// The search for the lowest level stops within this share of the mean.
constexpr int64_t kPrecision = 1024;

enum class Reach { kInsideHost, kAnywhere };

// It counts in units of `alignment` rows, so that a loan adds no padding.
class Planner {
 public:
  struct Draft {
    std::vector<Loan> loans;
    int64_t time = 0;  // In rows: the busiest rank's, and the most that any spends on loans.
  };

  Planner(std::span<const int64_t> rows_per_expert, const LendingTerms& terms)
      : terms_(terms),
        num_ranks_(static_cast<int32_t>(terms.host_of.size())),
        share_(static_cast<int32_t>(rows_per_expert.size()) / num_ranks_),
        units_(rows_per_expert.size()) {
    std::ranges::transform(rows_per_expert, units_.begin(),
                           [this](int64_t rows) { return UnitsFor(rows); });
    loads_ = RowsPerRank(units_, num_ranks_);
    std::vector<int32_t> ranks(num_ranks_);
    std::iota(ranks.begin(), ranks.end(), 0);
    for (const int32_t rank : ranks) {
      members_.resize(std::max<size_t>(members_.size(), terms.host_of[rank] + size_t{1}));
      members_[terms.host_of[rank]].push_back(rank);
    }
    busiest_first_ = everyone_ = std::move(ranks);
    std::ranges::stable_sort(busiest_first_, std::greater(), [&](int32_t r) { return loads_[r]; });
  }

  Draft Best() {
    Draft best = {{}, loads_[busiest_first_[0]] * terms_.alignment - terms_.fixed_cost};
    Improve(best, Reach::kInsideHost);
    if (members_.size() > 1) Improve(best, Reach::kAnywhere);
    return best;
  }

 private:
  int64_t UnitsFor(int64_t rows) const { return (rows + terms_.alignment - 1) / terms_.alignment; }
  int64_t CostOf(Reach reach) const {
    return reach == Reach::kInsideHost ? terms_.cost_inside_host : terms_.cost_between_hosts;
  }

  // Bisects for the lowest level that all ranks can be brought down to, by loans that pay.
  void Improve(Draft& best, Reach reach) {
    const int64_t to_beat = best.time;
    const int64_t total = std::reduce(loads_.begin(), loads_.end());
    int64_t low = (total + num_ranks_ - 1) / num_ranks_;
    int64_t high = UnitsFor(std::max<int64_t>(to_beat - CostOf(reach), 0)) - 1;
    const int64_t step = 1 + low / kPrecision;
    for (int64_t level = low; low <= high; level = std::midpoint(low, high)) {
      const int64_t time = LevelAt(level, reach) ? TimeAt(level) : to_beat;
      if (time < best.time) best = {loans_, time};
      if (time < to_beat) {
        high = level - step;
      } else {
        low = level + step;
      }
    }
  }

  int64_t TimeAt(int64_t level) const {
    return (level - std::ranges::min(room_)) * terms_.alignment + std::ranges::max(spent_);
  }

  // Whether it finds loans that leave no rank above `level`. The busiest ranks choose first, and
  // each host evens itself out before any loan leaves it.
  bool LevelAt(int64_t level, Reach reach) {
    loans_.clear();
    left_ = units_;
    spent_.assign(num_ranks_, 0);
    slots_used_.assign(num_ranks_, 0);
    room_.resize(num_ranks_);
    std::ranges::transform(loads_, room_.begin(), [&](int64_t load) { return level - load; });
    const auto all_shed = [&](Reach within) {
      return std::ranges::all_of(busiest_first_, [&](int32_t rank) {
        while (room_[rank] < 0 && Lend(rank, within)) continue;
        return room_[rank] >= 0 || within != reach;
      });
    };
    return all_shed(Reach::kInsideHost) &&
           (reach == Reach::kInsideHost || all_shed(Reach::kAnywhere));
  }

  // Lends from the owner's largest expert, if a loan can take as many rows as it costs.
  bool Lend(int32_t owner, Reach reach) {
    const auto largest =
        std::ranges::max_element(std::span(left_).subspan(size_t{1} * owner * share_, share_));
    const int64_t least = std::max<int64_t>(UnitsFor(CostOf(reach)), 1);
    if (*largest < least) return false;
    const int64_t wanted = std::clamp(-room_[owner], least, *largest);
    const std::optional<int32_t> found = FindBorrower(
        reach == Reach::kInsideHost ? members_[terms_.host_of[owner]] : everyone_, wanted, least);
    if (!found) return false;

    // Room behind a rank's last slot would be lost. So that slot takes all that it can, and the
    // room moves to the owner, which can still borrow.
    const int32_t borrower = *found;
    const int32_t slot = slots_used_[borrower]++;
    const bool is_last = slot + 1 == terms_.spare_experts;
    const int64_t units = std::min(is_last ? *largest : wanted, room_[borrower]);
    loans_.push_back({static_cast<int32_t>(&*largest - left_.data()), borrower, slot, units});
    *largest -= units;
    room_[owner] += units;
    room_[borrower] -= units;
    const bool is_inside = terms_.host_of[owner] == terms_.host_of[borrower];
    for (const int32_t rank : {owner, borrower}) {
      spent_[rank] += CostOf(is_inside ? Reach::kInsideHost : Reach::kAnywhere);
    }
    return true;
  }

  // The tightest fit for `wanted`, or else the rank with the most room.
  std::optional<int32_t> FindBorrower(std::span<const int32_t> candidates, int64_t wanted,
                                      int64_t least) const {
    std::optional<int32_t> found;
    int64_t its_room = least - 1;
    for (const int32_t rank : candidates) {
      const int64_t room = room_[rank];
      const bool is_better =
          its_room < wanted ? room > its_room : room >= wanted && room < its_room;
      if (is_better && slots_used_[rank] < terms_.spare_experts) {
        found = rank;
        its_room = room;
      }
    }
    return found;
  }

  const LendingTerms terms_;
  const int32_t num_ranks_;
  const int32_t share_;
  std::vector<int64_t> units_;  // By expert.
  std::vector<int64_t> loads_;  // By rank.
  std::vector<int32_t> everyone_;
  std::vector<int32_t> busiest_first_;
  std::vector<std::vector<int32_t>> members_;  // By host.

  // Of the level that is being tried.
  std::vector<Loan> loans_;
  std::vector<int64_t> left_;  // With each expert's owner.
  std::vector<int64_t> room_;  // Below the level, and so negative above it.
  std::vector<int64_t> spent_;
  std::vector<int32_t> slots_used_;
};

}  // namespace

std::vector<Loan> PlanLoans(std::span<const int64_t> rows_per_expert, const LendingTerms& terms) {
  if (terms.spare_experts == 0) return {};
  std::vector<Loan> loans = Planner(rows_per_expert, terms).Best().loans;
  std::ranges::sort(loans, {},
                    [](const Loan& loan) { return std::pair(loan.expert, loan.borrower); });
  // From units to rows. The last loan of an expert that is lent whole has its padding.
  int32_t expert = -1;
  int64_t left = 0;
  for (Loan& loan : loans) {
    if (std::exchange(expert, loan.expert) != loan.expert) left = rows_per_expert[expert];
    loan.rows = std::min(loan.rows * terms.alignment, left);
    left -= loan.rows;
  }
  return loans;
}

std::vector<int64_t> RowsPerRank(std::span<const int64_t> rows_per_expert, int num_ranks,
                                 std::span<const Loan> loans) {
  const size_t share = rows_per_expert.size() / num_ranks;
  std::vector<int64_t> rows(num_ranks);
  for (size_t rank = 0; rank < rows.size(); ++rank) {
    const std::span owned = rows_per_expert.subspan(rank * share, share);
    rows[rank] = std::reduce(owned.begin(), owned.end());
  }
  for (const Loan& loan : loans) {
    rows[loan.expert / share] -= loan.rows;
    rows[loan.borrower] += loan.rows;
  }
  return rows;
}

}  // namespace muster
