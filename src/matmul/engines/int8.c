#include "matmul/engines/int8_group.h"
#include "matmul/engines/int8_strip.h"
#include "matmul/engines/int8_tile.h"

#if defined(HAS_BYTE_DOT) || defined(HAS_PAIR_SUMS)
#define IS_FAST true
#else
#define IS_FAST false
#endif

enum {
    FETCHED = FETCHED_PARTS * HT_PART
};

typedef struct {
    fetched_strip fetched[STRIPS];
    strip_part parts[STRIPS];
    f32v totals[HT_MOST_STRIP_ROWS * HT_MOST_SLICES];
} workspace;
_Static_assert(sizeof(workspace) <= HT_INT8_SCRATCH_BYTES, "the scratch is too small");

static ht_slicing slicing_for(const ht_low_bit *w, int slices, bool in_tiles)
{
    bool is_short = has_short_sums(w->format);
    return (ht_slicing){slices,
                        (int)ht_min(ht_part_group(w), in_tiles && !is_short ? HT_PART : RUN),
                        centre_of(w->format),
                        ht_has_flag(w->format, HT_IS_DEALT),
                        is_short,
                        has_short_sums(HT_INT4) && !is_short};
}

/* Some strips of a block, which go along K together. */
typedef struct {
    const ht_int8_block *block;
    workspace *space;
    int64_t first, strips; /* the first is a column of the block */
    bool has_zeros, has_mins;
    ht_prefetcher ahead;
} panel;

INLINE void add_outliers_to(const panel *p, const ht_sliced_part *x, int strip, int strips)
{
    const ht_slicing *how = &p->block->x->how;
    const strip_part *w = p->space->parts + strip;
    float *first = p->block->sums + p->first + strip * LANES;
    const bool has_zeros = p->has_zeros, has_mins = p->has_mins;
    const int mask = how->group < RUN ? ~0 : ~1;
    const i32v centre = splat_int(how->centre);
    for (const ht_outlier *o = x->outliers, *end = o + x->outlier_count; o < end; o++) {
        float *sums = first + o->row * HT_GUARDED_COLUMNS;
        const int place = o->place;
        const f32v value = splat(o->value);
        UNROLLED_FOR (s, strips) {
            const group_terms *terms = &w[s].terms[place / HT_FINEST_GROUP & mask];
            i32v codes = (i32v)load((const char *)&w[s].codes[place / 4] + place % 4) & 0xFF;
            f32v weights = to_float(codes - centre);
            if (has_zeros)
                weights -= terms->zero;
            weights = has_mins ? fmadd(weights, terms->scale, -terms->min) : weights * terms->scale;
            store(sums + s * LANES, fmadd(weights, value, load(sums + s * LANES)));
        }
    }
}

static void decode_strip(panel *p, int strip, int64_t column, const ht_sliced_part *x)
{
    const ht_int8_block *b = p->block;
    const ht_low_bit *w = b->w.all;
    const fetched_strip *from = &p->space->fetched[strip];
    int64_t skipped = column - from->columns.first, count = b->in_tiles ? 0 : x->slice_count;
    int shift = __builtin_ctz((unsigned)ht_part_group(w));
    strip_job j = {&p->space->parts[strip],
                   from->words + ht_strip_words(w->format, skipped) * VECTOR_BYTES,
                   from->scales + (skipped >> shift),
                   from->zeros + (skipped >> shift),
                   shift,
                   (int)ht_min(w->columns - column, HT_PART),
                   b->x->how.group < RUN,
                   p->has_zeros,
                   x->slices,
                   x->slices + count,
                   p->space->totals,
                   b->energies ? (f32v *)b->energies->runs + column / RUN : NULL,
                   splat(0),
                   b->x->how.slices == 1};
    strip_loops[w->format](&j);
    int64_t first = p->first + strip * LANES;
    if (b->energies)
        store(b->energies->columns + first, load(b->energies->columns + first) + j.energy);
    for (int64_t i = 0; i < count; i++) {
        float *sums = b->sums + x->rows[i] * HT_GUARDED_COLUMNS + first;
        store(sums, load(sums) + j.totals[i]);
        j.totals[i] = splat(0);
    }
}

