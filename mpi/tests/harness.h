/* Every rank draws the same seeded problem, takes its shard, and compares with the result of one
 * process. A failed check ends the whole job, as the other ranks would otherwise wait for ever. */
#ifndef HARNESS_H
#define HARNESS_H

#include <halftile/mpi.h>

extern int own_rank, rank_count;

__attribute__((format(printf, 3, 4), noreturn)) void fail_at(const char *file, int line,
                                                             const char *format, ...);
#define EXPECT(condition, ...) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, __VA_ARGS__))
#define OK(call) EXPECT((call) == HT_OK, "%s", ht_last_error())
#define MPI_OK(call) EXPECT((call) == HT_OK, "%s", ht_mpi_last_error())
#define SHAPE(...)                                                                                 \
    (int)(sizeof(int64_t[]){__VA_ARGS__} / sizeof(int64_t)), (int64_t[])                           \
    {                                                                                              \
        __VA_ARGS__                                                                                \
    }

/* Frees the last case's tensors, and seeds the draws. */
void start_case(const char *name, int seed);
/* Inclusive. */
int64_t draw(int64_t least, int64_t most);
bool one_in(int chances);
ht_dtype draw_type(void);

#define POISON 0x7B
/* Dense, with every byte POISON. */
ht_tensor blank(ht_dtype dtype, int rank, const int64_t *shape);
/* Sometimes dense, sometimes transposed or reversed. */
ht_tensor blank_strided(ht_dtype dtype, int rank, const int64_t *shape);
/* Uniform in -2 to 2. */
ht_tensor noise(ht_dtype dtype, int rank, const int64_t *shape);
ht_tensor dense_copy(ht_tensor tensor, ht_dtype dtype);
int64_t count_of(ht_tensor tensor);

void expect_same_bits(ht_tensor got, ht_tensor wanted);
void expect_same_on_all_ranks(ht_tensor tensor);
/* Each element within `absolute` + `relative` times its size; infinities and NaNs must match. */
void expect_near(ht_tensor got, ht_tensor wanted, double relative, double absolute);

ht_mpi_group *new_group(ht_mpi_order order, int64_t block_keys);

void test_attention(void);
void test_reduce(void);
void test_errors(void);
void test_costs(void);

#endif
