// AVX-512 helpers. A vector is 16 floats, or 16 pairs of bfloat16 values.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#define UNROLLED _Pragma("GCC unroll 16")
// GCC drops a call to a function that only prefetches, unless it has inlined it first.
#define PREFETCHING __attribute__((always_inline))

using Index = int64_t;
using BF16 = uint16_t;  // The bits of a bfloat16 value.
using Pair = uint32_t;  // Two bfloat16 values: what the dot-product instruction takes in each lane.

constexpr Index LANES = 16, LINE = 64;  // Floats in a vector, and bytes in a cache line.

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

inline __mmask16 first_lanes(Index count) { return (1u << std::clamp<Index>(count, 0, LANES)) - 1; }

inline __m256i load(const BF16* from) { return _mm256_loadu_si256((const __m256i*)from); }

inline void store(BF16* to, __m256i values) { _mm256_storeu_si256((__m256i*)to, values); }

inline __m512 to_float(__m256i values) { return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(values), 16); }

inline __m256i to_bf16(__m512 values) { return (__m256i)_mm512_cvtneps_pbh(values); }

inline __m512i interleave(__m256i low, __m256i high) {
  return _mm512_or_si512(_mm512_cvtepu16_epi32(low), _mm512_slli_epi32(_mm512_cvtepu16_epi32(high), 16));
}

inline __m512i broadcast_pair(const void* from) {
  Pair pair;
  std::memcpy(&pair, from, sizeof pair);
  return _mm512_set1_epi32(pair);
}

inline __m512 dot(__m512 total, __m512i a, __m512i b) { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); }

// Four perfect shuffles transpose a 16x16 matrix.
inline void transpose(__m512i (&rows)[LANES]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  UNROLLED for (int round = 0; round < 4; round++) {
    __m512i next[LANES];
    UNROLLED for (int i = 0; i < 8; i++) {
      next[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + 8]);
      next[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + 8]);
    }
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
  }
}

// Uninitialised memory in equal parts, each of which starts on a cache line.
template <class T>
class Scratch {
 public:
  Scratch(Index parts, Index size)
      : pitch_(ceil_div(size * sizeof(T), LINE) * LINE), bytes_(new char[parts * pitch_ + LINE]) {}

  T* operator[](Index part) const { return (T*)(ceil_div((Index)bytes_.get(), LINE) * LINE + part * pitch_); }

 private:
  Index pitch_;
  std::unique_ptr<char[]> bytes_;
};

// Runs work(), and returns false if it ran out of memory. No exception may cross into Python.
template <class Work>
bool catch_bad_alloc(Work work) {
  try {
    work();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}
