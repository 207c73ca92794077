/* Checks how a call's sequences are laid out, and finds each one. */
#include "attention/batch.h"

#include "core/overlap.h"
#include "formats/operand.h"

enum {
    Q,
    K,
    V
};

/* Along the last axis of a vector, or of a matrix's `row`. */
static ht_integers integers_of(const ht_tensor *tensor, int64_t row)
{
    int64_t bytes = ht_element_bytes(tensor->dtype);
    const char *data = tensor->data;
    if (ht_length_of(tensor, 0) > 0) /* or its data may be NULL */
        data += row * tensor->strides[0] * bytes;
    return (ht_integers){data, tensor->strides[tensor->rank - 1] * bytes, tensor->dtype == HT_I64};
}

/* Gives a tensor these axes before its last three. */
static void stretch(ht_tensor *tensor, int rank, const int64_t *batch)
{
    int64_t shape[HT_MAX_RANK];
    for (int axis = 0; axis < rank + 3; axis++)
        shape[axis] = axis < rank ? batch[axis] : ht_length_of(tensor, rank + 2 - axis);
    if (ht_has_shape(tensor, rank + 3, shape))
        return;
    ht_tensor given = *tensor;
    ht_broadcast(tensor, &given, rank + 3, shape);
}

static ht_status check_padded(const char *operation, ht_batch *batch, ht_tensor *const tensors[3],
                              const char *const names[3])
{
    ht_tensor *q = tensors[Q], *k = tensors[K], *v = tensors[V];
    if (q->rank < 2 || k->rank != q->rank || v->rank != q->rank)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s, %s and %s have ranks %d, %d and %d, but need one rank of at least 2",
                       names[Q], names[K], names[V], q->rank, k->rank, v->rank);
    batch->rank = q->rank > 3 ? q->rank - 3 : 0;
    for (int axis = 0; axis < batch->rank; axis++) {
        int64_t length = 1;
        for (int i = Q; i <= V; i++) {
            int64_t own = tensors[i]->shape[axis];
            if (own != 1 && length != 1 && own != length)
                return HT_FAIL(HT_BAD_VALUE, operation,
                               "%s, %s and %s have the unlike batches %s, %s and %s", names[Q],
                               names[K], names[V], ht_shape_text(batch->rank, q->shape).text,
                               ht_shape_text(batch->rank, k->shape).text,
                               ht_shape_text(batch->rank, v->shape).text);
            length = own != 1 ? own : length;
        }
        batch->shape[axis] = length;
    }
    for (int i = Q; i <= V; i++)
        stretch(tensors[i], batch->rank, batch->shape);
    return HT_OK;
}

/* Starts or a page table. The first that is checked sets the number of sequences. */
static ht_status count_sequences(const char *operation, const char *name, const ht_tensor *list,
                                 int rank, ht_batch *batch)
{
    if (!list)
        return HT_OK;
    HT_TRY(ht_check_plain(operation, name, list, HT_INTEGER_TYPES));
    if (list->rank != rank || (rank == 1 && list->shape[0] == 0))
        return HT_FAIL(HT_BAD_VALUE, operation, "%s has shape %s, but must be %s", name,
                       ht_shape_text(list->rank, list->shape).text,
                       rank == 1 ? "[sequences + 1]" : "[sequences, most pages]");
    int64_t count = list->shape[0] - (rank == 1);
    if (batch->rank == 1 && count != batch->shape[0])
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s is for %" PRId64 " sequences but q_starts for %" PRId64, name, count,
                       batch->shape[0]);
    batch->rank = 1;
    batch->shape[0] = count;
    return HT_OK;
}

static ht_status check_starts(const char *operation, const char *name, const ht_tensor *starts,
                              const char *tensor_name, const ht_tensor *tensor)
{
    if (!starts)
        return HT_OK;
    ht_integers row = integers_of(starts, 0);
    int64_t last = starts->shape[0] - 1, tokens = ht_length_of(tensor, 1);
    if (ht_integer(&row, 0) != 0 || ht_integer(&row, last) != tokens)
        return HT_FAIL(HT_BAD_VALUE, operation,
                       "%s runs from %" PRId64 " to %" PRId64
                       ", but must run from 0 to the %" PRId64 " tokens of %s",
                       name, ht_integer(&row, 0), ht_integer(&row, last), tokens, tensor_name);
    for (int64_t i = 1; i <= last; i++)
        if (ht_integer(&row, i) < ht_integer(&row, i - 1))
            return HT_FAIL(HT_BAD_VALUE, operation,
                           "%s falls from %" PRId64 " to %" PRId64 " at entry %" PRId64, name,
                           ht_integer(&row, i - 1), ht_integer(&row, i), i);
    return HT_OK;
}

