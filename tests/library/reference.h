// Dispatch and combine in one process, in the plainest way, straight from their definition.
#pragma once

#include <random>
#include <vector>

#include <muster/types.h>

namespace muster::test {

using Floats = std::vector<float>;
using PerRank = std::vector<Floats>;

// The arguments of one dispatch, on every rank.
struct Problem {
  int num_ranks() const { return static_cast<int>(ids.size()); }

  int num_experts = 1;
  int top_k = 1;
  int hidden = 1;
  int alignment = 1;
  DType dtype = DType::kFloat32;
  DType id_dtype = DType::kInt32;
  int offset = 0;  // In elements, from an aligned address.
  PerRank ids;     // [T, K]
  PerRank tokens;  // [T, H]
  PerRank weights;
};

class Reference {
 public:
  explicit Reference(const Problem& problem);

  std::vector<int64_t> RowsPerExpert(int rank) const { return rows_per_expert_[rank]; }
  int64_t NumRows(int rank) const { return std::ssize(rows_[rank]); }
  bool IsPadding(int rank, int64_t row) const { return rows_[rank][row].rank < 0; }

  // From [T, H] to [S, H], each row times its scale if there are scales.
  PerRank Expand(const PerRank& tokens, const PerRank* scales = nullptr) const;
  // From [S, H] to [T, H].
  PerRank Reduce(const PerRank& rows, const PerRank* scales = nullptr) const;
  // Between [T, K] and [S].
  PerRank SlotsToRows(const PerRank& slots) const;
  PerRank RowsToSlots(const PerRank& rows) const;
  // [S]: each row times its token.
  PerRank Dot(const PerRank& rows, const PerRank& tokens) const;

 private:
  struct Origin {
    int rank = -1;  // -1 for padding.
    size_t slot = 0;
  };

  // Calls `visit` with the rank and index of each row that is not padding, and its origin.
  template <typename Visit>
  void ForEachRow(Visit visit) const;
  PerRank ZeroRows(int cols) const;

  const Problem& problem_;
  std::vector<std::vector<Origin>> rows_;
  std::vector<std::vector<int64_t>> rows_per_expert_;
};

float RoundTo(DType dtype, float value);

// Values of 12 bits and weights of 8, so that every product is exact in fp32 and it makes no
// difference whether a device fuses it with the addition. Their sums do round.
Floats RandomValues(std::mt19937& random, size_t count, DType dtype);
Floats RandomWeights(std::mt19937& random, size_t count);

}  // namespace muster::test
