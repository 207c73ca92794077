/* Stochastic rounding, through ht_cast. Other operations' tests hold them to the same bits. */
#include "support/support.h"

enum {
    DRAWS = 1 << 14
};

static ht_tensor draw_on(ht_context *context, ht_dtype type, const ht_tensor *x,
                         ht_rounding rounding)
{
    ht_tensor out = dense_result(type, shape_of(x));
    ht_cast_options options = ht_cast_defaults();
    options.rounding = rounding;
    MUST(ht_cast(context, &out, x, &options));
    return out;
}

static array draw(ht_dtype type, array values, ht_stream *stream)
{
    ht_tensor x = dense_input(HT_F32, values);
    ht_tensor out = draw_on(target, type, &x, (ht_rounding){.stochastic = stream});
    return values_of(&out);
}

static ht_dtype narrow_type(void)
{
    return HT_F16 + case_index % (VALUE_TYPES - 1);
}

/* Six standard deviations: a sound generator fails once in 500 million checks. */
static void assert_share(int64_t hits, int64_t trials, double chance)
{
    double mean = (double)trials * chance;
    if (fabs((double)hits - mean) > 6 * sqrt(mean * (1 - chance)))
        fail_case("%" PRId64 " of %" PRId64 " draws, where %g are expected", hits, trials, mean);
}

static void check_chance(ht_dtype type, double value, double far, double chance)
{
    note("%a to %s; ", value, ht_dtype_name(type));
    array got = draw(type, filled(SHAPE(DRAWS), value), &(ht_stream){.seed = random_bits()});
    int64_t hits = 0;
    for (int64_t i = 0; i < DRAWS; i++)
        hits += got.at[i] == far;
    assert_share(hits, DRAWS, chance);
}

static void known_chances(void)
{
    for (int sign = -1; sign <= 1; sign += 2) {
        check_chance(HT_E4M3FN, sign * 1.03125, sign * 1.125, 0.25);
        check_chance(HT_E4M3FN, sign * 0x1p-11, sign * 0x1p-9, 0.25);
    }
}

static void the_chance_is_the_fractional_distance(void)
{
    ht_dtype type = narrow_type();
    int64_t codes = encode(type, largest_value(type));
    double near = decode(type, (uint32_t)PICK(0, 1, codes - 1, random_between(0, codes - 1)));
    double step = spacing(type, near), sign = PICK_REAL(-1, 1);
    double chance = (double)random_between(2, 126) / 128;
    check_chance(type, sign * (near + chance * step), sign * (near + step), chance);
}

/* With fewer than 16 bits, a chance of 2^-16 would be none or at least doubled. */
static void sixteen_random_bits(void)
{
    enum {
        COUNT = 1 << 23
    };
    /* f16 has 13 bits below an f32's last, so only its subnormals can show this. */
    ht_dtype type = narrow_type();
    float value = (float)(spacing(type, 0) * 0x1p-16);
    ht_tensor x = ht_view1(&value, HT_F32, COUNT / 64);
    x.strides[0] = 0;
    ht_tensor out = dense_result(type, shape_of(&x));
    ht_cast_options options = ht_cast_defaults();
    options.rounding.stochastic = &(ht_stream){.seed = random_bits()};
    int64_t hits = 0;
    for (int call = 0; call < 64; call++) {
        MUST(ht_cast(target, &out, &x, &options));
        const uint64_t *words = out.data;
        for (int i = 0; i < COUNT / 64 * type_bytes(type) / 8; i++)
            hits += words[i] ? __builtin_popcountll(words[i]) : 0;
    }
    assert_share(hits, COUNT, 0x1p-16);
}

static ht_tensor random_f32_patterns(ht_dtype type, int64_t count)
{
    ht_tensor x = dense_result(HT_F32, SHAPE(count));
    double low = log2(spacing(type, 0)) - 4, high = fmin(log2(largest_value(type)) + 1, 127.999);
    float *values = x.data;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)random_bits();
        if (one_in(8))
            bits = (uint32_t)PICK(0, 0x80000000, 0x7F800000, 0xFF800000, 0x7F800100, 0x7FFFFFFF);
        memcpy(&values[i], &bits, sizeof bits);
        if (one_in(2))
            values[i] = (float)(exp2(random_uniform(low, high)) * PICK_REAL(-1, 1));
        if (one_in(8))
            values[i] = (float)round_to(type, values[i], HT_SATURATE_ON);
    }
    return x;
}

static void results_are_neighbours_and_the_same_on_every_target(void)
{
    ht_dtype type = narrow_type();
    ht_saturate saturate = case_index / (VALUE_TYPES - 1);
    ht_tensor x = random_f32_patterns(type, 5003);
    ht_stream stream = {random_bits(), random_bits()}, copy = stream;
    ht_tensor out = draw_on(target, type, &x, (ht_rounding){&stream, saturate});
    ht_tensor same = draw_on(baseline, type, &x, (ht_rounding){&copy, saturate});
    assert_same_bits(&out, &same);

    array values = values_of(&x), got = values_of(&out);
    for (int64_t i = 0; i < got.count; i++) {
        uint32_t code = encode(type, got.at[i]);
        if (code != encode(type, round_to(type, round_down(type, values.at[i]), saturate)) &&
            code != encode(type, round_to(type, round_up(type, values.at[i]), saturate)))
            fail_case("%a to %s with saturate %d gave %a", values.at[i], ht_dtype_name(type),
                      saturate, got.at[i]);
    }
}

