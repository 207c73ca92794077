#include "matmul/kernels/slices.h"

#include "formats/kernels/strips.h"

#include <float.h>
#include <math.h>

enum {
    LARGEST_FACTOR = 1 << 14, /* which is an int16, and keeps short sums within int32 */
    STRETCH = 64              /* elements: whole vectors of bytes, and a word of bits */
};

INLINE void list_outliers(ht_sliced_part *to, const ht_slicing *how, const float *x, int first,
                          uint64_t chosen, int64_t row)
{
    for (; chosen; chosen &= chosen - 1) {
        int column = first + __builtin_ctzll(chosen);
        to->outliers[to->outlier_count++] =
            (ht_outlier){x[column], (uint16_t)row, (uint16_t)place_of_code(column, how->is_dealt)};
    }
}

/* A bit for each element of a stretch that is larger than the limit. */
INLINE uint64_t find_larger(const float *x, float limit)
{
    uint64_t bits = 0;
    UNROLLED_FOR (i, STRETCH / LANES)
        bits |= (uint64_t)lane_bits(less(splat(limit), absolute(load(x + i * LANES)))) << i * LANES;
    return bits;
}

INLINE float sum_of_sizes(const float *x, int end)
{
    f32v sizes[4] = {0};
    for (int at = 0; at < end; at += 4 * LANES)
        UNROLLED_FOR (i, 4)
            sizes[i] += absolute(load(x + at + i * LANES));
    return sum_lanes((sizes[0] + sizes[1]) + (sizes[2] + sizes[3]));
}

/* A part that slices cannot hold gets a NaN, which marks the row's sums for redoing. */
INLINE void mark_unfit(ht_sliced_part *to, int64_t row)
{
    to->outliers[to->outlier_count++] = (ht_outlier){NAN, (uint16_t)row, 0};
}

INLINE void take_outliers(ht_sliced_part *to, const ht_slicing *how, float *x, int count,
                          float total, int64_t row)
{
    if (!(total < 0x1p126F)) {
        memset(x, 0, HT_PART * sizeof *x);
        mark_unfit(to, row);
        return;
    }
    float limit = total / (float)count * how->outlier_ratio + FLT_MIN;
    for (int at = 0; at < count; at += STRETCH) {
        list_outliers(to, how, x, at, find_larger(x + at, limit), row);
        UNROLLED_FOR (i, STRETCH / LANES) {
            f32v values = load(x + at + i * LANES);
            store(x + at + i * LANES,
                  blend(less(splat(limit), absolute(values)), splat(0), values));
        }
    }
}

INLINE void find_tops_as(float *tops, const ht_slicing *how, const float *x, int end,
                         bool limits_pairs)
{
    for (int at = 0; at < end; tops++) {
        f32v top = {0};
        for (int stop = (int)ht_min(at + how->group, end); at < stop; at += HT_FINEST_GROUP)
            UNROLLED_FOR (i, HT_FINEST_GROUP / LANES) {
                f32v values = load(x + at + i * LANES);
                top = max(top, absolute(values));
                if (limits_pairs)
                    top = max(top, absolute(values + (f32v)((u64v)values >> 32)));
            }
        *tops = max_lanes(top);
    }
}

/* For each group. */
typedef struct {
    float tops[HT_PART_GROUPS], factors[HT_PART_GROUPS], steps[HT_PART_GROUPS],
        inverses[HT_PART_GROUPS];
} group_steps;

INLINE void find_tops(group_steps *to, const ht_slicing *how, const float *x, int end)
{
    memset(to->tops, 0, sizeof to->tops);
    if (how->limits_pairs)
        find_tops_as(to->tops, how, x, end, true);
    else
        find_tops_as(to->tops, how, x, end, false);
}

