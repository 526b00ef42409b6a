// The C ABI that the CPU and the CUDA library both export. It needs no Paddle header, so one
// binary serves every Paddle release.
//
// All arithmetic is IEEE float32, in the order written, with no fused multiply-add. For row t:
//
//   score     the input, widened; with jitter, times 1 + (noise - 4096) * 2^-23, where in uint32
//               noise  = mix(mix(step * 0x61c88647 + t) + expert * 0x61c88647) >> 19
//               mix(x) : x ^= x >> 16; x *= 0x7feb352d; x ^= x >> 15; x *= 0x2c1b3c6d; x ^= x >> 16
//   biased    score + bias
//   groups    A group's strength is the sum of its two best biased scores (the best, in a group of
//             one). The `top_groups` strongest are allowed, ties going to the lower group. With
//             `last` the weakest allowed strength, gap = last > strength ? (last - strength) / 2 :
//             0.
//   indices   the `top_k` best allowed experts, best first, ties (-0 == +0) to the lower index.
//             `last_in` is the k-th best allowed biased score, `first_out` the (k+1)-th.
//   margin    distance = chosen ? biased - first_out : max(last_in - biased, gap)
//             key = clip((bits(|distance|) >> 21) - ((127 - 20) << 2), 0, 127)
//             bin = chosen ? 127 - key : 128 + key
//   k3        low = min(bias) - 1, high = max(bias) + 1
//             bin = trunc(clip((first_out - score - low) / (high - low) * bins, 0, bins - 1)),
//             or 0 where a bias of no finite range makes that NaN
//
// A row is bad if a biased score is NaN or +inf, or fewer than k+1 allowed ones are finite. Bad and
// masked rows get experts (t * top_k + j) % experts, and add to neither `histogram` nor `load`.
// A bad row that is not masked adds one to `bad_rows`.
#pragma once
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define QB_EXPORT __attribute__((visibility("default")))

enum { QB_ABI_VERSION = 1, QB_MAX_EXPERTS = 4096, QB_MAX_TOP_K = 64, QB_MAX_BINS = 65536 };
enum QbMethod { QB_MARGIN, QB_K3 };
enum QbDtype { QB_FLOAT32, QB_BFLOAT16, QB_FLOAT16 };

// Tensors are contiguous and live on the library's device.
typedef struct {
  const void* scores;          // [tokens, experts] of `dtype`
  const float* bias;           // [experts]
  const uint8_t* mask;         // [tokens], non-zero for a real token; null: all are real
  const int64_t* jitter_step;  // [1]; null: no jitter
  int64_t* indices;            // [tokens, top_k], written
  int32_t* histogram;          // [experts, bins], added to; these three are null together,
  int32_t* load;               // [experts], added to       and then nothing is counted
  int32_t* bad_rows;           // [1], added to
  void* workspace;             // qb_workspace_bytes() of scratch, holding anything
  void* stream;                // CUDA only
  int64_t tokens;
  int32_t experts, top_k, groups, top_groups, bins;
  int32_t method, dtype;
  int32_t device;           // CUDA only
  int32_t threads;          // CPU only
  int32_t instruction_set;  // CPU only; 0: the best that this machine has
} QbRouteArgs;

QB_EXPORT int32_t qb_abi_version(void);
// Bounded, however many tokens there are.
QB_EXPORT int64_t qb_workspace_bytes(const QbRouteArgs* args);
// Returns 0, or a code for qb_error_text. On CUDA it only enqueues work on `stream`.
QB_EXPORT int32_t qb_route(const QbRouteArgs* args);
QB_EXPORT const char* qb_error_text(int32_t code);

#ifdef __cplusplus
}
#endif
