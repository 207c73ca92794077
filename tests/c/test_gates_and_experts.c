/* ht_linear with a gate, and ht_grouped_linear, on weights in every form. */
#include "support/hooks.h"
#include "support/low_bit.h"
#include "support/products.h"
#include "support/support.h"

#include <sys/mman.h>

typedef struct weights {
    ht_tensor tensor;
    ht_quantized quantized;
    ht_packed *packed;
    array values;
} weights;

static ht_any_weights any(const weights *w)
{
    if (w->packed)
        return (ht_any_weights){.packed = w->packed};
    return w->quantized.format ? (ht_any_weights){.quantized = &w->quantized}
                               : (ht_any_weights){.tensor = &w->tensor};
}

static void pack(weights *w, ht_math math)
{
    ht_pack_options options = ht_pack_defaults();
    options.math = math;
    note("packed for math %d; ", math);
    RUN(w->quantized.format ? ht_pack_quantized(target, &w->packed, &w->quantized, &options)
                            : ht_pack(target, &w->packed, &w->tensor, &options),
        NULL);
    if (!w->quantized.format && w->tensor.dtype != HT_I8)
        set_values(&w->tensor, filled(w->values.shape, NAN));
}

static weights random_weights(const char *name, extents shape, ht_dtype usual, ht_math math)
{
    weights w = {0};
    const char *format = low_bit_formats[random_between(0, LOW_BIT_FORMATS - 1)];
    if (one_in(2) && columns_for(format, last_of(shape)) == last_of(shape)) {
        low_bit_weights drawn = random_low_bit(format, shape);
        w = (weights){.quantized = drawn.w, .values = drawn.values};
    } else if (one_in(6) && count_of(shape) > 0) {
        w.tensor = strided_input(name, HT_I8, integer_array(shape, -3, 3));
        add_random_scales(&w.tensor);
        w.values = values_of(&w.tensor);
    } else {
        ht_dtype type = PICK(usual, usual, random_type());
        array values = normal_array(shape, 0.25);
        w.tensor = one_in(2) ? random_input(name, type, values) : dense_input(type, values);
        w.values = values_of(&w.tensor);
    }
    if (one_in(2))
        pack(&w, PICK(HT_MATH_DEFAULT, math));
    return w;
}

/* With no experts, `rows` are the leading axes of x; and otherwise the shape of `choices`. */
typedef struct problem {
    extents rows;
    int64_t experts, columns, depth;
    bool has_gate;
    ht_math math;
    ht_tensor x, choices, bias, gate_bias;
    weights w, gate;
} problem;

/* Evenly, or mostly the first few. */
static array random_choices(extents shape, int64_t experts)
{
    array choices = integer_array(shape, 0, experts - 1);
    for (int64_t i = 0, skewed = one_in(2); skewed && i < choices.count; i++)
        choices.at[i] = (double)(random_size(random_size(experts)) - 1);
    return choices;
}

static problem *draw_operands(problem given)
{
    problem *p = memcpy(case_memory(sizeof given), &given, sizeof given);
    ht_dtype usual = PICK(HT_F32, HT_BF16, random_type());
    extents x_rows = p->rows, outputs = SHAPE(p->columns);
    if (p->experts) {
        p->choices =
            strided_input("experts", PICK(HT_I32, HT_I64), random_choices(p->rows, p->experts));
        x_rows.rank -= one_in(2);
        outputs = SHAPE(p->experts, p->columns);
    }
    array rows = normal_array(joined(x_rows, SHAPE(p->depth)), 1);
    p->x = one_in(2) ? random_input("x", usual, rows) : dense_input(usual, rows);
    note_tensor("x", &p->x);
    p->w = random_weights("w", joined(outputs, SHAPE(p->depth)), usual, p->math);
    if (one_in(2))
        p->bias = random_input("bias", random_type(), normal_array(outputs, 1));
    if (p->has_gate)
        p->gate = random_weights("gate", p->w.values.shape, usual, p->math);
    if (p->has_gate && one_in(2))
        p->gate_bias = random_input("gate_bias", random_type(), normal_array(outputs, 1));
    return p;
}

static void release(problem *p)
{
    ht_packed_destroy(p->w.packed);
    ht_packed_destroy(p->gate.packed);
}

static const ht_tensor *if_drawn(const ht_tensor *tensor)
{
    return tensor->rank ? tensor : NULL;
}

