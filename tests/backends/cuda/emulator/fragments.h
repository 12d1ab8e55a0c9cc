// Which lane holds which entry, in the PTX ISA's mma.m16n8k16. Checked against CuTe.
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
// The same for the bytes of mma.m16n8k32, whose sums lie alike.
constexpr Entry entry_of_byte_a(int lane, int i) {
  return {lane / 4 + i / 4 % 2 * 8, lane % 4 * 4 + i % 4 + i / 8 * 16};
}
constexpr Entry entry_of_byte_b(int lane, int i) {
  return {lane / 4, lane % 4 * 4 + i % 4 + i / 4 * 16};
}
// And for the nibbles of mma.m16n8k64.
constexpr Entry entry_of_nibble_a(int lane, int i) {
  return {lane / 4 + i / 8 % 2 * 8, lane % 4 * 8 + i % 8 + i / 16 * 32};
}
constexpr Entry entry_of_nibble_b(int lane, int i) {
  return {lane / 4, lane % 4 * 8 + i % 8 + i / 8 * 32};
}
// The lane whose scales a block-scaled mma takes for a row of a, or of b, with selectors of 0.
constexpr int lane_of_a_scales(int row) { return row % 8 * 4 + row / 8; }
constexpr int lane_of_b_scales(int row) { return row * 4; }
