// Improves on the peak rule's scales: `search_scales` of the reference. It runs between
// choose_scales and encode_runs.
//
// A team of threads takes one block and walks it once for each candidate, which the caches serve.
// Every sum has a fixed order and no atomics, so the result is the same on every run.
#include "addressing.cuh"
#include "scale_rule.cuh"

constexpr int THREADS = 256, MAX_CANDIDATES = 128;

// `candidates.Anchor` and `candidates.Candidate`.
enum Move { STAYS, BEST, FIT, MEAN };
struct Candidate {
  float factor, nudge, negate, inset, anchor;
};

struct SearchAxis {
  Divisor cells, edge;
  i64 extent, x_stride, importance_stride;
};

struct Search {
  const void* x;
  const float* importance;  // null if every value counts the same
  Stored out;
  Rule rule;
  const SharedRange* ranges;
  i64 cells, block_rows;
  int team, rank, candidate_count;
  float margin, least_variance;
  Candidate candidates[MAX_CANDIDATES];
  SearchAxis axes[MAX_AXES + 1];  // the packed axis, then the others from the innermost out
};

// One row of a block. `count` is 0 where the block hangs over the array's edge.
struct BlockRow {
  i64 x, importance, count;
};

DEVICE BlockRow row_of(const Search& job, i64 cell, i64 row) {
  BlockRow found = {0, 0, 0};
  bool inside = cell < job.cells;
#pragma unroll 1
  for (int i = 0; i < job.rank; i++) {
    const SearchAxis& axis = job.axes[i];
    const i64 outer_cell = cell / axis.cells;
    i64 position = (cell - outer_cell * axis.cells.value) * axis.edge.value;
    if (i == 0) {
      found.count = lesser(axis.edge.value, axis.extent - position);
    } else {
      const i64 outer_row = row / axis.edge;
      position += row - outer_row * axis.edge.value;
      row = outer_row;
    }
    inside &= position < axis.extent;
    found.x += position * axis.x_stride;
    found.importance += position * axis.importance_stride;
    cell = outer_cell;
  }
  if (!inside) found.count = 0;
  return found;
}

// Called by whole thread blocks. Every member of a team gets the same bits.
DEVICE float team_sum(float sum, int team) {
  for (int distance = 1; distance < lesser(team, 32); distance *= 2) {
    sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  }
  if (team <= 32) return sum;
  __shared__ float of_warp[THREADS / 32];
  const int warp = threadIdx.x / 32, warps = team / 32;
  if (threadIdx.x % 32 == 0) of_warp[warp] = sum;
  __syncthreads();
  sum = 0.0f;
  for (int i = 0; i < warps; i++) sum += of_warp[(warp & -warps) + i];
  __syncthreads();  // before the next sum overwrites this one
  return sum;
}

// Weighted sums over a block: its error, then the reference's `Moments`. Errors and targets are
// multiplied by `unit`, to keep their squares in range.
enum Sum { ERROR, PRODUCTS, SQUARES, TARGETS, VALUES, WEIGHTS, SUMS };
struct Score {
  float of[SUMS];
};

DEVICE int sums_needed() { return AFFINE == NOT_AFFINE ? TARGETS : SUMS; }

DEVICE Score score_of(const Search& job, const Codec& codec, i64 cell, Choice choice, float unit) {
  const Scaling scaling = codec.scaling(choice.scale, choice.affine);
  const SearchAxis& line = job.axes[0];
  Score total = {};
  for (i64 index = 0; index < job.block_rows; index++) {
    const BlockRow row = row_of(job, cell, index);
    Score part = {};
    for (i64 i = threadIdx.x & (job.team - 1); i < row.count; i += job.team) {
      const float x = load_number(job.x, row.x + i * line.x_stride, DTYPE);
      const float weight =
          job.importance ? job.importance[row.importance + i * line.importance_stride] : 1.0f;
      float value = codec.value(codec.encode(x, scaling));
      const float error = (x - codec.decode(value, scaling)) * unit;
      const float target = AFFINE == NOT_AFFINE ? x * unit : error;
      if (AFFINE == ZERO_POINT) value -= scaling.shift;
      const Score terms = {{error * error, target * value, value * value, target, value, 1.0f}};
#pragma unroll
      for (int sum = 0; sum < sums_needed(); sum++) part.of[sum] += terms.of[sum] * weight;
    }
#pragma unroll
    for (int sum = 0; sum < sums_needed(); sum++) total.of[sum] += part.of[sum];
  }
#pragma unroll
  for (int sum = 0; sum < sums_needed(); sum++) total.of[sum] = team_sum(total.of[sum], job.team);
  return total;
}