static ht_status call(ht_context *context, const ht_tensor *out, const problem *p,
                      ht_linear_options options)
{
    ht_any_weights w = any(&p->w);
    const ht_tensor *bias = if_drawn(&p->bias);
    options.math = p->math;
    if (p->has_gate) {
        options.gate = any(&p->gate);
        options.gate_bias = if_drawn(&p->gate_bias);
    }
    if (p->experts)
        return ht_grouped_linear(context, out, &p->x, w, &p->choices, bias, &options);
    return w.packed      ? ht_linear_packed(context, out, &p->x, w.packed, bias, &options)
           : w.quantized ? ht_linear_quantized(context, out, &p->x, w.quantized, bias, &options)
                         : ht_linear(context, out, &p->x, w.tensor, bias, &options);
}

static ht_tensor result_on(ht_context *context, const problem *p, ht_activation activation)
{
    ht_tensor out = dense_result(HT_F32, joined(p->rows, SHAPE(p->columns)));
    ht_linear_options options = ht_linear_defaults();
    options.activation = activation;
    MUST(call(context, &out, p, options));
    return out;
}

/* Each row times its own expert's matrix, plus that expert's bias. */
static product reference(const problem *p, const weights *w, const ht_tensor *bias)
{
    int64_t rows = count_of(p->rows), n = p->columns, k = p->depth;
    int64_t repeats = p->experts && p->x.rank == p->rows.rank ? last_of(p->rows) : 1;
    array x = values_of(&p->x), choices = values_or(if_drawn(&p->choices), p->rows, 0);
    array biases = values_or(if_drawn(bias), SHAPE(p->experts ? p->experts : 1, n), 0);
    product all = {zeros(SHAPE(rows, n)), zeros(SHAPE(rows, n))};
    for (int64_t row = 0; row < rows; row++) {
        int64_t expert = (int64_t)choices.at[row];
        array own_x = {SHAPE(1, k), k, x.at + row / repeats * k};
        array own_w = {SHAPE(n, k), n * k, w->values.at + expert * n * k};
        product one = w->quantized.format || w->tensor.dtype == HT_I8
                          ? reference_low_bit_product(own_x, own_w, p->math)
                          : reference_product(own_x, own_w, math_error(p->math));
        for (int64_t i = 0; i < n; i++) {
            double added = biases.at[expert * n + i];
            all.exact.at[row * n + i] = one.exact.at[i] + added;
            all.slack.at[row * n + i] = one.slack.at[i] + 4 * F32_ROUNDOFF * fabs(added);
        }
    }
    return all;
}

static void check_against_float64(problem given)
{
    given.math = random_math();
    problem *p = draw_operands(given);
    epilogue *e = random_epilogue(PICK(p->x.dtype, HT_F32, random_type()),
                                  joined(p->rows, SHAPE(p->columns)));
    ht_linear_options options = ht_linear_defaults();
    options.activation = e->activation;
    options.rounding = e->rounding;
    options.add = e->add;
    RUN(call(target, &e->out, p, options), &e->out);
    release(p);

    product up = reference(p, &p->w, &p->bias);
    if (!p->has_gate) {
        e->biases = zeros(e->biases.shape);
        assert_product(e, up);
        return;
    }
    product gates = reference(p, &p->gate, &p->gate_bias);
    activate_reference(e->activation, HT_F32, gates.exact, gates.slack);
    for (int64_t i = 0; i < up.exact.count; i++) {
        double sum = up.exact.at[i] + e->addends.at[i], gate = gates.exact.at[i];
        double slack = up.slack.at[i] + 4 * F32_ROUNDOFF * fabs(e->addends.at[i]);
        up.exact.at[i] = sum * gate;
        up.slack.at[i] = slack * fabs(gate) + (fabs(sum) + slack) * gates.slack.at[i] +
                         spacing(HT_F32, sum * gate);
    }
    assert_rounded(&e->out, up.exact, up.slack, e->rounding);
}

/* Often one that every format can have. */
static int64_t random_depth(void)
{
    return PICK(256, 256, 512, 32 * random_size(10), random_size(300));
}

static void gated_layers(void)
{
    check_against_float64((problem){random_shape((int)random_between(0, 3), 50), 0,
                                    random_size(100), random_depth(), .has_gate = true});
}

