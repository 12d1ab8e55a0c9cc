// The Hadamard transform of [outer, size, inner] values along the middle axis.
//
// A line is the `size` values that mix. A thread block has a tile of whole lines in shared memory,
// in the order in which they lie in the array: [line][position] if `inner` is 1, and otherwise
// [position][line].
#include "addressing.cuh"

struct Hadamard {
  const void* x;
  void* out;
  const float *before, *after;
  i64 lines;
  Divisor inner;
  int size_shift, line_shift;  // log2 of `size`, and of the lines in a tile
};

KERNEL(256, 4) hadamard(ARGUMENT Hadamard job) {
  float* tile = (float*)dynamic_shared();
  const int count = 1 << (job.size_shift + job.line_shift), size = 1 << job.size_shift;
  const bool across = job.inner.value > 1;
  const int pitch_shift = across ? job.line_shift : 0;

  const auto position_of = [&](int slot) { return slot >> pitch_shift & (size - 1); };
  // In the array, or -1 for a slot past its end.
  const auto index_of = [&](int slot) {
    const int near = across ? slot & ((1 << job.line_shift) - 1) : slot >> job.size_shift;
    const i64 line = ((i64)blockIdx.x << job.line_shift) + near, slab = line / job.inner;
    return line < job.lines ? (slab * (size - 1) + position_of(slot)) * job.inner.value + line : -1;
  };

  for (int slot = threadIdx.x; slot < count; slot += blockDim.x) {
    const i64 index = index_of(slot);
    tile[slot] = index < 0 ? 0.0f : load_number(job.x, index, DTYPE) * job.before[position_of(slot)];
  }
  for (int distance = 1 << pitch_shift; distance < size << pitch_shift; distance *= 2) {
    __syncthreads();
    for (int pair = threadIdx.x; pair < count / 2; pair += blockDim.x) {
      const int slot = 2 * pair - (pair & (distance - 1));
      const float first = tile[slot], second = tile[slot + distance];
      tile[slot] = first + second;
      tile[slot + distance] = first - second;
    }
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < count; slot += blockDim.x) {
    const i64 index = index_of(slot);
    if (index >= 0) store_number(job.out, index, DTYPE, tile[slot] * job.after[position_of(slot)]);
  }
}
