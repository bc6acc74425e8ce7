// Vectors of LANES floats, in the compiler's generic vector types, so that one source serves every instruction set.
//
// The build defines TREADLE_LANES, TREADLE_BF16 if images are stored as bfloat16 and not as float32, and TREADLE_AMX
// if matrices are multiplied as in amx.h.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define UNROLLED _Pragma("GCC unroll 16")
// Also needed on a function that only prefetches: GCC drops a call to one, unless it has inlined it first.
#define INLINE inline __attribute__((always_inline))
#define EXPORT extern "C" __attribute__((visibility("default")))

using Index = int64_t;

constexpr Index LANES = TREADLE_LANES, LINE = 64;  // Floats in a vector, and bytes in a cache line.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif
#ifdef TREADLE_AMX
constexpr bool AMX = true;
#else
constexpr bool AMX = false;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Unaligned loads and stores of any vector type.
template <class Vector>
INLINE Vector read(const void* from) {
  Vector values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

template <class Vector>
INLINE void write(void* to, Vector values) {
  std::memcpy(to, &values, sizeof values);
}

// Reads the first `count` floats, and gives zeros for the other lanes.
INLINE Floats read_first(const float* from, Index count) {
  if (count >= LANES) return read<Floats>(from);
  Floats values{};
  for (Index lane = 0; lane < count; lane++) values[lane] = from[lane];
  return values;
}

// GCC makes scalar code of the generic conversion on x86.
INLINE Ints read_bytes(const uint8_t* from) {
#if TREADLE_LANES == 16
  return (Ints)_mm512_cvtepu8_epi32(read<__m128i>(from));
#elif TREADLE_LANES == 8
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#else
  return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}

INLINE Floats splat(float value) { return value - Floats{}; }

// A `Value` is one element of an image. A `Unit` is the PACK values that `dot` multiplies in each lane.
#ifdef TREADLE_BF16
using Value = uint16_t;
using Unit = uint32_t;
typedef uint16_t Values __attribute__((vector_size(2 * LANES)));
typedef uint32_t Units __attribute__((vector_size(4 * LANES)));

#if TREADLE_LANES == 16
INLINE Units widen(Values values) { return (Units)_mm512_cvtepu16_epi32((__m256i)values); }
INLINE Values to_values(Floats values) { return (Values)_mm512_cvtneps_pbh(values); }
INLINE Floats dot(Floats total, Units a, Units b) { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); }
#else
INLINE Units widen(Values values) { return (Units)_mm256_cvtepu16_epi32((__m128i)values); }
INLINE Values to_values(Floats values) { return (Values)_mm256_cvtneps_pbh(values); }
INLINE Floats dot(Floats total, Units a, Units b) { return _mm256_dpbf16_ps(total, (__m256bh)a, (__m256bh)b); }
#endif

INLINE Floats to_floats(Values values) { return (Floats)(widen(values) << 16); }
INLINE Units broadcast(const void* from) { return read<Unit>(from) + Units{}; }

// Lane i of the result holds lane i of each part.
INLINE Units interleave(const Values (&parts)[2]) { return widen(parts[0]) | widen(parts[1]) << 16; }

// Rounds the first `count` floats, of at most two vectors, and makes a unit of each two neighbours.
INLINE Units pack_first(const float* from, Index count) {
  const Values parts[2] = {to_values(read_first(from, count)), to_values(read_first(from + LANES, count - LANES))};
  return read<Units>(parts);
}
#else
using Value = float;
using Unit = float;
using Values = Floats;
using Units = Floats;

INLINE Values to_values(Floats values) { return values; }
INLINE Floats to_floats(Values values) { return values; }
INLINE Floats dot(Floats total, Units a, Units b) { return total + a * b; }
INLINE Units broadcast(const void* from) { return splat(read<float>(from)); }
INLINE Units interleave(const Values (&parts)[1]) { return parts[0]; }
INLINE Units pack_first(const float* from, Index count) { return read_first(from, count); }
#endif

constexpr Index PACK = sizeof(Unit) / sizeof(Value);

INLINE Floats load(const Value* from) { return to_floats(read<Values>(from)); }

// Returns the values as they were stored, that is, rounded.
INLINE Floats store(Value* to, Floats values) {
  const Values rounded = to_values(values);
  write(to, rounded);
  return to_floats(rounded);
}

// Rounds float32 weights to the images' type, as autocast does.
INLINE Floats rounded(Floats values) { return to_floats(to_values(values)); }

template <Index HALF, class Vector, size_t... I>
INLINE Vector zip(Vector a, Vector b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (HALF * LANES / 2 + I / 2 + I % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Ints{int32_t(HALF * LANES / 2 + I / 2 + I % 2 * LANES)...});
#endif
}

// log2(LANES) perfect shuffles transpose a square matrix.
template <class Vector>
INLINE void transpose(Vector (&rows)[LANES]) {
  UNROLLED for (int done = 1; done < LANES; done *= 2) {
    Vector next[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = zip<0>(rows[i], rows[i + LANES / 2], std::make_index_sequence<LANES>());
      next[2 * i + 1] = zip<1>(rows[i], rows[i + LANES / 2], std::make_index_sequence<LANES>());
    }
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
  }
}

template <class Combine>
INLINE float reduce_lanes(Floats values, Combine combine) {
  constexpr auto lanes = std::make_index_sequence<LANES>();
  UNROLLED for (int done = 1; done < LANES; done *= 2) values =
      combine(zip<0>(values, values, lanes), zip<1>(values, values, lanes));
  return values[0];
}

INLINE float sum_of_lanes(Floats values) {
  return reduce_lanes(values, [](Floats a, Floats b) { return a + b; });
}

// Products are summed in a tile of registers: `tile_rows(vectors)` rows of `vectors` vectors each.
constexpr int MAX_VECTORS = REGISTERS == 32 ? 4 : 3;

constexpr int tile_rows(Index vectors) {
  return REGISTERS == 32 ? (vectors == 4 ? 6 : 8) : vectors == 1 ? 8 : vectors == 2 ? 6 : 4;
}

inline Index tile_vectors(Index channels) {
  for (Index vectors : {REGISTERS == 32 ? 4 : 2, 3, 2})
    if (channels % (vectors * LANES) == 0) return vectors;
  return 1;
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
