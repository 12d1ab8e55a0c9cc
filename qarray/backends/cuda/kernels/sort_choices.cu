// A stable sort of choices by their matrix. A warp counts the choices that go before its own.
//
// Counting needs no atomics and no second pass. It is quadratic, so each SECTION is sorted apart,
// which is long enough to fill the tiles of rows of several hundred matrices.
#include "choices.cuh"

constexpr int THREADS = 128, SECTION = 4096;

KERNEL(THREADS, 4) sort_choices(ARGUMENT Choices job) {
  const int lane = threadIdx.x % 32;
  const i64 choice = thread_index() / 32;
  if (choice >= job.count) return;
  const i64 first = choice / SECTION * SECTION, last = lesser(first + SECTION, job.count);
  const i64 mine = job.matrix(choice);
  i64 before = 0;
#pragma unroll 4
  for (i64 other = first + lane; other < last; other += 32) {
    const i64 theirs = job.matrix(other);
    before += theirs < mine || (theirs == mine && other < choice);
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    before += __shfl_sync(ALL_LANES, before, lane ^ distance);
  }
  if (lane == 0) job.order[first + before] = choice;
}
