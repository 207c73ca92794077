/* Joining one array from each rank. Rank r gets slice r of every array and joins those, and then
 * the joined slices are gathered. So a rank sends under twice its array however many ranks there
 * are, and each element is computed once, which gives every rank the same bits. */
#ifndef HALFTILE_MPI_SLICES_H
#define HALFTILE_MPI_SLICES_H

#include "group.h"

/* An array of `units` indivisible things. */
typedef struct sliced_array {
    int64_t units;
    size_t unit_bytes;
} sliced_array;

ht_mpi_span ht_mpi_own_slice(const ht_mpi_group *group, sliced_array array);
/* Room for this rank's slice of every rank's array; NULL, and a failure noted, if there is none. */
void *ht_mpi_reserve_slices(ht_mpi_group *group, sliced_array array);

/* Collective. Fills `slices` in rank order. */
void ht_mpi_scatter(ht_mpi_group *group, void *slices, const void *whole, sliced_array array);
/* Collective. `own` is NULL if this rank's slice is in its place already. */
void ht_mpi_gather(ht_mpi_group *group, void *whole, const void *own, sliced_array array);

#endif
