/* The calls that touch no elements, and so can be given any numbers at all. */
#include "cases.h"
#include "draft.h"

#include "support/hooks.h"

static void view_any_shape(void)
{
    int rank = (int)mostly_between(0, HT_MAX_RANK);
    int64_t shape[HT_MAX_RANK];
    double room = rank >= 0 && rank <= HT_MAX_RANK ? 1 : INFINITY;
    for (int axis = 0; axis < HT_MAX_RANK; axis++) {
        shape[axis] = mostly_between(0, 300);
        room *= axis >= rank ? 1 : shape[axis] < 0 ? INFINITY : fmax((double)shape[axis], 1);
    }
    ht_dtype type = (ht_dtype)mostly_between(HT_F32, HT_U8);
    ht_tensor view = ht_view(shape, type, rank, shape);
    if (room > 0x1p63)
        assert_int_equal(view.dtype, HT_NO_TYPE);
    if (room < 0x1p63)
        assert_true(view.dtype == type && view.rank == rank);
    bool known = ht_dtype_size(type) > 0;
    assert_int_equal(ht_dtype_name(type) != NULL, known);
    assert_int_equal(ht_dtype_from_name(ht_dtype_name(type)), known ? type : HT_NO_TYPE);
    ht_transpose(view, 0, -1);

    const int64_t *n = shape;
    const ht_tensor by_rank[] = {
        view, ht_view1(shape, type, n[0]), ht_view2(shape, type, n[0], n[1]),
        ht_view3(shape, type, n[0], n[1], n[2]), ht_view4(shape, type, n[0], n[1], n[2], n[3])};
    if (rank >= 1 && rank < COUNT_OF(by_rank))
        assert_memory_equal(&by_rank[rank], &view, sizeof view);
}

static void shape_any_convolution(void)
{
    int64_t groups = mostly_between(1, 2), x[4], w[4], out[4] = {-1, -1, -1, -1};
    for (int axis = 0; axis < 4; axis++) {
        x[axis] = mostly_between(8, 30);
        w[axis] = mostly_between(1, 4);
    }
    x[3] = (int64_t)((uint64_t)w[3] * (uint64_t)groups);
    ht_conv_geometry geometry = {.groups = groups};
    for (int i = 0; i < 4; i++) {
        (i < 2 ? geometry.stride : geometry.dilation)[i % 2] = mostly_between(1, 3);
        geometry.padding[i / 2][i % 2] = mostly_between(0, 2);
    }
    ht_status status = ht_conv2d_shape(out, x, w, &geometry);
    if (status != HT_OK) {
        assert_refused(status, "the call", HT_BAD_VALUE, (const char *[]){"ht_conv2d", NULL});
        assert_true(out[0] == -1 && out[1] == -1 && out[2] == -1 && out[3] == -1);
        return;
    }
    assert_true(out[0] == x[0] && out[3] == w[0]);
    for (int axis = 0; axis < 2; axis++) {
        const int64_t *padding = geometry.padding[axis];
        int64_t reach = (w[1 + axis] - 1) * geometry.dilation[axis] + 1;
        if (padding[0] == HT_SAME_PADDING)
            continue;
        int64_t spare = x[1 + axis] + padding[0] + padding[1] - reach;
        assert_true(spare >= 0 && out[1 + axis] == spare / geometry.stride[axis] + 1);
    }
}

static void create_any_context(void)
{
    ledger book = {0};
    ht_context_options options = ht_context_defaults();
    options.allocator = booked_allocator(&book);
    options.threads = (int)mostly_between(1, HT_MAX_THREADS);
    const char *isa = ht_isa_name((int)mostly_between(0, 2));
    char *unknown = memset(case_memory(2000), '%', (size_t)random_between(0, 1999));
    options.isa = isa ? isa : unknown;
    bool automatic = options.threads == HT_AUTO_THREADS;
    bool sound = isa && (automatic || (options.threads >= 1 && options.threads <= HT_MAX_THREADS));

    ht_context *context = NULL;
    ht_status status = ht_context_create(&context, &options);
    if (sound) {
        MUST(status);
        assert_string_equal(ht_isa(context), isa);
        assert_true(automatic || ht_get_num_threads(context) == options.threads);
    } else {
        assert_refused(status, "the call", HT_BAD_VALUE, (const char *[]){"isa|threads", NULL});
        assert_null(context);
    }
    ht_context_destroy(context);
    assert_settled(&book);
}

void any_query(void)
{
    view_any_shape();
    shape_any_convolution();
    create_any_context();
}
