// x * gain + offset + other * other_gain, which is a batch norm with its residual sum, and also its input's gradient.
#pragma once

#include "windows.h"

extern "C" bool combine(const Images& x, const Half* other, const float* other_gain, Index rectify, Half* result,
                        Index threads) {
  return attempt([&] {
    constexpr Index BLOCK = 1 << 15;
    const Index size = x.count * x.height * x.width * x.channels;
    share(ceil_div(size, BLOCK), threads, [=](Index block, Index) {
      const Images images = x;  // A local copy stays in registers across the stores.
      const __m512 floor = _mm512_set1_ps(rectify ? 0 : -__builtin_inff());
      for (Index at = block * BLOCK, end = std::min(size, at + BLOCK), c = at % x.channels; at < end; at += LANES) {
        __m512 values = images.affine(widen(load(images.data + at)), c);
        if (other_gain) values = _mm512_fmadd_ps(widen(load(other + at)), _mm512_loadu_ps(other_gain + c), values);
        else if (other) values += widen(load(other + at));
        store(result + at, narrow(_mm512_max_ps(floor, values)));
        c = c + LANES == images.channels ? 0 : c + LANES;
      }
    });
  });
}
