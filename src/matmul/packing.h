/* Copies weights into panels. */
#pragma once

#include "core/call.h"
#include "matmul/pack_steps.h"
#include "matmul/weights.h"

#include <stdatomic.h>

/* For w [N, KH, KW, C], whose depth is KH x KW taps of C channels. A matrix has one tap. */
typedef struct ht_packing {
    int target;
    ht_tensor source;
    ht_weights weights;
    int64_t groups, panels, channels_at_once;
    int64_t tasks;             /* each task has one part of a panel's channels */
    bool skips_unused_vectors; /* may be set where only GEMM will read the panels */
    size_t bytes, worker_bytes;
    atomic_bool *misfit; /* set if int16 cannot hold the values */
} ht_packing;

/* To a value type, or to pairs. Scales stay with the weights, pointing to w's, unless they go into
 * the values: for int16, and on request. */
void ht_plan_packing(ht_packing *packing, int target, const ht_tensor *w, int64_t groups,
                     ht_weight_format format, bool applies_scales);
/* Into `bytes` of memory. False if int16 cannot hold the values. */
bool ht_run_packing(const ht_call *call, ht_packing *packing, void *memory);
