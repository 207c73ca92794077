/* What every operation does with its arguments. Each case takes one operation. */
#include "support/samples.h"
#include "support/support.h"

#include <sys/mman.h>

static sample *this_sample(void)
{
    sample *s = small_sample(case_index % OPERATIONS);
    if (s->operation != MERGE_BLOCK)
        s->options.common.rounding.stochastic = &s->stream;
    return s;
}

static void assert_sample_refused(sample *s, ht_status status, const char *name, const char *cause)
{
    REFUSE(call_sample(target, s), status, s->name, name, cause);
    assert_int_equal(s->stream.offset, 0);
}

static void refuse_with(sample *s, int index, ht_tensor bad, ht_status status, const char *cause)
{
    argument *spoiled = &s->arguments[index], sound = *spoiled;
    spoiled->tensor = bad;
    assert_sample_refused(s, status, spoiled->name, cause);
    *spoiled = sound;
}

static void a_missing_tensor(void)
{
    sample *s = this_sample();
    for (int i = 0; i < s->count; i++) {
        s->arguments[i].missing = true;
        if (s->arguments[i].optional)
            MUST(call_sample(target, s));
        else
            assert_sample_refused(s, HT_BAD_VALUE, s->arguments[i].name, "NULL");
        s->arguments[i].missing = false;
    }
}

static void a_wrong_type(void)
{
    const ht_dtype types[] = {HT_I32, HT_I64, HT_BOOL, HT_E8M0, HT_NO_TYPE, 20, 1000, -1};
    sample *s = this_sample();
    for (int i = 0; i < s->count; i++) {
        for (int t = 0; t < COUNT_OF(types); t++) {
            ht_tensor bad = s->arguments[i].tensor;
            bad.dtype = types[t];
            if (s->arguments[i].tensor.dtype != HT_I32 ||
                (types[t] != HT_I32 && types[t] != HT_I64))
                refuse_with(s, i, bad, HT_BAD_TYPE, ht_dtype_name(types[t]));
        }
    }
}

static void a_malformed_tensor(void)
{
    sample *s = this_sample();
    for (int i = 0; i < s->count; i++) {
        const ht_tensor sound = s->arguments[i].tensor;
        ht_tensor bad[] = {sound, sound, sound, sound, sound, sound, ht_slice(sound, 0, 0, 777)};
        const char *causes[] = {"rank", "rank", "-2", "overflow", "overflow", "NULL", "777"};
        bad[0].rank = -1;
        bad[1].rank = HT_MAX_RANK + 1;
        bad[2].shape[0] = -2;
        bad[3].shape[0] = INT64_MAX;
        bad[4].strides[0] = INT64_MIN;
        bad[5].data = NULL;
        for (int b = 0; b < COUNT_OF(bad); b++)
            refuse_with(s, i, bad[b], HT_BAD_VALUE, causes[b]);
    }
}

static void malformed_scales(void)
{
    sample *s = this_sample();
    int input = s->results;
    ht_tensor sound = s->arguments[input].tensor;
    sound = ht_scaled(sound, dense_input(HT_F32, filled(shape_of(&sound), 1)));
    ht_tensor bad[] = {sound, sound, sound};
    bad[0].scales.dtype = HT_E4M3FN;
    bad[1].scales.block[0] = 0;
    bad[2].scales.origin[0] = -1;
    for (int b = 0; b < COUNT_OF(bad); b++)
        refuse_with(s, input, bad[b], b == 0 ? HT_BAD_TYPE : HT_BAD_VALUE, "scale");
}

static void a_result_with_scales(void)
{
    sample *s = this_sample();
    for (int i = s->operation == QUANTIZE; i < s->results && s->operation != APPEND_KV; i++)
        refuse_with(s, i, ht_scaled(s->arguments[i].tensor, dense_input(HT_F32, VECTOR(2))),
                    HT_BAD_TYPE, "scale");
}

