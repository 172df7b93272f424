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

/* With a long stride, as where an image is cut into patches, a tap of neighbouring outputs would have to be gathered. But
 * the taps along x lie together, as channels do when they are last. So they become the channels, and the channels z. */
static void treat_taps_as_channels(lw_convolution_problem *c) {
    const int64_t taps = c->window[LW_X], step = c->stride[LW_X], *from = c->input.strides, *weight = c->weight.strides;
    const bool has_no_padding = c->padding[LW_X] == 0 && lw_reach(c, LW_X, c->out_size[LW_X]) <= c->in_size[LW_X];
    if (step <= 4 || taps < LW_LANES / 2 || from[4] != 1 || c->dilation[LW_X] != 1 || !has_no_padding) return;
    if (c->groups != 1 || !lw_is_flat(c) || !lw_filters_are_contiguous(c)) return;
    c->input = (lw_operand){c->input.data, c->input.type, {from[0], 1, from[1], from[3], step}};
    c->weight = (lw_operand){c->weight.data, c->weight.type, {weight[0], 1, weight[1], weight[3], 1}};
    c->in_size[LW_Z] = c->window[LW_Z] = c->in_channels, c->stride[LW_Z] = c->dilation[LW_Z] = 1;
    c->in_size[LW_X] = c->out_size[LW_X], c->window[LW_X] = c->stride[LW_X] = 1;
    c->in_channels = taps;
}

void lw_convolution_with(lw_thread *thread, const lw_convolution_problem *problem, const lw_products *products) {
    if (problem->batch == 0 || problem->out_channels == 0 || lw_volume(problem->out_size) == 0) return;
    lw_convolution_problem c = *problem;
    if (lw_has_long_windows(&c)) return lw_convolve_patches(thread, &c, products);
    merge_pointwise_axes(&c);
    if (lw_try_channels_last(thread, &c, products) || lw_try_depthwise(thread, &c) || lw_try_few_channels(thread, &c)) return;
    if (c.out_channels <= FEW_FILTERS * c.groups && lw_try_direct(thread, &c)) return;
    if ((!products->outrun_winograd && lw_try_winograd(thread, &c)) || lw_try_direct(thread, &c)) return;
    treat_taps_as_channels(&c);
    lw_convolve_patches(thread, &c, products);
}

void lw_convolution(lw_thread *thread, const lw_convolution_problem *problem) {
    lw_convolution_with(thread, problem, &(lw_products){lw_matmul, lw_run_product, false});
}
