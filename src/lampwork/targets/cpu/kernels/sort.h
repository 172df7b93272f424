#ifndef LW_SORT_H
#define LW_SORT_H

#include "program.h"

/* For each contiguous row of keys, the positions that sort it stably. NaN is the greatest. */
typedef struct {
    int64_t rows, length;
    int64_t wanted;   /* if not 0, only this many of the first positions need be found */
    const void *keys; /* float64 or int64 */
    bool floating, descending;
    int64_t *positions;
    int64_t *spare; /* three times as long as `positions` */
} lw_sort_problem;

void lw_sort(lw_thread *thread, const lw_sort_problem *problem);

#endif
