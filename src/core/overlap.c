/* Decides whether tensors share bytes: by their ranges if it can, and else by a search. */
#include "core/overlap.h"

#include "core/common.h"
#include "core/error.h"
#include "core/view.h"

/* Two elements share a byte when a sum of strides, each taken between 0 and `most` times, falls in
 * a short range. That is a knapsack problem, but an easy one for strides that come from slicing. */
typedef struct {
    int64_t stride, most;
} term;

typedef struct {
    term terms[2 * HT_MAX_RANK]; /* by falling stride */
    int count;
    int64_t steps_left;
} knapsack;

typedef enum {
    APART,
    SHARED,
    UNDECIDED
} verdict;

enum {
    SEARCH_STEPS = 1 << 20
};

static void insert_term(knapsack *sum, int64_t stride, int64_t most)
{
    int at = sum->count++;
    for (; at > 0 && sum->terms[at - 1].stride < stride; at--)
        sum->terms[at] = sum->terms[at - 1];
    sum->terms[at] = (term){stride, most};
}

static void add_axes(knapsack *sum, const ht_tensor *tensor)
{
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] > 1 && tensor->strides[axis] != 0)
            insert_term(sum, ht_abs(tensor->strides[axis]) * ht_element_bytes(tensor->dtype),
                        tensor->shape[axis] - 1);
}

/* A term whose stride a finer one divides, and fills without gaps, only extends the finer one. */
static void fuse_terms(knapsack *sum)
{
    int kept = 0;
    for (int i = 0; i < sum->count; i++) {
        term fine = sum->terms[i];
        for (; kept > 0; kept--) {
            term coarse = sum->terms[kept - 1];
            if (coarse.stride % fine.stride != 0 || coarse.stride / fine.stride > fine.most + 1)
                break;
            fine.most += coarse.stride / fine.stride * coarse.most;
        }
        sum->terms[kept++] = fine;
    }
    sum->count = kept;
}

static int64_t gcd(int64_t a, int64_t b)
{
    while (b != 0) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Whether the terms from `first` on can sum to between `low` and `high`. */
// NOLINTNEXTLINE(misc-no-recursion): one level per axis
static verdict search(knapsack *sum, int first, int64_t low, int64_t high)
{
    if (high < 0 || low <= 0 || first == sum->count)
        return low <= 0 && high >= 0 ? SHARED : APART;
    term head = sum->terms[first];
    int64_t reach = 0, divisor = head.stride;
    for (int i = first + 1; i < sum->count; i++) {
        reach += sum->terms[i].stride * sum->terms[i].most;
        divisor = gcd(divisor, sum->terms[i].stride);
    }
    if (high / divisor * divisor < low)
        return APART;

    int64_t most = ht_min(head.most, high / head.stride);
    for (int64_t n = ht_ceil_div(ht_max(low - reach, 0), head.stride); n <= most; n++) {
        if (--sum->steps_left < 0)
            return UNDECIDED;
        verdict found = search(sum, first + 1, low - n * head.stride, high - n * head.stride);
        if (found != APART)
            return found;
    }
    return APART;
}

/* The addresses of the lowest and the highest byte. */
typedef struct {
    uintptr_t first, last;
} byte_range;

static inline bool ranges_meet(byte_range a, byte_range b)
{
    return a.last >= b.first && b.last >= a.first;
}

/* `reach` is the sum of the elements' steps to the end of each axis, and `below` that of the
 * negative ones. */
static inline byte_range bytes_around(const void *data, ht_dtype dtype, int64_t below,
                                      int64_t reach)
{
    int64_t size = ht_element_bytes(dtype);
    return (byte_range){(uintptr_t)data + (uintptr_t)(below * size),
                        (uintptr_t)data + (uintptr_t)((reach - below + 1) * size - 1)};
}

static inline byte_range bytes_of(const ht_tensor *tensor)
{
    int64_t below = 0, reach = 0;
    for (int64_t axis = 0; axis < tensor->rank; axis++) {
        int64_t step = (tensor->shape[axis] - 1) * tensor->strides[axis];
        below += ht_min(step, 0);
        reach += step;
    }
    return bytes_around(tensor->data, tensor->dtype, below, reach);
}

static inline byte_range bytes_of_scales(const ht_tensor *tensor)
{
    int64_t below = 0, reach = 0;
    for (int64_t axis = 0; axis < tensor->rank; axis++) {
        int64_t step = (ht_scales_along(tensor, axis) - 1) * tensor->scales.strides[axis];
        below += ht_min(step, 0);
        reach += step;
    }
    return bytes_around(tensor->scales.data, tensor->scales.dtype, below, reach);
}

/* Steps up from a's lowest byte and down from b's highest, `distance` above it, until they meet. */
static verdict compare_interleaved(const ht_tensor *a, const ht_tensor *b, int64_t distance)
{
    if (ht_element_count(a) == 0 || ht_element_count(b) == 0)
        return APART;
    knapsack sum = {.steps_left = SEARCH_STEPS};
    add_axes(&sum, a);
    add_axes(&sum, b);
    fuse_terms(&sum);
    int64_t slack = ht_element_bytes(a->dtype) + ht_element_bytes(b->dtype) - 2;
    return search(&sum, 0, distance - slack, distance);
}

static verdict compare(const ht_tensor *a, const ht_tensor *b)
{
    byte_range in_a = bytes_of(a), in_b = bytes_of(b);
    if (!ranges_meet(in_a, in_b))
        return APART;
    return compare_interleaved(a, b, (int64_t)(in_b.last - in_a.first));
}

/* Whether each axis steps past all of the later ones, as in any slice of a row-major array. */
static bool is_nested(const ht_tensor *tensor)
{
    int64_t reach = 0;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        int64_t stride = ht_abs(tensor->strides[axis]);
        if (tensor->shape[axis] > 1 && stride <= reach)
            return false;
        reach += (tensor->shape[axis] - 1) * stride;
    }
    return true;
}

