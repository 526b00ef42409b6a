// The C ABI that the CPU and the CUDA library both export. It needs no Paddle header, so one
// binary serves every Paddle release.
//
// All arithmetic is IEEE float32, in the order written, with no fused multiply-add.
//
// The score functions. A library's exp differs from device to device, so they have their own,
// which is good to 3e-7. The constants are in rules.h.
//
//   exp(x)         for x <= 0; 0 below -78, which keeps every score clear of the denormals
//                    n = x * log2(e), rounded to an integer, ties to even
//                    r = (x - n * ln2_high) - n * ln2_low
//                    exp = (1 + r * (1 + r * (c2 + r * (c3 + r * (c4 + r * c5))))) * 2^n
//   sigmoid        e = exp(-|z|),  r = 1 / (1 + e),  sigmoid = z < 0 ? e * r : r
//   sqrt-softplus  e = exp(-|z|),  u = e / (2 + e),  v = u * u
//                    sqrt((z < 0 ? 0 : z) + u * (2 + v * (d1 + v * (d2 + v * (d3 + v * d4)))))
//   softmax        e = exp(z - max(z)),  softmax = e * (1 / sum(e)). The sum is taken as 32 partial
//                    sums, of the experts i, i + 32, ... in that order; then sum i + 16 is added to
//                    sum i, and likewise i + 8, 4, 2 and 1.
//
// Choosing, for row t:
//
//   score     the score function of the widened input; under `select_on_logits`, the input itself.
//             Jitter adds (min(|score|, FLT_MAX) + 2^-6) * ((noise - 4096) * 2^-23); in uint32,
//               noise  = mix(mix(step * 0x61c88647 + t) + expert * 0x61c88647) >> 19
//               mix(x) : x ^= x >> 16; x *= 0x7feb352d; x ^= x >> 15; x *= 0x2c1b3c6d; x ^= x >> 16
//   biased    score + bias
//   groups    A group's strength is the sum of its two best biased scores (the best, in a group of
//             one). The `top_groups` strongest are allowed, ties going to the lower group. With
//             `last` the weakest allowed strength,
//             gap = last > strength ? (last - strength) / 2 : 0
//   indices   the `top_k` best allowed experts, best first, ties (-0 == +0) to the lower index.
//             `last_in` is the k-th best allowed biased score, `first_out` the (k+1)-th.
//   margin    distance = chosen ? biased - first_out : max(last_in - biased, gap)
//             key = clip((bits(|distance|) >> 22) - ((127 - 40) << 1), 0, 127)
//             bin = chosen ? 127 - key : 128 + key
//   k3        low = min(bias) - 1, high = max(bias) + 1
//             bin = trunc(clip((first_out - score - low) / (high - low) * bins, 0, bins - 1)),
//             or 0 where a bias of no finite range makes that NaN
//
// A row is bad if a biased score is NaN or +inf, or fewer than k+1 allowed ones are finite. Bad and
// masked rows are not counted, but a bad row that is not masked adds one to `bad_rows`. They take
// experts in turn: (turn * top_k + j) % experts. A bad row's turn is t. A masked row's is the
// number of masked rows before it in its span of 16,384, plus the span's number, so that padding of
// any pattern is spread evenly. Under `routes_masked` a masked row chooses like any other.
//
// The control, with which `margin` checks its bias. In one step of 8, the same rows choose once
// more under another bias, and those choices are only counted, in `control`:
//
//   If gain < 0, the layer is on probation: at steps % 8 == 0, the other bias is `drift`.
//   Otherwise, at steps % 8 == 7, the other bias is zero.
//
// Weights agree between the paths to rounding, not to the bit. Each is `scale` times its expert's
// score, without bias or jitter; with `renormalize`, over the sum of the row's, unless that is 0.
// Before that sum, logits are moved up together until the largest is -20 at least (for softmax, to
// 0), which changes no ratio and lets nothing underflow. An index that names no expert, and a
// masked row that takes its turn, have a weight of 0 and no gradient.
#pragma once
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define QB_EXPORT __attribute__((visibility("default")))

