/* A program that finds what a team can do at best. Its one launch only multiplies, or only reads. */
#include "program.h"
#include "vector.h"

enum { MEMORY = LW_FIRST_ARGUMENT_SLOT, BYTES, OPERATIONS, WORK };
enum { CHAINS = LW_TILE_ROWS * LW_TILE_VECTORS, STREAMS = 4, STEPS = 1 << 19 };

static volatile float unknown;

static void multiply(void) {
    lw_vf sums[CHAINS], factor = lw_splat(unknown);
    LW_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = lw_splat(unknown);
    for (int step = 0; step < STEPS; step++)
        LW_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = lw_fma(sums[i], factor, factor);
    LW_UNROLL for (int i = 0; i < CHAINS; i++) unknown = sums[i][0];
}

static void read_through(const lw_vf *memory, int64_t vectors) {
    lw_vf sums[STREAMS] = {0};
    for (int64_t v = 0; v < vectors / STREAMS; v++)
        LW_UNROLL for (int i = 0; i < STREAMS; i++) sums[i] += memory[vectors / STREAMS * i + v];
    LW_UNROLL for (int i = 0; i < STREAMS; i++) unknown = 0 * lw_sum_lanes(sums[i]);
}

static void probe(lw_thread *thread, const lw_call *call) {
    const int64_t share = call->slots[BYTES].size / sizeof(lw_vf) / thread->count;
    LW_FOR_TASKS(task, thread, thread->count) {
        if (share) read_through((const lw_vf *)call->slots[MEMORY].pointer + task * share, share);
        else multiply();
        if (task == 0) call->slots[OPERATIONS].size = INT64_C(2) * LW_LANES * CHAINS * STEPS * thread->count;
    }
}

static const int32_t buffers[] = {0};
static const lw_launch launches[] = {{probe, 0, 0, true}};
static const lw_stage stages[] = {{.request = -1, .launches = 1, .work = WORK}};
const lw_program lw_this_program = {stages, 0, 1, launches, buffers};
