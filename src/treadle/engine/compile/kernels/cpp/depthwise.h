// Depthwise convolutions, with one filter for each channel. Weights are [channel][row][column].
//
// The forward pass and the input's gradient are `direct_conv` with other filters.
#pragma once

#include "conv_backward_input.h"

// Packed weights: [vector of channels][tap][lane].
struct DepthwiseFilters {
  Index outputs, rows, columns;
  Scratch<float> data;

  static constexpr bool ON_TILES = false;

  // Tap (row, column) of a channel is at weights[channel * size + row * row_step + column * column_step].
  DepthwiseFilters(const float* weights, Index channels, Index size, Index rows, Index columns, Index row_step,
                   Index column_step)
      : outputs(channels), rows(columns ? rows : 0), columns(columns), data(channels / LANES, rows * columns * LANES) {
    for (Index c = 0; c < channels; c += LANES) {
      for (Index tap = 0; tap < rows * columns; tap++) {
        const Index at = c * size + tap / columns * row_step + tap % columns * column_step;
        Floats values;
        for (Index lane = 0; lane < LANES; lane++) values[lane] = weights[at + lane * size];
        write(data[c / LANES] + tap * LANES, rounded(values));
      }
    }
  }

  Index count() const { return 1; }
  Index steps(Index pixels) const { return ceil_div(pixels, MAX_TILE) * rows * columns * outputs / LANES; }

  // A band has at least four rows, since the activation of the rows around it is computed again.
  static Index band_pixels(Index channels, Index width) {
    return std::max(BAND_BYTES / Index(2 * sizeof(Value) * channels), std::max<Index>(4 * width, 64));
  }

  template <class Epilogue>
  void run(const Value* band, Index pitch, const Pixels pixels, Index, Prefetcher& prefetcher, Sums* sums,
           const Epilogue epilogue) const {
    const Index channels = outputs;
    for (Index pixel = 0; pixel < pixels.count; pixel += MAX_TILE) {
      const Index valid = std::min<Index>(MAX_TILE, pixels.count - pixel), *out_offsets = pixels.out_offsets + pixel;
      const Range used = pixels.rows_of(pixel, valid, rows);
      const Value* inputs[MAX_TILE];
      UNROLLED for (int p = 0; p < MAX_TILE; p++) inputs[p] = band + pixels.in_offsets[pixel + p];
      for (Index c = 0; c < channels; c += LANES) {
        Prefetcher::Stream stream = prefetcher.take(rows * columns);
        const float* weights = data[c / LANES] + used.begin * columns * LANES;
        Floats tile[MAX_TILE] = {};
        if (c * sizeof(Value) % LINE == 0)
          for (Index p = MAX_TILE; p < std::min(2 * MAX_TILE, pixels.count - pixel); p++)
            epilogue.prefetch(out_offsets[p] + c);
        for (Index row = used.begin; row < used.end; row++) {
          for (Index at = row * pitch + c, end = at + columns * channels; at < end; at += channels, weights += LANES) {
            const Floats weight = read<Floats>(weights);
            prefetch_next(stream);
            UNROLLED for (int p = 0; p < MAX_TILE; p++) tile[p] += weight * load(inputs[p] + at);
          }
        }
        Sums of_tile = epilogue.open(sums[c / LANES], tile[0], c);
        UNROLLED for (int p = 0; p < MAX_TILE; p++) if (p < valid) epilogue(tile[p], out_offsets[p] + c, c, of_tile);
        close(of_tile, sums[c / LANES]);
      }
    }
  }
};

EXPORT bool depthwise(const Images& x, const Window& window, const float* weights, const float* bias, Index,
                      Value* result, double* sums, Index threads) {
  return catch_bad_alloc([&] {
    const DepthwiseFilters filters(weights, x.channels, window.height * window.width, window.height, window.width,
                                   window.width, 1);
    direct_conv(x, window, filters, {window.out_height, window.out_width, 1, 0, 0}, ForwardEpilogue{result, bias}, sums,
                threads);
  });
}

