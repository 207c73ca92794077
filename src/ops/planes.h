/* Convolution with a pixel in each lane, for layers whose filters would fill few lanes, or whose
 * pixels lie side by side already. */
#ifndef HT_OPS_PLANES_H
#define HT_OPS_PLANES_H

#include "kernels/planes.h"
#include "ops/convolution.h"

/* At a stride, a plane is kept in phases, each with the pixels that some of the taps meet. Tap t
 * lies in phase t % phases, (t / phases) * hop places on. */
typedef struct ht_plane_axis {
    int64_t phases, hop, halo; /* the last is the most places on */
    int64_t size, tasks;       /* a task's results */
} ht_plane_axis;

typedef struct ht_plane_plan {
    const ht_convolution *conv;
    int target, workers;
    bool are_pairs;
    bool reads_lines, writes_lines; /* whose pixels lie side by side; or else whole pixels */
    bool decodes;                   /* x, before it goes to the planes */
    ht_plane_axis down, across;
    int64_t pitch, phase_stride, plane_stride, sums_stride;
    int64_t group_words, w_pitch;

    /* So many groups, or channels of one, are in planes at a time. */
    int64_t staged_groups, staged_channels;
    /* A set's sums are finished together. It is some groups, or one of a group's parts. */
    int64_t set_groups, set_filters, parts, sets, task_sets;
    bool shares_filters; /* between the workers, instead of an image's bands */
} ht_plane_plan;

/* The places in a phase that some results meet. */
static inline int64_t ht_phase_length(const ht_conv_axis *axis, const ht_plane_axis *planes,
                                      int64_t phase, int64_t outputs)
{
    return outputs + (axis->taps - 1 - phase) / planes->phases * planes->hop;
}

/* Of all the threads together, once the forms and the columns are planned. */
double ht_plane_cycles(const ht_plane_plan *plan, int64_t images);
bool ht_planes_pay(const ht_plane_plan *plan);

/* False if another route is likely to be faster. */
bool ht_plan_planes(const ht_call *call, ht_plane_plan *plan, const ht_convolution *conv);
ht_status ht_convolve_planes(ht_call *call, ht_plane_plan *plan, ht_convolution *conv);

/* Each worker has its own, as what another core has just written is slow to come. */
typedef struct ht_plane_filters {
    bool are_ready;
    int64_t *tap_offsets;
    uint32_t *w, *unpaired; /* [tap][word of a group][w_pitch] */
    char *rest;             /* of the worker's scratch */
} ht_plane_filters;

const ht_plane_filters *ht_hold_plane_filters(const ht_plane_plan *plan, void *worker_scratch);

size_t ht_plane_worker_bytes(const ht_plane_plan *plan);
void ht_run_planes(const ht_call *call, const ht_plane_plan *plan);

#endif
