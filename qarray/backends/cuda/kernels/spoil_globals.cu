// Makes the global scale of each marked global block NaN. It runs last, when nothing reads them.
#include "runs.cuh"

KERNEL(128, 4) spoil_globals(ARGUMENT Quantize job) {
  const i64 cell = thread_index();
  if (cell >= job.cells || !job.spoiled[cell]) return;
  store_number(job.out.global_scale, cell, global_type(), __uint_as_float(NAN_BITS));
}
