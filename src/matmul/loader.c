/* The loader of a plain matrix. */
#include "matmul/loader.h"

#include "core/axes.h"
#include "formats/operand.h"

static void view(ht_matrix *rows, const ht_loader *loader, void *state, const ht_row_list *list)
{
    (void)state;
    ht_range run = ht_run_of_rows(list, 0);
    const ht_matrix_loader *matrix = (const ht_matrix_loader *)loader;
    int64_t first = ht_mapped_row(matrix->map, list->batch * matrix->rows + run.first);
    ht_place_rows(rows, loader->x, first, matrix->map.order ? 1 : ht_length(run), 0, INT64_MAX);
}

static ht_memory_runs source(const ht_loader *loader, const ht_row_list *list)
{
    ht_matrix rows;
    view(&rows, loader, NULL, list);
    if (rows.column_stride != ht_element_bytes(rows.dtype))
        return (ht_memory_runs){0};
    return (ht_memory_runs){(uintptr_t)rows.data, rows.rows, rows.columns * rows.column_stride,
                            rows.row_stride};
}

void ht_open_matrix_loader(ht_matrix_loader *made, const ht_tensor *x, int64_t rows)
{
    if (x->rank != 2) {
        made->merged = *x;
        ht_merge_rows(&made->merged);
        x = &made->merged;
    }
    bool scales_suit =
        !x->scales.data || (x->scales.strides[x->rank - 1] == 0 && !ht_has_f32_range(x->dtype));
    made->rows = rows;
    made->map = (ht_row_map){0};
    made->loader = (ht_loader){.x = x,
                               .suits_bf16 = ht_is_exact_in_bf16(x->dtype) && scales_suit,
                               .is_matrix = true,
                               .is_even = x->rank == 2 || x->shape[x->rank - 2] % rows == 0,
                               .view = view,
                               .source = source};
}

void ht_open_gathering_loader(ht_matrix_loader *made, const ht_tensor *x)
{
    ht_open_matrix_loader(made, x, 1);
    made->rows = 0;
    made->loader.is_even = false;
}
