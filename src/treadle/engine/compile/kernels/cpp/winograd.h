// Stride-1 3x3 convolutions and both their gradients by Winograd's method, with float32 arithmetic.
//
// Transformed tiles are 2.25 times as large as the images, and transformed weights 4 times as large as the weights. The
// smaller of the two is stored whole. The other is transformed a block at a time, and used while it is in the cache.
#pragma once

#include "winograd_transforms.h"

constexpr Index ROW_MULTIPLE = 24;  // Every `tile_rows` divides it.

// Weights [output][3][3][input] as a convolution's filters. `reversed` gives the filters of the input's gradient.
struct Filters3x3 {
  const float* weights;
  Index inputs, outputs;
  bool reversed;

  // Transforms a vector of inputs from `input` on, for `width` outputs from `output` on, to [plane][input][output].
  void transform(Index input, Index output, Index width, const Planes to) const {
    for (Index column = 0; column < width; column += LANES) {
      Floats taps[9][LANES];
      for (Index tap = 0; tap < 9; tap++) {
        for (Index i = 0; i < LANES; i++) {
          const float* from = reversed ? weights + ((input + i) * 9 + 8 - tap) * outputs + output + column
                                       : weights + ((output + column + i) * 9 + tap) * inputs + input;
          taps[tap][i] = rounded(read<Floats>(from));
          __builtin_prefetch(from + (reversed ? LANES * 9 * outputs : LINE / 4), 0, 2);
        }
        if (!reversed) transpose(taps[tap]);
      }
      for (Index i = 0; i < LANES; i++) {
        const auto get = [&](int row, Floats(&values)[3]) __attribute__((always_inline)) {
          UNROLLED for (int j = 0; j < 3; j++) values[j] = taps[3 * row + j][i];
        };
        transform_square<3, 6, times_g>(get, to.writer(input + i, column));
      }
    }
  }
};

// Turns the products of some tiles and `width` outputs into pixels, and passes those to the epilogue.
template <class Epilogue>
__attribute__((noinline)) void finish_tiles(const Planes products, const Tiles& tiles, Range range, Range outputs,
                                            Index channels, const Window window, Sums* sums, const Epilogue epilogue,
                                            Lookahead& next) {
  for (Index tile = range.begin; tile < range.end; tile++) {
    const auto [image, y, x] = tiles[tile];
    const Index rows = std::min<Index>(4, window.out_height - y), columns = std::min<Index>(4, window.out_width - x);
    const Index corner = ((image * window.out_height + y) * window.out_width + x) * channels;
    for (Index c = outputs.begin; c < outputs.end; c += LANES) {
      Floats pixels[4][4];
      next.step();
      const auto put = [&](int j, const Floats(&values)[4]) __attribute__((always_inline)) {
        UNROLLED for (int i = 0; i < 4; i++) pixels[i][j] = values[i];
      };
      transform_square<6, 4, times_at>(products.reader(tile - range.begin, c - outputs.begin), put);
      Sums of_tile = epilogue.open(sums[c / LANES], pixels[0][0], c);
      for (Index i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < 4; j++) {
          const Index at = corner + (i * window.out_width + j) * channels + c;
          if (j < columns) epilogue(pixels[i][j], at, c, of_tile);
        }
      }
      close(of_tile, sums[c / LANES]);
    }
  }
}

// Zeroes the rows that fill up a tile of registers, as garbage there might be slow denormal numbers.
inline void clear_rows(const Planes& planes, Index begin, Index end) {
  for (Index plane = 0; plane < PLANES && begin < end; plane++)
    std::fill(planes.at(plane, begin, 0), planes.at(plane, end, 0), 0.f);
}

