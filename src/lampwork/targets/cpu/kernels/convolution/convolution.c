/* Convolution: simplifies the geometry, and chooses a form. */
#include "convolution.h"

enum { FEW_FILTERS = 4 }; /* in a group: too few to repay Winograd's transform of the input */

static bool is_pointwise(const lw_convolution_problem *c, int axis) {
    return c->window[axis] == 1 && c->stride[axis] == 1 && c->padding[axis] == 0 &&
           c->in_size[axis] == c->out_size[axis];
}

/* Folds the axes along which nothing is convolved into x, so that rows are as long as they can be. */
static void merge_pointwise_axes(lw_convolution_problem *c) {
    int64_t *strides = c->input.strides + 2;
    for (int axis = LW_Y; axis >= LW_Z && is_pointwise(c, LW_X) && is_pointwise(c, axis); axis--) {
        if (c->in_size[LW_X] == 1) strides[LW_X] = strides[axis];
        if (c->in_size[axis] > 1 && strides[axis] != c->in_size[LW_X] * strides[LW_X]) return;
        c->out_size[LW_X] = c->in_size[LW_X] *= c->in_size[axis];
        c->out_size[axis] = c->in_size[axis] = 1;
    }
}

void lw_convolution_with(lw_thread *thread, const lw_convolution_problem *problem, const lw_products *products) {
    if (problem->batch == 0 || problem->out_channels == 0 || lw_volume(problem->out_size) == 0) return;
    lw_convolution_problem c = *problem;
    merge_pointwise_axes(&c);
    if (lw_try_channels_last(thread, &c, products) || lw_try_depthwise(thread, &c)) return;
    if (c.out_channels <= FEW_FILTERS * c.groups && lw_try_direct(thread, &c)) return;
    if ((!products->outrun_winograd && lw_try_winograd(thread, &c)) || lw_try_direct(thread, &c)) return;
    lw_convolve_patches(thread, &c, products);
}

void lw_convolution(lw_thread *thread, const lw_convolution_problem *problem) {
    lw_convolution_with(thread, problem, &(lw_products){lw_matmul, lw_run_product, false});
}
