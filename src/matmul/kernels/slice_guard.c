#include "matmul/kernels/slice_guard.h"

#include "formats/kernels/strips.h"
#include "vector/lanes.h"

#include <float.h>
#include <math.h>

/* Squares that are smaller may have underflowed. */
#define LEAST_SQUARE 0x1p-100F

enum {
    TAKEN = LANES > HT_PROBES ? LANES : HT_PROBES /* rows of w at a time */
};

typedef struct {
    f32v values[HT_PART][TAKEN / LANES], sums[HT_PART][TAKEN / LANES];
    char strip[HT_STRIP_SCRATCH_BYTES];
} workspace;
_Static_assert(sizeof(workspace) <= HT_PROBE_SCRATCH_BYTES, "the scratch is too small");

/* They are orthogonal, so what all columns share is neither lost nor gained in the probes. */
INLINE u32v hadamard_signs(uint32_t term, u32v probes)
{
    u32v both = probes & term;
    return (both ^ both >> 1 ^ both >> 2) << 31;
}

static void make_probes(ht_probes *to, const ht_low_bit_window *w, int64_t terms, void *scratch)
{
    workspace *space = scratch;
    int64_t count = ht_length(w->columns), all = ht_length(w->rows) / TAKEN;
    terms = ht_min(terms, all);
    for (int64_t i = 0; i < terms; i++) {
        ht_low_bit_window some = *w;
        some.rows = ht_range_from((2 * i + 1) * all / (2 * terms) * TAKEN, TAKEN, w->rows.end);
        HT_HERE(ht_strip_kernels)
            .read_values((float *)(i ? space->values : space->sums), TAKEN, &some, space->strip);
        u32v signs[TAKEN / LANES];
        UNROLLED_FOR (j, TAKEN / LANES)
            signs[j] = hadamard_signs((uint32_t)i, (u32v)lane_numbers() + (uint32_t)j * LANES);
        for (int64_t at = 0; i && at < count; at++)
            UNROLLED_FOR (j, TAKEN / LANES)
                space->sums[at][j] += (f32v)((u32v)space->values[at][j] ^ signs[j]);
    }
    memset(space->sums + count, 0, (size_t)(-count & (RUN - 1)) * sizeof *space->sums);
    memset(to->energies, 0, sizeof to->energies);
    f32v dots[HT_PROBES] = {0};
    for (int64_t at = 0; at < ht_round_up(count, RUN); at += LANES) {
        f32v rows[TAKEN], squares = {0};
        UNROLLED_FOR (j, TAKEN / LANES)
            load_transposed(rows + j * LANES, (const char *)&space->sums[at][j],
                            sizeof *space->sums);
        UNROLLED_FOR (i, HT_PROBES) {
            squares = fmadd(rows[i], rows[i], squares);
            dots[i] = fmadd(rows[i], rows[(i + 1) % HT_PROBES], dots[i]);
            store(to->weights[i] + at, rows[i]);
        }
        to->energies[at / HT_FINEST_GROUP] += sum_lanes(squares);
    }
    bool is_first = w->columns.first == 0;
    UNROLLED_FOR (i, HT_PROBES)
        to->dots[i] = (is_first ? 0 : to->dots[i]) + sum_lanes(dots[i]);
    to->energy = is_first ? 0 : to->energy;
    for (int i = 0; i < HT_PART_GROUPS; i++)
        to->energy += to->energies[i];
}

static void fold(float *folded, const float *errors, int64_t count)
{
    UNROLLED_FOR (i, HT_LONGEST_PERIOD / LANES) {
        f32v sums = load(folded + i * LANES);
        for (int64_t at = 0; at < count; at += HT_LONGEST_PERIOD)
            sums += load(errors + at + i * LANES);
        store(folded + i * LANES, sums);
    }
}

/* A sum of squared Gaussians passes this less than once in e^rarity (Laurent and Massart, 2000).
 * `spread` is the sum of the squares of their variances, which add up to 1. */
INLINE float limit_of_chance(float spread, float rarity)
{
    return 1 + 2 * sqrtf(rarity * spread) + 2 * rarity * spread;
}

/* How many times its estimate the error would be if the weights had the errors' period. That is the
 * longest power of two at which they repeat more than chance explains. It overwrites the sums. */
static float margin_for_periods(ht_row_error *error)
{
    float *folded = error->folded;
    UNROLLED_FOR (halvings, __builtin_ctz(HT_LONGEST_PERIOD) + 1) {
        const int period = HT_LONGEST_PERIOD >> halvings;
        float squares = 0;
        for (int i = 0; i < period; i++)
            squares += folded[i] * folded[i];
        if (squares > error->squares * limit_of_chance(1 / (float)period, 5))
            return squares / error->squares * (float)period;
        for (int i = 0; i < period / 2; i++)
            folded[i] += folded[i + period / 2];
    }
    return 0;
}

/* Probes of zeros vouch for nothing. Ones that are alike show weights of low rank, whose errors are
 * a few draws that the probes may slight. */
static float margin_for_probes(const ht_row_error *error, const ht_probes *probes)
{
    float squares = 0, spread = 0;
    for (int j = 0; j < HT_PROBES; j++) {
        float share = probes->dots[j] / probes->energy;
        spread += share * share * HT_PROBES;
        squares += error->probed[j] * error->probed[j];
    }
    return error->expected > 0 ? fmaxf(2 * squares / error->expected, limit_of_chance(spread, 4))
                               : INFINITY;
}

