// The transforms of Winograd's F(4x4, 3x3), in Lavin and Gray's notation: Y = At [(G g Gt) * (Bt d B)] A.
//
// A 6x6 patch `d` and a 3x3 filter `g` give 4x4 outputs with 36 multiplications, not 144. Each transform works on a
// vector of channels, and its 36 results go to 36 "planes", so that the sum over channels is 36 matrix products.
#pragma once

#include "epilogue.h"

// The interpolation points are 0, +-P, +-Q and infinity. These lose fewer digits than the usual 1 and 2.
constexpr float P = 0.625f, Q = 1.5f, P2 = P * P, Q2 = Q * Q;
constexpr float AT_0 = 1 / (P2 * Q2), AT_P = 1 / (2 * P2 * (P2 - Q2)), AT_Q = 1 / (2 * Q2 * (Q2 - P2));
constexpr Index PLANES = 36;

INLINE void times_bt(const Floats (&d)[6], Floats (&to)[6]) {
  const Floats even_p = d[4] - Q2 * d[2], odd_p = d[3] - Q2 * d[1], even_q = d[4] - P2 * d[2], odd_q = d[3] - P2 * d[1];
  to[0] = P2 * Q2 * d[0] + (even_p - P2 * d[2]);
  to[1] = even_p + P * odd_p, to[2] = even_p - P * odd_p;
  to[3] = even_q + Q * odd_q, to[4] = even_q - Q * odd_q;
  to[5] = P2 * Q2 * d[1] + (d[5] - (P2 + Q2) * d[3]);
}

INLINE void times_g(const Floats (&g)[3], Floats (&to)[6]) {
  const Floats even_p = AT_P * (g[0] + P2 * g[2]), even_q = AT_Q * (g[0] + Q2 * g[2]);
  to[0] = AT_0 * g[0], to[5] = g[2];
  to[1] = even_p + AT_P * P * g[1], to[2] = even_p - AT_P * P * g[1];
  to[3] = even_q + AT_Q * Q * g[1], to[4] = even_q - AT_Q * Q * g[1];
}

INLINE void times_at(const Floats (&m)[6], Floats (&to)[4]) {
  const Floats sum_p = m[1] + m[2], difference_p = m[1] - m[2], sum_q = m[3] + m[4], difference_q = m[3] - m[4];
  to[0] = m[0] + sum_p + sum_q;
  to[1] = P * difference_p + Q * difference_q;
  to[2] = P2 * sum_p + Q2 * sum_q;
  to[3] = m[5] + P2 * P * difference_p + Q2 * Q * difference_q;
}

// The weights' gradient runs the same graph backwards: Gt [(A dY At) * (Bt d B)] G.
INLINE void times_a(const Floats (&y)[4], Floats (&to)[6]) {
  const Floats even_p = y[0] + P2 * y[2], odd_p = y[1] + P2 * y[3], even_q = y[0] + Q2 * y[2], odd_q = y[1] + Q2 * y[3];
  to[0] = y[0], to[5] = y[3];
  to[1] = even_p + P * odd_p, to[2] = even_p - P * odd_p;
  to[3] = even_q + Q * odd_q, to[4] = even_q - Q * odd_q;
}

INLINE void times_gt(const Floats (&m)[6], Floats (&to)[3]) {
  const Floats sum_p = AT_P * (m[1] + m[2]), sum_q = AT_Q * (m[3] + m[4]);
  to[0] = AT_0 * m[0] + sum_p + sum_q;
  to[1] = AT_P * P * (m[1] - m[2]) + AT_Q * Q * (m[3] - m[4]);
  to[2] = m[5] + P2 * sum_p + Q2 * sum_q;
}

// Applies a transform along both axes. get(i, row) fills row i of the input, and put(j, column) takes column j.
template <int IN, int OUT, void (*TRANSFORM)(const Floats (&)[IN], Floats (&)[OUT]), class Get, class Put>
INLINE void transform_square(Get get, Put put) {
  Floats half[IN][OUT];
  UNROLLED for (int i = 0; i < IN; i++) {
    Floats row[IN];
    get(i, row);
    TRANSFORM(row, half[i]);
  }
  UNROLLED for (int j = 0; j < OUT; j++) {
    Floats column[IN], result[OUT];
    UNROLLED for (int i = 0; i < IN; i++) column[i] = half[i][j];
    TRANSFORM(column, result);
    put(j, result);
  }
}

// 36 matrices of equal shape. Spacings that are large powers of two are avoided, as they cause cache conflicts.
struct Planes {
  float* data;
  Index pitch, spacing;  // Floats from one row to the next, and from one plane to the next.

  Planes(float* data, Index rows, Index columns)
      : data(data), pitch(columns + (columns % 128 ? 0 : 16)), spacing((ceil_div(rows * pitch + 8, 16) | 1) * 16) {}

  static Index size(Index rows, Index columns) { return PLANES * Planes(nullptr, rows, columns).spacing; }

  INLINE float* at(Index plane, Index row, Index column) const { return data + plane * spacing + row * pitch + column; }

  INLINE auto reader(Index row, Index column) const {
    return [from = at(0, row, column), step = spacing](int i, Floats(&values)[6]) __attribute__((always_inline)) {
      UNROLLED for (int j = 0; j < 6; j++) values[j] = read<Floats>(from + (6 * i + j) * step);
    };
  }

  INLINE auto writer(Index row, Index column) const {
    return [to = at(0, row, column), step = spacing](int j, const Floats(&values)[6]) __attribute__((always_inline)) {
      UNROLLED for (int i = 0; i < 6; i++) write(to + (6 * i + j) * step, values[i]);
    };
  }
};

