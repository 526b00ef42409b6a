// The C ABI of the end of a step, for a batch of layers of one shape. The caller sums each round's
// message over the ranks, in place, and then calls the next stage:
//
//   qb_round_one   writes `coarse`. A layer's row holds, with an estimator, each expert's histogram
//                  in coarse bins of `fine_bins`, and under margin the control's load; then the
//                  load; then the values of QbTally.
//   qb_round_two   writes `fine`: the bins inside the coarse bin that holds each expert's quantile.
//   qb_finish      sets the bias and the estimator's state, clears the counts, and writes `load`,
//                  `bias` and `summary`.
//
// Arithmetic is IEEE float64, with only + - * / and sqrt, in the order of update_*.h, and with no
// fused multiply-add. A sum over experts pads them with zeros to a power of two, and adds the upper
// half to the lower until one value is left. So every path gives the same bits.
#pragma once
#include "qb.h"

#ifdef __cplusplus
extern "C" {
#endif

// Summed like the counts, so that ranks that disagree still end with one bias.
enum QbTally {
  QB_TALLY_BAD_ROWS,
  QB_TALLY_FROZEN,
  QB_TALLY_SKIPPED,
  QB_TALLY_CHECKSUM,
  QB_TALLIES
};

// Of a layer's summary. The last four go on from `previous_summary`.
enum QbColumn {
  QB_LOCAL_CHOICES,
  QB_BAD_ROWS,
  QB_UPDATED,
  QB_SKIPPED,
  QB_BIAS_CHANGE,
  QB_GAIN,
  QB_REROUTED,
  QB_STATUS,
  QB_MOST_REROUTED,
  QB_STEPS_MOSTLY_BAD,
  QB_STEPS_APART,
  QB_OUTSIDE_MOVES,
  QB_COLUMNS
};

// Why margin cannot balance a layer.
enum QbStatus { QB_FINE, QB_TIED, QB_OUT_OF_RANGE };

// One layer's tensors, which are contiguous and on the library's device. Every field has 64 bits.
typedef struct {
  int32_t* histogram;       // [experts, bins]; null without an estimator
  int32_t* load;            // [experts]
  int32_t* bad_rows;        // [1]
  int32_t* micro_batches;   // [micro_batch_rows or more, experts], only cleared
  int32_t* control;         // [experts] under margin, else null
  float* bias;              // [experts]; without an estimator it is only read, and may be null
  float* gain;              // [1]; these four are null without an estimator
  float* last_error;        // [experts]
  float* drift;             // [experts]
  int64_t* steps;           // [1]
  const double* bin_range;  // [2], the ends of a k3 histogram; null: one beyond the bias
  float* mirror_low;        // [1] each, set to one beyond the new bias; or both null
  float* mirror_high;
  int32_t* mirror_counts;  // [mirror_count_words], only cleared
  int64_t mirror_count_words, micro_batch_rows;
  int64_t frozen;       // the bias stays
  int64_t sends_zeros;  // another rank of the sum counts the same tokens: send zeros
  double max_change;    // of any expert's bias in this step, before the shift; may be infinite
} QbLayer;

typedef struct {
  const QbLayer* layers;           // [num_layers], in CPU memory
  int64_t* coarse;                 // [num_layers, the width of a row]
  int64_t* fine;                   // [num_layers, experts, fine_bins]; only with an estimator
  int64_t* load;                   // [num_layers, experts]
  float* bias;                     // [num_layers, experts]
  double* summary;                 // [num_layers, QB_COLUMNS]
  const float* previous_bias;      // the last step's `bias` and `summary`, or both null
  const double* previous_summary;  //
  double* workspace;               // [num_layers, QB_UPDATE_VECTORS, experts], holding anything
  const uint8_t* overflow;         // [1], or null; if it is not zero, as if `skipped`
  void* stream;                    // CUDA only
  double max_rerouted;
  int64_t ranks;  // how many take part in the sums
  int32_t num_layers, experts, top_k, groups, top_groups, bins, fine_bins;
  int32_t method, has_estimator;
  int32_t shifts_bias;  // keep the bias high enough where excluded groups are masked with 0
  int32_t skipped;      // an overflow skipped the optimizer's step
  int32_t device;       // CUDA only
} QbUpdateArgs;

enum { QB_UPDATE_VECTORS = 9 };

// Each returns 0, or a code for qb_error_text. On CUDA they only enqueue work on `stream`.
QB_EXPORT int32_t qb_round_one(const QbUpdateArgs* args);
QB_EXPORT int32_t qb_round_two(const QbUpdateArgs* args);
QB_EXPORT int32_t qb_finish(const QbUpdateArgs* args);

#ifdef __cplusplus
}
#endif
