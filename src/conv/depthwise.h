/* Depthwise convolution, and any other whose groups have only a few channels and filters. */
#pragma once

#include "conv/kernels/depthwise.h"
#include "conv/layer.h"
#include "matmul/packing.h"
#include "matmul/result.h"

bool ht_depthwise_accepts(const int64_t w_shape[4]);
bool ht_depthwise_suits(int target, const int64_t w_shape[4], int64_t groups);
/* Into f32 panels that ignore the groups. */
void ht_plan_depthwise_packing(ht_packing *packing, int target, const ht_tensor *w);

typedef struct ht_depthwise {
    const ht_layer *layer;
    const ht_weights *w;
    const ht_result *result;
    ht_math math;

    /* The plan. A task has `size[i]` of each of: images, rows, columns and filters. */
    int target, workers;
    int64_t extents[4], size[4], tasks[4];
    ht_group_form form;
    bool is_readable; /* x, where it lies */
    bool stages;      /* its pixels, unless they are readable and have room after them */
    bool in_planes;   /* one for each word of a group, so that more groups share a vector */
    ht_row_reader reader;
    int64_t sum_rows; /* that wait in scratch for the epilogue; 0 if they need not */
    size_t worker_bytes;
} ht_depthwise;

void ht_plan_depthwise(const ht_call *call, ht_depthwise *plan);
/* Once the panels are made: scales the pixels instead of the sums, if the weights call for it. */
void ht_keep_depthwise_in_range(ht_depthwise *plan);
void ht_run_depthwise(const ht_call *call, const ht_depthwise *plan);
