#include "ops/patch_order.h"

#include <string.h>

enum {
    SLOT_BITS = 9,
    SLOTS = 1 << SLOT_BITS
};
_Static_assert((int)SLOTS > (int)HT_BLOCK_ROWS, "a search must end");

bool ht_gains_from_skipping_across(const ht_layer *layer, int64_t lanes, bool pairs)
{
    const ht_conv_axis *across = &layer->across;
    if (layer->down.taps > HT_MOST_SKIPPED_RUNS / across->taps ||
        across->outputs > HT_WIDEST_SORTED_LINE || across->taps == 1)
        return false;
    int64_t skipped = across->outputs * across->taps - ht_taps_met(across);
    /* In cycles for each row. Strips that mix rows lose about a third of the gain. */
    double vectors = (double)ht_ceil_div(layer->filters, HT_QUAD) * HT_QUAD / (double)lanes;
    double steps = (double)(skipped * layer->down.taps) / (double)across->outputs *
                   (double)layer->channels / (pairs ? 2 : 1);
    return steps * vectors / 3 > 20 + 4 * vectors + (double)(layer->down.taps * across->taps) / 2;
}

/* The rows that use the same runs, and are still to be listed. */
typedef struct {
    uint64_t used;
    int16_t first, count, runs;
} kind;

typedef struct {
    kind kinds[HT_BLOCK_ROWS];
    int16_t next[HT_BLOCK_ROWS]; /* row of the same kind */
    int64_t kind_count, listed;
    int16_t *order;
} sorter;

static void find_kinds(sorter *s, const uint64_t *used, int64_t rows)
{
    int16_t slots[SLOTS] = {0}; /* a kind's number, plus one */
    s->kind_count = 0;
    for (int64_t row = rows - 1; row >= 0; row--) {
        uint64_t slot = used[row] * 0x9E3779B97F4A7C15 >> (64 - SLOT_BITS);
        while (slots[slot] && s->kinds[slots[slot] - 1].used != used[row])
            slot = (slot + 1) % SLOTS;
        if (!slots[slot]) {
            s->kinds[s->kind_count++] =
                (kind){used[row], .runs = (int16_t)__builtin_popcountll(used[row])};
            slots[slot] = (int16_t)s->kind_count;
        }
        int at = slots[slot] - 1;
        s->next[row] = s->kinds[at].first;
        s->kinds[at].first = (int16_t)row;
        s->kinds[at].count++;
    }
}

/* A kind that has no rows left gives its place to the last. */
static void list_rows(sorter *s, kind *from, int64_t count)
{
    for (int64_t i = 0; i < count; i++, from->first = s->next[from->first])
        s->order[s->listed++] = from->first;
    from->count = (int16_t)(from->count - count);
    if (from->count == 0)
        *from = s->kinds[--s->kind_count];
}

/* The kind that adds the fewest runs to a strip. Of those, the one that is hardest to place. */
static kind *best_fit(sorter *s, uint64_t used)
{
    kind *best = s->kinds;
    int least = INT32_MAX;
    for (kind *k = s->kinds; k < s->kinds + s->kind_count; k++) {
        uint64_t added = k->used & ~used;
        int cost = (added ? __builtin_popcountll(added) : 0) * 128 - k->runs;
        best = cost < least ? k : best;
        least = cost < least ? cost : least;
    }
    return best;
}

static void order_rows(int16_t *order, const uint64_t *used, int64_t rows)
{
    sorter s;
    s.order = order;
    s.listed = 0;
    find_kinds(&s, used, rows);
    for (int64_t i = s.kind_count - 1; i >= 0; i--)
        list_rows(&s, &s.kinds[i], s.kinds[i].count / HT_STRIP_ROWS * HT_STRIP_ROWS);
    while (s.kind_count > 0) {
        uint64_t strip = 0;
        for (int64_t room = HT_STRIP_ROWS, taken; room > 0 && s.kind_count > 0; room -= taken) {
            kind *best = best_fit(&s, strip);
            strip |= best->used;
            taken = ht_min(best->count, room);
            list_rows(&s, best, taken);
        }
    }
}

void ht_sort_patches(const ht_patches *patches, ht_row_block *block)
{
    size_t rows = (size_t)block->rows;
    int32_t starts[HT_BLOCK_ROWS];
    uint64_t used[HT_BLOCK_ROWS];
    float scales[HT_BLOCK_ROWS];
    memcpy(starts, patches->starts, rows * sizeof *starts);
    memcpy(used, patches->used, rows * sizeof *used);
    if (block->scales)
        memcpy(scales, block->scales, rows * sizeof *scales);
    order_rows(patches->order, used, block->rows);
    for (size_t row = 0; row < rows; row++) {
        patches->starts[row] = starts[patches->order[row]];
        patches->used[row] = used[patches->order[row]];
        if (block->scales)
            block->scales[row] = scales[patches->order[row]];
    }
}
