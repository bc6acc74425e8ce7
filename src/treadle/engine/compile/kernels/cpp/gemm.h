// The matrix product under linear layers and attention: rows of a left matrix, by a right matrix that is packed.
//
// Both are read as 32-bit words. A word holds one float32, or two 16-bit neighbours along the summed axis.
#pragma once

#include "activations.h"
#include "amx.h"

using Word = float;  // Only ever copied, unless it holds a float32.

constexpr int PANEL_VECTORS = REGISTERS == 32 && !AMX ? 4 : 2, GEMM_ROWS = AMX ? 2 * LANES : 6;
constexpr Index PANEL = PANEL_VECTORS * LANES;

// Multiplies `Value`s, and sums in float32.
struct ValueArithmetic {
  static INLINE Floats add_products(Floats total, Floats left, Floats right) {
    return dot(total, (Units)left, (Units)right);
  }
  static INLINE Floats result(Floats total) { return total; }
};

template <class T>
struct Rows {
  T* data;
  Index pitch, count;

  T* operator[](Index row) const { return data + row * pitch; }
  Rows slice(Index first, Index most) const { return {(*this)[first], pitch, std::min(most, count - first)}; }
  Rows<const Word> words() const { return {(const Word*)data, pitch * Index(sizeof(T)) / 4, count}; }
};

INLINE Floats load_floats(const float* from) { return read<Floats>(from); }
#ifdef TREADLE_BF16
INLINE Floats load_floats(const Value* from) { return load(from); }
#endif

// The right matrix, as [panel][word of the summed axis][column of the panel]. The last panel may be narrower.
struct PackedMatrix {
  Word* data;
  Index columns, depth;  // A multiple of LANES, and the words along the summed axis.

  Index width(Index column) const { return std::min(PANEL, columns - column / PANEL * PANEL); }
  Word* at(Index column) const { return data + column / PANEL * PANEL * depth + column % PANEL; }
  Word* after(Index column) const { return at(column + PANEL < columns ? column + PANEL : 0); }

  // Fills LANES columns, each from one of `rows`. Columns beyond the last row are zero.
  void set_columns(Index column, const Rows<const Word>& rows) const {
    const Index pitch = width(column);
    for (Index word = 0; word < depth; word += LANES) {
      Floats square[LANES];
      for (Index i = 0; i < LANES; i++)
        square[i] = i < rows.count ? read_first(rows[i] + word, depth - word) : Floats{};
      transpose(square);
      Word* to = at(column) + word * pitch;
      for (Index i = 0, end = std::min(LANES, depth - word); i < end; i++) write(to + i * pitch, square[i]);
    }
  }

  void set_transposed(const Rows<const Word>& rows) const {
    for (Index column = 0; column < columns; column += LANES) set_columns(column, rows.slice(column, LANES));
  }

  // Fills one word of every column from `rows`, which lie along the summed axis. Missing rows are zero.
  template <class T>
  void set_word(Index word, const Rows<T>& rows) const {
    for (Index column = 0; column < columns; column += LANES) {
      Values parts[PACK];
      for (Index part = 0, row = word * PACK; part < PACK; part++, row++)
        parts[part] = row < rows.count ? to_values(load_floats(rows[row] + column)) : Values{};
      write(at(column) + word * width(column), interleave(parts));
    }
  }

  template <class T>
  void set(const Rows<T>& rows) const {
    for (Index word = 0; word < depth; word++) set_word(word, rows);
  }
};

// Calls finish(row, column, values) for each vector of the product with one panel.
template <class Arithmetic, int VECTORS, class Finish>
__attribute__((noinline)) void multiply_by_panel(const Rows<const Word> left, const Word* panel, Index depth,
                                                 Index column, Prefetcher::Stream stream, const Finish finish) {
  for (Index row = 0; row < left.count; row += GEMM_ROWS) {
    const Index valid = std::min<Index>(GEMM_ROWS, left.count - row);
    const Word *rows[GEMM_ROWS], *right = panel;
    Floats tile[GEMM_ROWS][VECTORS];
    UNROLLED for (int r = 0; r < GEMM_ROWS; r++) {
      rows[r] = left[row + std::min<Index>(r, valid - 1)];
      finish.prefetch(row + r, column, VECTORS * LANES);
      UNROLLED for (int v = 0; v < VECTORS; v++) tile[r][v] = Floats{};
    }
    _Pragma("GCC unroll 2") for (Index word = 0; word < depth; word++, right += VECTORS * LANES) {
      Floats columns[VECTORS];
      UNROLLED for (int v = 0; v < VECTORS; v++) columns[v] = read<Floats>(right + v * LANES);
      prefetch_next(stream);
      UNROLLED for (int r = 0; r < GEMM_ROWS; r++) {
        const Floats factor = (Floats)(read<int32_t>(rows[r] + word) + Ints{});
        UNROLLED for (int v = 0; v < VECTORS; v++) tile[r][v] =
            Arithmetic::add_products(tile[r][v], factor, columns[v]);
      }
    }
    Floats results[GEMM_ROWS][VECTORS];
    UNROLLED for (int r = 0; r < GEMM_ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++) results[r][v] = tile[r][v];
    for (Index r = 0; r < valid; r++)
      UNROLLED for (int v = 0; v < VECTORS; v++) finish(row + r, column + v * LANES, Arithmetic::result(results[r][v]));
  }
}

