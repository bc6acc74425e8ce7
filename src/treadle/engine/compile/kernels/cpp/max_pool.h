// Max pooling with any constant padding. `argmax` has one byte per output: the index of the maximum in its window.
#pragma once

#include "epilogue.h"

extern "C" bool max_pool2d(const Images& x, const Window& window, float pad_value, BF16* result, uint8_t* argmax,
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
          __m512 best = _mm512_set1_ps(-__builtin_inff());
          __m128i best_tap = _mm_set1_epi8(first);
          for (Index row = top, tap = 0; row < top + window.height; row++) {
            for (Index column = left; column < left + window.width; column++, tap++) {
              __m512 values = _mm512_set1_ps(pad_value);
              if (row >= 0 && row < x.height && column >= 0 && column < x.width) {
                const BF16* pixel = x.row(image, row) + column * x.channels;
                values = to_float(x.scale ? x.bn_relu(pixel, c) : load(pixel + c));
              }
              // As in ATen, the first of equal values wins, and NaN beats any number.
              const __mmask16 better =
                  _mm512_cmp_ps_mask(values, best, _CMP_GT_OQ) | _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
              best = _mm512_mask_mov_ps(best, better, values);
              best_tap = _mm_mask_set1_epi8(best_tap, better, tap);
            }
          }
          store(result + at, to_bf16(best));
          _mm_storeu_si128((__m128i*)(argmax + at), best_tap);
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

extern "C" bool max_pool2d_backward(const Images& grad, const Window& window, const uint8_t* argmax,
                                    const GradientEpilogue& epilogue, float* totals, Index threads) {
  return catch_bad_alloc([&] {
    const Images input = epilogue.relu_input;  // Only its shape is read here.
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
            __m512 total = _mm512_setzero_ps();
            for (Index row = rows.begin; row < rows.end; row++) {
              for (Index column = columns.begin; column < columns.end; column++) {
                const Index at = ((band.image * window.out_height + row) * window.out_width + column) * channels + c;
                const Index tap =
                    (y + window.top - row * window.stride) * window.width + x + window.left - column * window.stride;
                const __m128i chosen = _mm_loadu_si128((const __m128i*)(argmax + at));
                total = _mm512_mask_add_ps(total, _mm_cmpeq_epi8_mask(chosen, _mm_set1_epi8(tap)), total,
                                           to_float(load(grad.data + at)));
              }
            }
            __m512* band_sums = (__m512*)(sums[index] + c);
            epilogue(total, ((band.image * input.height + y) * input.width + x) * channels + c, c, band_sums[0],
                     band_sums[channels / LANES]);
          }
        }
      }
    });
    std::fill_n(totals, 2 * channels, 0.f);
    sums.add_to(totals);
  });
}
