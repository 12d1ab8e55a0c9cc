// out = x @ w.mT for a whole batch, on weights of any scheme as they are stored.
//
// The rows of all the products form one list, in which those that share a matrix are neighbours.
// A thread block takes TILE of them and a band of columns, and walks K a chunk at a time:
//
//               <- `deep` threads: a chunk of K ->
//             ^ +-------+-------+-------+-------+     A thread decodes a patch of 8 by 8 weights,
//     `wide`  | | patch |       |       |       |     once for all the rows. It reads 8 codes from
//    threads: | +-------+-------+-------+-------+     each of 8 lines, whichever way lines run,
//     a band  | |       |       |       |       |     and neighbouring lanes lie along a line.
//             v +-------+-------+-------+-------+
//
// Weights are scaled before they are multiplied, so no sum overflows unless the law's does. A
// result's bits do not depend on which other rows are in its tile.
#include "codec.cuh"
#include "addressing.cuh"
#include "choices.cuh"
#include "fields.cuh"

constexpr int THREADS = 128, PATCH = 8, MAX_CHUNK = 32 * PATCH;

// Patches are read a line at a time only where blocks do not cut them unevenly.
enum Reading { BY_VALUE, LINES_ALONG_K, LINES_ALONG_N };

// In the Offsets of weights, `dense` counts codes along the packed axis, whichever that is.
struct StackMatmul {
  const void* x;
  void* out;
  Stored w;
  Choices choices;
  i64 x_step, out_step;  // along a row
  i64 bundle_rows;       // no tile spans two bundles: a matrix's rows, or with indices all rows
  Divisor choice_rows, bundle_tiles, tiles;
  int out_type, reading, deep_shift, wide_shift, rank;
  Axis columns, depth;
  Offsets next_line;  // inside a patch
  RowAxis row_axes[MAX_AXES];
  Addressing stack;
};

struct Row {
  i64 x, out, matrix;
};

// Neighbouring rows of a tile that have the same matrix.
struct Rows {
  const Row* row;
  int count;
};

struct Patch {
  u64 fields[PATCH];
  u32 scale[PATCH], affine[PATCH];
  Globals globals[PATCH];
};

typedef float Sums[TILE][PATCH];
typedef float Chunk[TILE][MAX_CHUNK];

DEVICE Row find_row(const StackMatmul& job, i64 position) {
  const i64 choice = position / job.choice_rows;
  i64 matrix = choice;
  if (job.choices.indices) {
    position += (job.choices.order[choice] - choice) * job.choice_rows.value;
    matrix = job.choices.matrix(job.choices.order[choice]);
  }
  const RowOffsets offsets = offsets_of_row(job.row_axes, job.rank, position);
  return {offsets.x, offsets.out, matrix};
}

// With zeros after the end of a row.
DEVICE void stage_chunk(Chunk& staged, const StackMatmul& job, Rows rows, i64 chunk) {
#pragma unroll 1
  for (int k = threadIdx.x; k < PATCH << job.deep_shift; k += THREADS) {
    u32 bits[TILE] = {};
#pragma unroll
    for (int m = 0; m < TILE; m++) {
      if (m >= rows.count || chunk + k >= job.depth.extent.value) break;
      bits[m] = load_bits(job.x, rows.row[m].x + (chunk + k) * job.x_step, DTYPE);
    }
#pragma unroll
    for (int m = 0; m < TILE; m++) staged[m][k] = from_bits(bits[m], DTYPE);
  }
}

// Lines past the last one stay zero bits, which decode to finite weights.
DEVICE Patch load_patch(const StackMatmul& job, const Offsets& corner, int lines) {
  Patch patch = {};
  const Offsets& next = job.next_line;
#pragma unroll
  for (int i = 0; i < PATCH; i++) {
    if (i >= lines) break;
    const Offsets line = {corner.dense, corner.words + i * next.words, corner.scales + i * next.scales};
    patch.fields[i] = load_codes(job.w, line, PATCH);
    patch.scale[i] = load_bits(job.w.scales, line.scales, SCALE);
    patch.affine[i] = load_bits(job.w.affine, corner.affine + i * next.affine, affine_type());
    patch.globals[i] = load_globals(job.w, corner.globals + i * next.globals);
  }
  return patch;
}

template <bool ALONG_K>
DEVICE void add_patch(Sums& sums, const Patch& patch, const Codec& codec, const Chunk& staged,
                      int first_k, int rows) {
  float weights[PATCH][PATCH];  // by column, then depth
#pragma unroll
  for (int i = 0; i < PATCH; i++) {
    const Scaling scaling = codec.under(patch.globals[i]).scaling(patch.scale[i], patch.affine[i]);
#pragma unroll
    for (int j = 0; j < PATCH; j++) {
      const float weight = codec.decode(codec.value(patch.fields[i] >> j * code_bits()), scaling);
      (ALONG_K ? weights[i][j] : weights[j][i]) = weight;
    }
  }
#pragma unroll
  for (int m = 0; m < TILE; m++) {
    if (m >= rows) break;
#pragma unroll
    for (int quad = 0; quad < PATCH; quad += 4) {
      const Vector inputs = *(const Vector*)&staged[m][first_k + quad];
#pragma unroll
      for (int k = 0; k < 4; k++) {
#pragma unroll
        for (int n = 0; n < PATCH; n++) {
          sums[m][n] = __fmaf_rn(weights[n][quad + k], __uint_as_float(inputs.word[k]), sums[m][n]);
        }
      }
    }
  }
}

