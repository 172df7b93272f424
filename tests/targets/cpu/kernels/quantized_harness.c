/* The quantized kernels behind functions of integers and pointers, on the calling thread and between guard pages. */
#include <string.h>
#include <sys/mman.h>

#include "byte_tiles.h"

#define EXPORT __attribute__((visibility("default")))

enum { GUARD_BYTES = 1 << 16, THREADS = 3 };

/* It plans for a team, and takes every task itself. The scratch is full of NaN, so that reading it unwritten shows. */
static lw_thread lone_thread(void) {
    static struct {
        lw_counter finished, claimed[THREADS];
    } team;
    static char *scratch;
    if (!scratch) {
        scratch =
            (char *)mmap(NULL, LW_SCRATCH_BYTES + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) +
            GUARD_BYTES;
        mprotect(scratch, LW_SCRATCH_BYTES, PROT_READ | PROT_WRITE);
    }
    return (lw_thread){0, THREADS, memset(scratch, 0xff, LW_SCRATCH_BYTES), .team = memset(&team, 0, sizeof team)};
}

EXPORT void method(int64_t *found) { *found = lw_best_byte_method(); }
EXPORT void left_offset(int64_t *found) { *found = LW_LEFT_OFFSET; }

EXPORT void quantize(const lw_quantize_problem *problem) {
    lw_thread thread = lone_thread();
    lw_quantize(&thread, problem);
}

EXPORT void dequantize(const lw_dequantize_problem *problem) {
    lw_thread thread = lone_thread();
    lw_dequantize(&thread, problem);
}

typedef struct {
    float *sums;
    int64_t columns;
} result;

/* It adds, so that a tile that came twice would show. */
static void add_tile(const void *context, const lw_tile *tile) {
    const result *r = context;
    for (int64_t i = 0; i < tile->rows; i++)
        for (int64_t c = 0; c < tile->columns; c++)
            r->sums[(tile->row + i) * r->columns + tile->column + c] += tile->data[i * tile->stride + c];
}

/* `geometry` has the fields of the problem from `batch` to `dilation`. A row of `pixels` may be read past its end. */
EXPORT void convolve(const lw_layout *l, const int64_t *geometry, const float *pixels, void *rounded,
                     const void *packed, const float *scaling, float *sums) {
    const result r = {sums, l->groups * l->columns};
    lw_quantized_product_problem p = {*l, .rounded = rounded, .packed = packed, .scaling = scaling,
                                      .epilogue = {.apply = add_tile, .context = &r}};
    memcpy((char *)&p + offsetof(lw_quantized_product_problem, batch), geometry, 19 * sizeof *geometry);
    const int64_t rows = p.batch * p.in_size[0] * p.in_size[1] * p.in_size[2], width = l->groups * l->channels;
    lw_round_tile(&(lw_round_problem){l->rounding, l->groups, l->channels, l->block, scaling, rounded},
                  &(lw_tile){pixels, width, 0, 0, rows, 0, width});
    lw_thread thread = lone_thread();
    lw_quantized_product(&thread, &p);
}
