// The preshuffled layout of 4-bit weights [N, K], and the end of a product on them.
//
//   words   [N / 128][K / 128]   a tile: 8 KiB that one thread block copies as it lies
//           [8]                  16 lines
//           [2]                  64 codes of each
//           [32]                 a lane
//           [4]                  a word: that lane's operand for one mma over 16 codes
//   scales  [N / 128][blocks along K][128]
//
// Both are padded with zeros to whole tiles.
#pragma once
#include "codec.cuh"
#include "addressing.cuh"
#include "matrix.cuh"

constexpr int TILE_N = 128, TILE_K = 128, TILE_WORDS = TILE_N * TILE_K / 8;

// Integers decode two nibbles 16 bits apart at a time, and tables two neighbours.
DEVICE bool decodes_by_arithmetic() { return KIND == SIGNED || KIND == UNSIGNED; }

// The nibble that holds half `half` of register `reg` of the mma's first operand.
DEVICE int nibble_of(int reg, int half) {
  return decodes_by_arithmetic() ? reg + 4 * half : 2 * reg + half;
}

struct TensorMatmul {
  Matrix x, out;  // the rows of x are contiguous and start on 16 bytes
  const u32* words;
  const void* scales;
  const float* global_scale;
  i64 scale_rows, depth_tiles;
  Divisor edge, row_tiles;
  const void* x_scales;  // one for each `x_height` rows of x
  const float* x_global_scale;
  i64 x_scale_stride;
  Divisor x_height;
  int x_scale_type;
  int splits;
  i64 split_tiles;  // tiles along K for each split
  float* partials;  // [splits][M][N], if there are several
  u32 table[8];     // the low bytes of the 16 values in the type of x, then their high bytes
};

// The scales that a whole row of the result shares.
struct RowScales {
  float weights, activations;

  DEVICE RowScales(const TensorMatmul& job, i64 row) {
    weights = job.global_scale ? *job.global_scale : 1.0f;
    activations = load_number(job.x_scales, row / job.x_height * job.x_scale_stride,
                              job.x_scale_type);
    if (job.x_global_scale) activations *= *job.x_global_scale;
  }
  DEVICE float apply(float sum) const { return sum * weights * activations; }
};
