// The forward convolution. It also returns each channel's sum and sum of squares, for a following batch norm.
#pragma once

#include "direct_conv.h"

// Filters are read as [output][row][run], and transposed so that the output channels are innermost.
inline void pack_forward(const FilterReader& filters, Index run, const Panels& panels, Index threads) {
  parallel_for(panels.outputs / LANES, threads, [&](Index task, Index thread) {
    const float* weights = filters(task * LANES, thread);
    for (Index row = 0; row < panels.rows; row++) {
      for (Index at = 0; at < run; at += PACK * LANES) {
        Units square[LANES];
        for (int i = 0; i < LANES; i++) square[i] = pack_first(weights + (i * panels.rows + row) * run + at, run - at);
        transpose(square);
        Unit* to = panels.at(task * LANES, row, at / PACK);
        const Index valid = std::min(LANES, panels.units - at / PACK), width = panels.width();
        for (Index i = 0; i < valid; i++) write(to + i * width, square[i]);
      }
    }
  });
}

EXPORT bool conv2d(const Images& x, const Window& window, const float* weights, const float* bias, Index outputs,
                   Value* result, double* sums, Index threads) {
  return catch_bad_alloc([&] {
    const Index run = window.width * x.channels;
    const Panels panels(outputs, window.height, run);
    pack_forward({weights, window, x.channels, LANES, threads}, run, panels, threads);
    direct_conv(x, window, panels, {window.out_height, window.out_width, 1, 0, 0}, ForwardEpilogue{result, bias}, sums,
                threads);
  });
}
