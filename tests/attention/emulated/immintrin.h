// Intel's bf16 instructions in plain C, so that the code around them runs on any CPU.
#include <stdint.h>
#include <string.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));

static float widened(uint16_t half) {
  union { uint32_t bits; float value; } word = {(uint32_t)half << 16};
  return word.value;
}

static __attribute__((noinline)) void add_pair_products(float *sums, const uint16_t *a, int a_step,
                                                        const uint16_t *b) {
  for (int n = 0; n < 16; n++)
    for (int half = 1; half >= 0; half--) sums[n] += widened(a[n * a_step + half]) * widened(b[2 * n + half]);
}

#define _mm512_dpbf16_ps(sum, left, right)                                  \
  ({                                                                        \
    __m512 sums_ = sum;                                                     \
    __m512bh a_ = left, b_ = right;                                         \
    add_pair_products((float *)&sums_, (uint16_t *)&a_, 2, (uint16_t *)&b_); \
    sums_;                                                                  \
  })

// The real unit faults on a tile that is not configured, or whose shape does not fit the instruction.
static __thread uint8_t tile_config[64], tile_data[8][16][64];

static void *tile_row(int tile, int row) {
  uint16_t bytes_per_row;
  memcpy(&bytes_per_row, tile_config + 16 + 2 * tile, 2);
  if (tile_config[0] != 1 || bytes_per_row != 64 || tile_config[48 + tile] != 16) __builtin_trap();
  return tile_data[tile][row];
}

static void _tile_loadconfig(const void *config) { memcpy(tile_config, config, 64); }
static void _tile_release(void) { memset(tile_config, 0, 64); }
static void _tile_zero(int tile) { memset(tile_row(tile, 0), 0, 16 * 64); }

static void _tile_loadd(int tile, const void *base, long stride) {
  for (int row = 0; row < 16; row++) memcpy(tile_row(tile, row), (const char *)base + row * stride, 64);
}

static void _tile_stored(int tile, void *base, long stride) {
  for (int row = 0; row < 16; row++) memcpy((char *)base + row * stride, tile_row(tile, row), 64);
}

static void _tile_dpbf16ps(int sums, int left, int right) {
  for (int m = 0; m < 16; m++)
    for (int k = 0; k < 16; k++)
      add_pair_products(tile_row(sums, m), (uint16_t *)tile_row(left, m) + 2 * k, 0, tile_row(right, k));
}
