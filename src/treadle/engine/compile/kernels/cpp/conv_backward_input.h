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

  Index last(Index stride) const { return first + (taps - 1) * stride; }
};

inline void pack_reversed(const float* weights, Index filters, const Window& window, const Phase& ys, const Phase& xs,
                          const Panels& panels, Index threads) {
  const Index channels = panels.outputs, filter = window.height * window.width * channels, width = panels.width();
  const FilterReader reader(weights, window, channels, PACK, threads);
  parallel_for(panels.rows ? filters / PACK : 0, threads, [&](Index unit, Index thread) {
    const float* own = reader(PACK * unit, thread);
    for (Index row = 0; row < ys.taps; row++) {
      for (Index column = 0; column < xs.taps; column++) {
        const Index y = ys.last(window.stride) - row * window.stride;
        const Index x = xs.last(window.stride) - column * window.stride;
        const float* from = own + (y * window.width + x) * channels;
        const Index offset = (row * panels.units + column * filters / PACK + unit) * width;
        for (Index panel = 0; panel * width < channels; panel++) {
          for (Index c = 0; c < width; c += LANES, from += LANES) {
            Values parts[PACK];
            for (Index part = 0; part < PACK; part++) parts[part] = to_values(read<Floats>(from + part * filter));
            write(panels.data[panel] + offset + c, interleave(parts));
          }
        }
      }
    }
  });
}

// pack(phase along y, phase along x) returns the reversed filters of that phase.
template <class Pack>
bool conv_by_phases(const Images& grad, const Window& window, const GradientEpilogue& epilogue, double* sums,
                    Index threads, Pack pack) {
  return catch_bad_alloc([&] {
    const Images& input = epilogue.activation_input;  // Only its shape is read here.
    for (Index row = 0; row < std::min(window.stride, input.height); row++) {
      for (Index column = 0; column < std::min(window.stride, input.width); column++) {
        const Phase ys(row, input.height, window.height, window.stride, window.top);
        const Phase xs(column, input.width, window.width, window.stride, window.left);
        direct_conv(grad, {ys.taps, xs.taps, 1, ys.padding, xs.padding, ys.pixels, xs.pixels}, pack(ys, xs),
                    {input.height, input.width, window.stride, row, column}, epilogue, sums, threads);
      }
    }
  });
}

EXPORT bool conv2d_backward_input(const Images& grad, const Window& window, const float* weights,
                                  const GradientEpilogue& epilogue, double* sums, Index threads) {
  return conv_by_phases(grad, window, epilogue, sums, threads, [&](const Phase& ys, const Phase& xs) {
    Panels panels(epilogue.activation_input.channels, xs.taps ? ys.taps : 0, xs.taps * grad.channels);
    pack_reversed(weights, grad.channels, window, ys, xs, panels, threads);
    return panels;
  });
}
