// Attention of a few queries, straight from packed keys and values of one scheme.
//
// The queries of the heads that share a matrix are its rows, by head and then by query. A thread
// block takes TILE rows by a piece of the positions. A team of lanes takes every so many positions,
// each lane SHARE columns, and keeps a running softmax. join_attention.cu joins the pieces.
#include "attention_records.cuh"
#include "fields.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32, SHARE = 8, WIDEST = 32 * SHARE, STACK_AXES = 8;

struct Cache {
  Stored stored;
  Axis positions, columns;
};

// The heads of the keys come first, and then the batch.
struct StackAxis {
  Axis keys, values;
  i64 query, mask;
};

struct Strides {
  i64 head, query, last;
};

struct Attention {
  const void* query;
  const void* mask;  // or null
  float* records;    // [matrix][row][piece][width + RECORD_TERMS]
  Cache keys, values;
  Strides query_stride, mask_stride;
  double scale;
  i64 length, piece_length, rows;
  Divisor queries, row_tiles, pieces;
  int query_type, mask_type, causal, team, rank;
  float greatest_weight;  // under 1 / length, so that no sum of values overflows
  StackAxis axes[STACK_AXES];
};

// This lane's columns of one line, with zeros past its end.
DEVICE void decode_share(float (&out)[SHARE], const Cache& cache, const Codec& codec, Offsets matrix,
                         i64 position, int column) {
  const Offsets line = moved(matrix, cache.positions, position);
  const i64 width = cache.columns.extent.value;
  const bool together = GROUP == SHARE && column + SHARE <= width;
  if (together) {
    const Offsets at = moved(line, cache.columns, column);
    const u64 fields = load_codes(cache.stored, at, SHARE);
    const Scaling scaling = load_scaling(codec, cache.stored, at.scales, at.affine, at.globals);
#pragma unroll
    for (int i = 0; i < SHARE; i++) out[i] = codec.decode(codec.value(fields >> i * code_bits()), scaling);
    return;
  }
#pragma unroll
  for (int i = 0; i < SHARE; i++) {
    const bool inside = column + i < width;
    out[i] = inside ? weight_at(cache.stored, codec, moved(line, cache.columns, column + i)) : 0.0f;
  }
}

template <class Number>
DEVICE Number team_sum(Number term, int team) {
  for (int distance = 1; distance < team; distance *= 2) term += __shfl_xor_sync(ALL_LANES, term, distance);
  return term;
}

struct Row {
  float query[SHARE], sums[SHARE], peak, total, shrink, stretch;
  int limit;  // how many positions it sees
  i64 mask;

  // The query times the scale, over a power of two that leaves magnitudes that sum to under 1/4.
  DEVICE void load_query(const Attention& job, i64 start, int column) {
    float size = 0.0f;
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
      const i64 at = start + (column + i) * job.query_stride.last;
      query[i] = column + i < job.keys.columns.extent.value ? load_number(job.query, at, job.query_type) : 0.0f;
      size += fabsf(query[i]) / (2 * WIDEST);
    }
    const double bound = (double)team_sum(size, job.team) * (2 * WIDEST) * job.scale;
    const int exponent = lesser<int>(greater<int>((__double_as_longlong(bound) >> 52 & 0x7ff) - 1020, 2), 1000);
    const double factor = job.scale * __longlong_as_double((i64)(1023 - exponent) << 52);
#pragma unroll
    for (int i = 0; i < SHARE; i++) query[i] = query[i] * factor, sums[i] = 0.0f;
    shrink = __uint_as_float((127 - lesser(exponent, 126)) << 23);
    stretch = __uint_as_float((127 + lesser(exponent, 126)) << 23) * 1.4426950408889634f;
    peak = -FLOAT32_MAX, total = 0.0f;
  }

  DEVICE float masked(const Attention& job, float score, i64 position) const {
    if (!job.mask) return score;
    const i64 at = mask + position * job.mask_stride.last;
    if (job.mask_type == BYTE) return ((const u8*)job.mask)[at] ? score : -infinity();
    float added = load_number(job.mask, at, job.mask_type);
    if (job.mask_type == FLOAT64 && !is_finite(added)) {  // a finite entry stays finite
      const double given = ((const double*)job.mask)[at];
      if (given - given == 0) added = copysignf(FLOAT32_MAX, added);
    }
    return added == -infinity() ? added : score + added * shrink;
  }

  DEVICE void raise_peak(float to) {
    const float fade = share_of(peak - to, stretch);
#pragma unroll
    for (int i = 0; i < SHARE; i++) sums[i] *= fade;
    total *= fade, peak = to;
  }
};

