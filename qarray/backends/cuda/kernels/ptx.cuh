// All of the inline PTX. The tests swap this one header to run the kernels on the host.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
// Lets a kernel index its argument without first copying it to local memory.
#define ARGUMENT const __grid_constant__

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

DEVICE u8* dynamic_shared() {
  extern __shared__ __align__(128) u8 dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 to_float16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE u16 to_bfloat16(float value) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Unlike fminf and fmaxf these keep a NaN, so a block's range also says whether it is finite.
DEVICE float min_or_nan(float a, float b) {
  float least;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
  return least;
}

DEVICE float max_or_nan(float a, float b) {
  float most;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(a), "f"(b));
  return most;
}

// (bits & mask) ^ flip in one instruction, where the compiler would spend one on each constant.
DEVICE u32 and_xor(u32 bits, u32 mask, u32 flip) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flip));
  return result;
}

DEVICE u32 subtract_float16_pairs(u32 a, u32 b) {
  u32 difference;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  return difference;
}

// As b * -1 + a, because sub.bf16x2 needs sm_90.
DEVICE u32 subtract_bfloat16_pairs(u32 a, u32 b) {
  u32 difference;
  asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(difference) : "r"(a), "r"(b), "r"(0xbf80bf80u));
  return difference;
}

// Starts to fill 16 shared bytes: `bytes` of them from global memory, the rest with zeros.
DEVICE void copy_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but this thread's PENDING latest groups have landed.
template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8x8 matrices of 16-bit values. Lane 8i + r names row r of matrix i.
DEVICE void load_matrices(u32 (&fragments)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums[16x8] += a[16x16] * b[16x8], across a warp.
#define DEFINE_MMA(name, type)                                                     \
  DEVICE void name(float(&sums)[4], const u32(&a)[4], u32 b0, u32 b1) {            \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));  \
  }
DEFINE_MMA(mma_float16, "f16")
DEFINE_MMA(mma_bfloat16, "bf16")
