/* FLASH_ATTN_EXT. */
#include "views.h"

#include <string.h>

enum {
    Q,
    K,
    V,
    MASK,
    SINKS,
    ROWS, /* for each sequence, where in a shared cache its keys lie; negative ones are masked */
    SOURCES
};

/* Parameters. Sums are f32 whatever the precision, and the bound is only a hint. */
enum {
    SCALE,
    ALIBI,
    SOFTCAP,
    PRECISION,
    MOST_VISIBLE_KEYS,
    PARAMETERS = 1 << SCALE | 1 << SOFTCAP | 1 << PRECISION | 1 << MOST_VISIBLE_KEYS
};

static float parameter(const node *op, int which)
{
    float value;
    memcpy(&value, &op->op_params[which], sizeof value);
    return value;
}

static bool broadcasts(const node *tensor, const node *q, int axis)
{
    return tensor->ne[axis] == 1 || tensor->ne[axis] == q->ne[axis];
}

static bool takes_cache(const node *cache, const node *q)
{
    return (is_float(cache) || (is_quantized(cache) && leads_in_integers())) &&
           !packed_form(cache) && cache->nb[0] == ggml_type_size(cache->type) &&
           cache->ne[0] <= HT_MAX_HEAD_SIZE && broadcasts(cache, q, 3);
}

/* Attention reads no GGUF blocks, so those are widened on each call. */
static bool needs_staging(const node *op)
{
    return format_of(op->src[K]) || format_of(op->src[V]);
}

/* Copying the cache costs what ggml takes for a few queries on each key head. */
static bool repays_staging(const node *q, const node *k, const node *v)
{
    bool is_slow =
        (format_of(k) && k->type != GGML_TYPE_Q8_0) || (format_of(v) && v->type != GGML_TYPE_Q8_0);
    return q->ne[1] * q->ne[2] >= (is_slow ? 4 : 3) * k->ne[2];
}

static bool takes(const node *op)
{
    const node *q = op->src[Q], *k = op->src[K], *v = op->src[V], *mask = op->src[MASK];
    return uses_only(op, SOURCES, PARAMETERS) && parameter(op, SOFTCAP) >= 0 && is_float(op) &&
           is_float(q) && takes_cache(k, q) && takes_cache(v, q) && k->ne[2] == v->ne[2] &&
           (!needs_staging(op) || repays_staging(q, k, v)) &&
           (mask ? is_float(mask) && broadcasts(mask, q, 2) && broadcasts(mask, q, 3)
                 : !op->src[ROWS]);
}

/* One sequence's keys, by their places in the cache. */
typedef struct {
    const int32_t *rows; /* NULL where they lie side by side */
    int64_t first, count;
} key_list;

/* A negative row is masked, so any will do. */
static int32_t row_of(const key_list *keys, int64_t key)
{
    return keys->rows[key] < 0 ? 0 : keys->rows[key];
}

/* llama.cpp pads a cache with up to 255 keys that its f16 mask hides. */
static int64_t keys_in_use(const node *op, int64_t sequence)
{
    const node *mask = op->src[MASK];
    const uint16_t hidden = 0xFC00;
    if (!mask || mask->type != GGML_TYPE_F16 || mask->ne[2] > 1 || mask->nb[0] != sizeof hidden)
        return op->src[K]->ne[1];
    const char *own = (const char *)mask->data + (size_t)(sequence % mask->ne[3]) * mask->nb[3];
    int64_t used = 0;
    for (int64_t query = op->src[Q]->ne[1] - 1; query >= 0; query--) {
        const uint16_t *row = (const uint16_t *)(own + (size_t)query * mask->nb[1]);
        for (int64_t key = op->src[K]->ne[1]; key > used; key--)
            used = row[key - 1] == hidden ? used : key;
    }
    return used;
}

/* Without the padding at its end. */
static key_list listed_keys(const node *lists, int64_t sequence)
{
    const int32_t *rows =
        (const void *)((const char *)lists->data + (size_t)sequence * lists->nb[1]);
    int64_t count = lists->ne[0];
    while (count > 0 && rows[count - 1] < 0)
        count--;
    return (key_list){rows, 0, count};
}

