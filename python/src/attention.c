/* Fused attention, and appending to its caches. */
#include "binding.h"

#include <math.h>

enum {
    Q,
    K,
    V,
    SCALE,
    MASK,
    CAUSAL,
    Q_OFFSET,
    KV_LENGTHS,
    Q_STARTS,
    KV_STARTS,
    PAGES,
    WINDOW,
    SOFTCAP,
    SINKS,
    RETURN_LSE,
    MATH,
    REPORT,
    RESULT
};

/* kv_lengths, q_starts, kv_starts and pages, which both calls take side by side. */
static bool read_sequences(py_call *call, PyObject *const *args, ht_tensor storage[4],
                           const ht_tensor **const options[4])
{
    static const char *const names[] = {"kv_lengths", "q_starts", "kv_starts", "pages"};
    for (size_t i = 0; i < LENGTH(names); i++)
        if (!read_integers(call, args[i], names[i], &storage[i], options[i]))
            return false;
    return true;
}

/* The options, with what they point to. */
typedef struct request {
    ht_attention_options options;
    ht_tensor mask, q_offsets, sequences[4], sinks;
    ht_attention_report report;
} request;

static bool read_scale(py_call *call, PyObject *object, float *scale)
{
    if (object == Py_None)
        return true;
    /* The library would take NaN for its default. */
    return read_number(call, object, "scale", scale) &&
           (!isnan(*scale) || refuse(call, PyExc_ValueError, "scale is NaN"));
}

static bool read_offset(py_call *call, PyObject *object, request *asked)
{
    if (PyLong_Check(object))
        return read_integer(call, object, "q_offset", &asked->options.q_offset);
    if (!PyUnicode_Check(object))
        return read_integers(call, object, "q_offset", &asked->q_offsets,
                             &asked->options.q_offsets);
    asked->options.q_offset = HT_OFFSET_END;
    return is_word(object, "end") ||
           refuse(call, PyExc_ValueError,
                  "q_offset must be an integer, one for each batch entry, or 'end', not %R",
                  object);
}

static bool read_window(py_call *call, PyObject *object, ht_attention_options *options)
{
    PyObject *sides[2] = {Py_None, Py_None};
    if (object != Py_None && !read_two(call, object, "window", sides))
        return false;
    return (sides[0] == Py_None ||
            read_integer(call, sides[0], "window", &options->window_before)) &&
           (sides[1] == Py_None || read_integer(call, sides[1], "window", &options->window_after));
}

static bool read_report(py_call *call, PyObject *object, request *asked)
{
    if (object == Py_None)
        return true;
    asked->report = (ht_attention_report){0};
    asked->options.report = &asked->report;
    return PyObject_TypeCheck(object, package.report) ||
           refuse_type(call, object, "report", "an AttentionReport");
}

static bool add_to_report(py_call *call, PyObject *object, const ht_attention_report *report)
{
    return hold(call, PyObject_CallMethod(object, "_add", "KKK",
                                          (unsigned long long)report->int16_products,
                                          (unsigned long long)report->f32_products,
                                          (unsigned long long)report->bf16_products));
}

static bool read_request(py_call *call, PyObject *const *args, request *asked)
{
    ht_attention_options *options = &asked->options;
    const ht_tensor **const sequences[] = {&options->kv_lengths, &options->q_starts,
                                           &options->kv_starts, &options->pages};
    *options = ht_attention_defaults();
    return read_scale(call, args[SCALE], &options->scale) &&
           read_optional(call, args[MASK], "mask", &asked->mask, &options->mask) &&
           read_flag(call, args[CAUSAL], "causal", &options->causal) &&
           read_offset(call, args[Q_OFFSET], asked) &&
           read_sequences(call, args + KV_LENGTHS, asked->sequences, sequences) &&
           read_window(call, args[WINDOW], options) &&
           (args[SOFTCAP] == Py_None ||
            read_number(call, args[SOFTCAP], "softcap", &options->softcap)) &&
           read_optional(call, args[SINKS], "sinks", &asked->sinks, &options->sinks) &&
           read_math(call, args[MATH], &options->math) && read_report(call, args[REPORT], asked);
}

static void plan_result(ht_tensor *out, const ht_tensor *q, const ht_tensor *k, const ht_tensor *v,
                        const ht_attention_options *options)
{
    plan_like(out, result_type(q), q, q->rank);
    if (!options->q_starts && !options->kv_starts && !options->pages) {
        broadcast_axes(out, q->rank - 3, k, k->rank - 3);
        broadcast_axes(out, q->rank - 3, v, v->rank - 3);
    }
    if (q->rank > 0 && v->rank > 0)
        out->shape[q->rank - 1] = v->shape[v->rank - 1];
}

PyObject *bind_attention(py_call *call, PyObject *const *args)
{
    ht_tensor q, k, v, out, lse;
    request asked;
    bool returns_lse = false;
    if (!read_tensor(call, args[Q], "q", &q) || !read_tensor(call, args[K], "k", &k) ||
        !read_tensor(call, args[V], "v", &v) || !read_request(call, args, &asked) ||
        !read_flag(call, args[RETURN_LSE], "return_lse", &returns_lse))
        return NULL;

    plan_result(&out, &q, &k, &v, &asked.options);
    if (returns_lse)
        plan_like(&lse, HT_F32, &out, out.rank - 1);
    PyObject *result = make_result(call, args + RESULT, &out, &asked.options.rounding);
    if (result && returns_lse) {
        result = with_tensors(call, result, &lse, 1);
        asked.options.lse = &lse;
    }
    if (!result || !begin(call))
        return NULL;

    result = finish(call, ht_attention(call->context, &out, &q, &k, &v, &asked.options), result);
    if (result && asked.options.report && !add_to_report(call, args[REPORT], &asked.report))
        Py_CLEAR(result);
    return result;
}

static bool view_cache(py_call *call, PyObject *object, const char *name, bool given_scales,
                       ht_tensor *cache)
{
    ht_tensor scale;
    return is_scaled(object)
               ? view_scaled(call, object, name, WRITE, given_scales ? READ : WRITE, cache, &scale)
               : view_plain(call, object, name, WRITE, cache);
}

PyObject *bind_append_kv(py_call *call, PyObject *const *args)
{
    enum {
        K_CACHE,
        V_CACHE,
        NEW_K,
        NEW_V,
        SEQUENCES,
        GIVEN_SCALES = SEQUENCES + 4,
        ROUNDING
    };
    ht_tensor k_cache, v_cache, k, v, storage[4];
    ht_append_options options = ht_append_defaults();
    const ht_tensor **const sequences[] = {&options.kv_lengths, &options.q_starts,
                                           &options.kv_starts, &options.pages};
    bool has_v = args[V_CACHE] != Py_None || args[NEW_V] != Py_None;
    if (!read_flag(call, args[GIVEN_SCALES], "given_scales", &options.given_scales) ||
        !view_cache(call, args[K_CACHE], "k_cache", options.given_scales, &k_cache) ||
        !read_tensor(call, args[NEW_K], "k", &k) ||
        (has_v && (!view_cache(call, args[V_CACHE], "v_cache", options.given_scales, &v_cache) ||
                   !read_tensor(call, args[NEW_V], "v", &v))) ||
        !read_sequences(call, args + SEQUENCES, storage, sequences) ||
        !read_rounding(call, args[ROUNDING], args[ROUNDING + 1], &options.rounding) || !begin(call))
        return NULL;
    ht_status status = ht_append_kv(call->context, &k_cache, has_v ? &v_cache : NULL, &k,
                                    has_v ? &v : NULL, &options);
    return finish(call, status, Py_None);
}
