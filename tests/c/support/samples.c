#include "samples.h"

#include "caches.h"
#include "support.h"

static int64_t size(const sample *s, int64_t small, int64_t large)
{
    return s->large ? large : small;
}

static int64_t weight_columns(const sample *s, int64_t large)
{
    return s->low_bit ? low_bit_columns(large) : size(s, 20, large);
}

/* [rows, columns], from one long row to many short ones. */
static extents matrix_shape(const sample *s)
{
    int64_t rows = random_size(2000);
    return SHAPE(size(s, 3, rows), weight_columns(s, random_between(40000, 90000) / rows));
}

static ht_dtype value_type(const sample *s)
{
    return s->large ? random_type() : HT_F32;
}

static ht_tensor *add_result(sample *s, const char *name, ht_dtype type, extents shape)
{
    array old = normal_array(shape, 1);
    argument *added = &s->arguments[s->count++];
    added->name = name;
    added->tensor = s->large ? strided_input(name, type, old) : dense_input(type, old);
    s->results++;
    return &added->tensor;
}

static argument *add_typed_input(sample *s, const char *name, ht_dtype type, extents shape)
{
    /* Subnormal values show whether the caller's flush-to-zero leaks in. */
    array values = normal_array(shape, s->large && one_in(12) ? 1e-39 : 1);
    /* An outlier sends part of the work off a guarded route. */
    if (s->large && one_in(4))
        values.at[random_between(0, values.count - 1)] = 3e4;
    argument *added = &s->arguments[s->count++];
    added->name = name;
    added->tensor = s->large ? strided_input(name, type, values) : dense_input(type, values);
    return added;
}

static argument *add_input(sample *s, const char *name, extents shape)
{
    argument *added = add_typed_input(s, name, value_type(s), shape);
    if (s->large && one_in(5)) {
        add_random_scales(&added->tensor);
        note_tensor(name, &added->tensor);
    }
    return added;
}

static void make_quantize(sample *s)
{
    extents shape = matrix_shape(s);
    int64_t rows = size(s, 1, PICK(1, 128, shape.n[0])),
            columns = size(s, 20, PICK(32, shape.n[1]));
    ht_tensor *out = add_result(s, "out", s->large ? random_fp8_type() : HT_F16, shape);
    s->scales =
        dense_result(HT_F32, SHAPE((shape.n[0] - 1) / rows + 1, (shape.n[1] - 1) / columns + 1));
    *out = ht_block_scaled(*out, s->scales, rows, columns);
    add_input(s, "x", shape);
}

static void make_elementwise(sample *s)
{
    extents shape = matrix_shape(s);
    add_result(s, s->operation == SCALED_ADD ? "x" : "out", value_type(s), shape);
    add_input(s,
              s->operation == SCALED_ADD ? "y"
              : s->operation == REDUCE   ? "partial"
                                         : "x",
              shape);
    if (s->operation == LAYER_NORM || s->operation == RMS_NORM)
        add_input(s, "weight", SHAPE(shape.n[1]))->optional = true;
    if (s->operation == LAYER_NORM || s->operation == REDUCE)
        add_input(s, "bias", SHAPE(shape.n[1]))->optional = true;
    if (s->operation == REDUCE && s->large)
        s->options.reduce.activation = random_activation();
}

static void make_residual_norm(sample *s)
{
    extents shape = matrix_shape(s);
    add_result(s, "out", value_type(s), shape);
    add_result(s, "residual", value_type(s), shape);
    s->arguments[1].optional = true;
    add_input(s, "x", shape);
    add_input(s, "weight", SHAPE(shape.n[1]))->optional = true;
    add_input(s, "bias", SHAPE(shape.n[1]))->optional = true;
}

static void make_rope(sample *s)
{
    extents shape = matrix_shape(s), table = SHAPE(shape.n[0], shape.n[1] / size(s, 2, PICK(2, 3)));
    add_result(s, "out", value_type(s), shape);
    add_input(s, "x", shape);
    add_input(s, "cos", table);
    add_input(s, "sin", table);
    s->options.rope.interleaved = s->large && one_in(2);
}

static void make_softmax_block(sample *s)
{
    extents shape = matrix_shape(s);
    add_result(s, "weights", value_type(s), shape);
    add_result(s, "row_max", HT_F32, SHAPE(shape.n[0]));
    add_result(s, "row_sum", HT_F32, SHAPE(shape.n[0]));
    add_input(s, "scores", shape);
}

