// The gradient of a convolution's input.
//
// Pixels whose coordinates agree modulo the stride meet the same weights. Each such phase is a convolution of the
// incoming gradient with those weights reversed, so no zero is ever multiplied.
#pragma once

#include "sweep.h"

// Along one axis: the first of a phase's weights and their number, the padding, and the number of its pixels.
struct Phase {
  Index first, taps, padding, places;

  Phase(Index phase, Index size, Index extent, Index stride, Index before)
      : first((phase + before) % stride),
        taps(ceil_div(extent - first, stride)),
        padding(taps - 1 - (phase + before) / stride),
        places(ceil_div(size - phase, stride)) {}
};

inline void pack_reversed(const float* weights, Index filters, const Window& window, const Phase& down,
                          const Phase& across, const Panels& panels, Index threads) {
  const Index channels = panels.outputs, filter = window.height * window.width * channels, width = panels.width();
  share(panels.rows ? filters / 2 : 0, threads, [&](Index pair, Index) {
    for (Index row = 0; row < down.taps; row++) {
      for (Index column = 0; column < across.taps; column++) {
        const Index y = down.first + (down.taps - 1 - row) * window.stride;
        const Index x = across.first + (across.taps - 1 - column) * window.stride;
        const float* from = weights + 2 * pair * filter + (y * window.width + x) * channels;
        const Index place = (row * panels.pairs + column * filters / 2 + pair) * width;
        for (Index panel = 0; panel * width < channels; panel++)
          for (Index c = 0; c < width; c += LANES, from += LANES)
            _mm512_store_si512(panels.data[panel] + place + c,
                               interleave(narrow(_mm512_loadu_ps(from)), narrow(_mm512_loadu_ps(from + filter))));
      }
    }
  });
}

extern "C" bool to_input(const Images& incoming, const Window& window, const float* weights,
                         const FinishGradient& finish, float* sums, Index threads) {
  return attempt([&] {
    const Images& gate = finish.gate;
    std::fill_n(sums, 2 * gate.channels, 0.f);
    for (Index row = 0; row < std::min(window.stride, gate.height); row++) {
      for (Index column = 0; column < std::min(window.stride, gate.width); column++) {
        const Phase down(row, gate.height, window.height, window.stride, window.top);
        const Phase across(column, gate.width, window.width, window.stride, window.left);
        const Panels panels(gate.channels, across.taps ? down.taps : 0, across.taps * incoming.channels);
        pack_reversed(weights, incoming.channels, window, down, across, panels, threads);
        sweep(incoming, {down.taps, across.taps, 1, down.padding, across.padding, down.places, across.places}, panels,
              {gate.height, gate.width, window.stride, row, column}, finish, sums, threads);
      }
    }
  });
}
