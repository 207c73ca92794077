/* Tensors of more than 2^31 elements. Each call has one long axis, along which its inputs are zero
 * but for a few marks. It must agree with the same call on the runs around those marks alone, and
 * between the runs its results must be constant. */
#include "support/samples.h"
#include "support/support.h"

#include <sys/mman.h>

enum {
    LONG = -1, /* stands for the long axis in a shape */
    RUNS = 4,
    RUN_LENGTH = 8,
    OLD_BYTE = 0x30 /* what results hold before the call */
};

typedef struct operand {
    ht_dtype type; /* HT_NO_TYPE where it is missing */
    int64_t shape[4];
    bool written;
} operand;

typedef struct problem {
    const char *name;
    operation operation;
    int64_t length;
    operand operands[6];
    void (*adjust)(sample *s, int64_t length);
} problem;

/* Enough for 2^bits elements, at the given number to an index. */
#define PAST(bits, elements) ((1LL << (bits)) / (elements) + 37)
/* clang-format off */
#define IN(type, ...) {type, {__VA_ARGS__}, false}
#define OUT(type, ...) {type, {__VA_ARGS__}, true}
#define NONE {HT_NO_TYPE, {0}, false}
/* clang-format on */
#define FP8 HT_E4M3FN

static void attach_scales(sample *s, int64_t length)
{
    (void)length;
    s->arguments[0].tensor = ht_scaled(s->arguments[0].tensor, s->arguments[2].tensor);
}

/* The weight makes the result x over its 2-norm, whatever the length. A long row's mean is 0. */
static void cancel_the_length(sample *s, int64_t length)
{
    s->operation = length == RUNS * RUN_LENGTH ? RMS_NORM : s->operation;
    s->options.norm.eps = 0;
    ht_tensor *weight = &s->arguments[2].tensor;
    *weight = dense_input(HT_F32, VECTOR(1 / sqrt((double)length)));
    weight->shape[0] = length;
    weight->strides[0] = 0;
    s->arguments[2].missing = false;
}

/* So that the zeros' weights vanish beside the marks'. */
static void sharpen(sample *s, int64_t length)
{
    (void)length;
    if (s->operation == SOFTMAX_BLOCK)
        s->a = 32;
    else
        s->options.attention.scale = 12 / (float)last_of(shape_of(argument_of(s, 2)));
}

static void see_the_last_run(sample *s, int64_t length)
{
    (void)length;
    s->options.attention.causal = true;
    s->options.attention.window_before = RUN_LENGTH - 2;
    s->options.attention.q_offset = HT_OFFSET_END;
}

static void stride_to_the_last_run(sample *s, int64_t length)
{
    s->options.conv2d.geometry.stride[0] = length - RUN_LENGTH;
}

static void pad_by_one(sample *s, int64_t length)
{
    (void)length;
    ht_conv_geometry *geometry = &s->options.conv2d.geometry;
    for (int i = 0; i < 4; i++)
        geometry->padding[i / 2][i % 2] = 1;
    geometry->groups = argument_of(s, 1)->shape[3] / argument_of(s, 2)->shape[3];
}

static void pack(sample *s, int64_t length)
{
    (void)length;
    MUST(pack_sample(target, s));
}

/* The scales are the operand after the last that the call has. */
static void hold_as_int4(sample *s, int64_t length)
{
    (void)length;
    argument *codes = &s->arguments[s->operation == QUANTIZE ? 0 : s->count - 2];
    argument *scales = &s->arguments[s->count - 1];
    scales->missing = true;
    codes->low_bit = case_memory(sizeof *codes->low_bit);
    *codes->low_bit = (ht_quantized){"int4", 2 * codes->tensor.shape[1], codes->tensor, 128,
                                     .scales = scales->tensor};
}

static void pack_as_int4(sample *s, int64_t length)
{
    hold_as_int4(s, length);
    pack(s, length);
}

