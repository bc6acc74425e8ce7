// The gradient of a convolution's weights, in float32.
//
// The sum runs over pixels, and the dot-product instruction wants its terms in pairs. A pixel is paired with the same
// pixel of the next image, so a couple of images is one image of pairs, whatever the stride and padding.
#pragma once

#include <array>

#include "windows.h"

constexpr Index TILE_FILTERS = 8;

// Adds up 8 filters by some vectors along one row of the window. `incoming` is [pixel][16 filters].
template <int VECTORS>
__attribute__((noinline)) void correlate(const Pair* band, const Index* starts, Index count, const Pair* incoming,
                                         Ahead::Stream stream, float* result, Index filter, Index real, bool fresh) {
  __m512 tile[TILE_FILTERS][VECTORS];
  UNROLLED for (int f = 0; f < TILE_FILTERS; f++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      tile[f][v] = _mm512_setzero_ps();
      __builtin_prefetch(result + f * filter + v * LANES, 1);
    }
  }
  for (Index pixel = 0; pixel < count; pixel++, incoming += LANES) {
    __m512i run[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) run[v] = _mm512_loadu_si512(band + starts[pixel] + v * LANES);
    fetch(stream);
    UNROLLED for (int f = 0; f < TILE_FILTERS; f++) {
      const __m512i pair = repeat_pair(incoming + f);
      UNROLLED for (int v = 0; v < VECTORS; v++) tile[f][v] = dot(tile[f][v], run[v], pair);
    }
  }
  UNROLLED for (int v = 0; v < VECTORS; v++) {
    const __mmask16 lanes = first_lanes(real - v * LANES), kept = fresh ? 0 : lanes;
    UNROLLED for (int f = 0; f < TILE_FILTERS; f++) {
      float* to = result + f * filter + v * LANES;
      _mm512_mask_storeu_ps(to, lanes, tile[f][v] + _mm512_maskz_loadu_ps(kept, to));
    }
  }
}

inline void pair_up(const Half* a, const Half* b, Index count, Pair* to) {
  Index at = 0;
  for (; at + LANES <= count; at += LANES) _mm512_storeu_si512(to + at, interleave(load(a + at), load(b + at)));
  for (; at < count; at++) to[at] = a[at] | Pair(b[at]) << 16;
}

class Correlation {
 public:
  Correlation(const Images& x, const Window& window, const Images& incoming, Index threads)
      : window_(window),
        incoming_(incoming),
        rows_(x, window),
        channels_(x.channels),
        // Pixels a power of two apart would crowd into a few sets of the cache. A run across pixels can have no gaps.
        spacing_(x.channels + (window.width == 1 && x.channels % 128 == 0 ? LANES : 0)),
        pitch_(rows_.width() * spacing_),
        bands_(ceil_div(x.count, 2), window.down, window.across,
               std::clamp<Index>(BAND_PAIRS / (x.channels + incoming.channels), 200, 512)),
        most_(bands_.most_images() * bands_.most_rows() * window.across),
        padded_(threads, bands_.most_images() * rows_.under(bands_.most_rows()) * pitch_ + LANES),
        paired_(threads, (most_ + 1) * incoming.channels),
        spare_(2 * threads, rows_.width() * x.channels),
        starts_(threads, most_) {}

  Index bands() const { return bands_.count(); }
  Index filter() const { return window_.height * window_.width * channels_; }

  // Adds one band's part to filters `begin` to `end` of the result, or sets them to it if they are `fresh`.
  void add(Index index, Index begin, Index end, float* result, bool fresh, Index thread) const {
    const Band band = bands_[index];
    const Index count = band.images * band.rows * window_.across, run = window_.width * channels_;
    pair_input(band, thread);
    pair_incoming(band, begin, end, thread);
    Ahead ahead = expecting(index + 1, end - begin == incoming_.channels);
    ahead.spread_over(window_.height * ceil_div(run, 3 * LANES) * (end - begin) / TILE_FILTERS * count);
    constexpr std::array kernels{correlate<1>, correlate<2>, correlate<3>};
    for (Index row = 0; row < window_.height; row++) {
      // Pixels go by row first, so those for which this row of the window is on the padding are at the ends.
      Index above = 0, below = band.rows;
      while (above < below && row < rows_.touching(band.row + above).begin) above++;
      while (above < below && row >= rows_.touching(band.row + below - 1).end) below--;
      const Index first = above * band.images * window_.across, real = (below - above) * band.images * window_.across;
      for (Index at = 0, vectors; at < run; at += vectors * LANES) {
        const Index left = ceil_div(run - at, LANES);
        vectors = left == 4 ? 2 : std::min<Index>(left, 3);  // One vector alone is bound by its loads.
        for (Index f = begin; f < end; f += TILE_FILTERS)
          kernels[vectors - 1](padded_[thread] + row * pitch_ + at, starts_[thread] + first, real,
                               paired(f, thread) + first * LANES + f % LANES, ahead.take(real),
                               result + f * filter() + row * run + at, filter(), run - at, fresh);
      }
    }
  }