enum { QB_ABI_VERSION = 5, QB_MAX_EXPERTS = 4096, QB_MAX_TOP_K = 64, QB_MAX_BINS = 65536 };
enum QbMethod { QB_MARGIN, QB_K3 };
enum QbDtype { QB_FLOAT32, QB_BFLOAT16, QB_FLOAT16 };
enum QbScore { QB_IDENTITY, QB_SIGMOID, QB_SOFTMAX, QB_SQRT_SOFTPLUS };

// What backward needs of one weight. With g the weights' gradients, the gradient of this expert's
// logit is slope * (g - sum(g * share)).
typedef struct {
  int32_t expert;  // -1: none
  float slope, share;
} QbChoice;

// A softmax that is not renormalised gives every logit a gradient too, of
// -sum(g * slope) * exp(z - peak) / sum.
typedef struct {
  float peak, sum;
} QbSoftmax;

// In all three calls, tensors are contiguous and live on the library's device.
typedef struct {
  const void* scores;          // [tokens, experts] of `dtype`; logits, given a score function
  const float* bias;           // [experts]
  const uint8_t* mask;         // [tokens], non-zero for a real token; null: all are real
  const int64_t* jitter_step;  // [1]; null: no jitter
  int64_t* indices;            // [tokens, top_k], written; if `is_given`, read
  float* weights;              // [tokens, top_k], written; null: none are wanted
  void* saved;                 // for each token a QbSoftmax and top_k QbChoice, written; or null
  int32_t* load;               // [experts], added to; null: nothing is counted
  int32_t* bad_rows;           // [1], added to; null if `load` is
  int32_t* histogram;          // [experts, bins], added to; or null
  int32_t* micro_batch;        // [experts], added to like `load`; or null
  int32_t* control;            // [experts], added to; or null. It needs `histogram` and these:
  const int64_t* steps;        // [1]
  const float* gain;           // [1]
  const float* drift;          // [experts]
  void* workspace;             // qb_workspace_bytes() of scratch, holding anything
  void* stream;                // CUDA only
  int64_t tokens;
  int32_t experts, top_k, groups, top_groups, bins;
  int32_t method, dtype, score;
  int32_t select_on_logits, renormalize, routes_masked;
  int32_t is_given;         // weigh `indices`; nothing is chosen, and nothing may be counted
  int32_t device;           // CUDA only
  int32_t threads;          // CPU only
  int32_t instruction_set;  // CPU only; 0: the best that this machine has
  float scale;
} QbRouteArgs;

typedef struct {
  const void* logits;         // as qb_route had them, for a softmax not renormalised; else null
  const void* saved;          // as qb_route wrote it
  const float* weights_grad;  // [tokens, top_k]
  float* logits_grad;         // [tokens, experts], written
  void* stream;
  int64_t tokens;
  int32_t experts, top_k, dtype;
  int32_t device, threads, instruction_set;
} QbBackwardArgs;

// Counts choices made elsewhere, leaving out masked rows and indices that name no expert.
typedef struct {
  const void* indices;   // [tokens, top_k], signed integers of `index_bytes`, 4 or 8
  const uint8_t* mask;   // [tokens], or null
  int32_t* load;         // [experts], added to
  int32_t* micro_batch;  // [experts], added to; or null
  void* stream;
  int64_t tokens;
  int32_t experts, top_k, index_bytes;
  int32_t counts_masked;  // count the masked rows instead, and leave out the others
  int32_t device;
} QbCountArgs;

QB_EXPORT int32_t qb_abi_version(void);
// Bounded, however many tokens there are.
QB_EXPORT int64_t qb_workspace_bytes(const QbRouteArgs* args);
// These return 0, or a code for qb_error_text. On CUDA they only enqueue work on `stream`.
QB_EXPORT int32_t qb_route(const QbRouteArgs* args);
QB_EXPORT int32_t qb_route_backward(const QbBackwardArgs* args);
QB_EXPORT int32_t qb_count(const QbCountArgs* args);
QB_EXPORT const char* qb_error_text(int32_t code);

#ifdef __cplusplus
}
#endif
