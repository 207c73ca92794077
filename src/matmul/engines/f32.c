/* Plain f32 multiply-adds, of values that already include their scales. */
#define DOT DOT_F32
#define IS_FAST true
#include "matmul/engines/microkernel.h"
#include "matmul/kernels/words.h"

static void pack_x(const ht_packed_rows *to, const ht_matrix *x, void *staging)
{
    (void)staging;
    HT_HERE(ht_matrix_kernels).read((float *)to->words, to->stride / 4, x);
}

static void pack_w(ht_panel *panel, const ht_panel_room *room, const ht_weight_matrix *w)
{
    *panel = (ht_panel){.words = (const uint32_t *)w->codes.data};
    if (w->format == HT_F32_CODES && w->panel_bytes && !w->codes.scales.data)
        return;
    HT_HERE(ht_panel_kernels).read_values(room, w);
    panel->words = room->words;
}

const ht_engine HT_HERE(ht_f32_engine) = {.route = "gemm f32",
                                          .words = HT_F32_CODES,
                                          .is_fast = IS_FAST,
                                          .nr = NR,
                                          .panel_width = PANEL,
                                          .kc = HT_KC,
                                          .short_kc = CLOSE_STEPS,
                                          .long_kc = HT_KC,
                                          .pack_x = pack_x,
                                          .pack_w = pack_w,
                                          .multiply = multiply_tiles};
