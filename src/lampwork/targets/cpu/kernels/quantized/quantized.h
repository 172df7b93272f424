/* Quantized weights, rounded activations, and their product. `ir/formats.py` defines the formats and their bytes.
 *
 * A product is cut along its depth into blocks. Within a block both factors are small integers, whose products are
 * summed exactly. Each factor has a scale for each block, and only the blocks' totals are added as floats.
 */
#ifndef LW_QUANTIZED_H
#define LW_QUANTIZED_H

#include "kernels.h"

typedef enum {
    LW_ROUND_INT8,  /* rotated, with a scale for each block of each row */
    LW_ROUND_INT16, /* the same, and then what that lost as a second row */
    LW_ROUND_FIXED, /* with a calibrated step and zero point for each channel */
} lw_rounding;

/* A weight [groups * columns][channels][taps]. This is also how its bytes start. */
typedef struct {
    int32_t version, bits, run, rounding;
    int32_t groups, columns, channels, taps, block;
} lw_layout;

/* Where a problem has `scaling`, that is NULL or what calibration found: a multiplier for each input channel of each
 * group, and then a zero point for each. An activation is multiplied by it, and the weight was divided by it. */

typedef struct {
    lw_layout layout;
    lw_operand weight; /* [groups * columns][channels][z][y][x] */
    int64_t window[3];
    const float *scaling;
    /* Optional: [group][span][i][j] is the share of the error at step i of a span that a later step j makes up for. */
    const float *feedback;
    int64_t span; /* whole blocks, and at most LW_LONGEST_SPAN steps */
    void *packed; /* with NULL there is nothing to do */
} lw_quantize_problem;

enum { LW_LONGEST_SPAN = 1024 };

typedef struct {
    lw_layout layout;
    const void *packed;
    const float *scaling;
    const int64_t *wanted; /* the output channels, which are in range. NULL means all */
    int64_t count;
    float *floats; /* contiguous [count][channels][taps] */
} lw_dequantize_problem;

/* Rows of `groups * channels` activations. */
typedef struct {
    lw_rounding rounding;
    int32_t groups, channels, block;
    const float *scaling;
    void *rounded;
} lw_round_problem;

/* A convolution, whose input is a rounded row for each pixel, and whose tiles have their channels last. A matmul is
 * the case of one tap. The fields are those of lw_convolution_problem. */
typedef struct {
    lw_layout layout;
    int64_t batch, in_size[3], out_size[3], window[3], stride[3], padding[3], dilation[3];
    const void *rounded, *packed;
    const float *scaling;
    lw_epilogue epilogue;
    int64_t whole_columns; /* if not 0, each tile starts at a multiple of this, since the epilogue rounds blocks */
} lw_quantized_product_problem;

void lw_quantize(lw_thread *thread, const lw_quantize_problem *problem);
void lw_dequantize(lw_thread *thread, const lw_dequantize_problem *problem);
void lw_quantized_product(lw_thread *thread, const lw_quantized_product_problem *problem);

/* The kernel that computes some activations calls this on its own thread. Unless the rounding is fixed, the tile is
 * whole blocks, and with groups it is whole rows. */
void lw_round_tile(const lw_round_problem *problem, const lw_tile *tile);

#endif