template <class Epilogue>
void winograd_conv(const Images& x, const Window& window, const Filters3x3& filters, const Epilogue& epilogue,
                   double* totals, Index threads) {
  const Tiles tiles(x.count, window);
  const Index inputs = x.channels, outputs = filters.outputs, vectors = tile_vectors(outputs), width = vectors * LANES;
  const Index panels = outputs / width, multiple = tile_rows(vectors);
  const bool keep_weights = tiles.count > outputs;
  const Index block = keep_weights ? ROW_MULTIPLE : 3 * ROW_MULTIPLE, blocks = ceil_div(tiles.count, block);
  const auto range_of = [&](Index index) { return Range{index * block, std::min(tiles.count, (index + 1) * block)}; };
  const Scratch<float> weights(keep_weights ? panels : threads, Planes::size(inputs, width));
  const Scratch<float> patches(keep_weights ? threads : blocks, Planes::size(block, inputs));
  const Scratch<float> products(threads, Planes::size(block, width));
  const ChannelSums sums(blocks, outputs);

  const auto transform_block = [&](Range range, Index first_row, float* to, Lookahead& next) {
    const Planes planes(to, block, inputs);
    const Index end = first_row + range.end - range.begin;
    transform_tiles<6, times_bt>(x, window.top, window.left, tiles, range, planes, first_row, next);
    if (range.end == tiles.count) clear_rows(planes, end, ceil_div(end, multiple) * multiple);
  };
  const auto convolve = [&](Index index, Index panel, float* own_patches, float* own_weights, Index thread,
                            Lookahead& next) {
    const Planes v(own_patches, block, inputs), u(own_weights, inputs, width), m(products[thread], block, width);
    const Range range = range_of(index);
    for (Index plane = 0; plane < PLANES; plane++) {
      next.step();
      multiply(vectors, {v.at(plane, 0, 0), v.pitch, 1, u.at(plane, 0, 0), u.pitch, m.at(plane, 0, 0), m.pitch,
                         range.end - range.begin, inputs, false, v.spacing, u.spacing});
    }
    finish_tiles(m, tiles, range, {panel * width, (panel + 1) * width}, outputs, window, sums[index], epilogue, next);
  };

  if (keep_weights) {
    parallel_for(panels * inputs / LANES, threads, [&](Index task, Index) {
      const Index panel = task * LANES / inputs;
      filters.transform(task * LANES % inputs, panel * width, width, Planes(weights[panel], inputs, width));
    });
    parallel_for(blocks, threads, [&](Index index, Index thread) {
      Lookahead next;
      const Range coming{(index + 1) * block, (index + 2) * block};
      tiles.look_ahead(x, coming, 2 - window.top, next);
      epilogue.look_ahead(tiles.values(coming, window.out_height, window.out_width * outputs), next);
      next.spread_over(block * (inputs + outputs) / LANES + panels * PLANES);
      transform_block(range_of(index), 0, patches[thread], next);
      for (Index panel = 0; panel < panels; panel++)
        convolve(index, panel, patches[thread], weights[panel], thread, next);
    });
  } else {
    parallel_for(ceil_div(tiles.count, 8), threads, [&](Index task, Index) {
      const Index first = task * 8;
      Lookahead next;
      tiles.look_ahead(x, {first + 8, first + 16}, 2 - window.top, next);
      next.spread_over(8 * inputs / LANES);
      transform_block({first, std::min(tiles.count, first + 8)}, first % block, patches[first / block], next);
    });
    parallel_for(panels, threads, [&](Index panel, Index thread) {
      for (Index input = 0; input < inputs; input += LANES)
        filters.transform(input, panel * width, width, Planes(weights[thread], inputs, width));
      Lookahead none;
      for (Index index = 0; index < blocks; index++)
        convolve(index, panel, patches[index], weights[thread], thread, none);
    });
  }
  sums.add_to(totals);
}

EXPORT bool winograd(const Images& x, const Window& window, const float* weights, const float* bias, Index outputs,
                     Value* result, double* sums, Index threads) {
  return catch_bad_alloc([&] {
    winograd_conv(x, window, {weights, x.channels, outputs, false}, ForwardEpilogue{result, bias}, sums, threads);
  });
}

EXPORT bool winograd_backward_input(const Images& grad, const Window& window, const float* weights,
                                    const GradientEpilogue& epilogue, double* sums, Index threads) {
  return catch_bad_alloc([&] {
    const Images& input = epilogue.activation_input;  // Only its shape is read here.
    const Window reversed{3, 3, 1, 2 - window.top, 2 - window.left, input.height, input.width};
    winograd_conv(grad, reversed, {weights, grad.channels, input.channels, true}, epilogue, sums, threads);
  });
}

// Turns a vector of transformed gradients, of one filter, into the gradients of its nine taps.
template <class Get>
INLINE void finish_filter(Get get, float* taps, Index inputs) {
  transform_square<6, 3, times_gt>(get, [&](int j, const Floats(&values)[3]) __attribute__((always_inline)) {
    UNROLLED for (int i = 0; i < 3; i++) write(taps + (3 * i + j) * inputs, values[i]);
  });
}

