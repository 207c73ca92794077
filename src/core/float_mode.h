/* The thread's rounding, flushing and trapping modes, which a call sets and then restores. */
#pragma once

#include <stdint.h>

typedef uint64_t ht_float_mode;

#if defined(__x86_64__)

enum {
    HT_IEEE_MODE = 0x1F80,
    HT_FLUSHING_MODE = 0x9FC0,
    HT_MODE_FLAGS = 0x3F
};

static inline ht_float_mode ht_get_float_mode(void)
{
    return __builtin_ia32_stmxcsr();
}

static inline void ht_set_float_mode(ht_float_mode mode)
{
    __builtin_ia32_ldmxcsr((unsigned)mode);
}

#elif defined(__aarch64__)

enum {
    HT_IEEE_MODE = 0,
    HT_FLUSHING_MODE = 1 << 24,
    HT_MODE_FLAGS = 0
};

static inline ht_float_mode ht_get_float_mode(void)
{
    ht_float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void ht_set_float_mode(ht_float_mode mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else

#include <fenv.h>

enum {
    HT_IEEE_MODE = FE_TONEAREST,
    HT_FLUSHING_MODE = FE_TONEAREST,
    HT_MODE_FLAGS = 0
};

static inline ht_float_mode ht_get_float_mode(void)
{
    return (ht_float_mode)fegetround();
}

static inline void ht_set_float_mode(ht_float_mode mode)
{
    fesetround((int)mode);
}

#endif

/* Setting a mode is slow, and seldom needed. */
static inline void ht_change_float_mode(ht_float_mode old, ht_float_mode mode)
{
    if ((old ^ mode) & ~(ht_float_mode)HT_MODE_FLAGS)
        ht_set_float_mode(mode);
}

/* Returns the mode that was in force. */
static inline ht_float_mode ht_swap_float_mode(ht_float_mode mode)
{
    ht_float_mode old = ht_get_float_mode();
    ht_change_float_mode(old, mode);
    return old;
}
