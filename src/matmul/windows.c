#include "matmul/windows.h"

#include "core/route.h"
#include "core/view.h"
#include "matmul/experts.h"
#include "matmul/matmul.h"

enum {
    GATES_PER_THREAD = 512 << 10,
    TALL_WINDOW = 512, /* rows, that repay reading the weights again */
    WINDOW_UNIT = 64,  /* of columns: whole panels on any target */
    GATES_GAP = 16     /* between rows, which keeps them off one cache set */
};

typedef struct {
    const ht_linear_layer *layer;
    int64_t rows, columns, experts;
    int64_t window_rows, window_columns;
    ht_matrix_loader x;
    ht_result *result, gates;
    ht_product products[2]; /* w's, and any gate's */
    int product_count;

    int64_t *order, *starts;
    ht_batch_rows *blocks;
    void *route_scratch;
} job;

static void choose_windows(job *j, int threads)
{
    j->window_rows = j->rows;
    j->window_columns = j->columns;
    if (!j->layer->gate)
        return;
    int64_t room = (int64_t)threads * GATES_PER_THREAD;
    int64_t columns = ht_even_share(j->columns, room / ht_min(j->rows, TALL_WINDOW));
    j->window_columns = ht_min(ht_round_up(columns, WINDOW_UNIT), j->columns);
    j->window_rows = ht_even_share(j->rows, room / columns);
}

/* Of an expert that is chosen at all. A token seldom chooses the same one twice. */
static int64_t typical_rows(const job *j)
{
    const ht_tensor *experts = j->layer->experts;
    if (j->experts == 1)
        return j->rows;
    int64_t tokens = j->rows / experts->shape[experts->rank - 1];
    return ht_min((j->rows + j->experts / 2) / j->experts + 1, tokens);
}

static void add_product(const ht_call *call, job *j, const ht_weights *w, const ht_result *result)
{
    ht_product *product = &j->products[j->product_count++];
    product->rows = typical_rows(j);
    product->batches = ht_min(ht_ceil_div(j->rows, product->rows), j->experts);
    product->columns = j->columns;
    product->depth = w->tensor.shape[w->tensor.rank - 1];
    product->batches_are_groups = false;
    product->x = &j->x.loader;
    product->w = w;
    product->result = result;
    product->math = j->layer->math;
    product->grid.ragged_rows = j->window_rows;
    ht_plan_product(call, product);
}

static void add_gate(const ht_call *call, job *j)
{
    j->gates = (ht_result){call->target,
                           .out = {.dtype = HT_F32,
                                   .rank = 2,
                                   .shape = {j->window_rows, j->window_columns},
                                   .strides = {j->window_columns + GATES_GAP, 1}},
                           .bias = j->layer->gate_bias, .activation = j->result->activation};
    j->result->activation = HT_NO_ACTIVATION;
    j->result->gates = &j->gates;
    add_product(call, j, j->layer->gate, &j->gates);
}

/* The two products take turns, and so share their scratch. */
static size_t lay_out(job *j, char *base)
{
    int64_t blocks = 0;
    size_t route_bytes = 0;
    for (int i = 0; i < j->product_count; i++) {
        blocks = ht_max(blocks, ht_most_blocks(&j->products[i].grid, j->experts));
        route_bytes = ht_larger(route_bytes, j->products[i].shared_bytes);
    }
    ht_arena arena = {.base = base};
    j->order = j->layer->experts ? ht_take(&arena, j->rows, sizeof *j->order) : NULL;
    j->starts = ht_take(&arena, j->experts + 1, sizeof *j->starts);
    j->blocks = ht_take(&arena, blocks, sizeof *j->blocks);
    if (j->layer->gate)
        j->gates.out.data =
            ht_take(&arena, j->window_rows * j->gates.out.strides[0], sizeof(float));
    j->route_scratch = ht_take(&arena, 1, route_bytes);
    return arena.used;
}

static ht_status reserve(ht_call *call, job *j)
{
    const ht_product *first = j->products, *last = &j->products[j->product_count - 1];
    HT_TRY(ht_reserve(call, (int)ht_max(first->grid.workers, last->grid.workers), lay_out(j, NULL),
                      ht_larger(first->worker_bytes, last->worker_bytes)));
    lay_out(j, call->shared_scratch);
    return HT_OK;
}

static void multiply_window(const ht_call *call, job *j, ht_range rows, ht_range columns)
{
    j->x.map = j->result->map = (ht_row_map){rows.first, j->order};
    j->gates.first_column = columns.first;
    for (int i = j->product_count - 1; i >= 0; i--) {
        ht_product *product = &j->products[i];
        ht_list_tasks(&product->grid, j->blocks, j->starts, j->experts, rows, columns);
        product->run(call, product, j->route_scratch);
    }
}

ht_status ht_multiply_in_windows(ht_call *call, ht_result *result, const ht_linear_layer *layer)
{
    int64_t count = ht_element_count(&result->out);
    if (count == 0)
        return HT_OK;
    job j; /* its plans are large, and need not be cleared */
    j.layer = layer;
    j.result = result;
    j.columns = result->out.shape[result->out.rank - 1];
    j.rows = count / j.columns;
    j.experts = layer->experts ? layer->w->tensor.shape[0] : 1;
    j.product_count = 0;
    choose_windows(&j, call->threads);
    if (layer->experts)
        ht_open_gathering_loader(&j.x, layer->x);
    else
        ht_open_matrix_loader(&j.x, layer->x, j.rows);
    add_product(call, &j, layer->w, result);
    if (layer->gate)
        add_gate(call, &j);
    HT_TRY(reserve(call, &j));

    ht_start_result(result);
    /* A gate could make a subnormal sum into a normal result. */
    if (!layer->gate)
        ht_flush_if_harmless(call, result, layer->x, &layer->w->tensor, layer->math,
                             ht_rounds_to_int16(&j.products[0]));
    ht_report_route(call, j.products[0].route);
    j.starts[0] = 0;
    j.starts[1] = j.rows;
    if (layer->experts)
        ht_sort_by_expert(j.order, j.starts, layer->experts, j.experts);
    for (int64_t row = 0; row < j.rows; row += j.window_rows)
        for (int64_t column = 0; column < j.columns; column += j.window_columns)
            multiply_window(call, &j, ht_range_from(row, j.window_rows, j.rows),
                            ht_range_from(column, j.window_columns, j.columns));
    return HT_OK;
}
