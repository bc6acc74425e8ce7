// The gradient of a convolution's input.
//
// Input pixels whose coordinates are equal modulo the stride form a "phase", and use the same kernel taps. Each phase
// is a stride-1 convolution of the output's gradient with those taps reversed, so no inserted zeros are multiplied.
#pragma once

#include "direct_conv.h"

// A phase along one axis: its first kernel tap, its number of taps, its padding, and its number of input pixels.
struct Phase {
  Index first, taps, padding, pixels;

  Phase(Index phase, Index size, Index kernel, Index stride, Index pad_before)
      : first((phase + pad_before) % stride),
        taps(ceil_div(kernel - first, stride)),
        padding(taps - 1 - (phase + pad_before) / stride),
        pixels(ceil_div(size - phase, stride)) {}
};

inline void pack_reversed(const float* weights, Index filters, const Window& window, const Phase& ys,
                          const Phase& xs, const Panels& panels, Index threads) {
  const Index channels = panels.outputs, filter = window.height * window.width * channels, width = panels.width();
  parallel_for(panels.rows ? filters / 2 : 0, threads, [&](Index pair, Index) {
    for (Index row = 0; row < ys.taps; row++) {
      for (Index column = 0; column < xs.taps; column++) {
        const Index y = ys.first + (ys.taps - 1 - row) * window.stride;
        const Index x = xs.first + (xs.taps - 1 - column) * window.stride;
        const float* from = weights + 2 * pair * filter + (y * window.width + x) * channels;
        const Index offset = (row * panels.pairs + column * filters / 2 + pair) * width;
        for (Index panel = 0; panel * width < channels; panel++)
          for (Index c = 0; c < width; c += LANES, from += LANES)
            _mm512_store_si512(panels.data[panel] + offset + c,
                               interleave(to_bf16(_mm512_loadu_ps(from)), to_bf16(_mm512_loadu_ps(from + filter))));
      }
    }
  });
}

extern "C" bool conv2d_backward_input(const Images& grad, const Window& window, const float* weights,
                                      const GradientEpilogue& epilogue, float* sums, Index threads) {
  return catch_bad_alloc([&] {
    const Images& input = epilogue.relu_input;  // Only its shape is read here.
    std::fill_n(sums, 2 * input.channels, 0.f);
    for (Index row = 0; row < std::min(window.stride, input.height); row++) {
      for (Index column = 0; column < std::min(window.stride, input.width); column++) {
        const Phase ys(row, input.height, window.height, window.stride, window.top);
        const Phase xs(column, input.width, window.width, window.stride, window.left);
        const Panels panels(input.channels, xs.taps ? ys.taps : 0, xs.taps * grad.channels);
        pack_reversed(weights, grad.channels, window, ys, xs, panels, threads);
        direct_conv(grad, {ys.taps, xs.taps, 1, ys.padding, xs.padding, ys.pixels, xs.pixels}, panels,
                    {input.height, input.width, window.stride, row, column}, epilogue, sums, threads);
      }
    }
  });
}