// Leaves the block's sums in `joined`, in a fixed order, and its peak in every row.
DEVICE void join_teams(Row (&rows)[TILE], float (&joined)[TILE][WIDEST + 1], int team, int column) {
  __shared__ float peaks[TILE][WARPS];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int r = 0; r < TILE; r++) {
    float peak = rows[r].peak;
    for (int apart = team; apart < 32; apart *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, apart));
    if (lane == 0) peaks[r][warp] = peak;
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < TILE; r++) {
    Row& row = rows[r];
    row.raise_peak(fmaxf(fmaxf(peaks[r][0], peaks[r][1]), fmaxf(peaks[r][2], peaks[r][3])));
    for (int apart = team; apart < 32; apart *= 2) {
      row.total += __shfl_xor_sync(ALL_LANES, row.total, apart);
#pragma unroll
      for (int i = 0; i < SHARE; i++) row.sums[i] += __shfl_xor_sync(ALL_LANES, row.sums[i], apart);
    }
  }
  for (int turn = 0; turn < WARPS; turn++) {
    if (warp == turn && lane < team) {
#pragma unroll
      for (int r = 0; r < TILE; r++) {
        float* line = joined[r];
#pragma unroll
        for (int i = 0; i < SHARE; i++) line[column + i] = (turn ? line[column + i] : 0.0f) + rows[r].sums[i];
        if (lane == 0) line[WIDEST] = (turn ? line[WIDEST] : 0.0f) + rows[r].total;
      }
    }
    __syncthreads();
  }
}

KERNEL(THREADS, 2) attention(ARGUMENT Attention job) {
  const Codec key_codec(job.keys.stored), value_codec = key_codec.of_another(job.values.stored);
  const i64 task = blockIdx.x / job.pieces, piece = blockIdx.x - task * job.pieces.value;
  const i64 matrix = task / job.row_tiles, top = (task - matrix * job.row_tiles.value) * TILE;
  const int column = (threadIdx.x & (job.team - 1)) * SHARE, teams = THREADS / job.team;

  Offsets keys = {}, values = {};
  i64 query_start = 0, mask_start = 0, left = matrix;
#pragma unroll 1
  for (int i = 0; i < job.rank; i++) {
    const StackAxis& axis = job.axes[i];
    const i64 outer = left / axis.keys.extent, place = left - outer * axis.keys.extent.value;
    keys = moved(keys, axis.keys, place), values = moved(values, axis.values, place);
    query_start += place * axis.query, mask_start += place * axis.mask, left = outer;
  }
  const i64 first = piece * job.piece_length, stop = lesser(first + job.piece_length, job.length);
  Row rows[TILE];
#pragma unroll
  for (int r = 0; r < TILE; r++) {
    const i64 row = lesser(top + r, job.rows - 1);  // padding repeats the last
    const i64 head = row / job.queries, query = row - head * job.queries.value;
    rows[r].load_query(job, query_start + head * job.query_stride.head + query * job.query_stride.query, column);
    rows[r].mask = mask_start + head * job.mask_stride.head + query * job.mask_stride.query;
    rows[r].limit = lesser(stop, job.length - job.causal * (job.queries.value - 1 - query));
  }

  for (i64 start = first; start < stop; start += teams) {  // every lane stays for the shuffles
    const i64 position = start + threadIdx.x / job.team, read = lesser(position, stop - 1);
    float key[SHARE], value[SHARE];
    decode_share(key, job.keys, key_codec, keys, read, column);
    decode_share(value, job.values, value_codec, values, read, column);
#pragma unroll
    for (int r = 0; r < TILE; r++) {
      Row& row = rows[r];
      float score = 0.0f;
#pragma unroll
      for (int i = 0; i < SHARE; i++) score = __fmaf_rn(row.query[i], key[i], score);
      score = team_sum(score, job.team);
      if (position >= row.limit) continue;
      score = row.masked(job, score, position);
      if (score > row.peak) row.raise_peak(score);
      const float weight = share_of(score - row.peak, row.stretch) * job.greatest_weight;
      row.total += weight;
#pragma unroll
      for (int i = 0; i < SHARE; i++) row.sums[i] = __fmaf_rn(weight, value[i], row.sums[i]);
    }
  }

  __shared__ float joined[TILE][WIDEST + 1];
  join_teams(rows, joined, job.team, column);
  const i64 width = job.values.columns.extent.value;
#pragma unroll
  for (int r = 0; r < TILE; r++) {
    if (top + r >= job.rows) break;
    const i64 number = (matrix * job.rows + top + r) * job.pieces.value + piece;
    float* record = job.records + number * (width + RECORD_TERMS);
    for (int i = threadIdx.x; i < width; i += THREADS) record[i] = joined[r][i];
    if (threadIdx.x > 0) continue;
    record[width + PEAK] = rows[r].peak, record[width + TOTAL] = joined[r][WIDEST];
    record[width + STRETCH] = rows[r].stretch;
  }
}
