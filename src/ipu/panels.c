/* Moves a tile between the IPU's panels and rows. */
#include "ipu/panels.h"

#include "formats/kernels/transpose.h"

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
void ht_expect_panels(ht_iterator *iterator)
{
    iterator->buffered = true;
    iterator->axes[0].transposed = iterator->rank == 2;
}

/* The tile's rows of the panel at `column` of its chunk. */
static ht_matrix panel_at(const ht_tile *tile, const ht_tensor *panels, int64_t column)
{
    const int64_t index[] = {(ht_first_column(tile) + column) / HT_PANEL_WIDTH, tile->index[0], 0};
    ht_matrix panel = ht_matrix_at(panels, index, 1, 2);
    panel.rows = tile->rows;
    return panel;
}

static bool is_plain(const ht_tensor *panels)
{
    return panels->strides[2] == 1 && !panels->scales.data;
}

/* Moves codes as they are between plain panels and rows. */
static void copy_panels(const ht_tile *tile, const ht_tensor *panels, const ht_rows *rows,
                        bool to_panels)
{
    ht_matrix first = panel_at(tile, panels, 0);
    int64_t step = panels->strides[0] * ht_element_bytes(panels->dtype);
    for (int64_t i = 0; i * HT_PANEL_WIDTH < tile->columns; i++) {
        ht_rows panel = {first.data + i * step, first.row_stride, first.dtype};
        ht_rows part = ht_rows_at(rows, 0, i * HT_PANEL_WIDTH);
        HT_KERNELS(ht_transpose_kernels, tile->iterator->call)
            ->copy(to_panels ? &panel : &part, to_panels ? &part : &panel, tile->rows,
                   HT_PANEL_WIDTH);
    }
}

ht_rows ht_read_panels(ht_tile *tile, const ht_tensor *panels)
{
    const ht_iterator *iterator = tile->iterator;
    ht_rows buffer = ht_take_buffer(tile);
    if (is_plain(panels) && tile->columns > 0) {
        buffer = ht_buffer_of(iterator, buffer.data, panels->dtype);
        copy_panels(tile, panels, &buffer, false);
        return buffer;
    }
    for (int64_t column = 0; column < tile->columns; column += HT_PANEL_WIDTH) {
        ht_matrix panel = panel_at(tile, panels, column);
        panel.columns = ht_min(tile->columns - column, HT_PANEL_WIDTH);
        HT_KERNELS(ht_matrix_kernels, iterator->call)
            ->read((float *)buffer.data + column, iterator->buffer_pitch, &panel);
    }
    return buffer;
}

/* Noise runs down the panels, so a kernel that writes rows cannot draw it. */
static bool kernel_rounds(const ht_iterator *iterator, const ht_tensor *panels)
{
    return is_plain(panels) && !iterator->encoding.stochastic;
}

ht_destination ht_open_panels(ht_tile *tile, const ht_tensor *panels)
{
    ht_destination to = ht_open_buffer(tile);
    if (kernel_rounds(tile->iterator, panels)) {
        to.at = ht_buffer_of(tile->iterator, to.at.data, panels->dtype);
        to.encoding = tile->iterator->encoding;
    }
    return to;
}

void ht_finish_panels(const ht_tile *tile, const ht_tensor *panels, const ht_rows *buffer)
{
    const ht_iterator *iterator = tile->iterator;
    if (kernel_rounds(iterator, panels)) {
        copy_panels(tile, panels, buffer, true);
        return;
    }
    ht_encoding encoding = iterator->encoding;
    encoding.row_pitch = HT_PANEL_WIDTH;
    for (int64_t column = 0; column < tile->columns; column += HT_PANEL_WIDTH) {
        ht_matrix panel = panel_at(tile, panels, column);
        int64_t panel_start = (ht_first_column(tile) + column) * panels->shape[1];
        ht_encoding here = ht_encoding_at(encoding, tile->index[0], panel_start);
        HT_KERNELS(ht_matrix_kernels, iterator->call)
            ->write(&panel, (float *)buffer->data + column, iterator->buffer_pitch, &here);
    }
}
