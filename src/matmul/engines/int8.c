#include "matmul/engines/int8_energy.h"
#include "matmul/engines/int8_strip.h"
#include "matmul/engines/int8_tile.h"

enum {
    FETCHED = FETCHED_PARTS * HT_PART,
    MOST_SAMPLED_GROUP = 128
};

typedef struct {
    panel p;
    fetched_strip fetched[STRIPS];
} workspace;
_Static_assert(sizeof(workspace) <= HT_INT8_SCRATCH_BYTES, "the scratch is too small");

static int slice_cost(ht_low_bit_format format)
{
#ifdef HAS_BYTE_DOT
    (void)format;
    return 6;
#else
    return has_short_sums(format) ? 8 : has_short_sums(HT_INT4) ? 12 : 32;
#endif
}

/* One slice needs about four outliers from each part of a real model's rows to be finer than bf16,
 * and more where each would spoil a long group. */
static ht_slicing slicing_for(const ht_low_bit *w, int slices, int64_t rows)
{
    bool is_short = has_short_sums(w->format);
    bool is_crossed = suits_crossing(w->format) && slices > 0 && rows >= FEWEST_CROSSED_ROWS;
    int group = (int)ht_min(ht_part_group(w), HAS_LONG_GROUPS ? +HT_PART : +HT_RUN);
    return (ht_slicing){.slices = slices,
                        .group = group,
                        .centre = centre_of(w->format),
                        .largest = is_crossed ? largest_crossed_code(w->format) : 127,
                        .is_crossed = is_crossed,
                        .is_dealt = ht_has_flag(w->format, HT_IS_DEALT),
                        .has_short_sums = is_short,
                        .limits_pairs = has_short_sums(HT_INT4) && !is_short,
                        .outlier_ratio = slices != 1   ? 7
                                         : group > RUN ? 3.25F
                                                       : 4};
}

INLINE void add_outliers_as(const panel *p, bool has_zeros, bool has_mins)
{
    const i32v centre = splat_int(centre_of(p->format));
    const int shift = p->group_shift;
    float *first = p->sums;
    for (const ht_outlier *o = p->x->outliers, *end = o + p->x->outlier_count; o < end; o++) {
        float *sums = first + o->row * HT_GUARDED_COLUMNS;
        const size_t place = o->place;
        const f32v value = splat(o->value);
        UNROLLED_FOR (s, STRIPS) {
            const group_terms *terms = &p->w[s].terms[place >> shift];
            i32v codes = (i32v)load((const char *)&p->w[s].codes[place / 4] + place % 4) & 0xFF;
            f32v weights = to_float(codes - centre);
            if (has_zeros)
                weights -= terms->zero;
            weights = has_mins ? fmadd(weights, terms->scale, -terms->min) : weights * terms->scale;
            store(sums + s * LANES, fmadd(weights, value, load(sums + s * LANES)));
        }
    }
}

APART void add_outliers(const panel *p)
{
    if (p->has_zeros || p->has_mins)
        add_outliers_as(p, p->has_zeros, p->has_mins);
    else
        add_outliers_as(p, false, false);
}

/* Past the last row it stays on the first. */
static panel_ahead panel_at(const ht_low_bit_window *window, int64_t row)
{
    const ht_low_bit *w = window->all;
    int64_t strip_bytes = w->strip_bytes ? w->strip_bytes : LANES * w->codes.row_stride;
    uintptr_t start = (uintptr_t)(w->codes.data + window->matrix * w->codes.matrix_stride);
    if (row >= w->rows)
        return (panel_ahead){start, 0, 0};
    return (panel_ahead){start + (uintptr_t)(row / LANES * strip_bytes), (uintptr_t)strip_bytes,
                         (uintptr_t)ht_ceil_div(strip_bytes, ht_ceil_div(w->columns, RUN))};
}