// The 4x4 tiles that cover a batch of outputs.
struct Tiles {
  Index across, down, count;

  struct Corner {
    Index image, y, x;
  };

  Tiles(Index images, const Window& window)
      : across(ceil_div(window.out_width, 4)), down(ceil_div(window.out_height, 4)), count(images * down * across) {}

  Corner operator[](Index tile) const { return {tile / (down * across), tile / across % down * 4, tile % across * 4}; }

  // Returns the values of an image batch in the rows of tiles that start in `range`, shifted down by `shift` pixels.
  Range values(Range range, Index height, Index row_size, Index shift = 0) const {
    const auto start = [&](Index tile) {
      const Corner corner = (*this)[ceil_div(std::min(tile, count), across) * across];
      return (corner.image * height + (corner.y ? std::clamp<Index>(corner.y + shift, 0, height) : 0)) * row_size;
    };
    return {start(range.begin), start(range.end)};
  }

  void look_ahead(const Images& images, Range range, Index shift, Lookahead& next) const {
    const Range needed = values(range, images.height, images.width * images.channels, shift);
    next.add(images.data, needed.begin, needed.end);
  }
};

// Transforms the SIDE x SIDE pixels at each tile's corner less the padding. Pixels outside the image are zero.
template <int SIDE, void (*TRANSFORM)(const Floats (&)[SIDE], Floats (&)[6])>
void transform_tiles(const Images images, Index top, Index left, const Tiles& tiles, Range range, const Planes to,
                     Index first_row, Lookahead& next) {
  for (Index tile = range.begin; tile < range.end; tile++) {
    const auto [image, corner_y, corner_x] = tiles[tile];
    const Index y = corner_y - top, x = corner_x - left, channels = images.channels;
    const bool inside = y >= 0 && x >= 0 && y + SIDE <= images.height && x + SIDE <= images.width;
    const Value* rows[SIDE];
    Index columns[SIDE];
    for (int i = 0; i < SIDE; i++) {
      rows[i] = images.row(image, std::clamp<Index>(y + i, 0, images.height - 1));
      columns[i] = std::clamp<Index>(x + i, 0, images.width - 1) * channels;
    }
    for (Index c = 0; c < channels; c += LANES) {
      const auto get = [&](int i, Floats(&values)[SIDE]) __attribute__((always_inline)) {
        UNROLLED for (int j = 0; j < SIDE; j++) values[j] = load(rows[i] + columns[j] + c);
        if (images.scale) {
          UNROLLED for (int j = 0; j < SIDE; j++) values[j] = images.affine(values[j], c);
          activate(images.activation, values);
          UNROLLED for (int j = 0; j < SIDE; j++) values[j] = rounded(values[j]);
        }
        if (!inside) {
          UNROLLED for (int j = 0; j < SIDE; j++) if (uint64_t(y + i) >= uint64_t(images.height) ||
                                                      uint64_t(x + j) >= uint64_t(images.width)) values[j] = Floats{};
        }
      };
      next.step();
      transform_square<SIDE, 6, TRANSFORM>(get, to.writer(first_row + tile - range.begin, c));
    }
  }
}

// A matrix product of one plane: c[row][column] (+)= the sum over k of a[row * a_row + k * a_step] * b[k][column].
struct Product {
  const float* a;
  Index a_row, a_step;
  const float* b;
  Index b_pitch;
  float* c;
  Index c_pitch, rows, depth;
  bool accumulate;
  Index next_a, next_b;  // The distances to the next product's operands, which are prefetched.
};

// Computes VECTORS vectors of columns. It rounds the rows up to a whole tile, for which `a` and `c` must have room.
template <int VECTORS>
__attribute__((noinline)) void multiply_panel(const Product product) {
  constexpr int ROWS = tile_rows(VECTORS);
  const Index passes = ceil_div(product.rows, ROWS), size = sizeof(float);
  for (Index pass = 0, row = 0; pass < passes; pass++, row += ROWS) {
    const float *a = product.a + row * product.a_row, *b = product.b;
    // A pass fetches its share of a contiguous operand, or one line from each row of a strided one.
    const Index share = std::min(ceil_div(product.b_pitch * size, passes), LINE);
    Prefetcher::Stream of_a{(const char*)(a + product.next_a), product.a_step * size * (product.a_step > 1 ? 1 : ROWS)};
    Prefetcher::Stream of_b{(const char*)(b + product.next_b) + pass * product.depth * share, share};
    if (product.b_pitch > VECTORS * LANES)
      of_b = {(const char*)(b + product.next_b + pass % VECTORS * LANES), product.b_pitch * size};
    Floats tile[ROWS][VECTORS] = {};
    for (Index k = 0; k < product.depth; k++, a += product.a_step, b += product.b_pitch) {
      Floats columns[VECTORS];
      UNROLLED for (int v = 0; v < VECTORS; v++) columns[v] = read<Floats>(b + v * LANES);
      if (VECTORS > 1) prefetch_next(of_a), prefetch_next(of_b);
      UNROLLED for (int r = 0; r < ROWS; r++) {
        const Floats factor = splat(a[r * product.a_row]);
        UNROLLED for (int v = 0; v < VECTORS; v++) tile[r][v] += factor * columns[v];
      }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
      UNROLLED for (int v = 0; v < VECTORS; v++) {
        float* to = product.c + (row + r) * product.c_pitch + v * LANES;
        write(to, product.accumulate ? tile[r][v] + read<Floats>(to) : tile[r][v]);
      }
    }
  }
}

inline void multiply(Index vectors, const Product& product) {
  constexpr std::array kernels{multiply_panel<1>, multiply_panel<2>, multiply_panel<3>, multiply_panel<MAX_VECTORS>};
  kernels[vectors - 1](product);
}
