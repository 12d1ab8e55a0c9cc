// Moves 4-bit weights into the layout of tiles.cuh, or back. A thread block takes one tile.
#include "tiles.cuh"

constexpr int THREADS = 256, LINE_WORDS = TILE_K / 8;

struct Shuffle {
  u32 *words, *tiled_words;
  void *scales, *tiled_scales;
  i64 lines, line_words, line_scales, word_stride, scale_stride, scale_rows;
  Divisor depth_tiles;
  int inverse;
};

// Where the codes at (line, 2 * pair) and the next column lie in a tile. mma gives lane 4g + t
// rows g and g + 8 and columns 2t and 2t + 8, each with its neighbour, the rows changing first.
struct Place {
  int word, reg;

  DEVICE Place(int line, int pair) {
    const int lane = line % 8 * 4 + pair % 4, step = pair / 8;
    word = ((line / 16 * 2 + step / 4) * 32 + lane) * 4 + step % 4;
    reg = line / 8 % 2 + pair / 4 % 2 * 2;
  }
};

DEVICE void move_scales(const Shuffle& job, i64 band, i64 tile) {
  const int line = threadIdx.x % TILE_N, rows_at_once = THREADS / TILE_N;
  for (i64 row = tile * rows_at_once + threadIdx.x / TILE_N; row < job.scale_rows;
       row += job.depth_tiles.value * rows_at_once) {
    const i64 plain = (band * TILE_N + line) * job.scale_stride + row;
    const i64 tiled = (band * job.scale_rows + row) * TILE_N + line;
    const bool real = band * TILE_N + line < job.lines && row < job.line_scales;
    if (!job.inverse) {
      store_bits(job.tiled_scales, tiled, SCALE, real ? load_bits(job.scales, plain, SCALE) : 0);
    } else if (real) {
      store_bits(job.scales, plain, SCALE, load_bits(job.tiled_scales, tiled, SCALE));
    }
  }
}

KERNEL(THREADS, 4) shuffle(ARGUMENT Shuffle job) {
  __shared__ u32 staged[TILE_WORDS];
  const i64 band = blockIdx.x / job.depth_tiles, tile = blockIdx.x - band * job.depth_tiles.value;
  u32* tiled = job.tiled_words + (i64)blockIdx.x * TILE_WORDS;
  for (int i = threadIdx.x; i < TILE_WORDS; i += THREADS) staged[i] = job.inverse ? tiled[i] : 0;
  __syncthreads();

  for (int i = threadIdx.x; i < TILE_WORDS; i += THREADS) {
    const i64 line = band * TILE_N + i / LINE_WORDS, column = tile * LINE_WORDS + i % LINE_WORDS;
    if (line >= job.lines || column >= job.line_words) continue;
    u32* plain = job.words + line * job.word_stride + column;
    u32 word = job.inverse ? 0 : *plain;
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
      const Place place(i / LINE_WORDS, i % LINE_WORDS * 4 + pair);
      const int low = 4 * nibble_of(place.reg, 0), high = 4 * nibble_of(place.reg, 1);
      if (job.inverse) {
        const u32 source = staged[place.word];
        word |= ((source >> low & 15) | (source >> high & 15) << 4) << 8 * pair;
      } else {
        const u32 codes = word >> 8 * pair;
        atomicOr(staged + place.word, (codes & 15) << low | (codes >> 4 & 15) << high);
      }
    }
    if (job.inverse) *plain = word;
  }
  move_scales(job, band, tile);
  if (job.inverse) return;
  __syncthreads();
  for (int i = threadIdx.x; i < TILE_WORDS; i += THREADS) tiled[i] = staged[i];
}
