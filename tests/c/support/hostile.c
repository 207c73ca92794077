#include "hostile.h"

#include "support.h"

double severity(int64_t row, double last)
{
    return pow(last, (double)row / (ROWS - 1));
}

double row_error(array got, array exact, int64_t row)
{
    int64_t columns = last_of(exact.shape);
    const double *wanted = exact.at + row * columns;
    double error = distance(got.at + row * columns, wanted, columns);
    return error == 0 ? 0 : error / norm(wanted, columns);
}

void assert_row_bound(const ht_tensor *out, array exact, double bound)
{
    array got = values_of(out);
    for (int64_t row = 0; row < exact.shape.n[0]; row++)
        if (!(row_error(got, exact, row) <= bound))
            fail_case("row %d is off by %g of its RMS", (int)row, row_error(got, exact, row));
}

void add_ignored_channels(array loud, array deaf, bool grows)
{
    int64_t depth = last_of(loud.shape);
    for (int64_t left = PICK(1, 3, 3, 40); left > 0; left--) {
        int64_t at = random_between(0, depth - 1);
        double size = exp2(random_uniform(4, 14));
        for (int64_t row = 0; row < loud.shape.n[0]; row++)
            loud.at[row * depth + at] = random_normal() * (grows ? severity(row, 1e6) : size);
        for (int64_t row = 0; row < deaf.shape.n[0]; row++)
            deaf.at[row * depth + at] = 0;
    }
}

static void take_away(double *from, const double *unit, int64_t count, double share)
{
    double magnitude, along = dot(from, unit, count, &magnitude);
    for (int64_t i = 0; i < count; i++)
        from[i] -= share * along * unit[i];
}

array nearly_orthogonal_to(array w)
{
    int64_t depth = last_of(w.shape);
    array x = normal_array(SHAPE(ROWS, depth), 1), basis = scaled_by(w, 1);
    for (double *unit = basis.at; unit < basis.at + basis.count; unit += depth) {
        for (const double *earlier = basis.at; earlier < unit; earlier += depth)
            take_away(unit, earlier, depth, 1);
        double size = norm(unit, depth);
        for (int64_t i = 0; size > 0 && i < depth; i++)
            unit[i] = size > 1e-9 ? unit[i] / size : 0;
        for (int64_t row = 0; row < ROWS; row++)
            take_away(x.at + row * depth, unit, depth, 1 - severity(row, 0x1p-9));
    }
    return x;
}

array few_valued_weights(int64_t rows, int64_t most_columns)
{
    int64_t period = PICK(2, 4, 16), depth = 32 * random_between(12, most_columns / 32);
    array w = zeros(SHAPE(rows, depth));
    double rare = random_uniform(0.3, 3);
    for (int64_t i = 0; i < w.count; i++)
        w.at[i] = (i % period ? 1 : -rare) * (i / depth % 2 ? 1 : -3);
    return w;
}

array few_valued_rows(array w)
{
    int64_t depth = last_of(w.shape);
    double rare = 0, common = 0;
    for (int64_t i = 0; i < depth; i++)
        *(w.at[i] > 0 ? &rare : &common) += w.at[i];
    array x = zeros(SHAPE(ROWS, depth));
    for (int64_t i = 0; i < x.count; i++)
        x.at[i] = w.at[i % depth] > 0 ? -common / rare : 1 + severity(i / depth, 0x1p-8);
    return x;
}
