// out = x @ w.T on tensor cores, for 16-bit or int8 x and w in the layout of tiles.cuh.
//
// The weights are the mma's 16-row operand, so that few rows of x waste little. A thread block
// computes 128 lines of w by TILE rows of x, a warp 32 of those lines, and a lane has 4 of them.
// The mma sees exact, unscaled values; the sum over each GROUP codes is scaled afterwards. An offset
// multiplies the group's sum of x, which one more mma finds.
//
// A sum does not depend on the order of its terms' columns, so a lane takes 4 neighbours in each
// step, of both operands, where the mma would give it two pairs.
#include "operands.cuh"
#include "ring.cuh"

constexpr int SLABS = 2, LINES = 2 * SLABS;
constexpr int OCTETS = TILE / 8;  // of rows of x

struct TensorMatmul {
  Tiles w;
  Matrix x, out;  // the rows of x are contiguous and start on 16 bytes
  int terms;      // rows of x for each row of out; see split_terms.cu
  int passes;     // over K: one for each term of the table
  int tile_rows;  // of out
  int splits;     // of K, among the layers of the grid
  i64 split_tiles;
  Divisor row_tiles;
  Vector* partials;  // [thread blocks in a layer][splits][pairs of rows][64]
  u32* arrivals;     // for each thread block in a layer; zero before and after
  i64 row_pairs;
  const void* x_scales;  // one for each `x_height` rows, if its blocks are whole rows
  const float* x_global_scale;
  i64 x_scale_stride;
  Divisor x_height;
  int x_scale_type;
  int x_block_shift;  // log2 of the length of shorter blocks, which integers may have
  Matrix x_blocks;    // their float32 scales, transposed; rows are padded to whole tiles
};

// Entry i of an mma's sums is on the lane's line i / 2 of the slab, and its row i % 2 of the octet.
typedef float Sums[SLABS][OCTETS][4];

struct Place {
  i64 band, first_row;  // of out
  int rows;

  static DEVICE int line(int j) { return threadIdx.x / 32 * 32 + 8 * j + threadIdx.x % 32 / 4; }
  static DEVICE int row(int octet) { return 8 * octet + threadIdx.x % 4 * 2; }
};

struct Lookups {
  Table table;
  float scales[256];  // what each byte stands for, where that is slow to work out
};

DEVICE bool looks_up_scales() { return size_of(SCALE) == 1 && !is_integer(SCALE) && SCALE != UNIT; }

// The bits that this lane's lines have in one row of a staged grid.
DEVICE void load_grid(u32 (&bits)[LINES], const u8* grid, int group, int type) {
  const int size = size_of(type);
  const u8* mine = grid + group * grid_bytes(type) + threadIdx.x / 4 * LINES * size;
  Vector vector = {};
  if (size == 4) vector = *(const Vector*)mine;
  else if (size == 2) *(Pair*)&vector = *(const Pair*)mine;
  else if (type != UNIT) vector.word[0] = *(const u32*)mine;
#pragma unroll
  for (int j = 0; j < LINES; j++) {
    bits[j] = vector.word[j * size / 4] >> j * size % 4 * 8 & ~0u >> (32 - 8 * size);
  }
}

DEVICE void load_scalings(Scaling (&scalings)[LINES], const Stage& stage, int group,
                          const Codec& codec, const Globals (&globals)[LINES],
                          const Lookups& lookups) {
  u32 scales[LINES], affine[LINES];
  load_grid(scales, stage.scales, group, SCALE);
  load_grid(affine, stage.affine, group, affine_type());
#pragma unroll
  for (int j = 0; j < LINES; j++) {
    const Codec local = codec.under(globals[j]);
    scalings[j] = local.scaling(scales[j], affine[j]);
    if (looks_up_scales()) scalings[j].scale = lookups.scales[scales[j]];
    if (looks_up_scales() && GRID) scalings[j].scale *= local.global_scale;
  }
}

DEVICE const u8* x_of_lane(const Stage& stage, int octet, int step) {
  const int lane = threadIdx.x % 32;
  return stage.x + (8 * octet + lane / 4) * x_row_bytes() + (16 * step + lane % 4 * 4) * size_of(DTYPE);
}

DEVICE void multiply_floats(float (&sums)[4], const Operand& weights, Pair x) {
  if (DTYPE == FLOAT16) mma_float16(sums, weights, x.word[0], x.word[1]);
  else mma_bfloat16(sums, weights, x.word[0], x.word[1]);
}

