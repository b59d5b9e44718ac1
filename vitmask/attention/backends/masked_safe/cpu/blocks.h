// A block of live queries, the spans of live keys that they see, and products that skip all other keys.
// R is the block's queries, C its columns of scores, S the head's live keys and E a width.
#pragma once

#include "masks.h"
#include "products.h"

#define BLOCK_ROWS 64
#define MAX_BLOCK_ROWS 80  // the last block takes the few rows that are left, such as a class token
#define SPAN_GRAIN (GRAIN > 16 ? GRAIN : 16)  // keys are kept or skipped this many at a time

// `count` of the head's live keys from `first` on, which are the block's columns from `column` on.
typedef struct {
  Size first, column, count;
} Span;

typedef struct {
  Positions queries, keys;
  Span *spans, *spans_end;
  Upcoming *next;  // for its products to fetch; NULL unless the heads are short
} Block;

#define EACH_SPAN(span, block) for (const Span *span = (block)->spans; span < (block)->spans_end; span++)

INLINE Positions keys_in(const Block *block, const Span *span) {
  return some_of(block->keys, span->column, span->count);
}

static Size floats_for_spans(Size keys) { return round_up((keys / SPAN_GRAIN + 1) * sizeof(Span) / 4, 16); }

static Block find_block(Scratch *scratch, const Call *call, const Live *live, Size first_query,
                        Upcoming *next) {
  Size rows = live->queries.count - first_query > MAX_BLOCK_ROWS ? BLOCK_ROWS : MAX_BLOCK_ROWS;
  Block block = {some_of(live->queries, first_query, rows), {take(scratch, live->keys.count), 0}};
  block.next = next;
  block.spans = block.spans_end = take(scratch, floats_for_spans(live->keys.count));
  Scratch rest = *scratch;
  uint8_t *seen = no_key_seen(&rest, call);
  if (live->has_holes)
    for (Size i = 0; i < block.queries.count; i++) mark_seen(call, block.queries.index[i], 0, seen);
  else
    memset(seen, 1, horizon(call, block.queries.index[block.queries.count - 1]));

  for (Size first = 0, last_end = -1; first < live->keys.count; first += SPAN_GRAIN) {
    Positions keys = some_of(live->keys, first, SPAN_GRAIN);
    bool is_seen = false;
    for (Size j = 0; j < keys.count; j++) is_seen |= seen[keys.index[j]];
    if (!is_seen) continue;
    if (first != last_end) *block.spans_end++ = (Span){first, block.keys.count, 0};
    block.spans_end[-1].count += round_up(keys.count, GRAIN);
    memcpy(block.keys.index + block.keys.count, keys.index, keys.count * sizeof *keys.index);
    block.keys.count += keys.count, last_end = first + SPAN_GRAIN;
  }
  return block;
}

// The products leave out most of the padding: they go no further than this many rows, or words deep.
INLINE Size in_whole_tiles(Size count) { return round_up(count, TILE_ROWS); }
INLINE Size words_deep(Size count) { return round_up(count, TILE_DEPTH) / PER_WORD; }

// (R, E) times the block's columns of (E, S).
static Matrix product_by_key(Scratch *scratch, const Block *block, Matrix left, Matrix right) {
  Matrix out = empty(scratch, left.rows, block->keys.count);
  Matrix used = some_rows(out, 0, in_whole_tiles(block->queries.count));
  EACH_SPAN(span, block)
    multiply(some_columns(used, span->column, span->count), left,
             some_columns(right, span->first, span->count), false, block->next);
  return out;
}

// (R, C) times the block's rows of (S, E).
static Matrix product_over_keys(Scratch *scratch, const Block *block, Matrix left, Matrix right) {
  Matrix out = empty(scratch, left.rows, right.columns);
  out.rows = in_whole_tiles(block->queries.count);
  EACH_SPAN(span, block) {
    Size depth = words_deep(keys_in(block, span).count);
    multiply(out, some_columns(left, span->column / PER_WORD, depth),
             some_rows(right, span->first / PER_WORD, depth), span != block->spans, block->next);
  }
  return out;
}

// Adds (E, R) times (R, C) to the block's columns of (E, S).
static void add_product_by_key(Matrix out, const Block *block, Matrix left, Matrix right) {
  right.rows = words_deep(block->queries.count);
  EACH_SPAN(span, block)
    multiply(some_columns(out, span->first, span->count), left,
             some_columns(right, span->column, span->count), true, block->next);
}