static void multiply_part(panel *p, int64_t column)
{
    const ht_int8_block *b = p->block;
    const ht_sliced_part *x = &b->x->parts[column / HT_PART];
    for (int strip = 0; strip < p->strips; strip++) {
        if (!b->in_tiles)
            ht_prefetch_some(&p->ahead);
        decode_strip(p, strip, column, x);
    }
    if (b->in_tiles) {
        int words =
            (int)ht_round_up(ht_min(b->w.all->columns - column, HT_PART), HT_FINEST_GROUP) / 4;
        tile_job j = {b->sums + p->first,  p->space->parts, x,          words,
                      b->x->how.group / 4, p->has_zeros,    p->has_mins};
        multiply_tiles(&j, &p->ahead, b->w.all->format);
    }
    if (p->strips == STRIPS)
        add_outliers_to(p, x, 0, STRIPS);
    for (int strip = 0; p->strips < STRIPS && strip < p->strips; strip++)
        add_outliers_to(p, x, strip, 1);
}

/* What is fetched after these columns, which past the last are the next rows' first. */
static ht_memory_runs memory_after(ht_low_bit_window w, ht_range rows, int64_t column)
{
    if (column >= w.all->columns) {
        rows = ht_range_from(rows.end, ht_length(rows), w.all->rows);
        column = 0;
    }
    w.rows = rows;
    w.columns = ht_range_from(column, FETCHED, w.all->columns);
    return ht_low_bit_memory(&w);
}

static void multiply_panel(panel *p, ht_range rows)
{
    const ht_int8_block *b = p->block;
    const ht_low_bit *w = b->w.all;
    p->first = rows.first - b->w.rows.first;
    p->strips = ht_ceil_div(ht_length(rows), LANES);
    if (b->in_tiles && p->strips < STRIPS) /* or the tiles might meet subnormals, which are slow */
        memset(p->space->parts + p->strips, 0, (size_t)(STRIPS - p->strips) * sizeof(strip_part));
    for (int64_t first = 0; first < w->columns; first += FETCHED) {
        ht_range columns = ht_range_from(first, FETCHED, w->columns);
        for (int i = 0; i < p->strips; i++)
            HT_HERE(ht_fetch_strip)
        (&p->space->fetched[i], w, b->w.matrix, rows.first + i * LANES, columns);
        int64_t chances = b->in_tiles ? ht_max(b->x->rows / TILE_SLICES, 1) : p->strips;
        p->ahead = ht_start_prefetcher(memory_after(b->w, rows, columns.end),
                                       chances * ht_ceil_div(ht_length(columns), HT_PART));
        for (int64_t at = first; at < columns.end; at += HT_PART)
            multiply_part(p, at);
    }
}

static void multiply(const ht_int8_block *b, void *scratch)
{
    const ht_low_bit *w = b->w.all;
    bool has_mins = ht_has_flag(w->format, HT_HAS_MINS);
    panel p = {b, scratch, .has_zeros = has_mins ? b->x->how.slices == 0 : w->zeros.data != NULL,
               .has_mins = has_mins};
    memset(b->sums, 0, (size_t)b->x->rows * HT_GUARDED_COLUMNS * sizeof *b->sums);
    if (!b->in_tiles)
        memset(p.space->totals, 0, (size_t)b->x->rows * HT_MOST_SLICES * sizeof(f32v));
    if (b->energies) {
        memset(b->energies->runs, 0, (size_t)ht_ceil_div(w->columns, RUN) * sizeof(f32v));
        memset(b->energies->columns, 0, sizeof b->energies->columns);
    }
    /* Memory is quickest in several streams, which the rows of one strip are unless it is packed.
     */
    int64_t width = b->in_tiles || w->strip_bytes ? STRIPS * LANES : LANES;
    for (int64_t row = b->w.rows.first; row < b->w.rows.end; row += width)
        multiply_panel(&p, ht_range_from(row, width, b->w.rows.end));
}

const ht_int8_engine HT_DOT_HERE(ht_int8_engine) = {
    .is_fast = IS_FAST, .lanes = LANES, .slicing_for = slicing_for, .multiply = multiply};
