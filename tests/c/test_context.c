/* Contexts, their defaults and error messages. Only forked children use the default context, so
 * that each reads the environment afresh. */
#include "support/support.h"

#include <pthread.h>
#include <sched.h>

static const char *best_isa(void)
{
    int index = 0;
    while (ht_isa_name(index + 1))
        index++;
    return ht_isa_name(index);
}

static void every_listed_isa_can_be_chosen(void)
{
    assert_null(ht_isa_name(-1));
    assert_null(ht_isa_name(INT32_MAX));
    ht_context_options options = ht_context_defaults();
    for (int i = 0; (options.isa = ht_isa_name(i)); i++) {
        ht_context *context;
        MUST(ht_context_create(&context, &options));
        assert_string_equal(ht_isa(context), options.isa);
        ht_context_destroy(context);
    }
    ht_context_destroy(NULL);
}

static void the_version_is_the_headers(void)
{
    assert_string_equal(ht_version(), HT_VERSION);
}

static void bad_options_are_refused(void)
{
    ht_context *context = NULL;
    ht_context_options options = {0};
    REFUSE(ht_context_create(&context, &options), HT_BAD_VALUE, "ht_context_create", "options");
    REFUSE(ht_context_create(NULL, NULL), HT_BAD_VALUE, "context");
    options = ht_context_defaults();
    options.isa = "mmx";
    REFUSE(ht_context_create(&context, &options), HT_BAD_VALUE, "mmx", best_isa());
    options = ht_context_defaults();
    options.allocator.release = NULL;
    REFUSE(ht_context_create(&context, &options), HT_BAD_VALUE, "allocator");
    assert_null(context);
}

static void thread_counts_are_kept_within_limits(void)
{
    ht_context *context = context_with_threads(3), *other;
    const int bad[] = {0, -2, HT_MAX_THREADS + 1};
    for (int i = 0; i < COUNT_OF(bad); i++) {
        ht_context_options options = ht_context_defaults();
        options.threads = bad[i];
        REFUSE(ht_context_create(&other, &options), HT_BAD_VALUE, "threads", "1024");
        REFUSE(ht_set_num_threads(context, bad[i]), HT_BAD_VALUE, "threads", "1024");
    }
    assert_int_equal(ht_get_num_threads(context), 3);
    MUST(ht_set_num_threads(context, HT_MAX_THREADS));
    assert_int_equal(ht_get_num_threads(context), HT_MAX_THREADS);
    ht_context_destroy(context);
}

static void check_one_allowed_cpu(void *unused)
{
    (void)unused;
    unsetenv("HALFTILE_ISA");
    unsetenv("HALFTILE_NUM_THREADS");
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(ht_get_num_threads(NULL), 1);
    assert_string_equal(ht_isa(NULL), best_isa());
}

static void the_defaults_follow_the_cpu_and_the_affinity_mask(void)
{
    in_child(check_one_allowed_cpu, NULL);
}

static void check_good_variables(void *unused)
{
    (void)unused;
    setenv("HALFTILE_ISA", ht_isa_name(0), 1);
    setenv("HALFTILE_NUM_THREADS", "37", 1);
    ht_context *own;
    MUST(ht_context_create(&own, NULL));
    ht_context *const contexts[] = {NULL, own};
    for (int i = 0; i < COUNT_OF(contexts); i++) {
        assert_int_equal(ht_get_num_threads(contexts[i]), 37);
        assert_string_equal(ht_isa(contexts[i]), ht_isa_name(0));
    }
}

static void the_environment_sets_the_defaults(void)
{
    in_child(check_good_variables, NULL);
}

static const char *const bad_variables[][2] = {
    {"HALFTILE_ISA", "mmx"},         {"HALFTILE_NUM_THREADS", "0"},
    {"HALFTILE_NUM_THREADS", "-3"},  {"HALFTILE_NUM_THREADS", "many"},
    {"HALFTILE_NUM_THREADS", "2.5"}, {"HALFTILE_NUM_THREADS", "4294967298"},
};

static void check_bad_variable(void *unused)
{
    (void)unused;
    const char *name = bad_variables[case_index][0], *value = bad_variables[case_index][1];
    setenv(name, value, 1);
    ht_context *context;
    REFUSE(ht_context_create(&context, NULL), HT_BAD_VALUE, name, value);
    ht_tensor x = dense_input(HT_F32, VECTOR(1)), out = dense_result(HT_F16, SHAPE(1));
    for (int again = 0; again < 2; again++)
        REFUSE(ht_cast(NULL, &out, &x, NULL), HT_BAD_VALUE, "ht_cast", name, value);
    REFUSE(ht_set_num_threads(NULL, 1), HT_BAD_VALUE, name);
    assert_int_equal(ht_get_num_threads(NULL), 0);
    assert_null(ht_isa(NULL));
    /* Options take the environment's place. */
    ht_context_destroy(context_with_threads(1));
}

static void a_bad_variable_is_an_error(void)
{
    in_child(check_bad_variable, NULL);
}

static void *fail_elsewhere(void *message)
{
    ht_set_num_threads(target, -222);
    snprintf(message, 200, "%s", ht_last_error());
    return NULL;
}

static void each_thread_keeps_its_own_message(void)
{
    REFUSE(ht_set_num_threads(target, -111), HT_BAD_VALUE, "-111");
    char message[200];
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, fail_elsewhere, message), 0);
    pthread_join(thread, NULL);
    assert_non_null(strstr(message, "-222"));
    assert_non_null(strstr(ht_last_error(), "-111"));
}

int main(int argc, char **argv)
{
    const test tests[] = {
        ONCE(every_listed_isa_can_be_chosen),
        ONCE(the_version_is_the_headers),
        ONCE(bad_options_are_refused),
        ONCE(thread_counts_are_kept_within_limits),
        ONCE(the_defaults_follow_the_cpu_and_the_affinity_mask),
        ONCE(the_environment_sets_the_defaults),
        EACH(a_bad_variable_is_an_error, COUNT_OF(bad_variables)),
        ONCE(each_thread_keeps_its_own_message),
    };
    return run_on_one_target(tests, COUNT_OF(tests), argc, argv);
}