static problem random_experts(int64_t most_tokens)
{
    extents tokens = one_in(4) ? random_shape((int)random_between(0, 2), most_tokens)
                               : SHAPE(random_size(most_tokens));
    return (problem){joined(tokens, SHAPE(random_size(4))), random_size(12), random_size(70),
                     random_depth(), .has_gate = one_in(2)};
}

static void experts(void)
{
    check_against_float64(random_experts(PICK(4, 20, 100)));
}

static void an_expert_with_several_blocks_of_rows(void)
{
    check_against_float64((problem){SHAPE(random_between(300, 500), 2), PICK(1, 2, 40),
                                    random_size(40), PICK(32, 50), .has_gate = one_in(2)});
}

static void empty_shapes(void)
{
    int64_t sizes[] = {random_size(20), random_size(3), random_size(40), 32};
    sizes[case_index % 4] = 0;
    int64_t experts = PICK(0, 3);
    check_against_float64((problem){SHAPE(sizes[0], sizes[1]), experts, sizes[2], sizes[3],
                                    .has_gate = !experts || one_in(2)});
}

static ht_math any_math(void)
{
    ht_math math = PICK(HT_MATH_DEFAULT, HT_MATH_STRICT, HT_MATH_FAST, HT_MATH_INT8);
    note("math %d; ", math);
    return math;
}

static void assert_same_on_any_threads(const problem *p, const ht_tensor *expected)
{
    ht_context *context = context_with_threads((int)PICK(2, 3, 7));
    ht_tensor out = result_on(context, p, HT_SILU);
    ht_context_destroy(context);
    assert_same_bits(&out, expected);
}

/* The gate's own product and w's, in f32, multiply to just the gated result. */
static void assert_is_two_products(const problem *p, const ht_tensor *gated)
{
    problem up = *p, gate = *p;
    up.has_gate = gate.has_gate = false;
    gate.w = p->gate;
    gate.bias = p->gate_bias;
    ht_tensor sums = result_on(target, &up, HT_NO_ACTIVATION);
    ht_tensor gates = result_on(target, &gate, HT_SILU);
    for (int64_t i = 0, count = count_of(shape_of(gated)); i < count; i++)
        ((float *)sums.data)[i] *= ((const float *)gates.data)[i];
    assert_same_bits(gated, &sums);
}

/* One thread's window holds 2^19 gates: these have several, down and across. */
static void results_of_several_windows(void)
{
    static const int64_t shapes[][2] = {{350, 1300}, {3100, 90}, {20, 14000}};
    const int64_t *shape = shapes[case_index % 3];
    problem *p = draw_operands((problem){SHAPE(shape[0] + random_size(9), 2), case_index % 2 * 3,
                                         shape[1] + random_size(70), 32, true, .math = any_math()});
    ht_context *alone = context_with_threads(1);
    ht_tensor out = result_on(alone, p, HT_SILU);
    ht_context_destroy(alone);
    assert_same_on_any_threads(p, &out);
    assert_is_two_products(p, &out);
    release(p);
}

static void gates_are_not_all_kept(void)
{
    ht_context_options settings = ht_context_defaults();
    settings.threads = 1;
    ledger book = {0};
    settings.allocator = booked_allocator(&book);
    ht_context *context = new_context(settings);
    ht_tensor x = dense_input(HT_F32, filled(SHAPE(2048, 2), 1));
    ht_tensor out = ht_view2(case_memory(2048 * 2048), HT_E5M2, 2048, 2048);
    ht_linear_options options = ht_linear_defaults();
    options.gate.tensor = &x;
    MUST(ht_linear(context, &out, &x, &x, NULL, &options));
    ht_context_destroy(context);
    assert_in_range(book.peak, 1, 4 << 20);
    assert_int_equal(((uint8_t *)out.data)[2048 * 2048 - 1], encode(HT_E5M2, 4));
}

static void gated_experts_under_any_math(void)
{
    problem given = random_experts(PICK(4, 100));
    given.has_gate = true;
    given.math = any_math();
    problem *p = draw_operands(given);
    ht_tensor out = result_on(target, p, HT_SILU);
    assert_is_two_products(p, &out);
    assert_same_on_any_threads(p, &out);
    release(p);
}

