/* Checks and copies of tensors. halftile checks a result only as it writes it, which is too late
 * here: no rank may write until every rank's arguments are known to be good. */
#ifndef HALFTILE_MPI_TENSORS_H
#define HALFTILE_MPI_TENSORS_H

#include "group.h"

/* Whether the tensor is there, and sound enough that its shape can be worked with. */
bool ht_mpi_check_tensor(ht_mpi_group *group, const char *name, const ht_tensor *tensor);
bool ht_mpi_check_result(ht_mpi_group *group, const char *name, const ht_tensor *tensor);
/* For checked results: whether the ranges of addresses that they span meet. */
bool ht_mpi_ranges_meet(const ht_tensor *a, const ht_tensor *b);

int64_t ht_mpi_count(const ht_tensor *tensor);
bool ht_mpi_is_dense(const ht_tensor *tensor);
/* The bytes of each element, unchanged, between tensors of one shape and type. Ignores scales. */
void ht_mpi_copy(const ht_tensor *to, const ht_tensor *from);

uint64_t ht_mpi_digest(const void *bytes, size_t count);
/* States a digest of the tensor's values, which is 0 for NULL. */
void ht_mpi_state_values(ht_mpi_group *group, const char *name, const ht_tensor *tensor);

#endif
