// Scaled dot-product attention without a mask, and its gradients.
//
// A task is one head of one sample. Its keys and values are packed once, and its queries go by in blocks, whose scores
// stay in the cache. As in ATen, the forward pass returns each query's log-sum-exp, from which the backward pass
// computes the probabilities again.
#pragma once

#include <cmath>

#include "gemm.h"

// [sample][head][token][channel], with adjacent channels. This struct and the next are mirrored in native.py.
struct Heads {
  Value* data;
  Index sample_stride, head_stride, token_stride;
};

struct Attention {
  Heads query, key, value, output;
  float* logsumexp;  // [sample][query][head]
  Index samples, heads, queries, keys, channels;

  Rows<Value> rows(const Heads& of, Index task, Index tokens) const {
    return {of.data + task / heads * of.sample_stride + task % heads * of.head_stride, of.token_stride, tokens};
  }
  Rows<float> logsumexps(Index task) const {
    return {logsumexp + task / heads * queries * heads + task % heads, heads, queries};
  }
  Index padded_keys() const { return ceil_div(keys, LANES) * LANES; }
};

// The depth of a product that sums over tokens. On tiles, it includes their zero padding, for `tile_depth`'s sake.
inline Index words_for(Index tokens) { return AMX ? ceil_div(tokens, LANES) * LANES / PACK : ceil_div(tokens, PACK); }

// exp(x) for x <= 0. Negligible results are zero, so that no product with one is a slow denormal number.
INLINE Floats probability(Floats x) { return x < -40.f ? Floats{} : exponential(x); }

// Stores exp(score - maximum) for a row of scores. Returns their sum, and the log-sum-exp.
inline std::pair<float, float> softmax_row(float* scores, Index keys, Index padded, Value* to) {
  std::fill(scores + keys, scores + padded, -INFINITY);
  const auto larger = [](Floats a, Floats b) { return a > b ? a : b; };
  Floats maxima = read<Floats>(scores), sums{};
  for (Index at = LANES; at < padded; at += LANES) maxima = larger(maxima, read<Floats>(scores + at));
  const float maximum = reduce_lanes(maxima, larger);
  for (Index at = 0; at < padded; at += LANES) {
    const Floats values = probability(read<Floats>(scores + at) - maximum);
    store(to + at, values);
    sums += values;
  }
  const float sum = sum_of_lanes(sums);
  return {sum, maximum + std::log(sum)};
}

// Copies rows that lie far apart, which would conflict in the cache.
inline Rows<Value> gathered(const Rows<Value>& rows, Index channels, Value* to) {
  for (Index row = 0; row < rows.count; row++) {
    for (Index c = 0; c < channels; c += LANES) {
      __builtin_prefetch(rows[row + 16] + c, 0, 2);
      write(to + row * channels + c, read<Values>(rows[row] + c));
    }
  }
  return {to, channels, rows.count};
}

EXPORT bool attention(const Attention& a, float scale, Index threads) {
  return catch_bad_alloc([&] {
    constexpr Index BLOCK = AMX ? GEMM_ROWS : 4 * GEMM_ROWS;
    const Index padded = a.padded_keys(), channels = a.channels;
    const Scratch<Word> packed(2 * threads, padded * channels / PACK);
    const Scratch<float> all_scores(threads, BLOCK * padded);
    const Scratch<Value> all_weights(threads, BLOCK * padded), copies(threads, std::max(a.keys, a.queries) * channels);
    parallel_for(a.samples * a.heads, threads, [&](Index task, Index thread) {
      const PackedMatrix keys{packed[2 * thread], padded, channels / PACK};
      const PackedMatrix values{packed[2 * thread + 1], channels, words_for(a.keys)};
      keys.set_transposed(gathered(a.rows(a.key, task, a.keys), channels, copies[thread]).words());
      values.set(gathered(a.rows(a.value, task, a.keys), channels, copies[thread]));
      const Rows<Value> queries = gathered(a.rows(a.query, task, a.queries), channels, copies[thread]);
      for (Index first = 0; first < a.queries; first += BLOCK) {
        const Rows<Value> output = a.rows(a.output, task, a.queries).slice(first, BLOCK);
        const Rows<float> scores{all_scores[thread], padded, output.count};
        const Rows<Value> weights{all_weights[thread], padded, output.count};
        cached_gemm(queries.slice(first, BLOCK).words(), keys,
                    [=](Index row, Index column, Floats x) { write(scores[row] + column, x * scale); });
        float factors[BLOCK];
        for (Index row = 0; row < output.count; row++) {
          for (Index c = 0; c < channels; c += LINE / sizeof(Value)) __builtin_prefetch(output[row] + c, 1);
          const auto [sum, logsumexp] = softmax_row(scores[row], a.keys, padded, weights[row]);
          factors[row] = 1 / sum, *a.logsumexps(task)[first + row] = logsumexp;
        }
        cached_gemm(weights.words(), values, [=, &factors](Index row, Index column, Floats x) {
          store(output[row] + column, x * factors[row]);
        });
      }
    });
  });
}

