// Writes bytes that travel in the launch's own argument.
//
// A graph keeps its arguments, whereas a copy from the host would need pinned memory, which
// torch's captures forbid asking for.
#include "numbers.cuh"

constexpr int THREADS = 256, PAYLOAD_BYTES = 4064;

struct WriteBytes {
  u8* target;
  i64 count;
  u8 payload[PAYLOAD_BYTES];
};

KERNEL(THREADS, 4) write_bytes(ARGUMENT WriteBytes job) {
  if (thread_index() < job.count) job.target[thread_index()] = job.payload[thread_index()];
}