static void int8_math_keeps_its_bound_for_experts(void)
{
    problem *p = draw_operands(
        (problem){SHAPE(PICK(1, 8, 60), 2), 4, 64, PICK(256, 512), .math = HT_MATH_INT8});
    release(p);
    low_bit_weights w =
        random_low_bit(low_bit_formats[case_index % LOW_BIT_FORMATS], p->w.values.shape);
    p->w = (weights){.quantized = w.w, .values = w.values};
    if (one_in(2))
        pack(&p->w, HT_MATH_DEFAULT);
    p->bias.rank = 0;
    ht_tensor out = result_on(target, p, HT_NO_ACTIVATION);
    release(p);
    array exact = reference(p, &p->w, &p->bias).exact, got = values_of(&out);
    for (int64_t at = 0; at < exact.count; at += 64)
        assert_true(distance(got.at + at, exact.at + at, 64) <= 0x1p-6 * norm(exact.at + at, 64));
}

/* So its expert has from one row to all of them. */
static void a_token_does_not_see_what_others_hold_or_choose(void)
{
    int64_t tokens = 1 + random_size(PICK(8, 30, 120)), kept = random_between(0, tokens - 1);
    problem *p = draw_operands((problem){SHAPE(tokens, random_size(3)), 1 + random_size(12),
                                         random_size(70), PICK(random_depth(), 1280), one_in(3),
                                         .math = PICK(HT_MATH_DEFAULT, any_math())});
    p->x = dense_input(p->x.dtype, values_of(&p->x));
    ht_tensor first = ht_select(result_on(target, p, HT_GELU), 0, kept);
    array x = values_of(&p->x), choices = values_of(&p->choices);
    int64_t top = last_of(p->rows);
    for (int round = 0; round < 3; round++) {
        double size = PICK_REAL(1, 0, 1e-30, 1e30, NAN), own = choices.at[kept * top];
        for (int64_t i = 0; i < x.count; i++)
            x.at[i] = i / (x.count / tokens) == kept ? x.at[i] : size * random_normal();
        for (int64_t i = 0; i < choices.count; i++)
            if (i / top != kept)
                choices.at[i] = round == 0   ? own
                                : round == 1 ? !own
                                             : (double)random_between(0, p->experts - 1);
        set_values(&p->x, x);
        set_values(&p->choices, choices);
        ht_tensor again = ht_select(result_on(target, p, HT_GELU), 0, kept);
        assert_same_bits(&again, &first);
    }
    release(p);
}

enum {
    EXPERT_BYTES = 1 << 17 /* a multiple of every page size */
};

/* Moves each chosen expert's part of a tensor to pages of its own. The others' fault if read. */
static void hide_the_others(ht_tensor *tensor, array choices, char **pages)
{
    if (tensor->dtype == HT_NO_TYPE)
        return;
    ht_tensor moved = ht_view(*pages, tensor->dtype, tensor->rank, tensor->shape);
    moved.strides[0] = EXPERT_BYTES / type_bytes(tensor->dtype);
    for (int64_t i = 0; i < choices.count; i++) {
        int64_t expert = (int64_t)choices.at[i];
        ht_tensor from = ht_select(*tensor, 0, expert);
        char *to = *pages + expert * EXPERT_BYTES;
        assert_int_equal(mprotect(to, EXPERT_BYTES, PROT_READ | PROT_WRITE), 0);
        memcpy(to, bytes_of(&from), (size_t)(count_of(shape_of(&from)) * type_bytes(from.dtype)));
    }
    *pages += tensor->shape[0] * EXPERT_BYTES;
    *tensor = moved;
}