static void take_long_steps(sample *s, int64_t length)
{
    (void)length;
    if (s->operation == ADAMW)
        s->options.adamw.learning_rate = 4;
    else
        s->options.sgd.learning_rate = s->options.sgd.momentum = 0.5;
}

/* clang-format off */
static const problem cheap[] = {
    {"a window on a cache", ATTENTION, PAST(32, 1),
     {OUT(HT_F16, 2, 4), OUT(HT_F32, 2), IN(FP8, 2, 4), IN(FP8, LONG, 4), IN(FP8, LONG, 4)},
     see_the_last_run},
    {"one query", ATTENTION, PAST(31, 128),
     {OUT(HT_F16, 1, 16), NONE, IN(FP8, 1, 128), IN(FP8, LONG, 128), IN(FP8, LONG, 16)}, sharpen},
    {"a dot product", LINEAR, PAST(31, 1), {OUT(HT_F32, 1), IN(FP8, LONG), IN(FP8, 1, LONG)}, NULL},
    {"a long stride", CONV2D, PAST(32, 1),
     {OUT(HT_F16, 1, 2, 2, 5), IN(FP8, 1, LONG, 2, 3), IN(FP8, 5, RUN_LENGTH, 1, 3)},
     stride_to_the_last_run},
};

static const problem costly[] = {
    {"one row", CAST, PAST(32, 1), {OUT(FP8, LONG), IN(HT_F16, LONG)}, NULL},
    {"a scale a row", QUANTIZE, PAST(32, 100),
     {OUT(FP8, LONG, 100), IN(HT_BF16, LONG, 100), OUT(HT_F32, LONG, 1)}, attach_scales},
    {"one scale", QUANTIZE, PAST(32, 1), {OUT(FP8, LONG), IN(FP8, LONG), OUT(HT_F32, 1)},
     attach_scales},
    {"int4", QUANTIZE, PAST(32, 256),
     {OUT(HT_U8, LONG, 128), IN(FP8, LONG, 256), OUT(HT_F32, LONG, 2)}, hold_as_int4},
    {"int4", CAST, PAST(32, 256), {OUT(FP8, LONG, 256), IN(HT_U8, LONG, 128), IN(HT_F16, LONG, 2)},
     hold_as_int4},
    {"a broadcast row", SCALED_ADD, PAST(32, 100), {OUT(FP8, LONG, 100), IN(HT_F16, 100)}, NULL},
    {"one row", SCALED_ADD, PAST(32, 1), {OUT(FP8, LONG), IN(FP8, LONG)}, NULL},
    {"rows", REDUCE, PAST(32, 100),
     {OUT(FP8, LONG, 100), IN(FP8, LONG, 100), IN(HT_F32, 100), IN(HT_F16, LONG, 100)}, NULL},
    {"rows", LAYER_NORM, PAST(32, 200),
     {OUT(FP8, LONG, 200), IN(FP8, LONG, 200), IN(HT_F16, 200), IN(HT_F16, 200)}, NULL},
    {"one row", LAYER_NORM, PAST(32, 1), {OUT(FP8, LONG), IN(FP8, LONG)}, cancel_the_length},
    {"one row", RMS_NORM, PAST(32, 1), {OUT(FP8, LONG), IN(FP8, LONG)}, cancel_the_length},
    {"rows", RESIDUAL_NORM, PAST(31, 200),
     {OUT(FP8, LONG, 200), OUT(HT_F16, LONG, 200), IN(FP8, LONG, 200), IN(HT_F16, 200)}, NULL},
    {"tokens", ROPE, PAST(32, 4 * 80),
     {OUT(FP8, LONG, 4, 80), IN(FP8, LONG, 4, 80), IN(HT_F32, LONG, 1, 32), IN(HT_F32, LONG, 1, 32)},
     NULL},
    {"rows", SOFTMAX_BLOCK, PAST(32, 200),
     {OUT(FP8, LONG, 200), OUT(HT_F32, LONG), OUT(HT_F32, LONG), IN(FP8, LONG, 200)}, NULL},
    {"one row", SOFTMAX_BLOCK, PAST(32, 1),
     {OUT(FP8, 1, LONG), OUT(HT_F32, 1), OUT(HT_F32, 1), IN(FP8, 1, LONG)}, sharpen},
    {"rows", MERGE_BLOCK, PAST(31, 1000),
     {OUT(HT_F32, LONG, 1000), OUT(HT_F32, LONG), OUT(HT_F32, LONG), IN(FP8, LONG, 1000),
      IN(HT_F32, LONG), IN(HT_F32, LONG)}, NULL},
    {"rows", MERGE_ATTENTION, PAST(32, 200),
     {OUT(FP8, LONG, 200), OUT(HT_F32, LONG), IN(FP8, LONG, 200), IN(HT_F32, LONG),
      IN(FP8, LONG, 200), IN(HT_F32, LONG)}, NULL},
    {"one row", ADAMW, PAST(31, 1),
     {OUT(FP8, LONG), OUT(FP8, LONG), OUT(FP8, LONG), NONE, IN(FP8, LONG)}, take_long_steps},
    {"one row", SGD, PAST(31, 1), {OUT(FP8, LONG), OUT(FP8, LONG), IN(FP8, LONG)}, take_long_steps},
    {"queries", ATTENTION, PAST(32, 64),
     {OUT(FP8, LONG, 64), OUT(HT_F32, LONG), IN(FP8, LONG, 16), IN(FP8, 4, 16), IN(FP8, 4, 64)},
     NULL},
    {"heads", ATTENTION, PAST(32, 1024),
     {OUT(HT_F16, LONG, 1, 16), NONE, IN(FP8, LONG, 1, 64), IN(FP8, LONG, 16, 64),
      IN(FP8, LONG, 16, 16)}, NULL},
    {"keys under prefill", ATTENTION, PAST(31, 128),
     {OUT(HT_F16, 48, 16), NONE, IN(FP8, 48, 128), IN(FP8, LONG, 128), IN(FP8, LONG, 16)}, sharpen},
    {"rows", LINEAR, PAST(32, 64),
     {OUT(FP8, LONG, 64), IN(FP8, LONG, 32), IN(FP8, 64, 32), IN(HT_F16, 64)}, NULL},
    {"columns", LINEAR, PAST(32, 256), {OUT(FP8, 20, LONG), IN(HT_F16, 20, 256), IN(FP8, LONG, 256)},
     NULL},
    {"gated experts", GROUPED_LINEAR, PAST(32, 3 * 128),
     {OUT(HT_F32, 2, 2, LONG), IN(HT_F16, 2, 128), IN(FP8, 4, LONG, 128), IN(HT_I32, 2, 2),
      IN(FP8, 4, LONG, 128)}, NULL},
    {"packed columns", LINEAR, PAST(32, 256),
     {OUT(FP8, 2, LONG), IN(HT_F16, 2, 256), IN(FP8, LONG, 256)}, pack},
    {"int4", LINEAR, PAST(32, 128),
     {OUT(HT_F32, 2, LONG), IN(HT_F16, 2, 256), IN(HT_U8, LONG, 128), IN(HT_F16, LONG, 2)},
     hold_as_int4},
    {"packed int4", LINEAR, PAST(32, 128),
     {OUT(HT_F32, 2, LONG), IN(HT_F16, 2, 256), IN(HT_U8, LONG, 128), IN(HT_F16, LONG, 2)},
     pack_as_int4},
    {"depth", MATMUL, PAST(32, 32), {OUT(HT_F32, 32, 32), IN(FP8, 32, LONG), IN(FP8, LONG, 32)},
     NULL},
    {"batches", MATMUL, PAST(32, 4096),
     {OUT(FP8, LONG, 64, 64), IN(FP8, LONG, 64, 4), IN(FP8, LONG, 4, 64)}, NULL},
    {"a tall image", CONV2D, PAST(31, 60 * 32),
     {OUT(FP8, 1, LONG, 60, 32), IN(FP8, 1, LONG, 60, 32), IN(HT_F16, 32, 3, 3, 32), IN(FP8, 32)},
     pad_by_one},
    {"depthwise images", CONV2D, PAST(32, 30 * 30 * 32),
     {OUT(FP8, LONG, 30, 30, 32), IN(FP8, LONG, 30, 30, 32), IN(FP8, 32, 3, 3, 1), IN(FP8, 32)},
     pad_by_one},
};
/* clang-format on */