/* Returns the slice's own step. Powers of two leave exact remainders. */
INLINE float choose_steps(group_steps *to, const ht_slicing *how)
{
    f32v least[HT_PART_GROUPS / LANES], largest = splat(FLT_MIN * LARGEST_FACTOR);
    UNROLLED_FOR (i, HT_PART_GROUPS / LANES) {
        f32v top = load(to->tops + i * LANES);
        least[i] = how->slices ? top / (float)how->largest
                               : (f32v)((u32v)(top * 0x1.02p-6F) & INFINITY_BITS);
        largest = max(largest, least[i]);
    }
    float step = max_lanes(largest) * (1.0F / LARGEST_FACTOR);
    UNROLLED_FOR (i, HT_PART_GROUPS / LANES) {
        f32v factors = max(-round_down(-least[i] / step), splat(1));
        store(to->factors + i * LANES, factors);
        store(to->steps + i * LANES, factors * step);
        store(to->inverses + i * LANES, 1 / (factors * step));
    }
    return step;
}

INLINE u64v swap_bits(u64v x, uint64_t low_ones, int distance)
{
    u64v differing = (x ^ x >> distance) & low_ones;
    return x ^ differing ^ differing << distance;
}

INLINE u32v deal_bytes(u32v bytes)
{
    return (u32v)swap_bits(swap_bits((u64v)bytes, 0x0000FF000000FF00, 8), 0x00000000FFFF0000, 16);
}

/* Leaves the remainders in x. */
static void round_codes(ht_int8_slice *slice, const group_steps *by, const ht_slicing *how,
                        float *x, int end)
{
    int shift = __builtin_ctz((unsigned)how->group);
    for (int at = 0; at < end; at += 4 * LANES) {
        u32v codes[4];
        UNROLLED_FOR (i, 4) {
            int first = at + i * LANES, group = first >> shift;
            f32v values = load(x + first);
            f32v shifted = fmadd(values, splat(by->inverses[group]), splat(0x1.8p23F));
            codes[i] = (u32v)shifted & 0xFF;
            store(x + first, fmadd(0x1.8p23F - shifted, splat(by->steps[group]), values));
        }
        u32v bytes = narrow_to_u8(codes);
        store(slice->words + at / 4, (f32v)(how->is_dealt ? deal_bytes(bytes) : bytes));
    }
}

/* Of each group's words. It overwrites them. */
INLINE void sum_groups(f32v *words, int group, int vectors)
{
    for (int summed = 4; summed < group; summed *= 2) {
        words[vectors] = splat(0);
        vectors = (vectors + 1) / 2;
        for (int i = 0; i < vectors; i++)
            words[i] = add_neighbours(words[2 * i], words[2 * i + 1]);
    }
}

static void sum_codes(ht_int8_slice *slice, const float *factors, const ht_slicing *how, int end)
{
    f32v halves[2][PART_WORDS / LANES + 1];
    int vectors = end / (4 * LANES);
    for (int i = 0; i < vectors; i++) {
        u16v bytes = (u16v)load(slice->words + i * LANES);
        u32v pairs = (u32v)(((i16v)(bytes << 8) >> 8) + ((i16v)bytes >> 8));
        halves[0][i] = to_float((i32v)(pairs << 16) >> 16);
        halves[1][i] = to_float((i32v)pairs >> 16);
    }
    UNROLLED_FOR (half, 2)
        sum_groups(halves[half], how->group, vectors);
    int groups = ((end - 1) >> __builtin_ctz((unsigned)how->group)) + 1;
    for (int first = 0; first < groups; first += LANES) {
        f32v low = halves[0][first / LANES], high = halves[1][first / LANES];
        f32v factor = load(factors + first), less_sum = -(low + high) * factor;
        u32v start = (u32v)round_to_int(low * (float)-how->centre);
        u32v rest = (u32v)round_to_int(high * (float)-how->centre), bits = (u32v)factor;
        start = how->has_short_sums ? (start & 0xFFFF) | rest << 16 : start + rest;
        if (how->has_short_sums)
            bits = (u32v)round_to_int(factor) * 0x00010001;
        store(slice->starts + first, (f32v)start);
        store(slice->factors + first, (f32v)bits);
        store(slice->less_sums + first, less_sum);
    }
}

