// Moves weights into the layout of tiles.cuh, or back. A thread block takes one tile, and a layer of
// the grid one matrix of a stack.
//
// Going in, codes are widened to their fields and scales are repeated for each line and each
// stretch of `tiles.edge`. Only weights that need neither ever go back.
#include "tiles.cuh"
#include "fields.cuh"

constexpr int THREADS = 256;

struct Shuffle {
  Tiles tiles;
  Stored plain;
  Offsets stride;  // between lines of the plain words, and rows of its grids
  Offsets matrix_stride;
  Divisor height, edge;
  int inverse;
};

// Two neighbouring codes, and zeros after the end of a line.
DEVICE u32 load_pair(const Shuffle& job, i64 line, i64 column) {
  const i64 left = job.tiles.depth - column;
  if (line >= job.tiles.lines || left <= 0) return 0;
  const u32* words = job.plain.words + line * job.stride.words;
  if (32 % BITS == 0 || left >= 2) return load_fields(words, column, 2);
  return load_fields(words, column, 1) & ((1 << BITS) - 1);
}

DEVICE u32 widened(u32 code) {
  code &= (1 << BITS) - 1;
  const bool negative = KIND == SIGNED && code >> (BITS - 1);
  return negative ? code | ((1 << field_bits()) - (1 << BITS)) : code;
}

DEVICE void tile_words(const Shuffle& job, i64 band, i64 along) {
  const int slab = threadIdx.x / 32, lane = threadIdx.x % 32;
  const i64 line = band * TILE_N + 16 * slab + lane / 4, column = along * TILE_K + lane % 4 * 2;
  Vector vectors[4] = {};
#pragma unroll
  for (int turn = 0; turn < 2 * STEPS; turn++) {
    const int step = turn / 2, upper = turn % 2;
    const u32 pairs[2] = {load_pair(job, line + 8 * upper, column + 16 * step),
                          load_pair(job, line + 8 * upper, column + 16 * step + 8)};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Field field(step, upper, i);
      vectors[field.word / 4].word[field.word % 4] |= widened(pairs[i / 2] >> i % 2 * BITS) << field.shift;
    }
  }
  Vector* target = job.tiles.tile(band, along) + slab * 32 * lane_vectors() + lane;
#pragma unroll
  for (int i = 0; i < lane_vectors(); i++) target[32 * i] = vectors[i];
}

DEVICE void untile_words(const Shuffle& job, i64 band, i64 along) {
  const int codes = 32 / field_bits(), line_words = TILE_K / codes;
#pragma unroll 1
  for (int i = threadIdx.x; i < TILE_N * line_words; i += THREADS) {
    const i64 line = band * TILE_N + i / line_words, index = along * line_words + i % line_words;
    if (line >= job.tiles.lines || index * codes >= job.tiles.depth) continue;
    u32 word = 0;
#pragma unroll
    for (int j = 0; j < codes; j++) word |= job.tiles.code(line, index * codes + j) << j * BITS;
    job.plain.words[line * job.stride.words + index] = word;
  }
}

// The thread blocks of a band share its rows of scales.
DEVICE void move_grid(const Shuffle& job, void* plain, i64 stride, void* tiled, int type, i64 band,
                      i64 along) {
  if (type == UNIT) return;
  const Tiles& tiles = job.tiles;
  const i64 line = band * TILE_N + threadIdx.x % TILE_N, rows_at_once = THREADS / TILE_N;
#pragma unroll 1
  for (i64 row = along * rows_at_once + threadIdx.x / TILE_N; row < tiles.scale_rows;
       row += tiles.depth_tiles.value * rows_at_once) {
    const i64 column = row * tiles.edge.value;
    const i64 cell = line / job.height * stride + column / job.edge;
    const i64 place = (band * tiles.scale_rows + row) * TILE_N + place_in_grid(threadIdx.x % TILE_N);
    const bool real = line < tiles.lines && column < tiles.depth;
    if (!job.inverse) store_bits(tiled, place, type, real ? load_bits(plain, cell, type) : 0);
    else if (real) store_bits(plain, cell, type, load_bits(tiled, place, type));
  }
}

DEVICE Shuffle of_matrix(Shuffle job, i64 matrix) {
  const Offsets& stride = job.matrix_stride;
  job.tiles = job.tiles.of_matrix(matrix);
  job.plain.words += matrix * stride.words;
  job.plain.scales = (void*)((u64)job.plain.scales + matrix * stride.scales * size_of(SCALE));
  job.plain.affine = (void*)((u64)job.plain.affine + matrix * stride.affine * size_of(affine_type()));
  return job;
}

KERNEL(THREADS, 2) shuffle(ARGUMENT Shuffle job) {
  const Shuffle one = of_matrix(job, blockIdx.y);
  const Stored &plain = one.plain, &tiled = one.tiles.stored;
  const i64 band = blockIdx.x / one.tiles.depth_tiles;
  const i64 along = blockIdx.x - band * one.tiles.depth_tiles.value;
  if (one.inverse) untile_words(one, band, along);
  else tile_words(one, band, along);
  move_grid(one, plain.scales, one.stride.scales, tiled.scales, SCALE, band, along);
  move_grid(one, plain.affine, one.stride.affine, tiled.affine, affine_type(), band, along);
}