 private:
  static constexpr Index BAND_PAIRS = 1 << 17;

  Pair* paired(Index f, Index thread) const { return paired_[thread] + f / LANES * (most_ + 1) * LANES; }

  void pair_input(const Band& band, Index thread) const {
    const Index height = rows_.under(band.rows), width = rows_.width(), stride = rows_.stride();
    Index* starts = starts_[thread];
    for (Index couple = 0; couple < band.images; couple++) {
      for (Index y = 0; y < height; y++) {
        const Half* a = rows_.read(2 * (band.image + couple), band, y, spare_[2 * thread]);
        const Half* b = rows_.read(2 * (band.image + couple) + 1, band, y, spare_[2 * thread + 1]);
        Pair* to = padded_[thread] + (couple * height + y) * pitch_;
        if (spacing_ == channels_) pair_up(a, b, pitch_, to);
        else
          for (Index x = 0; x < width; x++) pair_up(a + x * channels_, b + x * channels_, channels_, to + x * spacing_);
      }
    }
    const Index across = window_.across, step = stride * spacing_;
    for (Index y = 0; y < band.rows; y++)
      for (Index couple = 0; couple < band.images; couple++)
        for (Index x = 0, start = (couple * height + y * stride) * pitch_; x < across; x++)
          *starts++ = start + x * step;
  }

  void pair_incoming(const Band& band, Index begin, Index end, Index thread) const {
    const Index across = window_.across, filters = incoming_.channels, jump = (most_ + 1) * LANES;
    Pair* pixel = paired(begin, thread);
    for (Index y = band.row; y < band.row + band.rows; y++) {
      for (Index image = 2 * band.image; image < 2 * (band.image + band.images); image += 2) {
        const Half* a = incoming_.row(image, y);
        const Half* b = image + 1 < incoming_.count ? incoming_.row(image + 1, y) : nullptr;
        for (Index x = 0; x < across; x++, pixel += LANES) {
          Pair* to = pixel;
          for (Index at = x * filters + begin; at < x * filters + end; at += LANES, to += jump)
            _mm512_store_si512(to, interleave(load(a + at), b ? load(b + at) : _mm256_setzero_si256()));
        }
      }
    }
  }

  Ahead expecting(Index index, bool every_filter) const {
    Ahead ahead;
    if (index == bands()) return ahead;
    const Band band = bands_[index];
    const Rows incoming(incoming_, {1, 1, 1, 0, 0, window_.down, window_.across});
    for (Index half = 0; half < 2; half++) {
      const Band images{2 * band.image + half * band.images, band.images, band.row, band.rows};
      rows_.expect(images, ahead);
      if (every_filter) incoming.expect(images, ahead);
    }
    return ahead;
  }

  Window window_;
  Images incoming_;
  Rows rows_;
  Index channels_, spacing_, pitch_;
  Bands bands_;
  Index most_;
  Scratch<Pair> padded_, paired_;
  Scratch<Half> spare_;
  Scratch<Index> starts_;
};

// Small weights are shared out by pixels, each share with its own copy of the result. Large ones go by filters.
extern "C" bool to_weights(const Images& x, const Window& window, const Images& incoming, float* result,
                           Index threads) {
  return attempt([&] {
    constexpr Index COPIED_VALUES = 1 << 18, BLOCK = 4096;
    const Correlation correlation(x, window, incoming, threads);
    const Index size = incoming.channels * correlation.filter(), vectors = incoming.channels / LANES;
    const Index wanted = 4 * threads, bands = correlation.bands();
    const Index copies = std::clamp<Index>(threads * COPIED_VALUES / size, 1, std::min(wanted, bands));
    // Each cut pairs the input again, so narrow ones are only made to occupy a thread.
    const Index cuts = std::min({wanted / copies, std::max(vectors / 8, ceil_div(threads, copies)), vectors});
    const Scratch<float> others(copies - 1, size);
    share(copies * cuts, threads, [&](Index task, Index thread) {
      const Index copy = task / cuts, cut = task % cuts, first = bands * copy / copies;
      for (Index band = first; band < bands * (copy + 1) / copies; band++)
        correlation.add(band, vectors * cut / cuts * LANES, vectors * (cut + 1) / cuts * LANES,
                        copy ? others[copy - 1] : result, band == first, thread);
    });
    share(copies > 1 ? ceil_div(size, BLOCK) : 0, threads, [&](Index block, Index) {
      for (Index copy = 0; copy < copies - 1; copy++)
        for (Index at = block * BLOCK; at < std::min(size, (block + 1) * BLOCK); at += LANES)
          _mm512_storeu_ps(result + at, _mm512_loadu_ps(result + at) + _mm512_load_ps(others[copy] + at));
    });
  });
}
