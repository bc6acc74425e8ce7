// Max pooling with any constant padding. `argmax` has one byte per output: the index of the maximum in its window.
#pragma once

#include "epilogue.h"

EXPORT bool max_pool2d(const Images& x, const Window& window, float pad_value, Value* result, uint8_t* argmax,
                       Index threads) {
  return catch_bad_alloc([&] {
    parallel_for(x.count * window.out_height, threads, [&, x, window](Index task, Index) {
      const Index image = task / window.out_height, top = task % window.out_height * window.stride - window.top;
      Index at = task * window.out_width * x.channels;
      for (Index out_x = 0; out_x < window.out_width; out_x++) {
        const Index left = out_x * window.stride - window.left;
        // If every value is minus infinity, the gradient goes to the first pixel that is not padding.
        const Index first = std::max<Index>(-top, 0) * window.width + std::max<Index>(-left, 0);
        for (Index c = 0; c < x.channels; c += LANES, at += LANES) {
          Floats best = splat(-__builtin_inff());
          Ints best_tap = int32_t(first) + Ints{};
          for (Index row = top, tap = 0; row < top + window.height; row++) {
            for (Index column = left; column < left + window.width; column++, tap++) {
              Floats values = splat(pad_value);
              if (row >= 0 && row < x.height && column >= 0 && column < x.width) {
                const Value* pixel = x.row(image, row) + column * x.channels;
                values = x.scale ? rounded(x.activated(pixel, c)) : load(pixel + c);
              }
              // As in ATen, the first of equal values wins, and NaN beats any number.
              const auto better = (values > best) | (values != values);
              best = better ? values : best;
              best_tap = better ? int32_t(tap) + Ints{} : best_tap;
            }
          }
          store(result + at, best);
          write(argmax + at, __builtin_convertvector(best_tap, Bytes));
        }
      }
    });
  });
}

// The range of outputs whose windows contain an input pixel, along one axis.
struct CoveringWindows {
  Index begin, end;

  CoveringWindows(Index padded, Index kernel, Index stride, Index outputs)
      : begin(std::max<Index>(padded - kernel + stride, 0) / stride), end(std::min(padded / stride + 1, outputs)) {}
};

EXPORT bool max_pool2d_backward(const Images& grad, const Window& window, const uint8_t* argmax,
                                const GradientEpilogue& epilogue, double* totals, Index threads) {
  return catch_bad_alloc([&] {
    const Images input = epilogue.activation_input;  // Only its shape is read here.
    const Index channels = input.channels;
    const Bands bands(input.count, input.height, input.width, std::min<Index>(input.height * input.width, 1024));
    const ChannelSums sums(bands.count(), channels);
    parallel_for(bands.count(), threads, [&, window, epilogue](Index index, Index) {
      const Band band = bands[index];
      for (Index y = band.row; y < band.row + band.rows; y++) {
        const CoveringWindows rows(y + window.top, window.height, window.stride, window.out_height);
        for (Index x = 0; x < input.width; x++) {
          const CoveringWindows columns(x + window.left, window.width, window.stride, window.out_width);
          for (Index c = 0; c < channels; c += LANES) {
            Floats total = Floats{};
            for (Index row = rows.begin; row < rows.end; row++) {
              for (Index column = columns.begin; column < columns.end; column++) {
                const Index at = ((band.image * window.out_height + row) * window.out_width + column) * channels + c;
                const Index tap =
                    (y + window.top - row * window.stride) * window.width + x + window.left - column * window.stride;
                const Ints chosen = read_bytes(argmax + at);
                total += chosen == int32_t(tap) ? load(grad.data + at) : Floats{};
              }
            }
            epilogue(total, ((band.image * input.height + y) * input.width + x) * channels + c, c,
                     sums[index][c / LANES]);
          }
        }
      }
    });
    sums.add_to(totals);
  });
}
