// out = x @ w.T for few rows of x, on 4-bit or 8-bit weights as they are stored.
//
// A thread block takes TILE rows of x and walks K a chunk at a time. Each warp streams a few lines
// of w, a lane taking 32 neighbouring codes of each, and multiplies them by the chunk of x in shared
// memory. The next chunk's loads are in flight meanwhile. GROUP codes share a scale, which is
// applied to their sum. If there are too few lines to fill the GPU, K is split too.
#include "codec.cuh"
#include "addressing.cuh"
#include "matrix.cuh"
#include "splits.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, RUN = 32, CHUNK = 32 * RUN;
constexpr int MAX_LINES = 4;
constexpr int PADDED_RUN = RUN + 4;  // puts the runs of neighbouring lanes in different banks

struct Matvec {
  Matrix x, out;
  Stored w;
  Splits splits;   // in chunks; partials are [thread blocks in a layer][splits][THREADS] floats
  Offsets stride;  // between lines of w, and rows of its grids
  Divisor height, edge, global_height, global_edge, row_tiles;
};

struct alignas(16) Floats {
  float value[4];
};

// One lane's share of one line of one chunk.
struct Share {
  u32 words[8], scale[2], affine[2];
  Globals globals;
};

DEVICE int lines_per_warp() { return 16 / BITS; }

// The blocks of a share's groups along the line, and its one global block.
struct Cells {
  i64 inner[2], outer;
};

// `left` codes remain of the line.
DEVICE Share load_share(const Matvec& job, const Offsets& line, i64 column, int left,
                        const Cells& cells) {
  Share share = {};
  const u32* words = job.w.words + line.words + column / RUN * BITS;
  if (VECTOR) {
#pragma unroll
    for (int i = 0; i < BITS; i += 4) {
      const Vector vector = *(const Vector*)(words + i);
#pragma unroll
      for (int j = 0; j < 4; j++) share.words[i + j] = vector.word[j];
    }
  } else {
#pragma unroll
    for (int i = 0; i < BITS; i++) share.words[i] = i * (32 / BITS) < left ? words[i] : 0;
  }
#pragma unroll
  for (int group = 0; group < RUN / GROUP; group++) {
    if (!VECTOR && group * GROUP >= left) break;
    share.scale[group] = load_bits(job.w.scales, line.scales + cells.inner[group], SCALE);
    share.affine[group] = load_bits(job.w.affine, line.affine + cells.inner[group], affine_type());
  }
  share.globals = load_globals(job.w, line.globals + cells.outer);
  return share;
}

DEVICE void load_shares(Share (&shares)[MAX_LINES], const Matvec& job,
                        const Offsets (&lines)[MAX_LINES], i64 chunk, i64 stop) {
  const i64 column = chunk + threadIdx.x % 32 * RUN;
  if (column >= stop) return;
  const int left = lesser<i64>(stop - column, RUN);
  const Cells cells = {{column / job.edge, (column + GROUP) / job.edge}, column / job.global_edge};
#pragma unroll
  for (int n = 0; n < lines_per_warp(); n++) {
    shares[n] = load_share(job, lines[n], column, left, cells);
  }
}

// The bits of this thread's part of a chunk of x, and zeros after the end of a row.
DEVICE void load_activations(u32 (&bits)[TILE][CHUNK / THREADS], const Matrix& x, i64 first_row,
                             i64 chunk, i64 stop) {
  const int left = lesser<i64>(stop - chunk, CHUNK) - (int)threadIdx.x;
#pragma unroll
  for (int m = 0; m < TILE; m++) {
    const i64 first = x.index(lesser(first_row + m, x.rows - 1), chunk + threadIdx.x);
#pragma unroll
    for (int i = 0; i < CHUNK / THREADS; i++) {
      const i64 index = first + i * THREADS * (VECTOR ? 1 : x.column_stride);
      bits[m][i] = i * THREADS < left ? load_bits(x.data, index, DTYPE) : 0;
    }
  }
}

DEVICE void accumulate(float (&sums)[MAX_LINES][TILE], const Share (&shares)[MAX_LINES],
                       const float (&x)[TILE][32 * PADDED_RUN], const Codec& codec) {
  const int run = threadIdx.x % 32 * PADDED_RUN;
#pragma unroll
  for (int group = 0; group < RUN / GROUP; group++) {
    float partial[MAX_LINES][TILE] = {};
    Scaling scaling[MAX_LINES];
#pragma unroll
    for (int n = 0; n < lines_per_warp(); n++) {
      const Share& share = shares[n];
      scaling[n] = codec.under(share.globals).scaling(share.scale[group], share.affine[group]);
    }
#pragma unroll
    for (int quad = group * GROUP; quad < (group + 1) * GROUP; quad += 4) {
      Floats inputs[TILE];
#pragma unroll
      for (int m = 0; m < TILE; m++) inputs[m] = *(const Floats*)&x[m][run + quad];
#pragma unroll
      for (int n = 0; n < lines_per_warp(); n++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const int bit = (quad + i) * BITS;
          float weight = codec.value(shares[n].words[bit / 32], bit % 32);
          if (AFFINE != NOT_AFFINE) weight = codec.decode(weight, scaling[n]);
#pragma unroll
          for (int m = 0; m < TILE; m++) {
            partial[n][m] = __fmaf_rn(weight, inputs[m].value[i], partial[n][m]);
          }
        }
      }
    }
#pragma unroll
    for (int n = 0; n < lines_per_warp(); n++) {
      const float scale = AFFINE == NOT_AFFINE ? scaling[n].scale : 1.0f;
#pragma unroll
      for (int m = 0; m < TILE; m++) sums[n][m] = __fmaf_rn(partial[n][m], scale, sums[n][m]);
    }
  }
}

