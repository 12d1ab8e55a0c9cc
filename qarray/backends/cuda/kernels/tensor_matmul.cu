// out = x @ w.T on tensor cores, for 16-bit x and 4-bit w in the layout of tiles.cuh.
//
// The weights are the mma's 16-row operand, so that few rows of x waste little. A thread block
// computes 128 lines of w by TILE rows of x, a warp 32 of those lines. Tiles along K pass through a
// ring of stages, each [ words | x | scales ]. The mma sees unscaled table values; the float32 sum
// over each GROUP codes is scaled afterwards.
#include "tiles.cuh"

constexpr int THREADS = 128, STAGES = TILE <= 32 ? 4 : 3;
constexpr int SLABS = 2;          // of 16 lines, for each warp
constexpr int OCTETS = TILE / 8;  // of rows of x
constexpr int ROW_VECTORS = TILE_K * 2 / 16;
constexpr int WORD_VECTORS = TILE_WORDS / 4, X_VECTORS = TILE * ROW_VECTORS;

typedef float Sums[SLABS][OCTETS][4];

DEVICE int group_vectors() { return TILE_N * size_of(SCALE) / 16; }

struct Stage {
  Vector *words, *x, *scales;

  DEVICE Stage(int index) {
    const int vectors = WORD_VECTORS + X_VECTORS + TILE_K / GROUP * group_vectors();
    words = (Vector*)dynamic_shared() + index * vectors;
    x = words + WORD_VECTORS;
    scales = x + X_VECTORS;
  }

  // Swizzled, so that the 8 rows which ldmatrix reads together lie in different banks.
  DEVICE Vector* x_vector(int row, int part) const {
    return x + row * ROW_VECTORS + (part ^ row % 8);
  }
};

DEVICE void fetch(const Stage& stage, const TensorMatmul& job, i64 band, i64 first_row, i64 tile) {
  const int thread = threadIdx.x;
  const Vector* words = (const Vector*)job.words + (band * job.depth_tiles + tile) * WORD_VECTORS;
#pragma unroll
  for (int i = 0; i < WORD_VECTORS; i += THREADS) {
    copy_async(stage.words + i + thread, words + i + thread, 16);
  }

  const int part = thread % ROW_VECTORS;
  const i64 column = tile * TILE_K + part * 8;
  const int bytes = 2 * lesser<i64>(job.x.columns - column, 8);
  // Unrolled, the tallest tile would keep an address for each row in registers.
#pragma unroll(TILE < 64 ? 4 : 1)
  for (int i = 0; i < TILE; i += THREADS / ROW_VECTORS) {
    const int row = i + thread / ROW_VECTORS;
    const bool real = job.x.holds(first_row + row, column);
    const i64 index = real ? (first_row + row) * job.x.row_stride + column : 0;
    copy_async(stage.x_vector(row, part), (const u16*)job.x.data + index, real ? bytes : 0);
  }

  const i64 scale_row = GROUP < TILE_K ? tile * (TILE_K / GROUP) : tile * TILE_K / job.edge;
  const Vector* scales =
      (const Vector*)job.scales + (band * job.scale_rows + scale_row) * group_vectors();
  for (int i = thread; i < TILE_K / GROUP * group_vectors(); i += THREADS) {
    copy_async(stage.scales + i, scales + i, 16);
  }
}

// Each nibble becomes the mantissa of a number whose last place is 1, which is then subtracted.
DEVICE void decode_integers(u32 (&operand)[4], u32 word) {
  const u32 anchor = (DTYPE == FLOAT16 ? 0x64006400 : 0x43004300) | (KIND == SIGNED ? 0x80008 : 0);
#pragma unroll
  for (int reg = 0; reg < 4; reg++) {
    const u32 pair = and_xor(word >> 4 * reg, 0x000f000f, anchor);
    operand[reg] = DTYPE == FLOAT16 ? subtract_float16_pairs(pair, anchor)
                                    : subtract_bfloat16_pairs(pair, anchor);
  }
}

// A byte permutation looks up four nibbles among 8 bytes; their top bits choose between two such.
DEVICE void decode_by_table(u32 (&operand)[4], u32 word, const u32 (&table)[8]) {
  const u32 entries = word & 0x77777777, halves = and_xor(word >> 1, 0x44444444, 0x32103210);
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const u32 entry = entries >> 16 * i, half = halves >> 16 * i;
    const u32 low = __byte_perm(__byte_perm(table[0], table[1], entry),
                                __byte_perm(table[2], table[3], entry), half);
    const u32 high = __byte_perm(__byte_perm(table[4], table[5], entry),
                                 __byte_perm(table[6], table[7], entry), half);
    operand[2 * i] = __byte_perm(low, high, 0x5140);
    operand[2 * i + 1] = __byte_perm(low, high, 0x7362);
  }
}