/* Biases the words, and takes their own terms from the starts. */
static void cross_slice(ht_int8_slice *slice, const ht_slicing *how, int end)
{
    const int rise = how->largest, fall = 128 - how->largest, vectors = end / (4 * LANES);
    const u64v bias = (u64v)splat_bits((uint32_t)rise * 0x01010101) >> 32 |
                      (u64v)splat_bits((uint8_t)-fall * 0x01010101U) << 32;
    f32v terms[PART_WORDS / LANES + 1];
    for (int i = 0; i < vectors; i++) {
        u32v words = (u32v)((u8v)load(slice->words + i * LANES) + (u8v)bias);
        store(slice->words + i * LANES, (f32v)words);
        terms[i] = to_float(dot_u8(splat_int(2 * rise * fall), words, (u32v)((u64v)words >> 32)));
    }
    sum_groups(terms, how->group, vectors);
    for (int i = 0; i * how->group < end; i += LANES)
        store(slice->crossed_starts + i,
              (f32v)((u32v)load(slice->starts + i) - (u32v)round_to_int(terms[i / LANES])));
}

/* One more for each row, from `first` on and `pitch` apart. Each step waits long for the one
 * before, so all the rows take it together. */
static void add_slices(ht_sliced_part *to, const ht_slicing *how, const ht_some_of_x *x, int end,
                       int64_t first, int pitch)
{
    ht_int8_slice *slices = to->slices + first;
    group_steps by[HT_READ_ROWS];
    for (int r = 0; r < x->rows; r++)
        find_tops(&by[r], how, x->values[r], end);
    for (int r = 0; r < x->rows; r++) {
        slices[r * pitch].row = x->first_row + r;
        slices[r * pitch].step = choose_steps(&by[r], how);
    }
    for (int r = 0; r < x->rows; r++)
        round_codes(&slices[r * pitch], &by[r], how, x->values[r], end);
    for (int r = 0; r < x->rows; r++)
        sum_codes(&slices[r * pitch], by[r].factors, how, end);
    for (int r = 0; SPARE_ADDERS && how->is_crossed && r < x->rows; r++)
        if (first + r * pitch >= how->first_slices)
            cross_slice(&slices[r * pitch], how, end);
    to->slice_count += x->rows;
}

/* Unless there are too many. */
static bool take_leftovers(ht_sliced_part *to, const ht_slicing *how, const float *x, int end,
                           int64_t row)
{
    uint64_t bits[HT_PART / STRETCH];
    int count = 0;
    for (int i = 0; i < end / STRETCH; i++) {
        bits[i] = find_larger(x + i * STRETCH, 0);
        count += __builtin_popcountll(bits[i]);
    }
    for (int i = 0; count <= HT_MOST_LEFTOVERS && i < end / STRETCH; i++)
        list_outliers(to, how, x, i * STRETCH, bits[i], row);
    return count <= HT_MOST_LEFTOVERS;
}

static void slice_exactly(ht_sliced_part *to, const ht_slicing *how, const ht_some_of_x *one,
                          int end)
{
    for (int made = 0; made < HT_MOST_SLICES; made++) {
        add_slices(to, how, one, end, to->slice_count, 1);
        if (take_leftovers(to, how, one->values[0], end, one->first_row))
            return;
    }
    mark_unfit(to, one->first_row);
}

static void add_rows(ht_sliced_part *to, const ht_slicing *how, const ht_some_of_x *x)
{
    const int end = (int)ht_round_up(x->columns, STRETCH);
    float totals[HT_READ_ROWS];
    for (int r = 0; r < x->rows; r++) {
        for (int at = x->columns; at < end; at++)
            x->values[r][at] = 0;
        totals[r] = sum_of_sizes(x->values[r], end);
    }
    for (int r = 0; r < x->rows; r++) {
        take_outliers(to, how, x->values[r], x->columns, totals[r], x->first_row + r);
        if (how->slices == 0)
            slice_exactly(to, how, &(ht_some_of_x){x->values + r, x->first_row + r, 1, x->columns},
                          end);
    }
    const int64_t first = to->slice_count;
    for (int n = 0; n < how->slices; n++)
        add_slices(to, how, x, end, first + n, how->slices);
}

const ht_slice_kernels HT_HERE(ht_slice_kernels) = {.add_rows = add_rows};
