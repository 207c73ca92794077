/* What test-backend-ops does not reach: packed weights, hints, and refusals.
 * Usage: test_back_end libggml-cpu.so libggml-halftile.so */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <dlfcn.h>
#include <ggml-alloc.h>
#include <ggml-backend-impl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define GGMLS(name) (__extension__(__typeof__(name) *) dlsym(RTLD_NEXT, #name))

typedef struct ggml_tensor tensor;

enum {
    K = 512,
    N = 72,
    EXPERTS = 3
};

static const enum ggml_type types[] = {GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q5_0,
                                       GGML_TYPE_Q4_K, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K,
                                       GGML_TYPE_MXFP4};
#define EACH_TYPE(type) for (const enum ggml_type *(type) = types; (type) < *(&types + 1); (type)++)

static const char *back_end_path, *other_version, *other_commit;
static int operator_shift;
static ggml_backend_dev_t device;

/* These let this program pass for another ggml. */
EXPORTED const char *ggml_version(void)
{
    return other_version ? other_version : GGMLS(ggml_version)();
}

EXPORTED const char *ggml_commit(void)
{
    return other_commit ? other_commit : GGMLS(ggml_commit)();
}

EXPORTED const char *ggml_op_name(enum ggml_op op)
{
    return GGMLS(ggml_op_name)(op == GGML_OP_FLASH_ATTN_EXT ? op + operator_shift : op);
}

/* What a test makes: weights in the back end's buffer, and a graph's tensors. */
static struct {
    ggml_backend_t backend, cpu;
    struct ggml_context *weights, *graph;
    ggml_backend_buffer_t buffer;
    tensor *w;
    char codes[EXPERTS * N * K * 2];
    float values[EXPERTS * N * K];
} made;

static void draw(float *to, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        to[i] = (float)(drand48() + drand48() - 1);
}

static int tear_down(void **state)
{
    (void)state;
    ggml_backend_buffer_free(made.buffer);
    ggml_free(made.weights);
    ggml_free(made.graph);
    ggml_backend_free(made.backend);
    ggml_backend_free(made.cpu);
    memset(&made, 0, sizeof made);
    return 0;
}

static void start(void)
{
    tear_down(NULL);
    made.backend = ggml_backend_dev_init(device, NULL);
    made.cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    made.weights = ggml_init((struct ggml_init_params){1 << 16, NULL, true});
    made.graph = ggml_init((struct ggml_init_params){1 << 20, NULL, true});
}