// Where registers are shortest, a real loop keeps the compiler from overlapping too many groups.
DEVICE bool goes_by_halves() {
  if (TILE <= 32) return false;
  if (GROUP == TILE_K) return field_bits() == 8 && !in_integers();
  const bool simplest = field_bits() == 4 && has_integer_codes() && !AFFINE && !GRID;
  return !(simplest && !in_integers() && ARCH == 90);  // the one case that is known to fit
}

// The steps that are summed before they are scaled.
DEVICE int group_steps() { return lesser(GROUP / 16, goes_by_halves() ? STEPS / 2 : STEPS); }

// Adds a group, from step `first` on.
DEVICE void add_floats(Sums& totals, const Vector (&words)[SLABS][4], const Stage& stage, int first,
                       const Scaling (&scalings)[LINES], const Table& table, bool with_offsets) {
  u32 corrections[LINES];
#pragma unroll
  for (int j = 0; j < LINES; j++) {
    corrections[j] = correction(AFFINE == ZERO_POINT ? scalings[j].shift : 0.0f);
  }
  Operand weights[STEPS][SLABS];
#pragma unroll
  for (int i = 0; i < group_steps() * SLABS; i++) {
    const int step = i / SLABS, slab = i % SLABS;
    decode_floats(weights[step][slab], words[slab], first + step, corrections + 2 * slab, table);
  }
  const u32 one = with_offsets ? pair_of_ones() : 0;
  const Operand ones = {one, one, one, one};
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    float sums[SLABS][4] = {}, sums_of_x[4] = {};
#pragma unroll
    for (int step = 0; step < group_steps(); step++) {
      const Pair x = *(const Pair*)x_of_lane(stage, octet, first + step);
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++) multiply_floats(sums[slab], weights[step][slab], x);
      if (AFFINE == OFFSET) multiply_floats(sums_of_x, ones, x);
    }
#pragma unroll
    for (int i = 0; i < 4 * SLABS; i++) {
      float& total = totals[i / 4][octet][i % 4];
      total = __fmaf_rn(sums[i / 4][i % 4], scalings[i / 2].scale, total);
      if (AFFINE == OFFSET) total = __fmaf_rn(sums_of_x[i % 2], scalings[i / 2].shift, total);
    }
  }
}

// The same on the integer mma. `x_scales` is those of the tile's rows for this group, or null.
DEVICE void add_integers(Sums& totals, const Vector (&words)[SLABS][4], const Stage& stage,
                         int first, const Scaling (&scalings)[LINES], const float* x_scales) {
  Operand weights[STEPS / 2][SLABS];
#pragma unroll
  for (int i = 0; i < GROUP / 32 * SLABS; i++) {
    decode_bytes(weights[i / SLABS][i % SLABS], words[i % SLABS], first + i / SLABS * 2);
  }
  // Sums start from the bits of a float whose last place is a code's 1, and so need no conversion.
  const float anchor = field_bits() == 8 ? 0x1.8p23f : 0x1.8p19f;
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const Pair of_rows = x_scales ? *(const Pair*)(x_scales + Place::row(octet))
                                  : Pair{{__float_as_uint(1.0f), __float_as_uint(1.0f)}};
    const u32 start = __float_as_uint(anchor);
    u32 sums[SLABS][4] = {{start, start, start, start}, {start, start, start, start}};
#pragma unroll
    for (int i = 0; i < GROUP / 32; i++) {
      const u32 early = *(const u32*)x_of_lane(stage, octet, first + 2 * i);
      const u32 late = *(const u32*)x_of_lane(stage, octet, first + 2 * i + 1);
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++) mma_int8(sums[slab], weights[i][slab], early, late);
    }
#pragma unroll
    for (int i = 0; i < 4 * SLABS; i++) {
      const float sum = (__uint_as_float(sums[i / 4][i % 4]) - anchor) * scalings[i / 2].scale;
      float& total = totals[i / 4][octet][i % 4];
      total = __fmaf_rn(sum, __uint_as_float(of_rows.word[i % 2]), total);
    }
  }
}

DEVICE const float* block_scales_of_x(const TensorMatmul& job, i64 row, i64 column) {
  const Matrix& scales = job.x_blocks;
  if (!in_integers() || !scales.data) return nullptr;
  return (const float*)scales.data + row +
         lesser(column >> job.x_block_shift, scales.rows - 1) * scales.row_stride;
}

