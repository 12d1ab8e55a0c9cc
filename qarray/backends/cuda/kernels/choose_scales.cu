// A thread for each block turns its range into its scale. The second of three passes.
#include "runs.cuh"

KERNEL(128, 4) choose_scales(ARGUMENT Quantize job) {
  const Codec codec(job.out);
  const i64 cell = thread_index();
  Choice choice = {};
  if (cell < job.cells) {
    if (job.rule.given) choice.scale = load_bits(job.out.scales, cell, SCALE);
    if (job.rule.affine_given) choice.affine = load_bits(job.out.affine, cell, affine_type());
    const i64 globals = globals_of_cell(job.addressing, cell);
    const Codec local = codec.under(load_globals(job.out, globals));
    choice = choose_scale<true>(job.ranges[cell].read(), choice, local, job.rule);
    mark_spoiled(job, globals, choice.flags);
    store_choice(job.out, cell, choice);
  }
  report_flags(job.flags, choice.flags);
}