static void allocate_weights(enum ggml_type type, int64_t k, int64_t n, int64_t matrices)
{
    start();
    made.w = ggml_new_tensor_3d(made.weights, type, k, n, matrices);
    made.buffer = ggml_backend_alloc_ctx_tensors_from_buft(made.weights,
                                                           ggml_backend_dev_buffer_type(device));
    ggml_backend_buffer_set_usage(made.buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
}

static void decode_weights(void)
{
    ggml_get_type_traits(made.w->type)->to_float(made.codes, made.values, ggml_nelements(made.w));
}

static void load_weights(enum ggml_type type, int64_t matrices)
{
    allocate_weights(type, K, N, matrices);
    draw(made.values, matrices * N * K);
    ggml_quantize_chunk(type, made.values, made.codes, 0, matrices * N, K, NULL);
    decode_weights();
    ggml_backend_tensor_set(made.w, made.codes, 0, ggml_nbytes(made.w));
}

static tensor *input(enum ggml_type type, int64_t n0, int64_t n1, int64_t n2)
{
    tensor *x = ggml_new_tensor_3d(made.graph, type, n0, n1, n2);
    ggml_set_input(x);
    return x;
}

/* Runs a product as a program would, and returns its RMS error over its RMS. Row i of the result
 * should come from `matrices[i]`, or be zero where that is -1. */
static double error_of(tensor *product, const int32_t *matrices, int64_t first_row)
{
    tensor *x = product->src[1];
    struct ggml_cgraph *graph = ggml_new_graph(made.graph);
    ggml_build_forward_expand(graph, product);
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(
        (ggml_backend_t[]){made.backend, made.cpu}, NULL, 2, GGML_DEFAULT_GRAPH_SIZE, false, true);
    assert_true(ggml_backend_sched_alloc_graph(scheduler, graph));
    draw(x->data, ggml_nelements(x));
    if (product->src[2] && matrices)
        memcpy(product->src[2]->data, matrices, ggml_nbytes(product->src[2]));
    assert_int_equal(ggml_backend_sched_graph_compute(scheduler, graph), GGML_STATUS_SUCCESS);
    double errors = 0, squares = 0;
    const float *results = product->data;
    for (int64_t row = 0; row < ggml_nrows(product); row++)
        for (int64_t column = 0; column < product->ne[0]; column++) {
            int64_t matrix = matrices ? matrices[row] : 0;
            const float *from = (float *)x->data + row / (ggml_nrows(product) / ggml_nrows(x)) * K;
            double exact = 0;
            for (int k = 0; matrix >= 0 && k < K; k++)
                exact += (double)from[k] * made.values[(matrix * N + first_row + column) * K + k];
            errors += pow(*results++ - exact, 2);
            squares += exact * exact;
        }
    ggml_backend_sched_free(scheduler);
    return sqrt(errors / squares);
}

static tensor *product_with(tensor *w, int64_t rows)
{
    return ggml_mul_mat(made.graph, w, input(GGML_TYPE_F32, K, rows, w->ne[2]));
}

/* Elsewhere it leaves quantized weights to ggml. */
static void skip_unless_it_packs(void)
{
    load_weights(GGML_TYPE_Q4_0, 1);
    if (!ggml_backend_dev_supports_op(device, product_with(made.w, 1)))
        skip();
}

static void packed_weights_multiply(void **state)
{
    (void)state;
    skip_unless_it_packs();
    EACH_TYPE (type) {
        load_weights(*type, 1);
        assert_true(error_of(product_with(made.w, 1), NULL, 0) < 0x1p-6);
        assert_true(error_of(product_with(made.w, 50), NULL, 0) < 0x1p-6);
        load_weights(*type, EXPERTS);
        assert_true(error_of(product_with(made.w, 2), (int32_t[]){0, 0, 1, 1, 2, 2}, 0) < 0x1p-6);
    }
}

static void packed_experts_multiply_and_may_be_skipped(void **state)
{
    (void)state;
    skip_unless_it_packs();
    for (int i = 0; i < 4; i++) {
        int32_t last = i % 2 ? EXPERTS - 1 : 0;
        load_weights(GGML_TYPE_Q4_K, last + 1);
        tensor *product = ggml_mul_mat_id(made.graph, made.w, input(GGML_TYPE_F32, K, 1 + i / 2, 3),
                                          input(GGML_TYPE_I32, 2, 3, 1));
        assert_true(error_of(product, (int32_t[]){-1, last, 0, -1, last, 0}, 0) < 0x1p-6);
    }
}

static void packed_weights_read_back_and_change(void **state)
{
    (void)state;
    static char read[sizeof made.codes];
    EACH_TYPE (type) {
        load_weights(*type, EXPERTS);
        ggml_backend_tensor_get(made.w, read, 7, ggml_nbytes(made.w) - 7);
        assert_memory_equal(read, made.codes + 7, ggml_nbytes(made.w) - 7);

        load_weights(*type, 1);
        assert_true(error_of(product_with(ggml_view_2d(made.graph, made.w, K, 9, made.w->nb[1],
                                                       5 * made.w->nb[1]),
                                          2),
                             NULL, 5) < 0x1p-6);

        load_weights(*type, 1);
        size_t row = made.w->nb[1];
        memcpy(made.codes + row, made.codes + 3 * row, row);
        decode_weights();
        ggml_backend_tensor_set(made.w, made.codes + row, row, row);
        assert_true(error_of(product_with(made.w, 2), NULL, 0) < 0x1p-6);
    }
}

static long resident_bytes(void)
{
    char line[200], *rest;
    FILE *file = fopen("/proc/self/statm", "re");
    assert_non_null(fgets(line, sizeof line, file));
    fclose(file);
    (void)strtol(line, &rest, 10);
    return strtol(rest, NULL, 10) * sysconf(_SC_PAGESIZE);
}

static void mapped_weights_are_held_once_and_others_are_left_whole(void **state)
{
    (void)state;
    for (int sharing = MAP_SHARED; sharing <= MAP_PRIVATE; sharing++) {
        allocate_weights(GGML_TYPE_Q8_0, 8192, 8192, 1);
        size_t bytes = ggml_nbytes(made.w);
        FILE *file = tmpfile();
        assert_int_equal(ftruncate(fileno(file), (off_t)bytes), 0);
        char *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, sharing, fileno(file), 0);
        memset(mapped, 3, bytes);
        long before = resident_bytes();
        ggml_backend_tensor_set(made.w, mapped, 0, bytes);
        if (sharing == MAP_SHARED)
            assert_true(resident_bytes() - before < (long)bytes / 10);
        assert_int_equal(mapped[bytes / 2], 3);
        munmap(mapped, bytes);
        fclose(file);
    }
}

