// A direct convolution with packed weights, used by both the forward pass and the input's gradient.
//
// A band of the input is copied, with padding, to a buffer that fits the cache. A tile of pixels by a panel (up to four
// vectors of output channels) is then summed in registers. In a channels-last image a row of the window is one
// contiguous "run".
#pragma once

#include "amx.h"
#include "epilogue.h"

constexpr Index MAX_TILE = 8, BAND_BYTES = 1 << 17;

// Where the results are written: to every `step`th pixel of images of this size, starting at (`row`, `column`).
struct OutputGrid {
  Index height, width, step, row, column;
};

// For each output pixel of a band: its offsets in the padded input and the output, and its window's non-padding rows.
struct Pixels {
  Index *in_offsets, *out_offsets;
  Range* valid_rows;
  Index count, in_step;  // The second is the distance between the inputs of two neighbours.

  // Returns the rows of the window, of `rows` in all, that are not padding for some pixel of a tile.
  Range rows_of(Index pixel, Index tile, Index rows) const {
    return {valid_rows[pixel + tile - 1].begin, std::min(valid_rows[pixel].end, rows)};
  }
};

// Reads `count` filters at a time as [row][column][input]. Converting them here saves a copy of all the weights.
class FilterReader {
 public:
  FilterReader(const float* weights, const Window& window, Index inputs, Index count, Index threads)
      : weights_(weights),
        inputs_(inputs),
        taps_(window.height * window.width),
        count_(count),
        converts_(window.taps_last),
        buffers_(threads, converts_ ? count * inputs * taps_ : 0) {}

  const float* operator()(Index first, Index thread) const {
    const Index inputs = inputs_, taps = taps_, size = inputs * taps;
    const float* from = weights_ + first * size;
    if (!converts_) return from;
    for (float* to = buffers_[thread]; to < buffers_[thread] + count_ * size; to += size, from += size) {
      Index c = 0;
      for (; taps <= LANES && c + LANES <= inputs && (c + LANES - 1) * taps + LANES <= size; c += LANES) {
        Floats square[LANES];
        UNROLLED for (Index i = 0; i < LANES; i++) {
          square[i] = read<Floats>(from + (c + i) * taps);
          __builtin_prefetch(from + (c + i) * taps + 1024);
        }
        transpose(square);
        UNROLLED for (Index tap = 0; tap < LANES; tap++) if (tap < taps) write(to + tap * inputs + c, square[tap]);
      }
      for (; c < inputs; c++)
        for (Index tap = 0; tap < taps; tap++) to[tap * inputs + c] = from[c * taps + tap];
    }
    return buffers_[thread];
  }

 private:
  const float* weights_;
  Index inputs_, taps_, count_;
  bool converts_;
  Scratch<float> buffers_;
};

// Packed weights: [panel][row of the window][unit along that row][output channel in the panel].
struct Panels {
  Index outputs, rows, units, vectors;
  Scratch<Unit> data;

  static constexpr bool ON_TILES = AMX;

  Panels(Index outputs, Index rows, Index run)
      : outputs(outputs),
        rows(rows),
        units(ceil_div(run, PACK)),
        vectors(AMX ? 2 - outputs / LANES % 2 : tile_vectors(outputs)),
        data(count(), rows * units * width()) {}

  Index width() const { return vectors * LANES; }
  Index count() const { return outputs / width(); }
  Index steps(Index pixels) const {
    if (AMX) return count() * ceil_div(pixels, 2 * LANES) * rows * units / tile_depth(units) * TileProduct::PREFETCHES;
    return count() * ceil_div(pixels, tile_rows(vectors)) * rows * units;
  }

  // A band should fit the L2 cache, yet be large enough to amortise loading the weights.
  Index band_pixels(Index inputs, Index) const {
    return std::clamp<Index>(BAND_BYTES / sizeof(Value) / (inputs + outputs), 200, 1024);
  }

  Unit* at(Index output, Index row, Index unit) const {
    return data[output / width()] + (row * units + unit) * width() + output % width();
  }

  template <class Epilogue>
  void run(const Value* band, Index pitch, const Pixels& pixels, Index panel, Prefetcher& prefetcher, Sums* sums,
           const Epilogue& epilogue) const;
};

