#pragma once

#include <cuda_runtime.h>

#include <cstdio>

#include "core/error.h"

namespace ntx::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later, unrelated call would report it again
  const char* remedy = status == cudaErrorMemoryAllocation
                           ? " Another program may have taken the memory. Stop it, or lower --vram or --ram."
                           : "";
  throw Error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status) + "." + remedy);
}

// For destructors, which must not throw.
inline void report(cudaError_t status, const char* action) {
  if (status == cudaSuccess || status == cudaErrorCudartUnloading) return;
  std::fprintf(stderr, "ntx: CUDA could not %s: %s\n", action, cudaGetErrorString(status));
}

}  // namespace ntx::cuda
