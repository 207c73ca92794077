/* Integers resolve a row only down to a share of its norm, and the keys of many models share a
 * large offset. So the int16 route subtracts the mean of a few keys from them all. A query may use
 * that mean only if it sees those keys, which their positions alone must show. */
#ifndef HT_ATTENTION_KERNELS_CENTRE_H
#define HT_ATTENTION_KERNELS_CENTRE_H

#include "attention/kernels/prefill.h"

enum {
    CENTRE_KEYS = 16
};

/* The keys that every query sees; or the first few, which all but the first queries see. */
static inline ht_range keys_for_centre(const ht_attention_task *task)
{
    if (task->mask.first.data)
        return (ht_range){0};
    ht_range shared = {task->first_seen + task->settings->queries - 1,
                       ht_max(task->last_seen + 1, CENTRE_KEYS)};
    return intersect(shared, (ht_range){0, task->all_keys});
}

static inline void find_centre(prefill_state *state)
{
    const ht_attention_task *task = state->task;
    ht_range keys = keys_for_centre(task);
    int64_t spacing = (keys.end - keys.first) / CENTRE_KEYS;
    float *mean = state->centre.mean;
    memset(mean, 0, (size_t)ht_round_up(state->depth, LANES) * sizeof *mean);
    state->centre.first = spacing > 0 ? keys.end - 1 - task->last_seen : 0;
    for (int64_t i = 0; spacing > 0 && i < CENTRE_KEYS; i++) {
        read_cache(state->rows, 0, &task->k, keys.first + i * spacing + spacing / 2, 1);
        for (int64_t d = 0; d < state->depth; d += LANES)
            store(mean + d,
                  fmadd(load(state->rows + d), splat(1.0F / CENTRE_KEYS), load(mean + d)));
    }
}

#endif
