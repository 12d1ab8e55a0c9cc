// Improves on the peak rule's scales: `search_scales` of the reference. It runs between
// choose_scales and encode_runs.
//
// A team of threads takes one block and walks it once for each candidate, which the caches serve.
// The teams of a global block's `siblings` are neighbours, and may move its terms together.
// Every sum has a fixed order and no atomics, so the result is the same on every run.
#include "addressing.cuh"
#include "scale_rule.cuh"

constexpr int THREADS = 256, MAX_CANDIDATES = 128;

// `candidates.Anchor` and `candidates.Candidate`.
enum Move { STAYS, BEST, FIT, MEAN, ABSMEAN };
struct Candidate {
  float factor, inset, headroom;
  signed char nudge, negate, anchor, slide;
};

struct SearchAxis {
  Divisor cells, edge, global_edge;
  i64 extent, x_stride, importance_stride, globals_stride;
};

struct Search {
  const void* x;
  const float* importance;  // null if every value counts the same
  Stored out;
  Rule rule;
  const SharedRange* ranges;
  i64 cells, block_rows;
  Divisor line_slots;  // a line's blocks, padded to whole global blocks if there are `siblings`
  int team, siblings, rank, candidate_count;
  float margin, least_variance;
  Candidate candidates[MAX_CANDIDATES];
  SearchAxis axes[MAX_AXES + 1];  // the packed axis, then the others from the innermost out
};

// One row of a block. `count` is 0 where the block hangs over the array's edge.
struct BlockRow {
  i64 x, importance, globals, count;
};

DEVICE BlockRow row_of(const Search& job, i64 cell, i64 row) {
  BlockRow found = {};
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
    if (GRID) found.globals += position / axis.global_edge * axis.globals_stride;
    cell = outer_cell;
  }
  if (!inside) found.count = 0;
  return found;
}

// Called by whole thread blocks. Every member of a team gets the same bits.
template <class Combine>
DEVICE float team_total(float total, int team, Combine combine) {
  for (int distance = 1; distance < lesser(team, 32); distance *= 2) {
    total = combine(total, __shfl_xor_sync(ALL_LANES, total, distance));
  }
  if (team <= 32) return total;
  __shared__ float of_warp[THREADS / 32];
  const int warp = threadIdx.x / 32, warps = team / 32;
  if (threadIdx.x % 32 == 0) of_warp[warp] = total;
  __syncthreads();
  total = 0.0f;
  for (int i = 0; i < warps; i++) total = combine(total, of_warp[(warp & -warps) + i]);
  __syncthreads();  // before the next total overwrites this one
  return total;
}

DEVICE float team_sum(float term, int team) {
  return team_total(term, team, [](float a, float b) { return a + b; });
}

// At least zero, and never NaN.
DEVICE float team_max(float term, int team) {
  return team_total(fmaxf(term, 0.0f), team, [](float a, float b) { return fmaxf(a, b); });
}

// Weighted sums over a block: its error, then the reference's `Moments`. Errors and targets are
// multiplied by `unit`, to keep their squares in range.
enum Sum { ERROR, PRODUCTS, SQUARES, TARGETS, VALUES, WEIGHTS, SUMS };
struct Score {
  float of[SUMS];
};

DEVICE int sums_needed() { return AFFINE == NOT_AFFINE ? TARGETS : SUMS; }

