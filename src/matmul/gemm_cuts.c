#include "matmul/gemm_cuts.h"

#include "formats/operand.h"

enum {
    TASKS_PER_WORKER = 24, /* with which an odd one does not show */
    TASK_STEPS = 16384,    /* of one row and one panel */
    TURNS_PER_WORKER = 8,
    MOST_BAND_PANELS = 32,
    SHARED_LINE_WEIGHTS = 300, /* are read in the time that a line takes to change hands */
    FEWEST_PIECE_ROWS = 2 * HT_STRIP_ROWS,
    MOST_TAIL_PIECES = 4
};

/* Whether some workers would be left waiting for others, if tasks were not cut for them. */
static bool leaves_some_idle(const ht_product *product, int64_t blocks, int workers)
{
    double sets = (double)product->columns / (double)(product->sums_pitch * product->set_panels);
    int64_t all = product->batches * blocks;
    return workers > 1 && all % workers != 0 &&
           (all == 1 || (double)all * sets < TASKS_PER_WORKER * workers);
}

/* Workers that share out the rows each make words of all of w. Those that share out the columns
 * each read all of x, and fight over a cache line in each row of the result. */
static bool prefers_rows(const ht_product *product)
{
    return product->rows >= product->columns ||
           (double)product->rows * SHARED_LINE_WEIGHTS >
               (double)product->columns * (double)(product->depth + 8);
}

static void cut_rows(ht_product *product, int64_t most_rows, int64_t panels, int workers)
{
    int64_t strips = ht_ceil_div(product->rows, HT_STRIP_ROWS);
    int64_t blocks = ht_parts_of(strips, most_rows / HT_STRIP_ROWS);
    if ((blocks > 1 || panels < workers || prefers_rows(product)) &&
        leaves_some_idle(product, blocks, workers))
        blocks = ht_round_up(blocks, workers);
    product->block_rows = ht_parts_of(strips, blocks) * HT_STRIP_ROWS;
    product->blocks = ht_parts_of(product->rows, product->block_rows);
}

/* Where workers share out a few columns, the odd panels are cut by rows too. */
static void cut_tail(ht_product *product, int64_t panels, int workers)
{
    product->band_panels = panels;
    product->tail_pieces = 0;
    if (workers == 1 || product->batches * product->blocks > 1 || product->depth == 0 ||
        panels >= 2 * TASKS_PER_WORKER * workers)
        return;
    int64_t pieces = ht_min(ht_min(product->rows / FEWEST_PIECE_ROWS, workers), MOST_TAIL_PIECES);
    int64_t even =
        (product->columns + product->sums_pitch / 4 - 1) / product->sums_pitch / workers * workers;
    if (pieces > 1 && even < panels) {
        product->band_panels = even;
        product->tail_pieces = pieces;
    }
}

/* Panels that are little work share a task, and the cost of starting it. */
static void cut_columns(ht_product *product, int workers)
{
    int64_t panels = product->bands = product->band_panels, most = 1;
    if (panels <= 1)
        return;
    if (product->depth > 0) {
        int64_t sets =
            TASK_STEPS / (product->set_panels * product->block_rows) / (product->depth + 8);
        most = product->set_panels * ht_clamp(sets, 1, MOST_BAND_PANELS / product->set_panels);
    }
    product->bands = ht_parts_of(panels, most);
    if (leaves_some_idle(product, product->blocks, workers))
        product->bands = ht_min(ht_round_up(product->bands, workers), panels);
    product->width = product->sums_pitch * ht_ceil_div(panels, product->bands);
}

/* Taking a turn waits for all of a worker's stores, which tiny batches would notice. */
static int64_t tasks_in_turn(const ht_product *product)
{
    if (product->workers == 1 || product->batches == 1 || product->bands > 1)
        return 1;
    int64_t worthwhile = TASK_STEPS / product->block_rows / (product->depth + 8);
    return ht_max(ht_min(worthwhile, product->tasks / (TURNS_PER_WORKER * product->workers)), 1);
}

void ht_cut_product(ht_product *product, int64_t most_rows, int workers)
{
    int64_t panels = ht_parts_of(product->columns, product->sums_pitch);
    cut_rows(product, most_rows, panels, workers);
    cut_tail(product, panels, workers);
    cut_columns(product, workers);
    product->tasks = product->batches * product->blocks * product->bands;
    if (product->tail_pieces)
        product->tasks +=
            ht_round_up((panels - product->band_panels) * product->tail_pieces, workers);
    product->workers = (int)ht_min(workers, product->tasks);
    product->tasks_in_turn = tasks_in_turn(product);
}

static void take_panels(ht_product_task *task, int64_t first, int64_t end)
{
    const ht_product *product = task->product;
    task->column = first * product->sums_pitch;
    task->columns = ht_min(end * product->sums_pitch, product->columns) - task->column;
}

static bool find_piece(ht_product_task *task, const ht_product *product, int64_t number)
{
    int64_t pieces = product->tail_pieces, panel = product->band_panels + number / pieces;
    int64_t strips = product->block_rows / HT_STRIP_ROWS, piece = number % pieces;
    task->product = product;
    task->rows =
        (ht_row_range){0, strips * piece / pieces * HT_STRIP_ROWS,
                       ht_min(strips * (piece + 1) / pieces * HT_STRIP_ROWS, product->rows)};
    take_panels(task, panel, panel + 1);
    return task->columns > 0;
}

bool ht_find_cut(ht_product_task *task, const ht_product *product, int64_t number)
{
    if (product->tail_pieces) { /* each worker's run of tasks ends with its pieces */
        int64_t workers = product->workers, share = product->tasks / workers;
        int64_t worker = number / share, turn = number % share, bands = product->bands / workers;
        if (turn >= bands)
            return find_piece(task, product, (turn - bands) * workers + worker);
        number = worker * bands + turn;
    }
    int64_t index[2], panels = product->band_panels, bands = product->bands;
    ht_unravel(index, number, 2, (int64_t[]){INT64_MAX, bands});
    ht_find_block(task, product, index[0]);
    if (bands == 1) {
        take_panels(task, 0, panels);
        return true;
    }
    int64_t each = panels / bands, extra = panels % bands, band = index[1];
    take_panels(task, band * each + band * extra / bands,
                (band + 1) * each + (band + 1) * extra / bands);
    return true;
}
