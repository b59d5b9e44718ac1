// Which weights dropout keeps: the hash that dropout.py defines.
#pragma once

#include "blocks.h"

INLINE Words mix(Words x) {
  x ^= x >> 16, x *= 0x85EBCA6B, x ^= x >> 13, x *= 0xC2B2AE35;
  return x ^ x >> 16;
}

// Each column's share of the hash; NULL without dropout.
static const Words *hash_columns(Scratch *scratch, const Call *call, Positions keys) {
  if (call->seeds.dtype == ABSENT) return NULL;
  Size columns = round_up(keys.count, GRAIN);
  Words *hashes = memset(take(scratch, columns), 0, columns * 4);
  memcpy(hashes, keys.index, keys.count * 4);
  for (Size v = 0; v < columns / LANES; v++)
    hashes[v] = mix(hashes[v] + ((const uint32_t *)call->seeds.data)[1]);
  return hashes;
}

INLINE Words hash_row(const Call *call, uint32_t query) {
  return mix((Words){0} + query + ((const uint32_t *)call->seeds.data)[0]);
}

// All ones where the weight is kept.
INLINE Words kept(Words row, Words columns, int32_t threshold) {
  return (Words)((Integers)(mix(row ^ columns) >> 8) >= threshold);
}

INLINE Floats only(Words keep, Floats x) { return (Floats)(keep & (Words)x); }
