#include "matmul/kernels/steps.h"

#include "vector/span.h"

enum {
    PANEL = SPAN_ELEMENTS
};

INLINE void move_step(uint32_t *to, const uint32_t *from, const uint32_t *second,
                      const ht_step_move *move, int vectors, bool pairs)
{
    UNROLLED_FOR (i, vectors) {
        u32v words = (u32v)load(from + i * LANES);
        if (pairs)
            words = words >> 16 |
                    (second ? (u32v)load(second + i * LANES) & 0xFFFF0000 : splat_bits(0));
        store(to + i * LANES, i < vectors - 1 ? (f32v)words
                                              : blend(first_lanes(move->filters - i * LANES),
                                                      (f32v)words, splat(0)));
    }
    UNROLLED_FOR (i, SPAN_VECTORS)
        if (i >= vectors && i * LANES < move->lanes)
            store(to + i * LANES, splat(0));
}

INLINE void move_steps_as(ht_step_move move, int vectors, bool pairs)
{
    int64_t next = move.channel_pitch * PANEL;
    for (int64_t channel = 0; channel < move.channels; channel += 1 + pairs) {
        const uint32_t *from = move.from + channel * next;
        uint32_t *to = move.to + (channel >> pairs) * PANEL;
        for (int64_t tap = 0; tap < move.taps; tap++) {
            const uint32_t *first = from + tap * move.tap_pitch * PANEL;
            move_step(to + tap * move.to_tap_pitch * PANEL, first,
                      channel + 1 < move.channels ? first + next : NULL, &move, vectors, pairs);
        }
    }
}

static void move_steps(const ht_step_move *move)
{
    UNROLLED_FOR (i, SPAN_VECTORS) {
        if ((move->filters - 1) / LANES != i)
            continue;
        if (move->pairs)
            move_steps_as(*move, i + 1, true);
        else
            move_steps_as(*move, i + 1, false);
    }
}

const ht_filter_kernels HT_HERE(ht_filter_kernels) = {.move_steps = move_steps};
