// Rounds some columns with error feedback, as `protocol.Trials` defines it.
//
// A warp has one row. Its lanes try a trial each, and the lane of the cheapest rounds the row for
// good. Each thread keeps its errors in shared memory, as [column][thread].
#include "codec.cuh"

struct Feedback {
  Stored element;  // only its codebook and its range
  const float *original, *wanted, *shares, *pivots, *units, *scales, *shifts;
  float* rounded;
  int* picks;
  i64 rows, original_stride, wanted_stride, share_stride, rounded_stride;
  i64 trial_stride, term_stride;  // the second is 0 if all columns have the same terms
  int columns, trials, team;      // `team` is the threads for each row: 32, or 1 for a lone trial
  float limit;
};

// Returns the trial's cost. With `keep`, it stores the rounded values.
DEVICE float in_turn(const Feedback& job, const Codec& codec, i64 row, int trial, bool keep) {
  float* errors = (float*)dynamic_shared() + threadIdx.x;
  float cost = 0.0f;
  for (int column = 0; column < job.columns; column++) {
    const i64 term = trial * job.trial_stride + column * job.term_stride + row;
    const Scaling scaling = {job.scales[term], AFFINE == NOT_AFFINE ? 0.0f : job.shifts[term]};
    const auto rounded = [&](float x) {
      return codec.decode(codec.value(codec.encode(x, scaling)), scaling);
    };
    const float wanted = job.wanted[column * job.wanted_stride + row];
    float target = wanted;
    for (int earlier = 0; earlier < column; earlier++) {
      target += errors[earlier * blockDim.x] * job.shares[earlier * job.share_stride + column];
    }
    float value = rounded(target);
    if (!(fabsf(value) < job.limit && is_finite(target))) {
      value = rounded(job.original[column * job.original_stride + row]);
      cost = infinity();
    }
    const float miss = (target - value) * job.units[row];
    cost += miss * miss * job.pivots[column];
    errors[column * blockDim.x] = wanted - value;
    if (keep) job.rounded[column * job.rounded_stride + row] = value;
  }
  return cost;
}

KERNEL(32, 8) feedback(ARGUMENT Feedback job) {
  const Codec codec(job.element);
  const i64 row = thread_index() / job.team;
  const int member = threadIdx.x % job.team;
  if (row >= job.rows) return;

  float least = infinity();
  int pick = 0;
  if (job.team > 1) {
    for (int trial = member; trial < job.trials; trial += job.team) {
      const float cost = in_turn(job, codec, row, trial, false);
      if (cost < least) least = cost, pick = trial;
    }
    for (int distance = 1; distance < job.team; distance *= 2) {
      const float cost = __shfl_xor_sync(ALL_LANES, least, distance);
      const int trial = __shfl_xor_sync(ALL_LANES, pick, distance);
      if (cost < least || (cost == least && trial < pick)) least = cost, pick = trial;
    }
  }
  if (member > 0) return;
  in_turn(job, codec, row, pick, true);
  job.picks[row] = pick;
}
