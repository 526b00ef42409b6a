// The C ABI of the split: it shares a micro-batch's tokens between the copies of each expert, so
// that the busiest rank has the least possible load. Among equal answers it keeps most tokens on
// their own rank, and then most on their own node. It uses integers only, so all ranks agree.
//
//   qb_split_count   writes `own_counts`. The caller gathers them from all ranks into `counts`.
//   qb_split_assign  writes `slots`. The n-th choice of an expert goes to the first of its holders
//                    whose quota is not used up, and the last holder takes all that remain. So any
//                    `counts` give each choice a slot that holds its expert.
//
// split_network.py says what the holders, branches and arcs are.
#pragma once
#include "qb.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { QB_MAX_RANKS = 1024, QB_MAX_COPIES = 2048 };

// `words` holds these, end to end. The kernels trust them.
//
//   targets       [experts]       the flat slot of an expert without copies, else ~(its index in
//                                 `copied`)
//   alone         [experts]       each rank's own experts in turn, with -1 for those with copies
//   copied        [copied]        the experts that have copies
//   first_branch  [copied + 1]
//   first_holder  [branches + 1]
//   holders       [holders]       flat slots
//   first_arc     [ranks + branches + copied + 1]
//   arcs          [arcs, 2]       the arc's number, and the vertex that it leads to
typedef struct {
  const int32_t* words;
  int32_t experts, ranks, width, node_size;
  int32_t copied, branches, holders, arcs;
} QbNetwork;

typedef struct {
  QbNetwork network;
  const void* ids;        // [choices], signed integers of `index_bytes`, 4 or 8
  int32_t* own_counts;    // [experts]; ids of no expert are left out
  const int32_t* counts;  // [ranks, experts]; a negative one counts as 0
  void* slots;            // like `ids`; -1 for an id of no expert
  int64_t* workspace;     // qb_split_workspace_words() of scratch, holding anything
  void* stream;           // CUDA only
  int64_t choices;
  int32_t rank, index_bytes;
  int32_t device;  // CUDA only
} QbSplitArgs;

// For qb_least_peaks, which only the CPU library exports.
typedef struct {
  QbNetwork network;
  const int64_t* loads;  // [micro_batches, experts], none negative
  int64_t* peaks;        // [micro_batches], written: the busiest rank's load
  int64_t* workspace;
  int64_t micro_batches;
} QbPeaksArgs;

QB_EXPORT int32_t qb_split_workspace_words(const QbNetwork* network);
// Each returns 0, or a code for qb_error_text. On CUDA they only enqueue work on `stream`.
QB_EXPORT int32_t qb_split_count(const QbSplitArgs* args);
QB_EXPORT int32_t qb_split_assign(const QbSplitArgs* args);

#ifdef __cplusplus
}
#endif
