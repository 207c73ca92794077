#include "slices.h"

#include <inttypes.h>
#include <limits.h>

ht_mpi_span ht_mpi_own_slice(const ht_mpi_group *group, sliced_array array)
{
    return even_part(array.units, group->ranks, group->rank);
}

void *ht_mpi_reserve_slices(ht_mpi_group *group, sliced_array array)
{
    int64_t units = ht_mpi_own_slice(group, array).count * group->ranks;
    if (larger(units, array.units) > INT_MAX || array.unit_bytes > INT_MAX) {
        ht_mpi_note(group, HT_BAD_VALUE, "%" PRId64 " times %zu bytes are more than MPI can count",
                    array.units, array.unit_bytes);
        return NULL;
    }
    return ht_mpi_reserve(group, FOR_RECEIVING, units, array.unit_bytes);
}

/* Fills in where each rank's slice lies. The caller frees the type. */
static MPI_Datatype describe(const ht_mpi_group *group, sliced_array array, int *counts,
                             int *starts)
{
    for (int rank = 0; rank < group->ranks; rank++) {
        ht_mpi_span slice = even_part(array.units, group->ranks, rank);
        counts[rank] = (int)slice.count;
        starts[rank] = (int)slice.first;
    }
    MPI_Datatype unit = MPI_DATATYPE_NULL;
    MPI_Type_contiguous((int)array.unit_bytes, MPI_BYTE, &unit);
    MPI_Type_commit(&unit);
    return unit;
}

void ht_mpi_scatter(ht_mpi_group *group, void *slices, const void *whole, sliced_array array)
{
    int *counts = group->counts, *starts = counts + group->ranks;
    int *own_counts = starts + group->ranks, *own_starts = own_counts + group->ranks;
    MPI_Datatype unit = describe(group, array, counts, starts);
    int own = counts[group->rank];
    for (int rank = 0; rank < group->ranks; rank++) {
        own_counts[rank] = own;
        own_starts[rank] = own * rank;
    }
    MPI_Alltoallv(whole, counts, starts, unit, slices, own_counts, own_starts, unit,
                  group->communicator);
    MPI_Type_free(&unit);
    group->sent_bytes += (uint64_t)(array.units - own) * array.unit_bytes;
}

void ht_mpi_gather(ht_mpi_group *group, void *whole, const void *own, sliced_array array)
{
    int *counts = group->counts, *starts = counts + group->ranks;
    MPI_Datatype unit = describe(group, array, counts, starts);
    int count = counts[group->rank];
    MPI_Allgatherv(own ? own : MPI_IN_PLACE, count, unit, whole, counts, starts, unit,
                   group->communicator);
    MPI_Type_free(&unit);
    group->sent_bytes += (uint64_t)count * (uint64_t)(group->ranks - 1) * array.unit_bytes;
}
