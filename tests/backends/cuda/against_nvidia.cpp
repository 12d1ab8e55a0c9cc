// Counts where the emulator differs from NVIDIA's own headers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm120.hpp>

#include "fragments.h"
#include "halves.h"

static int compared, different;
static void expect(bool same) { compared++, different += !same; }

// CuTe numbers the entries of a fragment's matrix by columns.
template <class Instruction>
void check_mma() {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < 8; i++) {
      const Entry a = entry_of_a(lane, i), b = entry_of_b(lane, i), c = entry_of_sums(lane, i);
      expect(typename Traits::ALayout{}(lane, i) == a.column * 16 + a.row);
      if (i >= 4) continue;
      expect(typename Traits::BLayout{}(lane, i) == b.column * 8 + b.row);
      expect(typename Traits::CLayout{}(lane, i) == c.column * 16 + c.row);
    }
  }
}

template <class Instruction>
void check_byte_mma() {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < 16; i++) {
      const Entry a = entry_of_byte_a(lane, i), b = entry_of_byte_b(lane, i), c = entry_of_sums(lane, i);
      expect(typename Traits::ALayout{}(lane, i) == a.column * 16 + a.row);
      if (i < 8) expect(typename Traits::BLayout{}(lane, i) == b.column * 8 + b.row);
      if (i < 4) expect(typename Traits::CLayout{}(lane, i) == c.column * 16 + c.row);
    }
  }
}

template <class Instruction>
void check_nibble_mma() {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < 32; i++) {
      const Entry a = entry_of_nibble_a(lane, i), b = entry_of_nibble_b(lane, i), c = entry_of_sums(lane, i);
      expect(typename Traits::ALayout{}(lane, i) == a.column * 16 + a.row);
      if (i < 16) expect(typename Traits::BLayout{}(lane, i) == b.column * 8 + b.row);
      if (i < 4) expect(typename Traits::CLayout{}(lane, i) == c.column * 16 + c.row);
    }
  }
}

// CuTe gives a row's scales to every lane that a selector could name. The kernels do too.
template <class Instruction>
void check_scales() {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int row = 0; row < 16; row++) {
    expect(typename Traits::SFALayout{}(lane_of_a_scales(row), 0) == row);
    if (row < 8) expect(typename Traits::SFBLayout{}(lane_of_b_scales(row), 0) == row);
  }
}

void check_scaled_mmas() {
  using namespace cute;
  using namespace cute::SM120::BLOCKSCALED;
  using Nvfp4 = SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue4m3_t, 16>;
  using Mxfp4 = SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue8m0_t, 32>;
  using Bytes = SM120_16x8x32_TN_VS<float_e2m1_t, float_e4m3_t, float, float_ue8m0_t, 32>;
  check_nibble_mma<Nvfp4>(), check_nibble_mma<Mxfp4>(), check_byte_mma<Bytes>();
  check_scales<Nvfp4>(), check_scales<Mxfp4>(), check_scales<Bytes>();
}

void check_halves() {
  for (uint32_t high = 0; high < 65536; high++) {
    const float ours = half_to_float(high), theirs = __half2float(__ushort_as_half(high));
    expect(ours == theirs || (ours != ours && theirs != theirs));
    for (uint32_t low : {0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000}) {
      const float value = __builtin_bit_cast(float, high << 16 | low);
      expect(round_to_16_bits(value, 10) == __half_as_ushort(__float2half_rn(value)));
      expect(round_to_16_bits(value, 7) == __bfloat16_as_ushort(__float2bfloat16_rn(value)));
    }
  }
}

extern "C" int count_differences(int* total) {
  compared = different = 0;
  check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>();
  check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  check_byte_mma<cute::SM80_16x8x32_S32S8S8S32_TN>();
  check_scaled_mmas();
  check_halves();
  *total = compared;
  return different;
}

extern "C" void to_fp8(const float* values, uint8_t* codes, int count, bool e5m2) {
  for (int i = 0; i < count; i++) {
    codes[i] = __nv_cvt_float_to_fp8(values[i], __NV_SATFINITE, e5m2 ? __NV_E5M2 : __NV_E4M3);
  }
}
