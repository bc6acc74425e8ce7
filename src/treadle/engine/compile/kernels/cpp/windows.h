// Reads images as a sliding window sees them.
#pragma once

#include "tasks.h"

// A channels-last batch. With a gain, it stands for relu(data * gain + offset), which is never stored whole.
struct Images {
  const Half* data;
  const float *gain, *offset;
  Index count, height, width, channels;

  const Half* row(Index image, Index y) const { return data + (image * height + y) * width * channels; }

  __m512 affine(__m512 values, Index channel) const {
    return _mm512_fmadd_ps(values, _mm512_loadu_ps(gain + channel), _mm512_loadu_ps(offset + channel));
  }

  // The maximum returns its second operand if that is NaN.
  __m256i activated(const Half* pixel, Index channel) const {
    return narrow(_mm512_max_ps(_mm512_setzero_ps(), affine(widen(load(pixel + channel)), channel)));
  }
};

// The window's size, its stride, the padding before the image, and the places that it takes down and across.
struct Window {
  Index height, width, stride, top, left, down, across;
};

struct Range {
  Index begin, end;
};

// The padded rows under a window. Pixels that a window of 1x1 strides over are left out.
class Rows {
 public:
  Rows(const Images& images, const Window& window)
      : images_(images), window_(window), skip_(window.height * window.width == 1 ? window.stride : 1) {}

  Index stride() const { return window_.stride / skip_; }
  Index width() const { return (window_.across - 1) * stride() + window_.width; }
  Index under(Index places) const { return (places - 1) * stride() + window_.height; }

  // Returns the rows of the window that are on the image, at a place down it.
  Range touching(Index place) const {
    const Index above = window_.top - place * window_.stride;
    return {std::max<Index>(above, 0), std::min(images_.height + above, window_.height)};
  }

  // Returns row `y` under the band, which is either the image's own or is made in `spare`.
  const Half* read(Index image, const Band& band, Index y, Half* spare) const {
    const Index channels = images_.channels, columns = width(), left = window_.left;
    y = band.row * window_.stride + y * skip_ - window_.top;
    if (image >= images_.count || y < 0 || y >= images_.height) {
      std::fill_n(spare, columns * channels, 0);
      return spare;
    }
    const Index begin = std::clamp<Index>(ceil_div(left, skip_), 0, columns);
    const Index end = std::clamp<Index>(ceil_div(images_.width + left, skip_), begin, columns);
    const Half* from = images_.row(image, y) + (begin * skip_ - left) * channels;
    if (!images_.gain && skip_ == 1 && end - begin == columns) return from;
    std::fill(spare, spare + begin * channels, 0);
    std::fill(spare + end * channels, spare + columns * channels, 0);
    Half* to = spare + begin * channels;
    if (images_.gain) {
      const Images images = images_;  // A local copy stays in registers across the stores.
      const Index jump = skip_ * channels;
      // One flat loop, since a narrow pixel would make an inner one all overhead.
      for (Index c = 0; to < spare + end * channels; to += LANES) {
        store(to, images.activated(from, c));
        c += LANES;
        if (c == channels) c = 0, from += jump;
      }
    } else if (skip_ == 1) {
      std::copy_n(from, (end - begin) * channels, to);
    } else {
      for (Index x = begin; x < end; x++, from += skip_ * channels, to += channels) std::copy_n(from, channels, to);
    }
    return spare;
  }

  void copy(Index image, const Band& band, Index y, Half* to) const {
    const Half* from = read(image, band, y, to);
    if (from != to) std::copy_n(from, width() * images_.channels, to);
  }

  void expect(const Band& band, Ahead& ahead) const {
    const Index first = band.row * window_.stride - window_.top, last = first + (under(band.rows) - 1) * skip_;
    const Index final_image = std::min(band.image + band.images, images_.count) - 1;
    if (final_image < band.image) return;
    ahead.add(images_.row(band.image, std::clamp<Index>(first, 0, images_.height)),
              images_.row(final_image, std::clamp<Index>(last + 1, 0, images_.height)));
  }

 private:
  Images images_;
  Window window_;
  Index skip_;
};
