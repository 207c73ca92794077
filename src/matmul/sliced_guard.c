/* Keeps each row of rounded slices within its bound. */
#include "matmul/sliced.h"

#include <math.h>
#include <string.h>

enum {
    WIDTH = HT_GUARDED_COLUMNS,
    GATHERED_ROWS = 48,
    FEW_COLUMNS = 256,
    ROWS_PER_PROBE_TERM = 16
};

static ht_guarded_rows lay_out_errors(const ht_sliced_worker *own, ht_arena *arena, int64_t rows,
                                      bool is_probed)
{
    ht_guarded_rows made = {ht_ceil_div(own->product->depth, own->x.how.group), own->x.how.group,
                            .is_probed = is_probed,
                            .bound = own->product->math == HT_MATH_INT8 ? 0x1p-6F : 0x1p-9F};
    if (is_probed) /* among few columns, an error that the probes miss counts for more */
        made.bound /= sqrtf(1 + FEW_COLUMNS / (float)own->product->columns);
    made.noise = ht_take(arena, rows, (size_t)made.groups * sizeof *made.noise);
    made.errors = ht_take(arena, rows, sizeof *made.errors);
    return made;
}

void ht_lay_out_sliced_guard(ht_sliced_worker *own, ht_arena *arena, int64_t rows)
{
    const ht_product *product = own->product;
    ht_sliced_guard *g = &own->guard;
    int64_t lanes = HT_KERNELS(ht_int8_engine, product)->lanes;
    g->errors = lay_out_errors(own, arena, rows, product->slices == 1);
    g->energies.groups = g->errors.is_probed ? ht_take(arena, g->errors.groups + lanes + 1,
                                                       (size_t)lanes * sizeof(float))
                                             : NULL;
    g->probes = g->errors.is_probed ? ht_take(arena, 1, sizeof *g->probes) : NULL;
    g->addends = ht_take(arena, product->result->add.data ? rows * WIDTH : 0, sizeof(float));
    g->doubtful = ht_take(arena, rows, sizeof *g->doubtful);
    g->has_finer = ht_take(arena, rows, sizeof *g->has_finer);
    g->finer_errors = lay_out_errors(own, arena, rows, false);
    g->finer = ht_take(arena, rows, (size_t)ht_parts_in(product) * sizeof *g->finer);
    ht_lay_out_slices(&g->one_row, arena, product, 1, product->slices + 1);
    ht_lay_out_slices(&g->gathered, arena, product, ht_min(rows, GATHERED_ROWS), 1);
    g->one_row.how.outlier_ratio = own->x.how.outlier_ratio;
    g->one_row.how.is_crossed = g->gathered.how.is_crossed = false; /* as any may come first */
}

void ht_slice_guarded_rows(ht_sliced_worker *own, const ht_low_bit_window *w)
{
    const ht_product *product = own->product;
    ht_sliced_guard *g = &own->guard;
    int64_t terms = ht_clamp(product->rows / ROWS_PER_PROBE_TERM, 1, HT_PROBES);
    ht_low_bit_window part = *w;
    memset(g->has_finer, 0, (size_t)own->held.count * sizeof *g->has_finer);
    for (int64_t at = 0; at < product->depth; at += HT_PART) {
        part.columns = ht_range_from(at, HT_PART, product->depth);
        if (g->probes)
            HT_KERNELS(ht_slice_guard_kernels, product)
                ->make_probes(g->probes, &part, terms, own->scratch);
        ht_slice_part(&own->x, own, &own->held, at, &g->errors, g->probes);
    }
}

/* Slicing the row again gives the same slices, and one more. */
static const ht_int8_slice *finer_slices(ht_sliced_worker *own, int64_t row)
{
    ht_sliced_guard *g = &own->guard;
    int64_t parts = ht_parts_in(own->product);
    ht_int8_slice *finer = g->finer + row * parts;
    if (g->has_finer[row])
        return finer;
    ht_row_list one = ht_some_rows(&own->held, row, 1);
    ht_guarded_rows errors = g->finer_errors;
    errors.noise += row * errors.groups;
    errors.errors += row;
    for (int64_t i = 0; i < parts; i++) {
        ht_slice_part(&g->one_row, own, &one, i * HT_PART, &errors, NULL);
        finer[i] = g->one_row.parts[i].slices[own->product->slices];
        finer[i].row = (int32_t)row;
    }
    g->has_finer[row] = true;
    return finer;
}

static void add_finer_slices(ht_sliced_worker *own, const ht_low_bit_window *w, const int64_t *rows,
                             int64_t count)
{
    ht_sliced_part *parts = own->guard.gathered.parts;
    for (int64_t n = 0; n < count; n++) {
        const ht_int8_slice *finer = finer_slices(own, rows[n]);
        for (int64_t i = 0; i < ht_parts_in(own->product); i++) {
            parts[i].slices[n] = finer[i];
            parts[i].slice_count = n + 1;
        }
    }
    ht_int8_block block = {own->sums, &own->guard.gathered, *w, NULL};
    HT_KERNELS(ht_int8_engine, own->product)->multiply(&block, own->scratch);
}

void ht_guard_block(ht_sliced_worker *own, const ht_low_bit_window *w, const ht_sums *sums)
{
    const ht_result *result = own->product->result;
    const ht_slice_guard_kernels *kernels = HT_KERNELS(ht_slice_guard_kernels, own->product);
    ht_sliced_guard *g = &own->guard;
    int64_t count = own->held.count, *rows = g->doubtful;
    ht_sums room = {g->addends, WIDTH, sums->column, sums->columns, {0}};
    ht_guarded_block block = {sums->values,
                              sums->columns,
                              &g->energies,
                              {sums->terms,
                               ht_read_addends(result, &room, ht_first_held_row(own), count),
                               result->activation != HT_NO_ACTIVATION}};
    kernels->add_up_energies(&g->energies, g->errors.groups, sums->columns);
    for (int64_t row = 0; row < count; row++)
        rows[row] = row;
    count = kernels->keep_doubtful(rows, count, &g->errors, &block);
    for (int64_t first = 0; first < count; first += GATHERED_ROWS)
        add_finer_slices(own, w, rows + first, ht_min(count - first, GATHERED_ROWS));
    count = kernels->keep_doubtful(rows, count, &g->finer_errors, &block);
    for (int64_t n = 0; n < count; n++)
        for (int64_t i = 0; i < sums->columns; i++)
            sums->values[rows[n] * WIDTH + i] = NAN;
}
