// What every export does on the CPU: choose the device, launch, and report an error once.
#pragma once
#include <cuda_runtime.h>

#include "../rules.h"

namespace qb {

// qb_error_text gives CUDA's own text for the codes from here up.
constexpr int32_t kFirstCudaError = 1000;

template <class Kernel, class... Arguments>
cudaError_t launch(Kernel* kernel, dim3 grid, int threads, size_t shared_bytes, void* stream,
                   const Arguments&... arguments) {
  const cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes,
                                  static_cast<cudaStream_t>(stream)};
  // Unlike <<<>>>, this returns its own error, which no earlier one can be mistaken for.
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <class Enqueue>
cudaError_t switch_and_enqueue(int device, Enqueue enqueue) {
  int current;
  if (auto error = cudaGetDevice(&current)) return error;
  if (current == device) return enqueue();
  if (auto error = cudaSetDevice(device)) return error;
  const cudaError_t error = enqueue(), error_going_back = cudaSetDevice(current);
  return error ? error : error_going_back;
}

// Calls `enqueue` with `device` current, and returns the code for an export to return.
template <class Enqueue>
int32_t on_device(int device, Enqueue enqueue) {
  const cudaError_t error = switch_and_enqueue(device, enqueue);
  if (!error) return kOk;
  cudaGetLastError();  // It is reported here, so whoever looks next must not find it again.
  return kFirstCudaError + error;
}

}  // namespace qb
