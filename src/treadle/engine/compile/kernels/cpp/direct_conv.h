// A direct convolution with packed weights, used by both the forward pass and the input's gradient.
//
// A band of the input is copied, with padding, to a buffer that fits the cache. A tile of pixels by a panel (16 to 64
// output channels) is then summed in registers. In a channels-last image a row of the window is one contiguous "run".
#pragma once

#include <array>

#include "epilogue.h"

// Packed weights: [panel][row of the window][pair along that row][output channel in the panel].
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

// Where the results are written: to every `step`th pixel of images of this size, starting at (`row`, `column`).
struct OutputGrid {
  Index height, width, step, row, column;
};

// For each output pixel of a band: its offsets in the padded input and the output, and its window's non-padding rows.
struct Pixels {
  Index *in_offsets, *out_offsets;
  Range* valid_rows;
  Index count;
};

template <int PIXELS, int VECTORS, class Epilogue>
__attribute__((noinline)) void conv_panel(const BF16* band, Index pitch, const Pixels pixels, const Panels& panels,
                                          Index panel, Prefetcher& prefetcher, float* sums, const Epilogue epilogue) {
  const Index first = panel * VECTORS * LANES, pairs = panels.pairs;
  for (Index pixel = 0; pixel < pixels.count; pixel += PIXELS) {
    const Index valid = std::min<Index>(PIXELS, pixels.count - pixel), *out_offsets = pixels.out_offsets + pixel;
    const Range rows{pixels.valid_rows[pixel + valid - 1].begin, std::min(pixels.valid_rows[pixel].end, panels.rows)};
    const Pair* weights = panels.data[panel] + rows.begin * pairs * VECTORS * LANES;
    Prefetcher::Stream stream = prefetcher.take((rows.end - rows.begin) * pairs);
    const BF16* inputs[PIXELS];
    __m512 tile[PIXELS][VECTORS];
    UNROLLED for (int p = 0; p < PIXELS; p++) {
      inputs[p] = band + pixels.in_offsets[pixel + p];
      UNROLLED for (int v = 0; v < VECTORS; v++) tile[p][v] = _mm512_setzero_ps();
    }

    const Index* next_prefetch = out_offsets;
    for (Index row = rows.begin; row < rows.end; row++) {
      for (Index at = row * pitch, end = at + 2 * pairs; at < end; at += 2, weights += VECTORS * LANES) {
        __m512i filters[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) filters[v] = _mm512_load_si512(weights + v * LANES);
        prefetch_next(stream);
        // The hardware prefetcher misses a wide panel's scattered outputs. Prefetching all of them at once would stall.
        if (VECTORS > 1 && at % 8 == 0 && next_prefetch < out_offsets + valid) {
          UNROLLED for (int v = 0; v < VECTORS; v += 2) epilogue.prefetch(*next_prefetch + first + v * LANES);
          next_prefetch++;
        }
        UNROLLED for (int p = 0; p < PIXELS; p++) {
          const __m512i pair = broadcast_pair(inputs[p] + at);
          UNROLLED for (int v = 0; v < VECTORS; v++) tile[p][v] = dot(tile[p][v], filters[v], pair);
        }
      }
    }

    UNROLLED for (int v = 0; v < VECTORS; v++) {
      const Index channel = first + v * LANES;
      // Each tile is summed separately, since the variance magnifies the rounding error of a long running sum.
      __m512 a = _mm512_setzero_ps(), b = a;
      UNROLLED for (int p = 0; p < PIXELS; p++)
        if (p < valid) epilogue(tile[p][v], out_offsets[p] + channel, channel, a, b);
      _mm512_store_ps(sums + channel, a + _mm512_load_ps(sums + channel));
      _mm512_store_ps(sums + panels.outputs + channel, b + _mm512_load_ps(sums + panels.outputs + channel));
    }
  }
}

// Convolves `images`, passes each vector of results to `epilogue`, and adds the epilogue's two sums to `totals`.
template <class Epilogue>
void direct_conv(const Images& images, const Window& window, const Panels& panels, const OutputGrid& grid,
                 const Epilogue& epilogue, float* totals, Index threads) {
  constexpr Index MAX_TILE = 8, BAND_VALUES = 1 << 16;
  const PaddedRows rows(images, window);
  // A band should fit the L2 cache, yet be large enough to amortise loading the weights.
  const Index target = std::clamp<Index>(BAND_VALUES / (images.channels + panels.outputs), 200, 1024);
  const Bands bands(images.count, window.out_height, window.out_width, target);
  const Index pitch = rows.width() * images.channels, tile_pixels = panels.vectors == 4 ? 6 : MAX_TILE;
  const Index max_pixels = bands.max_images() * bands.max_rows() * window.out_width + MAX_TILE;
  const Scratch<BF16> padded(threads, bands.max_images() * rows.input_rows(bands.max_rows()) * pitch + 1);
  const Scratch<Index> in_offsets(threads, max_pixels), out_offsets(threads, max_pixels);
  const Scratch<Range> valid_rows(threads, max_pixels);
  const ChannelSums sums(bands.count(), panels.outputs);
  struct alignas(LINE) ThreadState {
    Index band = -1;
    Prefetcher prefetcher;
  };
  std::vector<ThreadState> state(threads);

  parallel_for(bands.count() * panels.count(), threads, [&](Index task, Index thread) {
    const Index index = task / panels.count();
    const Band band = bands[index];
    const Index count = band.images * band.rows * window.out_width, height = rows.input_rows(band.rows);
    const Pixels pixels{in_offsets[thread], out_offsets[thread], valid_rows[thread], count};
    Prefetcher& prefetcher = state[thread].prefetcher;
    if (state[thread].band != index) {
      state[thread] = {index, {}};
      for (Index image = 0; image < band.images; image++)
        for (Index y = 0; y < height && panels.rows; y++)
          rows.copy(band.image + image, band, y, padded[thread] + (image * height + y) * pitch);
      // Pixels are ordered by row before image, so that whole tiles can skip the top or bottom padding.
      for (Index y = 0, pixel = 0; y < band.rows; y++) {
        const Range valid = rows.valid_rows(band.row + y);
        for (Index image = 0; image < band.images; image++) {
          const Index row = (band.image + image) * grid.height + (band.row + y) * grid.step + grid.row;
          const Index start = (image * height + y * rows.stride()) * pitch, step = rows.stride() * images.channels;
          for (Index x = 0; x < window.out_width; x++, pixel++) {
            pixels.valid_rows[pixel] = valid;
            pixels.in_offsets[pixel] = start + x * step;
            pixels.out_offsets[pixel] = (row * grid.width + x * grid.step + grid.column) * panels.outputs;
          }
        }
      }
      // A run of odd length reads one extra value, times a zero weight, so an infinite input also gives NaN one pixel
      // beyond its windows. An incomplete tile is filled up with the first pixel.
      padded[thread][band.images * height * pitch] = 0;
      std::fill_n(pixels.in_offsets + count, MAX_TILE, 0);
      if (index + 1 < bands.count()) rows.prefetch(bands[index + 1], prefetcher);
      prefetcher.spread_over(panels.count() * ceil_div(count, tile_pixels) * panels.rows * panels.pairs);
    }
    constexpr std::array kernels{conv_panel<8, 1, Epilogue>, conv_panel<8, 2, Epilogue>, conv_panel<8, 3, Epilogue>,
                                 conv_panel<6, 4, Epilogue>};
    kernels[panels.vectors - 1](padded[thread], pitch, pixels, panels, task % panels.count(), prefetcher,
                                sums[index], epilogue);
  });
  sums.add_to(totals);
}