static void experts_that_none_chose_are_not_read(void)
{
    enum {
        EXPERTS = 7,
        BYTES = 4 * EXPERTS * EXPERT_BYTES
    };
    int64_t tokens = PICK(1, 3, 40, 200), columns = random_size(100);
    array choices = scaled_by(integer_array(SHAPE(tokens, 2), 0, 2), 2);
    for (int64_t i = 0; i < choices.count; i++)
        choices.at[i] += 1;
    problem p = {choices.shape,
                 EXPERTS,
                 columns,
                 256,
                 true,
                 any_math(),
                 dense_input(PICK(HT_F32, HT_BF16), normal_array(SHAPE(tokens, 256), 1)),
                 dense_input(HT_I32, choices),
                 .bias = dense_input(HT_F32, normal_array(SHAPE(EXPERTS, columns), 1))};
    extents shape = SHAPE(EXPERTS, columns, 256);
    if (case_index % 2)
        p.w.quantized = random_low_bit(low_bit_formats[case_index / 2], shape).w;
    else
        p.w.tensor = dense_input(random_type(), normal_array(shape, 1));
    p.gate = p.w;
    ht_tensor expected = result_on(target, &p, HT_SILU);

    char *all = mmap(NULL, BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *pages = all;
    assert_true(all != MAP_FAILED);
    ht_tensor *parts[] = {&p.bias, &p.w.tensor, &p.w.quantized.codes, &p.w.quantized.scales,
                          &p.w.quantized.zeros};
    for (int i = 0; i < COUNT_OF(parts); i++)
        hide_the_others(parts[i], choices, &pages);
    p.gate = p.w;
    ht_tensor out = result_on(target, &p, HT_SILU);
    munmap(all, BYTES);
    assert_same_bits(&out, &expected);
}

static void a_gate_may_raise_a_subnormal_sum(void)
{
    ht_tensor x = dense_input(HT_F32, VECTOR(0x1p-100)), out = dense_result(HT_BF16, SHAPE(1));
    ht_tensor w = dense_input(HT_F32, filled(SHAPE(1, 1), 0x1p-30));
    ht_tensor gate = dense_input(HT_F32, filled(SHAPE(1, 1), 0x1p120));
    ht_linear_options options = ht_linear_defaults();
    options.gate.tensor = &gate;
    RUN(ht_linear(target, &out, &x, &w, NULL, &options), &out);
    assert_values(&out, VECTOR(0x1p-110));
}

static void packed_stacks_keep_their_width(void)
{
    ht_dtype type = HT_F32 + case_index;
    weights w = {.tensor = dense_input(type, zeros(SHAPE(3, 128, 256)))};
    MUST(ht_pack(target, &w.packed, &w.tensor, NULL));
    size_t bytes = (size_t)3 * 128 * 256 * (size_t)type_bytes(type);
    assert_in_range(ht_packed_bytes(w.packed), bytes, bytes + bytes / 16);
    ht_packed_destroy(w.packed);

    w.tensor = ht_view3(NULL, type, case_index % 2 ? 0 : (int64_t)1 << 40, 20, case_index % 2);
    MUST(ht_pack(target, &w.packed, &w.tensor, NULL));
    assert_in_range(ht_packed_bytes(w.packed), 1, 4096);
    ht_packed_destroy(w.packed);
}

static ht_tensor blank(extents shape)
{
    return dense_input(HT_F16, zeros(shape));
}

static void refuses_a_bad_expert(void)
{
    static const int64_t bad[] = {-1, 4, INT64_MIN, INT64_MAX, (int64_t)1 << 32};
    ht_tensor x = blank(SHAPE(3, 8)), w = blank(SHAPE(4, 5, 8));
    ht_tensor out = dense_result(HT_BF16, SHAPE(3, 2, 5));
    ht_tensor choices = dense_input(HT_I64, zeros(SHAPE(3, 2)));
    ((int64_t *)choices.data)[5] = bad[case_index];
    ht_stream stream = {0};
    ht_linear_options options = ht_linear_defaults();
    options.rounding.stochastic = &stream;
    char message[120];
    snprintf(message, sizeof message,
             "ht_grouped_linear: experts has %lld at [2, 1], but w has 4 experts",
             (long long)bad[case_index]);
    REFUSE(ht_grouped_linear(target, &out, &x, (ht_any_weights){.tensor = &w}, &choices, NULL,
                             &options),
           HT_BAD_VALUE, message);
    assert_int_equal(stream.offset, 0);
}

static void refuses_experts_that_do_not_fit(void)
{
    ht_tensor x = blank(SHAPE(3, 8)), stack = blank(SHAPE(4, 5, 8)), one = ht_select(stack, 0, 0);
    ht_tensor out = dense_result(HT_F16, SHAPE(3, 2, 5)), flat = ht_select(out, 1, 0);
    ht_tensor choices = dense_input(HT_I32, zeros(SHAPE(3, 2))), two = ht_slice(choices, 0, 0, 2);
    ht_tensor floats = blank(SHAPE(3, 2)), bias = blank(SHAPE(5)), none = ht_slice(stack, 0, 0, 0);
    ht_tensor three_each = blank(SHAPE(3, 3, 8));
    ht_any_weights w = {.tensor = &stack};
#define REFUSED(out, x, w, choices, bias, ...)                                                     \
    REFUSE(ht_grouped_linear(target, &(out), &(x), w, &(choices), bias, NULL), __VA_ARGS__)
    REFUSED(out, x, w, floats, NULL, HT_BAD_TYPE, "experts", "int32");
    REFUSED(out, x, w, two, NULL, HT_BAD_VALUE, "experts has shape [2, 2]", "[3, 8]");
    REFUSED(out, three_each, w, choices, NULL, HT_BAD_VALUE, "experts", "[3, 3, 8]");
    REFUSED(flat, x, w, choices, NULL, HT_BAD_VALUE, "out", "[3, 2, 5]");
    REFUSED(out, x, w, choices, &bias, HT_BAD_VALUE, "bias", "[4, 5]");
    REFUSED(out, x, (ht_any_weights){.tensor = &one}, choices, NULL, HT_BAD_VALUE, "[E, N, K]");
    REFUSED(out, x, (ht_any_weights){.tensor = &none}, choices, NULL, HT_BAD_VALUE, "0 experts");
    REFUSED(out, x, (ht_any_weights){0}, choices, NULL, HT_BAD_VALUE, "w is NULL");

    ht_packed *packed;
    MUST(ht_pack(target, &packed, &one, NULL));
    w.packed = packed;
    REFUSED(out, x, w, choices, NULL, HT_BAD_VALUE, "w has more than one");
    w.tensor = NULL;
    REFUSED(out, x, w, choices, NULL, HT_BAD_VALUE, "w was packed for linear");
    ht_packed_destroy(packed);
    MUST(ht_pack(target, &packed, &stack, NULL));
    REFUSE(ht_linear_packed(target, &flat, &x, packed, NULL, NULL), HT_BAD_VALUE,
           "w was packed for grouped_linear");
    ht_packed_destroy(packed);
}

static void refuses_a_gate_that_does_not_fit(void)
{
    ht_tensor x = blank(SHAPE(5, 32)), w = blank(SHAPE(32, 32)), narrow = ht_slice(w, 0, 0, 4);
    ht_tensor out = dense_result(HT_F16, SHAPE(5, 32)), seven = blank(SHAPE(7));
    ht_linear_options options = ht_linear_defaults();
    options.gate_bias = &seven;
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE, "gate_bias but no gate");
    options.gate.tensor = &w;
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE, "gate_bias", "[32]");
    options.gate_bias = NULL;
    options.gate.tensor = &narrow;
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE, "gate", "[4, 32]");
    ht_tensor gate = blank(SHAPE(32, 32)), within = ht_slice(gate, 0, 0, 5);
    options.gate.tensor = &gate;
    REFUSE(ht_linear(target, &within, &x, &w, NULL, &options), HT_BAD_VALUE, "out", "gate");

    ht_quantized blocks = random_low_bit("Q8_0", SHAPE(32, 32)).w;
    blocks.format = "Q9_0";
    options.gate = (ht_any_weights){.quantized = &blocks};
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE, "gate's format");
    weights packed = {gate, .values = zeros(SHAPE(32, 32))};
    pack(&packed, HT_MATH_FAST);
    options.gate = any(&packed);
    REFUSE(ht_linear(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE,
           "gate was packed for fast");
    ht_packed_destroy(packed.packed);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        RANDOM(gated_layers, 200),
        RANDOM(experts, 250),
        RANDOM(an_expert_with_several_blocks_of_rows, 12),
        EACH(empty_shapes, 24),
        RANDOM(results_of_several_windows, 6),
        ONCE(gates_are_not_all_kept),
        RANDOM(gated_experts_under_any_math, 40),
        RANDOM(int8_math_keeps_its_bound_for_experts, 2 * LOW_BIT_FORMATS),
        RANDOM(a_token_does_not_see_what_others_hold_or_choose, 100),
        EACH(experts_that_none_chose_are_not_read, 2 * LOW_BIT_FORMATS),
        ONCE(a_gate_may_raise_a_subnormal_sum),
        EACH(packed_stacks_keep_their_width, VALUE_TYPES),
        EACH(refuses_a_bad_expert, 5),
        ONCE(refuses_experts_that_do_not_fit),
        ONCE(refuses_a_gate_that_does_not_fit),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
