// The activations that can be fused into a kernel, and their derivatives. Each passes a NaN on, as ATen's do.
#pragma once

#include "simd.h"

// Mirrors `Activation` in operators.py. linear.h takes the last two, and the other kernels the rest.
enum Activation : Index { IDENTITY, RELU, RELU6, SILU, HARD_SWISH, GELU, TANH_GELU };

INLINE Floats at_least(Floats x, float low) { return splat(low) > x ? splat(low) : x; }
INLINE Floats at_most(Floats x, float high) { return splat(high) < x ? splat(high) : x; }

constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the lowest bits.

// For |x| <= 80. exp(x) is 2^n * exp(r), where n is whole and |r| <= ln(2) / 2, and a Taylor series gives exp(r).
INLINE Floats exponential(Floats x) {
  const Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = splat(1.f / 24);  // Four terms suffice for bfloat16.
  if (PACK == 1) series += (r * (1.f / 720) + 1.f / 120) * r;
  UNROLLED for (float coefficient : {1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + coefficient;
  typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
  return series * (Floats)(((Bits)shifted + 127) << 23);
}

INLINE Floats sigmoid(Floats x) {
  const Floats result = 1.f / (1.f + exponential(at_most(at_least(-x, -80.f), 80.f)));
  return x < -80.f ? Floats{} : result;
}

// The normal distribution at `size`, which is |x| up to 8: its upper tail, and exp(-size^2 / 2).
struct Normal {
  Floats size, tail, bell;

  // With erfc by formula 7.1.26 of Abramowitz and Stegun, whose absolute error is under 1.5e-7.
  INLINE explicit Normal(Floats x)
      : size(at_most((Floats)((Ints)x & 0x7fffffff), 8)), bell(exponential(-0.5f * size * size)) {
    const Floats t = 1.f / (1.f + size * (0.3275911f * 0.70710678f));
    Floats series = t * (1.061405429f / 2) - 1.453152027f / 2;
    UNROLLED for (float coefficient : {1.421413741f, -0.284496736f, 0.254829592f}) series =
        series * t + coefficient / 2;
    tail = series * t * bell;
  }
};

constexpr float TANH_LINEAR = 1.59576912f, TANH_CUBIC = 0.044715f * TANH_LINEAR;

// For GELU and TANH_GELU.
INLINE Floats gelu(Activation form, Floats x) {
  if (form == TANH_GELU) return x * sigmoid(x * (TANH_LINEAR + TANH_CUBIC * x * x));
  const Normal normal(x);
  return at_least(x, 0) - normal.tail * normal.size;
}

INLINE Floats gelu_derivative(Activation form, Floats x) {
  if (form == TANH_GELU) {
    const Floats s = sigmoid(x * (TANH_LINEAR + TANH_CUBIC * x * x));
    return s + x * s * (1.f - s) * (TANH_LINEAR + 3 * TANH_CUBIC * x * x);
  }
  const Normal normal(x);
  const Floats below = normal.tail - normal.size * normal.bell * 0.39894228f;  // The derivative at -|x|.
  return x < 0.f ? below : 1.f - below;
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
