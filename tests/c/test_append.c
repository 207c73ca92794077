/* ht_append_kv writes the bits of ht_cast or ht_quantize in the new tokens' slots, and no others.
 */
#include "support/caches.h"
#include "support/support.h"

typedef struct append_call {
    placement tokens, keys;
    int parts; /* keys, and then values */
    cache caches[2];
    ht_tensor fresh[2]; /* [entries, heads, rows, channels] */
    ht_append_options options;
} append_call;

static append_call random_step(token_layout layout, int64_t most_tokens)
{
    array counts = zeros(SHAPE(random_between(1, 5))), lengths = zeros(counts.shape);
    bool padded = one_in(3);
    for (int64_t i = 0; i < counts.count; i++) {
        counts.at[i] = padded && i > 0
                           ? counts.at[0]
                           : (double)PICK(0, 1, 1, random_size(most_tokens), most_tokens);
        lengths.at[i] = counts.at[i] + (double)PICK(0, random_size(70));
    }
    append_call a = {.options = ht_append_defaults()};
    a.tokens = place_tokens(padded ? PADDED : PACKED, counts, 0, 0);
    a.keys =
        place_tokens(layout, lengths, PICK(1, 3, 16, 16, 64, one_in(3) ? 1000 : 5), SPARE_ROOM);
    a.options.q_starts = list_if(&a.tokens, PACKED);
    a.options.kv_starts = list_if(&a.keys, PACKED);
    a.options.pages = list_if(&a.keys, PAGED);
    a.options.kv_lengths = a.keys.kv_lengths;
    a.options.rounding = random_rounding();
    return a;
}

static void add_part(append_call *a, cache_format format, int64_t heads, int64_t channels)
{
    format.order = one_in(4) ? ANY_STRIDES : format.order;
    cache *c = &a->caches[a->parts];
    *c = new_cache("cache", format, token_shape(&a->keys, heads, channels));
    if (a->options.given_scales)
        fill_cache(c, &a->keys);
    if (format.type == HT_I8 && a->options.rounding.saturate == HT_SATURATE_OFF)
        a->options.rounding.saturate = HT_SATURATE_AUTO;

    array values =
        normal_array(token_shape(&a->tokens, heads, channels), PICK_REAL(1, 1, 20, 1e-3));
    bool may_be_odd = format.type != HT_I8 || !a->options.given_scales;
    if (may_be_odd && values.count > 0 && one_in(3))
        values.at[random_between(0, values.count - 1)] = PICK_REAL(NAN, INFINITY, -1e30);
    a->fresh[a->parts++] = random_input("tokens", random_type(), values);
}

static void add_parts(append_call *a, cache_format (*draw_format)(void))
{
    int64_t heads = PICK(1, 2, 3, one_in(3) ? 35 : 4), most = a->keys.rows > 100 ? 40 : 140;
    for (int i = one_in(5); i < 2; i++)
        add_part(a, draw_format(), heads,
                 heads > 4 ? random_size(20) : PICK(32, random_size(most), most));
}

/* Between the new tokens' slots in a cache, and those in a tensor that is laid out as they are. */
static void copy_new_tokens(const append_call *a, const ht_tensor *in_cache, const ht_tensor *apart,
                            bool into_cache)
{
    for (int64_t i = 0; i < a->keys.lengths.count; i++) {
        int64_t count = length_of(&a->tokens, i), first = length_of(&a->keys, i) - count;
        for (int64_t token = 0; token < count; token++) {
            slot own = slot_of(&a->tokens, i, token), cached = slot_of(&a->keys, i, first + token);
            if (into_cache)
                copy_token(in_cache, cached, apart, own);
            else
                copy_token(apart, own, in_cache, cached);
        }
    }
}

static void append_by_hand(const append_call *a, int part, ht_rounding rounding)
{
    const cache *c = &a->caches[part];
    cache_format format = c->format;
    format.kind = format.kind > PER_BLOCK ? PER_TOKEN : format.kind;
    cache apart = new_cache("expected", format, shape_of(&a->fresh[part]));
    ht_tensor out = cache_tensor(&apart);
    if (format.kind == NO_SCALES) {
        ht_cast_options options = ht_cast_defaults();
        options.rounding = rounding;
        MUST(ht_cast(baseline, &out, &a->fresh[part], &options));
    } else {
        ht_quantize_options options = ht_quantize_defaults();
        options.rounding = rounding;
        options.given_scales = a->options.given_scales;
        copy_new_tokens(a, &c->scales, &apart.scales, false);
        MUST(ht_quantize(baseline, &out, &a->fresh[part], &options));
        copy_new_tokens(a, &c->scales, &apart.scales, true);
    }
    copy_new_tokens(a, &c->codes, &apart.codes, true);
}

static ht_status append_on(ht_context *context, const append_call *a)
{
    ht_tensor caches[2], fresh[2];
    for (int i = 0; i < a->parts; i++) {
        caches[i] = as_passed(&a->keys, cache_tensor(&a->caches[i]));
        fresh[i] = as_passed(&a->tokens, a->fresh[i]);
    }
    bool has_v = a->parts == 2;
    return ht_append_kv(context, &caches[0], has_v ? &caches[1] : NULL, &fresh[0],
                        has_v ? &fresh[1] : NULL, &a->options);
}

