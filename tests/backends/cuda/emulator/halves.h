// 16-bit floats on the host, by arithmetic. Checked against NVIDIA's headers.
#pragma once
#include <stdint.h>

inline float half_to_float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = fraction ? __builtin_nanf("") : __builtin_inff();
  if (exponent == 0) magnitude = fraction * 0x1p-24f;
  else if (exponent < 31) magnitude = (1024 + fraction) * 0x1p-25f * (1 << exponent);
  return bits >> 15 ? -magnitude : magnitude;
}

inline float brain_to_float(uint16_t bits) { return __builtin_bit_cast(float, (uint32_t)bits << 16); }

// To nearest even, in a 16-bit type with this many fraction bits.
inline uint16_t round_to_16_bits(float value, int fraction_bits) {
  if (value != value) return 0x7fff;
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  const int bias = (1 << (14 - fraction_bits)) - 1, infinite = (2 * bias + 1) << fraction_bits;
  int exponent = (int)(bits >> 23 & 255) - 127;
  if (exponent > bias) return bits >> 31 << 15 | infinite;
  if (exponent < 1 - bias) exponent = 1 - bias;
  const int steps = __builtin_rint(__builtin_ldexp(__builtin_fabs(value), fraction_bits - exponent));
  return bits >> 31 << 15 | (((exponent + bias - 1) << fraction_bits) + steps);
}