static void precision_hints_are_kept(void **state)
{
    (void)state;
    skip_unless_it_packs();
    const struct {
        enum ggml_prec hint;
        double bound;
    } hints[] = {{GGML_PREC_F32, 1e-6}, {GGML_PREC_BF16, 0x1p-11}, {GGML_PREC_F16, 0x1p-11}};
    for (int i = 0; i < 4; i++) { /* the last would otherwise take int16 */
        load_weights(i < 3 ? GGML_TYPE_Q4_0 : GGML_TYPE_BF16, 1);
        tensor *product = product_with(made.w, i < 3 ? 16 : 64);
        assert_true(ggml_prec_set_src(product, hints[i % 3].hint, 1));
        assert_true(error_of(product, NULL, 0) < hints[i % 3].bound);
    }
}

static tensor *attention_of(int64_t queries, float alibi)
{
    tensor *cache = input(GGML_TYPE_F16, 64, 256, 2);
    return ggml_flash_attn_ext(made.graph, input(GGML_TYPE_F32, 64, queries, 4), cache, cache,
                               input(GGML_TYPE_F16, 256, queries, 1), 1, alibi, 0);
}

static void attention_is_claimed_after_the_trial_graphs(void **state)
{
    (void)state;
    start();
    assert_false(ggml_backend_supports_op(made.backend, attention_of(4, 0)));
    assert_false(ggml_backend_supports_op(made.backend, attention_of(4, 0)));
    assert_true(ggml_backend_supports_op(made.backend, attention_of(512, 0)));
    assert_true(ggml_backend_supports_op(made.backend, attention_of(4, 0)));
    assert_false(ggml_backend_supports_op(made.backend, attention_of(4, 8)));
}

static void what_it_does_not_know_is_not_claimed(void **state)
{
    (void)state;
    start();
    tensor *product = product_with(input(GGML_TYPE_F16, K, N, 1), 1);
    assert_true(ggml_backend_supports_op(made.backend, product));
    product->op_params[9] = 1;
    assert_false(ggml_backend_supports_op(made.backend, product));
    product->op_params[9] = 0;
    product->src[2] = product->src[1];
    assert_false(ggml_backend_supports_op(made.backend, product));
}

static void assert_refusal(const char *words)
{
    char said[500] = "";
    FILE *file = tmpfile();
    int errors = dup(STDERR_FILENO);
    dup2(fileno(file), STDERR_FILENO);
    ggml_backend_reg_t loaded = ggml_backend_load(back_end_path);
    dup2(errors, STDERR_FILENO);
    close(errors);
    rewind(file);
    assert_non_null(fgets(said, sizeof said, file));
    fclose(file);
    assert_null(loaded);
    assert_non_null(strstr(said, words));
}

static void another_ggml_is_refused(void **state)
{
    (void)state;
    other_version = "0.9.4";
    assert_refusal("this program has another, 0.9.4");
    other_version = NULL;
    other_commit = "abc1234";
    assert_refusal("(commit abc1234)");
    other_commit = NULL;
    operator_shift = 1;
    assert_refusal("it was built for ggml");
    operator_shift = 0;
}

static enum ggml_backend_dev_type gpu_type(ggml_backend_dev_t gpu)
{
    (void)gpu;
    return GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void a_gpu_is_left_its_work(void **state)
{
    (void)state;
    static struct ggml_backend_device gpu;
    gpu = *device;
    gpu.iface.get_type = gpu_type;
    ggml_backend_device_register(&gpu);
    assert_refusal("a GPU");
}

int main(int argc, char **argv)
{
    ggml_backend_reg_t registry =
        argc == 3 && ggml_backend_load(argv[1]) ? ggml_backend_load(back_end_path = argv[2]) : NULL;
    if (!registry)
        return 1;
    device = ggml_backend_reg_dev_get(registry, 0);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packed_weights_multiply),
        cmocka_unit_test(packed_experts_multiply_and_may_be_skipped),
        cmocka_unit_test(packed_weights_read_back_and_change),
        cmocka_unit_test(mapped_weights_are_held_once_and_others_are_left_whole),
        cmocka_unit_test(precision_hints_are_kept),
        cmocka_unit_test(attention_is_claimed_after_the_trial_graphs),
        cmocka_unit_test(what_it_does_not_know_is_not_claimed),
        cmocka_unit_test(another_ggml_is_refused),
        cmocka_unit_test(a_gpu_is_left_its_work), /* last, as the GPU stays */
    };
    return cmocka_run_group_tests(tests, NULL, tear_down);
}
