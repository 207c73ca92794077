/* What ht_attention and ht_append_kv refuse about sequences, pages and caches. */
#include "support/attention.h"
#include "support/caches.h"
#include "support/support.h"

static ht_stream stream;

static const ht_tensor *kept(ht_tensor tensor)
{
    return memcpy(case_memory(sizeof tensor), &tensor, sizeof tensor);
}

#define INTEGERS(...) kept(dense_input(HT_I64, VECTOR(__VA_ARGS__)))
#define TABLE(...) kept(dense_input(HT_I64, reshaped(VECTOR(__VA_ARGS__), SHAPE(2, 3))))

static ht_tensor ones(ht_dtype type, extents shape)
{
    return dense_input(type, filled(shape, 1));
}

/* For ht_append_kv, k and v are the caches, and the new tokens are q and out. */
static ht_status append(const attention_call *call)
{
    const ht_attention_options *given = &call->options;
    ht_append_options options = ht_append_defaults();
    options.rounding = given->rounding;
    options.q_starts = given->q_starts;
    options.kv_starts = given->kv_starts;
    options.pages = given->pages;
    options.kv_lengths = given->kv_lengths;
    return ht_append_kv(target, &call->k, &call->v, &call->q, &call->out, &options);
}

/* Two sequences, with 2 and 3 of the 5 packed queries, and with 6 and 4 keys. */
static attention_call *sound_call(token_layout layout)
{
    const extents shapes[] = {SHAPE(2, 2, 6, 8), SHAPE(2, 10, 8), SHAPE(7, 2, 4, 8)};
    attention_call *call = dense_attention_call(HT_F32, filled(SHAPE(2, 5, 8), 3),
                                                zeros(shapes[layout]), zeros(shapes[layout]));
    call->options.q_starts = INTEGERS(0, 2, 5);
    call->options.kv_starts = layout == PACKED ? INTEGERS(0, 6, 10) : NULL;
    call->options.pages = layout == PAGED ? TABLE(6, 0, -1, 3, 99, 99) : NULL;
    call->options.kv_lengths = INTEGERS(6, 4);
    call->options.rounding.stochastic = &stream;
    MUST(attend_on(target, call));
    MUST(append(call));
    /* So that running it again would change both the result and the caches. */
    set_values(&call->out, filled(shape_of(&call->out), 5));
    stream.offset = 0;
    return call;
}

#define REFUSE_APPEND(call, status, ...)                                                           \
    (REFUSE(append(call), status, "ht_append_kv", __VA_ARGS__), assert_int_equal(stream.offset, 0))
#define REFUSE_BOTH(call, status, ...)                                                             \
    (REFUSE_CALL(call, status, __VA_ARGS__), REFUSE_APPEND(call, status, __VA_ARGS__))

static void bad_starts(void)
{
    attention_call *call = sound_call(PACKED);
    const char *name = case_index ? "kv_starts" : "q_starts";
    const ht_tensor **starts = case_index ? &call->options.kv_starts : &call->options.q_starts;
    double tokens = case_index ? 10 : 5;
    *starts = INTEGERS(1, 2, tokens);
    REFUSE_BOTH(call, HT_BAD_VALUE, name, "runs from 1 to", "must run from 0");
    *starts = INTEGERS(0, 2, 4);
    REFUSE_BOTH(call, HT_BAD_VALUE, name, "from 0 to 4", case_index ? "10 tokens" : "5 tokens");
    *starts = INTEGERS(0, 2, tokens + 0x1p32);
    REFUSE_BOTH(call, HT_BAD_VALUE, name, "must run from 0");
    *starts = INTEGERS(0, -1, tokens);
    REFUSE_BOTH(call, HT_BAD_VALUE, name, "falls from 0 to -1 at entry 1");
    *starts = INTEGERS(0, 11, tokens);
    REFUSE_BOTH(call, HT_BAD_VALUE, name, "falls from 11", "entry 2");
    *starts = INTEGERS(0, 1, 2, tokens);
    REFUSE_BOTH(call, HT_BAD_VALUE, "kv_starts is for", "q_starts", "2", "3");
    *starts = TABLE(0, 2, tokens, 0, 2, tokens);
    REFUSE_BOTH(call, HT_BAD_VALUE, name, "[2, 3]", "[sequences + 1]");
    *starts = kept(ones(HT_I32, SHAPE(0)));
    REFUSE_BOTH(call, HT_BAD_VALUE, name, "[0]", "[sequences + 1]");
    *starts = kept(dense_input(HT_F32, VECTOR(0, 2, tokens)));
    REFUSE_BOTH(call, HT_BAD_TYPE, name, "float32");
}