// With `signs`, the moments count each value as the sign of x.
DEVICE Score score_of(const Search& job, const Codec& codec, i64 cell, Choice choice, float unit,
                      bool signs = false) {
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
      if (signs) value = x < 0 ? -1.0f : 1.0f;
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
  if (to == FIT || to == ABSMEAN) {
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

// The global terms under which the greatest scale and offset of the siblings take the ends.
DEVICE Globals regridded(Anchor anchor, float headroom, const Codec& codec, const Search& job) {
  const int family = job.team * job.siblings;
  const float scale = anchor.demand.span / anchor.demand.reach;
  const float up = team_max(anchor.demand.flip ? 0.0f : scale, family) * headroom;
  const float down = team_max(anchor.demand.flip ? scale : 0.0f, family) * headroom;
  const float depth = team_max(codec.bottom * scale - anchor.bounds.least, family) * headroom;
  return globals_for({fmaxf(up, down), 1.0f, down > up}, -depth, job.rule);
}

// A scale that is not searched stays zero.
DEVICE Choice propose(Candidate candidate, Anchor anchor, bool searches, const Codec& codec,
                      const Rule& rule) {
  auto [demand, bounds] = anchor;
  demand.span *= candidate.factor;
  const i64 rounded = round_scale(demand, wanted_scale(demand, codec), codec.global_scale, rule);
  const i64 nudged = rounded + candidate.nudge;
  const u32 magnitude = lesser<i64>(greater<i64>(nudged, SCALE != E8M0), rule.largest_bits);
  const bool flip = demand.flip != (bool)candidate.negate;
  Choice choice = {with_sign(magnitude * searches, flip, codec, rule), 0, 0};
  bounds.least += candidate.inset * bounds.most - candidate.inset * bounds.least;
  if (has_global_offset()) {  // a coarse scale misses the range's width, so keep its centre
    const float scale = codec.scaling(choice.scale, 0).scale;
    const float low = bounds.least + (demand.span / demand.reach - scale) * (rule.reach * 0.5f);
    round_offset(choice, low - codec.bottom * scale, candidate.slide, codec, rule);
  } else {
    fit_affine(choice, bounds, codec, rule);
  }
  return choice;
}

// This thread's block, or `job.cells` if it has none.
DEVICE i64 cell_of_thread(const Search& job) {
  const i64 slot = thread_index() >> (__ffs(job.team) - 1);
  if (!is_integer(SCALE)) return slot;
  const i64 line = slot / job.line_slots, along = slot - line * job.line_slots.value;
  return along < job.axes[0].cells.value ? line * job.axes[0].cells.value + along : job.cells;
}

KERNEL(THREADS, 1) search_scales(ARGUMENT Search job) {
  const Codec codec(job.out);
  const i64 cell = cell_of_thread(job);
  const bool present = cell < job.cells;  // other threads stay, with no values, for the barriers
  const bool leads = present && (threadIdx.x & (job.team - 1)) == 0;
  const i64 globals_at = GRID && present ? row_of(job, cell, 0).globals : 0;
  Choice best = {};
  Globals best_globals = {};
  if (present) {
    best.scale = load_bits(job.out.scales, cell, SCALE);
    best.affine = load_bits(job.out.affine, cell, affine_type());
    best_globals = load_globals(job.out, globals_at);
  }
  const float scale = codec.under(best_globals).scaling(best.scale, best.affine).scale;
  const bool searches = present && fabsf(scale) > 0;  // a zero or NaN scale is kept
  const Range bounds = bounds_of(present ? job.ranges[cell].read() : Range{0.0f, 0.0f});
  Anchor anchor = {demand_of(bounds, codec.bottom, codec.top, job.rule), bounds};
  const u32 exponent = lesser(__float_as_uint(scale) & INFINITY_BITS, 0x7e800000u);
  const float unit = scale == 0 ? 1.0f : __uint_as_float(0x7f000000u - exponent);  // near 1 / scale

  Score best_score = {};
#pragma unroll 1
  for (int turn = -1; turn < job.candidate_count; turn++) {
    const Candidate candidate = job.candidates[greater(turn, 0)];
    const bool regrids = is_integer(SCALE) && turn >= 0 && candidate.headroom > 0;
    const Codec kept = codec.under(best_globals);
    Choice trial = best;
    Globals globals = best_globals;
    if (turn >= 0) {
      if (const int to = candidate.anchor; to != STAYS) {
        const Scaling scaling = kept.scaling(best.scale, best.affine);
        const bool signs = KIND == CODEBOOK && BITS == 2 && to == ABSMEAN;
        const Score sums = signs ? score_of(job, kept, cell, best, unit, true) : best_score;
        anchor = moved(anchor, to, scaling, sums, unit, kept, job);
      }
      if (regrids) globals = regridded(anchor, candidate.headroom, codec, job);
      trial = propose(candidate, anchor, searches, codec.under(globals), job.rule);
    }
    const Codec tried = codec.under(globals);
    const Score score = score_of(job, tried, cell, trial, unit);
    float error = decodes_finite(trial, bounds, tried, job.rule) ? score.of[ERROR] : infinity();
    float least = best_score.of[ERROR];
    if (regrids) {  // siblings change together or not at all, so sum in a unit that they share
      const float shared = unit * kept.global_scale;
      error = team_sum(leads ? error / shared / shared : 0.0f, job.team * job.siblings);
      least = team_sum(leads ? least / shared / shared : 0.0f, job.team * job.siblings);
    }
    if (turn < 0 || (error < least * job.margin && is_finite(least) && (regrids || searches))) {
      best = trial, best_globals = globals, best_score = score;
    }
  }
  __syncthreads();  // everyone has read the terms that these replace; shuffles do not order memory
  if (leads) store_choice(job.out, cell, best);
  const int family = is_integer(SCALE) ? job.team * job.siblings : 0;
  if (family && present && (threadIdx.x & (family - 1)) == 0) {
    store_globals(job.out, globals_at, best_globals);
  }
}
