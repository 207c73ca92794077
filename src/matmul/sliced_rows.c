/* Makes rows of x into slices. */
#include "matmul/sliced.h"

void ht_lay_out_slices(ht_sliced_rows *x, ht_arena *arena, const ht_product *product, int64_t rows,
                       int slices)
{
    /* A spare slice keeps the parts off one cache set. */
    int64_t parts = ht_parts_in(product), each = rows * (slices ? slices : HT_MOST_SLICES) | 1;
    int64_t outliers = rows * (HT_MOST_OUTLIERS + (slices ? 0 : HT_MOST_LEFTOVERS));
    x->how = HT_KERNELS(ht_int8_engine, product)
                 ->slicing_for(&product->w->low_bit, slices, product->rows);
    x->parts = ht_take(arena, parts, sizeof *x->parts);
    ht_int8_slice *all_slices = ht_take(arena, parts, (size_t)each * sizeof *all_slices);
    ht_outlier *all_outliers = ht_take(arena, parts, (size_t)outliers * sizeof *all_outliers);
    for (int64_t i = 0; x->parts && i < parts; i++)
        x->parts[i] = (ht_sliced_part){all_slices + i * each, all_outliers + i * outliers, 0, 0};
}

void ht_slice_part(ht_sliced_rows *to, const ht_sliced_worker *own, const ht_row_list *rows,
                   int64_t column, const ht_guarded_rows *errors, const ht_probes *probes)
{
    const ht_product *product = own->product;
    const ht_slice_guard_kernels *guard = HT_KERNELS(ht_slice_guard_kernels, product);
    ht_sliced_part *part = &to->parts[column / HT_PART];
    part->slice_count = part->outlier_count = 0;
    for (int64_t row = 0; row < rows->count;) {
        ht_row_list rest = ht_some_rows(rows, row, HT_READ_ROWS);
        ht_matrix x;
        product->x->view(&x, product->x, NULL, &rest);
        x = ht_submatrix(&x, 0, x.rows, column, ht_min(product->depth - column, HT_PART));
        HT_KERNELS(ht_matrix_kernels, product)->read(own->values[0], HT_PART, &x);
        ht_some_of_x some = {own->values, (int)row, (int)x.rows, (int)x.columns};
        HT_KERNELS(ht_slice_kernels, product)->add_rows(part, &to->how, &some);
        for (int64_t i = 0; errors && i < x.rows; i++)
            guard->measure(errors, row + i, column, own->values[i], x.columns,
                           part->slices[(row + i) * to->how.slices].step, probes);
        row += x.rows;
    }
}
