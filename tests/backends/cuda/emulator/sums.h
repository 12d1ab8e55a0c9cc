// How tensor cores add. test_emulator.py holds this to mmasim, a bit-exact model of real GPUs.
//
// The terms of a sum are lined up under the greatest exponent among them, where a product's is the
// sum of its factors'. Each is cut toward zero a fixed number of bits below that, and so is the
// total, to float32.
#pragma once
#include <stdint.h>

constexpr int OF_ZERO = -4096;  // the exponent of a term that takes no part in the lining up

struct Adder {
  int terms, fraction_bits, least_exponent;
};

constexpr Adder adder_of_halves(int arch) { return arch < 90 ? Adder{8, 24, -132} : Adder{16, 25, -133}; }
constexpr Adder ADDER_OF_SCALED_BYTES = {32, 25, -133};
constexpr Adder ADDER_OF_SCALED_NIBBLES = {4, 35, -139};  // whose terms are exact sums of 16

inline double power_of_two(int exponent) {
  return __builtin_bit_cast(double, (uint64_t)(1023 + exponent) << 52);
}

// A subnormal has the exponent of its type's least normal number.
inline int exponent_of(float value, int least) {
  const int exponent = (__builtin_bit_cast(uint32_t, value) >> 23 & 255) - 127;
  return value == 0 ? OF_ZERO : exponent < least ? least : exponent;
}

inline float toward_zero(double value) {
  if (__builtin_fabs(value) < 0x1p-126) return (int)(value * 0x1p149) * 0x1p-149;
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, value) >> 29 << 29);
}

template <int TERMS, class Cut = int32_t>
float cut_sum(const Adder& adder, float start, const double* terms, const int* exponents) {
  int top = exponent_of(start, -126);
  for (int k = 0; k < TERMS; k++) top = exponents[k] > top ? exponents[k] : top;
  if (top < adder.least_exponent) {  // which zeros have, if there are any
    bool has_zero = start == 0;
    for (int k = 0; k < TERMS; k++) has_zero |= exponents[k] < OF_ZERO / 2;
    if (has_zero) top = adder.least_exponent;
  }
  double lanes[2] = {start};
  for (int k = 0; k < TERMS; k += 2) lanes[0] += terms[k], lanes[1] += terms[k + 1];
  if (!__builtin_isfinite(lanes[0] + lanes[1])) return lanes[0] + lanes[1];
  const double up = power_of_two(adder.fraction_bits - top);
  int64_t total = (Cut)(start * up);
  for (int k = 0; k < TERMS; k++) total += (Cut)(terms[k] * up);
  return toward_zero(total * power_of_two(top - adder.fraction_bits));
}

// A row of an operand.
template <int DEPTH>
struct Factors {
  double value[DEPTH];
  int exponent[DEPTH];

  void set(int k, float number, int least) { value[k] = number, exponent[k] = exponent_of(number, least); }
};

inline float add_halves(int arch, float sum, const Factors<16>& a, const Factors<16>& b) {
  Factors<16> terms;
  for (int k = 0; k < 16; k++) {
    terms.value[k] = a.value[k] * b.value[k], terms.exponent[k] = a.exponent[k] + b.exponent[k];
  }
  const Adder adder = adder_of_halves(arch);
  if (adder.terms == 16) return cut_sum<16>(adder, sum, terms.value, terms.exponent);
  sum = cut_sum<8>(adder, sum, terms.value, terms.exponent);
  return cut_sum<8>(adder, sum, terms.value + 8, terms.exponent + 8);
}

// A float of up to 8 bits, by its fields.
struct SmallFloat {
  int exponent_bits, mantissa_bits;

  int least() const { return 2 - (1 << (exponent_bits - 1)); }

  float value(unsigned code) const {
    const int bits = exponent_bits + mantissa_bits, magnitude = code & ((1 << bits) - 1);
    const int exponent = magnitude >> mantissa_bits, fraction = magnitude & ((1 << mantissa_bits) - 1);
    float size = (fraction + (exponent ? 1 << mantissa_bits : 0)) *
                 power_of_two(least() + (exponent ? exponent - 1 : 0) - mantissa_bits);
    if (exponent == 31) size = fraction ? __builtin_nanf("") : __builtin_inff();
    if (exponent_bits == 4 && magnitude == 0x7f) size = __builtin_nanf("");
    return code >> bits & 1 ? -size : size;
  }

  // An element of 4 bits lies in the middle of its byte, and one of 6 at the bottom.
  float value_in_byte(uint8_t byte) const { return value(exponent_bits + mantissa_bits == 3 ? byte >> 2 : byte); }
};

struct Scale {
  double value;
  int exponent;

  static Scale of_e8m0(uint8_t bits) { return {bits == 255 ? __builtin_nan("") : power_of_two(bits - 127), bits - 127}; }
  static Scale of_ue4m3(uint8_t bits) {
    const float value = SmallFloat{4, 3}.value(bits & 127);
    return {value, exponent_of(value, -6)};
  }
};

inline float add_scaled_bytes(float sum, const Factors<32>& a, const Factors<32>& b, uint32_t a_scale,
                              uint32_t b_scale) {
  const Scale first = Scale::of_e8m0(a_scale), second = Scale::of_e8m0(b_scale);
  Factors<32> terms;
  for (int k = 0; k < 32; k++) {
    terms.value[k] = a.value[k] * b.value[k] * (first.value * second.value);
    terms.exponent[k] = a.exponent[k] + b.exponent[k] + first.exponent + second.exponent;
  }
  return cut_sum<32>(ADDER_OF_SCALED_BYTES, sum, terms.value, terms.exponent);
}

// Under a ue4m3 for each 16 values, or an e8m0 for each 32.
inline float add_scaled_nibbles(float sum, const float* a, const float* b, uint32_t a_scales,
                                uint32_t b_scales, int block) {
  Factors<4> terms = {};
  for (int group = 0; group < 4; group++) {
    const auto scale_of = block == 16 ? Scale::of_ue4m3 : Scale::of_e8m0;
    const int shift = 16 * group / block * 8;
    const Scale first = scale_of(a_scales >> shift), second = scale_of(b_scales >> shift);
    bool any = false;
    for (int k = 16 * group; k < 16 * group + 16; k++) {
      terms.value[group] += a[k] * b[k], any |= a[k] * b[k] != 0;
    }
    terms.value[group] *= first.value * second.value;
    terms.exponent[group] = any ? first.exponent + second.exponent : OF_ZERO;
  }
  return cut_sum<4, int64_t>(ADDER_OF_SCALED_NIBBLES, sum, terms.value, terms.exponent);
}
