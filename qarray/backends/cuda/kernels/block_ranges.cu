// The least and greatest value of each block, for blocks of any shape. The first of three passes.
// With global blocks and `finite_only`, it is also the pass that global scales need.
#include "runs.cuh"

DEVICE Range range_of(float value, bool finite_only) {
  return finite_only && !is_finite(value) ? Range::empty() : Range{value, value};
}

DEVICE void flush_warp(SharedRange* ranges, i64 cell, Range range) {
  range.join_lanes(32);
  if (threadIdx.x % 32 == 0) ranges[cell].include(range);
}

KERNEL(128, 4) block_ranges(ARGUMENT Quantize job) {
  const int lane = threadIdx.x % 32;
  // While a warp stays inside one block it keeps the range to itself, to spare the atomics.
  i64 held_cell = 0;
  Range held = Range::empty();
  for (i64 turn = 0; turn < job.repeats; turn++) {
    const Run run = nth_run(job, (thread_index() - lane) * job.repeats + 32 * turn + lane);
    float values[RUN];
    load_run(values, job, run);

    BlockWalk walk(job.addressing, run);
    Range range = Range::empty();
    if (walk.left < run.count) {
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        range.include(range_of(values[i], job.finite_only));
        if (i + 1 < run.count && walk.advance()) {
          job.ranges[walk.cell - 1].include(range);
          range = Range::empty();
        }
      }
    } else if (run.count > 0) {
#pragma unroll
      for (int i = 0; i < RUN; i++) range.include(range_of(values[i], job.finite_only));
    }

    const i64 first_cell = __shfl_sync(ALL_LANES, walk.cell, 0);
    if (first_cell != held_cell) {
      flush_warp(job.ranges, held_cell, held);
      held_cell = first_cell, held = Range::empty();
    }
    if (walk.cell == held_cell) held.include(range);
    else job.ranges[walk.cell].include(range);
  }
  flush_warp(job.ranges, held_cell, held);
}
