#include "ops/panels.h"

ht_status ht_check_panels(const char *operation, const char *name, const ht_tensor *tensor)
{
    if (tensor->rank == 3 && tensor->shape[2] == HT_PANEL_WIDTH)
        return HT_OK;
    return HT_FAIL(HT_BAD_VALUE, operation, "%s has shape %s, but panels are [panels, rows, %d]",
                   name, ht_shape_text(tensor->rank, tensor->shape).text, HT_PANEL_WIDTH);
}

const ht_tensor *ht_unfold_panels(ht_tensor *rows, const ht_tensor *panels)
{
    *rows = ht_view2(NULL, panels->dtype, panels->shape[1], panels->shape[0] * HT_PANEL_WIDTH);
    return rows;
}

/* Panels run down the rows, as a transposed operand does. */
void ht_expect_panels(ht_walk *walk)
{
    walk->buffered = true;
    walk->axes[0].transposed = walk->rank == 2;
}

/* The tile's rows of the panel at `column` of its chunk. */
static ht_matrix panel_at(const ht_tile *tile, const ht_tensor *panels, int64_t column)
{
    const int64_t index[] = {(ht_first_column(tile) + column) / HT_PANEL_WIDTH, tile->index[0], 0};
    ht_matrix panel = ht_matrix_at(panels, index, 1, 2);
    panel.rows = tile->rows;
    return panel;
}

ht_rows ht_read_panels(ht_tile *tile, const ht_tensor *panels)
{
    const ht_walk *walk = tile->walk;
    ht_rows buffer = ht_take_buffer(tile);
    for (int64_t column = 0; column < tile->columns; column += HT_PANEL_WIDTH) {
        ht_matrix panel = panel_at(tile, panels, column);
        panel.columns = ht_min(tile->columns - column, HT_PANEL_WIDTH);
        HT_KERNELS(ht_matrix_kernels, walk->call)
            ->read((float *)buffer.data + column, walk->buffer_pitch, &panel);
    }
    return buffer;
}

void ht_write_panels(const ht_tile *tile, const ht_tensor *panels, const ht_rows *buffer)
{
    const ht_walk *walk = tile->walk;
    ht_encoding encoding = walk->encoding;
    encoding.row_pitch = HT_PANEL_WIDTH;
    for (int64_t column = 0; column < tile->columns; column += HT_PANEL_WIDTH) {
        ht_matrix panel = panel_at(tile, panels, column);
        int64_t panel_start = (ht_first_column(tile) + column) * panels->shape[1];
        ht_encoding here = ht_encoding_at(encoding, tile->index[0], panel_start);
        HT_KERNELS(ht_matrix_kernels, walk->call)
            ->write(&panel, (float *)buffer->data + column, walk->buffer_pitch, &here);
    }
}
