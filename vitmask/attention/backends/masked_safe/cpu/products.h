// Matrix products with float32 sums, on AMX tiles, AVX-512's bf16 dot product, or plain multiply-adds.
#pragma once

#include <stdbool.h>

#include "tensors.h"

#ifdef BF16_PAIRS
#include <immintrin.h>

#define PER_WORD 2  // values in each word of an operand

// A left operand pairs neighbouring columns. It overwrites `space`, which may be the matrix itself.
static Matrix as_left_in(Matrix space, Matrix matrix) {
  for (Size i = 0; i < matrix.rows; i++)
    for (Size v = 0; v < matrix.columns / LANES; v++)
      ((Halves *)row_of(space, i))[v] = narrowed(((Floats *)row_of(matrix, i))[v]);
  return (Matrix){space.data, matrix.rows, matrix.columns / 2, space.stride};
}

// A right operand pairs neighbouring rows. It overwrites the matrix.
static Matrix as_right(Matrix matrix) {
  matrix.rows /= 2;
  for (Size i = 0; i < matrix.rows; i++) {
    Floats *even = (Floats *)row_of(matrix, 2 * i), *odd = (Floats *)row_of(matrix, 2 * i + 1);
    for (Size v = 0; v < matrix.columns / LANES; v++)
      ((Words *)row_of(matrix, i))[v] = rounded_to_bf16(even[v]) | rounded_to_bf16(odd[v]) << 16;
  }
  return matrix;
}
#else
#define PER_WORD 1
static Matrix as_left_in(Matrix space, Matrix matrix) { return (void)space, matrix; }
static Matrix as_right(Matrix matrix) { return matrix; }
#endif

static Matrix as_left(Matrix matrix) { return as_left_in(matrix, matrix); }

#ifdef PRODUCTS_AMX

#define TILE_ROWS 32
#define TILE_DEPTH 32

static void begin_products(void) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t bytes_per_row[16];
    uint8_t rows[16];
  } eight_full_tiles = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&eight_full_tiles);
}

static void end_products(void) { _tile_release(); }

#define TILE_AT(matrix, i, j) row_of(matrix, i) + (j), matrix.stride * sizeof(float)
#define LOAD(tile, ...) _tile_loadd(tile, __VA_ARGS__)
#define STORE(tile, ...) _tile_stored(tile, __VA_ARGS__)

// Tiles 0 to 3 hold a 32 x 32 block of the result, 4 and 5 the left operand, and 6 and 7 the right.
static void multiply(Matrix out, Matrix left, Matrix right, bool accumulate, Upcoming *next) {
  (void)next;
  __asm__ volatile("" ::: "memory");  // GCC does not know that a tile load reads memory
  for (Size j = 0; j < out.columns; j += 32)
    for (Size i = 0; i < out.rows; i += 32) {
      if (accumulate) {
        LOAD(0, TILE_AT(out, i, j));
        LOAD(1, TILE_AT(out, i, j + 16));
        LOAD(2, TILE_AT(out, i + 16, j));
        LOAD(3, TILE_AT(out, i + 16, j + 16));
      } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
      }
      for (Size k = 0; k < right.rows; k += 16) {
        LOAD(4, TILE_AT(left, i, k));
        LOAD(6, TILE_AT(right, k, j));
        _tile_dpbf16ps(0, 4, 6);
        LOAD(7, TILE_AT(right, k, j + 16));
        _tile_dpbf16ps(1, 4, 7);
        LOAD(5, TILE_AT(left, i + 16, k));
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      STORE(0, TILE_AT(out, i, j));
      STORE(1, TILE_AT(out, i, j + 16));
      STORE(2, TILE_AT(out, i + 16, j));
      STORE(3, TILE_AT(out, i + 16, j + 16));
    }
}

#else

#define TILE_ROWS 4
#define TILE_DEPTH PER_WORD
#define TILE_VECTORS (LANES == 16 ? 4 : 3)  // the sums and their operands must fit the registers
#define DEPTH 128                           // so that a panel of the right operand stays in L1

static void begin_products(void) {}
static void end_products(void) {}

INLINE Floats multiply_add(Floats sum, Floats left, Floats right) {
#ifdef BF16_PAIRS
  return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)left, (__m512bh)right);
#else
  return sum + left * right;
#endif
}

// `vectors` is a constant wherever this is inlined, so the inner loops unroll and `sums` stays in registers.
INLINE void multiply_panel(const int vectors, Matrix out, Matrix left, Matrix right, bool accumulate,
                           Upcoming *next) {
  for (Size first = 0; first < out.rows; first += TILE_ROWS) {
    if (next)
      prefetch_some(next);
    else
      for (Size i = first; i < first + TILE_ROWS; i++)  // for the next panel: no prefetcher follows columns
        for (int v = vectors; v < 2 * vectors; v += 16 / LANES) {
          __builtin_prefetch((Floats *)row_of(out, i) + v);
          if (i < right.rows) __builtin_prefetch((Floats *)row_of(right, i) + v);
        }
    Floats sums[TILE_ROWS][4] = {0}, row[4];
#pragma GCC unroll 8
    for (Size k = 0; k < right.rows; k++) {
      for (int v = 0; v < vectors; v++) row[v] = ((Floats *)row_of(right, k))[v];
      for (int i = 0; i < TILE_ROWS; i++) {
        Floats factor = in_every_lane(row_of(left, first + i) + k);
        for (int v = 0; v < vectors; v++) sums[i][v] = multiply_add(sums[i][v], factor, row[v]);
      }
    }
    for (int i = 0; i < TILE_ROWS; i++)
      for (int v = 0; v < vectors; v++) {
        Floats *target = (Floats *)row_of(out, first + i) + v;
        *target = accumulate ? *target + sums[i][v] : sums[i][v];
      }
  }
}

static void multiply(Matrix out, Matrix left, Matrix right, bool accumulate, Upcoming *next) {
  for (Size k = 0; k < right.rows; k += DEPTH)
    for (Size j = 0, vectors; j < out.columns; j += vectors * LANES) {
      Size remaining = (out.columns - j) / LANES;  // a last panel of one vector would run at half speed
      vectors = remaining == TILE_VECTORS + 1 ? TILE_VECTORS - 1 : smaller(remaining, TILE_VECTORS);
      Matrix to = out, a = left, b = right;
      to.data += j, a.data += k, b.data += k * b.stride + j, b.rows = smaller(DEPTH, right.rows - k);
      switch (vectors) {
        case 1: multiply_panel(1, to, a, b, accumulate || k, next); break;
        case 2: multiply_panel(2, to, a, b, accumulate || k, next); break;
        case 3: multiply_panel(3, to, a, b, accumulate || k, next); break;
        default: multiply_panel(TILE_VECTORS, to, a, b, accumulate || k, next);
      }
    }
}

#endif
