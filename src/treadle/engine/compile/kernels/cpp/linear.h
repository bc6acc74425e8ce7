// A linear layer, fused with the layer norm before it, and with the activation, scale and residual sum after it.
#pragma once

#include <cmath>

#include "gemm.h"

#if defined(__AVX2__) && !defined(TREADLE_BF16)
#define TREADLE_INT16
// Multiplies int16 pairs, at up to twice float32's rate. With 16 lanes, it needs AVX-512 VNNI.
struct Int16Arithmetic {
  static INLINE Floats add_products(Floats total, Floats left, Floats right) {
#if TREADLE_LANES == 16
    asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(left), "v"(right));  // So that the library needs no -mavx512vnni.
#else
    const __m256i products = _mm256_madd_epi16((__m256i)left, (__m256i)right);
    asm("vpaddd %1, %0, %0" : "+x"(total) : "x"(products));  // GCC would reorder these sums, and run out of registers.
#endif
    return total;
  }
  static INLINE Floats result(Floats total) { return __builtin_convertvector((Ints)total, Floats); }
};
#endif

// Rounds a row to int16, and returns the value of one step. The row is scaled to a length just under 2^15, so by the
// Cauchy-Schwarz inequality no product of two rows overflows int32. The rounding error is 1e-5 * sqrt(size) of it.
inline float quantise(const float* row, Index size, Word* to) {
  typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
  Floats squares{};
  for (Index at = 0; at < size; at += LANES) squares += read<Floats>(row + at) * read<Floats>(row + at);
  const float step = std::max(std::sqrt(sum_of_lanes(squares)), 1e-18f) / 32000;
  for (Index at = 0; at < size; at += LANES) {
    const Ints rounded = (Ints)(read<Floats>(row + at) * (1 / step) + ROUNDER);  // The integer is in the low bits.
    write((int16_t*)to + at, __builtin_convertvector(rounded, Shorts));
  }
  return step;
}

template <class T>
INLINE void convert_row(const T* row, Index size, Word* to) {
  for (Index at = 0; at < size; at += LANES) store((Value*)to + at, load_floats(row + at));
}

// Packs weights [outputs][inputs], or with `transposed` [inputs][outputs]. In int16, each output's step follows them.
EXPORT bool pack_weight(const float* weights, Index outputs, Index inputs, Index transposed, Index int16, Word* packed,
                        Index threads) {
  return catch_bad_alloc([&] {
    const PackedMatrix matrix{packed, outputs, inputs / (int16 ? 2 : PACK)};
    if (transposed) {
      parallel_for(matrix.depth / (LANES / PACK), threads, [&](Index task, Index) {
        for (Index word = task * LANES / PACK; word < (task + 1) * LANES / PACK; word++)
          matrix.set_word(word, Rows<const float>{weights, outputs, inputs});
      });
      return;
    }
    const Scratch<Word> staged(threads, LANES * matrix.depth);
    parallel_for(outputs / LANES, threads, [&](Index task, Index thread) {
      const Rows<Word> rows{staged[thread], matrix.depth, LANES};
      for (Index i = 0, output = task * LANES; i < LANES; i++, output++) {
        if (int16) packed[outputs * matrix.depth + output] = quantise(weights + output * inputs, inputs, rows[i]);
        else convert_row(weights + output * inputs, inputs, rows[i]);
      }
      matrix.set_columns(task * LANES, rows.words());
    });
  });
}

// The result is activation(layer_norm(x) @ weights + bias) * scale + residual. Mirrored in native.py.
struct Linear {
  const void* x;  // `Value`s, or floats if `x_is_float`.
  const float *norm_weight, *norm_bias;
  Word* weights;
  const float *bias, *scale, *residual;
  void* result;  // `Value`s, or floats if there is a residual.
  Index rows, inputs, outputs, x_is_float, int16;
  Activation activation;
};

inline void layer_norm(const float* x, const Linear& layer, float eps, float* to) {
  const Index size = layer.inputs;
  Floats sums{}, squares{};
  for (Index at = 0; at < size; at += LANES) sums += read<Floats>(x + at);
  const float mean = sum_of_lanes(sums) / size;
  for (Index at = 0; at < size; at += LANES) squares += (read<Floats>(x + at) - mean) * (read<Floats>(x + at) - mean);
  const float invstd = 1 / std::sqrt(sum_of_lanes(squares) / size + eps);
  const float *weight = layer.norm_weight, *bias = layer.norm_bias;
  for (Index at = 0; at < size; at += LANES)
    write(to + at, (read<Floats>(x + at) - mean) * invstd * read<Floats>(weight + at) + read<Floats>(bias + at));
}

struct LinearEpilogue {
  Linear layer;
  Index first_row;
  const float *row_steps, *column_steps;  // Null except in int16.

  INLINE void prefetch(Index row, Index column, Index count) const {
    const Index at = (first_row + row) * layer.outputs + column, size = layer.residual ? 4 : sizeof(Value);
    for (Index byte = at * size; byte < (at + count) * size; byte += LINE) {
      __builtin_prefetch((char*)layer.result + byte, 1);
      if (layer.residual) __builtin_prefetch((const char*)layer.residual + byte);
    }
  }