/* Those of the next panel, unless they are packed with its codes. */
static ht_prefetcher prefetcher_for_scales(const ht_low_bit_window *window, int64_t row)
{
    const ht_low_bit *w = window->all;
    const ht_plane *scales = &w->scales;
    if (w->strip_bytes || !scales->data || scales->column_stride > scales->row_stride ||
        row >= w->rows)
        return (ht_prefetcher){0};
    ht_memory_runs runs = {(uintptr_t)(scales->data + window->matrix * scales->matrix_stride +
                                       row * scales->row_stride),
                           STRIPS * LANES, ht_group_count(w) * scales->column_stride,
                           scales->row_stride};
    return ht_start_prefetcher(runs, ht_ceil_div(w->columns, HT_PART));
}

static void fetch_strips(workspace *space, const ht_low_bit_window *w, ht_range rows,
                         int64_t column)
{
    ht_range columns = {column, w->all->columns};
    for (fetched_strip *to = space->fetched; rows.first < rows.end; rows.first += LANES, to++)
        fetch_strip(to, w->all, w->matrix, rows.first, columns);
}

static measure_kind measure_for(const ht_int8_block *b)
{
    if (b->x->how.slices > 1)
        return AT_WORST;
    return b->w.all->group <= MOST_SAMPLED_GROUP ? SAMPLED : IN_FULL;
}

static void multiply_panel(workspace *space, const ht_int8_block *b, ht_range rows)
{
    const ht_low_bit *w = b->w.all;
    const int64_t first = rows.first - b->w.rows.first;
    const int scale_shift = __builtin_ctz((unsigned)ht_part_group(w));
    const int64_t part_words = ht_strip_words(w->format, HT_PART);
    panel *p = &space->p;
    p->sums = b->sums + first;
    const int64_t strips = ht_ceil_div(ht_length(rows), LANES);
    part_source from = {.scale_shift = scale_shift - p->group_shift,
                        .ahead = panel_at(&b->w, rows.end)};
    for (int i = 0; i < STRIPS; i++)
        from.strips[i] = &space->fetched[ht_min(i, strips - 1)];
    ht_prefetcher scales_ahead = prefetcher_for_scales(&b->w, rows.end);
    for (int64_t at = 0; at < w->columns; at += HT_PART) {
        if (at % FETCHED == 0)
            fetch_strips(space, &b->w, rows, at);
        from.first_word = at % FETCHED / HT_PART * part_words;
        from.first_scale = at % FETCHED >> scale_shift;
        ht_prefetch_some(&scales_ahead);
        p->columns = (int)ht_min(w->columns - at, HT_PART);
        p->x = &b->x->parts[at / HT_PART];
        strip_loops[w->format](p, &from);
        from.ahead.start += HT_PART / RUN * from.ahead.run_bytes;
        if (p->x->slice_count > 1)
            multiply_tiles(p);
        add_outliers(p);
        if (b->energies)
            measure_panel(b->energies, first, at, p, measure_for(b));
    }
}

static void multiply(const ht_int8_block *b, void *scratch)
{
    const ht_low_bit *w = b->w.all;
    workspace *space = scratch;
    panel *p = &space->p;
    p->format = w->format;
    p->group = b->x->how.group;
    p->group_shift = __builtin_ctz((unsigned)p->group);
    p->is_crossed = b->x->how.is_crossed;
    p->has_mins = ht_has_flag(w->format, HT_HAS_MINS);
    p->has_zeros = p->has_mins ? b->x->how.slices == 0 : w->zeros.data != NULL;
    if (b->energies) {
        memset(b->energies->groups, 0,
               (size_t)((w->columns >> p->group_shift) + LANES + 1) * sizeof(f32v));
        memset(b->energies->columns, 0, sizeof b->energies->columns);
    }
    for (int64_t row = b->w.rows.first; row < b->w.rows.end; row += STRIPS * LANES)
        multiply_panel(space, b, ht_range_from(row, STRIPS * LANES, b->w.rows.end));
}

const ht_int8_engine HT_DOT_HERE(ht_int8_engine) = {
    .lanes = LANES, .slice_cost = slice_cost, .slicing_for = slicing_for, .multiply = multiply};
