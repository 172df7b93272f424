/* The discrete Fourier transform of rows of any length, with no scale. */
#ifndef LW_FOURIER_H
#define LW_FOURIER_H

#include <stdbool.h>

#include "team.h"

typedef struct {
    int64_t rows, length;
    int64_t kept; /* how many of the first frequencies are wanted */
    bool inverse;
    const void *real, *imaginary;         /* contiguous [rows][length]. NULL is an imaginary part of zero */
    void *real_result, *imaginary_result; /* contiguous [rows][kept] */
    void *spare;                          /* (26 + 16 * min(rows, 8)) * length + 1024 elements */
} lw_fourier_problem;

void lw_fourier_float32(lw_thread *thread, const lw_fourier_problem *problem);
void lw_fourier_float64(lw_thread *thread, const lw_fourier_problem *problem);

#endif
