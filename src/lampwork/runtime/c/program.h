/* The interface of a compiled program, and the tables that generated code describes one with. */
#ifndef LW_PROGRAM_H
#define LW_PROGRAM_H

#include <stdbool.h>
#include <stddef.h>

#include "team.h"

#define LW_EXPORT __attribute__((visibility("default")))

/* ---- What a caller sees ---- */

enum { LW_INTERFACE_VERSION = 1 };

/* All the state of one call is an array of slots. The caller owns it, zeroes it, and fills in the arguments. */
typedef union {
    void *pointer;
    int64_t size;
} lw_slot;

/* A check that fails leaves up to four numbers for its message. */
enum { LW_STATUS_SLOT, LW_FIRST_DETAIL_SLOT, LW_FIRST_ARGUMENT_SLOT = LW_FIRST_DETAIL_SLOT + 4 };

/* Runs `work` on the calling thread and on up to `threads - 1` others. This is GOMP_parallel's signature. */
typedef void lw_parallel(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

/* A program reaches nothing outside itself but this, libc and libm. */
typedef struct {
    void *(*allocate)(size_t bytes); /* aligned to a page, or NULL */
    void (*release)(void *block);
    lw_parallel *parallel;
    /* Does one of the program's numbered requests, such as running an operator. If that went well it clears the status
     * slot and returns 0. */
    int (*serve)(void *context, int32_t request);
} lw_host;

/* What `lw_run` returns. A positive status is the number of the check that failed. */
enum { LW_DONE = 0, LW_HOST_FAILED = -1, LW_OUT_OF_MEMORY = -2, LW_INTERRUPTED = -3 };

LW_EXPORT int lw_interface_version(void);
LW_EXPORT int lw_run(const lw_host *host, void *context, lw_slot *slots, int threads);

/* A frozen program takes, after its tensors, memory for its constants. This fills that in, from the weights alone. */
LW_EXPORT int lw_prepare(const lw_host *host, void *context, lw_slot *slots, int threads);

/* `lw_run` with a barrier after every launch, whose time is added to its element of `nanoseconds`. As many elements
 * follow, which count how often each ran. */
LW_EXPORT int lw_run_timed(int64_t *nanoseconds, const lw_host *host, void *context, lw_slot *slots, int threads);

/* The same for a team of any size, whose tasks the caller runs alone. Barriers cost nothing, and come only where the
 * program has them. Two more runs of elements get each launch's tasks, and the nanoseconds that those took together. */
LW_EXPORT int lw_simulate(int64_t *nanoseconds, const lw_host *host, void *context, lw_slot *slots, int threads);

/* For calls that repeat their sizes, in a program that has no loop and takes none from data.
 * `lw_measure` works out all sizes, and
 * leaves in each cell's slot its bytes. The caller puts memory there instead, aligned to 64 bytes, and can then play
 * those slots with any arguments of the same sizes. `lw_play_alone` also leaves out the requests. */
LW_EXPORT void lw_measure(lw_slot *slots);
LW_EXPORT int lw_play(const lw_host *host, void *context, lw_slot *slots, int threads);
LW_EXPORT int lw_play_alone(const lw_host *host, void *context, lw_slot *slots, int threads);

/* Fills in a block cache and a thread pool, for hosts that have none of their own. Programs may share them. */
LW_EXPORT void lw_default_host(lw_host *host);

/* Makes that host take its threads `from` another pool, except while those keep a call waiting. */
LW_EXPORT void lw_borrow_threads(lw_host *host, lw_parallel *from);

/* More threads than cores only wait for each other. A call that asks for more than `threads` takes that many from
 * `parallel`, and leaves the host's own alone: OpenMP would end those left over, and start them again for torch. */
typedef struct {
    lw_parallel *parallel;
    int threads;
} lw_limit;

/* Every later call reads `limit`, so it must last. */
LW_EXPORT void lw_limit_threads(const lw_limit *limit);

/* How Python gets to run its signal handlers during a long call. The functions are its own, from PyGILState_Ensure on. */
typedef struct {
    int (*lock)(void);
    int (*run_handlers)(void);
    void (*take_error)(void **type, void **value, void **traceback);
    void (*unlock)(int);
    uintptr_t thread; /* the one that runs handlers */
    void *error[3];   /* what a handler raised, once a call has ended in LW_INTERRUPTED */
} lw_signals;

/* Every later call reads `signals`, so it must last. */
LW_EXPORT void lw_heed_signals(lw_signals *signals);

/* ---- What generated code defines ---- */

/* One launch of a kernel. Equal kernels exist once, and find their buffers through this. */
typedef struct {
    lw_slot *slots;
    const int32_t *buffers;
    int32_t check;
} lw_call;

typedef struct {
    void (*kernel)(lw_thread *thread, const lw_call *call);
    int32_t first_buffer;
    int32_t check; /* its number, if the kernel can fail */
    bool barrier;  /* after it */
} lw_launch;

/* A stage does what its fields say, in their order. Its launches share one parallel region. */
typedef struct {
    void (*measure)(lw_slot *slots); /* works out sizes, or NULL */
    int32_t first_cell, cells;       /* slots that hold a count of bytes, to be replaced by that much memory */
    int32_t request;                 /* for the host, or -1 */
    int32_t first_launch, launches;
    int32_t work; /* the slot that says roughly how many operations the launches do */
    /* A loop has only these: whether it takes the step with some number, and how many later stages are its body. */
    bool (*takes_step)(lw_slot *slots, int64_t step);
    int32_t body;
} lw_stage;

typedef struct {
    const lw_stage *stages;
    int32_t first_of_a_call, stage_count; /* any stage before that one is the preparation */
    const lw_launch *launches;
    const int32_t *buffers;
} lw_program;

extern const lw_program lw_this_program;

/* Runs a kernel that is no part of the program. It finds `argument` in the first argument's slot. */
int lw_run_kernel(const lw_host *host, void (*kernel)(lw_thread *, const lw_call *), void *argument, int threads);

static inline void *lw_buffer(const lw_call *call, int number) { return call->slots[call->buffers[number]].pointer; }

static inline void lw_fail(const lw_call *call, int count, const int64_t *details) {
    int64_t passed = LW_DONE, *status = &call->slots[LW_STATUS_SLOT].size;
    if (__atomic_compare_exchange_n(status, &passed, call->check, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        for (int i = 0; i < count; i++) call->slots[LW_FIRST_DETAIL_SLOT + i].size = details[i];
}

/* How many tasks to cut a loop into, given the operations that the whole of it does. */
int64_t lw_task_count(const lw_thread *thread, int64_t rows, int64_t work);

/* The first row of a task. */
static inline int64_t lw_task_start(int64_t task, int64_t tasks, int64_t rows) { return rows * task / tasks; }

#endif
