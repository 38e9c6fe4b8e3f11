// The arithmetic of loss aggregation. Each functor handles one index, on any device.
#pragma once

#include <cstdint>

#include "kernels/scalar.h"

namespace muster::kernels {

// What each rank contributes to the all-gather.
struct LossSum {
  double sum;
  int64_t num_tokens;
};

struct LossTotal {
  float value;
  float mean_gradient;   // d value / d this rank's mean loss.
  float token_gradient;  // d value / d the loss of one valid token.
};

// Adds up the losses whose mask is set, in a fixed order.
struct SumLossesArgs {
  MUSTER_HOST_DEVICE void AddTo(LossSum& total, int64_t i) const {
    if (!mask.IsSet(i)) return;
    total.sum += losses.AsFloat(i);
    ++total.num_tokens;
  }

  Elements losses;
  Elements mask;
  int64_t size;
  LossSum* out;
};

// Once: turns a mean and a count into a LossSum.
struct WeighMeanLoss {
  MUSTER_HOST_DEVICE void operator()(int64_t /*once*/) const {
    const int64_t n = device_count != nullptr ? *device_count : host_count;
    const bool counts = n > 0 && mean.data != nullptr;
    *out = {counts ? mean.AsFloat(0) * static_cast<double>(n) : 0.0, n};
  }

  Elements mean;  // With no data, the sum is 0.
  const int64_t* device_count;
  int64_t host_count;
  LossSum* out;
};

// Once: adds the ranks' sums in rank order, so that every rank gets the same bits.
struct TotalLoss {
  MUSTER_HOST_DEVICE void operator()(int64_t /*once*/) const {
    double sum = 0;
    double num_tokens = 0;  // Exact to 2^53, and safe on the garbage of an aborted all-gather.
    for (int32_t r = 0; r < num_ranks; ++r) {
      // An empty rank is left out, not multiplied by zero: its loss is usually NaN.
      if (sums[r].num_tokens <= 0) continue;
      sum += sums[r].sum;
      num_tokens += static_cast<double>(sums[r].num_tokens);
    }
    const double denominator = num_tokens > 0 ? num_tokens : 1;
    const int64_t own = sums[rank].num_tokens;
    const double per_token = own > 0 ? gradient_scale / denominator : 0;
    *out = {static_cast<float>(sum / denominator),
            static_cast<float>(per_token * static_cast<double>(own)),
            static_cast<float>(per_token)};
  }

  const LossSum* sums;  // [num_ranks]
  int32_t num_ranks;
  int32_t rank;
  int32_t gradient_scale;  // num_ranks if the trainer averages gradients, and 1 if it sums them.
  LossTotal* out;
};

// Once: adds a micro-batch to its step, and scales it by the step's denominator.
struct AddMicroBatch {
  MUSTER_HOST_DEVICE void operator()(int64_t /*once*/) const {
    if (step_sum != nullptr) step_sum->sum += micro_batch->sum;
    const float per_token = step_total->token_gradient;
    *out = {per_token != 0 ? static_cast<float>(micro_batch->sum * per_token) : 0, 0, per_token};
  }

  const LossSum* micro_batch;
  const LossTotal* step_total;
  LossSum* step_sum;  // Null for a micro-batch that is repeated.
  LossTotal* out;
};

// Once: gives a step that has no loss yet the one that a graph's replay left, if one did.
struct ClaimReplayedLoss {
  MUSTER_HOST_DEVICE void operator()(int64_t /*once*/) const {
    if (BitCast<uint32_t>(*of_step) == kNoLoss) *of_step = *replayed;
    *replayed = BitCast<float>(kNoLoss);
  }

  static constexpr uint32_t kNoLoss = 0xFFFFFFFF;  // A NaN that no arithmetic produces.
  float* replayed;
  float* of_step;
};

// For each input element: its gradient, which is exactly 0 where it took no part.
struct LossGradient {
  MUSTER_HOST_DEVICE void operator()(int64_t i) const {
    float gradient = total->mean_gradient;
    if (mask.data != nullptr) gradient = mask.IsSet(i) ? total->token_gradient : 0;
    if (gradient != 0 && upstream != nullptr) gradient *= *upstream;
    StoreFloat(out, dtype, i, gradient);
  }

  const LossTotal* total;
  Elements mask;          // With no data, the input was a mean.
  const float* upstream;  // Null for 1.
  DType dtype;
  void* out;
};

}  // namespace muster::kernels