static void bad_pages(void)
{
    attention_call *call = sound_call(PAGED);
    const ht_tensor **pages = &call->options.pages;
    *pages = TABLE(6, 7, 0, 3, 0, 0);
    REFUSE_BOTH(call, HT_BAD_VALUE, "pages has 7 at [0, 1]", "has 7 pages");
    *pages = TABLE(6, 0, 0, -1, 0, 0);
    REFUSE_BOTH(call, HT_BAD_VALUE, "pages has -1 at [1, 0]");
    *pages = TABLE(6, 0, 0, 0x1p32, 0, 0);
    REFUSE_BOTH(call, HT_BAD_VALUE, "pages has 4294967296 at [1, 0]");
    *pages = INTEGERS(0, 1);
    REFUSE_BOTH(call, HT_BAD_VALUE, "pages has shape [2]", "[sequences, most pages]");
    *pages = kept(ones(HT_I32, SHAPE(3, 2)));
    REFUSE_BOTH(call, HT_BAD_VALUE, "pages is for 3 sequences", "q_starts for 2");
    *pages = kept(ones(HT_F16, SHAPE(2, 2)));
    REFUSE_BOTH(call, HT_BAD_TYPE, "pages", "float16");

    call = sound_call(PAGED);
    call->options.kv_starts = INTEGERS(0, 2, 4);
    REFUSE_BOTH(call, HT_BAD_VALUE, "kv_starts and pages are both given");
    call = sound_call(PAGED);
    call->options.kv_lengths = NULL;
    REFUSE_BOTH(call, HT_BAD_VALUE, "pages has -1 at [0, 2]");
}

static void too_many_keys_in_pages(void)
{
    attention_call *call = sound_call(PAGED);
    ht_tensor table = *call->options.pages;
    table.shape[1] = INT64_C(1) << 40;
    table.strides[1] = 0;
    call->options.pages = &table;
    call->k.shape[2] = call->v.shape[2] = INT64_C(1) << (case_index ? 22 : 40);
    call->k.strides[2] = call->v.strides[2] = 0;
    REFUSE_BOTH(call, HT_BAD_VALUE, "keys in pages overflows");
}

static void bad_lengths(void)
{
    const char *const ranges[] = {"outside 0 to 6", "outside 0 to 4", "outside 0 to 12"};
    const double past[] = {7, 5, 13};
    attention_call *call = sound_call(case_index);
    call->options.kv_lengths = INTEGERS(6, past[case_index]);
    REFUSE_BOTH(call, HT_BAD_VALUE, "kv_lengths", "entry 1", ranges[case_index]);
    call->options.kv_lengths = INTEGERS(-1, 4);
    REFUSE_BOTH(call, HT_BAD_VALUE, "kv_lengths has -1 at entry 0");
    call->options.kv_lengths = INTEGERS(4, 4, 4);
    REFUSE_BOTH(call, HT_BAD_VALUE, "kv_lengths", "[3]", "[2]");
    call->options.kv_lengths = INTEGERS(6, 2);
    REFUSE_APPEND(call, HT_BAD_VALUE, "sequence 1 has 3 new tokens but a length of 2");
}

