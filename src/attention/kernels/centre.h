/* Integers resolve a row only down to a share of its norm, and the keys of many models share a
 * large offset. So the int16 route subtracts the mean of a few keys from them all. A query may use
 * that mean only if it sees those keys, which their positions alone must show. */
#ifndef HT_ATTENTION_KERNELS_CENTRE_H
#define HT_ATTENTION_KERNELS_CENTRE_H

#include "attention/kernels/tiles.h"

enum {
    CENTRE_KEYS = 16
};

/* The keys that every query sees; or the first few, which all but the first queries see. */
static inline key_range keys_for_centre(const ht_attention_task *task)
{
    if (task->mask.first.data)
        return (key_range){0};
    key_range shared = {task->first_seen + task->settings->queries - 1,
                        ht_max(task->last_seen + 1, CENTRE_KEYS)};
    return intersect(shared, (key_range){0, task->k.rows});
}

static inline void find_centre(tile_state *state)
{
    const ht_attention_task *task = state->task;
    key_range keys = keys_for_centre(task);
    int64_t spacing = (keys.end - keys.begin) / CENTRE_KEYS;
    float *mean = state->centre.mean;
    memset(mean, 0, (size_t)ht_round_up(state->depth, LANES) * sizeof *mean);
    state->centre.first = spacing > 0 ? keys.end - 1 - task->last_seen : 0;
    for (int64_t i = 0; spacing > 0 && i < CENTRE_KEYS; i++) {
        read_row(state->rows, &task->k, keys.begin + i * spacing + spacing / 2);
        for (int64_t d = 0; d < state->depth; d += LANES)
            store(mean + d,
                  fmadd(load(state->rows + d), splat(1.0F / CENTRE_KEYS), load(mean + d)));
    }
}

#endif
