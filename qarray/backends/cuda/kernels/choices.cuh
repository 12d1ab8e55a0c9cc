// The indices of a product, which choose among a stack of matrices.
#pragma once
#include "numbers.cuh"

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
