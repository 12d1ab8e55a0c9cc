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

// Offsets or strides, in items of each array. The global scales and offsets lie alike.
struct Offsets {
  i64 dense, words, scales, affine, globals;
};

struct Axis {
  Divisor extent, edge, global_edge;
  Offsets stride;
};

// A stack of lines along the packed axis. `axes` are the other axes, innermost first.
struct Addressing {
  i64 lines, length;
  Divisor edge, global_edge;  // of a block and a global block, along a line
  i64 step;                   // between the dense values of a line
  i64 rank;
  Axis axes[MAX_AXES];
};

// From position 0 along an axis to `position`.
DEVICE Offsets moved(Offsets at, const Axis& axis, i64 position) {
  const i64 cell = position / axis.edge;
  at.dense += position * axis.stride.dense;
  at.words += position * axis.stride.words;
  at.scales += cell * axis.stride.scales;
  at.affine += cell * axis.stride.affine;
  if (GRID) at.globals += position / axis.global_edge * axis.stride.globals;
  return at;
}

DEVICE Offsets start_of_line(const Addressing& addressing, i64 line) {
  Offsets start = {};
#pragma unroll 1
  for (int i = 0; i < (int)addressing.rank; i++) {
    const Axis& axis = addressing.axes[i];
    const i64 outer = line / axis.extent;
    start = moved(start, axis, line - outer * axis.extent.value);
    line = outer;
  }
  return start;
}

// Where the global terms lie that stand over one cell of a C-contiguous grid of scales.
DEVICE i64 globals_of_cell(const Addressing& addressing, i64 cell) {
  const auto next = [&](i64 extent, const Divisor& edge, const Divisor& global_edge) {
    const i64 cells = (extent - 1) / edge + 1, outer = cell / Divisor{cells, -1};
    const i64 position = (cell - outer * cells) * edge.value;
    cell = outer;
    return position / global_edge;
  };
  if (!GRID) return 0;
  i64 found = next(addressing.length, addressing.edge, addressing.global_edge);
#pragma unroll 1
  for (int i = 0; i < (int)addressing.rank; i++) {
    const Axis& axis = addressing.axes[i];
    found += next(axis.extent.value, axis.edge, axis.global_edge) * axis.stride.globals;
  }
  return found;
}
