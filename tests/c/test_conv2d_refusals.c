/* What ht_conv2d refuses. */
#include "support/layers.h"
#include "support/support.h"

static void refuses_a_bad_geometry(void)
{
    layer l = plain_layer(SHAPE(1, 5, 5, 6), 4, 3, 1, 0);
    ht_tensor x = dense_input(HT_F16, zeros(l.x)), w = dense_input(HT_F16, zeros(l.w));
    ht_tensor out = dense_result(HT_F16, place_layer(&l).out);
    ht_conv2d_options options = ht_conv2d_defaults();
    ht_conv_geometry *g = &options.geometry;
    const struct {
        int64_t *field, value;
        const char *word;
    } bad[] = {
        {&g->stride[0], 0, "stride"},
        {&g->stride[1], -1, "stride"},
        {&g->dilation[1], 0, "dilation"},
        {&g->dilation[0], 3, "7|dilation"},
        {&g->dilation[0], INT64_MAX, "dilation|overflow|large"},
        {&g->padding[1][0], -1, "padding"},
        {&g->padding[0][1], INT64_MAX, "padding|overflow|large"},
        {&g->padding[0][0], HT_SAME_PADDING, "padding"},
        {&g->groups, 0, "groups"},
        {&g->groups, 2, "group|channels"},
        {&g->groups, 5, "groups"},
    };
    for (int i = 0; i < COUNT_OF(bad); i++) {
        *g = l.geometry;
        *bad[i].field = bad[i].value;
        int64_t shape[4];
        REFUSE(ht_conv2d_shape(shape, l.x.n, l.w.n, g), HT_BAD_VALUE, bad[i].word);
        REFUSE(ht_conv2d(target, &out, &x, &w, NULL, &options), HT_BAD_VALUE, "ht_conv2d",
               bad[i].word);
    }
}

static void refuses_a_packed_weight_made_for_something_else(void)
{
    ht_tensor x = dense_input(HT_F16, zeros(SHAPE(1, 5, 5, 6)));
    ht_tensor w = dense_input(HT_F16, zeros(SHAPE(4, 3, 3, 6)));
    ht_tensor out = dense_result(HT_F16, SHAPE(1, 3, 3, 4));
    ht_pack_options options = ht_pack_defaults();
    options.geometry.stride[0] = options.geometry.stride[1] = 2;
    ht_packed *packed;
    MUST(ht_pack(target, &packed, &w, &options));
    REFUSE(ht_conv2d_packed(target, &out, &x, packed, NULL, NULL), HT_BAD_VALUE, "stride");
    ht_packed_destroy(packed);

    ht_tensor matrix = ht_view2(w.data, HT_F16, 4, 54);
    MUST(ht_pack(target, &packed, &matrix, NULL));
    REFUSE(ht_conv2d_packed(target, &out, &x, packed, NULL, NULL), HT_BAD_VALUE, "w", "linear");
    ht_packed_destroy(packed);
}

int main(int argc, char **argv)
{
    const test tests[] = {
        ONCE(refuses_a_bad_geometry),
        ONCE(refuses_a_packed_weight_made_for_something_else),
    };
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