static void tensors_that_do_not_suit_their_layout(void)
{
    const struct {
        token_layout layout;
        extents k, v;
        const char *words;
    } bad[] = {
        {PADDED, SHAPE(3, 2, 6, 8), SHAPE(3, 2, 6, 8), "as it has no starts"},
        {PADDED, SHAPE(2, 2, 6, 8), SHAPE(1, 2, 2, 6, 8), "as it has no starts"},
        {PACKED, SHAPE(2, 2, 10, 8), SHAPE(2, 10, 8), "as it is packed"},
        {PACKED, SHAPE(2, 10, 8), SHAPE(8), "as it is packed"},
        {PACKED, SHAPE(2, 10, 8), SHAPE(2, 9, 8), "has 10 keys but"},
        {PAGED, SHAPE(7, 4, 8), SHAPE(7, 2, 4, 8), "as it is paged"},
        {PAGED, SHAPE(7, 2, 4, 8), SHAPE(1, 7, 2, 4, 8), "as it is paged"},
        {PAGED, SHAPE(7, 2, 4, 8), SHAPE(1, 2, 4, 8), "has 7 pages but"},
        {PAGED, SHAPE(7, 2, 4, 8), SHAPE(7, 2, 3, 8), "has 4 keys but"},
    };
    for (int i = 0; i < COUNT_OF(bad); i++) {
        attention_call *call = sound_call(bad[i].layout);
        call->k = ones(HT_F32, bad[i].k);
        call->v = ones(HT_F32, bad[i].v);
        REFUSE_BOTH(call, HT_BAD_VALUE, bad[i].words);
    }
    attention_call *call = sound_call(PAGED);
    call->options.q_starts = NULL;
    REFUSE_BOTH(call, HT_BAD_VALUE, "[2, 5, 8]", "as it has no starts");
    call = sound_call(PAGED);
    call->q = ones(HT_F32, SHAPE(2, 2, 5, 8));
    REFUSE_BOTH(call, HT_BAD_VALUE, "[2, 2, 5, 8]", "as it is packed");
}

static void int8_without_scales(void)
{
    attention_call *call = sound_call(PAGED);
    *(case_index ? &call->v : &call->k) = ones(HT_I8, shape_of(&call->k));
    REFUSE_BOTH(call, HT_BAD_TYPE, case_index ? "v" : "k", "int8", "must have scales");
    call = sound_call(PAGED);
    call->q = ht_scaled(ones(HT_I8, shape_of(&call->q)), ones(HT_F32, SHAPE(1)));
    REFUSE_BOTH(call, HT_BAD_TYPE, "int8");
}

/* A copy of the tensor at the start of another's memory. */
static const ht_tensor *moved_into(const ht_tensor *host, const ht_tensor *tensor)
{
    ht_tensor moved = *tensor;
    moved.data = memcpy(host->data, tensor->data, (size_t)footprint_of(tensor).bytes);
    return kept(moved);
}

static void a_result_that_overlaps_a_list(void)
{
    const char *const names[] = {"q_starts", "kv_starts", "pages", "kv_lengths"};
    attention_call *call = sound_call(case_index == 1 ? PACKED : PAGED);
    ht_attention_options *options = &call->options;
    const ht_tensor **lists[] = {&options->q_starts, &options->kv_starts, &options->pages,
                                 &options->kv_lengths};
    const ht_tensor **list = lists[case_index], *sound = *list;
    *list = moved_into(&call->out, sound);
    REFUSE_CALL(call, HT_BAD_VALUE, "out", names[case_index]);
    call->lse = ht_slice(ones(HT_F32, SHAPE(2, 8)), 1, 0, 5);
    *list = moved_into(&call->lse, sound);
    REFUSE_CALL(call, HT_BAD_VALUE, "lse", names[case_index]);
    *list = moved_into(&call->v, sound);
    REFUSE_APPEND(call, HT_BAD_VALUE, "v_cache", names[case_index]);
    ht_tensor scales = ones(HT_F32, shape_of(&call->k));
    call->k = ht_scaled(call->k, scales);
    *list = moved_into(&scales, sound);
    REFUSE_APPEND(call, HT_BAD_VALUE, "k_cache", names[case_index]);
}