static void check_append(const append_call *a)
{
    const ht_tensor *written[5] = {NULL}, **next = written;
    ht_stream *stream = a->options.rounding.stochastic, copy = stream ? *stream : (ht_stream){0};
    remember_memory();
    for (int i = 0; i < a->parts; i++) {
        append_by_hand(a, i, (ht_rounding){stream ? &copy : NULL, a->options.rounding.saturate});
        *next++ = &a->caches[i].codes;
        if (a->caches[i].format.kind != NO_SCALES)
            *next++ = &a->caches[i].scales;
    }
    const char *expected[4] = {NULL};
    for (int i = 0; written[i]; i++)
        expected[i] = bytes_of(written[i]);
    restore_memory();

    ht_context *context = context_with_threads((int)PICK(1, 2, 5));
    ht_status status = append_on(context, a);
    ht_context_destroy(context);
    MUST(status);
    assert_wrote_only(written);
    for (int i = 0; written[i]; i++)
        assert_has_bytes(written[i], expected[i]);
    if (stream)
        assert_int_equal(stream->offset, copy.offset);
}

static cache_format plain_format(void)
{
    return (cache_format){.type = random_type()};
}

static cache_format format_with_own_scales(void)
{
    return (cache_format){.type = one_in(8) ? random_type() : random_byte_type(),
                          .kind = PICK(PER_TOKEN, PER_BLOCK),
                          .scale_type = random_scale_type()};
}

static cache_format either_format(void)
{
    return one_in(2) ? plain_format() : format_with_own_scales();
}

static void check_formats(cache_format (*draw_format)(void), bool given_scales)
{
    append_call a = random_step(case_index % (PAGED + 1), 40);
    a.options.given_scales = given_scales;
    add_parts(&a, draw_format);
    check_append(&a);
}

static void casts(void)
{
    check_formats(plain_format, false);
}

static void chosen_scales(void)
{
    check_formats(one_in(4) ? either_format : format_with_own_scales, false);
}

static void given_scales(void)
{
    check_formats(random_cache_format, true);
}

static void enough_tokens_for_several_threads(void)
{
    append_call a = random_step(case_index % (PAGED + 1), 500);
    add_part(&a, either_format(), 2, 128);
    check_append(&a);
}

static void the_widest_heads(void)
{
    append_call a = random_step(PACKED, 20);
    add_part(&a, format_with_own_scales(), 1, PICK(576, HT_MAX_HEAD_SIZE));
    add_part(&a, either_format(), 1, PICK(8, HT_MAX_HEAD_SIZE));
    check_append(&a);
}

/* Keys and values lie in one allocation, as do their scales and the new tokens. */
static void interleaved_keys_and_values(void)
{
    append_call a = random_step(case_index % (PAGED + 1), 20);
    add_part(&a, either_format(), 4, 40);
    cache both = a.caches[0];
    ht_tensor fresh = a.fresh[0];
    for (a.parts = 0; a.parts < 2; a.parts++) {
        int64_t first = a.parts ? 2 : 0;
        a.caches[a.parts] =
            (cache){both.format, .codes = ht_slice(both.codes, 1, first, first + 2)};
        if (both.format.kind != NO_SCALES)
            a.caches[a.parts].scales = ht_slice(both.scales, 1, first, first + 2);
        a.fresh[a.parts] = ht_slice(fresh, 1, first, first + 2);
    }
    check_append(&a);
}

static void both_caches_under_the_same_given_scales(void)
{
    append_call a = random_step(PAGED, 20);
    a.options.given_scales = true;
    cache_format format = {.type = HT_E4M3FN, .kind = PER_TENSOR, .scale_type = HT_F32};
    add_part(&a, format, 2, 16);
    add_part(&a, format, 2, 16);
    a.caches[1].scales = a.caches[0].scales;
    check_append(&a);
}

/* With no options, the tokens are the last rows of a cache of any rank. */
static void batches_of_any_rank(void)
{
    extents batch = random_shape(case_index % 5, 12);
    int64_t count = random_size(20), length = count + random_between(0, 5);
    ht_tensor all = random_result("cache", random_type(), joined(batch, SHAPE(length, 24)));
    /* The new keys may be the same for several sequences. */
    extents own = batch;
    if (batch.rank > 1 && one_in(2))
        own.n[0] = 1;
    array values = normal_array(joined(own, SHAPE(count, 24)), 1);
    ht_tensor k = strided_input("k", HT_F32, values),
              last = ht_slice(all, -2, length - count, length);
    RUN(ht_append_kv(target, &all, NULL, &k, NULL, NULL), &last);
    assert_values(&last, broadcast(values_of(&k), shape_of(&last)));
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(casts, 90),
        RANDOM(chosen_scales, 120),
        RANDOM(given_scales, 90),
        RANDOM(enough_tokens_for_several_threads, 9),
        RANDOM(the_widest_heads, 6),
        RANDOM(interleaved_keys_and_values, 18),
        RANDOM(both_caches_under_the_same_given_scales, 3),
        RANDOM(batches_of_any_rank, 20),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
