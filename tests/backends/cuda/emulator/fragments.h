// Which lane holds which entry, in the PTX ISA's mma.m16n8k16 and ldmatrix. Checked against CuTe.
#pragma once

struct Entry {
  int row, column;
};

// `i` counts the values in a lane's registers, from the low half of the first.
constexpr Entry entry_of_a(int lane, int i) {
  return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8};
}
constexpr Entry entry_of_b(int lane, int i) {  // as [n][k]
  return {lane / 4, lane % 4 * 2 + i % 2 + i / 2 * 8};
}
constexpr Entry entry_of_sums(int lane, int i) {
  return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2};
}
// The lane whose address names the row, and the byte in that row.
constexpr Entry source_of_matrix(int lane, int matrix) {
  return {matrix * 8 + lane / 4, lane % 4 * 4};
}
