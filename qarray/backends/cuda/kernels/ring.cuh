// The ring of stages in shared memory through which a product's tiles pass along K.
#pragma once
#include "matrix.cuh"
#include "tiles.cuh"

constexpr int THREADS = 128;
constexpr int RING_BYTES = 82 << 10;  // as in geometry.py

// Padded, so that the rows of x which a warp reads together lie in different banks.
DEVICE int x_row_bytes() { return (TILE_K + 16) * size_of(DTYPE); }
DEVICE int stage_bytes(int grid_type) { return TILE_K / GROUP * grid_bytes(grid_type); }

DEVICE int stage_bytes() {
  return 16 * tile_vectors() + TILE * x_row_bytes() + stage_bytes(SCALE) + stage_bytes(affine_type());
}
DEVICE int stage_count() { return greater(lesser(RING_BYTES / stage_bytes(), 4), 2); }

struct Stage {
  u8 *words, *x, *scales, *affine;

  DEVICE Stage(int index) {
    words = dynamic_shared() + index * stage_bytes();
    x = words + 16 * tile_vectors();
    scales = x + TILE * x_row_bytes();
    affine = scales + stage_bytes(SCALE);
  }

  // Moves on along K, by whole vectors.
  DEVICE void skip(int steps) {
    words += 16 * 32 * lane_vectors() * steps / STEPS, x += 16 * steps * size_of(DTYPE);
    if (GROUP == TILE_K) return;
    scales += stage_bytes(SCALE) * steps / STEPS, affine += stage_bytes(affine_type()) * steps / STEPS;
  }
};

// Waits until this thread's copies into the oldest stage have landed.
DEVICE void wait_for_stage() {
  if (stage_count() == 4) wait_for_copies<2>();
  else if (stage_count() == 3) wait_for_copies<1>();
  else wait_for_copies<0>();
}

// This thread's share of each tile in turn. Every address is worked out once, and then stepped.
// Eight threads copy 128 bytes of a row of x at a time.
struct Fetcher {
  static constexpr int ROWS_AT_ONCE = THREADS / 8, PIECE = 128;

  const u8 *words, *x, *scales, *affine;
  i64 x_step;     // bytes between this thread's rows
  int rows_left;  // from its first on
  int whole_tiles, last_bytes;  // that are left of a row
  int tiles_left;               // until the scales change

  static DEVICE u32 first_row() { return threadIdx.x / 8; }
  static DEVICE u32 first_byte() { return threadIdx.x % 8 * 16; }
  static DEVICE int at_most_int(i64 count) { return lesser<i64>(count, 1 << 30); }

  DEVICE Fetcher(const Tiles& w, i64 band, i64 tile, const Matrix& a, i64 row, int rows) {
    const int size = size_of(DTYPE), mine = 16 * threadIdx.x;
    const i64 column = tile * TILE_K, cell = column / w.edge, grid_row = band * w.scale_rows + cell;
    words = (const u8*)w.tile(band, tile) + mine;
    scales = (const u8*)w.stored.scales + grid_row * grid_bytes(SCALE) + mine;
    affine = (const u8*)w.stored.affine + grid_row * grid_bytes(affine_type()) + mine;
    tiles_left = at_most_int(((cell + 1) * w.edge.value - column) / TILE_K);
    x = (const u8*)a.data + ((row + first_row()) * a.row_stride + column) * size + first_byte();
    x_step = ROWS_AT_ONCE * a.row_stride * size;
    rows_left = rows - first_row();
    whole_tiles = at_most_int(a.columns / TILE_K - tile), last_bytes = a.columns % TILE_K * size;
  }

  static DEVICE void copy(u8* target, const u8* source, int bytes) {
    target += 16 * threadIdx.x;
#pragma unroll
    for (int i = 0; i < bytes; i += 16 * THREADS) {
      if (i + 16 * THREADS <= bytes || 16 * threadIdx.x < bytes - i) copy_async(target + i, source + i, 16);
    }
  }

  // Rows past the last are not filled, since they reach no result.
  DEVICE void copy_whole_rows(u8* target) const {
    const u8* source = x;
#pragma unroll
    for (int row = 0; row < TILE; row += ROWS_AT_ONCE, source += x_step) {
#pragma unroll
      for (int i = 0; i < TILE_K * size_of(DTYPE); i += PIECE) {
        if (row < rows_left) copy_async(target + row * x_row_bytes() + i, source + i, 16);
      }
    }
  }

  // With zeros after the end. This is apart since a size that varies takes many more instructions.
  DEVICE void copy_ends_of_rows(u8* target) const {
    const u8* source = x;
#pragma unroll 1
    for (int row = 0; row < rows_left; row += ROWS_AT_ONCE, source += x_step) {
#pragma unroll 1
      for (int i = 0; i < TILE_K * size_of(DTYPE); i += PIECE) {
        const int bytes = greater(lesser<int>(last_bytes - first_byte() - i, 16), 0);
        copy_async(target + row * x_row_bytes() + i, bytes ? source + i : words, bytes);
      }
    }
  }

  DEVICE void fetch(const Stage& stage, const Tiles& w) {
    copy(stage.words, words, 16 * tile_vectors());
    copy(stage.scales, scales, stage_bytes(SCALE));
    copy(stage.affine, affine, stage_bytes(affine_type()));
    u8* rows = stage.x + first_row() * x_row_bytes() + first_byte();
    if (whole_tiles-- > 0) copy_whole_rows(rows);
    else copy_ends_of_rows(rows);
    words += 16 * tile_vectors(), x += TILE_K * size_of(DTYPE);
    if (GROUP == TILE_K && --tiles_left > 0) return;
    scales += stage_bytes(SCALE), affine += stage_bytes(affine_type());
    tiles_left = at_most_int(w.edge.value / TILE_K);
  }
};
