#include "runner.h"

#include "support.h"

#include <malloc.h>
#include <sys/wait.h>

ht_context *target, *baseline;
int case_index;

static int only_case = -1;
static bool in_case;
static char notes[8192];
static size_t noted;

void note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(notes + noted, sizeof notes - noted, format, arguments);
    va_end(arguments);
    if (getenv("HALFTILE_TEST_NOTES"))
        fputs(notes + noted, stderr);
    if (length > 0 && noted + (size_t)length < sizeof notes)
        noted += (size_t)length;
}

void fail_case(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vprint_error(format, arguments);
    va_end(arguments);
    print_error("\n");
    fail();
    abort();
}

void skip_test(const char *reason)
{
    print_message("Skipped: %s\n", reason);
    in_case = false;
    skip();
    abort();
}

ht_context *new_context(ht_context_options options)
{
    ht_context *context = NULL;
    options.isa = ht_isa(target);
    MUST(ht_context_create(&context, &options));
    return context;
}

ht_context *context_with_threads(int threads)
{
    ht_context_options options = ht_context_defaults();
    options.threads = threads;
    return new_context(options);
}

void in_child(void (*checks)(void *), void *argument)
{
    fflush(NULL);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        /* Otherwise a failed check would carry on with the parent's remaining tests. */
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        alarm(60);
        checks(argument);
        _exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    if (status != 0)
        fail_case("the child ended with wait status %#x", (unsigned)status);
}

bool is_emulated(void)
{
#ifdef HT_EMULATED
    return true;
#else
    return getenv("HALFTILE_TEST_EMULATED") != NULL;
#endif
}

void skip_where_qemu_flushes_f16(void)
{
    if (is_emulated() && strcmp(ht_isa(target), "avx2") == 0)
        skip_test("qemu flushes f16's subnormals, and processors do not");
}

static const char *manner_of(const char *isa)
{
#ifdef HT_MODELLED
    const bool modelled = true;
#else
    const bool modelled = false;
#endif
    if (modelled && strcmp(isa, "portable") != 0)
        return "modelled";
    return is_emulated() ? "emulated" : "natively";
}

static long number_from(const char *text, long absent)
{
    if (!text)
        return absent;
    char *end;
    long number = strtol(text, &end, 10);
    if (end == text || *end || number < 0) {
        fprintf(stderr, "\"%s\" is not a whole number\n", text);
        exit(EXIT_FAILURE);
    }
    return number;
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
    while (*text)
        hash = (hash ^ (unsigned char)*text++) * 0x100000001B3;
    return hash;
}

void run_case(void (*body)(void))
{
    notes[noted = 0] = '\0';
    in_case = true;
    body();
    in_case = false;
    release_route();
    release_case_memory();
}

/* Each target draws cases of its own, so the code that targets share meets more of them. */
static void run_cases(void **state)
{
    const test *t = *state;
    long effort = t->sampled ? number_from(getenv("HALFTILE_TEST_EFFORT"), 100) : 100;
    long cases = (t->cases * effort + 99) / 100;
    uint64_t seed = (uint64_t)number_from(getenv("HALFTILE_TEST_SEED"), 0);
    seed = hash_text(hash_text(seed, t->name), ht_isa(target));
    for (case_index = 0; case_index < cases; case_index++) {
        if (only_case >= 0 && case_index != only_case)
            continue;
        seed_random(seed + (uint64_t)case_index);
        run_case(t->body);
    }
}

static int report_unfinished_case(void **state)
{
    const test *t = *state;
    if (in_case)
        fprintf(stderr, "In %s %d on %s: %s\n", t->name, case_index, ht_isa(target), notes);
    in_case = false;
    release_route();
    release_case_memory();
    return 0;
}

ht_context *open_target(const char *isa, int threads)
{
    ht_context_options options = ht_context_defaults();
    options.isa = isa;
    options.threads = threads;
    ht_context *context;
    if (ht_context_create(&context, &options) != HT_OK) {
        fprintf(stderr, "%s\n", ht_last_error());
        exit(EXIT_FAILURE);
    }
    return context;
}

/* A NULL `isa` is the library's own choice. */
static int run_on(const char *isa, const test *tests, int count, int argc, char **argv)
{
    /* Cases make and drop large arrays. Keeping their pages saves faulting them in again. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    only_case = (int)number_from(argc > 2 ? argv[2] : NULL, -1);

    struct CMUnitTest *group = calloc((size_t)count, sizeof *group);
    for (int i = 0; i < count; i++)
        group[i] = (struct CMUnitTest){.name = tests[i].name,
                                       .test_func = run_cases,
                                       .teardown_func = report_unfinished_case,
                                       .initial_state = (void *)&tests[i]};
    baseline = open_target(ht_isa_name(0), 1);
    target = open_target(isa, HT_AUTO_THREADS);
    int failures = _cmocka_run_group_tests(ht_isa(target), group, (size_t)count, NULL, NULL);
    printf("Target %s ran %s\n", ht_isa(target), manner_of(ht_isa(target)));
    ht_context_destroy(target);
    ht_context_destroy(baseline);
    free(group);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

int run_on_one_target(const test *tests, int count, int argc, char **argv)
{
    return run_on(NULL, tests, count, argc, argv);
}

int run_on_every_target(const test *tests, int count, int argc, char **argv)
{
    if (getenv("HALFTILE_ISA"))
        return run_on_one_target(tests, count, argc, argv);
    int status = run_on(ht_isa_name(0), tests, count, argc, argv);
    for (int i = 1; ht_isa_name(i); i++)
        status |= run_on(ht_isa_name(i), tests, count, argc, argv);
    return status;
}
