#include "arrays.h"

#include "memory.h"

#include <math.h>
#include <string.h>

int64_t count_of(extents shape)
{
    int64_t count = 1;
    for (int axis = 0; axis < shape.rank; axis++)
        count *= shape.n[axis];
    return count;
}

int64_t last_of(extents shape)
{
    return shape.n[shape.rank - 1];
}

extents joined(extents outer, extents inner)
{
    for (int axis = 0; axis < inner.rank; axis++)
        outer.n[outer.rank++] = inner.n[axis];
    return outer;
}

extents random_shape(int rank, int64_t most)
{
    extents shape = {.rank = rank};
    int first = rank == 0 || one_in(4) ? 0 : rank - 1;
    for (int i = 0; i < rank; i++) {
        int axis = (first + i) % rank;
        shape.n[axis] =
            random_size(i < rank - 1 && !one_in(3) ? (most + rank * 2) / (rank * 2) : most);
        most /= shape.n[axis];
    }
    return shape;
}

extents random_broadcast_shape(extents shape)
{
    extents smaller = {0};
    for (int axis = one_in(2) ? 0 : (int)random_between(0, shape.rank); axis < shape.rank; axis++)
        smaller.n[smaller.rank++] = one_in(3) ? 1 : shape.n[axis];
    return smaller;
}

array zeros(extents shape)
{
    return (array){shape, count_of(shape), case_memory((size_t)count_of(shape) * sizeof(double))};
}

array filled(extents shape, double value)
{
    array values = zeros(shape);
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] = value;
    return values;
}

array normal_array(extents shape, double deviation)
{
    array values = zeros(shape);
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] = deviation * random_normal();
    return values;
}

array integer_array(extents shape, int64_t low, int64_t high)
{
    array values = zeros(shape);
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] = (double)random_between(low, high);
    return values;
}

array array_from(extents shape, const void *values)
{
    array copy = zeros(shape);
    memcpy(copy.at, values, (size_t)copy.count * sizeof(double));
    return copy;
}

array reshaped(array values, extents shape)
{
    values.shape = shape;
    return values;
}

array broadcast(array values, extents shape)
{
    int64_t strides[HT_MAX_RANK] = {0}, stride = 1;
    for (int back = 1; back <= values.shape.rank; back++) {
        int64_t size = values.shape.n[values.shape.rank - back];
        strides[shape.rank - back] = size == 1 ? 0 : stride;
        stride *= size;
    }
    const int64_t *offsets = offset_table(shape, strides, NULL, NULL);
    array wide = zeros(shape);
    for (int64_t i = 0; i < wide.count; i++)
        wide.at[i] = values.at[offsets[i]];
    return wide;
}

array scaled_by(array values, double factor)
{
    array scaled = zeros(values.shape);
    for (int64_t i = 0; i < values.count; i++)
        scaled.at[i] = values.at[i] * factor;
    return scaled;
}

static int64_t panel_index(int64_t rows, int64_t row, int64_t column)
{
    return (column / HT_PANEL_WIDTH * rows + row) * HT_PANEL_WIDTH + column % HT_PANEL_WIDTH;
}

array in_layout(array matrix, ht_layout layout, double padding)
{
    if (layout == HT_ROWS)
        return matrix;
    int64_t rows = matrix.shape.n[0], columns = matrix.shape.n[1];
    int64_t count = (columns + HT_PANEL_WIDTH - 1) / HT_PANEL_WIDTH;
    array panels = filled(SHAPE(count, rows, HT_PANEL_WIDTH), padding);
    for (int64_t i = 0; i < matrix.count; i++)
        panels.at[panel_index(rows, i / columns, i % columns)] = matrix.at[i];
    return panels;
}

array from_panels(array panels, int64_t columns)
{
    int64_t rows = panels.shape.n[1];
    array matrix = zeros(SHAPE(rows, columns));
    for (int64_t i = 0; i < matrix.count; i++)
        matrix.at[i] = panels.at[panel_index(rows, i / columns, i % columns)];
    return matrix;
}

double dot(const double *a, const double *b, int64_t count, double *magnitude)
{
    /* Several sums, so that the loop is not one chain of additions. */
    enum {
        WAYS = 8
    };
    double sums[WAYS] = {0}, magnitudes[WAYS] = {0};
    int64_t i = 0;
    for (; i + WAYS <= count; i += WAYS) {
        for (int way = 0; way < WAYS; way++) {
            sums[way] += a[i + way] * b[i + way];
            magnitudes[way] += fabs(a[i + way] * b[i + way]);
        }
    }
    double sum = 0, total = 0;
    for (; i < count; i++) {
        sum += a[i] * b[i];
        total += fabs(a[i] * b[i]);
    }
    for (int way = 0; way < WAYS; way++) {
        sum += sums[way];
        total += magnitudes[way];
    }
    *magnitude = total;
    return sum;
}

double norm(const double *a, int64_t count)
{
    double magnitude;
    return sqrt(dot(a, a, count, &magnitude));
}

double distance(const double *a, const double *b, int64_t count)
{
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += (a[i] - b[i]) * (a[i] - b[i]);
    return sqrt(squares);
}

int64_t *offset_table(extents shape, const int64_t *strides, const int64_t *blocks,
                      const int64_t *origins)
{
    int64_t *table = case_memory((size_t)count_of(shape) * sizeof *table);
    int64_t inner = count_of(shape) > 0;
    for (int axis = shape.rank - 1; inner && axis >= 0; axis--) {
        /* Downwards, so that the inner axes' table is overwritten last. */
        for (int64_t i = shape.n[axis] - 1; i >= 0; i--) {
            int64_t offset = (blocks ? (i + origins[axis]) / blocks[axis] : i) * strides[axis];
            for (int64_t j = 0; j < inner; j++)
                table[i * inner + j] = table[j] + offset;
        }
        inner *= shape.n[axis];
    }
    return table;
}