static void make_merge_block(sample *s)
{
    extents shape = matrix_shape(s);
    add_result(s, "acc", HT_F32, shape);
    add_result(s, "acc_max", HT_F32, SHAPE(shape.n[0]));
    add_result(s, "acc_sum", HT_F32, SHAPE(shape.n[0]));
    add_input(s, "values", shape);
    add_typed_input(s, "row_max", HT_F32, SHAPE(shape.n[0]));
    add_typed_input(s, "row_sum", HT_F32, SHAPE(shape.n[0]));
}

static void make_merge_attention(sample *s)
{
    extents shape = matrix_shape(s);
    add_result(s, "out", value_type(s), shape);
    add_result(s, "lse", HT_F32, SHAPE(shape.n[0]));
    s->arguments[1].optional = true;
    add_input(s, "outs", shape);
    add_typed_input(s, "lses", HT_F32, SHAPE(shape.n[0]));
}

static void make_step(sample *s)
{
    extents shape = matrix_shape(s);
    add_result(s, "parameter", value_type(s), shape);
    if (s->operation == SGD) {
        add_result(s, "velocity", value_type(s), shape);
        s->options.sgd.momentum = 0.9;
    } else {
        add_result(s, "mean", value_type(s), shape);
        set_values(add_result(s, "mean_square", value_type(s), shape), integer_array(shape, 0, 3));
        add_result(s, "max_mean_square", value_type(s), shape);
        s->arguments[3].optional = true;
    }
    add_input(s, "gradient", shape);
}

static void add_list(sample *s, const char *name, const ht_tensor *list)
{
    s->arguments[s->count++] =
        (argument){name, .missing = !list, .tensor = list ? *list : (ht_tensor){0}};
}

/* A large one appends packed tokens to pages, and mostly quantizes the keys. */
static void make_append(sample *s)
{
    extents in_cache = SHAPE(2, 7, 8), fresh = SHAPE(2, 3, 8);
    placement tokens = {0}, keys = {0};
    if (s->large) {
        tokens = place_tokens(PACKED, VECTOR(1, (double)random_between(200, 300), 5), 0, 0);
        keys = place_tokens(PAGED, VECTOR(40, 300, 5), PICK(1, 16), SPARE_ROOM);
        in_cache = token_shape(&keys, 2, 64);
        fresh = SHAPE(2, tokens.rows, 64);
    }
    ht_tensor *k_cache = add_result(s, "k_cache", value_type(s), in_cache);
    add_result(s, "v_cache", value_type(s), in_cache);
    add_input(s, "k", fresh);
    add_input(s, "v", fresh);
    if (!s->large)
        return;
    add_list(s, "kv_lengths", keys.kv_lengths);
    add_list(s, "pages", keys.list_tensor);
    add_list(s, "q_starts", tokens.list_tensor);
    if (one_in(3))
        return;
    s->scales = dense_result(HT_F32, token_shape(&keys, 2, 1));
    *k_cache = ht_scaled(dense_result(random_byte_type(), in_cache), s->scales);
}

static ht_math math_of(const sample *s)
{
    return s->large ? random_math() : HT_MATH_DEFAULT;
}

static void make_attention(sample *s)
{
    int64_t queries = size(s, 3, PICK(1, 2, random_size(40), random_between(64, 250)));
    int64_t key_heads = size(s, 2, random_size(3)), heads = key_heads * size(s, 2, PICK(1, 1, 4));
    int64_t keys = size(s, 7, 3000 / key_heads / (1 + queries * heads / 30) + random_size(100));
    int64_t depth = size(s, 8, PICK(32, 64, 40));
    add_result(s, "out", value_type(s), SHAPE(heads, queries, depth));
    add_result(s, "lse", HT_F32, SHAPE(heads, queries));
    s->arguments[1].optional = true;
    add_input(s, "q", SHAPE(heads, queries, depth));
    add_input(s, "k", SHAPE(key_heads, keys, depth));
    add_input(s, "v", SHAPE(key_heads, keys, depth));

    ht_attention_options *options = &s->options.attention;
    options->math = math_of(s);
    options->causal = s->large && one_in(3);
    options->q_offset = HT_OFFSET_END;
    /* Larger scores send some blocks to f32 and leave others on the fast route. */
    options->scale = (float)(s->large ? PICK_REAL(NAN, NAN, 1, 4) : NAN);
    note("causal %d, scale %g; ", options->causal, options->scale);
}

static void make_product(sample *s)
{
    int64_t rows = size(s, 3, PICK(1, 3, random_size(64), random_between(64, 200)));
    int64_t columns = size(s, 5, random_size(400));
    int64_t depth = weight_columns(s, 70000 / (rows + columns));
    add_result(s, "out", value_type(s), SHAPE(rows, columns));
    if (s->operation == MATMUL) {
        add_input(s, "a", SHAPE(rows, depth));
        add_input(s, "b", SHAPE(depth, columns));
        s->options.matmul.math = math_of(s);
        return;
    }
    add_input(s, "x", SHAPE(rows, depth));
    add_input(s, "w", SHAPE(columns, depth));
    add_input(s, "bias", SHAPE(columns))->optional = true;
    s->options.linear.math = math_of(s);
    if (s->large && one_in(3)) {
        s->arguments[s->count++].missing = true; /* add */
        add_input(s, "gate", SHAPE(columns, depth));
        s->options.linear.activation = random_activation();
    }
}

