/* A call that is being drawn: first its options and shapes, and then its tensors. */
#ifndef FUZZ_DRAFT_H
#define FUZZ_DRAFT_H

#include "support/samples.h"
#include "support/support.h"

/* What an argument holds, and so which types it takes. */
typedef enum contents {
    VALUES,
    F32_VALUES,
    SQUARES,  /* values above zero */
    F32_SUMS, /* the same in f32 */
    MASK,
    LENGTHS, /* and experts' numbers */
    OFFSETS
} contents;

typedef struct draft {
    sample *sample;
    contents contents[MOST_ARGUMENTS];
    array given[MOST_ARGUMENTS]; /* values that were drawn with the shapes, if any */
    int64_t keys;                /* the limit of LENGTHS */
    double work;                 /* in multiply-adds, where the tensors' sizes do not bound it */

    bool doubtful; /* the library may refuse it */
    bool faulty;   /* the library must refuse it */
    bool wild;     /* its numbers are such that two right answers may be far apart */

    /* How far a result may be from that of the same call in plain f32, relative to its own size
     * plus the product of the inputs' largest magnitudes. */
    double tolerance;
    ht_math *math; /* the options that have them, or NULL */
    ht_activation *activation;
} draft;

/* Its tensors have shapes and types, but no memory. */
draft draw_draft(operation op);
/* Gives them memory, strides, scales and values. */
void lay_out_tensors(draft *d);

/* Before that: one argument gets another shape or type, or goes missing. */
void alter_an_argument(draft *d);
/* After it. */
void malform_an_argument(draft *d);
void overlap_two_arguments(draft *d);
void make_values_wild(argument *a);

/* One near a limit of 32 or 64 bits, or of the library. */
int64_t extreme_integer(void);
/* Now and then it is just outside, or extreme. */
int64_t mostly_between(int64_t low, int64_t high);

/* These note an option's value. It is nearly always `usual`, and otherwise extreme or unknown. */
int64_t draw_integer(draft *d, const char *name, int64_t usual);
float draw_real(draft *d, const char *name, double usual);
int draw_choice(draft *d, const char *name, int usual, int last);
bool draw_flag(const char *name);

/* Lengths whose product is at most about 2^bits, shared out by the given weights. A few shapes are
 * empty, and then another axis may be huge. */
extents draw_lengths(int bits, extents weights);
/* For up to `most` axes, which take little. */
extents leading_weights(int most);

argument *add_input(draft *d, const char *name, contents kind, extents shape);
argument *add_result(draft *d, const char *name, contents kind, extents shape);
/* A copy of these integers, or a missing argument for NULL. */
void add_list(draft *d, const char *name, const ht_tensor *list);
/* Returns whether it is given, which is once in `chances`. */
bool optional(argument *a, int chances);

#endif
