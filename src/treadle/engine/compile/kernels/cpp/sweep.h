// A direct convolution with packed weights, which both the forward pass and the input's gradient come down to.
//
// A band of the input is padded into the cache. A tile of pixels by a panel of output channels is then summed in
// registers. One row of the window is contiguous in a channels-last image, so it is one run of the inner loop.
#pragma once

#include <array>

#include "finish.h"

// Weights as [panel][row of the window][pair along that row][output channel in the panel].
struct Panels {
  Index outputs, rows, pairs, vectors;
  Scratch<Pair> data;

  Panels(Index outputs, Index rows, Index run)
      : outputs(outputs),
        rows(rows),
        pairs(ceil_div(run, 2)),
        vectors(outputs % 64 == 0 ? 4 : outputs % 48 == 0 ? 3 : outputs % 32 == 0 ? 2 : 1),
        data(count(), rows * pairs * width()) {}

  Index width() const { return vectors * LANES; }
  Index count() const { return outputs / width(); }
  Pair* at(Index output, Index row, Index pair) const {
    return data[output / width()] + (row * pairs + pair) * width() + output % width();
  }
};

// Where the window's places go: every `step`th pixel of images of this size, from (`row`, `column`).
struct Placement {
  Index height, width, step, row, column;
};

// A band's pixels: the index of each in the padded band and in the output, and the rows of the window that it needs.
struct Pixels {
  Index *starts, *places;
  Range* touching;
  Index count;
};

template <int PIXELS, int VECTORS, class Finish>
__attribute__((noinline)) void sweep_panel(const Half* band, Index pitch, const Pixels pixels, const Panels& panels,
                                           Index panel, Ahead& ahead, float* sums, const Finish finish) {
  const Index first = panel * VECTORS * LANES, pairs = panels.pairs;
  for (Index pixel = 0; pixel < pixels.count; pixel += PIXELS) {
    const Index real = std::min<Index>(PIXELS, pixels.count - pixel), *places = pixels.places + pixel;
    const Range rows{pixels.touching[pixel + real - 1].begin, std::min(pixels.touching[pixel].end, panels.rows)};
    const Pair* weights = panels.data[panel] + rows.begin * pairs * VECTORS * LANES;
    Ahead::Stream stream = ahead.take((rows.end - rows.begin) * pairs);
    const Half* inputs[PIXELS];
    __m512 tile[PIXELS][VECTORS];
    UNROLLED for (int p = 0; p < PIXELS; p++) {
      inputs[p] = band + pixels.starts[pixel + p];
      UNROLLED for (int v = 0; v < VECTORS; v++) tile[p][v] = _mm512_setzero_ps();
    }

    const Index* expected = places;
    for (Index row = rows.begin; row < rows.end; row++) {
      for (Index at = row * pitch, end = at + 2 * pairs; at < end; at += 2, weights += VECTORS * LANES) {
        __m512i filters[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) filters[v] = _mm512_load_si512(weights + v * LANES);
        fetch(stream);
        // A wide panel's memory is too scattered for the processor to foresee. Asking for it all at once would stall.
        if (VECTORS > 1 && at % 8 == 0 && expected < places + real) {
          UNROLLED for (int v = 0; v < VECTORS; v += 2) finish.expect(*expected + first + v * LANES);
          expected++;
        }
        UNROLLED for (int p = 0; p < PIXELS; p++) {
          const __m512i pair = repeat_pair(inputs[p] + at);
          UNROLLED for (int v = 0; v < VECTORS; v++) tile[p][v] = dot(tile[p][v], filters[v], pair);
        }
      }
    }

    UNROLLED for (int v = 0; v < VECTORS; v++) {
      const Index channel = first + v * LANES;
      // A tile is summed apart, since the variance magnifies the rounding of a long running sum.
      __m512 a = _mm512_setzero_ps(), b = a;
      UNROLLED for (int p = 0; p < PIXELS; p++)
        if (p < real) finish(tile[p][v], places[p] + channel, channel, a, b);
      _mm512_store_ps(sums + channel, a + _mm512_load_ps(sums + channel));
      _mm512_store_ps(sums + panels.outputs + channel, b + _mm512_load_ps(sums + panels.outputs + channel));
    }
  }
}

