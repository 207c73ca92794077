/* Times halftile_mpi on one-thread ranks against one thread that has the whole problem. Every rank
 * takes a turn at the whole problem, and checks its sharded result against that. */
#include "estimate.h"

#include <halftile/mpi.h>

#include <malloc.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define KEYS 16384
#define MAX_COLUMNS 4096
#define SECONDS_EACH 0.2 /* repeat a quick call for about this long */
#define TOLERANCE 0x1p-9 /* of the RMS difference between two f16 results, over their RMS */

typedef struct shape {
    const char *name;
    int64_t heads, key_heads, size;
    int64_t queries; /* sharded if there are KEYS */
    bool causal;
    ht_mpi_order order;
} shape;

enum {
    RING,
    ZIGZAG,
    CONTIGUOUS,
    FEW_QUERIES,
    ONE_QUERY,
    SHAPES
};

static const shape shapes[SHAPES] = {
    {"ring, 4 on 2 heads x 64", 4, 2, 64, KEYS, false, HT_MPI_CONTIGUOUS},
    {"ring, causal, zigzag", 4, 2, 64, KEYS, true, HT_MPI_ZIGZAG},
    {"ring, causal, contiguous", 4, 2, 64, KEYS, true, HT_MPI_CONTIGUOUS},
    {"16 queries, 32 on 8 x 128", 32, 8, 128, 16, false, HT_MPI_CONTIGUOUS},
    {"1 query, 32 on 8 x 128", 32, 8, 128, 1, false, HT_MPI_CONTIGUOUS},
};

typedef struct job {
    ht_context *context;
    ht_mpi_group *group; /* NULL for the whole problem */
    ht_tensor out, q, k, v;
    ht_attention_options options;
    bool ring;
} job;

static int own_rank, rank_count;

static void require(bool condition, const char *cause)
{
    if (condition)
        return;
    fprintf(stderr, "error: %s\n", cause);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    abort();
}

static double heap_megabytes(void)
{
    struct mallinfo2 heap = mallinfo2();
    return (double)(heap.uordblks + heap.hblkhd) / 1e6;
}

static double over_ranks(MPI_Op operation, double value)
{
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, operation, MPI_COMM_WORLD);
    return value;
}

static int64_t position_of(ht_mpi_shard shard, int64_t row)
{
    int64_t front = shard.spans[0].count;
    return row < front ? shard.spans[0].first + row : shard.spans[1].first + row - front;
}

static ht_tensor row_of(ht_tensor tensor, int64_t head, int64_t row)
{
    return ht_select(ht_select(tensor, 0, head), 0, row);
}