template <int VECTORS, class Epilogue>
__attribute__((noinline)) void conv_panel(const Value* band, Index pitch, const Pixels pixels, const Panels& panels,
                                          Index panel, Prefetcher& prefetcher, Sums* sums, const Epilogue epilogue) {
  constexpr int PIXELS = tile_rows(VECTORS);
  const Index first = panel * VECTORS * LANES, units = panels.units;
  for (Index pixel = 0; pixel < pixels.count; pixel += PIXELS) {
    const Index valid = std::min<Index>(PIXELS, pixels.count - pixel), *out_offsets = pixels.out_offsets + pixel;
    const Range rows = pixels.rows_of(pixel, valid, panels.rows);
    const Unit* weights = panels.data[panel] + rows.begin * units * VECTORS * LANES;
    Prefetcher::Stream stream = prefetcher.take((rows.end - rows.begin) * units);
    const Value* inputs[PIXELS];
    Floats tile[PIXELS][VECTORS];
    UNROLLED for (int p = 0; p < PIXELS; p++) {
      inputs[p] = band + pixels.in_offsets[pixel + p];
      UNROLLED for (int v = 0; v < VECTORS; v++) tile[p][v] = Floats{};
    }

    const Index* next_prefetch = out_offsets;
    for (Index row = rows.begin; row < rows.end; row++) {
      for (Index at = row * pitch, end = at + PACK * units; at < end; at += PACK, weights += VECTORS * LANES) {
        Units filters[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) filters[v] = read<Units>(weights + v * LANES);
        prefetch_next(stream);
        // The hardware prefetcher misses a wide panel's scattered outputs. Prefetching all of them at once would stall.
        if (VECTORS > 1 && at % (4 * PACK) == 0 && next_prefetch < out_offsets + valid) {
          UNROLLED for (int v = 0; v < VECTORS; v += LINE / sizeof(Values))
              epilogue.prefetch(*next_prefetch + first + v * LANES);
          next_prefetch++;
        }
        UNROLLED for (int p = 0; p < PIXELS; p++) {
          const Units unit = broadcast(inputs[p] + at);
          UNROLLED for (int v = 0; v < VECTORS; v++) tile[p][v] = dot(tile[p][v], filters[v], unit);
        }
      }
    }

    // The epilogue is too long to unroll for a whole tile, so the tile leaves the registers here.
    Floats results[VECTORS][PIXELS];
    UNROLLED for (int p = 0; p < PIXELS; p++) UNROLLED for (int v = 0; v < VECTORS; v++) results[v][p] = tile[p][v];
    for (Index v = 0, channel = first; v < VECTORS; v++, channel += LANES) {
      Sums of_tile = epilogue.open(sums[channel / LANES], results[v][0], channel);
      UNROLLED for (int p = 0; p < PIXELS; p++) if (p < valid)
          epilogue(results[v][p], out_offsets[p] + channel, channel, of_tile);
      close(of_tile, sums[channel / LANES]);
    }
  }
}

template <int VECTORS, class Epilogue>
__attribute__((noinline)) void conv_panel_on_tiles(const Value* band, Index pitch, const Pixels pixels,
                                                   const Panels& panels, Index panel, Prefetcher& prefetcher,
                                                   Sums* sums, const Epilogue epilogue) {
  const Index first = panel * VECTORS * LANES, units = panels.units, depth = tile_depth(units);
  TileProduct product(depth);
  TileProduct::Result results;
  for (Index pixel = 0; pixel < pixels.count;) {
    const PixelTile upper(pixels.in_offsets, pixel, pixels.count, pixels.in_step);
    const PixelTile lower(pixels.in_offsets, upper.end, pixels.count, pixels.in_step);
    pixel = lower.end;
    Prefetcher::Stream stream = prefetcher.take(panels.rows * units / depth * TileProduct::PREFETCHES);
    const Unit* weights = panels.data[panel];
    product.start(lower.size(), VECTORS == 2);
    for (Index row = 0; row < panels.rows; row++)
      for (Index at = row * pitch, end = at + PACK * units; at < end;
           at += PACK * depth, weights += depth * VECTORS * LANES)
        product.add(band + upper.start + at, band + lower.start + at, pixels.in_step * sizeof(Value), weights,
                    VECTORS * LINE, stream);
    product.finish(results);

    for (Index half = 0; half < (lower.size() ? 2 : 1); half++) {
      const PixelTile& tile = half ? lower : upper;
      Sums of_tile[VECTORS];
      UNROLLED for (Index v = 0; v < VECTORS; v++) of_tile[v] =
          epilogue.open(sums[first / LANES + v], results[half][0][v], first + v * LANES);
      for (Index p = tile.first; p < tile.end; p++) {
        // The hardware prefetcher misses a panel's scattered outputs. After its last pixel come the next panel's first.
        const Index ahead = p + 2 * LANES;
        epilogue.prefetch(first + (ahead < pixels.count
                                       ? pixels.out_offsets[ahead]
                                       : pixels.out_offsets[std::min(ahead - pixels.count, p)] + VECTORS * LANES));
        const Index at = pixels.out_offsets[p] + first;
        const Floats* values = results[half][tile.rows[p - tile.first]];
        UNROLLED for (Index v = 0; v < VECTORS; v++) epilogue(values[v], at + v * LANES, first + v * LANES, of_tile[v]);
      }
      UNROLLED for (Index v = 0; v < VECTORS; v++) close(of_tile[v], sums[first / LANES + v]);
    }
  }
}

