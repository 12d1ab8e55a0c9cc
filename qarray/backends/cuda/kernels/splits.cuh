// A product that is split along K, among the layers of the grid.
//
// Each split stores its sums. The last to finish adds them all in a fixed order, which unlike atomic
// sums gives repeatable bits.
#pragma once
#include "numbers.cuh"

struct Splits {
  void* partials;
  u32* arrivals;  // for each thread block in a layer; zero before and after
  int count;
  int length;  // of each, in the kernel's own units of K

  DEVICE i64 first() const { return (i64)blockIdx.y * length; }
  DEVICE int share_of(i64 units) const { return lesser<i64>(length, units - first()); }

  // Called by the whole thread block, once its sums are stored.
  DEVICE bool arrives_last() const {
    __shared__ u32 earlier;
    __threadfence();
    __syncthreads();  // the whole GPU can see this split's sums
    if (threadIdx.x == 0) earlier = atomicInc(arrivals + blockIdx.x, count - 1);
    __syncthreads();  // the count is in
    if (earlier != count - 1) return false;
    __threadfence();
    return true;
  }
};
