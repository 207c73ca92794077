/* A kernel file is compiled once per instruction set, and defines a table of functions.
 *
 *     kernels/norm.h    typedef struct ht_norm_kernels {...} ht_norm_kernels;
 *                       HT_DECLARE_KERNELS(ht_norm_kernels);
 *     kernels/norm.c    const ht_norm_kernels HT_HERE(ht_norm_kernels) = {...};
 *     norm.c            HT_KERNELS(ht_norm_kernels, call)->...
 *
 * A target that only adds an integer dot to a base target shares the base's kernels, except the
 * "dot kernels" that cmake/targets.cmake lists. No other kernel may call one of those by name.
 *
 * Kernels make no checks, allocate nothing and start no threads. */
#pragma once

#include "built_targets.h"

#define HT_PASTE(table, target) table##_##target
#define HT_TABLE_NAME(table, target) HT_PASTE(table, target)
#define HT_BASE_TABLE(target, base, needs, table) extern const table HT_PASTE(table, base);
#define HT_BASE_ADDRESS(target, base, needs, table) &HT_PASTE(table, base),
#define HT_DOT_TABLE(target, base, needs, table) extern const table HT_PASTE(table, target);
#define HT_DOT_ADDRESS(target, base, needs, table) &HT_PASTE(table, target),

#define HT_DECLARE_TABLES(table, EXTERN, ADDRESS)                                                  \
    HT_EACH_TARGET(EXTERN, table)                                                                  \
    __attribute__((unused)) static const table *const table##_by_target[] = {                      \
        HT_EACH_TARGET(ADDRESS, table)}

#define HT_DECLARE_KERNELS(table) HT_DECLARE_TABLES(table, HT_BASE_TABLE, HT_BASE_ADDRESS)
#define HT_DECLARE_DOT_KERNELS(table) HT_DECLARE_TABLES(table, HT_DOT_TABLE, HT_DOT_ADDRESS)

/* In an operation: the table for a call's instruction set. */
#define HT_KERNELS(table, call) (table##_by_target[(call)->target])

/* In a kernel: the table for the instruction set being compiled. */
#define HT_HERE(table) HT_TABLE_NAME(table, HT_BASE_TARGET)
#define HT_DOT_HERE(table) HT_TABLE_NAME(table, HT_TARGET)
