/* Holds each primitive of simd.h to its plain definition, so that it means the same in hardware, in
 * the model and on every processor. */
#include "primitives.h"

#include "core/float_mode.h"

#define round_down round_lanes_down /* formats.h has one too */
#include "simd/simd.h"
#include "vector/lanes.h"

typedef union {
    f32v f;
    i32v i;
    u32v u;
    i16v i16;
    u16v u16;
    u8v u8;
} vector;

/* Checks `condition` for each `i` below `count`. */
#define HOLDS(count, condition)                                                                    \
    for (int i = 0; i < (count); i++)                                                              \
        if (!(condition))                                                                          \
    fail_case("at element %d, this is false: %s", i, #condition)

static const uint32_t edges[] = {
    0,          1,          0x007FFFFF, 0x00800000, 0x33000000, 0x33000001, 0x387FE000, 0x38800000,
    0x3EFFFFFF, 0x3F000000, 0x3F800000, 0x3FC00000, 0x40200000, 0x477FEFFF, 0x477FF000, 0x4A7FFFFF,
    0x4B000001, 0x4EFFFFFF, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0x00008000};

/* A mix of special values, ties, ordinary numbers and random bits. */
static vector draw(void)
{
    vector x = {0};
    for (int i = 0; i < LANES; i++) {
        uint32_t bits = (uint32_t)random_bits(), sign = bits & SIGN_BIT;
        uint32_t ordinary = (bits & 0x807FFFFF) | (uint32_t)random_between(100, 160) << 23;
        x.u[i] = (uint32_t)PICK(bits, sign | edges[bits % COUNT_OF(edges)], ordinary,
                                ordinary & UINT32_MAX << random_between(11, 22));
    }
    return x;
}

/* Whole numbers, whose sums are exact in any order. */
static vector draw_whole(void)
{
    vector x = {0};
    for (int i = 0; i < LANES; i++)
        x.f[i] = (float)random_between(-100000, 100000);
    return x;
}

static bool same(float a, float b)
{
    return (isnan(a) && isnan(b)) || memcmp(&a, &b, sizeof a) == 0;
}

static void arithmetic(void)
{
    vector a = draw(), b = draw(), c = draw();
    f32v sum = fmadd(a.f, b.f, c.f), root = square_root(a.f), whole = round_down(a.f);
    i32v nearest = round_to_int(a.f);
    HOLDS(LANES,
          same(sum[i], fmaf(a.f[i], b.f[i], c.f[i])) || same(sum[i], a.f[i] * b.f[i] + c.f[i]));
    HOLDS(LANES, same(fmadd_word(a.u[0], b.f, c.f)[i], fmadd(splat(a.f[0]), b.f, c.f)[i]));
    HOLDS(LANES, same(root[i], sqrtf(a.f[i])));
    HOLDS(LANES, !(fabsf(a.f[i]) < 0x1p31F) || nearest[i] == llrintf(a.f[i]));
    HOLDS(LANES, fabsf(a.f[i]) >= 0x1p22F || same(whole[i] + 0.0F, floorf(a.f[i]) + 0.0F));
}

static void extremes(void)
{
    vector a = draw(), b = draw();
    vector low = {min(a.f, b.f)}, high = {max(a.f, b.f)};
    i32v low_int = min_int(a.i, b.i), high_int = max_int(a.i, b.i);
    HOLDS(LANES, low.u[i] == (a.f[i] < b.f[i] ? a : b).u[i]);
    HOLDS(LANES, high.u[i] == (a.f[i] > b.f[i] ? a : b).u[i]);
    HOLDS(LANES, low_int[i] == (a.i[i] < b.i[i] ? a : b).i[i]);
    HOLDS(LANES, high_int[i] == (a.i[i] > b.i[i] ? a : b).i[i]);
}

static void exponents(void)
{
    vector x = draw(), p = {0};
    for (int i = 0; i < LANES; i++) {
        x.f[i] = x.f[i] >= 128 ? (float)random_uniform(-140, 127.9) : x.f[i];
        p.f[i] = (float)random_uniform(1, 1.999);
    }
    f32v rest = fraction(x.f), scaled = times_exp2_floor(p.f, x.f);
    HOLDS(LANES, isnan(x.f[i]) ? isnan(rest[i]) : rest[i] >= 0 && rest[i] <= 1);
    HOLDS(LANES, !(x.f[i] >= -127) || fabs(rest[i] - (x.f[i] - floor((double)x.f[i]))) <= 0x1p-24);
    HOLDS(LANES, isnan(x.f[i]) || (x.f[i] < -126 && scaled[i] == 0) ||
                     scaled[i] == (float)(p.f[i] * exp2(floor((double)x.f[i]))));
}

static void across_lanes(void)
{
    vector a = draw_whole(), b = draw_whole();
    float sum = 0, top = -INFINITY;
    for (int i = 0; i < LANES; i++) {
        sum += a.f[i];
        top = fmaxf(top, a.f[i]);
    }
    assert_true(sum_lanes(a.f) == sum);
    assert_true(max_lanes(a.f) == top);
    f32v sums = add_neighbours(a.f, b.f);
    HOLDS(LANES / 2, sums[i] == a.f[2 * i] + a.f[2 * i + 1]);
    HOLDS(LANES / 2, sums[i + LANES / 2] == b.f[2 * i] + b.f[2 * i + 1]);
    i32v order = draw().i & (LANES - 1);
    f32v picked = permute(a.f, order);
    HOLDS(LANES, picked[i] == a.f[order[i]]);
    u32v second = second_half(a.u);
    HOLDS(LANES / 2, second[i] == a.u[i + LANES / 2]);
}

/* The order of fold_lanes' sums is its own until the last round. */
static void lane_folding(void)
{
    f32v vectors[LANES];
    float sums[LANES] = {0};
    for (int i = 0; i < LANES; i++) {
        vectors[i] = draw_whole().f;
        for (int lane = 0; lane < LANES; lane++)
            sums[i] += vectors[i][lane];
    }
    f32v all = sum_each(vectors);
    HOLDS(LANES, all[i] == sums[i]);
    int count = case_index % LANES + 1;
    f32v some = sum_each_of(vectors, count);
    HOLDS(count, some[i] == sums[i]);
}

static void transposition(void)
{
    vector rows[LANES];
    f32v columns[LANES];
    for (int i = 0; i < LANES; i++)
        columns[i] = (rows[i] = draw()).f;
    transpose(columns);
    HOLDS(LANES * LANES, ((u32v)columns[i / LANES])[i % LANES] == rows[i % LANES].u[i / LANES]);
}

/* All ones in the lanes that a mask holds. */
static i32v lanes_of(lanemask mask)
{
    return blend_int(mask, splat_int(-1), splat_int(0));
}

static void masks(void)
{
    vector a = draw(), b = draw();
    b.u[case_index % LANES] = a.u[case_index % LANES] ^ (one_in(2) ? SIGN_BIT : 0);
    HOLDS(LANES, lanes_of(less(a.f, b.f))[i] == -(a.f[i] < b.f[i]));
    HOLDS(LANES, lanes_of(equal(a.f, b.f))[i] == -(a.f[i] == b.f[i]));
    HOLDS(LANES, lanes_of(less_int(a.i, b.i))[i] == -(a.i[i] < b.i[i]));
    HOLDS(LANES, lanes_of(is_nan(a.f))[i] == (isnan(a.f[i]) ? -1 : 0));
    HOLDS(LANES, lanes_of(is_finite(a.f))[i] == (isfinite(a.f[i]) ? -1 : 0));

    int count = case_index % (LANES + 2);
    vector mixed = {blend(first_lanes(count), a.f, b.f)};
    HOLDS(LANES, mixed.u[i] == (i < count ? a : b).u[i]);
    assert_int_equal(any(equal(to_float(lane_numbers()), splat((float)count))), count < LANES);
    HOLDS(LANES, (lane_bits(less(a.f, b.f)) >> i & 1) == (a.f[i] < b.f[i]));
    assert_int_equal(lane_bits(first_lanes(count)), (1U << (count < LANES ? count : LANES)) - 1);

    vector other = {.u8 = a.u8 ^ (uint8_t)random_between(1, 255)};
    assert_false(any_byte_equal(a.u, other.u));
    other.u8[case_index % VECTOR_BYTES] = a.u8[case_index % VECTOR_BYTES];
    assert_true(any_byte_equal(a.u, other.u));
}

INLINE void check_moves(int count, bool rest_is_zero)
{
    vector bytes = draw();
    char *memory = guarded_memory((size_t)count, one_in(2));
    store_bytes(memory, bytes.u, (size_t)count);
    assert_memory_equal(memory, &bytes, (size_t)count);
    vector loaded = {.u = load_bytes(memory, (size_t)count)};
    HOLDS(rest_is_zero ? VECTOR_BYTES : count, loaded.u8[i] == (i < count ? bytes.u8[i] : 0));

    uint8_t around[3 * VECTOR_BYTES];
    memset(around, 0xA5, sizeof around);
    store_bytes(around + VECTOR_BYTES, bytes.u, (size_t)count);
    HOLDS(VECTOR_BYTES, around[i] == 0xA5 && around[VECTOR_BYTES + count + i] == 0xA5);
}

static void moves(void)
{
    check_moves(case_index % (VECTOR_BYTES + 1), true);
    check_moves((int)((unsigned)case_index % (VECTOR_BYTES / 2 + 1)), true); /* known to be short */
    check_moves(VECTOR_BYTES, true);
    check_moves(VECTOR_BYTES / 2, false);
    check_moves(VECTOR_BYTES / 4, false);
}

static void widening(void)
{
    vector a = draw();
    HOLDS(LANES, widen_u8(a.u)[i] == a.u8[i]);
    HOLDS(LANES, widen_i8(a.u)[i] == (int8_t)a.u8[i]);
    HOLDS(LANES, ((u32v)widen_bf16(a.u))[i] == (uint32_t)a.u16[i] << 16);
    HOLDS(LANES, ((u32v)load_bf16(&a))[i] == (uint32_t)a.u16[i] << 16);
    HOLDS(2 * LANES, (int16_t)even_i8_times_128(a.u8)[i] == (int8_t)a.u8[2 * i] * 128);
    HOLDS(2 * LANES, widen_half_i8(a.u)[i] == (int8_t)a.u8[i]);
    vector b = draw();
    HOLDS(4 * LANES, min_u8(a.u8, b.u8)[i] == (a.u8[i] < b.u8[i] ? a.u8[i] : b.u8[i]));
}

static void narrowing(void)
{
    u32v v[] = {draw().u, draw().u, draw().u, draw().u};
    u8v bytes = (u8v)narrow_to_u8((u32v[]){v[0] >> 24, v[1] >> 24, v[2] >> 24, v[3] >> 24});
    u8v signs = (u8v)narrow_signs((f32v[]){(f32v)v[0], (f32v)v[1], (f32v)v[2], (f32v)v[3]});
    u16v low = (u16v)narrow_to_u16((u32v[]){v[0] & 0xFFFF, v[1] & 0xFFFF});
    u16v high = (u16v)narrow_high_halves(v);
    HOLDS(4 * LANES, bytes[i] == v[i / LANES][i % LANES] >> 24);
    HOLDS(4 * LANES, signs[i] >> 7 == v[i / LANES][i % LANES] >> 31);
    HOLDS(2 * LANES, low[i] == (v[i / LANES][i % LANES] & 0xFFFF));
    HOLDS(2 * LANES, high[i] == v[i / LANES][i % LANES] >> 16);
    HOLDS(2 * LANES, ((u16v)pair_middles(v[0], v[1]))[i] == (uint16_t)(v[i % 2][i / 2] >> 8));
}

/* A NaN keeps its sign and the top of its payload, and becomes quiet. */
static uint32_t rounded_code(ht_dtype type, vector x, int lane)
{
    uint32_t bits = x.u[lane];
    if (!isnan(x.f[lane]))
        return encode(type, round_to(type, x.f[lane], HT_SATURATE_OFF));
    return type == HT_BF16 ? bits >> 16 | 0x40
                           : (bits >> 16 & 0x8000) | 0x7E00 | (bits >> 13 & 0x3FF);
}

static bool is_widened_f16(f32v wide, int lane, uint32_t code)
{
    if ((code & 0x7FFF) <= 0x7C00)
        return same(wide[lane], (float)decode(HT_F16, code));
    return ((u32v)wide)[lane] == ((code & 0x8000) << 16 | 0x7FC00000 | (code & 0x3FF) << 13);
}

/* Each code is tried among ordinary ones, as those may take a shorter way. */
static void every_f16_widens(void)
{
    for (int code = 0; code < 1 << 16; code++) {
        vector codes = {.u = splat_bits(0x3C00C123)};
        int place = code % 61 % (2 * LANES);
        codes.u16[place] = (uint16_t)code;
        f32v pair[2], loaded[2];
        widen_f16_pair(pair, codes.u);
        load_f16_pair(loaded, (const char *)&codes);
        f32v one = widen_f16(place < LANES ? codes.u : second_half(codes.u));
        if (!is_widened_f16(one, place % LANES, (uint32_t)code) ||
            memcmp(&one, &pair[place / LANES], sizeof one) != 0 ||
            memcmp(pair, loaded, sizeof pair) != 0)
            fail_case("code %#x, at element %d", (unsigned)code, place);
    }
}

static __attribute__((noinline)) void double_as_f16(vector *codes)
{
    f32v pair[2];
    load_f16_pair(pair, (const char *)codes);
    store_f16_pair((char *)codes, (f32v[]){pair[0] * 2, pair[1] * 2});
}

static void f16_subnormals_are_never_flushed(void)
{
    skip_where_qemu_flushes_f16();
    vector codes = {.u = splat_bits(0x81FF0001)};
    ht_float_mode mode = ht_swap_float_mode(HT_FLUSHING_MODE);
    double_as_f16(&codes);
    ht_set_float_mode(mode);
    HOLDS(LANES, codes.u[i] == 0x83FE0002);
}

static void rounding_to_16_bits(void)
{
    vector a = draw(), b = draw();
    u16v codes = (u16v)narrow_to_f16(a.f);
    HOLDS(LANES, codes[i] == rounded_code(HT_F16, a, i));
    store_f16_pair((char *)&codes, (f32v[]){a.f, b.f});
    HOLDS(2 * LANES, codes[i] == rounded_code(HT_F16, i < LANES ? a : b, i % LANES));
#ifdef HAS_BF16_NARROWING
    bool subnormal = false;
    for (int i = 0; i < LANES; i++)
        subnormal |= fpclassify(a.f[i]) == FP_SUBNORMAL || fpclassify(b.f[i]) == FP_SUBNORMAL;
    assert_int_equal(any_subnormal(a.f, b.f), subnormal);
    codes = (u16v)narrow_to_bf16(a.f, b.f);
    HOLDS(subnormal ? 0 : 2 * LANES,
          codes[i] == rounded_code(HT_BF16, i < LANES ? a : b, i % LANES));
#endif
}

static void nibble_lookup(void)
{
    uint8_t table[16];
    for (int i = 0; i < 16; i++)
        table[i] = (uint8_t)random_bits();
    u8v indices = draw().u8 & 15, found = look_up_nibbles(table, indices);
    HOLDS(VECTOR_BYTES, found[i] == table[indices[i]]);
}

static void int16_dots(void)
{
    vector sum = draw(), a = draw(), b = draw();
    a.u[case_index % LANES] = b.u[case_index % LANES] = 0x80008000;
    u32v got = (u32v)dot_i16(sum.i, a.u, b.u);
    HOLDS(LANES, got[i] == (uint32_t)((int64_t)sum.i[i] + a.i16[2 * i] * b.i16[2 * i] +
                                      a.i16[2 * i + 1] * b.i16[2 * i + 1]));
}

static int64_t pair_sum(vector a, vector b, int pair)
{
    int64_t sum =
        a.u8[2 * pair] * (int8_t)b.u8[2 * pair] + a.u8[2 * pair + 1] * (int8_t)b.u8[2 * pair + 1];
#ifdef HAS_PAIR_SUMS
    sum = sum < INT16_MIN ? INT16_MIN : sum > INT16_MAX ? INT16_MAX : sum;
#endif
    return sum;
}

static void byte_dots(void)
{
    vector sum = draw(), a = draw(), b = draw();
    u32v got = (u32v)dot_u8(sum.i, a.u, b.u);
    HOLDS(LANES,
          got[i] == (uint32_t)(sum.i[i] + pair_sum(a, b, 2 * i) + pair_sum(a, b, 2 * i + 1)));
}

#ifdef HAS_BF16_DOT
/* Either of its two sums may be an ulp out, and what is subnormal may count as zero. */
static bool is_bf16_dot(float got, double sum, uint32_t a, uint32_t b)
{
    if ((a & 0x7F80) == 0 || (a & 0x7F800000) == 0 || (b & 0x7F80) == 0 || (b & 0x7F800000) == 0)
        return true;
    double low = decode(HT_BF16, a & 0xFFFF) * decode(HT_BF16, b & 0xFFFF);
    double high = decode(HT_BF16, a >> 16) * decode(HT_BF16, b >> 16);
    double exact = sum + low + high, size = fabs(sum) + fabs(low) + fabs(high);
    if (isnan(exact))
        return isnan(got);
    return size > FLT_MAX || fabs(got - exact) <= 4 * F32_ROUNDOFF * size + 4 * FLT_MIN;
}

static void bf16_dots(void)
{
    vector sum = draw(), a = {.u = narrow_high_halves((u32v[]){draw().u, draw().u})};
    vector b = {.u = narrow_high_halves((u32v[]){draw().u, draw().u})};
    f32v got = dot_bf16(sum.f, a.u, b.u);
    HOLDS(LANES, is_bf16_dot(got[i], sum.f[i], a.u[i], b.u[i]));
    got = dot_bf16_word(sum.f, a.u[0], b.u);
    HOLDS(LANES, is_bf16_dot(got[i], sum.f[i], a.u[0], b.u[i]));

    /* Sums that an f32 holds are exact: here, 3 * 5 - 2 * 0.5 more. */
    sum = draw_whole();
    got = dot_bf16(sum.f, splat_bits(0x4040C000), splat_bits(0x40A03F00));
    HOLDS(LANES, got[i] == sum.f[i] + 14);
}
#endif

#ifdef HAS_BYTE_LOOKUP
static void byte_lookup(void)
{
    uint8_t table[128];
    for (int i = 0; i < 128; i++)
        table[i] = (uint8_t)random_bits();
    vector indices = draw();
    u8v found = look_up_bytes(table, indices.u8);
    HOLDS(VECTOR_BYTES, found[i] == table[indices.u8[i] & 0x7F]);
    indices.u8[case_index % VECTOR_BYTES] = 0x80;
    HOLDS(VECTOR_BYTES, absolute_i8(indices.u8)[i] == abs((int8_t)indices.u8[i]));

    vector both[] = {draw(), draw()};
    u32v bytes[2], halves[2];
    vector spaced = {.u = load_quarters((const char *)both, 37)};
    HOLDS(VECTOR_BYTES, spaced.u8[i] == ((const uint8_t *)both)[i / 16 * 37 + i % 16]);
    zip_quarters(bytes, both[0].u, both[1].u, 1);
    zip_quarters(halves, both[0].u, both[1].u, 2);
    for (int j = 0; j < 2; j++) {
        HOLDS(4 * LANES, ((u8v)bytes[j])[i] == both[i % 2].u8[i / 16 * 16 + 8 * j + i % 16 / 2]);
        HOLDS(2 * LANES, ((u16v)halves[j])[i] == both[i % 2].u16[i / 8 * 8 + 4 * j + i % 8 / 2]);
    }
}
#endif

static const test tests[] = {
    EACH(arithmetic, 1000),
    EACH(extremes, 500),
    EACH(exponents, 500),
    EACH(across_lanes, 100),
    EACH(lane_folding, 2 * LANES),
    EACH(transposition, 2),
    EACH(masks, 500),
    EACH(moves, 4 * (VECTOR_BYTES + 1)),
    EACH(widening, 50),
    EACH(narrowing, 50),
    ONCE(every_f16_widens),
    ONCE(f16_subnormals_are_never_flushed),
    EACH(rounding_to_16_bits, 5000),
    EACH(nibble_lookup, 50),
    EACH(int16_dots, 100),
    EACH(byte_dots, 100),
#ifdef HAS_BF16_DOT
    EACH(bf16_dots, 1000),
#endif
#ifdef HAS_BYTE_LOOKUP
    EACH(byte_lookup, 50),
#endif
};

const primitive_tests HT_DOT_HERE(primitive_tests) = {tests, COUNT_OF(tests)};