/* Which of two tensors that disagree is at fault is the library's to say. */
static void one_axis_too_short(void)
{
    sample *s = this_sample();
    for (int i = 0; i < s->count; i++) {
        ht_tensor *tensor = &s->arguments[i].tensor, sound = *tensor;
        for (int axis = 0; axis < sound.rank; axis++) {
            if (sound.shape[axis] == 2)
                continue; /* 1 may broadcast */
            note("%s, axis %d; ", s->arguments[i].name, axis);
            *tensor = ht_slice(sound, axis, 0, sound.shape[axis] - 1);
            assert_sample_refused(s, HT_BAD_VALUE, NULL, NULL);
        }
        *tensor = sound;
    }
}

static void bad_options(void)
{
    sample *s = this_sample();
    if (s->operation != MERGE_BLOCK) {
        s->options.common.rounding.saturate = 3;
        assert_sample_refused(s, HT_BAD_VALUE, "saturate", "3");
    }
    memset(&s->options, 0, sizeof s->options);
    assert_sample_refused(s, HT_BAD_VALUE, "options", "defaults");
}

/* One that is added without moving LAST_ACTIVATION would go untested. */
static void the_tests_know_every_activation(void)
{
    sample *s = small_sample(REDUCE);
    s->options.reduce.activation = LAST_ACTIVATION + 1;
    assert_sample_refused(s, HT_BAD_VALUE, "activation", NULL);
}

static void null_options_are_the_defaults(void)
{
    sample *s = small_sample(case_index);
    set_default_options(s);
    /* These are options. */
    s->arguments[1].missing = s->operation == ATTENTION || s->operation == RESIDUAL_NORM;
    s->arguments[3].missing = s->operation == ADAMW;
    s->arguments[4].missing = s->operation == GROUPED_LINEAR;
    outcome expected = expected_outcome(s);
    s->no_options = true;
    MUST(call_sample(target, s));
    assert_outcome(s, expected);
}

static void a_result_that_overlaps_itself(void)
{
    sample *s = this_sample();
    for (int i = 0; i < s->results; i++) {
        ht_tensor bad = s->arguments[i].tensor;
        bad.strides[0] = bad.rank > 1 ? bad.strides[0] - 1 : 0;
        refuse_with(s, i, bad, HT_BAD_VALUE, "overlap|share");
    }
}

static void a_result_that_shares_one_byte_with_another_argument(void)
{
    sample *s = this_sample();
    char *memory = guarded_memory(8192, true);
    for (int i = 0; i < s->results; i++) {
        ht_tensor *result = &s->arguments[i].tensor, sound = *result;
        result->data = memory;
        char *end = memory + count_of(shape_of(result)) * type_bytes(result->dtype);
        for (int other = i + 1; other < s->count; other++) {
            ht_tensor moved = s->arguments[other].tensor;
            moved.data = end - 1;
            refuse_with(s, other, moved, HT_BAD_VALUE, s->arguments[i].name);
        }
        ht_tensor scaled = ht_scaled(s->arguments[s->results].tensor, ht_view1(end - 1, HT_F32, 1));
        refuse_with(s, s->results, scaled, HT_BAD_VALUE, s->arguments[i].name);
        *result = sound;
    }
}

enum {
    SHARED_BYTES = 2048
};

static ht_tensor any_view(void *memory, extents shape)
{
    ht_tensor view = ht_view((char *)memory + SHARED_BYTES / 2 + random_between(-12, 12),
                             PICK(HT_F32, HT_F16, HT_E5M2), shape.rank, shape.n);
    for (int axis = 0; axis < shape.rank; axis++)
        view.strides[axis] = random_between(-14, 14);
    return view;
}

/* How many of the view's elements hold each byte. */
static int *byte_uses(const ht_tensor *view, const char *memory)
{
    int *uses = case_memory(SHARED_BYTES * sizeof *uses), bytes = type_bytes(view->dtype);
    const int64_t *offsets = element_offsets(view);
    for (int64_t i = 0; i < count_of(shape_of(view)); i++)
        for (int byte = 0; byte < bytes; byte++)
            uses[(const char *)view->data - memory + offsets[i] * bytes + byte]++;
    return uses;
}

