/* Casts and quantize give the same bits on every processor, NaN's sign and payload included. The
 * other tests show that the values are right; these digests, taken on x86, tie the builds together.
 */
#include "support/support.h"

static uint64_t digest;

static void add_to_digest(const ht_tensor *tensor, int64_t count)
{
    const uint8_t *bytes = tensor->data;
    for (int64_t i = 0; i < count * type_bytes(tensor->dtype); i++)
        digest = (digest ^ digest >> 32 ^ bytes[i]) * 0x100000001B3;
}

/* Every code of the type, out of order; for f32, every top half over ties and their neighbours. */
static ht_tensor every_code(ht_dtype type, int64_t rows, int64_t columns)
{
    const uint32_t low_halves[] = {0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0xFFFF};
    ht_tensor x = dense_result(type, SHAPE(rows, columns));
    size_t bytes = (size_t)type_bytes(type);
    for (uint32_t i = 0; i < rows * columns; i++) {
        uint32_t code = i * 40503;
        code = type == HT_F32 ? code << 16 | low_halves[i % COUNT_OF(low_halves)] : code;
        memcpy((char *)x.data + i * bytes, &code, bytes);
    }
    return x;
}

static void casts(void)
{
    static const uint64_t digests[VALUE_TYPES] = {
        0xBA8CB0EED3038599, 0x52B5ECA81823B92E, 0x171A707AEECC1501, 0xC61063F1F870CF84,
        0x97F9A26F4A11D5EF, 0x5E6E23B9A3FD901C, 0xABAC424312A6FC93};
    ht_dtype from = HT_F32 + case_index;
    int64_t count = is_fp8(from) ? 4099 : 65539;
    ht_tensor x = every_code(from, 1, count);
    ht_stream stream = {.seed = 7};
    digest = 0;
    for (ht_dtype to = HT_F32; to <= HT_E5M2FNUZ; to++) {
        ht_tensor out = dense_result(to, shape_of(&x));
        for (int mode = 0; mode < 6; mode++) {
            ht_cast_options options = ht_cast_defaults();
            options.rounding = (ht_rounding){mode < 3 ? NULL : &stream, mode % 3};
            MUST(ht_cast(target, &out, &x, &options));
            add_to_digest(&out, count);
        }
    }
    assert_int_equal(digest, digests[case_index]);
}

static void quantized_rows(void)
{
    enum {
        ROWS = 863,
        COLUMNS = 76
    };
    static const uint64_t digests[] = {0x77A736E1FF3F8757, 0x1F3366E7D6CC663E, 0x4886973F4A320B22};
    ht_tensor x = every_code(HT_F32 + case_index, ROWS, COLUMNS);
    ht_tensor scales = dense_result(HT_F32, SHAPE(ROWS, 1));
    digest = 0;
    for (ht_dtype to = HT_F16; to <= HT_E5M2FNUZ; to++) {
        ht_tensor out = ht_scaled(dense_result(to, shape_of(&x)), scales);
        MUST(ht_quantize(target, &out, &x, NULL));
        add_to_digest(&out, ROWS * COLUMNS);
        add_to_digest(&scales, ROWS);
    }
    assert_int_equal(digest, digests[case_index]);
}

static void quantized_weights(void)
{
    enum {
        ROWS = 37,
        COLUMNS = 128
    };
    static const uint64_t digests[] = {0x79A717A56F59BEC9, 0x6DD5EFED8A7B51B0, 0xFFCDBF1D87006961,
                                       0x4D7FB5A2A2EAEAFE};
    const char *const formats[] = {"int4", "int4", "mxfp4", "nvfp4"};
    const ht_dtype types[] = {HT_BF16, HT_F32, HT_E8M0, HT_E4M3FN};
    int64_t group = case_index == 3 ? 16 : 32, groups = COLUMNS / group;
    ht_tensor w = dense_result(HT_F32, SHAPE(ROWS, COLUMNS));
    for (uint32_t i = 0; i < ROWS * COLUMNS; i++)
        ((float *)w.data)[i] = (float)(int32_t)(i * i * 2654435761U) / (float)(1 + i % 61);
    ht_quantized out = {formats[case_index], COLUMNS, dense_result(HT_U8, SHAPE(ROWS, COLUMNS / 2)),
                        group, .scales = dense_result(types[case_index], SHAPE(ROWS, groups))};
    if (case_index == 1)
        out.zeros = dense_result(HT_U8, SHAPE(ROWS, groups));
    if (case_index == 3)
        out.tensor_scale = dense_result(HT_F32, SHAPE(1));
    MUST(ht_quantize_weights(target, &out, &w, NULL));
    digest = 0;
    add_to_digest(&out.codes, ROWS * COLUMNS / 2);
    add_to_digest(&out.scales, ROWS * groups);
    assert_int_equal(digest, digests[case_index]);
}

int main(int argc, char **argv)
{
    const test tests[] = {EACH(casts, VALUE_TYPES), EACH(quantized_rows, 3),
                          EACH(quantized_weights, 4)};
    return run_on_every_target(tests, COUNT_OF(tests), argc, argv);
}
