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

INLINE void interleave(Quad *a, Quad *b) {
  Quad x = *a, y = *b;
  *a = (Quad){x[0], y[0], x[1], y[1]};
  *b = (Quad){x[2], y[2], x[3], y[3]};
}

static void transpose_into(Matrix to, Matrix from) {
  for (Size first = 0; first < from.rows; first += 16)
    for (Size j = 0; j < from.columns; j += 4)
      for (Size i = first; i < smaller(first + 16, from.rows); i += 4) {
        Quad quads[4];
        for (int k = 0; k < 4; k++) quads[k] = *(Quad *)(row_of(from, i + k) + j);
        interleave(quads, quads + 2), interleave(quads + 1, quads + 3);
        interleave(quads, quads + 1), interleave(quads + 2, quads + 3);
        for (int k = 0; k < 4; k++) *(Quad *)(row_of(to, j + k) + i) = quads[k];
      }
}

static Matrix transposed(Scratch *scratch, Matrix from) {
  Matrix to = empty(scratch, from.columns, from.rows);
  transpose_into(to, from);
  return to;
}
