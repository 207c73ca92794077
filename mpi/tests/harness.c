#include "harness.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_ALLOCATIONS 1024

int own_rank, rank_count;

static const char *case_name;
static int case_seed;
static unsigned short draws[3];
static void *allocations[MAX_ALLOCATIONS];
static int allocation_count;

void fail_at(const char *file, int line, const char *format, ...)
{
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: %s, case %d, rank %d of %d: %s\n", file, line, case_name, case_seed,
            own_rank, rank_count, cause);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    abort();
}

void start_case(const char *name, int seed)
{
    while (allocation_count)
        free(allocations[--allocation_count]);
    case_name = name;
    case_seed = seed;
    uint64_t mixed = (uint64_t)(seed * 16 + rank_count) * UINT64_C(0x9E3779B97F4A7C15);
    memcpy(draws, &mixed, sizeof draws);
}

int64_t draw(int64_t least, int64_t most)
{
    return least + (int64_t)(erand48(draws) * (double)(most - least + 1));
}

bool one_in(int chances)
{
    return draw(1, chances) == 1;
}

ht_dtype draw_type(void)
{
    return (ht_dtype)draw(HT_F32, HT_E5M2FNUZ);
}

int64_t count_of(ht_tensor tensor)
{
    int64_t count = 1;
    for (int axis = 0; axis < tensor.rank; axis++)
        count *= tensor.shape[axis];
    return count;
}

static size_t bytes_of(ht_tensor tensor)
{
    return (size_t)count_of(tensor) * ht_dtype_size(tensor.dtype);
}

ht_tensor blank(ht_dtype dtype, int rank, const int64_t *shape)
{
    ht_tensor tensor = ht_view(NULL, dtype, rank, shape);
    size_t bytes = bytes_of(tensor);
    tensor.data = malloc(bytes ? bytes : 1);
    EXPECT(tensor.data && allocation_count < MAX_ALLOCATIONS, "out of memory");
    allocations[allocation_count++] = memset(tensor.data, POISON, bytes);
    return tensor;
}

ht_tensor blank_strided(ht_dtype dtype, int rank, const int64_t *shape)
{
    if (rank == 0 || one_in(2))
        return blank(dtype, rank, shape);
    int a = (int)draw(0, rank - 1), b = (int)draw(0, rank - 1);
    ht_tensor swapped = ht_view(NULL, dtype, rank, shape);
    swapped.shape[a] = shape[b];
    swapped.shape[b] = shape[a];
    ht_tensor tensor = ht_transpose(blank(dtype, rank, swapped.shape), a, b);
    if (one_in(2) && count_of(tensor) > 0) {
        tensor.data = ht_select(tensor, a, shape[a] - 1).data;
        tensor.strides[a] = -tensor.strides[a];
    }
    return tensor;
}

ht_tensor noise(ht_dtype dtype, int rank, const int64_t *shape)
{
    ht_tensor wide = blank(HT_F32, rank, shape), out = blank_strided(dtype, rank, shape);
    for (int64_t i = count_of(wide); i-- > 0;)
        ((float *)wide.data)[i] = (float)(4 * erand48(draws) - 2);
    OK(ht_cast(NULL, &out, &wide, NULL));
    return out;
}

ht_tensor dense_copy(ht_tensor tensor, ht_dtype dtype)
{
    ht_tensor copy = blank(dtype, tensor.rank, tensor.shape);
    OK(ht_cast(NULL, &copy, &tensor, NULL));
    return copy;
}

void expect_same_bits(ht_tensor got, ht_tensor wanted)
{
    got = dense_copy(got, got.dtype);
    wanted = dense_copy(wanted, wanted.dtype);
    EXPECT(bytes_of(got) == bytes_of(wanted) && memcmp(got.data, wanted.data, bytes_of(got)) == 0,
           "the bits differ");
}

void expect_same_on_all_ranks(ht_tensor tensor)
{
    ht_tensor first = dense_copy(tensor, tensor.dtype);
    MPI_Bcast(first.data, (int)bytes_of(first), MPI_BYTE, 0, MPI_COMM_WORLD);
    expect_same_bits(tensor, first);
}

void expect_near(ht_tensor got, ht_tensor wanted, double relative, double absolute)
{
    EXPECT(count_of(got) == count_of(wanted), "the sizes differ");
    const float *a = dense_copy(got, HT_F32).data, *b = dense_copy(wanted, HT_F32).data;
    for (int64_t i = count_of(got); i-- > 0;) {
        bool near = isfinite(b[i]) ? fabsf(a[i] - b[i]) <= absolute + relative * fabsf(b[i])
                                   : a[i] == b[i] || (isnan(a[i]) && isnan(b[i]));
        EXPECT(near, "element %" PRId64 " is %.9g, not %.9g", i, a[i], b[i]);
    }
}

ht_mpi_group *new_group(ht_mpi_order order, int64_t block_keys)
{
    ht_mpi_options options = ht_mpi_defaults();
    options.order = order;
    options.block_keys = block_keys;
    ht_mpi_group *group = NULL;
    MPI_OK(ht_mpi_create(&group, MPI_COMM_WORLD, NULL, &options));
    return group;
}

/* NULL without LeakSanitizer. */
__attribute__((weak)) void __lsan_do_leak_check(void);

int main(int count, char **arguments)
{
    ht_mpi_group *early = NULL;
    ht_status too_early = ht_mpi_create(&early, MPI_COMM_WORLD, NULL, NULL);
    int threading = 0;
    MPI_Init_thread(&count, &arguments, MPI_THREAD_FUNNELED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    start_case("before MPI_Init", 0);
    EXPECT(too_early == HT_BAD_VALUE && strstr(ht_mpi_last_error(), "not running"), "accepted");

    test_errors();
    test_reduce();
    test_attention();
    test_costs();
    start_case("the end", 0);
    if (__lsan_do_leak_check) /* while Open MPI's plug-ins are loaded, for leaks.supp to name */
        __lsan_do_leak_check();
    MPI_Finalize();
    return EXIT_SUCCESS;
}
