// Epilogues: the fused steps that finish and store a vector of results, and add it to the two sums for batch norm.
//
// For a few pixels of one vector of channels, a kernel calls `open`, then the epilogue for each pixel, and then
// `close`.
#pragma once

#include "images.h"

// The two sums of one vector of channels. Values are summed as differences from `pivot`, which is the first of them,
// because in float32 the mean square less the squared mean loses its digits if the mean is large.
struct Sums {
  Floats first, second, pivot, count;
};

// Each band has its own sums, and they are added in a fixed order so that results are deterministic.
class ChannelSums {
 public:
  ChannelSums(Index bands, Index channels) : bands_(bands), channels_(channels), parts_(bands, channels / LANES) {
    for (Index band = 0; band < bands; band++) std::fill_n(parts_[band], channels / LANES, Sums{});
  }

  Sums* operator[](Index band) const { return parts_[band]; }

  // Adds the sums about zero to `totals`, which is [2][channels].
  void add_to(double* totals) const {
    typedef double Doubles __attribute__((vector_size(8 * LANES)));
    for (Index band = 0; band < bands_; band++) {
      for (Index c = 0; c < channels_; c += LANES) {
        const Sums& sums = parts_[band][c / LANES];
        const Doubles first = __builtin_convertvector(sums.first, Doubles);
        const Doubles pivot = __builtin_convertvector(sums.pivot, Doubles), sum = first + pivot * double(sums.count[0]);
        const Doubles squares = __builtin_convertvector(sums.second, Doubles) + pivot * (first + sum);
        for (Index lane = 0; lane < LANES; lane++) {
          totals[c + lane] += sum[lane];
          totals[channels_ + c + lane] += squares[lane];
        }
      }
    }
  }

 private:
  Index bands_, channels_;
  Scratch<Sums> parts_;
};

// Each tile is summed separately, since the variance magnifies the rounding error of a long running sum.
INLINE void close(const Sums& tile, Sums& band) {
  band = {band.first + tile.first, band.second + tile.second, tile.pivot, band.count + tile.count};
}

struct ForwardEpilogue {
  Value* result;
  const float* bias;

  INLINE void prefetch(Index at) const { __builtin_prefetch(result + at, 1); }

  void look_ahead(Range values, Lookahead& next) const { next.add(result, values.begin, values.end); }

  INLINE Sums open(const Sums& band, Floats first, Index channel) const {
    return Sums{Floats{}, Floats{}, band.count[0] ? band.pivot : rounded(biased(first, channel)), Floats{}};
  }

  INLINE void operator()(Floats values, Index at, Index channel, Sums& sums) const {
    add(store(result + at, biased(values, channel)), sums);
  }

  INLINE Floats biased(Floats values, Index channel) const {
    return bias ? values + read<Floats>(bias + channel) : values;
  }

  static INLINE void add(Floats values, Sums& sums) {
    values -= sums.pivot;
    sums.first += values;
    sums.second += values * values;
    sums.count += 1.f;
  }
};

// The three optional steps listed in operators.py. `activation_input` holds the result's shape even if its data is
// null.
struct GradientEpilogue {
  Value* result;
  const Value* residual_grad;
  Images activation_input;
  const Value* bn_input;
  const float* bn_mean;

  INLINE void prefetch(Index at) const {
    __builtin_prefetch(result + at, 1);
    if (residual_grad) __builtin_prefetch(residual_grad + at);
    if (activation_input.data) __builtin_prefetch(activation_input.data + at);
    if (bn_input) __builtin_prefetch(bn_input + at);
  }

  void look_ahead(Range values, Lookahead& next) const {
    for (const Value* data : {(const Value*)result, residual_grad, activation_input.data, bn_input})
      next.add(data, values.begin, values.end);
  }

  INLINE Sums open(const Sums&, Floats, Index) const { return Sums{}; }

  INLINE void operator()(Floats values, Index at, Index channel, Sums& sums) const {
    const Images& input = activation_input;
    if (residual_grad) values += load(residual_grad + at);
    if (input.data) {
      const Floats raw = load(input.data + at);
      values = activation_backward(input.activation, values, input.scale ? input.affine(raw, channel) : raw);
    }
    values = store(result + at, values);
    if (bn_input) add(values, load(bn_input + at), read<Floats>(bn_mean + channel), sums);
  }

  static INLINE void add(Floats gradient, Floats input, Floats mean, Sums& sums) {
    sums.first += gradient;
    sums.second += gradient * (input - mean);
  }
};
