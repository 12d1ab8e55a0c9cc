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

// `column` is the sheet's first, here and below.
DEVICE u32 arranged_codes(const ArrangeRows& job, i64 row, i64 column, int piece) {
  if (row >= job.rows) return 0;
  const u32* words = job.x.words + row * job.stride.words + column / 32 * BITS;
  const int left = lesser<i64>(job.depth - column, SHEET_DEPTH);
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < x_word_codes(); i++) {
    if (column_of(piece, i) >= left) continue;
    const u32 code = load_fields(words, column_of(piece, i), 1) & ((1 << BITS) - 1);
    word |= field_of(code) << i * x_field_bits();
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
  const int pieces = sheet_pieces();
  u32* sheet = job.sheets + (i64)blockIdx.x * sheet_words();
#pragma unroll 4
  for (int i = threadIdx.x; i < TILE * pieces; i += THREADS) {
    const int row = i / pieces, piece = i % pieces;
    sheet[word_of_codes(row, piece)] = arranged_codes(job, first_row + row, column, piece);
  }
  if (threadIdx.x < 8 * SCALE_OCTETS) {
    sheet[word_of_scales(threadIdx.x)] = arranged_scales(job, first_row + threadIdx.x, column);
  }
}
