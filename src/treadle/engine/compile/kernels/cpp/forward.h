// The convolution, with the sums that a batch norm after it needs.
#pragma once

#include "sweep.h"

// `weights` is [output][row][run], and the panels want the outputs innermost.
inline void pack_forward(const float* weights, Index run, const Panels& panels, Index threads) {
  share(panels.outputs / LANES, threads, [&](Index task, Index) {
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
        const Index real = std::min(LANES, panels.pairs - at / 2), width = panels.width();
        for (Index i = 0; i < real; i++) _mm512_store_si512(to + i * width, square[i]);
      }
    }
  });
}

extern "C" bool convolve(const Images& x, const Window& window, const float* weights, const float* bias, Index outputs,
                         Half* result, float* sums, Index threads) {
  return attempt([&] {
    const Index run = window.width * x.channels;
    const Panels panels(outputs, window.height, run);
    pack_forward(weights, run, panels, threads);
    std::fill_n(sums, 2 * outputs, 0.f);
    sweep(x, window, panels, {window.down, window.across, 1, 0, 0}, FinishForward{result, bias}, sums, threads);
  });
}