template <class Epilogue>
void Panels::run(const Value* band, Index pitch, const Pixels& pixels, Index panel, Prefetcher& prefetcher, Sums* sums,
                 const Epilogue& epilogue) const {
  if constexpr (AMX) {
    constexpr std::array kernels{conv_panel_on_tiles<1, Epilogue>, conv_panel_on_tiles<2, Epilogue>};
    kernels[vectors - 1](band, pitch, pixels, *this, panel, prefetcher, sums, epilogue);
  } else {
    constexpr std::array kernels{conv_panel<1, Epilogue>, conv_panel<2, Epilogue>, conv_panel<3, Epilogue>,
                                 conv_panel<MAX_VECTORS, Epilogue>};
    kernels[vectors - 1](band, pitch, pixels, *this, panel, prefetcher, sums, epilogue);
  }
}

// Convolves `images`, passes each vector of results to `epilogue`, and adds the epilogue's two sums to `totals`.
template <class Filters, class Epilogue>
void direct_conv(const Images& images, const Window& window, const Filters& panels, const OutputGrid& grid,
                 const Epilogue& epilogue, double* totals, Index threads) {
  const PaddedRows rows(images, window);
  const Index target = panels.band_pixels(images.channels, window.out_width);
  const Bands bands(images.count, window.out_height, window.out_width, target);
  const Index pitch = rows.width() * images.channels, step = rows.stride() * images.channels;
  const Index max_pixels = bands.max_images() * bands.max_rows() * window.out_width + MAX_TILE;
  const Index overhang = 1 + (Filters::ON_TILES ? LANES * step : 0);
  const Scratch<Value> padded(threads, bands.max_images() * rows.input_rows(bands.max_rows()) * pitch + overhang);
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
    const Pixels pixels{in_offsets[thread], out_offsets[thread], valid_rows[thread], count, step};
    Prefetcher& prefetcher = state[thread].prefetcher;
    if (state[thread].band != index) {
      state[thread] = {index, {}};
      for (Index image = 0; image < band.images; image++)
        for (Index y = 0; y < height && panels.rows; y++)
          rows.copy(band.image + image, band, y, padded[thread] + (image * height + y) * pitch);
      // Pixels are ordered by row before image, so that whole tiles can skip the top or bottom padding. AMX's tiles
      // need them in the order of their memory.
      for (Index y = 0; y < band.rows; y++) {
        const Range valid = rows.valid_rows(band.row + y);
        for (Index image = 0; image < band.images; image++) {
          const Index row = (band.image + image) * grid.height + (band.row + y) * grid.step + grid.row;
          const Index start = (image * height + y * rows.stride()) * pitch;
          Index pixel = (Filters::ON_TILES ? image * band.rows + y : y * band.images + image) * window.out_width;
          for (Index x = 0; x < window.out_width; x++, pixel++) {
            pixels.valid_rows[pixel] = valid;
            pixels.in_offsets[pixel] = start + x * step;
            pixels.out_offsets[pixel] = (row * grid.width + x * grid.step + grid.column) * panels.outputs;
          }
        }
      }
      // In bfloat16, a run of odd length reads one extra value, times a zero weight, so an infinite input also gives
      // NaN one pixel beyond its windows. An incomplete tile is filled up with the first pixel.
      padded[thread][band.images * height * pitch] = 0;
      std::fill_n(pixels.in_offsets + count, MAX_TILE, 0);
      if (index + 1 < bands.count()) rows.prefetch(bands[index + 1], prefetcher);
      prefetcher.spread_over(panels.steps(count));
    }
    panels.run(padded[thread], pitch, pixels, task % panels.count(), prefetcher, sums[index], epilogue);
  });
  sums.add_to(totals);
}
