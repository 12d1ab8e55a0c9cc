// In plain C++, what sm_80 has instructions for and sm_75 does not. The emulator runs these too.
#pragma once

DEVICE u16 to_bfloat16(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE float min_or_nan(float a, float b) {
  return a != a || b != b ? __uint_as_float(0x7fffffff) : fminf(a, b);
}

DEVICE float max_or_nan(float a, float b) {
  return a != a || b != b ? __uint_as_float(0x7fffffff) : fmaxf(a, b);
}

DEVICE u32 or_of_warp(u32 bits) {
  for (int distance = 16; distance > 0; distance /= 2) {
    bits |= __shfl_xor_sync(0xffffffffu, bits, distance);
  }
  return bits;
}

// `copy_async`, but done when it returns.
DEVICE void copy_now(void* shared, const void* global, int bytes) {
  if (bytes == 16) {
    *(Vector*)shared = *(const Vector*)global;
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 16; i++) ((u8*)shared)[i] = i < bytes ? ((const u8*)global)[i] : 0;
}