// Adds the products over the 16 codes of step `step`.
DEVICE void multiply_step(Sums& partial, const u32 (&weights)[SLABS][4], const Stage& stage,
                          int step) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet += 2) {
    u32 x[4];
    load_matrices(x, stage.x_vector(8 * (octet + lane / 16) + lane % 8, 2 * step + lane / 8 % 2));
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
#pragma unroll
      for (int i = 0; i < 2; i++) {
        float(&sums)[4] = partial[slab][octet + i];
        if (DTYPE == FLOAT16) mma_float16(sums, weights[slab], x[2 * i], x[2 * i + 1]);
        else mma_bfloat16(sums, weights[slab], x[2 * i], x[2 * i + 1]);
      }
    }
  }
}

// The line of the tile that entry `i` of this lane's sums belongs to.
DEVICE int line_of(int slab, int i) {
  return (threadIdx.x / 32 * SLABS + slab) * 16 + threadIdx.x % 32 / 4 + i / 2 * 8;
}

// Moves a finished group's sums into the totals.
DEVICE void scale_group(Sums& totals, Sums& partial, const Stage& stage, int group) {
#pragma unroll
  for (int slab = 0; slab < SLABS; slab++) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float scale = load_number(stage.scales, group * TILE_N + line_of(slab, i), SCALE);
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        totals[slab][octet][i] = __fmaf_rn(partial[slab][octet][i], scale, totals[slab][octet][i]);
        partial[slab][octet][i] = 0.0f;
      }
    }
  }
}

DEVICE void multiply_tile(Sums& totals, const Stage& stage, const TensorMatmul& job) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Sums partial = {};
  // With the tallest tile, overlapping the halves would take more registers than there are.
#pragma unroll(TILE < 64 ? 2 : 1)
  for (int half = 0; half < 2; half++) {
    Vector words[SLABS];
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) {
      words[slab] = stage.words[((warp * SLABS + slab) * 2 + half) * 32 + lane];
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      u32 weights[SLABS][4];
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++) {
        if (decodes_by_arithmetic()) decode_integers(weights[slab], words[slab].word[i]);
        else decode_by_table(weights[slab], words[slab].word[i], job.table);
      }
      const int step = 4 * half + i;
      multiply_step(partial, weights, stage, step);
      if (GROUP < TILE_K && 16 * (i + 1) % GROUP == 0) {
        scale_group(totals, partial, stage, 16 * step / GROUP);
      }
    }
  }
  if (GROUP == TILE_K) scale_group(totals, partial, stage, 0);
}

// By way of the ring's memory, so that neighbouring threads write neighbouring results.
DEVICE void store_totals(const Sums& totals, const TensorMatmul& job, i64 band, i64 first_row) {
  constexpr int PADDED = TILE_N + 4;  // spreads the lanes of a warp over all banks
  float* staged = (float*)dynamic_shared();
  __syncthreads();  // all are done with the last tile
#pragma unroll
  for (int slab = 0; slab < SLABS; slab++) {
#pragma unroll
    for (int j = 0; j < 4 * OCTETS; j++) {
      const int octet = j / 4, i = j % 4, row = 8 * octet + threadIdx.x % 4 * 2 + i % 2;
      staged[row * PADDED + line_of(slab, i)] = totals[slab][octet][i];
    }
  }
  __syncwarp();  // a warp reads back its own lines

  const Matrix& out = job.out;
  const i64 line = band * TILE_N + threadIdx.x;
  if (line >= out.columns) return;
  const int rows = lesser<i64>(out.rows - first_row, TILE);
#pragma unroll 1
  for (int m = 0; m < rows; m++) {
    const i64 row = first_row + m;
    const float total = staged[m * PADDED + threadIdx.x];
    if (job.splits == 1) out.store(row, line, RowScales(job, row).apply(total));
    else job.partials[(blockIdx.y * out.rows + row) * out.columns + line] = total;
  }
}

KERNEL(THREADS, TILE <= 16 ? 3 : 2) tensor_matmul(ARGUMENT TensorMatmul job) {
  // Thread blocks that read the same weights are neighbours, so they meet in the L2 cache.
  const i64 band = blockIdx.x / job.row_tiles;
  const i64 first_row = (blockIdx.x - band * job.row_tiles.value) * TILE;
  const i64 first_tile = blockIdx.y * job.split_tiles;
  const int tiles = lesser(job.split_tiles, job.depth_tiles - first_tile);

  Sums totals = {};
  // The first turns only fill the ring. Every turn commits, even nothing, to keep the count.
#pragma unroll 1
  for (int turn = 1 - STAGES; turn < tiles; turn++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // this turn's tile has landed, and all are done with the one before it
    const int ahead = turn + STAGES - 1;
    if (ahead < tiles) fetch(Stage(ahead % STAGES), job, band, first_row, first_tile + ahead);
    commit_copies();
    if (turn >= 0) multiply_tile(totals, Stage(turn % STAGES), job);
  }
  store_totals(totals, job, band, first_row);
}
