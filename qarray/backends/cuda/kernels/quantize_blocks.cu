// Quantizes in one pass, where a block of values fits in the registers of a thread block.
//
// A team of threads holds one block, a run each: `team_runs` runs side by side, in as many rows as
// the block is high. A block shorter than a run (GROUP is 8 or 16) has a thread to itself and its
// neighbours. The values stay in registers from the load until they are encoded.
#include "runs.cuh"

constexpr int MAX_THREADS = 512;

DEVICE Run run_of_member(const Quantize& job, i64 team, int member) {
  const Addressing& addressing = job.addressing;
  // Most arrays are one long line, on which full teams leave no gaps.
  if (addressing.rank == 0 && job.team_runs.value == job.team) {
    return run_at(addressing, 0, thread_index() * RUN);
  }
  const i64 band = team / job.line_teams, along = team - band * job.line_teams.value;
  const i64 row = member / job.team_runs, across = member - row * job.team_runs.value;
  const i64 column = (along * job.team_runs.value + across) * RUN;
  if (addressing.rank == 0) return run_at(addressing, band, column, row == 0);
  // A band is the lines that share their blocks: some rows of one matrix of the stack.
  const i64 rows = addressing.axes[0].extent.value, height = addressing.axes[0].edge.value;
  const i64 matrix = band / job.stack_bands;
  const i64 position = (band - matrix * job.stack_bands.value) * height + row;
  return run_at(addressing, matrix * rows + position, column, row < height && position < rows);
}

DEVICE void join_team(Range& range, int team) {
  range.join_lanes(lesser(team, 32));
  if (team <= 32) return;
  __shared__ Range of_warp[MAX_THREADS / 32];
  const int warp = threadIdx.x / 32, warps = team / 32;
  if (threadIdx.x % 32 == 0) of_warp[warp] = range;
  __syncthreads();
  range = of_warp[(warp & -warps) + (threadIdx.x & (warps - 1))];
  range.join_lanes(warps);
}

KERNEL(MAX_THREADS, 1) quantize_blocks(ARGUMENT Quantize job) {
  const Codec codec(job.out);
  const int member = threadIdx.x & (job.team - 1);
  const Run run = run_of_member(job, thread_index() >> (__ffs(job.team) - 1), member);
  float values[RUN];
  load_run(values, job, run);

  const i64 first_cell = run.line.scales + run.column / job.addressing.edge;
  PackedRun packed;
  u32 flags = 0;
#pragma unroll
  for (int start = 0; start < RUN; start += GROUP) {
    Range range = Range::empty();
#pragma unroll
    for (int i = start; i < start + GROUP; i++) range.include(values[i]);
    if (GROUP == RUN && run.count == 0) range = Range::empty();
    if (GROUP == RUN) join_team(range, job.team);
    if (start >= run.count) {
      packed.skip_group(start);
      continue;
    }

    const i64 globals = globals_of(job, run, start);
    const Codec local = codec.under(load_globals(job.out, globals));
    const Choice choice = choose_scale<false>(range, Choice{}, local, job.rule);
    mark_spoiled(job, globals, choice.flags);
    if (member == 0) store_choice(job.out, first_cell + start / GROUP, choice);
    flags |= choice.flags;
    packed.encode_group(values, start, local, local.scaling(choice.scale, choice.affine),
                        job.rule.bounds_quotients());
  }
  packed.store(job.out.words, run);
  report_flags(job.flags, flags);
}