static ht_status refuse_layout(const char *operation, const char *name, const ht_tensor *tensor,
                               const char *wanted)
{
    return HT_FAIL(HT_BAD_VALUE, operation, "%s has shape %s, but must be %s", name,
                   ht_shape_text(tensor->rank, tensor->shape).text, wanted);
}

/* One of the tensors of a call that is not all padded. Only keys and values may be broadcast. */
static ht_status check_tokens(const char *operation, const char *name, ht_tensor *tensor,
                              bool is_packed, bool may_broadcast, const ht_batch *batch)
{
    int64_t entries = is_packed ? 1 : batch->shape[0], own = ht_length_of(tensor, 3);
    if (tensor->rank < 2 || tensor->rank > 4 || (own != entries && !(own == 1 && may_broadcast)))
        return refuse_layout(operation, name, tensor,
                             is_packed
                                 ? "[heads, tokens, channels], as it is packed"
                                 : "[sequences, heads, tokens, channels], as it has no starts");
    stretch(tensor, 1, &entries);
    return HT_OK;
}

static ht_status check_ragged(const char *operation, ht_batch *batch, ht_tensor *const tensors[3],
                              const char *const names[3])
{
    const ht_batch_options *given = &batch->given;
    if (given->kv_starts && given->pages)
        return HT_FAIL(HT_BAD_VALUE, operation, "kv_starts and pages are both given");
    HT_TRY(count_sequences(operation, "q_starts", given->q_starts, 1, batch));
    HT_TRY(count_sequences(operation, "kv_starts", given->kv_starts, 1, batch));
    HT_TRY(count_sequences(operation, "pages", given->pages, 2, batch));
    HT_TRY(check_tokens(operation, names[Q], tensors[Q], given->q_starts, false, batch));
    for (int i = K; i <= V; i++)
        if (!given->pages)
            HT_TRY(check_tokens(operation, names[i], tensors[i], given->kv_starts, true, batch));
        else if (tensors[i]->rank != 4)
            return refuse_layout(operation, names[i], tensors[i],
                                 "[pages, heads, page, channels], as it is paged");
    if (tensors[K]->shape[0] != tensors[V]->shape[0])
        return HT_FAIL(HT_BAD_VALUE, operation, "%s has %" PRId64 " pages but %s has %" PRId64,
                       names[K], tensors[K]->shape[0], names[V], tensors[V]->shape[0]);
    HT_TRY(check_starts(operation, "q_starts", given->q_starts, names[Q], tensors[Q]));
    return check_starts(operation, "kv_starts", given->kv_starts, names[K], tensors[K]);
}

ht_status ht_check_per_sequence(const char *operation, const char *name, ht_tensor *stretched,
                                const ht_tensor *tensor, const ht_batch *batch)
{
    HT_TRY(ht_check_plain(operation, name, tensor, HT_INTEGER_TYPES));
    /* A call without batch axes is a batch of one, so it may be given a list of one. */
    ht_tensor given = *tensor;
    given.rank = ht_element_count(tensor) == 1 ? 0 : tensor->rank;
    return ht_check_broadcast(operation, name, stretched, &given, HT_INTEGER_TYPES, batch->rank,
                              batch->shape);
}

int64_t ht_entry_of(const ht_tensor *per_sequence, const ht_batch *batch, int64_t number)
{
    int64_t index[HT_MAX_RANK];
    ht_unravel(index, number, batch->rank, batch->shape);
    return ht_integer_at(per_sequence, index);
}

/* Moves `index` to a sequence's first token, and returns how many it has room for. */
static int64_t find_tokens(int64_t *index, const ht_tensor *starts, int64_t padded, int64_t number)
{
    if (!starts)
        return padded;
    ht_integers row = integers_of(starts, 0);
    index[0] = 0;
    index[2] = ht_integer(&row, number);
    return ht_integer(&row, number + 1) - index[2];
}

/* With all the keys that it has room for. */
static void place_whole(ht_sequence *sequence, const ht_batch *batch, int64_t number)
{
    *sequence = (ht_sequence){.number = number};
    ht_unravel(sequence->query_index, number, batch->rank, batch->shape);
    if (!batch->given.pages)
        ht_unravel(sequence->key_index, number, batch->rank, batch->shape);
    sequence->queries =
        find_tokens(sequence->query_index, batch->given.q_starts, batch->queries, number);
    sequence->keys = find_tokens(sequence->key_index, batch->given.kv_starts, batch->keys, number);
}

void ht_place_sequence(ht_sequence *sequence, const ht_batch *batch, int64_t number)
{
    place_whole(sequence, batch, number);
    if (batch->given.kv_lengths)
        sequence->keys = ht_entry_of(&batch->kv_lengths, batch, number);
}

