/* Classifies photographs with a Vision Transformer from a transformers folder. */
#include "photo.h"
#include "support.h"
#include "vit.h"

#include <getopt.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define USAGE                                                                                      \
    "usage: vit [--weights f16|bf16|fp8] [--math default|strict|fast] [--logits] "                 \
    "FOLDER PHOTO..."
#define TOP 5
#define TIMED_RUNS 5

typedef struct settings {
    ht_dtype weight_type;
    ht_math math;
    bool logits; /* print a line of them for each photograph, and nothing else */
} settings;

static int choose(const char *option, const char *value, const char *a, const char *b,
                  const char *c)
{
    const char *names[] = {a, b, c};
    for (int i = 0; i < 3; i++)
        if (strcmp(value, names[i]) == 0)
            return i;
    fail("%s must be %s, %s or %s, not \"%s\"", option, a, b, c, value);
}

static settings read_settings(int count, char **arguments)
{
    const struct option known[] = {{"weights", required_argument, NULL, 'w'},
                                   {"math", required_argument, NULL, 'm'},
                                   {"logits", no_argument, NULL, 'l'},
                                   {0}};
    const ht_dtype types[] = {HT_F16, HT_BF16, HT_E4M3FN};
    const ht_math maths[] = {HT_MATH_DEFAULT, HT_MATH_STRICT, HT_MATH_FAST};
    settings chosen = {.weight_type = HT_F16, .math = HT_MATH_DEFAULT};
    for (int option; (option = getopt_long(count, arguments, ":", known, NULL)) != -1;) {
        if (option == 'w')
            chosen.weight_type = types[choose("weights", optarg, "f16", "bf16", "fp8")];
        else if (option == 'm')
            chosen.math = maths[choose("math", optarg, "default", "strict", "fast")];
        else if (option == 'l')
            chosen.logits = true;
        else
            fail(USAGE);
    }
    if (count - optind < 2)
        fail(USAGE);
    return chosen;
}

static void print_logits(const float *logits, int classes)
{
    for (int i = 0; i < classes; i++)
        printf("%.9g%c", logits[i], i + 1 < classes ? ' ' : '\n');
}

static void print_top(const vit *model)
{
    ht_tensor weights = new_tensor(HT_F32, SHAPE(1, model->config.classes));
    float largest = 0, total = 0, *chances = weights.data;
    ht_tensor scores = ht_view2(model->logits.data, HT_F32, 1, model->config.classes);
    ht_tensor row_max = ht_view1(&largest, HT_F32, 1), row_sum = ht_view1(&total, HT_F32, 1);
    check(ht_softmax_block(NULL, &weights, &row_max, &row_sum, &scores, 1, NULL));

    for (int place = 0; place < TOP && place < model->config.classes; place++) {
        int best = 0;
        for (int i = 1; i < model->config.classes; i++)
            best = chances[i] > chances[best] ? i : best;
        printf("  %5.1f%%  %s\n", 100 * chances[best] / total, label_of(&model->config, best));
        chances[best] = -1;
    }
}

static void print_time(const vit *model, const uint8_t *pixels)
{
    double best = INFINITY;
    for (int run = 0; run < TIMED_RUNS; run++) {
        double start = seconds();
        classify(model, pixels);
        best = fmin(best, seconds() - start);
    }
    printf("%.1f ms warm (%s, threads: %d), with %.0f MB of %s weights\n", best * 1e3, ht_isa(NULL),
           ht_get_num_threads(NULL), (double)model->packed_bytes / 1e6,
           ht_dtype_name(model->weight_type));
}

int main(int count, char **arguments)
{
    settings chosen = read_settings(count, arguments);
    const char *folder = arguments[optind];
    vit model = load_vit(folder, chosen.weight_type, chosen.math);
    for (int photo = optind + 1; photo < count; photo++) {
        uint8_t *pixels = load_photo(arguments[photo], model.config.image_side);
        const float *logits = classify(&model, pixels);
        for (int i = 0; i < model.config.classes; i++)
            if (!isfinite(logits[i]))
                fail("%s: gives logits that are not finite, so it is damaged or too large for %s",
                     folder, ht_dtype_name(model.x.dtype));
        if (chosen.logits) {
            print_logits(logits, model.config.classes);
        } else {
            puts(arguments[photo]);
            print_top(&model);
            print_time(&model, pixels);
        }
        free(pixels);
    }
    free_vit(&model);
    return EXIT_SUCCESS;
}
