/* Matmul in float64 and in integers, which wrap. It sums in the result's type, and has no epilogue. */
#ifndef LW_PLAIN_MATMUL_H
#define LW_PLAIN_MATMUL_H

#include "team.h"

typedef enum { LW_PLAIN_FLOAT64, LW_PLAIN_INT64, LW_PLAIN_INT32, LW_PLAIN_INT8 /* gives int32 */ } lw_plain_type;

typedef struct {
    const void *data;
    int64_t strides[3];
} lw_plain_operand;

/* left[batch][rows][depth] times right[batch][depth][columns]. The result is contiguous. */
typedef struct {
    lw_plain_type type;
    int64_t batch, rows, columns, depth;
    lw_plain_operand left, right;
    void *result;
} lw_plain_matmul_problem;

void lw_plain_matmul(lw_thread *thread, const lw_plain_matmul_problem *problem);

#endif