// Adds the first `steps` of a stage.
template <class ScalesOfX>
DEVICE void add_steps(Sums& totals, const Stage& stage, int steps, const Codec& codec,
                      const Globals (&globals)[LINES], const Lookups& lookups, bool with_offsets,
                      ScalesOfX scales_of_x) {
  const Vector* mine = (Vector*)stage.words + threadIdx.x / 32 * SLABS * lane_vectors() * 32 + threadIdx.x % 32;
  Vector words[SLABS][4];
#pragma unroll
  for (int i = 0; i < SLABS * lane_vectors() * steps / STEPS; i++) {
    words[i % SLABS][i / SLABS] = mine[32 * (i % SLABS * lane_vectors() + i / SLABS)];
  }
#pragma unroll
  for (int first = 0; first < steps; first += group_steps()) {
    if (TILE > 32 && first > 0) __syncwarp();  // which loads of later groups do not pass
    Scaling scalings[LINES];
    load_scalings(scalings, stage, 16 * first / GROUP, codec, globals, lookups);
    if (in_integers()) add_integers(totals, words, stage, first, scalings, scales_of_x(first));
    else add_floats(totals, words, stage, first, scalings, lookups.table, with_offsets);
  }
}

// Adds this thread block's share of K, for one term of the table.
DEVICE void add_pass(Sums& totals, const TensorMatmul& job, const Place& place, const Codec& codec,
                     const Lookups& lookups, bool with_offsets) {
  const Tiles& w = job.w;
  const i64 first_tile = blockIdx.y * job.split_tiles;
  const int tiles = lesser(job.split_tiles, w.depth_tiles.value - first_tile);
  Fetcher fetcher(w, place.band, first_tile, job.x, place.first_row * job.terms,
                  place.rows * job.terms);
  // Every stage commits, even nothing, to keep the count.
#pragma unroll 1
  for (int ahead = 0; ahead < stage_count() - 1; ahead++) {
    if (ahead < tiles) fetcher.fetch(Stage(ahead), w);
    commit_copies();
  }
  i64 global_rows[LINES];
  Globals globals[LINES], next[LINES];  // which are read a tile ahead
#pragma unroll
  for (int j = 0; j < LINES; j++) {
    global_rows[j] = w.globals_of_line(place.band * TILE_N + Place::line(j));
    next[j] = load_globals(w.stored, global_rows[j] + w.globals_of_column(first_tile * TILE_K));
  }

#pragma unroll 1
  for (int turn = 0, full = 0, spent = stage_count() - 1; turn < tiles; turn++) {
    wait_for_stage();
    __syncthreads();  // this turn's tile has landed, and all are done with the one before it
    if (turn + stage_count() - 1 < tiles) fetcher.fetch(Stage(spent), w);
    commit_copies();
    const i64 column = (first_tile + turn) * TILE_K;
    const i64 global_column = GRID ? w.globals_of_column(column + TILE_K) : 0;
#pragma unroll
    for (int j = 0; j < LINES; j++) {
      globals[j] = next[j], next[j] = load_globals(w.stored, global_rows[j] + global_column);
    }
    Stage stage(full);
    const auto add = [&](int done, int steps) {
      add_steps(totals, stage, steps, codec, globals, lookups, with_offsets, [&](int step) {
        return block_scales_of_x(job, place.first_row, column + 16 * (done + step));
      });
    };
    if (goes_by_halves()) {
#pragma unroll 1
      for (int done = 0; done < STEPS; done += STEPS / 2, stage.skip(STEPS / 2)) add(done, STEPS / 2);
    } else {
      add(0, STEPS);
    }
    spent = full, full = full + 1 == stage_count() ? 0 : full + 1;
  }
}

// The last of a tile's splits to finish adds them all in a fixed order, which unlike atomic sums
// gives repeatable bits. Returns whether this thread block is that one.
DEVICE bool join_splits(Sums& totals, const TensorMatmul& job, const Place& place) {
  __shared__ u32 earlier;
  const i64 split_vectors = job.row_pairs * TILE_N / 2;
  Vector* first = job.partials + (i64)blockIdx.x * job.splits * split_vectors +
                  threadIdx.x % 4 * TILE_N / 2 + threadIdx.x / 4;
  const auto for_each_share = [&](int split, auto action) {
#pragma unroll
    for (int i = 0; i < SLABS * OCTETS; i++) {
      const int octet = i / SLABS, slab = i % SLABS;
      if (Place::row(octet) >= place.rows * job.terms) break;
      action(totals[slab][octet], first + split * split_vectors + octet * 2 * TILE_N + slab * 32);
    }
  };
  for_each_share(blockIdx.y, [](float(&sums)[4], Vector* share) {
    *share = {{__float_as_uint(sums[0]), __float_as_uint(sums[1]), __float_as_uint(sums[2]),
               __float_as_uint(sums[3])}};
    sums[0] = sums[1] = sums[2] = sums[3] = 0.0f;
  });
  __threadfence();
  __syncthreads();  // the whole GPU can see this split's sums
  if (threadIdx.x == 0) earlier = atomicInc(job.arrivals + blockIdx.x, job.splits - 1);
  __syncthreads();  // the count is in
  if (earlier != job.splits - 1) return false;
  __threadfence();
#pragma unroll(TILE <= 16 ? 4 : 1)
  for (int split = 0; split < job.splits; split++) {
    for_each_share(split, [](float(&sums)[4], const Vector* share) {
      const Vector vector = load_past_cache(share);
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i] += __uint_as_float(vector.word[i]);
    });
  }
  return true;
}