static void measure(const ht_guarded_rows *x, int64_t row, int64_t column, const float *errors,
                    int64_t count, float step, const ht_probes *probes)
{
    f32v probed[HT_PROBES] = {0};
    u32v bits = {0};
    /* Sums are rounded before zeros and mins are taken away, by 2^-23 of the largest element. */
    const float least = step * step / 16 + FLT_MIN;
    float *noise = x->noise + row * x->groups + (column >> __builtin_ctz((unsigned)x->group)),
          total = 0, expected = 0;
    for (int64_t at = 0; at < count;) {
        f32v squares = splat(FLT_MIN);
        float energy = 0;
        int64_t length = ht_min(x->group, count - at);
        for (int64_t end = at + length; at < end; at += HT_FINEST_GROUP) {
            energy += probes ? probes->energies[at / HT_FINEST_GROUP] : 0;
            UNROLLED_FOR (i, HT_FINEST_GROUP / LANES) {
                f32v some = load(errors + at + i * LANES);
                squares = fmadd(some, some, squares);
                bits |= (u32v)some;
                UNROLLED_FOR (j, HT_PROBES)
                    if (probes)
                        probed[j] =
                            fmadd(some, load(probes->weights[j] + at + i * LANES), probed[j]);
            }
        }
        float sum = sum_lanes(squares);
        *noise = sum / (float)length + least;
        expected += *noise++ * energy;
        total += sum;
    }
    ht_row_error *error = &x->errors[row];
    if (column == 0)
        *error = (ht_row_error){0};
    error->has_any |= step > FLT_MIN || any(less_int(splat_int(0), (i32v)(bits & ~SIGN_BIT)));
    if (!probes)
        return;
    UNROLLED_FOR (j, HT_PROBES)
        error->probed[j] += sum_lanes(probed[j]);
    error->expected += expected;
    error->squares += total;
    fold(error->folded, errors, count);
    if (column + HT_PART >= x->groups * x->group)
        error->margin = fmaxf(margin_for_probes(error, probes), margin_for_periods(error));
}

static float sum_of(const float *values, int64_t count)
{
    f32v totals = {0};
    for (int64_t at = 0; at < count; at += LANES)
        totals += load_first(values + at, ht_min(count - at, LANES));
    return sum_lanes(totals);
}

static float margin_for_chance(const float *energies, float total, int64_t columns)
{
    f32v squares = {0};
    float inverse = 1 / total;
    for (int64_t at = 0; at < columns; at += LANES) {
        f32v shares = load_first(energies + at, ht_min(columns - at, LANES)) * inverse;
        squares = fmadd(shares, shares, squares);
    }
    return limit_of_chance(sum_lanes(squares), 8);
}

static float dot(const float *a, const float *b, int64_t count)
{
    f32v sums = {0};
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        sums = fmadd(load(a + at), load(b + at), sums);
    if (at < count)
        sums = fmadd(load_first(a + at, count - at), load_first(b + at, count - at), sums);
    return sum_lanes(sums);
}

static void add_up_energies(ht_energies *w, int64_t groups, int64_t columns)
{
    w->total = sum_of(w->columns, columns);
    if (!w->groups)
        return;
    for (int64_t i = 0; i < groups; i += LANES)
        store(w->groups + i, sum_each((const f32v *)w->groups + i) + LEAST_SQUARE);
    w->margin_for_chance = margin_for_chance(w->columns, w->total, columns);
}

/* Of a row's squared error. */
static float limit_of_error(const ht_guarded_rows *x, const ht_energies *w, int64_t row)
{
    const float *noise = x->noise + row * x->groups;
    const float group = (float)x->group, slack = 1.4F; /* an energy may be a quarter too small */
    if (!w->groups)
        return sum_of(noise, x->groups) * group * ((w->total + LEAST_SQUARE) * group * slack);
    float margin = x->errors[row].margin;
    margin = margin > w->margin_for_chance ? margin : w->margin_for_chance;
    return dot(noise, w->groups, x->groups) *
           (x->is_probed ? margin : slack * group * (float)x->groups);
}

/* The most that the scale multiplies a squared error by. The guard knows only the total over its
 * columns, any of which may hold it all. */
static double error_gain(const ht_addends *addends, int64_t columns)
{
    const float *scale = addends->terms.scale;
    if (!scale)
        return 1;
    f32v top = {0};
    for (int64_t at = 0; at < columns; at += LANES)
        top = max(top, absolute(load_first(scale + at, ht_min(columns - at, LANES))));
    double largest = max_lanes(top);
    return largest * largest;
}

static bool is_doubtful(const ht_guarded_rows *x, const ht_guarded_block *b, int64_t row,
                        double gain)
{
    /* The limit may have vanished in f32 before a large scale reaches it. */
    float error = (float)((limit_of_error(x, b->w, row) + LEAST_SQUARE) * gain);
    float allowed = row_energy(b->sums, &b->addends, row * HT_GUARDED_COLUMNS, b->columns) *
                    x->bound * x->bound;
    return x->errors[row].has_any && !(error + LEAST_SQUARE < allowed && allowed < FLT_MAX);
}

static int64_t keep_doubtful(int64_t *rows, int64_t count, const ht_guarded_rows *x,
                             const ht_guarded_block *block)
{
    int64_t kept = 0;
    double gain = error_gain(&block->addends, block->columns);
    for (int64_t i = 0; i < count; i++)
        if (is_doubtful(x, block, rows[i], gain))
            rows[kept++] = rows[i];
    return kept;
}

const ht_slice_guard_kernels HT_HERE(ht_slice_guard_kernels) = {.make_probes = make_probes,
                                                                .measure = measure,
                                                                .add_up_energies = add_up_energies,
                                                                .keep_doubtful = keep_doubtful};