/* -1 if it has none. */
static int long_axis(const operand *o)
{
    for (int axis = 0; axis < COUNT_OF(o->shape); axis++)
        if (o->shape[axis] == LONG)
            return axis;
    return -1;
}

static int64_t start_of(int run, int64_t length)
{
    const int64_t starts[RUNS] = {0, length / 2 - RUN_LENGTH, length / 4 * 3 - RUN_LENGTH,
                                  length - RUN_LENGTH};
    return starts[run];
}

/* The whole of a tensor that has no long axis. */
static ht_tensor run_of(ht_tensor tensor, int axis, int run)
{
    tensor.scales.data = NULL;
    int64_t start = axis < 0 ? 0 : start_of(run, tensor.shape[axis]);
    return axis < 0 ? tensor : ht_slice(tensor, axis, start, start + RUN_LENGTH);
}

static size_t bytes_in(const ht_tensor *tensor)
{
    return (size_t)footprint_of(tensor).bytes;
}

/* Pages that are only read are the kernel's one page of zeros. */
static ht_tensor mapped_tensor(const operand *o, int64_t length)
{
    extents shape = {0};
    for (; shape.rank < COUNT_OF(o->shape) && o->shape[shape.rank]; shape.rank++)
        shape.n[shape.rank] = o->shape[shape.rank] == LONG ? length : o->shape[shape.rank];
    ht_tensor tensor = ht_view(NULL, o->type, shape.rank, shape.n);
    tensor.data = mmap(NULL, bytes_in(&tensor), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(tensor.data != MAP_FAILED);
    madvise(tensor.data, bytes_in(&tensor), MADV_HUGEPAGE);
    if (o->written)
        memset(tensor.data, OLD_BYTE, bytes_in(&tensor));
    return tensor;
}

/* Quarters add up exactly, and unlike integers they let Winograd run. */
static void mark(const ht_tensor *tensor, int axis)
{
    for (int run = 0; run < (axis < 0 ? 1 : RUNS); run++) {
        ht_tensor marks = axis < 0 ? *tensor : ht_slice(run_of(*tensor, axis, run), axis, 3, 5);
        set_values(&marks, scaled_by(integer_array(shape_of(&marks), 5, 12), 0.25));
    }
}

static sample *marked_sample(const problem *p, int64_t length)
{
    sample *s = empty_sample(p->operation);
    seed_random((uint64_t)case_index);
    s->count = COUNT_OF(p->operands);
    for (int i = 0; i < s->count; i++) {
        const operand *o = &p->operands[i];
        s->arguments[i].missing = o->type == HT_NO_TYPE;
        if (s->arguments[i].missing)
            continue;
        s->arguments[i].tensor = mapped_tensor(o, length);
        mark(&s->arguments[i].tensor, long_axis(o));
    }
    while (s->count > 3 && s->arguments[s->count - 1].missing)
        s->count--;
    return s;
}

/* The product's sums are hundreds, which FP8 would clamp. */
static void shrink_weights(sample *s)
{
    const ht_tensor *w = argument_of(s, 2);
    if (s->operation >= LINEAR && argument_of(s, 0)->dtype == FP8)
        s->arguments[2].tensor = ht_scaled(*w, dense_input(HT_F32, VECTOR(1.0 / 16)));
}

static void call(sample *s, const problem *p, int64_t length)
{
    shrink_weights(s);
    if (p->adjust)
        p->adjust(s, length);
    MUST(call_sample(target, s));
    ht_packed_destroy(s->packed);
}

/* Each index between two runs must repeat the one before it. */
static void assert_constant_between_runs(const ht_tensor *result, int axis)
{
    int64_t length = result->shape[axis], step = result->strides[axis] * type_bytes(result->dtype);
    const char *end = (const char *)result->data + bytes_in(result);
    for (const char *outer = result->data; outer < end; outer += length * step) {
        for (int run = 1; run < RUNS; run++) {
            int64_t first = start_of(run - 1, length) + RUN_LENGTH,
                    count = start_of(run, length) - first;
            if (memcmp(outer + first * step, outer + (first - 1) * step, (size_t)(count * step)) !=
                0)
                fail_case("the result varies between %" PRId64 " and %" PRId64, first,
                          first + count);
        }
    }
}

static void assert_varies(array values)
{
    bool varies = values.count == 1 && values.at[0] != 0;
    for (int64_t i = 1; i < values.count; i++)
        varies |= values.at[i] != values.at[0];
    assert_true(varies);
}

static void check_problem(const problem *p)
{
    sample *brief = marked_sample(p, RUNS * RUN_LENGTH), *whole = marked_sample(p, p->length);
    note("%s, %s; ", whole->name, p->name);
    call(brief, p, RUNS * RUN_LENGTH);
    assert_varies(values_of(argument_of(brief, 0))); /* or agreeing would prove nothing */
    call(whole, p, p->length);
    for (int i = 0; i < COUNT_OF(p->operands); i++) {
        const operand *o = &p->operands[i];
        const ht_tensor *tensor = &whole->arguments[i].tensor;
        int axis = long_axis(o);
        for (int run = 0; o->written && run < RUNS; run++) {
            ht_tensor got = run_of(*tensor, axis, run);
            ht_tensor expected = run_of(brief->arguments[i].tensor, axis, run);
            if (o->type == HT_U8)
                assert_same_bits(&got, &expected);
            else /* the two may take different routes, and so round a tie differently */
                assert_close(&got, values_of(&expected), fmax(spacing(o->type, 1), 2e-3));
        }
        if (o->written && axis >= 0)
            assert_constant_between_runs(tensor, axis);
        if (o->type != HT_NO_TYPE) {
            munmap(tensor->data, bytes_in(tensor));
            munmap(brief->arguments[i].tensor.data, bytes_in(&brief->arguments[i].tensor));
        }
    }
}

static void cheap_calls(void)
{
    check_problem(&cheap[case_index]);
}

static void costly_calls(void)
{
    check_problem(&costly[case_index]);
}

static void costly_noise_follows_the_index(void)
{
    const operand codes = OUT(FP8, LONG, 1000);
    ht_tensor out = mapped_tensor(&codes, PAST(32, 1000));
    ht_tensor x = dense_input(HT_F32, filled(SHAPE(1, 1000), 1.0625));
    x.shape[0] = out.shape[0];
    x.strides[0] = 0;
    ht_stream stream = {.seed = 1};
    ht_cast_options options = ht_cast_defaults();
    options.rounding.stochastic = &stream;
    MUST(ht_cast(target, &out, &x, &options));
    assert_int_equal(stream.offset, count_of(shape_of(&out)));
    ht_tensor last = run_of(out, 0, RUNS - 1);
    assert_rounded(&last, filled(shape_of(&last), 1.0625), zeros(shape_of(&last)),
                   options.rounding);
    munmap(out.data, bytes_in(&out));
}

int main(int argc, char **argv)
{
    const test tests[] = {
        EACH(cheap_calls, COUNT_OF(cheap)),
        EACH(costly_calls, COUNT_OF(costly)),
        ONCE(costly_noise_follows_the_index),
    };
    return run_on_one_target(tests, COUNT_OF(tests), argc, argv);
}