static void splitting_a_call_changes_nothing(void)
{
    int64_t count = random_size(3000);
    ht_tensor x = dense_input(HT_F32, normal_array(SHAPE(count), 1));
    ht_stream start = {random_bits(),
                       (uint64_t)(PICK(0, 1LL << 32, 1LL << 40) - PICK(0, count / 2))};
    ht_stream once = start, in_parts = start;
    ht_tensor whole = draw_on(target, narrow_type(), &x, (ht_rounding){.stochastic = &once});
    assert_int_equal(once.seed, start.seed);
    assert_int_equal(once.offset, start.offset + (uint64_t)count);

    for (int64_t begin = 0, end; begin < count; begin = end) {
        end = random_between(begin, count);
        ht_tensor part = ht_slice(x, 0, begin, end), expected = ht_slice(whole, 0, begin, end);
        ht_tensor out = draw_on(target, whole.dtype, &part, (ht_rounding){.stochastic = &in_parts});
        assert_same_bits(&out, &expected);
    }
    assert_int_equal(in_parts.offset, once.offset);
}

static array coin_flips(ht_stream *stream)
{
    return draw(HT_E4M3FN, filled(SHAPE(DRAWS), 1.0625), stream);
}

static void assert_unrelated(array a, array b, int64_t first_shift)
{
    for (int64_t shift = first_shift; shift <= 70; shift++) {
        int64_t ahead = 0, behind = 0;
        for (int64_t i = 0; i < DRAWS - shift; i++) {
            ahead += a.at[i] == b.at[i + shift];
            behind += a.at[i + shift] == b.at[i];
        }
        assert_share(ahead, DRAWS - shift, 0.5);
        assert_share(behind, DRAWS - shift, 0.5);
    }
}

static void noise_is_never_reused(void)
{
    uint64_t seed = case_index == 0 ? 0 : random_bits();
    ht_stream stream = {.seed = seed};
    array first = coin_flips(&stream);
    assert_unrelated(first, first, 1);
    assert_unrelated(first, coin_flips(&stream), 0);
    assert_unrelated(first, coin_flips(&(ht_stream){.seed = seed + 1}), 0);
    assert_unrelated(first, coin_flips(&(ht_stream){.seed = seed + (1ULL << 32)}), 0);
    assert_unrelated(first, coin_flips(&(ht_stream){.seed = seed, .offset = 1ULL << 32}), 0);
}

/* A loop over a tensor gives each element the bits that lie one tensor's size apart. */
static void an_element_gets_fresh_bits_at_every_step(void)
{
    int64_t size = PICK(768, 1 << random_between(7, 20), 3 << random_between(6, 18));
    note("size %" PRId64, size);
    uint64_t seed = random_bits(), offset = random_bits();
    array now = coin_flips(&(ht_stream){seed, offset});
    array next = coin_flips(&(ht_stream){seed, offset + (uint64_t)size});
    int64_t same = 0;
    for (int64_t i = 0; i < DRAWS; i++)
        same += now.at[i] == next.at[i];
    assert_share(same, DRAWS, 0.5);
}

/* Users replay seeds. These digests were recorded from version 0.1.0, and must never change. */
static void the_bits_are_those_of_every_release(void)
{
    const uint64_t digests[] = {0xEE2E4049F6A3A718, 0xC80CFFC28F9D0215, 0x5936F6F062C31DB5,
                                0x97B374ED0578AB7D, 0x006534D7B2CB2029, 0x7A89CF0FCCCEAEF9};
    array values = zeros(SHAPE(4099));
    for (int64_t i = 0; i < values.count; i++)
        values.at[i] = ldexp((double)(i * 7919 % 1000003 - 500001), (int)(i % 24) - 36);
    ht_tensor x = dense_input(HT_F32, values);
    ht_stream stream = {.seed = 20240229, .offset = (1ULL << 32) - 2000};
    ht_tensor out = draw_on(target, narrow_type(), &x, (ht_rounding){.stochastic = &stream});
    uint64_t digest = 0;
    for (int64_t i = 0; i < values.count * type_bytes(out.dtype); i++)
        digest = (digest ^ ((const uint8_t *)out.data)[i]) * 0x100000001B3;
    assert_int_equal(digest, digests[case_index]);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        ONCE(known_chances),
        RANDOM(the_chance_is_the_fractional_distance, 60),
        RANDOM(sixteen_random_bits, VALUE_TYPES - 1),
        EACH(results_are_neighbours_and_the_same_on_every_target, 3 * (VALUE_TYPES - 1)),
        RANDOM(splitting_a_call_changes_nothing, 60),
        RANDOM(noise_is_never_reused, 2),
        RANDOM(an_element_gets_fresh_bits_at_every_step, 40),
        EACH(the_bits_are_those_of_every_release, VALUE_TYPES - 1),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
