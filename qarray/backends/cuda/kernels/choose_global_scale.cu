// `choose_globals` of the reference, on the device so that the host need not wait for the ranges.
#include "runs.cuh"

KERNEL(128, 4) choose_global_scale(ARGUMENT Quantize job) {
  const i64 cell = thread_index();
  if (cell >= job.cells) return;
  const Range range = job.ranges[cell].height ? job.ranges[cell].read() : Range{0.0f, 0.0f};
  const Range bounds = bounds_of(range);
  const float offset = from_bits(global_offset_for(bounds.least, job.rule), global_type());
  const Range covered = widened(bounds, job.out.bottom, offset, job.rule);
  const Demand demand = demand_of(covered, job.out.bottom, job.out.top, job.rule);
  store_globals(job.out, cell, globals_for(demand, bounds.least, job.rule));
}