EXPORT bool winograd_backward_weight(const Images& x, const Window& window, const Images& grad, float* result,
                                     Index threads) {
  return catch_bad_alloc([&] {
    const Tiles tiles(x.count, window);
    const Index inputs = x.channels, outputs = grad.channels, vectors = tile_vectors(inputs), width = vectors * LANES;
    const bool keep_weights = tiles.count > outputs;
    const Index block = !keep_weights ? tiles.count : std::clamp<Index>(4096 / (inputs + outputs), 32, 64);
    const Scratch<float> patches(keep_weights ? threads : 1, Planes::size(block, inputs));
    const Scratch<float> gradients(keep_weights ? threads : 1, Planes::size(block, outputs));

    const auto transform = [&](Range range, Index first_row, Index part, Index further_steps) {
      Lookahead next;
      const Range coming{range.end, 2 * range.end - range.begin};
      tiles.look_ahead(x, coming, 2 - window.top, next);
      tiles.look_ahead(grad, coming, 0, next);
      next.spread_over((range.end - range.begin) * (inputs + outputs) / LANES + further_steps);
      const Planes v(patches[part], block, inputs), z(gradients[part], block, outputs);
      transform_tiles<6, times_bt>(x, window.top, window.left, tiles, range, v, first_row, next);
      transform_tiles<4, times_a>(grad, 0, 0, tiles, range, z, first_row, next);
      return next;
    };
    // Sums over `depth` tiles, for the filters in `rows` and the inputs from `input` on.
    const auto sum_tiles = [&](Index part, Index depth, Range rows, Range columns, const Planes& to, bool accumulate,
                               Lookahead next) {
      const Planes v(patches[part], block, inputs), z(gradients[part], block, outputs);
      for (Index plane = 0; plane < PLANES; plane++)
        for (Index c = columns.begin; c < columns.end; c += width) {
          next.step();
          multiply(vectors, {z.at(plane, 0, rows.begin), 1, z.pitch, v.at(plane, 0, c), v.pitch,
                             to.at(plane, 0, c - columns.begin), to.pitch, rows.end - rows.begin, depth, accumulate,
                             z.spacing, v.spacing});
        }
    };

    if (keep_weights) {
      // Each task sums its tiles into a copy of its own.
      const Index rows = ceil_div(outputs, tile_rows(vectors)) * tile_rows(vectors), size = Planes::size(rows, inputs);
      const Index blocks = ceil_div(tiles.count, block);
      const Index copies = std::min(blocks, threads * std::clamp<Index>((1 << 19) / size, 1, 4));
      const Scratch<float> partials(copies, size);
      parallel_for(copies, threads, [&](Index copy, Index thread) {
        const Index first = tiles.count * copy / copies, end = tiles.count * (copy + 1) / copies;
        for (Index tile = first; tile < end; tile += block) {
          const Range range{tile, std::min(end, tile + block)};
          const Lookahead next = transform(range, 0, thread, PLANES * inputs / width);
          sum_tiles(thread, range.end - tile, {0, outputs}, {0, inputs}, Planes(partials[copy], rows, inputs),
                    tile > first, next);
        }
      });
      parallel_for(outputs, threads, [&](Index filter, Index) {
        for (Index c = 0; c < inputs; c += LANES) {
          const auto get = [&](int i, Floats(&total)[6]) __attribute__((always_inline)) {
            UNROLLED for (int j = 0; j < 6; j++) total[j] = Floats{};
            for (Index copy = 0; copy < copies; copy++) {
              Floats part[6];
              Planes(partials[copy], rows, inputs).reader(filter, c)(i, part);
              UNROLLED for (int j = 0; j < 6; j++) total[j] += part[j];
            }
          };
          finish_filter(get, result + filter * 9 * inputs + c, inputs);
        }
      });
    } else {
      parallel_for(ceil_div(tiles.count, 8), threads, [&](Index task, Index) {
        transform({task * 8, std::min(tiles.count, task * 8 + 8)}, task * 8, 0, 0);
      });
      const Index rows = 2 * ROW_MULTIPLE, slices = ceil_div(outputs, rows);
      const Scratch<float> products(threads, Planes::size(rows, width));
      parallel_for(inputs / width * slices, threads, [&](Index task, Index thread) {
        const Index input = task / slices * width, first = task % slices * rows, end = std::min(outputs, first + rows);
        const Planes m(products[thread], rows, width);
        sum_tiles(0, tiles.count, {first, end}, {input, input + width}, m, false, {});
        for (Index filter = first; filter < end; filter++)
          for (Index c = 0; c < width; c += LANES)
            finish_filter(m.reader(filter - first, c), result + filter * 9 * inputs + input + c, inputs);
      });
    }
  });
}
