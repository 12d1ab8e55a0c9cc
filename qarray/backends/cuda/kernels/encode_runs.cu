// Encodes under scales that are already stored. The last of three passes.
#include "runs.cuh"

KERNEL(128, 4) encode_runs(ARGUMENT Quantize job) {
  const Codec codec(job.out);
  const Run run = nth_run(job, thread_index());
  float values[RUN];
  load_run(values, job, run);
  if (run.count == 0) return;

  BlockWalk walk(job.addressing, run);
  Scaling scaling = load_scaling(codec, job.out, walk.cell, walk.cell, globals_of(job, run, 0));
  PackedRun packed;
  if (GROUP == RUN) {
    packed.encode_group(values, 0, codec, scaling, job.rule.bounds_quotients());
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      packed.set(i, codec.encode(values[i], scaling));
      if (i + 1 < run.count && walk.advance()) {
        scaling = load_scaling(codec, job.out, walk.cell, walk.cell, globals_of(job, run, i + 1));
      }
    }
  }
  packed.store(job.out.words, run);
}
