// Arguments of the kernels that move whole rows. They carry nearly all the bytes, so each device
// has its own vectorised version.
#pragma once

#include <cstdint>

#include "kernels/links.h"

namespace muster::kernels {

// N tokens, each with its links in the order of OrderLinks.
struct LinkedTokens {
  const Link* links;  // [N, K]
  int64_t num_tokens;
  int32_t top_k;
  int64_t hidden;
  DType dtype;
};

// Copies each token along its links. On the sender this packs the wire and fills the local rows in
// one pass. On the receiver, the tokens are those that arrived.
struct ExpandRowsArgs {
  LinkedTokens linked;
  const void* tokens;  // [N, H]
  void* rows;          // Out [S, H]
  void* wire;          // Out [wire, H]
};

// The reverse of ExpandRowsArgs. A token's local rows are summed in fp32 and rounded, as another
// rank would do before sending them. That sum and those on the wire are added in fp32 and rounded.
struct ReduceRowsArgs {
  LinkedTokens linked;
  const void* rows;      // [S, H]
  const float* weights;  // [S], or null for 1.
  const void* wire;      // [wire, H]
  void* tokens;          // Out [N, H]
};

// The backward of a weighted reduction. As `gradients` describes, except that a row receives
// weight x gradient, and its weight receives dot(row, gradient).
struct ExpandWeightedArgs {
  ExpandRowsArgs gradients;
  const void* rows;         // [S, H]
  const float* weights;     // [S]
  float* weight_gradients;  // Out [S]
};

struct ZeroRowsArgs {
  const RowRange* ranges;
  int32_t num_ranges;
  int64_t hidden;
  DType dtype;
  void* rows;
};

}  // namespace muster::kernels
