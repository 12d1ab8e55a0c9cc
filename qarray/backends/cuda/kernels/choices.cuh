// The rows of a batch of products, and the indices by which they choose among a stack of matrices.
#pragma once
#include "addressing.cuh"

constexpr i64 NO_MATRIX = -1;

struct Choices {
  const i64* indices;  // null if the product has none
  i64* order;          // positions in `indices`, with those of one matrix together
  i64 count, matrices;

  DEVICE i64 matrix(i64 choice) const {
    const i64 index = indices[choice];
    if (index < -matrices || index >= matrices) return NO_MATRIX;
    return index < 0 ? index + matrices : index;
  }
};

struct RowAxis {
  Divisor extent;
  i64 x_stride, out_stride;
};

struct RowOffsets {
  i64 x, out;
};

// `axes` are innermost first.
DEVICE RowOffsets offsets_of_row(const RowAxis* axes, int rank, i64 position) {
  RowOffsets row = {};
#pragma unroll 1
  for (int i = 0; i < rank; i++) {
    const RowAxis& axis = axes[i];
    const i64 outer = position / axis.extent, along = position - outer * axis.extent.value;
    row.x += along * axis.x_stride;
    row.out += along * axis.out_stride;
    position = outer;
  }
  return row;
}

// Neighbours in `Groups::rows` that meet one matrix. There may be none.
struct RowTile {
  i64 matrix;
  int first, count;
};

struct Groups {
  RowOffsets* rows;  // with those of one matrix together; `x` counts rows
  RowTile* tiles;
};
