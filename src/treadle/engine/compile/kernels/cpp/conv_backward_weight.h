// The gradient of a convolution's weights, in float32.
//
// The sum runs over pixels, and bfloat16's dot-product instruction takes its terms in pairs. So there a pixel is paired
// with the same pixel of the next image: PACK images (a "stack") become one image of units, whatever the window.
#pragma once

#include "amx.h"
#include "images.h"

constexpr Index TILE_FILTERS = std::min<Index>(LANES, tile_rows(3));

__attribute__((noinline)) inline void add_first(Floats values, Index lanes, float* to, bool overwrite) {
  for (Index lane = 0; lane < lanes; lane++) to[lane] = values[lane] + (overwrite ? 0 : to[lane]);
}

INLINE void add_vector(Floats values, Index lanes, float* to, bool overwrite) {
  if (lanes >= LANES) write(to, overwrite ? values : values + read<Floats>(to));
  else add_first(values, lanes, to, overwrite);
}

// Sums one tile of the gradient over pixels: some filters by VECTORS vectors of a kernel row. `grad` is [pixel][LANES].
template <int VECTORS>
__attribute__((noinline)) void weight_tile(const Unit* band, const Index* starts, Index count, const Unit* grad,
                                           Prefetcher::Stream stream, float* result, Index filter_size, Index valid,
                                           bool overwrite) {
  Floats tile[TILE_FILTERS][VECTORS];
  UNROLLED for (int f = 0; f < TILE_FILTERS; f++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      tile[f][v] = Floats{};
      __builtin_prefetch(result + f * filter_size + v * LANES, 1);
    }
  }
  for (Index pixel = 0; pixel < count; pixel++, grad += LANES) {
    Units run[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) run[v] = read<Units>(band + starts[pixel] + v * LANES);
    prefetch_next(stream);
    UNROLLED for (int f = 0; f < TILE_FILTERS; f++) {
      const Units unit = broadcast(grad + f);
      UNROLLED for (int v = 0; v < VECTORS; v++) tile[f][v] = dot(tile[f][v], run[v], unit);
    }
  }
  UNROLLED for (int v = 0; v < VECTORS; v++) {
    UNROLLED for (int f = 0; f < TILE_FILTERS; f++)
        add_vector(tile[f][v], valid - v * LANES, result + f * filter_size + v * LANES, overwrite);
  }
}

// Interleaves a vector of each row of a stack. A null row is zero.
INLINE Units interleave_at(const Value* const (&rows)[PACK], Index at) {
  Values parts[PACK];
  for (Index part = 0; part < PACK; part++) parts[part] = rows[part] ? read<Values>(rows[part] + at) : Values{};
  return interleave(parts);
}

inline void interleave_rows(const Value* const (&rows)[PACK], Index at, Index count, Unit* to) {
  const Index end = at + count;
  for (; at + LANES <= end; at += LANES, to += LANES) write(to, interleave_at(rows, at));
  for (; at < end; at++, to++)
    for (Index part = 0; part < PACK; part++) ((Value*)to)[part] = rows[part][at];
}

class WeightGradient {
 public:
  WeightGradient(const Images& x, const Window& window, const Images& grad, Index threads)
      : window_(window),
        grad_(grad),
        rows_(x, window),
        channels_(x.channels),
        // A power-of-two spacing causes cache conflicts. Only a kernel of width 1 allows gaps between the pixels.
        spacing_(x.channels + (window.width == 1 && x.channels % 128 == 0 ? LANES : 0)),
        pitch_(rows_.width() * spacing_),
        bands_(ceil_div(x.count, PACK), window.out_height, window.out_width,
               std::clamp<Index>(BAND_UNITS / (x.channels + grad.channels), 200, 512)),
        max_pixels_(bands_.max_images() * bands_.max_rows() * window.out_width),
        padded_(threads, bands_.max_images() * rows_.input_rows(bands_.max_rows()) * pitch_ + overhang()),
        packed_(threads, AMX ? 2 * MAX_TILES * LANES * LANES : (max_pixels_ + 1) * grad.channels),
        buffers_(PACK * threads, rows_.width() * x.channels),
        starts_(threads, max_pixels_) {}