// Calls finish(vector, index in the output, channel, sum, sum) on the whole result, and adds its sums to `totals`.
template <class Finish>
void sweep(const Images& images, const Window& window, const Panels& panels, const Placement& placement,
           const Finish& finish, float* totals, Index threads) {
  constexpr Index MOST_PIXELS = 8, BAND_VALUES = 1 << 16;
  const Rows rows(images, window);
  // A band should stay in the second-level cache, yet be long enough to repay fetching the weights.
  const Index wanted = std::clamp<Index>(BAND_VALUES / (images.channels + panels.outputs), 200, 1024);
  const Bands bands(images.count, window.down, window.across, wanted);
  const Index pitch = rows.width() * images.channels, tile_pixels = panels.vectors == 4 ? 6 : MOST_PIXELS;
  const Index most = bands.most_images() * bands.most_rows() * window.across + MOST_PIXELS;
  const Scratch<Half> padded(threads, bands.most_images() * rows.under(bands.most_rows()) * pitch + 1);
  const Scratch<Index> starts(threads, most), places(threads, most);
  const Scratch<Range> touching(threads, most);
  const Sums sums(bands.count(), panels.outputs);
  struct alignas(LINE) Held {
    Index band = -1;
    Ahead ahead;
  };
  std::vector<Held> held(threads);

  share(bands.count() * panels.count(), threads, [&](Index task, Index thread) {
    const Index index = task / panels.count();
    const Band band = bands[index];
    const Index count = band.images * band.rows * window.across, height = rows.under(band.rows);
    const Pixels pixels{starts[thread], places[thread], touching[thread], count};
    Ahead& ahead = held[thread].ahead;
    if (held[thread].band != index) {
      held[thread] = {index, {}};
      for (Index image = 0; image < band.images; image++)
        for (Index y = 0; y < height && panels.rows; y++)
          rows.copy(band.image + image, band, y, padded[thread] + (image * height + y) * pitch);
      // With the images' top rows together, and their bottom ones, whole tiles can skip the padding there.
      for (Index y = 0, pixel = 0; y < band.rows; y++) {
        const Range touched = rows.touching(band.row + y);
        for (Index image = 0; image < band.images; image++) {
          const Index row = (band.image + image) * placement.height + (band.row + y) * placement.step + placement.row;
          const Index start = (image * height + y * rows.stride()) * pitch, step = rows.stride() * images.channels;
          for (Index x = 0; x < window.across; x++, pixel++) {
            pixels.touching[pixel] = touched;
            pixels.starts[pixel] = start + x * step;
            pixels.places[pixel] = (row * placement.width + x * placement.step + placement.column) * panels.outputs;
          }
        }
      }
      // A run of odd length reads one value more, against a weight of zero, so an infinite input makes NaN one pixel
      // beyond its windows. A short tile repeats the first pixel.
      padded[thread][band.images * height * pitch] = 0;
      std::fill_n(pixels.starts + count, MOST_PIXELS, 0);
      if (index + 1 < bands.count()) rows.expect(bands[index + 1], ahead);
      ahead.spread_over(panels.count() * ceil_div(count, tile_pixels) * panels.rows * panels.pairs);
    }
    constexpr std::array kernels{sweep_panel<8, 1, Finish>, sweep_panel<8, 2, Finish>, sweep_panel<8, 3, Finish>,
                                 sweep_panel<6, 4, Finish>};
    kernels[panels.vectors - 1](padded[thread], pitch, pixels, panels, task % panels.count(), ahead,
                                sums[index], finish);
  });
  sums.add_to(totals);
}
