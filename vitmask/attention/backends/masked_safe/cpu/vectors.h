// Arithmetic on one register of floats, in the vector extensions that GCC and Clang share.
#pragma once

#include <math.h>
#include <stdint.h>

#if defined(PRODUCTS_AMX) || defined(PRODUCTS_AVX512_BF16)
#define BF16_PAIRS  // each 32-bit word of a product's operands holds two bf16 values
#endif

#if defined(BF16_PAIRS) || defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

typedef int64_t Size;
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2)));
typedef float Quad __attribute__((vector_size(16), aligned(4)));

#define INLINE static inline __attribute__((always_inline))

INLINE Size smaller(Size a, Size b) { return a < b ? a : b; }
INLINE Size larger(Size a, Size b) { return a > b ? a : b; }
INLINE Size round_up(Size size, Size unit) { return (size + unit - 1) / unit * unit; }

// Through integers, so that a pair of bf16 values keeps its bits.
INLINE Floats in_every_lane(const float *word) { return (Floats)((Words){0} + *(const uint32_t *)word); }

INLINE Floats where(Words condition, Floats yes, Floats no) {
  return (Floats)((condition & (Words)yes) | (~condition & (Words)no));
}

INLINE float sum_of_lanes(Floats x) {
  Quad total = {0};
  for (int i = 0; i < LANES / 4; i++) total += ((Quad *)&x)[i];
  return (total[0] + total[1]) + (total[2] + total[3]);
}

INLINE Quad larger_quad(Quad a, Quad b) {
  for (int i = 0; i < 4; i++) a[i] = a[i] > b[i] ? a[i] : b[i];
  return a;
}

// It passes over NaN. Whatever is subtracted from a NaN, the NaN still shows.
INLINE float largest_of(const Floats *row, Size vectors) {
  Floats top = (Floats){0} - INFINITY, other = top;  // from both ends, since each step waits for the last
  for (Size v = 0, w = vectors - 1; v <= w; v++, w--) {
    top = where((Words)(row[v] > top), row[v], top);
    other = where((Words)(row[w] > other), row[w], other);
  }
  top = where((Words)(other > top), other, top);
  Quad quad = ((Quad *)&top)[0];
  for (int i = 1; i < LANES / 4; i++) quad = larger_quad(quad, ((Quad *)&top)[i]);
  quad = larger_quad(quad, (Quad){quad[2], quad[3], quad[0], quad[1]});
  return quad[0] > quad[1] ? quad[0] : quad[1];
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. It is exactly 0 at -inf, and NaN at NaN.
INLINE Floats exp_of_negative(Floats x) {
  const float rounder = 0x1.8p23f + 127;  // adding it leaves n's biased exponent in the low bits
  const float ln2_head = 0x1.62e4p-1f, ln2_tail = (float)(0.6931471805599453 - 0x1.62e4p-1);
  Floats rounded = x * 1.442695041f + rounder, n = rounded - rounder;
  Floats r = x - n * ln2_head - n * ln2_tail;
  Floats series = r * (1.0f / 5040) + 1.0f / 720;
  series = (((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1) * r + 1;
  return where((Words)(x < -87.0f), (Floats){0}, series * (Floats)((Words)rounded << 23));
}

INLINE float power_of_two_below(float x) {
  union { float value; uint32_t bits; } number = {x};
  number.bits &= 0xFF800000;
  return number.value;
}

INLINE float from_bf16(uint16_t half) {
  union { uint32_t bits; float value; } number = {(uint32_t)half << 16};
  return number.value;
}

// To nearest, ties to even. The result is in the low half of each word.
INLINE Words rounded_to_bf16(Floats x) {
  Words bits = (Words)x;
  return ((bits + 0x7FFF + (bits >> 16 & 1)) | (Words)(x != x)) >> 16;
}

INLINE Halves narrowed(Floats x) { return __builtin_convertvector(rounded_to_bf16(x), Halves); }
