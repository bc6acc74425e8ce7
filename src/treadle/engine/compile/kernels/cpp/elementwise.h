// The steps of batch norm and of squeeze-and-excitation, for where there is no convolution to fuse them into.
#pragma once

#include <cmath>

#include "epilogue.h"

// activation(x * scale + shift + other * other_scale): a batch norm plus a residual, or a batch norm's input gradient.
EXPORT bool scale_shift_add(const Images& x, const Value* other, const float* other_scale, Value* result,
                            Index threads) {
  return catch_bad_alloc([&] {
    constexpr Index BLOCK = 1 << 15;
    const Index size = x.count * x.height * x.width * x.channels;
    parallel_for(ceil_div(size, BLOCK), threads, [=](Index block, Index) {
      const Images images = x;  // A local copy stays in registers across the stores.
      for (Index at = block * BLOCK, end = std::min(size, at + BLOCK), c = at % x.channels; at < end; at += LANES) {
        Floats values = images.affine(load(images.data + at), c);
        if (other_scale) values += load(other + at) * read<Floats>(other_scale + c);
        else if (other) values += load(other + at);
        store(result + at, activate(images.activation, values));
        c = c + LANES == images.channels ? 0 : c + LANES;
      }
    });
  });
}

// The functions of the same names in batch_norm.py. `sums` is [2][channels], and `to` is [5][channels].
EXPORT bool forward_vectors(const double* sums, Index count, Index channels, float* to, const float* weight,
                            const float* bias, float eps, Index) {
  for (Index c = 0; c < channels; c++) {
    const double mean = sums[c] / count, variance = std::max(sums[channels + c] / count - mean * mean, 0.);
    const double invstd = 1 / std::sqrt(variance + eps), scale = weight ? invstd * weight[c] : invstd;
    const double unbiased = variance * count / std::max<Index>(count - 1, 1);
    const double values[] = {mean, invstd, scale, (bias ? bias[c] : 0) - mean * scale, unbiased};
    for (Index i = 0; i < 5; i++) to[i * channels + c] = values[i];
  }
  return true;
}

EXPORT bool backward_vectors(const double* sums, Index count, Index channels, float* to, const float* weight,
                             const float* mean, const float* invstd, Index) {
  for (Index c = 0; c < channels; c++) {
    const double grad_bias = sums[c], grad_weight = sums[channels + c] * invstd[c];
    const double scale = weight ? invstd[c] * weight[c] : invstd[c], slope = -grad_weight * invstd[c] * scale / count;
    const double values[] = {slope, -grad_bias * scale / count - mean[c] * slope, scale, grad_weight, grad_bias};
    for (Index i = 0; i < 5; i++) to[i * channels + c] = values[i];
  }
  return true;
}

constexpr Index TILE_PIXELS = 4, AHEAD = 4 * TILE_PIXELS;  // The second is the prefetch distance.

// Calls work(image, first offset, end offset, channel, sums) for each few pixels of each vector of channels.
template <class Work>
bool sum_over_pixels(const Images& x, double* totals, Index threads, Work work) {
  return catch_bad_alloc([&] {
    const Index channels = x.channels, row = x.width * channels, area = x.height * row;
    const Bands bands(x.count, x.height, x.width, std::min<Index>(512, x.count * x.height * x.width / (4 * threads)));
    const ChannelSums sums(bands.count(), channels);
    parallel_for(bands.count(), threads, [&, work](Index index, Index) {
      const Band band = bands[index];
      for (Index image = band.image; image < band.image + band.images; image++) {
        const Index begin = image * area + band.row * row, end = begin + band.rows * row;
        for (Index at = begin; at < end; at += TILE_PIXELS * channels)
          for (Index c = 0; c < channels; c += LANES)
            work(image, at + c, std::min(end, at + TILE_PIXELS * channels), c, sums[index][c / LANES]);
      }
    });
    sums.add_to(totals);
  });
}

// Sums x and its square, or with `other`, x and x * (other - mean).
EXPORT bool channel_sums(const Images& x, const Value* other, const float* mean, double* totals, Index threads) {
  return sum_over_pixels(x, totals, threads, [x, other, mean](Index, Index at, Index end, Index channel, Sums& band) {
    Sums tile = other ? Sums{} : ForwardEpilogue{}.open(band, load(x.data + at), channel);
    for (; at < end; at += x.channels) {
      __builtin_prefetch(x.data + at + AHEAD * x.channels);
      if (other) __builtin_prefetch(other + at + AHEAD * x.channels);
      if (other) GradientEpilogue::add(load(x.data + at), load(other + at), read<Floats>(mean + channel), tile);
      else ForwardEpilogue::add(load(x.data + at), tile);
    }
    close(tile, band);
  });
}

