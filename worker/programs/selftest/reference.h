// Dispatch and combine in one process, in the plainest way, straight from their definition.
#pragma once

#include "worker/programs/selftest/problem.h"

namespace muster::selftest {

// The contract leaves it to a layer which experts it lends, and which of their rows go with them.
// All else follows from that choice.
struct Loans {
  std::vector<std::vector<int>> borrowed;  // By rank: the experts in its spare slots.
  std::vector<std::vector<int>> holders;   // By rank and slot: the rank that has that slot's row.
};

// Each method takes every rank's input, and returns the output of `rank`.
class Reference {
 public:
  explicit Reference(const Problem& problem, const Loans& loans = {});

  int64_t num_loans() const { return num_loans_; }
  const std::vector<int64_t>& Experts(int rank) const { return experts_[rank]; }
  std::vector<int64_t> Lent(int rank) const;  // As Plan::lent.
  const std::vector<int64_t>& RowsPerExpert(int rank) const { return rows_per_expert_[rank]; }
  int64_t NumRows(int rank) const { return std::ssize(rows_[rank]); }
  bool IsEmpty(int rank, int64_t row) const { return rows_[rank][row].rank < 0; }
  // The rows that had no room on `rank` or on their way from it, and its bad ids.
  std::vector<int64_t> NumDropped(int rank) const;

  // From [T, N] to [S, N], each row times its factor if there are factors.
  Floats Expand(int rank, const PerRank& tokens, int cols, const Floats* factors = nullptr) const;
  // From [S, H] to [T, H], each row times the weight of its slot if `weighted`. `hosts` is as in
  // Group.
  Floats Reduce(int rank, const PerRank& rows, bool weighted, const std::vector<int>& hosts) const;
  // Between [T, K] and [S].
  Floats SlotsToRows(int rank, const PerRank& slots) const;
  Floats RowsToSlots(int rank, const PerRank& rows) const;
  // [S]: each row times its token.
  Floats Dot(int rank, const PerRank& rows, const PerRank& tokens) const;

  // From [local experts, N] to [spare experts, N], and back with each expert's sum.
  Floats Borrow(int rank, const PerRank& own, int cols) const;
  Floats Return(int rank, const PerRank& borrowed, WeightShape shape) const;

  struct Quantized {
    PerRank values;  // [T, H]
    PerRank scales;  // [T, ceil(H / 128)]
  };
  Quantized Quantize(const PerRank& tokens) const;

 private:
  struct Origin {
    int rank = -1;  // -1 for an empty row.
    size_t slot = 0;
  };

  // Gives `rank` one more block, with as many of these rows as it has room for.
  void AddBlock(int rank, int expert, const std::vector<Origin>& origins);
  // The rounded sums of the rows that `holder` has of the tokens of `rank`.
  Floats PartOf(int holder, int rank, const PerRank& rows, bool weighted) const;
  // Calls `visit` with the index and the origin of each of `rank`'s rows that is not empty.
  template <typename Visit>
  void ForEachRow(int rank, Visit visit) const;

  const Problem& problem_;
  std::vector<std::vector<Origin>> rows_;
  std::vector<std::vector<int64_t>> experts_;
  std::vector<std::vector<int64_t>> rows_per_expert_;
  std::vector<int64_t> num_overflowed_;
  int64_t num_loans_ = 0;
};

}  // namespace muster::selftest