static void options_of_attention_that_do_not_suit_the_sequences(void)
{
    const int64_t columns[] = {5, 6, 5, 13};
    for (int i = 0; i < COUNT_OF(columns); i++) {
        attention_call *call = sound_call(i < PAGED ? i : PAGED);
        use_mask(call, ones(HT_BOOL, SHAPE(5, columns[i])));
        REFUSE_CALL(call, HT_BAD_VALUE, "mask", i < PAGED ? "broadcast" : "longest sequence");
    }
    attention_call *call = sound_call(PACKED);
    call->options.q_offsets = INTEGERS(0, 0, 0);
    REFUSE_CALL(call, HT_BAD_VALUE, "q_offset", "[3]", "[2]");
    call = sound_call(PACKED);
    call->out = ones(HT_F32, SHAPE(2, 2, 5, 8));
    REFUSE_CALL(call, HT_BAD_VALUE, "out", "[2, 5, 8]");

    /* Only the second sequence's position is ambiguous. */
    call = sound_call(PACKED);
    call->options.causal = true;
    call->options.kv_lengths = NULL;
    call->options.kv_starts = INTEGERS(0, 2, 10);
    REFUSE_CALL(call, HT_BAD_VALUE, "3 queries and 8 keys", "needs q_offset");
}

static void two_tokens_for_one_place(void)
{
    attention_call *call = sound_call(PAGED);
    call->options.pages = TABLE(6, 0, -1, 0, -1, -1);
    REFUSE_APPEND(call, HT_BAD_VALUE, "sequence 0", "sequence 1", "row 1 of page 0");

    /* Side by side in one page, they are accepted. */
    call->options.q_starts = INTEGERS(0, 3, 5);
    MUST(append(call));
    stream.offset = 0;
    call->options.q_starts = INTEGERS(0, 5, 5);
    call->options.pages = TABLE(6, 6, -1, 0, -1, -1);
    REFUSE_APPEND(call, HT_BAD_VALUE, "row 1 of page 6");

    call = sound_call(PADDED);
    call->v = ht_slice(call->v, 0, 0, 1);
    REFUSE_APPEND(call, HT_BAD_VALUE, "v_cache", "overlap|share");
}

static void tokens_that_do_not_fit_their_cache(void)
{
    const extents shapes[] = {SHAPE(1, 5, 8), SHAPE(4, 5, 8), SHAPE(2, 5, 1),   SHAPE(2, 5, 9),
                              SHAPE(2, 1, 8), SHAPE(2, 4, 8), SHAPE(2, 2, 5, 8)};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        attention_call *call = sound_call(PAGED);
        call->out = ones(HT_F32, shapes[i]);
        REFUSE_APPEND(call, HT_BAD_VALUE, "v has shape", "v_cache needs");
    }
    attention_call *call = sound_call(PAGED);
    call->q = ones(HT_F32, SHAPE(2, 5, 7));
    REFUSE_APPEND(call, HT_BAD_VALUE, "k has shape [2, 5, 7]", "k_cache needs [2, 5, 8]");

    ht_tensor wide = ones(HT_F32, SHAPE(2, 1025)), k = ones(HT_F32, SHAPE(1, 1025));
    REFUSE(ht_append_kv(target, &wide, NULL, &k, NULL, NULL), HT_BAD_VALUE, "1025", "1024");
    REFUSE(ht_append_kv(target, &call->k, &call->v, &call->q, NULL, NULL), HT_BAD_VALUE,
           "v is NULL");
    REFUSE(ht_append_kv(target, &call->k, NULL, &call->q, &call->q, NULL), HT_BAD_VALUE,
           "v_cache is NULL");
}

