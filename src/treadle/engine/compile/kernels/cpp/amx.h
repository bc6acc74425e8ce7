// Matrix products on Intel's AMX. A tile register holds 16 rows of 16 words, and a word is two bfloat16 neighbours
// along the summed axis, as for `dot`. The process needs the kernel's permission, which native.py asks for.
//
// The instructions are inline assembly, because GCC's intrinsics do not tell the optimiser which memory they read.
#pragma once

#include "parallel.h"

// Returns the most words, up to a tile's, that divide `words`. With that depth no operand needs padding.
inline Index tile_depth(Index words) {
  Index depth = LANES;
  while (words % depth) depth--;
  return depth;
}

// Sums a product of up to two tiles of rows by two of columns. It owns the thread's tile registers while it lives.
class TileProduct {
 public:
  static constexpr Index PREFETCHES = 8;  // Steps of a `Prefetcher::Stream` in each call of `add`.

  // By tile of rows, row and tile of columns.
  using Result = Floats[2][LANES][2];

  explicit TileProduct(Index depth, Index rows = LANES) {
    for (int tile = 0; tile < 8; tile++) {
      config_.rows[tile] = tile >= RIGHT ? depth : rows;
      config_.bytes[tile] = 4 * (tile == LEFT || tile == LEFT + 1 ? depth : LANES);
    }
    asm volatile("ldtilecfg %0" : : "m"(config_));
  }

  ~TileProduct() { asm volatile("tilerelease"); }

  INLINE void start(bool tall, bool wide) {
    tall_ = tall, wide_ = wide;
    asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  }

  // `upper` and `lower` are the left matrix's tiles. The right matrix's two are side by side. Strides are in bytes.
  INLINE void add(const void* upper, const void* lower, Index left_stride, const void* right, Index right_stride,
                  Prefetcher::Stream& stream) const {
    load<LEFT>(upper, left_stride);
    load<RIGHT>(right, right_stride);
    multiply<0, 0>();
    if (wide_) load<RIGHT + 1>((const char*)right + LINE, right_stride), multiply<0, 1>();
    if (tall_) load<LEFT + 1>(lower, left_stride), multiply<1, 0>();
    if (tall_ && wide_) multiply<1, 1>();
    UNROLLED for (Index i = 0; i < PREFETCHES; i++) prefetch_next(stream);
  }

  INLINE void finish(Result& result) const {
    store<0, 0>(result);
    if (wide_) store<0, 1>(result);
    if (tall_) store<1, 0>(result);
    if (tall_ && wide_) store<1, 1>(result);
  }

 private:
  static constexpr int LEFT = 4, RIGHT = 6;  // Registers 0 to 3 hold the sums.

  template <int TILE>
  INLINE void load(const void* from, Index stride) const {
#ifdef __SANITIZE_ADDRESS__  // The sanitizer cannot see into assembly.
    for (Index row = 0; row < config_.rows[TILE]; row++)
      for (Index byte : {0, config_.bytes[TILE] - 1}) (void)((const volatile char*)from)[row * stride + byte];
#endif
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(TILE) : "memory");
  }

  template <int ROW, int COLUMN>
  static INLINE void multiply() {
    asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2"
                 :
                 : "i"(RIGHT + COLUMN), "i"(LEFT + ROW), "i"(2 * ROW + COLUMN));
  }

  template <int ROW, int COLUMN>
  static INLINE void store(Result& result) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(&result[ROW][0][COLUMN]), "r"(2 * LINE), "i"(2 * ROW + COLUMN)
                 : "memory");
  }

  struct alignas(LINE) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {};
    uint8_t rows[16] = {};
  } config_;
  bool tall_ = false, wide_ = false;
};

// The pixels that one tile can load. Its rows are equally spaced in memory, so some of them fall on padding.
struct PixelTile {
  Index start = 0, first = 0, end = 0;  // The offset of row 0, and the range of pixels.
  uint8_t rows[LANES];                  // Of each of those pixels.

  PixelTile() = default;

  // Takes pixels from `first` on. Their `offsets` rise, and are `step` apart along a row of the image.
  INLINE PixelTile(const Index* offsets, Index first, Index count, Index step) : first(first), end(first) {
    if (first < count) start = offsets[first];
    for (Index row = 0, at = start; row < LANES && end < count; row++, at += step)
      if (offsets[end] == at) rows[end++ - first] = row;
  }

  Index size() const { return end - first; }
};
