/* A program of one launch, by which eager code reaches the attention kernels. */
#include "kernels.h"
#include "program.h"

enum { PROBLEM = LW_FIRST_ARGUMENT_SLOT, IS_BACKWARD, WORK };

static void attend(lw_thread *thread, const lw_call *call) {
    const lw_attention_problem *forward = call->slots[PROBLEM].pointer;
    if (call->slots[IS_BACKWARD].size) lw_attention_backward(thread, call->slots[PROBLEM].pointer);
    else (forward->query.type == LW_BFLOAT16 ? lw_attention_bfloat16 : lw_attention)(thread, forward);
}

static const lw_launch launch = {.kernel = attend, .barrier = true};
static const lw_stage stage = {.request = -1, .launches = 1, .work = WORK};
static const int32_t no_buffers[1];
const lw_program lw_this_program = {&stage, 0, 1, &launch, no_buffers};
