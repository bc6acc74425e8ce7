// Epilogues: the fused steps that finish and store a vector of results, and add it to the two sums for batch norm.
#pragma once

#include "images.h"

// Two sums per channel. Each band has its own, and they are added in a fixed order so that results are deterministic.
class ChannelSums {
 public:
  ChannelSums(Index bands, Index channels) : bands_(bands), channels_(channels), parts_(bands, 2 * channels) {
    std::fill_n(parts_[0], bands * 2 * channels, 0.f);
  }

  float* operator[](Index band) const { return parts_[band]; }

  void add_to(float* totals) const {
    std::vector<double> exact(totals, totals + 2 * channels_);
    for (Index band = 0; band < bands_; band++)
      for (Index i = 0; i < 2 * channels_; i++) exact[i] += parts_[band][i];
    std::copy(exact.begin(), exact.end(), totals);
  }

 private:
  Index bands_, channels_;
  Scratch<float> parts_;
};

struct ForwardEpilogue {
  BF16* result;
  const float* bias;

  PREFETCHING void prefetch(Index at) const { __builtin_prefetch(result + at, 1); }

  void operator()(__m512 values, Index at, Index channel, __m512& sum, __m512& squares) const {
    const __m256i rounded = to_bf16(bias ? values + _mm512_loadu_ps(bias + channel) : values);
    store(result + at, rounded);
    values = to_float(rounded);
    sum += values;
    squares = _mm512_fmadd_ps(values, values, squares);
  }
};

// The three optional steps listed in operators.py. `relu_input` holds the result's shape even if its data is null.
struct GradientEpilogue {
  BF16* result;
  const BF16* residual_grad;
  Images relu_input;
  const BF16* bn_input;
  const float* bn_mean;

  PREFETCHING void prefetch(Index at) const {
    __builtin_prefetch(result + at, 1);
    if (residual_grad) __builtin_prefetch(residual_grad + at);
    if (relu_input.data) __builtin_prefetch(relu_input.data + at);
    if (bn_input) __builtin_prefetch(bn_input + at);
  }

  void operator()(__m512 values, Index at, Index channel, __m512& sum, __m512& products) const {
    if (residual_grad) values += to_float(load(residual_grad + at));
    if (relu_input.data) {
      const __m512 raw = to_float(load(relu_input.data + at));
      const __m512 input = relu_input.scale ? relu_input.affine(raw, channel) : raw;
      values = _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(input, _mm512_setzero_ps(), _CMP_NLE_UQ), values);
    }
    const __m256i rounded = to_bf16(values);
    store(result + at, rounded);
    if (bn_input) {
      values = to_float(rounded);
      sum += values;
      products = _mm512_fmadd_ps(values, to_float(load(bn_input + at)) - _mm512_loadu_ps(bn_mean + channel), products);
    }
  }
};
