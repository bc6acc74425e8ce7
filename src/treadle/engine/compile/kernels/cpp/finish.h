// What happens to a vector of results on its way to memory, including the two sums that a batch norm needs of it.
#pragma once

#include "windows.h"

// The sums of two values for each channel. Each band has its own, and they are added in a fixed order.
class Sums {
 public:
  Sums(Index bands, Index channels) : bands_(bands), channels_(channels), parts_(bands, 2 * channels) {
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

struct FinishForward {
  Half* result;
  const float* bias;

  PREFETCHING void expect(Index at) const { __builtin_prefetch(result + at, 1); }

  void operator()(__m512 values, Index at, Index channel, __m512& sum, __m512& squares) const {
    const __m256i rounded = narrow(bias ? values + _mm512_loadu_ps(bias + channel) : values);
    store(result + at, rounded);
    values = widen(rounded);
    sum += values;
    squares = _mm512_fmadd_ps(values, values, squares);
  }
};

// Takes a gradient on through a residual sum and a ReLU. `gate` has the result's size even if it has no data.
struct FinishGradient {
  Half* result;
  const Half* addend;
  Images gate;
  const Half* normed;
  const float* mean;

  PREFETCHING void expect(Index at) const {
    __builtin_prefetch(result + at, 1);
    if (addend) __builtin_prefetch(addend + at);
    if (gate.data) __builtin_prefetch(gate.data + at);
    if (normed) __builtin_prefetch(normed + at);
  }

  void operator()(__m512 values, Index at, Index channel, __m512& sum, __m512& products) const {
    if (addend) values += widen(load(addend + at));
    if (gate.data) {
      const __m512 raw = widen(load(gate.data + at)), level = gate.gain ? gate.affine(raw, channel) : raw;
      values = _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(level, _mm512_setzero_ps(), _CMP_NLE_UQ), values);
    }
    const __m256i rounded = narrow(values);
    store(result + at, rounded);
    if (normed) {
      values = widen(rounded);
      sum += values;
      products = _mm512_fmadd_ps(values, widen(load(normed + at)) - _mm512_loadu_ps(mean + channel), products);
    }
  }
};
