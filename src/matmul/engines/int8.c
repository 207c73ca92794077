#include "matmul/engines/int8_energy.h"
#include "matmul/engines/int8_strip.h"
#include "matmul/engines/int8_tile.h"

enum {
    FETCHED = FETCHED_PARTS * HT_PART,
    MOST_SAMPLED_GROUP = 128,
    MOST_THIN_SLICES = 6,
    LEAD_BYTES = 8192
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
    return 7;
#else
    return has_short_sums(format) ? 8 : has_short_sums(HT_INT4) ? 12 : 32;
#endif
}

/* One slice needs about a fiftieth of a real model's elements as outliers to be finer than bf16,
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
                        .first_slices = FIRST_SLICES,
                        .is_crossed = is_crossed,
                        .is_thin = rows * (slices ? slices : 3) <= MOST_THIN_SLICES,
                        .is_dealt = ht_has_flag(w->format, HT_IS_DEALT),
                        .has_short_sums = is_short,
                        .limits_pairs = has_short_sums(HT_INT4) && !is_short,
                        .outlier_ratio = slices != 1   ? 7
                                         : group > RUN ? 2.85F
                                                       : 3.25F};
}

/* Weights come in order, so one stream is prefetched: a panel ahead, or less where a thin panel is
 * read just as it lies. */
static void aim_ahead(part_source *from, const ht_low_bit_window *window, int64_t row, int strips)
{
    const ht_low_bit *w = window->all;
    int64_t strip_bytes = w->strip_bytes ? w->strip_bytes : LANES * w->codes.row_stride;
    int64_t lead =
        w->strip_bytes && strips == 1 ? LEAD_BYTES : ht_max(strips * strip_bytes, LEAD_BYTES);
    from->ahead = (uintptr_t)w->codes.data + (uintptr_t)(window->matrix * w->codes.matrix_stride +
                                                         row / LANES * strip_bytes + lead);
    from->run_bytes =
        (uintptr_t)ht_ceil_div(THIN_STRIPS * strip_bytes, ht_ceil_div(w->columns, RUN));
}

/* Those of the next panel, unless they are packed with its codes. */
static ht_prefetcher prefetcher_for_scales(const ht_low_bit_window *window, int64_t row, int strips)
{
    const ht_low_bit *w = window->all;
    const ht_plane *scales = &w->scales;
    if (w->strip_bytes || !scales->data || scales->column_stride > scales->row_stride ||
        row >= w->rows)
        return (ht_prefetcher){0};
    ht_memory_runs runs = {(uintptr_t)(scales->data + window->matrix * scales->matrix_stride +
                                       row * scales->row_stride),
                           strips * LANES, ht_group_count(w) * scales->column_stride,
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

static void multiply_panel(workspace *space, const ht_int8_block *b, ht_range rows)
{
    const ht_low_bit *w = b->w.all;
    const int64_t first = rows.first - b->w.rows.first;
    const int scale_shift = __builtin_ctz((unsigned)ht_part_group(w));
    const int64_t part_words = ht_strip_words(w->format, HT_PART);
    panel *p = &space->p;
    p->sums = b->sums + first;
    const int64_t strips = ht_ceil_div(ht_length(rows), LANES);
    part_source from = {.scale_shift = scale_shift - p->group_shift};
    aim_ahead(&from, &b->w, rows.first, p->strips);
    for (int i = 0; i < STRIPS; i++)
        from.strips[i] = &space->fetched[ht_min(i, strips - 1)];
    ht_prefetcher scales_ahead = prefetcher_for_scales(&b->w, rows.end, p->strips);
    for (int64_t at = 0; at < w->columns; at += HT_PART) {
        if (at % FETCHED == 0)
            fetch_strips(space, &b->w, rows, at);
        from.first_word = at % FETCHED / HT_PART * part_words;
        from.first_scale = at % FETCHED >> scale_shift;
        ht_prefetch_some(&scales_ahead);
        p->columns = (int)ht_min(w->columns - at, HT_PART);
        p->x = &b->x->parts[at / HT_PART];
        for (int strip = 0; strip < p->strips; strip += THIN_STRIPS)
            strip_loops[w->format](p, &from, strip);
        p->next_outlier = p->x->outliers;
        if (p->x->slice_count > FIRST_SLICES)
            multiply_tiles(p);
        add_outliers(p, INT32_MAX);
        if (b->energies)
            measure_panel(b->energies, first, at, p,
                          w->group <= MOST_SAMPLED_GROUP ? SAMPLED : IN_FULL);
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
    if (b->energies && b->energies->groups)
        memset(b->energies->groups, 0,
               (size_t)((w->columns >> p->group_shift) + LANES + 1) * sizeof(f32v));
    if (b->energies)
        memset(b->energies->columns, 0, sizeof b->energies->columns);
    p->strips = b->x->how.is_thin ? THIN_STRIPS : STRIPS;
    for (int64_t row = b->w.rows.first; row < b->w.rows.end; row += p->strips * LANES)
        multiply_panel(space, b, ht_range_from(row, p->strips * LANES, b->w.rows.end));
}

const ht_int8_engine HT_DOT_HERE(ht_int8_engine) = {.lanes = LANES,
                                                    .first_slices = FIRST_SLICES,
                                                    .slice_cost = slice_cost,
                                                    .slicing_for = slicing_for,
                                                    .multiply = multiply};
