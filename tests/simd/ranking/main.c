/* Which targets are offered and which is chosen, on CPUs that no emulator imitates. */
#include "core/cpu.h"
#include "core/target.h"

#include <halftile/context.h>

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum {
    ALL = HT_CPU_AVX2 | HT_CPU_AVX512_VNNI | HT_CPU_AVX512_BF16
};

static const struct {
    ht_cpu cpu;
    const char *names[5];
} cases[] = {
    {{0, 0}, {"portable"}},
    {{HT_CPU_AVX512_VNNI, 0}, {"portable"}},
    {{HT_CPU_AVX2, HT_CPU_AVX512_BF16}, {"portable", "avx2"}},
    {{ALL & ~HT_CPU_AVX512_VNNI, 0}, {"portable", "avx2", "bf16"}},
    {{ALL, 0}, {"portable", "avx2", "vnni", "bf16"}},
    {{ALL, HT_CPU_AVX512_BF16}, {"portable", "avx2", "bf16", "vnni"}},
    {{HT_CPU_AVX2, HT_CPU_AVX2}, {"portable", "avx2"}},
};
static size_t current;

ht_cpu ht_detect_cpu(void)
{
    return cases[current].cpu;
}

static const char *choice(const char *name)
{
    int target;
    return ht_choose_target("test", "isa", name, &target) == HT_OK ? ht_target_name(target) : "";
}

static void the_last_target_listed_is_the_default(void **unused)
{
    (void)unused;
    for (current = 0; current < sizeof cases / sizeof *cases; current++) {
        const char *const *names = cases[current].names;
        int count = 0;
        for (; names[count]; count++) {
            assert_string_equal(ht_isa_name(count), names[count]);
            assert_string_equal(choice(names[count]), names[count]);
        }
        assert_null(ht_isa_name(count));
        assert_string_equal(choice(NULL), names[count - 1]);
        assert_string_equal(choice("vnni"), cases[current].cpu.features == ALL ? "vnni" : "");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_last_target_listed_is_the_default)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
