// Moves quantized activations into the layout of scaled_rows.cuh. A thread block takes one sheet.
#include "fields.cuh"
#include "scaled_rows.cuh"

constexpr int THREADS = 128;

struct ArrangeRows {
  Stored x;
  Offsets stride;  // between rows
  u32* sheets;
  i64 rows, depth;
  Divisor row_sheets;
};

DEVICE u32 field_of(u32 code) {
  if (BITS == x_field_bits()) return code;
  const float value = from_small_float(code, BITS, MANTISSA);
  return __float_as_uint(value) >> 31 << 7 | to_small_float(fabsf(value), 8, 3);
}

DEVICE u32 arranged_codes(const ArrangeRows& job, i64 row, i64 column) {
  if (row >= job.rows || column >= job.depth) return 0;
  const u32* line = job.x.words + row * job.stride.words;
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < x_word_codes(); i++) {
    if (32 % BITS && column + i >= job.depth) break;  // other widths stay in one word, padded with zeros
    const u32 code = load_fields(line, column + i, 1) & ((1 << BITS) - 1);
    word |= field_of(code) << place_in_word(i) * x_field_bits();
  }
  return word;
}

DEVICE u32 arranged_scales(const ArrangeRows& job, i64 row, i64 column) {
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < SHEET_DEPTH / GROUP; i++) {
    if (row >= job.rows || column + i * GROUP >= job.depth) break;
    word |= load_bits(job.x.scales, row * job.stride.scales + column / GROUP + i, BYTE) << 8 * i;
  }
  return word;
}

KERNEL(THREADS, 4) arrange_rows(ARGUMENT ArrangeRows job) {
  const i64 row_tile = blockIdx.x / job.row_sheets, first_row = row_tile * TILE;
  const i64 column = (blockIdx.x - row_tile * job.row_sheets.value) * SHEET_DEPTH;
  const int pieces = SHEET_DEPTH / x_word_codes();
  u32* sheet = job.sheets + (i64)blockIdx.x * sheet_words();
#pragma unroll 4
  for (int i = threadIdx.x; i < TILE * pieces; i += THREADS) {
    const int row = i / pieces, piece = i % pieces;
    sheet[word_of_codes(row, piece)] = arranged_codes(job, first_row + row, column + piece * x_word_codes());
  }
  if (threadIdx.x < 8 * SCALE_OCTETS) {
    sheet[word_of_scales(threadIdx.x)] = arranged_scales(job, first_row + threadIdx.x, column);
  }
}