EXPORT bool finish_gradient(const Images& grad, const Value* gate, const Value* offset,
                            const GradientEpilogue& epilogue, double* totals, Index threads) {
  return sum_over_pixels(grad, totals, threads, [=](Index image, Index at, Index end, Index channel, Sums& band) {
    const Index own = image * grad.channels + channel;
    const Floats factor = gate ? load(gate + own) : splat(1), term = gate ? load(offset + own) : Floats{};
    Sums tile{};
    for (; at < end; at += grad.channels) {
      __builtin_prefetch(grad.data + at + AHEAD * grad.channels);
      epilogue.prefetch(at + AHEAD * grad.channels);
      epilogue(load(grad.data + at) * factor + term, at, channel, tile);
    }
    close(tile, band);
  });
}

EXPORT bool pixel_sums(const Images& x, const Value* other, float multiplier, Value* result, Index threads) {
  return catch_bad_alloc([&] {
    const Index channels = x.channels, row = x.width * channels;
    const Scratch<float> partials(threads, 2 * channels);
    parallel_for(x.count, threads, [&, x](Index image, Index thread) {
      float *total = partials[thread], *of_row = total + channels;  // Summing by rows keeps the rounding error small.
      std::fill_n(total, channels, 0.f);
      for (Index start = image * x.height * row, y = 0; y < x.height; y++, start += row) {
        std::fill_n(of_row, channels, 0.f);
        for (Index at = start; at < start + row; at += channels) {
          for (Index c = 0; c < channels; c += LANES) {
            const Floats values = x.scale ? x.activated(x.data + at, c) : load(x.data + at + c);
            write(of_row + c, read<Floats>(of_row + c) + (other ? values * load(other + at + c) : values));
          }
        }
        for (Index c = 0; c < channels; c += LANES)
          write(total + c, read<Floats>(total + c) + read<Floats>(of_row + c));
      }
      for (Index c = 0; c < channels; c += LANES)
        store(result + image * channels + c, read<Floats>(total + c) * multiplier);
    });
  });
}

EXPORT bool apply_gate(const Images& x, const Value* gate, Value* result, Index threads) {
  return catch_bad_alloc([&] {
    parallel_for(x.count * x.height, threads, [=](Index row, Index) {
      const Images images = x;  // A local copy stays in registers across the stores.
      const Index channels = images.channels, size = images.width * channels;
      const Value* factors = gate + row / images.height * channels;
      for (Index at = row * size; at < (row + 1) * size; at += channels) {
        for (Index c = 0; c < channels; c += LANES) {
          const Floats values = images.scale ? images.activated(images.data + at, c) : load(images.data + at + c);
          store(result + at + c, values * load(factors + c));
        }
      }
    });
  });
}

// Transposes each of `count` matrices, to convert weights between layouts. `to` may be `from`.
EXPORT bool transpose_each(const float* from, float* to, Index count, Index rows, Index columns, Index threads) {
  return catch_bad_alloc([&] {
    const Index size = rows * columns;
    if (from == to && std::min(rows, columns) == 1) return;
    const Scratch<float> copies(threads, size + LANES);
    parallel_for(count, threads, [&](Index matrix, Index thread) {
      const float* source = from + matrix * size;
      // A partial vector spills over the start of later columns, so those are written after it.
      for (Index column = 0; column < columns; column += LANES) {
        for (Index row = (rows - 1) / LANES * LANES; row >= 0; row -= LANES) {
          Floats square[LANES];
          UNROLLED for (Index i = 0; i < LANES; i++) {
            const Index at = std::min(row + i, rows - 1) * columns + column;
            square[i] = read_first(source + at, size - at);
            __builtin_prefetch(source + at + size);
          }
          transpose(square);
          UNROLLED for (Index i = 0; i < LANES; i++) if (column + i < columns)
              write(copies[thread] + (column + i) * rows + row, square[i]);
        }
      }
      std::copy_n(copies[thread], size, to + matrix * size);
    });
  });
}
