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
