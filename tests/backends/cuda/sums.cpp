// The emulator's sums, for test_emulator.py. Each call adds `count` rows of `a` and `b` to `sums`.
#include "sums.h"

extern "C" void halves(float* sums, const float* a, const float* b, int count, int arch, int least) {
  for (int i = 0; i < count; i++) {
    Factors<16> left, right;
    for (int k = 0; k < 16; k++) left.set(k, *a++, least), right.set(k, *b++, least);
    sums[i] = add_halves(arch, sums[i], left, right);
  }
}

extern "C" void scaled_bytes(float* sums, const uint8_t* a, const uint8_t* b, const uint8_t* a_scales,
                             const uint8_t* b_scales, int count, const SmallFloat* types) {
  for (int i = 0; i < count; i++) {
    Factors<32> left, right;
    for (int k = 0; k < 32; k++) {
      left.set(k, types[0].value_in_byte(*a++), types[0].least());
      right.set(k, types[1].value_in_byte(*b++), types[1].least());
    }
    sums[i] = add_scaled_bytes(sums[i], left, right, a_scales[i], b_scales[i]);
  }
}

extern "C" void scaled_nibbles(float* sums, const uint8_t* a, const uint8_t* b, const uint32_t* a_scales,
                               const uint32_t* b_scales, int count, int block) {
  for (int i = 0; i < count; i++) {
    float left[64], right[64];
    for (int k = 0; k < 64; k++) left[k] = SmallFloat{2, 1}.value(*a++), right[k] = SmallFloat{2, 1}.value(*b++);
    sums[i] = add_scaled_nibbles(sums[i], left, right, a_scales[i], b_scales[i], block);
  }
}
