// The end of a step on a GPU: one block for each layer, and one launch for each stage.
#include "../update_stages.h"
#include "launch.cuh"
#include "warp.cuh"

namespace qb {
namespace {

constexpr int kThreads = 512;
// The layers' addresses travel as the kernel's argument, since an upload might wait for the device.
// Before CUDA 12.1 that holds 4 KB.
#if defined(CUDART_VERSION) && CUDART_VERSION < 12010
constexpr int kLayersPerLaunch = (4096 - sizeof(QbUpdateArgs) - sizeof(int)) / sizeof(QbLayer);
#else
constexpr int kLayersPerLaunch = 128;
#endif

struct Layers {
  QbLayer at[kLayersPerLaunch];
};

class OneBlock {
 public:
  template <class Work>
  QB_DEVICE void each(int n, Work work) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) work(i);
    __syncthreads();
  }

  template <class T, class Value, class Combine>
  QB_DEVICE T reduce(int n, T neutral, Value value, Combine combine) {
    T* partial = reinterpret_cast<T*>(block_memory);
    const int width = padded_to_power_of_two(n);
    each(width, [&](int i) { partial[i] = i < n ? value(i) : neutral; });
    for (int half = width / 2; half > 0; half /= 2) {
      each(half, [&](int i) { partial[i] = combine(partial[i], partial[i + half]); });
    }
    const T result = partial[0];
    __syncthreads();
    return result;
  }
};

// There are about as many layers as multiprocessors, so one block may take all registers of one.
template <class Stage>
__global__ void __launch_bounds__(kThreads, 1)
    update_layers(const QbUpdateArgs args, const Layers layers, int first) {
  OneBlock team;
  const QbLayer layer = layers.at[blockIdx.x];
  Stage::run(team, args, layer, first + blockIdx.x);
}

template <class Stage>
cudaError_t enqueue(const QbUpdateArgs& args) {
  int thread_limit;
  const auto attribute = cudaDevAttrMaxThreadsPerBlock;
  if (auto error = cudaDeviceGetAttribute(&thread_limit, attribute, args.device)) return error;
  const int threads = thread_limit < kThreads ? thread_limit : kThreads;
  const size_t shared_bytes = padded_to_power_of_two(args.experts) * sizeof(double);
  for (int first = 0; first < args.num_layers; first += kLayersPerLaunch) {
    Layers layers{};
    int blocks = 0;
    for (; blocks < kLayersPerLaunch && first + blocks < args.num_layers; ++blocks) {
      layers.at[blocks] = args.layers[first + blocks];
    }
    const auto error = launch(update_layers<Stage>, blocks, threads, shared_bytes, args.stream,
                              args, layers, first);
    if (error) return error;
  }
  return cudaSuccess;
}

template <class Stage>
int32_t run(const QbUpdateArgs& args) {
  if (const Error error = validate(args)) return error;
  return on_device(args.device, [&] { return enqueue<Stage>(args); });
}

}  // namespace
}  // namespace qb

int32_t qb_round_one(const QbUpdateArgs* args) { return qb::run<qb::RoundOne>(*args); }
int32_t qb_round_two(const QbUpdateArgs* args) { return qb::run<qb::RoundTwo>(*args); }
int32_t qb_finish(const QbUpdateArgs* args) { return qb::run<qb::Finish>(*args); }
