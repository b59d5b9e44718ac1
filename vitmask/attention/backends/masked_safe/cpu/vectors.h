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

// All ones in the lanes of a row's vector `v` that lie before its column `end`.
INLINE Words lanes_before(Size v, Size end) {
  Integers lanes;
  for (int i = 0; i < LANES; i++) lanes[i] = i;
  return (Words)(lanes < (int32_t)(end - v * LANES));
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

INLINE Floats larger_lanes(Floats a, Floats b) {
#if LANES == 8 && defined(__AVX2__)
  return __builtin_ia32_maxps256(a, b);  // GCC does not find this in the line below
#else
  return where((Words)(a > b), a, b);
#endif
}

// It passes over NaN. Whatever is subtracted from a NaN, the NaN still shows.
INLINE float largest_of(const Floats *row, Size vectors) {
  Floats top = (Floats){0} - INFINITY, other = top;  // from both ends, since each step waits for the last
  for (Size v = 0, w = vectors - 1; v <= w; v++, w--)
    top = larger_lanes(row[v], top), other = larger_lanes(row[w], other);
  top = larger_lanes(other, top);
  Quad quad = ((Quad *)&top)[0];
  for (int i = 1; i < LANES / 4; i++) quad = larger_quad(quad, ((Quad *)&top)[i]);
  quad = larger_quad(quad, (Quad){quad[2], quad[3], quad[0], quad[1]});
  return quad[0] > quad[1] ? quad[0] : quad[1];
}

#define AT_ONCE 4  // one vector's long chain of dependent steps would leave the CPU half idle
#define EACH(k) for (int k = 0; k < AT_ONCE; k++)

// Turns each x <= 0 into e^x, as 2^n e^r with |r| <= ln(2) / 2. It is exactly 0 at -inf, and NaN at NaN.
INLINE void exp_of_negative(Floats x[AT_ONCE]) {
  const float rounder = 0x1.8p23f + 127;  // adding it leaves n's biased exponent in the low bits
  const float ln2_head = 0x1.62e4p-1f, ln2_tail = (float)(0.6931471805599453 - 0x1.62e4p-1);
  const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Floats rounded[AT_ONCE], r[AT_ONCE], series[AT_ONCE];
  EACH(k) rounded[k] = x[k] * 1.442695041f + rounder;
  EACH(k) r[k] = x[k] - (rounded[k] - rounder) * ln2_head - (rounded[k] - rounder) * ln2_tail;
  EACH(k) series[k] = r[k] * (1.0f / 5040) + 1.0f / 720;
  for (int term = 0; term < 6; term++) EACH(k) series[k] = series[k] * r[k] + terms[term];
  EACH(k) x[k] = where((Words)(x[k] < -87.0f), (Floats){0}, series[k] * (Floats)((Words)rounded[k] << 23));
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
