/* Prefill on bf16 pair dots, for operands that are bf16 already. It packs them without arithmetic
 * and needs no guard, which on short sequences saves more than int16's faster tile would. */
#pragma once

#include "attention/kernels/prefill.h"

#if READS_BF16_PAIRS

/* Weights are cut to bf16, which takes a mean of this share from them. So they start that much
 * larger. A query's top weight still becomes exactly 1. */
#define LOG2_CUT_SHARE 0.0040F

APART void pair_queries(const prefill_state *state, query_tile *queries)
{
    for (int i = 0; i < queries->vectors; i++) {
        query_run run = vector_run(state, queries, i);
        const char *rows[LANES];
        for (int64_t row = 0; row < run.rows;) {
            ht_cache some = {.pages.first = run_rows(state->task, &state->task->q, run, row)};
            list_dense_rows(rows + row, (char *)(state->rows + row * state->pairs), &some,
                            (ht_range){0, some.pages.first.rows});
            row += some.pages.first.rows;
        }
        for (int64_t row = run.rows; row < LANES; row++)
            rows[row] = rows[0];
        for (int64_t pair = 0; pair < state->pairs; pair += LANES) {
            f32v square[LANES];
            UNROLLED_FOR (j, LANES)
                square[j] = load(rows[j] + 4 * pair);
            transpose(square);
            UNROLLED_FOR (j, LANES)
                queries->query_pairs[pair + j][i] = square[j];
        }
    }
}

/* Clears the values that are not finite, as quarantine_values does. */
static __attribute__((noinline, cold)) void quarantine_pairs(const prefill_state *state,
                                                             key_block *block)
{
    for (int64_t key = 0; key < block->count; key++) {
        uint16_t *codes = (uint16_t *)(block->value_pairs + key / 2 * state->pitch) + key % 2;
        block->tainted[key] = false;
        for (int64_t channel = 0; channel < state->width; channel++)
            if ((codes[2 * channel] & 0x7F80) == 0x7F80) {
                block->tainted[key] = true;
                codes[2 * channel] = 0;
            }
    }
}

APART void pair_block(const prefill_state *state, key_block *block)
{
    const char *rows[BLOCK_KEYS];
    ht_range keys = {block->begin, block->begin + block->count};
    int64_t count = ht_round_up(block->count, TILE_ROWS), pairs = state->pairs;
    for (int64_t key = block->count; key < count; key++)
        rows[key] = (const char *)zero_row;
    list_dense_rows(rows, (char *)block->keys, &state->task->k, keys);
    float *to = block->key_pairs;
    for (int64_t key = 0; key < count; key++, to += pairs)
        for (int64_t pair = 0; pair < pairs; pair += LANES)
            // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): all are listed
            store(to + pair, load(rows[key] + 4 * pair));

    list_dense_rows(rows, (char *)block->values, &state->task->v, keys);
    to = block->value_pairs;
    u32v carries = {0}; /* out of exponents that are all ones */
    for (int64_t key = 0, width = state->width, pitch = state->pitch; key < count;
         key += 2, to += pitch)
        for (int64_t channel = 0; channel < width; channel += 2 * LANES) {
            u32v both[2] = {(u32v)load(rows[key] + 2 * channel),
                            (u32v)load(rows[key + 1] + 2 * channel)};
            UNROLLED_FOR (i, 2) {
                store(to + channel + i * LANES, (f32v)interleave_halves(both, i));
                carries |= (both[i] & 0x7F807F80) + 0x00800080;
            }
        }
    block->has_taint = any(less_int(splat_int(0), (i32v)(carries >> 1 & 0x40004000)));
    if (block->has_taint)
        quarantine_pairs(state, block);
}

/* Turns scores into pairs of weights, in place, and adds their product with the values. The totals
 * are of the weights as they were cut, so that errors cancel as far as the values agree. */
INLINE void weigh_bf16(const prefill_state *state, query_tile *queries, ht_range keys,
                       const block_weights *weights, int vectors)
{
    per_query *scores = state->scores;
    per_query shift, total;
    UNROLLED_FOR (i, vectors) {
        shift[i] = softmax_shift(queries->top[i]);
        total[i] = splat(0);
    }
    for (int64_t pair = keys.first / 2; pair < keys.end / 2; pair++)
        UNROLLED_FOR (i, vectors) {
            u32v both[2];
            UNROLLED_FOR (j, 2)
                both[j] = (u32v)exp2v(
                    fmadd(scores[2 * pair + j][i] - shift[i], splat(LOG2_E), splat(LOG2_CUT_SHARE)),
                    EXP_COARSE);
            u32v words = pair_high_halves(both);
            scores[pair][i] = (f32v)words;
            total[i] = dot_bf16(total[i], words, splat_bits(0x3F803F80));
        }
    UNROLLED_FOR (i, vectors)
        queries->total[i] = fmadd(queries->total[i], weights->shrink[i], total[i]);
    add_values(state, queries, keys, weights, DOT_BF16, vectors);
}

#else

#define pair_queries(...) __builtin_unreachable()
#define pair_block(...) __builtin_unreachable()
#define weigh_bf16(...) __builtin_unreachable()

#endif
