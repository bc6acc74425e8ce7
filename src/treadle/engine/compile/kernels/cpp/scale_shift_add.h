// x * scale + shift + other * other_scale: a batch norm plus a residual, or the gradient of a batch norm's input.
#pragma once

#include "images.h"

extern "C" bool scale_shift_add(const Images& x, const BF16* other, const float* other_scale, Index relu, BF16* result,
                                Index threads) {
  return catch_bad_alloc([&] {
    constexpr Index BLOCK = 1 << 15;
    const Index size = x.count * x.height * x.width * x.channels;
    parallel_for(ceil_div(size, BLOCK), threads, [=](Index block, Index) {
      const Images images = x;  // A local copy stays in registers across the stores.
      const __m512 floor = _mm512_set1_ps(relu ? 0 : -__builtin_inff());
      for (Index at = block * BLOCK, end = std::min(size, at + BLOCK), c = at % x.channels; at < end; at += LANES) {
        __m512 values = images.affine(to_float(load(images.data + at)), c);
        if (other_scale) values = _mm512_fmadd_ps(to_float(load(other + at)), _mm512_loadu_ps(other_scale + c), values);
        else if (other) values += to_float(load(other + at));
        store(result + at, to_bf16(_mm512_max_ps(floor, values)));
        c = c + LANES == images.channels ? 0 : c + LANES;
      }
    });
  });
}