// One result from decoded weights, a value at a time. A group's sum can overflow before it is
// scaled, so whatever is not finite is worked out again in this way.
DEVICE float careful_product(const Matvec& job, const Codec& codec, i64 row, i64 line) {
  const i64 cell = line / job.height, globals = line / job.global_height * job.stride.globals;
  const u32* words = job.w.words + line * job.stride.words;
  float sum = 0.0f;
#pragma unroll 1
  for (i64 k = 0; k < job.x.columns && sum == sum; k++) {
    const i64 block = k / job.edge;
    const Scaling scaling = load_scaling(codec, job.w, cell * job.stride.scales + block,
                                         cell * job.stride.affine + block,
                                         globals + k / job.global_edge);
    const float value = codec.value(words[k * BITS / 32] >> (k * BITS % 32));
    const float x = load_number(job.x.data, job.x.index(row, k), DTYPE);
    sum = __fmaf_rn(codec.decode(value, scaling), x, sum);
  }
  return sum;
}

// Returns whether this thread block has the whole sums.
DEVICE bool join_splits(float& sum, const Splits& splits) {
  float* shares = (float*)splits.partials + (i64)blockIdx.x * splits.count * THREADS + threadIdx.x;
  shares[blockIdx.y * THREADS] = sum;
  if (!splits.arrives_last()) return false;
  sum = 0.0f;
#pragma unroll 4
  for (int split = 0; split < splits.count; split++) sum += load_past_cache(shares + split * THREADS);
  return true;
}

KERNEL(THREADS, TILE > 1 ? 2 : GRID ? 3 : 4) matvec(ARGUMENT Matvec job) {
  alignas(16) __shared__ float staged[TILE][32 * PADDED_RUN];
  const Codec codec(job.w);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  // Thread blocks that read the same weights are neighbours, so they meet in the L2 cache.
  const i64 band = blockIdx.x / job.row_tiles;
  const i64 first_row = (blockIdx.x - band * job.row_tiles.value) * TILE;
  const i64 first_line = (band * WARPS + warp) * lines_per_warp();

  Offsets lines[MAX_LINES];
  Share shares[MAX_LINES], next[MAX_LINES] = {};
#pragma unroll
  for (int n = 0; n < lines_per_warp(); n++) {
    const i64 line = lesser(first_line + n, job.out.columns - 1), cell = line / job.height;
    lines[n] = {0, line * job.stride.words, cell * job.stride.scales, cell * job.stride.affine,
                line / job.global_height * job.stride.globals};
  }
  const i64 start = job.splits.first() * CHUNK;
  const i64 stop = lesser(start + (i64)job.splits.length * CHUNK, job.x.columns);
  load_shares(next, job, lines, start, stop);
  u32 activations[TILE][CHUNK / THREADS];
  load_activations(activations, job.x, first_row, start, stop);

  float sums[MAX_LINES][TILE] = {};
  for (i64 chunk = start; chunk < stop; chunk += CHUNK) {
#pragma unroll
    for (int m = 0; m < TILE; m++) {
#pragma unroll
      for (int i = 0; i < CHUNK / THREADS; i++) {
        staged[m][(i * WARPS + warp) * PADDED_RUN + lane] = from_bits(activations[m][i], DTYPE);
      }
    }
#pragma unroll
    for (int n = 0; n < lines_per_warp(); n++) shares[n] = next[n];
    load_shares(next, job, lines, chunk + CHUNK, stop);
    load_activations(activations, job.x, first_row, chunk + CHUNK, stop);
    __syncthreads();  // the chunk is staged
    if (chunk + lane * RUN < stop) accumulate(sums, shares, staged, codec);
    __syncthreads();  // and may be overwritten
  }

  float mine = 0.0f;  // each result goes to a lane of its own
#pragma unroll
  for (int n = 0; n < lines_per_warp(); n++) {
#pragma unroll
    for (int m = 0; m < TILE; m++) {
      float sum = sums[n][m];
#pragma unroll
      for (int distance = 16; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
      }
      if (lane == n * TILE + m) mine = sum;
    }
  }
  if (job.splits.count > 1 && !join_splits(mine, job.splits)) return;
  const i64 row = first_row + lane % TILE, line = first_line + lane / TILE;
  if (lane / TILE < lines_per_warp() && job.out.holds(row, line)) {
    job.out.store(row, line, is_finite(mine) ? mine : careful_product(job, codec, row, line));
  }
}
