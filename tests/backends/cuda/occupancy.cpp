// NVIDIA's occupancy calculator, which knows each architecture's limits on blocks, its grains of
// allocation, and the most shared memory that it can be given.
#include <cuda_occupancy.h>

// Negative if the architecture cannot have that much shared memory.
extern "C" int blocks_that_fit(int arch, int sm_threads, int sm_bytes, int reserved_bytes, int threads,
                               int shared_bytes, int registers) {
  cudaOccDeviceProp device;
  device.computeMajor = arch / 10, device.computeMinor = arch % 10;
  device.maxThreadsPerBlock = 1024, device.maxThreadsPerMultiprocessor = sm_threads;
  device.regsPerBlock = device.regsPerMultiprocessor = 64 << 10;
  device.warpSize = 32, device.numSms = 1;
  device.sharedMemPerBlock = 48 << 10, device.sharedMemPerMultiprocessor = sm_bytes;
  device.sharedMemPerBlockOptin = sm_bytes - reserved_bytes;
  device.reservedSharedMemPerBlock = reserved_bytes;
  size_t carved = sm_bytes;
  if (cudaOccAlignUpShmemSizeVoltaPlus(&carved, &device) != CUDA_OCC_SUCCESS) return -1;

  cudaOccFuncAttributes kernel;
  kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.maxDynamicSharedSizeBytes = shared_bytes;
  kernel.numBlockBarriers = 1;
  cudaOccDeviceState state;
  cudaOccResult result;
  const auto error = cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads, shared_bytes);
  return error ? -2 : result.activeBlocksPerMultiprocessor;
}
