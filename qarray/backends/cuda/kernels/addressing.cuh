// Where values, words and scales lie, for arrays of any rank. arguments.py mirrors these structs.
#pragma once
#include "numbers.cuh"

constexpr int MAX_AXES = 16;

struct Divisor {
  i64 value;
  i64 shift;  // log2(value), or -1 if it is not a power of two
};

DEVICE i64 operator/(i64 count, const Divisor& by) {
  if (by.shift >= 0) return count >> by.shift;
  if ((count | by.value) >> 32 == 0) return (u32)count / (u32)by.value;
  return (u64)count / (u64)by.value;
}

// Offsets or strides, in items of each array.
struct Offsets {
  i64 dense, words, scales, affine;
};

struct Axis {
  Divisor extent, edge;
  Offsets stride;
};

// A stack of lines along the packed axis. `axes` are the other axes, innermost first.
struct Addressing {
  i64 lines, length;
  Divisor edge;  // of a block, along a line
  i64 step;      // between the dense values of a line
  i64 rank;
  Axis axes[MAX_AXES];
};

DEVICE Offsets start_of_line(const Addressing& addressing, i64 line) {
  Offsets start = {0, 0, 0, 0};
#pragma unroll 1
  for (int i = 0; i < (int)addressing.rank; i++) {
    const Axis& axis = addressing.axes[i];
    const i64 outer = line / axis.extent, position = line - outer * axis.extent.value;
    const i64 cell = position / axis.edge;
    start.dense += position * axis.stride.dense;
    start.words += position * axis.stride.words;
    start.scales += cell * axis.stride.scales;
    start.affine += cell * axis.stride.affine;
    line = outer;
  }
  return start;
}
