/* The tuned kernels. They take sizes at run time, so they are compiled once for a CPU target and linked into every
 * program. Every thread of a team calls a kernel with an equal description; the caller puts the barrier after it.
 * Strides count elements and may be zero or negative. Any size may be zero. Sums are kept in float32.
 */
#ifndef LW_KERNELS_H
#define LW_KERNELS_H

#include <stdbool.h>

#include "team.h"

typedef enum { LW_FLOAT32, LW_FLOAT16, LW_BFLOAT16, LW_BOOL, LW_INT8 /* only in a matmul */ } lw_type;

typedef struct {
    const void *data;
    lw_type type;
    int64_t strides[5];
} lw_operand;

/* A finished block of a result that is laid out [batch][row][column]. Each element is delivered exactly once. */
typedef struct {
    const float *data; /* element (r, c) is data[r * stride + c]; a row may be read up to a vector past its end */
    int64_t stride, batch, row, rows, column, columns;
} lw_tile;

enum { LW_TOUCHED = 2 };

/* Generated code that applies whatever was fused after a kernel, and stores the tile. */
typedef struct {
    void (*apply)(const void *context, const lw_tile *tile);
    const void *context;
    /* Optional: what `apply` writes and reads at a tile's own [batch][row][column], the output first. The kernel
     * prefetches it while it computes the tile. These are only hints, and no data means none. */
    lw_operand touched[LW_TOUCHED];
} lw_epilogue;

/* left[outer][inner][rows][depth] times right[outer][inner][depth][columns]. A tile's batch counts both axes. */
typedef struct {
    int64_t outer, inner, rows, columns, depth;
    lw_operand left, right;
    lw_epilogue epilogue;
} lw_matmul_problem;

/* input[batch][in_channels][z][y][x] with weight[out_channels][in_channels / groups][z][y][x]. Unused leading axes have
 * size 1. `padding` comes before the input, and zeros follow it for as far as `out_size` needs. A tile's rows are output
 * channels, and its columns are output positions in row-major order. With `channels_last` its rows are the positions of
 * the whole batch, and its columns the channels. */
typedef struct {
    int64_t batch, in_channels, out_channels, groups;
    int64_t in_size[3], out_size[3], window[3], stride[3], padding[3], dilation[3];
    lw_operand input, weight;
    lw_epilogue epilogue;
    bool channels_last;
} lw_convolution_problem;

/* One product of a chain. A matmul has no batch, and a convolution has one plane and its result's channels last. */
typedef struct {
    bool is_convolution, is_packed; /* the second says that a matmul's right factor is in panels */
    lw_matmul_problem matmul;
    lw_convolution_problem convolution;
} lw_link;

enum { LW_MOST_LINKS = 4 };

/* Each product but the last gives rows of float32 that only the next one reads, and its epilogue uses a tile's rows only
 * to store them there. What those buffers hold afterwards is undefined. */
typedef struct {
    int64_t count;
    lw_link links[LW_MOST_LINKS];
} lw_chain_problem;

/* A constant weight, to be put once in a form of its kernel's own. `Pack` in ir/nodes.py says how large that is. */
typedef struct {
    int64_t shape[5];
    lw_operand weight;
    void *packed; /* aligned to a cache line */
} lw_pack_problem;

/* One axis of a grid of tokens, on which a query sees `window` keys around it. */
typedef struct {
    int64_t size, window, stride, dilation;
    bool causal;
} lw_neighborhood;

/* softmax(scale * query . key + mask) . value, on [batch][head][token][dim] operands. Query head h reads key head
 * h / (heads / key_heads). A query whose scores are all -inf gives zeros, and a log-sum-exp of -inf. From `softcap` on,
 * a zero leaves an option out. The caller has checked that all offsets, lengths and pages are in range. */
typedef struct {
    int64_t batch, heads, key_heads, queries, keys, dim, value_dim;
    lw_operand query, key, value;
    lw_operand mask; /* [batch][head][query][key], or no data. Added to the scores; a boolean adds 0 or -inf */
    void *output;    /* contiguous [batch][query][head][value_dim], of the query's type */
    float *log_sum_exp; /* contiguous [batch][query][head], or NULL */
    float scale, softcap;

    int64_t before, after; /* how many keys a query sees on each side of its own place, which both count */
    bool from_end;         /* the last query's place is the last key, rather than the first's the first */

    int64_t sequences, page_size;
    const int64_t *query_offsets, *key_offsets; /* [sequences + 1], in a batch of 1. Later queries see nothing */
    const int64_t *block_table;                 /* [sequence][keys / page_size]; keys and values are then pages */
    const int64_t *key_lengths;                 /* for each sequence, or each row of the batch */

    lw_neighborhood grid[3]; /* of queries and keys alike, in row-major order. It goes with none of the above */
    bool has_fill;           /* a score that a boolean mask hides then becomes `fill`, even if it was NaN */
    bool may_round;          /* whether the products may take their factors as 16-bit integers */
    float fill;
} lw_attention_problem;

enum { LW_MOST_DIMS_BACKWARD = 512 };

/* The results of `forward` are read. Its keys are not paged. Gradients are contiguous float32. */
typedef struct {
    lw_attention_problem forward;
    lw_operand grad_output;                      /* [batch][head][query][value_dim] */
    const float *grad_log_sum_exp;               /* or NULL */
    float *grad_query, *grad_key, *grad_value;   /* [batch][token][head][dim] */
    float *grad_scores;                          /* [batch][head][query][key], where the mask is added, or NULL */
} lw_attention_backward_problem;

void lw_matmul(lw_thread *thread, const lw_matmul_problem *problem);
void lw_convolution(lw_thread *thread, const lw_convolution_problem *problem);
void lw_chain(lw_thread *thread, const lw_chain_problem *problem);
void lw_attention(lw_thread *thread, const lw_attention_problem *problem);
void lw_attention_backward(lw_thread *thread, const lw_attention_backward_problem *problem);

/* For operands that are all bfloat16. Attention may then round its weights to that too, as torch's does. */
void lw_matmul_bfloat16(lw_thread *thread, const lw_matmul_problem *problem);
void lw_convolution_bfloat16(lw_thread *thread, const lw_convolution_problem *problem);
void lw_attention_bfloat16(lw_thread *thread, const lw_attention_problem *problem);

/* These take as their second operand what their own `lw_pack` made. A matmul's serves its whole batch. */
void lw_pack_panels(lw_thread *thread, const lw_pack_problem *problem);
void lw_matmul_panels(lw_thread *thread, const lw_matmul_problem *problem);

#endif