// Transposes `from` into `to.count` rows, a multiple of LANES, and pads each with zeros to whole vectors.
inline void transpose_to_values(const Rows<float>& from, const Rows<Value>& to) {
  for (Index row = 0; row < from.count; row += LANES) {
    for (Index column = 0; column < to.count; column += LANES) {
      Floats square[LANES];
      UNROLLED for (Index i = 0; i < LANES; i++) square[i] =
          row + i < from.count ? read<Floats>(from[row + i] + column) : Floats{};
      transpose(square);
      UNROLLED for (Index i = 0; i < LANES; i++) store(to[column + i] + row, square[i]);
    }
  }
}

inline float dot_product(const Value* a, const Value* b, Index size) {
  Floats sums{};
  for (Index at = 0; at < size; at += LANES) sums += load(a + at) * load(b + at);
  return sum_of_lanes(sums);
}

// `grad` has the gradients of the query, key, value and output in those tensors' places.
EXPORT bool attention_backward(const Attention& a, const Attention& grad, float scale, Index threads) {
  return catch_bad_alloc([&] {
    constexpr Index BLOCK = 96;  // A multiple of GEMM_ROWS and of LANES.
    const Index padded = a.padded_keys(), channels = a.channels;
    const Scratch<Word> packed(3 * threads, padded * channels / PACK), packed_block(threads, BLOCK * channels / PACK);
    const Scratch<float> all_scores(threads, BLOCK * padded), totals(2 * threads, a.keys * channels);
    const Scratch<Value> all_rounded(threads, BLOCK * padded), copies(3 * threads, std::max(a.keys, BLOCK) * channels);
    parallel_for(a.samples * a.heads, threads, [&](Index task, Index thread) {
      const auto gather = [&](const Heads& of, Index first, Index end, Index copy) {
        return gathered(a.rows(of, task, end).slice(first, end), channels, copies[3 * thread + copy]);
      };
      const PackedMatrix keys_t{packed[3 * thread], padded, channels / PACK};
      const PackedMatrix values_t{packed[3 * thread + 1], padded, channels / PACK};
      const PackedMatrix keys{packed[3 * thread + 2], channels, words_for(a.keys)};
      const Rows<Value> key_rows = gather(a.key, 0, a.keys, 0);
      keys_t.set_transposed(key_rows.words()), keys.set(key_rows);
      values_t.set_transposed(gather(a.value, 0, a.keys, 0).words());
      for (Index part : {0, 1}) std::fill_n(totals[2 * thread + part], a.keys * channels, 0.f);

      for (Index first = 0; first < a.queries; first += BLOCK) {
        const Index end = std::min(first + BLOCK, a.queries), count = end - first;
        const Rows<Value> queries = gather(a.query, first, end, 0), grad_output = gather(grad.output, first, end, 1);
        const Rows<Value> output = gather(a.output, first, end, 2);
        const Rows<float> scores{all_scores[thread], padded, count};
        // Adds transpose(scores) @ right to the total of the keys' or the values' gradient.
        const auto accumulate = [&](const Rows<Value>& right, float* total) {
          const PackedMatrix matrix{packed_block[thread], channels, words_for(count)};
          matrix.set(right);
          transpose_to_values(scores, {all_rounded[thread], BLOCK, padded});
          cached_gemm(Rows<Value>{all_rounded[thread], BLOCK, a.keys}.words(), matrix,
                      [=](Index row, Index column, Floats x) {
                        write(total + row * channels + column, x + read<Floats>(total + row * channels + column));
                      });
        };
        float logsumexps[BLOCK], means[BLOCK];  // The second is the mean gradient of a row's probabilities, by weight.
        for (Index row = 0; row < count; row++) {
          logsumexps[row] = *a.logsumexps(task)[first + row];
          means[row] = dot_product(grad_output[row], output[row], channels);
        }
        cached_gemm(queries.words(), keys_t, [=, &logsumexps](Index row, Index column, Floats x) {
          write(scores[row] + column, probability(at_most(x * scale - logsumexps[row], 1)));  // Padding may exceed 0.
        });
        accumulate(grad_output, totals[2 * thread + 1]);
        const Rows<Value> grad_scores{all_rounded[thread], padded, count};
        cached_gemm(grad_output.words(), values_t, [=, &means](Index row, Index column, Floats x) {
          x = (x - means[row]) * scale * read<Floats>(scores[row] + column);
          write(scores[row] + column, x), store(grad_scores[row] + column, x);
        });
        const Rows<Value> grad_query = a.rows(grad.query, task, end).slice(first, BLOCK);
        cached_gemm(grad_scores.words(), keys,
                    [=](Index row, Index column, Floats x) { store(grad_query[row] + column, x); });
        accumulate(queries, totals[2 * thread]);
      }
      for (Index part : {0, 1}) {
        const Rows<Value> to = a.rows(part ? grad.value : grad.key, task, a.keys);
        for (Index row = 0; row < a.keys; row++)
          for (Index c = 0; c < channels; c += LANES)
            store(to[row] + c, read<Floats>(totals[2 * thread + part] + row * channels + c));
      }
    });
  });
}