static __attribute__((noinline)) verdict compare_with_itself(const ht_tensor *tensor)
{
    if (ht_element_count(tensor) == 0)
        return APART;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] > 1 && tensor->strides[axis] == 0)
            return SHARED;

    /* Two indices differ first on some axis, by 1 or more, and either way on the finer ones. */
    knapsack sum;
    sum.count = 0;
    sum.steps_left = SEARCH_STEPS;
    add_axes(&sum, tensor);
    int64_t finer_reach = 0;
    for (int i = sum.count - 1; i >= 0; i--) {
        term axis = sum.terms[i];
        int64_t target = finer_reach - axis.stride;
        sum.terms[i].most = axis.most - 1;
        verdict found = target < 0 ? APART : search(&sum, i, target, target);
        if (found != APART)
            return found;
        sum.terms[i].most = 2 * axis.most;
        finer_reach += axis.stride * axis.most;
    }
    return APART;
}

static ht_status report(verdict found, const char *operation, const char *name, const char *other,
                        const char *part)
{
    if (found == APART)
        return HT_OK;
    return HT_FAIL(HT_BAD_VALUE, operation, "%s %s %s%s in memory", name,
                   found == SHARED ? "overlaps"
                                   : "has strides too tangled to rule out overlap with",
                   other, part);
}

ht_status ht_check_no_self_overlap(const char *operation, const char *name, const ht_tensor *tensor)
{
    if (is_nested(tensor))
        return HT_OK;
    return report(compare_with_itself(tensor), operation, name, "itself", "");
}

static bool same_elements(const ht_tensor *a, const ht_tensor *b)
{
    bool same = a->data == b->data && a->rank == b->rank &&
                ht_element_bytes(a->dtype) == ht_element_bytes(b->dtype);
    for (int axis = 0; same && axis < a->rank; axis++)
        same = a->shape[axis] == b->shape[axis] &&
               (a->shape[axis] == 1 || a->strides[axis] == b->strides[axis]);
    return same;
}

static __attribute__((noinline)) ht_status
check_closely(const char *operation, const char *result_name, const ht_tensor *result,
              const char *other_name, const ht_tensor *other, bool may_be_same)
{
    if (!may_be_same || !same_elements(result, other))
        HT_TRY(report(compare(result, other), operation, result_name, other_name, ""));
    if (!other->scales.data)
        return HT_OK;
    ht_tensor scales = ht_scales_view(other);
    return report(compare(result, &scales), operation, result_name, other_name, "'s scales");
}

static inline __attribute__((always_inline)) bool are_far_apart(const ht_tensor *result,
                                                                const ht_tensor *other)
{
    if (!result || !other)
        return true;
    byte_range written = bytes_of(result);
    return !ranges_meet(written, bytes_of(other)) &&
           !(other->scales.data && ranges_meet(written, bytes_of_scales(other)));
}

ht_status ht_check_apart(const char *operation, const char *result_name, const ht_tensor *result,
                         const char *other_name, const ht_tensor *other)
{
    if (are_far_apart(result, other))
        return HT_OK;
    return check_closely(operation, result_name, result, other_name, other, false);
}

ht_status ht_check_same_or_apart(const char *operation, const char *result_name,
                                 const ht_tensor *result, const char *other_name,
                                 const ht_tensor *other)
{
    if (are_far_apart(result, other))
        return HT_OK;
    return check_closely(operation, result_name, result, other_name, other, true);
}