  INLINE void operator()(Index row, Index column, Floats values) const {
    const Index at = (first_row + row) * layer.outputs + column;
    if (row_steps) values *= row_steps[row] * read<Floats>(column_steps + column);
    if (layer.bias) values += read<Floats>(layer.bias + column);
    if (layer.activation) values = gelu(layer.activation, values);
    if (layer.scale) values *= read<Floats>(layer.scale + column);
    if (layer.residual) write((float*)layer.result + at, values + read<Floats>(layer.residual + at));
    else store((Value*)layer.result + at, values);
  }
};

EXPORT bool linear(const Linear& layer, float eps, Index threads) {
  return catch_bad_alloc([&] {
    constexpr Index BLOCK_WORDS = 1 << 15;  // A block of rows stays in the L2 cache, beside two panels.
    const PackedMatrix weights{layer.weights, layer.outputs, layer.inputs / (layer.int16 ? 2 : PACK)};
    const Index tiles = ceil_div(layer.rows, GEMM_ROWS), inputs = layer.inputs;
    const Index most = AMX ? 8 : std::clamp<Index>(BLOCK_WORDS / weights.depth / GEMM_ROWS, 8, 24);
    const Index blocks = std::min(tiles, ceil_div(tiles, most * threads) * threads);
    const Index pitch = weights.depth + LINE / 4;  // A power of two would cause cache conflicts.
    const Scratch<Word> staged(threads, most * GEMM_ROWS * pitch);
    const Scratch<float> normalised(threads, inputs), steps(threads, most * GEMM_ROWS);
    parallel_for(blocks, threads, [&](Index block, Index thread) {
      const Index first = tiles * block / blocks * GEMM_ROWS;
      const Index end = std::min(tiles * (block + 1) / blocks * GEMM_ROWS, layer.rows);
      const Rows<Word> rows{staged[thread], pitch, end - first};
      for (Index row = 0; row < rows.count; row++) {
        if (!layer.x_is_float) {
          convert_row((const Value*)layer.x + (first + row) * inputs, inputs, rows[row]);
          continue;
        }
        const float* x = (const float*)layer.x + (first + row) * inputs;
        if (layer.norm_weight) layer_norm(x, layer, eps, normalised[thread]), x = normalised[thread];
        if (layer.int16) steps[thread][row] = quantise(x, inputs, rows[row]);
        else convert_row(x, inputs, rows[row]);
      }
#ifdef TREADLE_INT16
      const LinearEpilogue rescaling{layer, first, steps[thread], layer.weights + layer.outputs * weights.depth};
      if (layer.int16) return gemm<Int16Arithmetic>(rows.words(), weights, true, rescaling);
#endif
      gemm<ValueArithmetic>(rows.words(), weights, true, LinearEpilogue{layer, first, nullptr, nullptr});
    });
  });
}

// In training, a GELU is a step of its own, since its gradient needs its input.
constexpr Index GELU_ROWS = 32, GELU_AHEAD = 1024;  // Rows in a task, and the prefetch distance.

EXPORT bool gelu_forward(const Value* x, Index rows, Index columns, Activation form, Value* result, Index threads) {
  return catch_bad_alloc([&] {
    parallel_for(ceil_div(rows, GELU_ROWS), threads, [=](Index task, Index) {
      const Index end = std::min((task + 1) * GELU_ROWS, rows) * columns;
      for (Index at = task * GELU_ROWS * columns; at < end; at += LANES) {
        __builtin_prefetch(x + at + GELU_AHEAD), __builtin_prefetch(result + at + GELU_AHEAD, 1);
        store(result + at, gelu(form, load(x + at)));
      }
    });
  });
}

// Also sums each column of the result, which is the gradient of the bias before the GELU.
EXPORT bool gelu_backward(const Value* grad, const Value* x, Index rows, Index columns, Activation form, Value* result,
                          float* sums, Index threads) {
  return catch_bad_alloc([&] {
    const Index tasks = ceil_div(rows, GELU_ROWS);
    const Scratch<float> partials(tasks, columns);
    parallel_for(tasks, threads, [=, &partials](Index task, Index) {
      float* own = partials[task];
      std::fill_n(own, columns, 0.f);
      for (Index row = task * GELU_ROWS; row < std::min((task + 1) * GELU_ROWS, rows); row++) {
        for (Index c = 0, at = row * columns; c < columns; c += LANES, at += LANES) {
          for (const Value* data : {grad, x, (const Value*)result}) __builtin_prefetch(data + at + GELU_AHEAD);
          const Floats values = store(result + at, load(grad + at) * gelu_derivative(form, load(x + at)));
          write(own + c, read<Floats>(own + c) + values);
        }
      }
    });
    for (Index task = 0; task < tasks; task++)
      for (Index c = 0; c < columns; c += LANES)
        write(sums + c, read<Floats>(sums + c) + read<Floats>(partials[task] + c));
  });
}