static void make_grouped_linear(sample *s)
{
    int64_t tokens = size(s, 3, PICK(1, 3, random_size(64), random_between(64, 100)));
    int64_t top = size(s, 4, random_size(3)), experts = size(s, 6, random_size(6));
    int64_t columns = size(s, 5, random_size(200));
    extents stack = SHAPE(experts, columns, weight_columns(s, 20000 / (tokens + columns)));
    add_result(s, "out", value_type(s), SHAPE(tokens, top, columns));
    add_input(s, "x", SHAPE(tokens, last_of(stack)));
    add_input(s, "w", stack);
    argument *choices = add_typed_input(s, "experts", HT_I32, SHAPE(tokens, top));
    set_values(&choices->tensor, integer_array(SHAPE(tokens, top), 0, experts - 1));
    argument *gate = add_input(s, "gate", stack);
    gate->optional = true;
    gate->missing = s->large && one_in(2);
    add_input(s, "bias", SHAPE(experts, columns))->optional = true;
    s->options.linear.math = math_of(s);
}

static void make_conv2d(sample *s)
{
    int64_t batch = size(s, 2, random_size(2)), side = size(s, 4, random_between(10, 24));
    int64_t channels = size(s, 3, PICK(16, 32, 50)), kernel = size(s, 2, PICK(1, 3, 3));
    int64_t groups = size(s, 1, PICK(1, 1, 2, channels)), filters = size(s, 5, channels);
    add_result(s, "out", value_type(s), SHAPE(batch, side, side, filters));
    add_input(s, "x", SHAPE(batch, side + kernel - 1, side + kernel - 1, channels));
    add_input(s, "w", SHAPE(filters, kernel, kernel, channels / groups));
    add_input(s, "bias", SHAPE(filters))->optional = true;
    s->options.conv2d.math = math_of(s);
    s->options.conv2d.geometry.groups = groups;
}

static const struct {
    const char *name;
    void (*make)(sample *);
} makers[] = {
    [CAST] = {"ht_cast", make_elementwise},
    [QUANTIZE] = {"ht_quantize", make_quantize},
    [SCALED_ADD] = {"ht_scaled_add", make_elementwise},
    [REDUCE] = {"ht_reduce", make_elementwise},
    [LAYER_NORM] = {"ht_layer_norm", make_elementwise},
    [RMS_NORM] = {"ht_rms_norm", make_elementwise},
    [RESIDUAL_NORM] = {"ht_layer_norm", make_residual_norm},
    [ROPE] = {"ht_rope", make_rope},
    [SOFTMAX_BLOCK] = {"ht_softmax_block", make_softmax_block},
    [MERGE_BLOCK] = {"ht_merge_block", make_merge_block},
    [MERGE_ATTENTION] = {"ht_merge_attention", make_merge_attention},
    [ADAMW] = {"ht_adamw", make_step},
    [SGD] = {"ht_sgd", make_step},
    [APPEND_KV] = {"ht_append_kv", make_append},
    [ATTENTION] = {"ht_attention", make_attention},
    [LINEAR] = {"ht_linear", make_product},
    [GROUPED_LINEAR] = {"ht_grouped_linear", make_grouped_linear},
    [MATMUL] = {"ht_matmul", make_product},
    [CONV2D] = {"ht_conv2d", make_conv2d},
};

sample *empty_sample(operation op)
{
    sample *s = case_memory(sizeof *s);
    *s = (sample){.operation = op, .name = makers[op].name, .a = 0.9f, .b = -0.3f, .step = 2};
    set_default_options(s);
    return s;
}

static sample *new_sample(operation op, bool large)
{
    sample *s = empty_sample(op);
    s->large = large;
    s->low_bit = large && draw_low_bit(op);
    note("%s; ", s->name);
    makers[op].make(s);
    s->stream.seed = random_bits();
    if (large && op != MERGE_BLOCK && one_in(3)) {
        s->options.common.rounding.stochastic = &s->stream;
        note("stochastic; ");
    }
    if (s->low_bit)
        use_low_bit(s);
    return s;
}

sample *small_sample(operation op)
{
    return new_sample(op, false);
}

sample *large_sample(operation op)
{
    return new_sample(op, true);
}
