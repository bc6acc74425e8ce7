// Image batches, sliding windows, and the reading of padded rows.
#pragma once

#include "activations.h"
#include "parallel.h"

// A channels-last batch. With a scale, it is read as activation(data * scale + shift), which is never stored in full.
struct Images {
  const Value* data;
  const float *scale, *shift;
  Index count, height, width, channels;
  Activation activation;

  const Value* row(Index image, Index y) const { return data + (image * height + y) * width * channels; }

  INLINE Floats affine(Floats values, Index channel) const {
    return values * read<Floats>(scale + channel) + read<Floats>(shift + channel);
  }

  INLINE Floats activated(const Value* pixel, Index channel) const {
    return activate(activation, affine(load(pixel + channel), channel));
  }
};

// The kernel's size and stride, the padding at the top and left, and the output's size.
struct Window {
  Index height, width, stride, top, left, out_height, out_width;
  Index
      taps_last;  // Whether a direct convolution's weights are [output][input][row][column], as torch's are by default.
};

struct Range {
  Index begin, end;
};

// Reads the input rows that a window needs, with padding. Pixels that a strided 1x1 window skips are left out.
class PaddedRows {
 public:
  PaddedRows(const Images& images, const Window& window)
      : images_(images), window_(window), skip_(window.height * window.width == 1 ? window.stride : 1) {}

  Index stride() const { return window_.stride / skip_; }
  Index width() const { return (window_.out_width - 1) * stride() + window_.width; }
  Index input_rows(Index out_rows) const { return (out_rows - 1) * stride() + window_.height; }

  // Returns the rows of the window that lie on the image, not on padding, for one output row.
  Range valid_rows(Index out_row) const {
    const Index above = window_.top - out_row * window_.stride;
    return {std::max<Index>(above, 0), std::min(images_.height + above, window_.height)};
  }

  // Returns input row `y` of the band: a pointer into the image if possible, or else `buffer`, filled with the row.
  const Value* read(Index image, const Band& band, Index y, Value* buffer) const {
    const Index channels = images_.channels, columns = width(), left = window_.left;
    y = band.row * window_.stride + y * skip_ - window_.top;
    if (image >= images_.count || y < 0 || y >= images_.height) {
      std::fill_n(buffer, columns * channels, 0);
      return buffer;
    }
    const Index begin = std::clamp<Index>(ceil_div(left, skip_), 0, columns);
    const Index end = std::clamp<Index>(ceil_div(images_.width + left, skip_), begin, columns);
    const Value* from = images_.row(image, y) + (begin * skip_ - left) * channels;
    if (!images_.scale && skip_ == 1 && end - begin == columns) return from;
    std::fill(buffer, buffer + begin * channels, 0);
    std::fill(buffer + end * channels, buffer + columns * channels, 0);
    Value* to = buffer + begin * channels;
    if (images_.scale) {
      const Images images = images_;  // A local copy stays in registers across the stores.
      const Index jump = skip_ * channels;
      // One flat loop, since with few channels an inner loop would be mostly overhead.
      for (Index c = 0; to < buffer + end * channels; to += LANES) {
        store(to, images.activated(from, c));
        c += LANES;
        if (c == channels) c = 0, from += jump;
      }
    } else if (skip_ == 1) {
      std::copy_n(from, (end - begin) * channels, to);
    } else {
      for (Index x = begin; x < end; x++, from += skip_ * channels, to += channels) std::copy_n(from, channels, to);
    }
    return buffer;
  }

  void copy(Index image, const Band& band, Index y, Value* to) const {
    const Value* from = read(image, band, y, to);
    if (from != to) std::copy_n(from, width() * images_.channels, to);
  }

  void prefetch(const Band& band, Prefetcher& prefetcher) const {
    const Index first = band.row * window_.stride - window_.top, last = first + (input_rows(band.rows) - 1) * skip_;
    const Index final_image = std::min(band.image + band.images, images_.count) - 1;
    if (final_image < band.image) return;
    prefetcher.add(images_.row(band.image, std::clamp<Index>(first, 0, images_.height)),
                   images_.row(final_image, std::clamp<Index>(last + 1, 0, images_.height)));
  }

 private:
  Images images_;
  Window window_;
  Index skip_;
};