  Index bands() const { return bands_.count(); }
  Index filter_size() const { return window_.height * window_.width * channels_; }

  // Adds one band's contribution to filters `begin` to `end` of the result, or with `overwrite` stores it there.
  void add(Index index, Index begin, Index end, float* result, bool overwrite, Index thread) const {
    const Band band = bands_[index];
    pack_input(band, thread);
    Prefetcher prefetcher = prefetcher_for(index + 1, end - begin == grad_.channels);
    if (AMX) add_on_tiles(band, begin, end, result, overwrite, prefetcher, thread);
    else add_on_vectors(band, begin, end, result, overwrite, prefetcher, thread);
  }

 private:
  static constexpr Index BAND_UNITS = 1 << 17, MAX_TILES = 32;

  void add_on_vectors(const Band& band, Index begin, Index end, float* result, bool overwrite, Prefetcher& prefetcher,
                      Index thread) const {
    const Index count = band.images * band.rows * window_.out_width, run = window_.width * channels_;
    pack_grad(band, begin, end, thread);
    prefetcher.spread_over(window_.height * ceil_div(run, 3 * LANES) * (end - begin) / TILE_FILTERS * count);
    constexpr std::array kernels{weight_tile<1>, weight_tile<2>, weight_tile<3>};
    for (Index row = 0; row < window_.height; row++) {
      // Pixels are ordered by row, so those for which this kernel row lies on padding are at the two ends.
      Index above = 0, below = band.rows;
      while (above < below && row < rows_.valid_rows(band.row + above).begin) above++;
      while (above < below && row >= rows_.valid_rows(band.row + below - 1).end) below--;
      const Index first = above * band.images * window_.out_width;
      const Index valid = (below - above) * band.images * window_.out_width;
      for (Index at = 0, vectors; at < run; at += vectors * LANES) {
        const Index left = ceil_div(run - at, LANES);
        vectors = left == 4 ? 2 : std::min<Index>(left, 3);  // A tile of one vector is load-bound.
        for (Index f = begin; f < end; f += TILE_FILTERS)
          kernels[vectors - 1](padded_[thread] + row * pitch_ + at, starts_[thread] + first, valid,
                               packed(f, thread) + first * LANES + f % LANES, prefetcher.take(valid),
                               result + f * filter_size() + row * run + at, filter_size(), run - at, overwrite);
      }
    }
  }

  // The left matrix is the gradient, as [filter][pixel], and the right one is the input, as [pixel][run].
  void add_on_tiles(const Band& band, Index begin, Index end, float* result, bool overwrite, Prefetcher& prefetcher,
                    Index thread) const {
    const Index count = band.images * band.rows * window_.out_width, run = window_.width * channels_;
    const Index step = rows_.stride() * spacing_, size = filter_size();
    const Index products = ceil_div(end - begin, 2 * LANES) * window_.height * ceil_div(run, 2 * LANES);
    prefetcher.spread_over(products * ceil_div(count, LANES) * TileProduct::PREFETCHES);
    const Units *upper = (Units*)packed_[thread], *lower = upper + MAX_TILES * LANES;
    TileProduct product(LANES);
    TileProduct::Result sums;
    PixelTile tiles[MAX_TILES];
    for (Index pixel = 0; pixel < count; overwrite = false) {
      Index used = 0;
      for (; used < MAX_TILES && pixel < count; pixel = tiles[used++].end)
        tiles[used] = {starts_[thread], pixel, count, step};
      for (Index f = begin; f < end; f += 2 * LANES) {
        const Index filters = std::min(2 * LANES, end - f);
        for (Index t = 0; t < used; t++)
          transpose_grad(band, tiles[t], f, filters, (Units*)packed_[thread] + t * LANES);
        for (Index row = 0; row < window_.height; row++) {
          for (Index at = 0; at < run; at += 2 * LANES) {
            float* to = result + f * size + row * run + at;
            Prefetcher::Stream stream = prefetcher.take(used * TileProduct::PREFETCHES);
            product.start(filters > LANES, run - at > LANES);
            for (Index t = 0, next = 0; t < used; t++) {
              product.add(upper + t * LANES, lower + t * LANES, LINE,
                          padded_[thread] + tiles[t].start + row * pitch_ + at, step * sizeof(Unit), stream);
              for (; next * used < (t + 1) * filters; next++)
                for (Index v : {0, 1}) __builtin_prefetch(to + next * size + v * LANES, 1, 2);
            }
            product.finish(sums);
            for (Index filter = 0; filter < filters; filter++, to += size)
              for (Index v = 0; v < 2 && at + v * LANES < run; v++)
                add_vector(sums[filter / LANES][filter % LANES][v], run - at - v * LANES, to + v * LANES, overwrite);
          }
        }
      }
    }
  }