static void views_are_refused_just_when_they_share_bytes(void)
{
    extents shape = random_shape((int)random_between(1, 3), 12);
    char *memory = guarded_memory(SHARED_BYTES, true);
    memset(memory, 0x3C, SHARED_BYTES);
    ht_tensor out = any_view(memory, shape), x = any_view(memory, shape);
    if (out.data == x.data)
        x.data = (char *)x.data + 1; /* being exactly the input is another test's */
    note_tensor("out", &out);
    note_tensor("x", &x);

    const int *written = byte_uses(&out, memory), *read = byte_uses(&x, memory);
    bool shared = false;
    for (int byte = 0; byte < SHARED_BYTES; byte++)
        shared |= written[byte] > 1 || (written[byte] && read[byte]);
    if (shared) {
        REFUSE(ht_cast(target, &out, &x, NULL), HT_BAD_VALUE, "out");
    } else {
        RUN(ht_cast(target, &out, &x, NULL), &out);
        assert_values(&out, values_of(&x));
    }
}

static void large_interleaved_views_are_accepted(void)
{
    ht_tensor all = dense_input(HT_F16, normal_array(SHAPE(300, 3, 40, 2), 1));
    for (int axis = 1; axis <= 3; axis += 2) {
        ht_tensor out = ht_select(all, axis, 0), x = ht_select(all, axis, 1);
        RUN(ht_cast(target, &out, &x, NULL), &out);
        assert_same_bits(&out, &x);
    }
}

/* One argument moves to a sparse mapping, where an axis reaches past 2^32 elements. */
static void offsets_beyond_32_bits(void)
{
    sample *s = small_sample(case_index % OPERATIONS);
    outcome expected = expected_outcome(s);
    argument *moved = &s->arguments[case_index / OPERATIONS % s->count];
    ht_tensor *far = &moved->tensor, near = *far;
    int axis = (int)random_between(0, far->rank - 1);
    far->strides[axis] = (1LL << 32) / (far->shape[axis] > 8 ? far->shape[axis] - 1 : 2) + 4096;
    far->strides[axis] *= far->shape[axis] == 2 ? 2 : 1;
    size_t bytes = (size_t)(far->strides[axis] * far->shape[axis] * type_bytes(far->dtype));
    far->data = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(far->data != MAP_FAILED);
    madvise(far->data, bytes, MADV_NOHUGEPAGE);
    note_tensor(moved->name, far);
    if (!near.scales.data)
        set_values(far, values_of(&near));

    MUST(call_sample(target, s));
    /* Other strides may take another route, and so sum in another order. */
    ht_tensor got = s->arguments[0].tensor;
    got.scales = (ht_scales){0};
    ht_tensor dense = ht_view(expected.bytes[0], got.dtype, got.rank, got.shape);
    assert_rounded(&got, values_of(&dense), filled(shape_of(&got), 1e-4), NEAREST);
    munmap(far->data, bytes);
}

int main(int argc, char **argv)
{
    const test checks[] = {
        EACH(a_missing_tensor, OPERATIONS),
        EACH(a_wrong_type, OPERATIONS),
        EACH(a_malformed_tensor, OPERATIONS),
        EACH(malformed_scales, OPERATIONS),
        EACH(a_result_with_scales, OPERATIONS),
        EACH(one_axis_too_short, OPERATIONS),
        EACH(bad_options, OPERATIONS),
        ONCE(the_tests_know_every_activation),
        EACH(null_options_are_the_defaults, OPERATIONS),
        EACH(a_result_that_overlaps_itself, OPERATIONS),
        EACH(a_result_that_shares_one_byte_with_another_argument, OPERATIONS),
        RANDOM(views_are_refused_just_when_they_share_bytes, 2000),
        ONCE(large_interleaved_views_are_accepted),
    };
    const test kernels[] = {RANDOM(offsets_beyond_32_bits, 12 * OPERATIONS)};
    return run_on_one_target(checks, COUNT_OF(checks), argc, argv) |
           run_on_every_target(kernels, COUNT_OF(kernels), argc, argv);
}
