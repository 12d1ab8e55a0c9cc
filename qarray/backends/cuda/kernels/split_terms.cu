// Writes each row of floats as three rows of bfloat16 for tensor cores, losing nothing:
//
//   value = first + second * 2^-8 + third * 2^-16
//
// Each term is the top 16 bits of what is left. Scaling the rest up keeps even subnormals exact.
#include "addressing.cuh"
#include "matrix.cuh"

constexpr int THREADS = 256, TERMS = 3;

struct SplitTerms {
  Matrix source, target;
  Divisor columns;
};

KERNEL(THREADS, 4) split_terms(ARGUMENT SplitTerms job) {
  const i64 row = thread_index() / job.columns, column = thread_index() - row * job.columns.value;
  if (!job.source.holds(row, column)) return;
  float rest = load_number(job.source.data, job.source.index(row, column), job.source.type);
#pragma unroll
  for (int term = 0; term < TERMS; term++) {
    const u32 top = (rest == rest ? __float_as_uint(rest) : NAN_BITS) >> 16;
    store_bits(job.target.data, job.target.index(TERMS * row + term, column), BFLOAT16, top);
    rest = is_finite(rest) ? (rest - from_bits(top, BFLOAT16)) * 256.0f : 0.0f;
  }
}
