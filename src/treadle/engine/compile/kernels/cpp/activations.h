// The activations that can be fused into a kernel, and their derivatives. Each passes a NaN on, as ATen's do.
#pragma once

#include "simd.h"

// Mirrors `Activation` in operators.py.
enum Activation : Index { IDENTITY, RELU, RELU6, SILU, HARD_SWISH };

INLINE Floats at_least(Floats x, float low) { return splat(low) > x ? splat(low) : x; }
INLINE Floats at_most(Floats x, float high) { return splat(high) < x ? splat(high) : x; }

// exp(-x) is 2^n * exp(r), where n is whole and |r| <= ln(2) / 2. A Taylor series gives exp(r) to float32's precision.
INLINE Floats sigmoid(Floats x) {
  constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the lowest bits.
  const Floats power = at_most(at_least(-x, -80.f), 80.f), shifted = power * 1.44269504f + ROUNDER;
  const Floats n = shifted - ROUNDER, r = power - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = r * (1.f / 720) + 1.f / 120;
  for (float coefficient : {1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + coefficient;
  typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
  const Floats result = 1.f / (1.f + series * (Floats)(((Bits)shifted + 127) << 23));
  return x < -80.f ? Floats{} : result;
}

template <int N>
INLINE void activate(Activation activation, Floats (&x)[N]) {
  if (activation == RELU) {
    UNROLLED for (Floats& z : x) z = at_least(z, 0);
  } else if (activation == SILU) {
    for (Floats& z : x) z *= sigmoid(z);
  } else if (activation == RELU6) {
    UNROLLED for (Floats& z : x) z = at_most(at_least(z, 0), 6);
  } else if (activation == HARD_SWISH) {
    UNROLLED for (Floats& z : x) z *= at_most(at_least(z + 3.f, 0), 6) * (1.f / 6);
  }
}

INLINE Floats activate(Activation activation, Floats z) {
  Floats one[] = {z};
  activate(activation, one);
  return one[0];
}

// Returns the gradient of the activation's input, `z`.
INLINE Floats activation_backward(Activation activation, Floats gradient, Floats z) {
  if (activation == RELU) return z <= 0.f ? Floats{} : gradient;
  if (activation == SILU) {
    const Floats s = sigmoid(z);
    return gradient * s * (1.f + z * (1.f - s));
  }
  if (activation == RELU6) return z <= 0.f ? Floats{} : z >= 6.f ? Floats{} : gradient;
  return z <= -3.f ? Floats{} : z < 3.f ? gradient * (z * (1.f / 3) + 0.5f) : gradient;
}
