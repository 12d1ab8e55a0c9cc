// Reading codes of any width from a line of words.
#pragma once
#include "codec.cuh"
#include "addressing.cuh"

// The `count` fields from `column` on, at the bottom of the result. Reads only their words.
DEVICE u64 load_fields(const u32* line, i64 column, int count) {
  const u32* first = line + (column * BITS >> 5);
  const int bits = count * BITS, shift = column * BITS & 31;
  if (32 % bits == 0) return first[0] >> shift;
  if (bits == 64) return first[0] | (u64)first[1] << 32;
  u64 fields = first[0] >> shift;
  if (shift + bits > 32) fields |= (u64)first[1] << (32 - shift);
  if (shift + bits > 64) fields |= (u64)first[2] << (64 - shift);
  return fields;
}

// One weight, where `at.dense` counts codes along the packed axis.
DEVICE float weight_at(const Stored& w, const Codec& codec, const Offsets& at) {
  const float value = codec.value(load_fields(w.words + at.words, at.dense, 1));
  return codec.decode(value, load_scaling(codec, w, at.scales, at.affine, at.globals));
}
