// How kernels and the CPU tell each other that their data is complete.
#pragma once

#include "cuda/block.cuh"

namespace ntx::cuda {

// By so many threads, of which this is one.
__device__ __forceinline__ void copy_share(const Transfer& transfer, int thread, int threads) {
  for (size_t i = thread; 16 * i < transfer.bytes; i += threads)
    static_cast<uint4*>(transfer.to)[i] = static_cast<const uint4*>(transfer.from)[i];
}

// The whole block calls this. Past the barrier, one thread's release covers the writes of all.
__device__ __forceinline__ void raise_flag(Flag flag) {
  __syncthreads();
  if (threadIdx.x == 0) store_for_host(flag.word, flag.ticket);
}

// Returns whether it had to wait. Once one kernel has lost patience, the others of the pass soon do.
__device__ __forceinline__ bool await_flag(Flag flag, const Patience& patience) {
  constexpr uint64_t kUsualWait = 10'000'000;
  if (load_from_host(flag.word) == flag.ticket) return false;
  for (const uint64_t start = nanoseconds(); load_from_host(flag.word) != flag.ticket;) {
    const uint64_t waited = nanoseconds() - start;
    if (waited > patience.nanoseconds || (waited > kUsualWait && load_from_host(patience.lost))) {
      store_for_host(patience.lost, 1);
      break;
    }
  }
  return true;
}

}  // namespace ntx::cuda