static key_list keys_of(const node *op, int64_t sequence)
{
    if (!op->src[ROWS])
        return (key_list){.count = keys_in_use(op, sequence)};
    key_list list = listed_keys(op->src[ROWS], sequence);
    for (int64_t i = 0; i < list.count; i++)
        if (list.rows[i] < 0 || list.rows[i] != list.rows[0] + i)
            return list;
    return (key_list){NULL, list.count ? list.rows[0] : 0, list.count};
}

/* What a cache takes in the scratch, gathered and then widened. */
static size_t gathered_bytes(const node *cache, const key_list *keys)
{
    size_t bytes = ggml_row_size(cache->type, cache->ne[0] * cache->ne[2] * keys->count);
    return keys->rows ? GGML_PAD(bytes, 64) : 0;
}

static size_t staged_bytes(const node *cache, const key_list *keys)
{
    size_t values = format_of(cache) ? (size_t)(cache->ne[0] * cache->ne[2] * keys->count) : 0;
    return gathered_bytes(cache, keys) + values * sizeof(float);
}

/* Caches are [keys, heads, channels] here, as llama.cpp's lie. */
static ht_tensor gather(const engine *e, char *to, ht_tensor cache, const key_list *keys)
{
    const int64_t heads = cache.shape[1], size = (int64_t)ht_dtype_size(cache.dtype);
    const int64_t bytes = cache.shape[2] * size;
#pragma omp parallel for num_threads(e->threads)
    for (int64_t key = 0; key < keys->count; key++) {
        int64_t row = row_of(keys, key);
        for (int64_t head = 0; head < heads; head++)
            memcpy(to + (key * heads + head) * bytes,
                   (const char *)cache.data +
                       (row * cache.strides[0] + head * cache.strides[1]) * size,
                   (size_t)bytes);
    }
    return ht_view3(to, cache.dtype, keys->count, heads, cache.shape[2]);
}

/* Q8_0 is also int8 with an f16 scale before each block, and is twice as quick to cast so. */
static ht_status widen(engine *e, const ht_tensor *to, ht_tensor bytes, const node *cache)
{
    if (cache->type != GGML_TYPE_Q8_0) {
        ht_quantized codes = quantized_view_of(cache, ht_transpose(bytes, 0, 1));
        ht_tensor by_head = ht_transpose(*to, 0, 1);
        return ht_cast_quantized(e->context, &by_head, &codes, NULL);
    }
    const int64_t block = ggml_blck_size(cache->type), pitch = (int64_t)ggml_type_size(cache->type);
    ht_tensor out =
        ht_view4(to->data, HT_F32, to->shape[0], to->shape[1], to->shape[2] / block, block);
    ht_tensor codes = ht_view((char *)bytes.data + sizeof(ggml_fp16_t), HT_I8, 4, out.shape);
    ht_tensor scales = ht_slice(ht_view(bytes.data, HT_F16, 4, out.shape), 3, 0, 1);
    for (int axis = 0; axis < 3; axis++) {
        codes.strides[axis] = axis < 2 ? bytes.strides[axis] : pitch;
        scales.strides[axis] = codes.strides[axis] / (int64_t)sizeof(ggml_fp16_t);
    }
    codes = ht_scaled(codes, scales);
    return ht_cast(e->context, &out, &codes, NULL);
}

/* Gives a sequence's [heads, keys, channels] in a type that attention reads. */
static ht_status stage(engine *e, ht_tensor *staged, char *scratch, const node *cache,
                       int64_t sequence, const key_list *keys)
{
    ht_tensor all = ht_transpose(ht_select(view_of(cache, 4), 0, sequence % cache->ne[3]), 0, 1);
    ht_tensor own = keys->rows ? gather(e, scratch, all, keys)
                               : ht_slice(all, 0, keys->first, keys->first + keys->count);
    if (format_of(cache)) {
        ht_tensor wide = ht_view3(scratch + gathered_bytes(cache, keys), HT_F32, keys->count,
                                  cache->ne[2], cache->ne[0]);
        TRY(widen(e, &wide, own, cache));
        own = wide;
    }
    *staged = ht_transpose(own, 0, 1);
    return HT_OK;
}