EXPORT bool depthwise_backward_input(const Images& grad, const Window& window, const float* weights,
                                     const GradientEpilogue& epilogue, double* sums, Index threads) {
  return conv_by_phases(grad, window, epilogue, sums, threads, [&](const Phase& ys, const Phase& xs) {
    const Index last = ys.last(window.stride) * window.width + xs.last(window.stride);
    return DepthwiseFilters(weights + (ys.taps && xs.taps ? last : 0), grad.channels, window.height * window.width,
                            ys.taps, xs.taps, -window.stride * window.width, -window.stride);
  });
}

// Adds one output row's products to TAPS neighbouring taps of one vector of channels.
template <int TAPS>
INLINE void depthwise_taps(const Value* x, Index step, const Value* grad, Index width, Index channels, float* taps) {
  Floats sums[TAPS] = {};
  for (Index column = 0; column < width; column++, x += step, grad += channels) {
    const Floats gradient = load(grad);
    UNROLLED for (int tap = 0; tap < TAPS; tap++) sums[tap] += gradient * load(x + tap * channels);
  }
  UNROLLED for (int tap = 0; tap < TAPS; tap++) write(taps + tap * LANES, sums[tap] + read<Floats>(taps + tap * LANES));
}

EXPORT bool depthwise_backward_weight(const Images& x, const Window& window, const Images& grad, float* result,
                                      Index threads) {
  return catch_bad_alloc([&] {
    const PaddedRows rows(x, window);
    const Index channels = x.channels, size = window.height * window.width, pitch = rows.width() * channels;
    const Index target = std::min(DepthwiseFilters::band_pixels(channels, window.out_width),
                                  window.out_height * window.out_width);  // At most one image.
    const Bands bands(x.count, window.out_height, window.out_width, target);
    const Index copies = std::min(4 * threads, bands.count()), step = rows.stride() * channels;
    const Scratch<Value> padded(threads, rows.input_rows(bands.max_rows()) * pitch);
    const Scratch<float> partials(copies, channels * size);
    parallel_for(copies, threads, [&](Index copy, Index thread) {
      std::fill_n(partials[copy], channels * size, 0.f);
      for (Index index = bands.count() * copy / copies; index < bands.count() * (copy + 1) / copies; index++) {
        const Band band = bands[index];
        for (Index y = 0; y < rows.input_rows(band.rows); y++)
          rows.copy(band.image, band, y, padded[thread] + y * pitch);
        for (Index y = 0; y < band.rows; y++) {
          const Range used = rows.valid_rows(band.row + y);
          const Value* gradients = grad.row(band.image, band.row + y);
          const Index row_values = window.out_width * channels;
          for (Index c = 0; c < channels; c += LANES) {
            // The next row is contiguous, but is about to be read with a stride that the hardware does not follow.
            for (Index at = c * window.out_width; at < (c + LANES) * window.out_width; at += LINE / sizeof(Value))
              __builtin_prefetch(gradients + row_values + at, 0, 2);
            for (Index row = used.begin; row < used.end; row++) {
              for (Index tap = 0, count; tap < window.width; tap += count) {
                const Value* from = padded[thread] + (y * rows.stride() + row) * pitch + tap * channels + c;
                float* to = partials[copy] + c * size + (row * window.width + tap) * LANES;
                count = window.width - tap == 5 ? 5 : window.width - tap >= 3 ? 3 : 1;
                if (count == 5) depthwise_taps<5>(from, step, gradients + c, window.out_width, channels, to);
                else if (count == 3) depthwise_taps<3>(from, step, gradients + c, window.out_width, channels, to);
                else depthwise_taps<1>(from, step, gradients + c, window.out_width, channels, to);
              }
            }
          }
        }
      }
    });
    for (Index c = 0; c < channels; c += LANES) {
      for (Index tap = 0; tap < size; tap++) {
        Floats total{};
        for (Index copy = 0; copy < copies; copy++) total += read<Floats>(partials[copy] + c * size + tap * LANES);
        for (Index lane = 0; lane < LANES; lane++) result[(c + lane) * size + tap] = total[lane];
      }
    }
  });
}