/* Nearly Gaussian f16 rows that depend only on their place in the whole sequence. */
static ht_tensor make_rows(int seed, int64_t heads, ht_mpi_shard shard, int64_t size)
{
    int64_t rows = shard.spans[0].count + shard.spans[1].count;
    void *memory = aligned_alloc(64, (size_t)(heads * rows * size) * sizeof(uint16_t));
    require(memory, "out of memory");
    ht_tensor tensor = ht_view3(memory, HT_F16, heads, rows, size);
    float values[MAX_COLUMNS];
    ht_tensor wide = ht_view1(values, HT_F32, size);
    for (int64_t i = 0; i < heads * rows; i++) {
        uint64_t bits = (uint64_t)((seed * heads + i / rows) * KEYS + position_of(shard, i % rows));
        for (int64_t channel = 0; channel < size; channel++) {
            bits = ((bits ^ bits >> 31) + 1) * UINT64_C(0x9E3779B97F4A7C15);
            uint64_t sum = (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
            values[channel] = (float)sum / 32768 - 3;
        }
        ht_tensor row = row_of(tensor, i / rows, i % rows);
        require(ht_cast(NULL, &row, &wide, NULL) == HT_OK, ht_last_error());
    }
    return tensor;
}

static ht_mpi_shard shard_of(const job *j, int64_t tokens)
{
    return j->group && tokens == KEYS ? ht_mpi_even_shard(j->group, KEYS)
                                      : (ht_mpi_shard){{{0, tokens}}};
}

static job make_job(const shape *s, bool sharded)
{
    job j = {.options = ht_attention_defaults(), .ring = s->queries == KEYS};
    j.options.causal = s->causal;
    ht_context_options one_thread = ht_context_defaults();
    one_thread.threads = 1;
    require(ht_context_create(&j.context, &one_thread) == HT_OK, ht_last_error());
    ht_mpi_options sharding = ht_mpi_defaults();
    sharding.order = s->order;
    require(!sharded || ht_mpi_create(&j.group, MPI_COMM_WORLD, j.context, &sharding) == HT_OK,
            ht_mpi_last_error());
    j.out = make_rows(0, s->heads, shard_of(&j, s->queries), s->size);
    j.q = make_rows(1, s->heads, shard_of(&j, s->queries), s->size);
    j.k = make_rows(2, s->key_heads, shard_of(&j, KEYS), s->size);
    j.v = make_rows(3, s->key_heads, shard_of(&j, KEYS), s->size);
    return j;
}

static void free_job(job *j)
{
    ht_mpi_destroy(j->group);
    ht_context_destroy(j->context);
    free(j->out.data);
    free(j->q.data);
    free(j->k.data);
    free(j->v.data);
}

static void attend(job *j)
{
    if (j->group)
        require((j->ring ? ht_mpi_ring_attention : ht_mpi_attention)(
                    j->group, &j->out, &j->q, &j->k, &j->v, &j->options) == HT_OK,
                ht_mpi_last_error());
    else
        require(ht_attention(j->context, &j->out, &j->q, &j->k, &j->v, &j->options) == HT_OK,
                ht_last_error());
}

/* MPI's own barrier spins, which could slow the rank that is being timed. */
static void sleep_until_all_arrive(void)
{
    MPI_Request barrier = MPI_REQUEST_NULL;
    MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
    for (int arrived = 0; !arrived; MPI_Test(&barrier, &arrived, MPI_STATUS_IGNORE))
        usleep(2000);
}

static double best_seconds(void (*call)(job *), job *j, bool together, int *calls)
{
    double best = INFINITY;
    for (double spent = 0; spent < SECONDS_EACH; ++*calls) {
        if (together)
            MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        call(j);
        double seconds = MPI_Wtime() - start;
        seconds = together ? over_ranks(MPI_MAX, seconds) : seconds;
        best = fmin(best, seconds);
        spent += seconds;
    }
    return best;
}

typedef struct figures {
    double whole_seconds, sharded_seconds;
    double whole_megabytes, shard_megabytes, scratch_megabytes, sent_megabytes;
} figures;

/* Alternates the two, so that a machine's slow spell does not fall on one alone. */
static void race(figures *f, job *whole, job *sharded)
{
    int whole_calls = 0, sharded_calls = 0;
    double start = heap_megabytes();
    f->whole_seconds = f->sharded_seconds = INFINITY;
    for (int turn = 0; turn < rank_count; turn++) {
        if (turn == own_rank) {
            double before = heap_megabytes();
            f->whole_seconds = best_seconds(attend, whole, false, &whole_calls);
            f->whole_megabytes += heap_megabytes() - before;
            start += heap_megabytes() - before;
        }
        sleep_until_all_arrive();
        f->sharded_seconds =
            fmin(f->sharded_seconds, best_seconds(attend, sharded, true, &sharded_calls));
    }
    f->whole_seconds = over_ranks(MPI_MIN, f->whole_seconds);
    f->scratch_megabytes = over_ranks(MPI_MAX, heap_megabytes() - start);
    f->sent_megabytes = (double)ht_mpi_get_usage(sharded->group).sent_bytes / sharded_calls / 1e6;
}

static void print_row(const char *name, figures f)
{
    if (own_rank != 0)
        return;
    printf("| %-28s | %10.3f | %10.3f | %8.2f | %9.1f | %9.1f | %11.1f | %8.3f |\n", name,
           f.whole_seconds * 1e3, f.sharded_seconds * 1e3, f.whole_seconds / f.sharded_seconds,
           f.whole_megabytes, f.shard_megabytes, f.scratch_megabytes, f.sent_megabytes);
    fflush(stdout);
}

static void check_shard(const job *sharded, const job *whole)
{
    ht_mpi_shard shard = shard_of(sharded, whole->out.shape[1]);
    int64_t rows = sharded->out.shape[1], size = sharded->out.shape[2];
    float got[HT_MAX_HEAD_SIZE] = {0}, wanted[HT_MAX_HEAD_SIZE] = {0};
    ht_tensor wide[] = {ht_view1(got, HT_F32, size), ht_view1(wanted, HT_F32, size)};
    double errors = 0, squares = 0;
    for (int64_t i = 0; i < sharded->out.shape[0] * rows; i++) {
        ht_tensor pair[] = {row_of(sharded->out, i / rows, i % rows),
                            row_of(whole->out, i / rows, position_of(shard, i % rows))};
        for (int side = 0; side < 2; side++)
            require(ht_cast(NULL, &wide[side], &pair[side], NULL) == HT_OK, ht_last_error());
        for (int64_t channel = 0; channel < size; channel++) {
            errors += pow(got[channel] - wanted[channel], 2);
            squares += pow(wanted[channel], 2);
        }
    }
    require(sqrt(errors) <= TOLERANCE * sqrt(squares), "the sharded result is wrong");
}

static figures time_attention(const shape *s)
{
    double empty = heap_megabytes();
    job whole = make_job(s, false);
    figures f = {.whole_megabytes = heap_megabytes() - empty};
    job sharded = make_job(s, true);
    f.shard_megabytes = heap_megabytes() - empty - f.whole_megabytes;
    race(&f, &whole, &sharded);
    check_shard(&sharded, &whole);
    print_row(s->name, f);
    free_job(&sharded);
    free_job(&whole);
    return f;
}

static void reduce(job *j)
{
    ht_reduce_options options = ht_reduce_defaults();
    options.activation = HT_GELU_TANH;
    require(ht_mpi_reduce(j->group, &j->out, &j->q, NULL, &options) == HT_OK, ht_mpi_last_error());
}

static void time_reduce(int64_t rows, int64_t columns)
{
    ht_mpi_shard all = {{{0, rows}}};
    job j = {.out = make_rows(0, 1, all, columns), .q = make_rows(own_rank, 1, all, columns)};
    require(ht_mpi_create(&j.group, MPI_COMM_WORLD, NULL, NULL) == HT_OK, ht_mpi_last_error());
    int calls = 0;
    double seconds = best_seconds(reduce, &j, true, &calls);
    if (own_rank == 0)
        printf("| %4d x %-11d | %9.4f | %8.3f |\n", (int)rows, (int)columns, seconds * 1e3,
               (double)ht_mpi_get_usage(j.group).sent_bytes / calls / 1e6);
    free_job(&j);
}

static measurements measure(figures ring, figures decode)
{
    const shape *r = &shapes[ZIGZAG], *d = &shapes[ONE_QUERY];
    double others = (rank_count - 1.0) / rank_count;
    return (measurements){
        .causal_products = (double)(r->heads * r->size) * KEYS * KEYS / ring.sharded_seconds,
        .ring_bytes = ring.sent_megabytes * 1e6 / others / (double)(r->key_heads * r->size * KEYS),
        .cache_values = (double)(d->key_heads * d->size * KEYS) / decode.sharded_seconds,
        .partial_bytes = decode.sent_megabytes * 1e6 / others / (double)(d->heads * d->size)};
}

/* The argument, if any, names the processor. */
int main(int count, char **arguments)
{
    int threading = 0;
    MPI_Init_thread(&count, &arguments, MPI_THREAD_FUNNELED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    require(ht_isa(NULL), ht_last_error());
    if (own_rank == 0)
        printf(
            "### MPI\n\nf16 attention on %d keys: `ht_attention` alone, and %d ranks over shared "
            "memory, each with one thread\n(%s; %s). Memory is measured on the heap: tensors and "
            "scratch together when alone,\nand apart for a rank. Sent is by one rank in one "
            "call.\n\n"
            "| Case                         | Alone, ms  | Ranks, ms  | Speed-up | Alone, MB "
            "| Shard, MB | Scratch, MB | Sent, MB |\n|---|--:|--:|--:|--:|--:|--:|--:|\n",
            KEYS, rank_count, count > 1 ? arguments[1] : "this machine", ht_isa(NULL));
    figures found[SHAPES];
    for (int i = 0; i < SHAPES; i++)
        found[i] = time_attention(&shapes[i]);
    if (own_rank == 0)
        puts("\n| Reduce + GELU, f16 | Ranks, ms | Sent, MB |\n|---|--:|--:|");
    time_reduce(1, MAX_COLUMNS);
    time_reduce(197, 3072);
    if (own_rank == 0 && rank_count > 1)
        print_estimate(measure(found[ZIGZAG], found[ONE_QUERY]));
    MPI_Finalize();
    return EXIT_SUCCESS;
}