static void scales_that_cannot_be_chosen(void)
{
    const extents shared[] = {SHAPE(1, 2, 4, 1), SHAPE(7, 1, 4, 1), SHAPE(7, 2, 1, 8), SHAPE(1)};
    attention_call *call = sound_call(PAGED);
    const ht_tensor codes = call->v;
    for (int i = 0; i < COUNT_OF(shared); i++) {
        call->v = ht_scaled(codes, ones(HT_F32, shared[i]));
        REFUSE_APPEND(call, HT_BAD_VALUE, "v_cache shares scales between tokens or heads");
    }
    call->v = ht_block_scaled(codes, ones(HT_F32, SHAPE(7, 2, 2, 1)), 2, 8);
    REFUSE_APPEND(call, HT_BAD_VALUE, "v_cache shares scales between tokens or heads");

    ht_tensor scales = ones(HT_F32, SHAPE(7, 2, 4, 1));
    call->v = ht_slice(ht_scaled(ones(HT_E5M2, SHAPE(7, 2, 4, 16)), scales), 3, 0, 8);
    REFUSE_APPEND(call, HT_BAD_VALUE, "v_cache shares a scale with elements outside it");

    call->v = ht_scaled(codes, scales);
    call->k = ht_scaled(call->k, scales);
    REFUSE_APPEND(call, HT_BAD_VALUE, "k_cache", "v_cache");
    call = sound_call(PAGED);
    scales.data = call->q.data;
    call->v = ht_scaled(codes, scales);
    REFUSE_APPEND(call, HT_BAD_VALUE, "v_cache", "k");
}

static void what_int8_has_no_code_for(void)
{
    attention_call *call = sound_call(PAGED);
    call->v = ht_scaled(ones(HT_I8, shape_of(&call->v)), ones(HT_F32, SHAPE(7, 2, 4, 1)));
    call->options.rounding.saturate = HT_SATURATE_OFF;
    REFUSE_APPEND(call, HT_BAD_VALUE, "int8", "saturate");

    ht_append_options options = ht_append_defaults();
    options.given_scales = true;
    options.rounding.stochastic = &stream;
    ht_tensor k = dense_input(HT_F32, filled(SHAPE(7, 2, 1, 8), 3));
    ht_tensor v = dense_input(HT_F32, filled(SHAPE(7, 2, 1, 8), case_index ? NAN : INFINITY));
    REFUSE(ht_append_kv(target, &call->k, &call->v, &k, &v, &options), HT_BAD_VALUE, "v", "int8");
    assert_int_equal(stream.offset, 0);
}

static void no_sequences_are_accepted(void)
{
    attention_call *call = sound_call(case_index ? PAGED : PACKED);
    ht_attention_options *options = &call->options;
    ht_tensor *rows[] = {&call->q, &call->out, &call->lse, &call->k, &call->v};
    for (int i = 0; i < (options->pages ? 3 : 5); i++)
        *rows[i] = ht_slice(*rows[i], 1, 0, 0);
    options->q_starts = INTEGERS(0);
    options->kv_starts = options->pages ? NULL : options->q_starts;
    options->pages = options->pages ? kept(ones(HT_I32, SHAPE(0, 3))) : NULL;
    options->kv_lengths = kept(ones(HT_I32, SHAPE(0)));
    RUN(attend_on(target, call), NULL);
    RUN(append(call), NULL);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        EACH(bad_starts, 2),
        ONCE(bad_pages),
        EACH(too_many_keys_in_pages, 2),
        EACH(bad_lengths, PAGED + 1),
        ONCE(tensors_that_do_not_suit_their_layout),
        EACH(int8_without_scales, 2),
        EACH(a_result_that_overlaps_a_list, 4),
        ONCE(options_of_attention_that_do_not_suit_the_sequences),
        ONCE(two_tokens_for_one_place),
        ONCE(tokens_that_do_not_fit_their_cache),
        ONCE(scales_that_cannot_be_chosen),
        EACH(what_int8_has_no_code_for, 2),
        EACH(no_sequences_are_accepted, 2),
    };
    return run_on_one_target(tests, COUNT_OF(tests), argc, argv);
}
