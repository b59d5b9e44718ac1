// Float32 matrices in one thread's scratch memory, padded with zeros so that products have no ragged edge.
#pragma once

#include <string.h>

#include "vectors.h"

#ifdef PRODUCTS_AMX
#define GRAIN 32  // both sides of every matrix are multiples of this
#else
#define GRAIN LANES
#endif

typedef struct {
  float *data;
  Size rows, columns, stride;
} Matrix;

// Passed by value, whatever the callee takes from it is free again on return.
typedef struct {
  float *next, *end;
} Scratch;

INLINE float *row_of(Matrix matrix, Size row) { return matrix.data + row * matrix.stride; }

INLINE Matrix some_rows(Matrix matrix, Size first, Size count) {
  return (Matrix){row_of(matrix, first), count, matrix.columns, matrix.stride};
}

INLINE Matrix some_columns(Matrix matrix, Size first, Size count) {
  return (Matrix){matrix.data + first, matrix.rows, count, matrix.stride};
}

// Long rows are an odd number of cache lines apart, or a column would fall into one set of the cache.
static Size stride_for(Size columns) { return columns > 128 ? round_up(columns, 32) + 16 : columns; }

static Size floats_in(Size rows, Size columns) {
  return round_up(rows, GRAIN) * stride_for(round_up(columns, GRAIN));
}

static void *take(Scratch *scratch, Size floats) {
  float *start = scratch->next;
  scratch->next += round_up(floats, 16);
  if (scratch->next > scratch->end) __builtin_trap();
  return start;
}

static Matrix empty(Scratch *scratch, Size rows, Size columns) {
  rows = round_up(rows, GRAIN), columns = round_up(columns, GRAIN);
  return (Matrix){take(scratch, floats_in(rows, columns)), rows, columns, stride_for(columns)};
}

static void clear_from(Matrix matrix, Size row) {
  memset(row_of(matrix, row), 0, (matrix.rows - row) * matrix.stride * sizeof(float));
}

static Matrix zeros(Scratch *scratch, Size rows, Size columns) {
  Matrix matrix = empty(scratch, rows, columns);
  clear_from(matrix, 0);
  return matrix;
}

// Four columns of a row, and where registers are wide enough, those of the fourth row below it.
#if LANES == 4 || !__has_builtin(__builtin_shufflevector)
typedef Quad Strip;
#define ZIP(x, y, i) {x[i], y[i], x[i + 1], y[i + 1]}
INLINE Strip strip_at(Matrix matrix, Size i, Size j) { return *(Quad *)(row_of(matrix, i) + j); }
#else
typedef float Strip __attribute__((vector_size(32), aligned(4)));
#define ZIP(x, y, i) __builtin_shufflevector(x, y, i, i + 8, i + 1, i + 9, i + 4, i + 12, i + 5, i + 13)
INLINE Strip strip_at(Matrix matrix, Size i, Size j) {
  Quad upper = *(Quad *)(row_of(matrix, i) + j), lower = *(Quad *)(row_of(matrix, i + 4) + j);
  return __builtin_shufflevector(upper, lower, 0, 1, 2, 3, 4, 5, 6, 7);
}
#endif

INLINE void interleave(Strip *a, Strip *b) {
  Strip x = *a, y = *b;
  *a = (Strip)ZIP(x, y, 0), *b = (Strip)ZIP(x, y, 2);
}

static void transpose_into(Matrix to, Matrix from) {
  for (Size first = 0; first < from.rows; first += 16)
    for (Size j = 0; j < from.columns; j += 4)
      for (Size i = first; i < smaller(first + 16, from.rows); i += sizeof(Strip) / sizeof(float)) {
        Strip strips[4];
        for (int k = 0; k < 4; k++) strips[k] = strip_at(from, i + k, j);
        interleave(strips, strips + 2), interleave(strips + 1, strips + 3);
        interleave(strips, strips + 1), interleave(strips + 2, strips + 3);
        for (int k = 0; k < 4; k++) *(Strip *)(row_of(to, j + k) + i) = strips[k];
      }
}

static Matrix transposed(Scratch *scratch, Matrix from) {
  Matrix to = empty(scratch, from.columns, from.rows);
  transpose_into(to, from);
  return to;
}
