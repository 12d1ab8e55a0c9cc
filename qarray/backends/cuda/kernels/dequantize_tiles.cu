// Decodes some bands of weights in the layout of tiles.cuh, padding included, for cuBLAS.
// A thread block takes one tile, and the four lanes along a line fill a sector at a time.
#include "tiles.cuh"

constexpr int THREADS = 256;

struct DequantizeTiles {
  Tiles tiles;
  void* out;  // C-contiguous, and whole tiles
  i64 first_band;
};

DEVICE void store_quad(void* out, i64 index, const u32 (&bits)[4]) {
  if (DTYPE == FLOAT32) *(Vector*)((u32*)out + index) = {{bits[0], bits[1], bits[2], bits[3]}};
  else *(Pair*)((u16*)out + index) = {{bits[0] | bits[1] << 16, bits[2] | bits[3] << 16}};
}

KERNEL(THREADS, 2) dequantize_tiles(ARGUMENT DequantizeTiles job) {
  const Tiles& tiles = job.tiles;
  const Codec codec(tiles.stored);
  const int slab = threadIdx.x / 32, lane = threadIdx.x % 32;
  const i64 band = blockIdx.x / tiles.depth_tiles, along = blockIdx.x - band * tiles.depth_tiles.value;
  const Vector* source = tiles.tile(job.first_band + band, along) + slab * 32 * lane_vectors();
  const int skipped_bits = lane & 2 ? Field(0, 0, 2).shift : 0;
  Vector vectors[2][4];
#pragma unroll
  for (int i = 0; i < 2 * lane_vectors(); i++) {
    vectors[i % 2][i / 2] = source[i / 2 * 32 + source_of_quad(lane) + i % 2];
  }

#pragma unroll
  for (int upper = 0; upper < 2; upper++) {
    const i64 line = band * TILE_N + 16 * slab + 8 * upper + lane / 4;
    const i64 first = (line * tiles.depth_tiles.value + along) * TILE_K + lane % 4 * 4;
    Scaling scaling = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (16 * step % GROUP == 0) {
        scaling = tiles.scaling(codec, job.first_band * TILE_N + line, along * TILE_K + 16 * step);
      }
      u32 bits[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const Field field(step, upper, i % 2);
        const u32 word = vectors[i / 2][field.word / 4].word[field.word % 4] >> skipped_bits;
        const float value = codec.value(word, field.shift);
        bits[i] = to_bits(codec.decode(value, scaling), DTYPE);
      }
      store_quad(job.out, first + 16 * step, bits);
    }
  }
}
