/* Brings a GEMM's rows of x from their loader to the microkernel. */
#include "matmul/gemm.h"
#include "matmul/kernels/words.h"

enum {
    VIEWED_ROWS = 4 * HT_MR /* at a time, as f32, from a loader that must copy them */
};

void ht_lay_out_gemm_rows(ht_gemm_rows *x, const ht_product *product, ht_arena *arena)
{
    const ht_gemm_plan *plan = &product->gemm;
    const ht_loader *loader = product->x;
    ht_weight_format words = plan->engine->words;
    int64_t block_rows = product->grid.axes[HT_ROW_AXIS].largest;
    int64_t rows =
        plan->packs_late ? ht_min(plan->group_rows + HT_LEAST_MR, block_rows) : block_rows;
    int64_t depth = plan->packs_late ? ht_min(product->depth, plan->kc) : product->depth;
    *x = (ht_gemm_rows){.held.first = -1, .room.stride = ht_row_stride(ht_steps_in(depth, words))};
    if (plan->engine->row_bytes) {
        x->room.stride = plan->engine->row_bytes;
        x->room.part_stride = rows * x->room.stride;
        x->room.words = ht_take(arena, ht_ceil_div(depth, plan->kc), (size_t)x->room.part_stride);
    } else if (!plan->x_is_words) {
        x->room.words = ht_take(arena, rows, (size_t)x->room.stride);
        ht_take(arena, 1, HT_CACHE_LINE); /* which pack_x may overwrite */
    }
    if (words == HT_I16_PAIRS && !plan->engine->row_bytes)
        x->room.scale_pitch = rows;
    if (x->room.scale_pitch || (words == HT_BF16_PAIRS && loader->x->scales.data))
        x->room.scales = ht_take(
            arena, rows * (x->room.scale_pitch ? ht_ceil_div(depth, HT_KC) : 1), sizeof(float));
    if (loader->choose_rows)
        x->chosen = ht_take(arena, block_rows, sizeof *x->chosen);
    if (loader->is_matrix)
        return;
    if (plan->x_is_words)
        x->words_loader = loader->lay_out(
            loader,
            &(ht_load_plan){product->target, plan->x_is_runs, words == HT_BF16_PAIRS, block_rows},
            arena);
    if (plan->may_redo)
        x->values_loader = loader->lay_out(
            loader, &(ht_load_plan){product->target, false, false, ht_min(VIEWED_ROWS, block_rows)},
            arena);
}

static void pack_rows(const ht_gemm_rows *x, const ht_product *product, const ht_row_list *rows,
                      ht_range depth, void *staging)
{
    ht_packed_rows to = x->room;
    to.first = depth.first;
    ht_matrix some;
    for (int64_t done = 0; done < rows->count; done += some.rows) {
        ht_row_list rest = ht_some_rows(rows, done, rows->count);
        product->x->view(&some, product->x, x->values_loader, &rest);
        if (ht_length(depth) < some.columns)
            some = ht_submatrix(&some, 0, some.rows, depth.first, ht_length(depth));
        product->gemm.engine->pack_x(&to, &some, staging);
        to.words += some.rows * to.stride;
        to.scales = to.scales ? to.scales + some.rows : NULL;
    }
}

bool ht_load_block(ht_gemm_rows *x, const ht_product *product, const ht_row_list *rows,
                   void *staging)
{
    const ht_gemm_plan *plan = &product->gemm;
    const ht_loader *loader = product->x;
    if (x->held.first == rows->first && x->held.count == rows->count &&
        x->held.batch == rows->batch)
        return false;
    x->list = x->held = *rows;
    if (loader->choose_rows) {
        x->list.count = loader->choose_rows(x->chosen, loader,
                                            (ht_range){rows->first, rows->first + rows->count});
        x->list.chosen = x->chosen;
    }
    x->block = (ht_row_block){.rows = x->room};
    if (x->list.count == 0 || product->depth == 0 || plan->packs_late)
        return true;
    if (plan->x_is_runs) {
        loader->find_runs(&x->block, x->words_loader, &x->list);
    } else if (plan->x_is_words) {
        ht_matrix words;
        loader->view(&words, loader, x->words_loader, &x->list);
        x->block.rows.words = words.data;
        x->block.rows.stride = words.row_stride;
        if (x->room.scales)
            HT_KERNELS(ht_words_kernels, product)->read_row_scales(x->room.scales, &words);
    } else {
        pack_rows(x, product, &x->list, (ht_range){0, product->depth}, staging);
    }
    return true;
}

void ht_load_group(ht_tiles *tiles, const ht_gemm_rows *x, const ht_product *product, ht_range rows,
                   ht_range depth, void *staging)
{
    const ht_packed_rows *all = &x->block.rows;
    const ht_runs *runs = &x->block.runs;
    tiles->rows = ht_length(rows);
    tiles->x = all->words;
    tiles->x_stride = all->stride;
    tiles->x_scales = all->scales;
    tiles->row_starts = runs->count ? runs->row_starts + rows.first : NULL;
    if (product->gemm.packs_late) {
        ht_row_list group = ht_some_rows(&x->list, rows.first, tiles->rows);
        pack_rows(x, product, &group, depth, staging);
        return;
    }
    if (all->part_stride)
        tiles->x += rows.first * all->stride + depth.first / product->gemm.kc * all->part_stride;
    else if (!runs->count)
        tiles->x +=
            rows.first * all->stride + 4 * ht_steps_in(depth.first, product->gemm.engine->words);
    if (all->scales)
        tiles->x_scales += depth.first / HT_KC * all->scale_pitch + rows.first;
}

int64_t ht_cut_pieces(ht_piece *pieces, const ht_runs *runs, ht_range steps, ht_scale_axis groups,
                      int64_t panel_width)
{
    int64_t length = runs->count ? runs->bytes >> 2 : steps.end, group_end = steps.end, count = 0;
    if (groups.stride != 0)
        group_end = steps.first + ht_min((groups.block - groups.origin) / 2, ht_length(steps));
    int64_t run = steps.first < length ? 0 : steps.first / length;
    for (int64_t at = steps.first, first = 0; at < steps.end;) {
        int64_t end = ht_min((run + 1) * length, group_end);
        int64_t start = runs->count ? (runs->run_starts[run] >> 2) - run * length : -steps.first;
        pieces[count++] = (ht_piece){start + at, (int32_t)((at - steps.first) * panel_width),
                                     (int16_t)(end - at), 0};
        pieces[first].group_end = (int16_t)count;
        run += end == (run + 1) * length;
        at = end;
        if (at == group_end && at < steps.end) {
            first = count;
            group_end += ht_min(groups.block / 2, steps.end - at);
        }
    }
    return count;
}