static ht_status check_lengths(const char *operation, ht_batch *batch)
{
    const ht_tensor *given = batch->given.kv_lengths;
    HT_TRY(ht_check_per_sequence(operation, "kv_lengths", &batch->kv_lengths, given, batch));
    for (int64_t number = 0; number < batch->sequences; number++) {
        ht_sequence whole;
        place_whole(&whole, batch, number);
        int64_t length = ht_entry_of(&batch->kv_lengths, batch, number);
        if (length < 0 || length > whole.keys)
            return HT_FAIL(HT_BAD_VALUE, operation,
                           "kv_lengths has %" PRId64 " at entry %" PRId64 ", outside 0 to %" PRId64,
                           length, number, whole.keys);
    }
    return HT_OK;
}

/* Entries past a sequence's length are never read, so they may hold anything. */
static ht_status check_pages(const char *operation, const ht_batch *batch, const ht_tensor *k)
{
    int64_t pages = k->shape[0], page = ht_max(k->shape[2], 1);
    for (int64_t number = 0; number < batch->sequences; number++) {
        ht_sequence sequence;
        ht_place_sequence(&sequence, batch, number);
        ht_integers table = integers_of(batch->given.pages, number);
        int64_t first =
            batch->given.uses_last_keys ? ht_max(sequence.keys - sequence.queries, 0) : 0;
        for (int64_t entry = first / page,
                     used = first < sequence.keys ? ht_ceil_div(sequence.keys, page) : 0;
             entry < used; entry++)
            if ((uint64_t)ht_integer(&table, entry) >= (uint64_t)pages)
                return HT_FAIL(HT_BAD_VALUE, operation,
                               "pages has %" PRId64 " at [%" PRId64 ", %" PRId64
                               "], but the cache has %" PRId64 " pages",
                               ht_integer(&table, entry), number, entry, pages);
    }
    return HT_OK;
}

ht_status ht_check_batch(const char *operation, ht_batch *batch, ht_batch_options given,
                         ht_tensor *q, ht_tensor *k, ht_tensor *v, const char *const names[3])
{
    ht_tensor *const tensors[] = {q, k, v};
    batch->given = given;
    batch->rank = 0;
    HT_TRY((ht_is_padded(batch) ? check_padded : check_ragged)(operation, batch, tensors, names));
    batch->sequences = 1;
    for (int axis = 0; axis < batch->rank; axis++)
        if (__builtin_mul_overflow(batch->sequences, batch->shape[axis], &batch->sequences))
            return HT_FAIL(HT_BAD_VALUE, operation, "the number of sequences overflows");
    batch->queries = ht_length_of(q, 1);
    batch->keys = ht_length_of(k, 1);
    if (ht_length_of(v, 1) != batch->keys)
        return HT_FAIL(HT_BAD_VALUE, operation, "%s has %" PRId64 " keys but %s has %" PRId64,
                       names[K], batch->keys, names[V], ht_length_of(v, 1));
    if (given.pages && (__builtin_mul_overflow(batch->keys, given.pages->shape[1], &batch->keys) ||
                        batch->keys > HT_MAX_EXTENT))
        return HT_FAIL(HT_BAD_VALUE, operation, "the number of keys in pages overflows");
    if (given.kv_lengths)
        HT_TRY(check_lengths(operation, batch));
    return given.pages ? check_pages(operation, batch, k) : HT_OK;
}

ht_status ht_check_apart_from_batch(const char *operation, const char *name,
                                    const ht_tensor *result, const ht_batch *batch)
{
    const ht_batch_options *given = &batch->given;
    HT_TRY(ht_check_apart(operation, name, result, "q_starts", given->q_starts));
    HT_TRY(ht_check_apart(operation, name, result, "kv_starts", given->kv_starts));
    HT_TRY(ht_check_apart(operation, name, result, "pages", given->pages));
    return ht_check_apart(operation, name, result, "kv_lengths", given->kv_lengths);
}

void ht_place_stack(ht_stack *stack, const ht_tensor *tensor, const int64_t *index, int axis)
{
    ht_place_matrix(&stack->first, tensor, index, tensor->rank - 2, tensor->rank - 1);
    stack->stride = tensor->strides[axis] * ht_element_bytes(tensor->dtype);
    if (tensor->scales.data)
        stack->scales = ht_matrix_at(tensor, index, axis, HT_NO_AXIS).scales.rows;
}

void ht_place_cache(ht_cache *cache, const ht_tensor *tensor, const ht_batch *batch,
                    const ht_sequence *sequence)
{
    const ht_tensor *pages = batch->given.pages;
    ht_place_stack(&cache->pages, tensor, sequence->key_index, 0);
    cache->table = pages ? integers_of(pages, sequence->number) : (ht_integers){0};
}
