// Joins the pieces of attention.cu, in their order. A thread takes one output.
#include "attention_records.cuh"

struct JoinAttention {
  const float* records;
  float* out;
  i64 rows, pieces;
  Divisor width;
};

KERNEL(256, 1) join_attention(ARGUMENT JoinAttention job) {
  const i64 row = thread_index() / job.width, width = job.width.value, size = width + RECORD_TERMS;
  if (row >= job.rows) return;
  const float* records = job.records + row * job.pieces * size;
  float peak = -FLOAT32_MAX, total = 0.0f, sum = 0.0f;
  for (i64 piece = 0; piece < job.pieces; piece++) peak = fmaxf(peak, records[piece * size + width + PEAK]);
  for (i64 piece = 0; piece < job.pieces; piece++) {
    const float* record = records + piece * size;
    const float share = share_of(record[width + PEAK] - peak, record[width + STRETCH]);
    total += share * record[width + TOTAL];
    sum += share * record[thread_index() - row * width];
  }
  job.out[thread_index()] = total == 0 ? 0.0f : sum / total;
}