  // Writes a tile of [filter][row of `tile`] for each vector of filters, with zeros for the rows that are no pixel.
  void transpose_grad(const Band& band, const PixelTile& tile, Index first, Index filters, Units* to) const {
    const Index area = band.rows * window_.out_width, channels = grad_.channels;
    Units squares[2][LANES];
    if (tile.size() < LANES) std::fill_n(squares[0], LANES, Units{}), std::fill_n(squares[1], LANES, Units{});
    for (Index p = 0, stack = tile.first / area, pixel = tile.first % area; p < tile.size(); stack++, pixel = 0) {
      const Value* rows[PACK];
      for (Index part = 0, image = PACK * (band.image + stack); part < PACK; part++, image++)
        rows[part] = image < grad_.count ? grad_.row(image, band.row) + first : nullptr;
      for (; p < tile.size() && pixel < area; p++, pixel++) {
        for (const Value* row : rows) __builtin_prefetch(row + (pixel + LANES) * channels);
        for (Index v = 0; v * LANES < filters; v++)
          squares[v][tile.rows[p]] = interleave_at(rows, pixel * channels + v * LANES);
      }
    }
    for (Index v = 0; v * LANES < filters; v++, to += MAX_TILES * LANES) {
      Units square[LANES];
      UNROLLED for (Index i = 0; i < LANES; i++) square[i] = squares[v][i];
      transpose(square);
      UNROLLED for (Index i = 0; i < LANES; i++) to[i] = square[i];
    }
  }

  // The units that may be read beyond a band's input.
  Index overhang() const { return LANES + (AMX ? LANES * rows_.stride() * spacing_ : 0); }

  Unit* packed(Index f, Index thread) const { return packed_[thread] + f / LANES * (max_pixels_ + 1) * LANES; }

  void pack_input(const Band& band, Index thread) const {
    const Index height = rows_.input_rows(band.rows), width = rows_.width(), stride = rows_.stride();
    for (Index stack = 0; stack < band.images; stack++) {
      for (Index y = 0; y < height; y++) {
        const Value* rows[PACK];
        for (Index part = 0; part < PACK; part++)
          rows[part] = rows_.read(PACK * (band.image + stack) + part, band, y, buffers_[PACK * thread + part]);
        Unit* to = padded_[thread] + (stack * height + y) * pitch_;
        if (spacing_ == channels_) interleave_rows(rows, 0, pitch_, to);
        else
          for (Index x = 0; x < width; x++) interleave_rows(rows, x * channels_, channels_, to + x * spacing_);
      }
    }
    const Index out_width = window_.out_width, step = stride * spacing_;
    for (Index y = 0; y < band.rows; y++) {
      for (Index stack = 0; stack < band.images; stack++) {
        Index* starts = starts_[thread] + (AMX ? stack * band.rows + y : y * band.images + stack) * out_width;
        for (Index x = 0, start = (stack * height + y * stride) * pitch_; x < out_width; x++)
          starts[x] = start + x * step;
      }
    }
    // A tile's last rows may lie there. They are multiplied by zero, so they must be finite.
    if (AMX) std::fill_n(padded_[thread] + band.images * height * pitch_, overhang(), 0);
  }