// The same sums for any geometry, and for the ragged end of a line.
DEVICE void add_values(Sums& sums, const StackMatmul& job, const Codec& codec, const Chunk& staged,
                       const Offsets& matrix, i64 column, i64 chunk, int first_k) {
  const int columns = lesser<i64>(job.columns.extent.value - column, PATCH);
  const int last_k = lesser<i64>(job.depth.extent.value - chunk, first_k + PATCH);
#pragma unroll 1
  for (int k = first_k; k < last_k; k++) {
    const Offsets at_depth = moved(matrix, job.depth, chunk + k);
#pragma unroll
    for (int n = 0; n < PATCH; n++) {
      if (n >= columns) break;
      const float weight = weight_at(job.w, codec, moved(at_depth, job.columns, column + n));
#pragma unroll
      for (int m = 0; m < TILE; m++) sums[m][n] = __fmaf_rn(weight, staged[m][k], sums[m][n]);
    }
  }
}

// This thread's share of the sums of a band.
DEVICE void add_products(Sums& sums, const StackMatmul& job, const Codec& codec, Rows rows,
                         i64 band) {
  alignas(16) __shared__ Chunk staged;
  const bool along_k = job.reading == LINES_ALONG_K;
  const int thread = threadIdx.x, deep = 1 << job.deep_shift, wide = 1 << job.wide_shift;
  const int first_k = PATCH * (along_k ? thread & (deep - 1) : thread >> job.wide_shift);
  const i64 column = band + PATCH * (along_k ? thread >> job.deep_shift : thread & (wide - 1));
  const int columns = lesser<i64>(job.columns.extent.value - column, PATCH);
  const Offsets matrix = start_of_line(job.stack, rows.row->matrix);

  for (i64 chunk = 0; chunk < job.depth.extent.value; chunk += PATCH * deep) {
    const int depth = lesser<i64>(job.depth.extent.value - chunk - first_k, PATCH);
    const bool inside = columns > 0 && depth > 0;
    const bool by_lines = inside && job.reading != BY_VALUE && (along_k ? depth : columns) == PATCH;
    const Offsets corner = moved(moved(matrix, job.columns, column), job.depth, chunk + first_k);
    const Patch patch = load_patch(job, corner, !by_lines ? 0 : along_k ? columns : depth);
    stage_chunk(staged, job, rows, chunk);
    __syncthreads();  // the chunk is staged
    if (by_lines && along_k) add_patch<true>(sums, patch, codec, staged, first_k, rows.count);
    else if (by_lines) add_patch<false>(sums, patch, codec, staged, first_k, rows.count);
    else if (inside) add_values(sums, job, codec, staged, matrix, column, chunk, first_k);
    __syncthreads();  // and may be overwritten
  }
}

// Adds up the shares of the threads along K, in a fixed order.
DEVICE void store_band(const Sums& sums, const StackMatmul& job, Rows rows, i64 band) {
  __shared__ float shares[TILE][PATCH][THREADS + 1];  // padded, to spread a patch over the banks
#pragma unroll
  for (int m = 0; m < TILE; m++) {
#pragma unroll
    for (int n = 0; n < PATCH; n++) shares[m][n][threadIdx.x] = sums[m][n];
  }
  __syncthreads();  // the shares are written
  const bool along_k = job.reading == LINES_ALONG_K;
  const int deep = 1 << job.deep_shift, wide = 1 << job.wide_shift;
#pragma unroll 1
  for (int i = threadIdx.x; i < rows.count * wide * PATCH; i += THREADS) {
    const int m = i / PATCH >> job.wide_shift, n = i & (wide * PATCH - 1);
    if (band + n >= job.columns.extent.value) continue;
    const float* first = &shares[m][n % PATCH][n / PATCH * (along_k ? deep : 1)];
    float sum = rows.row->matrix == NO_MATRIX ? __uint_as_float(NAN_BITS) : 0.0f;
    for (int k = 0; k < deep; k++) sum += first[k * (along_k ? 1 : wide)];
    store_number(job.out, rows.row[m].out + (band + n) * job.out_step, job.out_type, sum);
  }
  __syncthreads();  // and read
}

KERNEL(THREADS, TILE > 2 ? 2 : 3) stack_matmul(ARGUMENT StackMatmul job) {
  __shared__ Row tile_rows[TILE];
  const Codec codec(job.w);
  // Thread blocks that read the same weights are neighbours, so they meet in the L2 cache.
  const i64 band = blockIdx.x / job.tiles, tile = blockIdx.x - band * job.tiles.value;
  const i64 bundle = tile / job.bundle_tiles;
  const i64 first_row = (tile - bundle * job.bundle_tiles.value) * TILE;
  const int count = lesser<i64>(job.bundle_rows - first_row, TILE), thread = threadIdx.x;
  if (thread < count) {
    tile_rows[thread] = find_row(job, bundle * job.bundle_rows + first_row + thread);
  }
  __syncthreads();  // the rows are found

  // With indices a tile may meet several matrices, which the grid's layers take in turn.
  for (int first = 0, last = 0, turn = 0; first < count; first = last, turn++) {
    while (last < count && tile_rows[last].matrix == tile_rows[first].matrix) last++;
    if (turn % gridDim.y != blockIdx.y) continue;
    const Rows rows = {tile_rows + first, last - first};
    const i64 first_column = band * PATCH << job.wide_shift;
    Sums sums = {};
    if (rows.row->matrix != NO_MATRIX) add_products(sums, job, codec, rows, first_column);
    store_band(sums, job, rows, first_column);
  }
}
