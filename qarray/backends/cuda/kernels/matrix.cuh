// A dense matrix of any strides.
#pragma once
#include "numbers.cuh"

struct Matrix {
  void* data;
  i64 rows, columns, row_stride, column_stride;
  int type;

  DEVICE bool holds(i64 row, i64 column) const { return row < rows && column < columns; }
  DEVICE i64 index(i64 row, i64 column) const { return row * row_stride + column * column_stride; }
  DEVICE void store(i64 row, i64 column, float value) const {
    store_number(data, index(row, column), type, value);
  }
};
