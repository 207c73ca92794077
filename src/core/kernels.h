/* Each kernel file is compiled once per instruction set, and defines one table of functions.
 *
 *     kernels/norm.h    typedef struct ht_norm_kernels {...} ht_norm_kernels;
 *                       HT_DECLARE_KERNELS(ht_norm_kernels);
 *     kernels/norm.c    const ht_norm_kernels HT_HERE(ht_norm_kernels) = {...};
 *     norm.c            HT_KERNELS(ht_norm_kernels, call)->...
 *
 * Kernels make no checks, allocate nothing and start no threads. */
#ifndef HT_CORE_KERNELS_H
#define HT_CORE_KERNELS_H

#include "built_targets.h"

#define HT_PASTE(table, target) table##_##target
#define HT_TABLE_NAME(table, target) HT_PASTE(table, target)
#define HT_TABLE_EXTERN(target, needs, table) extern const table HT_PASTE(table, target);
#define HT_TABLE_ADDRESS(target, needs, table) &HT_PASTE(table, target),

#define HT_DECLARE_KERNELS(table)                                                                  \
    HT_EACH_TARGET(HT_TABLE_EXTERN, table)                                                         \
    __attribute__((unused)) static const table *const table##_by_target[] = {                      \
        HT_EACH_TARGET(HT_TABLE_ADDRESS, table)}

/* In an operation: the table for a call's instruction set. */
#define HT_KERNELS(table, call) (table##_by_target[(call)->target])

/* In a kernel: the table for the instruction set being compiled. */
#define HT_HERE(table) HT_TABLE_NAME(table, HT_TARGET)

#endif
