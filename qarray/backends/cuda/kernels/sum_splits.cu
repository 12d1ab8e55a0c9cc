// Finishes a product that was split along K. A fixed order, unlike atomics, gives repeatable bits.
#include "tiles.cuh"

KERNEL(256, 4) sum_splits(ARGUMENT TensorMatmul job) {
  const i64 index = thread_index(), size = job.out.rows * job.out.columns;
  if (index >= size) return;
  float sum = 0.0f;
#pragma unroll 4
  for (int split = 0; split < job.splits; split++) sum += job.partials[split * size + index];
  const i64 row = index / job.out.columns;
  job.out.store(row, index - row * job.out.columns, RowScales(job, row).apply(sum));
}
