// Max pooling over padding of any one value. One byte for each value records which pixel of the window it came from.
#pragma once

#include "finish.h"

extern "C" bool max_pool(const Images& x, const Window& window, float padding, Half* result, uint8_t* choices,
                         Index threads) {
  return attempt([&] {
    share(x.count * window.down, threads, [&, x, window](Index task, Index) {
      const Index image = task / window.down, top = task % window.down * window.stride - window.top;
      Index at = task * window.across * x.channels;
      for (Index place = 0; place < window.across; place++) {
        const Index left = place * window.stride - window.left;
        // Where nothing beats minus infinity, the gradient goes to the first pixel that is not padding.
        const Index first = std::max<Index>(-top, 0) * window.width + std::max<Index>(-left, 0);
        for (Index c = 0; c < x.channels; c += LANES, at += LANES) {
          __m512 best = _mm512_set1_ps(-__builtin_inff());
          __m128i choice = _mm_set1_epi8(first);
          for (Index row = top, tap = 0; row < top + window.height; row++) {
            for (Index column = left; column < left + window.width; column++, tap++) {
              __m512 values = _mm512_set1_ps(padding);
              if (row >= 0 && row < x.height && column >= 0 && column < x.width) {
                const Half* pixel = x.row(image, row) + column * x.channels;
                values = widen(x.gain ? x.activated(pixel, c) : load(pixel + c));
              }
              // As in ATen, the first of equals wins, and so does NaN.
              const __mmask16 better =
                  _mm512_cmp_ps_mask(values, best, _CMP_GT_OQ) | _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
              best = _mm512_mask_mov_ps(best, better, values);
              choice = _mm_mask_set1_epi8(choice, better, tap);
            }
          }
          store(result + at, narrow(best));
          _mm_storeu_si128((__m128i*)(choices + at), choice);
        }
      }
    });
  });
}

// The places of the window that cover a pixel, along one axis.
struct Cover {
  Index begin, end;

  Cover(Index padded, Index extent, Index stride, Index places)
      : begin(std::max<Index>(padded - extent + stride, 0) / stride), end(std::min(padded / stride + 1, places)) {}
};

extern "C" bool unpool(const Images& incoming, const Window& window, const uint8_t* choices,
                       const FinishGradient& finish, float* totals, Index threads) {
  return attempt([&] {
    const Images gate = finish.gate;
    const Index channels = gate.channels;
    const Bands bands(gate.count, gate.height, gate.width, std::min<Index>(gate.height * gate.width, 1024));
    const Sums sums(bands.count(), channels);
    share(bands.count(), threads, [&, window, finish](Index index, Index) {
      const Band band = bands[index];
      for (Index y = band.row; y < band.row + band.rows; y++) {
        const Cover down(y + window.top, window.height, window.stride, window.down);
        for (Index x = 0; x < gate.width; x++) {
          const Cover across(x + window.left, window.width, window.stride, window.across);
          for (Index c = 0; c < channels; c += LANES) {
            __m512 total = _mm512_setzero_ps();
            for (Index row = down.begin; row < down.end; row++) {
              for (Index column = across.begin; column < across.end; column++) {
                const Index at = ((band.image * window.down + row) * window.across + column) * channels + c;
                const Index tap =
                    (y + window.top - row * window.stride) * window.width + x + window.left - column * window.stride;
                const __m128i chosen = _mm_loadu_si128((const __m128i*)(choices + at));
                total = _mm512_mask_add_ps(total, _mm_cmpeq_epi8_mask(chosen, _mm_set1_epi8(tap)), total,
                                           widen(load(incoming.data + at)));
              }
            }
            __m512* own = (__m512*)(sums[index] + c);
            finish(total, ((band.image * gate.height + y) * gate.width + x) * channels + c, c, own[0],
                   own[channels / LANES]);
          }
        }
      }
    });
    std::fill_n(totals, 2 * channels, 0.f);
    sums.add_to(totals);
  });
}
