// Cuts the rows of a batch into tiles that each meet one matrix, for tensor_matmul.cu.
//
// A thread block takes a matrix, and one more takes the rows that chose none. It counts the rows
// that go before its own, which says where its own go, so no thread block waits for another. That
// leaves room for one short tile after each matrix, and some tiles stay empty.
//
// The order of one matrix's rows varies from run to run. No result depends on it.
#include "choices.cuh"

constexpr int THREADS = 256;

struct GroupRows {
  Groups groups;
  Choices choices;  // without indices, each choice is its own position
  Divisor choice_rows, tile_rows;
  int rows, tiles, rank;
  RowAxis row_axes[MAX_AXES];
};

DEVICE i64 group_of(const GroupRows& job, int position) {
  const i64 choice = position / job.choice_rows;
  const i64 matrix = job.choices.indices ? job.choices.matrix(choice) : choice;
  return matrix == NO_MATRIX ? job.choices.matrices : matrix;
}

// Each earlier group that has any rows may end in a short tile.
DEVICE int first_tile(const GroupRows& job, i64 group, int rows_before) {
  return rows_before / job.tile_rows + lesser(group, rows_before / job.choice_rows);
}

KERNEL(THREADS, 4) group_rows(ARGUMENT GroupRows job) {
  __shared__ int before, placed;
  const i64 group = blockIdx.x;
  if (threadIdx.x == 0) before = placed = 0;
  __syncthreads();  // the counts are clear
  int seen = 0;
#pragma unroll 4
  for (int position = threadIdx.x; position < job.rows; position += THREADS) {
    seen += group_of(job, position) < group;
  }
  atomicAdd(&before, seen);
  __syncthreads();  // the earlier rows are counted
#pragma unroll 1
  for (int position = threadIdx.x; position < job.rows; position += THREADS) {
    if (group_of(job, position) != group) continue;
    job.groups.rows[before + atomicAdd(&placed, 1)] = offsets_of_row(job.row_axes, job.rank, position);
  }
  __syncthreads();  // and so are these

  const bool is_last = group == job.choices.matrices;
  const int first = first_tile(job, group, before), height = job.tile_rows.value;
  const int stop = is_last ? job.tiles : first_tile(job, group + 1, before + placed);
#pragma unroll 1
  for (int i = threadIdx.x; i < stop - first; i += THREADS) {
    const int count = greater(lesser(placed - i * height, height), 0);
    job.groups.tiles[first + i] = {is_last ? NO_MATRIX : group, before + i * height, count};
  }
}