// The range that candidates change.
struct Anchor {
  Demand demand;
  Range bounds;
};

DEVICE Anchor moved(Anchor anchor, int to, Scaling best, const Score& score, float unit,
                    const Codec& codec, const Search& job) {
  const float* sums = score.of;
  const float point = AFFINE == ZERO_POINT ? best.shift : 0.0f;
  const float mean_value = sums[VALUES] / sums[WEIGHTS], mean_target = sums[TARGETS] / sums[WEIGHTS];
  float scale = best.scale, offset = AFFINE == OFFSET ? best.shift : 0.0f;
  if (to == MEAN) {
    const float mean = mean_target / unit + mean_value * scale + offset;
    const float half = anchor.bounds.most * 0.5f - anchor.bounds.least * 0.5f;
    return {anchor.demand, {mean - half, mean + half}};
  }
  if (to == FIT) {
    float slope = sums[PRODUCTS] / sums[SQUARES];
    if (AFFINE == OFFSET) {
      const float variance = sums[SQUARES] - sums[VALUES] * mean_value;
      slope = (sums[PRODUCTS] - sums[VALUES] * mean_target) / variance;
      if (!(variance > sums[SQUARES] * job.least_variance)) slope = 0.0f;
      offset += (mean_target - slope * mean_value) / unit;
    }
    scale = AFFINE == NOT_AFFINE ? slope / unit : scale + slope / unit;
    if (!is_finite(scale)) scale = 0.0f;
  }
  const float low = (codec.bottom - point) * scale + offset, span = fabsf(scale);
  return {{span, 1.0f, AFFINE == NOT_AFFINE && scale < 0}, {low, low + span * job.rule.reach}};
}

DEVICE Choice propose(Candidate candidate, Anchor anchor, const Codec& codec, const Rule& rule) {
  auto [demand, bounds] = anchor;
  demand.span *= candidate.factor;
  const float wanted = demand.span / demand.reach / codec.global_scale;
  const i64 rounded = round_scale(demand, wanted, codec.global_scale, rule);
  const i64 nudged = rounded + (int)candidate.nudge;
  Choice choice = {};
  choice.scale = (u32)lesser<i64>(greater<i64>(nudged, SCALE != E8M0), rule.largest_bits);
  if (demand.flip != (candidate.negate > 0)) choice.scale |= rule.sign_bit;
  bounds.least += candidate.inset * bounds.most - candidate.inset * bounds.least;
  fit_affine(choice, bounds, codec, rule);
  return choice;
}

KERNEL(THREADS, 1) search_scales(ARGUMENT Search job) {
  const Codec codec(job.out);
  const i64 cell = thread_index() >> (__ffs(job.team) - 1);
  Choice best = {};
  if (cell < job.cells) {  // other threads stay, with no values, for the sums' barriers
    best.scale = load_bits(job.out.scales, cell, SCALE);
    best.affine = load_bits(job.out.affine, cell, affine_type());
  }
  const float scale = codec.scaling(best.scale, best.affine).scale;
  const bool searches = cell < job.cells && fabsf(scale) > 0;  // a zero or NaN scale is kept
  const Range bounds = bounds_of(searches ? job.ranges[cell].read() : Range{0.0f, 0.0f});
  Anchor anchor = {demand_of(bounds, codec.bottom, codec.top, job.rule), bounds};
  const u32 exponent = lesser(__float_as_uint(scale) & INFINITY_BITS, 0x7e800000u);
  const float unit = __uint_as_float(0x7f000000u - exponent);  // a power of two near 1 / scale

  Score best_score = {};
#pragma unroll 1
  for (int turn = -1; turn < job.candidate_count; turn++) {
    Choice trial = best;
    if (turn >= 0) {
      const Candidate candidate = job.candidates[turn];
      if (const int to = candidate.anchor; to != STAYS) {
        const Scaling scaling = codec.scaling(best.scale, best.affine);
        anchor = moved(anchor, to, scaling, best_score, unit, codec, job);
      }
      trial = propose(candidate, anchor, codec, job.rule);
    }
    const Score score = score_of(job, codec, cell, trial, unit);
    if (turn < 0 || (score.of[ERROR] < best_score.of[ERROR] * job.margin &&
                     decodes_finite(trial, bounds, codec, job.rule))) {
      best = trial, best_score = score;
    }
  }
  __syncwarp();  // the team has read the scale that this replaces; shuffles do not order memory
  if (searches && (threadIdx.x & (job.team - 1)) == 0) store_choice(job.out, cell, best);
}
