// `global_scale_for` of the reference, on the device so that the host need not wait for the range.
#include "runs.cuh"

KERNEL(32, 1) choose_global_scale(ARGUMENT Quantize job) {
  if (threadIdx.x > 0) return;
  const float smallest_normal = __uint_as_float(1 << 23);
  const Range range = job.ranges->height ? job.ranges->read() : Range{0.0f, 0.0f};
  const Demand demand = demand_of(bounds_of(range), job.out.bottom, job.out.top, job.rule);
  const float wanted = demand.span / (demand.reach * job.rule.global_top);
  *job.out.global_scale = demand.span > 0 ? clip(wanted, smallest_normal, FLOAT32_MAX) : 1.0f;
}