// The number that `terms` rows stand for.
template <class Read>
DEVICE float joined_terms(int terms, Read read) {
  return terms == 1 ? read(0) : (read(2) * 0x1p-8f + read(1)) * 0x1p-8f + read(0);
}

DEVICE float scale_of_row(const TensorMatmul& job, i64 row) {
  const float scale = load_number(job.x_scales, row / job.x_height * job.x_scale_stride, job.x_scale_type);
  return job.x_global_scale ? scale * *job.x_global_scale : scale;
}

// One result from decoded operands, a value at a time. A sum can overflow before it is scaled, and
// an infinity can meet a term of zero, so whatever is not finite is worked out again in this way.
DEVICE float careful_product(const TensorMatmul& job, const Codec& codec, i64 row, i64 line) {
  const float row_scale = scale_of_row(job, row);
  float sum = 0.0f;
#pragma unroll 1
  for (i64 k = 0; k < job.w.depth && sum == sum; k++) {
    const float x = joined_terms(job.terms, [&](int term) {
      return load_number(job.x.data, job.x.index(row * job.terms + term, k), DTYPE);
    });
    const float* block_scale = block_scales_of_x(job, row, k);
    const float weight = codec.decode(codec.value(job.w.code(line, k)), job.w.scaling(codec, line, k));
    sum = __fmaf_rn(x * (block_scale ? *block_scale * row_scale : row_scale), weight, sum);
  }
  return sum;
}

// By way of the ring's memory, so that neighbouring threads write neighbouring results.
DEVICE void store_totals(const Sums& totals, const TensorMatmul& job, const Place& place,
                         const Codec& codec) {
  constexpr int PADDED = TILE_N + 4;  // spreads the lanes of a warp over all banks
  float* staged = (float*)dynamic_shared();
#pragma unroll
  for (int i = 0; i < 4 * SLABS * OCTETS; i++) {
    const int octet = i / (4 * SLABS), j = i / 2 % LINES;
    staged[(Place::row(octet) + i % 2) * PADDED + Place::line(j)] = totals[j / 2][octet][i % 4];
  }
  __syncwarp();  // a warp reads back its own lines

  const i64 line = place.band * TILE_N + threadIdx.x;
  if (line >= job.out.columns) return;
#pragma unroll 1
  for (int m = 0; m < place.rows; m++) {
    const i64 row = place.first_row + m;
    const float* first = staged + m * job.terms * PADDED + threadIdx.x;
    const float sum = joined_terms(job.terms, [&](int term) { return first[term * PADDED]; });
    const float total = sum * scale_of_row(job, row);
    job.out.store(row, line, is_finite(total) ? total : careful_product(job, codec, row, line));
  }
}

KERNEL(THREADS, TILE <= 16 ? 3 : 2) tensor_matmul(ARGUMENT TensorMatmul job) {
  __shared__ Lookups lookups;
  // Thread blocks that read the same weights are neighbours, so they meet in the L2 cache.
  const i64 band = blockIdx.x / job.row_tiles;
  const i64 first_row = (blockIdx.x - band * job.row_tiles.value) * job.tile_rows;
  const Place place = {band, first_row, (int)lesser<i64>(job.out.rows - first_row, job.tile_rows)};
  const Codec codec(job.w.stored);
  for (int bits = threadIdx.x; looks_up_scales() && bits < 256; bits += THREADS) {
    lookups.scales[bits] = codec.scaling(bits, 0).scale;
  }

  Sums totals = {};
#pragma unroll 1
  for (int term = decodes_by_table() ? job.passes - 1 : 0; term >= 0; term--) {  // least first
    if (decodes_by_table()) lookups.table.fill(codec, term);
    add_pass(totals, job, place, codec, lookups, term == 0);
    __syncthreads();  // all are done with the last tile
  }
  if (job.splits == 1 || join_splits(totals, job, place)) store_totals(totals, job, place, codec);
}