template <class Arithmetic, class Finish>
void gemm_on_vectors(const Rows<const Word>& left, const PackedMatrix& right, bool cold, const Finish& finish) {
  constexpr int THREE = std::min(3, PANEL_VECTORS);
  constexpr std::array kernels{multiply_by_panel<Arithmetic, 1, Finish>, multiply_by_panel<Arithmetic, 2, Finish>,
                               multiply_by_panel<Arithmetic, THREE, Finish>,
                               multiply_by_panel<Arithmetic, PANEL_VECTORS, Finish>};
  const Index step = cold ? std::min(ceil_div(PANEL * sizeof(Word), ceil_div(left.count, GEMM_ROWS)), LINE) : 0;
  for (Index column = 0; column < right.columns; column += PANEL) {
    const Prefetcher::Stream next{(const char*)right.after(column), step};
    kernels[right.width(column) / LANES - 1](left, right.at(column), right.depth, column, next, finish);
  }
}

template <class Finish>
__attribute__((noinline)) void gemm_on_tiles(const Rows<const Word> left, const PackedMatrix right, bool cold,
                                             const Finish finish) {
  const Index depth = tile_depth(right.depth), height = std::min(LANES, left.count);
  const Index prefetches = ceil_div(left.count, GEMM_ROWS) * TileProduct::PREFETCHES;
  const Index step = cold ? std::min(ceil_div(depth * PANEL * sizeof(Word), prefetches), LINE) : 0;
  TileProduct product(depth, height);
  TileProduct::Result results;
  for (Index column = 0; column < right.columns; column += PANEL) {
    const Index width = right.width(column);
    const Word* panel = right.at(column);
    Prefetcher::Stream next{(const char*)right.after(column), step};
    for (Index row = 0; row < left.count; row += GEMM_ROWS) {
      // A tile that would pass the last row starts earlier, and computes some rows again.
      const Index starts[] = {std::min(row, left.count - height), std::min(row + LANES, left.count - height)};
      product.start(row + LANES<left.count, width> LANES);
      for (Index word = 0; word < right.depth; word += depth)
        product.add(left[starts[0]] + word, left[starts[1]] + word, left.pitch * sizeof(Word), panel + word * width,
                    width * sizeof(Word), next);
      product.finish(results);
      for (Index r = row; r < std::min(row + GEMM_ROWS, left.count); r++) {
        const Index half = r >= row + LANES, ahead = r + GEMM_ROWS;
        if (ahead < left.count) finish.prefetch(ahead, column, PANEL);
        else finish.prefetch(ahead - left.count, column + PANEL, PANEL);
        const Floats* values = results[half][r - starts[half]];
        finish(r, column, values[0]);
        if (width > LANES) finish(r, column + LANES, values[1]);
      }
    }
  }
}

// With `cold`, each panel prefetches the next, for a right matrix that does not stay in the cache.
template <class Arithmetic, class Finish>
void gemm(const Rows<const Word>& left, const PackedMatrix& right, bool cold, const Finish& finish) {
  if constexpr (AMX) gemm_on_tiles(left, right, cold, finish);
  else gemm_on_vectors<Arithmetic>(left, right, cold, finish);
}

// A product whose operands and result all stay in the cache.
template <class Finish>
void cached_gemm(const Rows<const Word>& left, const PackedMatrix& right, const Finish& finish) {
  struct WithoutPrefetch : Finish {
    void prefetch(Index, Index, Index) const {}
  };
  gemm<ValueArithmetic>(left, right, false, WithoutPrefetch{finish});
}