/* One sequence's share of a batch, which may broadcast; or all of it, for a sequence of -1. */
static ht_tensor share_of(ht_tensor all, int64_t sequence)
{
    return sequence < 0 ? all : ht_select(all, 0, sequence % all.shape[0]);
}

static ht_status attend(engine *e, const node *op, const ht_tensor *k, const ht_tensor *v,
                        int64_t sequence, ht_attention_options options)
{
    ht_tensor out = share_of(ht_transpose(view_of(op, 4), 1, 2), sequence);
    ht_tensor q = share_of(view_of(op->src[Q], 4), sequence), mask, sinks;
    options.math = math_of_attention(op);
    options.scale = parameter(op, SCALE);
    if (parameter(op, SOFTCAP) > 0)
        options.softcap = parameter(op, SOFTCAP);
    if (op->src[MASK]) { /* which may be padded */
        mask = ht_slice(share_of(view_of(op->src[MASK], 4), sequence), -2, 0, op->src[Q]->ne[1]);
        mask =
            ht_slice(mask, -1, 0, options.pages ? options.pages->shape[1] : k->shape[k->rank - 2]);
        options.mask = &mask;
    }
    if (op->src[SINKS]) {
        sinks = view_of(op->src[SINKS], 1);
        options.sinks = &sinks;
    }
    return ht_attention(e->context, &out, &q, k, v, &options);
}

/* The rows of a shared cache are pages of one key. */
static ht_status attend_by_rows(engine *e, const node *op, ht_tensor k, ht_tensor v)
{
    const int64_t sequences = op->ne[3], most = op->src[ROWS]->ne[0];
    int32_t *lengths = (void *)get_scratch(e, (size_t)(sequences * (most + 1)) * sizeof *lengths);
    if (!lengths)
        return HT_NO_RESOURCES;
    int32_t *table = lengths + sequences;
    for (int64_t sequence = 0; sequence < sequences; sequence++) {
        key_list list = listed_keys(op->src[ROWS], sequence);
        lengths[sequence] = (int32_t)list.count;
        for (int64_t key = 0; key < list.count; key++)
            table[sequence * most + key] = row_of(&list, key);
    }
    ht_tensor pages = ht_view2(table, HT_I32, sequences, most);
    ht_tensor kv_lengths = ht_view1(lengths, HT_I32, sequences);
    ht_attention_options options = ht_attention_defaults();
    options.pages = &pages;
    options.kv_lengths = &kv_lengths;
    k = ht_transpose(k, 0, 2);
    v = ht_transpose(v, 0, 2);
    return attend(e, op, &k, &v, -1, options);
}

static ht_status run(engine *e, const node *op)
{
    const node *k = op->src[K], *v = op->src[V];
    ht_tensor keys = view_of(k, 4), values = view_of(v, 4);
    if (!needs_staging(op))
        return op->src[ROWS] ? attend_by_rows(e, op, keys, values)
                             : attend(e, op, &keys, &values, -1, ht_attention_defaults());
    for (int64_t sequence = 0; sequence < op->ne[3]; sequence++) {
        key_list list = keys_of(op, sequence);
        char *scratch = get_scratch(e, staged_bytes(k, &list) + staged_bytes(v, &list));
        if (!scratch)
            return HT_NO_RESOURCES;
        TRY(stage(e, &keys, scratch, k, sequence, &list));
        TRY(stage(e, &values, scratch + staged_bytes(k, &list), v, sequence, &list));
        TRY(attend(e, op, &keys, &values, sequence, ht_attention_defaults()));
    }
    return HT_OK;
}

const operation flash_attention = {takes, run};
