// out = x @ w.T in float64, for few rows of x or for a graph. A warp takes a result.
#include "codec.cuh"
#include "addressing.cuh"
#include "fields.cuh"
#include "matrix.cuh"

constexpr int THREADS = 128;

// In the Offsets of weights, `dense` counts codes along the packed axis, whichever that is.
struct Float64Matmul {
  Matrix x, out;
  Stored w;
  Axis columns, depth;
};

KERNEL(THREADS, 4) float64_matmul(ARGUMENT Float64Matmul job) {
  const Codec codec(job.w);
  const i64 result = thread_index() / 32, row = result / job.columns.extent;
  const i64 column = result - row * job.columns.extent.value;
  if (row >= job.out.rows) return;
  const Offsets line = moved({}, job.columns, column);
  double sum = 0;
  for (i64 k = threadIdx.x % 32; k < job.x.columns; k += 32) {
    const i64 index = job.x.index(row, k);
    const double x = job.x.type == FLOAT64 ? ((const double*)job.x.data)[index]
                                           : load_number(job.x.data, index, job.x.type);
    sum += x * weight_at(job.w, codec, moved(line, job.depth, k));
  }
  for (int distance = 16; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  }
  if (threadIdx.x % 32) return;
  if (job.out.type == FLOAT64) ((double*)job.out.data)[job.out.index(row, column)] = sum;
  else job.out.store(row, column, sum);
}
