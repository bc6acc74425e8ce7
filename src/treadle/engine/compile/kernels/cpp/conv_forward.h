// The forward convolution. It also returns each channel's sum and sum of squares, for a following batch norm.
#pragma once

#include "direct_conv.h"

// `weights` is [output][row][run], and is transposed so that the output channels are innermost.
inline void pack_forward(const float* weights, Index run, const Panels& panels, Index threads) {
  parallel_for(panels.outputs / LANES, threads, [&](Index task, Index) {
    for (Index row = 0; row < panels.rows; row++) {
      for (Index at = 0; at < run; at += 2 * LANES) {
        __m512i square[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
          const float* from = weights + ((task * LANES + i) * panels.rows + row) * run + at;
          square[i] = (__m512i)_mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(first_lanes(run - at - LANES), from + LANES),
                                                   _mm512_maskz_loadu_ps(first_lanes(run - at), from));
        }
        transpose(square);
        Pair* to = panels.at(task * LANES, row, at / 2);
        const Index valid = std::min(LANES, panels.pairs - at / 2), width = panels.width();
        for (Index i = 0; i < valid; i++) _mm512_store_si512(to + i * width, square[i]);
      }
    }
  });
}

extern "C" bool conv2d(const Images& x, const Window& window, const float* weights, const float* bias, Index outputs,
                       BF16* result, float* sums, Index threads) {
  return catch_bad_alloc([&] {
    const Index run = window.width * x.channels;
    const Panels panels(outputs, window.height, run);
    pack_forward(weights, run, panels, threads);
    std::fill_n(sums, 2 * outputs, 0.f);
    direct_conv(x, window, panels, {window.out_height, window.out_width, 1, 0, 0}, ForwardEpilogue{result, bias}, sums,
                threads);
  });
}
