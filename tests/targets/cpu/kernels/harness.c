/* Calls the kernels as a program does, on a team of threads, with an epilogue that stores each tile. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "tile.h"

#define EXPORT __attribute__((visibility("default")))

enum { MOST_THREADS = 64, GUARD_BYTES = 1 << 16 };

/* A contiguous [batch][rows][columns] result. */
typedef struct {
    float *data;
    int32_t *deliveries; /* counted for each element, or NULL */
    int64_t rows, columns;
} result;

EXPORT void store_tile(const void *context, const lw_tile *tile) {
    const result *r = context;
    const int64_t columns = tile->columns;
    for (int64_t i = 0; i < tile->rows; i++) {
        int64_t start = (tile->batch * r->rows + tile->row + i) * r->columns + tile->column, c = 0;
        const float *from = tile->data + i * tile->stride;
        float *to = r->data + start;
        for (; c + LW_LANES <= columns; c += LW_LANES) lw_store_f32(to + c, lw_load_f32(from + c, LW_LANES), LW_LANES);
        if (c < columns) lw_store_f32(to + c, lw_load_f32(from + c, LW_LANES), columns - c);
        for (c = 0; r->deliveries && c < columns; c++)
            __atomic_add_fetch(r->deliveries + start + c, 1, __ATOMIC_RELAXED);
    }
}

typedef enum { MATMUL, CONVOLUTION, ATTENTION, ATTENTION_BACKWARD, ATTENTION_BFLOAT16 } kernel;

typedef struct {
    lw_thread thread;
    kernel kernel;
    const void *const *problems;
    int64_t count;
    double *seconds;
} job;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void multiply(lw_thread *thread, const lw_matmul_problem *m) {
    (m->left.type == LW_BFLOAT16 && m->right.type == LW_BFLOAT16 ? lw_matmul_bfloat16 : lw_matmul)(thread, m);
}

static void convolve(lw_thread *thread, const lw_convolution_problem *c) {
    (c->input.type == LW_BFLOAT16 && c->weight.type == LW_BFLOAT16 ? lw_convolution_bfloat16 : lw_convolution)(thread,
                                                                                                               c);
}

/* 0 for float32, 1 for pairs, and 2 for AMX. */
EXPORT void bfloat16_method(int64_t *method) {
    *method = lw_bfloat16_arithmetic() ? 1 + lw_bfloat16_arithmetic()->outruns_winograd : 0;
}

static void *work(void *argument) {
    job j = *(job *)argument;
    for (int64_t i = 0; i < j.count; i++) {
        double start = now();
        if (j.kernel == MATMUL) multiply(&j.thread, j.problems[i]);
        if (j.kernel == CONVOLUTION) convolve(&j.thread, j.problems[i]);
        if (j.kernel == ATTENTION) lw_attention(&j.thread, j.problems[i]);
        if (j.kernel == ATTENTION_BACKWARD) lw_attention_backward(&j.thread, j.problems[i]);
        if (j.kernel == ATTENTION_BFLOAT16) lw_attention_bfloat16(&j.thread, j.problems[i]);
        lw_barrier(&j.thread);
        j.thread.packed_in = 0; /* or a benchmark's repeats would not pack */
        if (j.thread.index == 0) j.seconds[i] = now() - start;
    }
    return NULL;
}

/* Memory between two regions that fault. With `poison` it is full of NaN, so that reading it unwritten shows. */
static void *guarded(void **kept, size_t bytes, bool poison) {
    if (!*kept) {
        char *whole = mmap(NULL, bytes + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        *kept = whole + GUARD_BYTES;
        mprotect(*kept, bytes, PROT_READ | PROT_WRITE);
    }
    return poison ? memset(*kept, 0xff, bytes) : *kept;
}

/* Solves the problems in turn, and times each. */
EXPORT void run(kernel kernel, const void *const *problems, int64_t count, int threads, bool poison, double *seconds) {
    static void *scratch[MOST_THREADS], *shared;
    size_t team_bytes = sizeof(lw_team) + threads * sizeof(lw_counter);
    lw_team *team = memset(aligned_alloc(sizeof(lw_counter), team_bytes), 0, team_bytes);
    guarded(&shared, LW_SHARED_BYTES, poison && threads > 1);

    job jobs[MOST_THREADS];
    pthread_t workers[MOST_THREADS];
    for (int i = 0; i < threads; i++) {
        lw_thread thread = {i, threads, guarded(scratch + i, LW_SCRATCH_BYTES, poison), shared, .team = team};
        jobs[i] = (job){thread, kernel, problems, count, seconds};
    }
    for (int i = 1; i < threads; i++) pthread_create(workers + i, NULL, work, jobs + i);
    work(jobs);
    for (int i = 1; i < threads; i++) pthread_join(workers[i], NULL);
    free(team);
}

/* What one core can do when it does nothing but multiply and add, in operations a second. */
EXPORT double peak_flops(void) {
    enum { CHAINS = 12, STEPS = 1 << 16 };
    volatile float seed = 0;
    lw_vf sums[CHAINS], factor = lw_splat(seed);
    LW_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = lw_splat(seed);
    double start = now();
    for (int step = 0; step < STEPS; step++)
        LW_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = lw_fma(sums[i], factor, factor);
    LW_UNROLL for (int i = 0; i < CHAINS; i++) seed = sums[i][0];
    return 2.0 * LW_LANES * CHAINS * STEPS / (now() - start);
}