  void pack_grad(const Band& band, Index begin, Index end, Index thread) const {
    const Index out_width = window_.out_width, filters = grad_.channels, jump = (max_pixels_ + 1) * LANES;
    Unit* pixel = packed(begin, thread);
    for (Index y = band.row; y < band.row + band.rows; y++) {
      for (Index image = PACK * band.image; image < PACK * (band.image + band.images); image += PACK) {
        const Value* rows[PACK];
        for (Index part = 0; part < PACK; part++)
          rows[part] = image + part < grad_.count ? grad_.row(image + part, y) : nullptr;
        for (Index x = 0; x < out_width; x++, pixel += LANES) {
          Unit* to = pixel;
          for (Index at = x * filters + begin; at < x * filters + end; at += LANES, to += jump)
            write(to, interleave_at(rows, at));
        }
      }
    }
  }

  Prefetcher prefetcher_for(Index index, bool every_filter) const {
    Prefetcher prefetcher;
    if (index == bands()) return prefetcher;
    const Band band = bands_[index];
    const PaddedRows grad(grad_, {1, 1, 1, 0, 0, window_.out_height, window_.out_width});
    for (Index part = 0; part < PACK; part++) {
      const Band images{PACK * band.image + part * band.images, band.images, band.row, band.rows};
      rows_.prefetch(images, prefetcher);
      if (every_filter) grad.prefetch(images, prefetcher);
    }
    return prefetcher;
  }

  Window window_;
  Images grad_;
  PaddedRows rows_;
  Index channels_, spacing_, pitch_;
  Bands bands_;
  Index max_pixels_;
  Scratch<Unit> padded_, packed_;
  Scratch<Value> buffers_;
  Scratch<Index> starts_;
};

// For small weights, tasks divide the pixels and each sums into its own copy. For large ones, they divide the filters.
EXPORT bool conv2d_backward_weight(const Images& x, const Window& window, const Images& grad, float* result,
                                   Index threads) {
  return catch_bad_alloc([&] {
    constexpr Index COPIED_VALUES = 1 << 18, BLOCK = 4096;
    const WeightGradient gradient(x, window, grad, threads);
    const Index size = grad.channels * gradient.filter_size(), vectors = grad.channels / LANES;
    const Index target = 4 * threads, bands = gradient.bands();
    const Index copies = std::clamp<Index>(threads * COPIED_VALUES / size, 1, std::min(target, bands));
    // Every slice of the filters packs the input again, so thin slices are made only if a thread would be idle.
    const Index slices = std::min({target / copies, std::max(vectors / 8, ceil_div(threads, copies)), vectors});
    const Scratch<float> partials(copies - 1, size);
    parallel_for(copies * slices, threads, [&](Index task, Index thread) {
      const Index copy = task / slices, slice = task % slices, first = bands * copy / copies;
      for (Index band = first; band < bands * (copy + 1) / copies; band++)
        gradient.add(band, vectors * slice / slices * LANES, vectors * (slice + 1) / slices * LANES,
                     copy ? partials[copy - 1] : result, band == first, thread);
    });
    parallel_for(copies > 1 ? ceil_div(size, BLOCK) : 0, threads, [&](Index block, Index) {
      for (Index copy = 0; copy < copies - 1; copy++)
        for (Index at = block * BLOCK; at < std::min(size, (block + 1) * BLOCK); at += LANES)
          write(result + at, read<Floats>(result + at) + read<Floats>(partials[copy] + at));
    });
  });
}
