/* Walks a program's stages. */
#include "program.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#endif

enum {
    PAGE = 4096,
    WORK_OF_A_TASK = 1 << 15,
    TASKS_FOR_A_THREAD = 4,
    WORK_WORTH_A_TEAM = 1 << 17,
    WORK_WORTH_STOPPING = 1 << 30,
    NANOSECONDS_BETWEEN_LOOKS = 50 * 1000 * 1000,
    STOPPING = 1 << 30,
    OWN_WORK_SLOT = LW_FIRST_ARGUMENT_SLOT + 1,
};
#define LARGEST_ARENA (INT64_C(1) << 56)

static int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

int64_t lw_task_count(const lw_thread *thread, int64_t rows, int64_t work) {
    if (rows <= 0) return 0;
    int64_t tasks_each = work / WORK_OF_A_TASK / thread->count;
    if (tasks_each > TASKS_FOR_A_THREAD) tasks_each = TASKS_FOR_A_THREAD;
    int64_t tasks = tasks_each > 0 ? tasks_each * thread->count : work / WORK_OF_A_TASK;
    return tasks < 1 || thread->count == 1 ? 1 : tasks < rows ? tasks : rows;
}

/* ---- Memory ---- */

/* The blocks of one call are chained through their first bytes. */
typedef struct block {
    struct block *earlier;
} block;

typedef struct {
    const lw_host *host;
    lw_slot *slots;
    int threads;
    int64_t *nanoseconds; /* for each launch, or NULL */
    lw_simulation *simulation; /* or NULL */
    const lw_launch *own_launch; /* one that is not the program's, or NULL */
    block *blocks;
    char *workspace; /* the team's shared memory, each thread's scratch, then the team's counters */
} frame;

static char *take(frame *frame, int64_t bytes) {
    block *taken = frame->host->allocate((size_t)bytes + PAGE);
    if (!taken) return NULL;
    taken->earlier = frame->blocks;
    frame->blocks = taken;
    return (char *)taken + PAGE;
}

static void give_back(frame *frame, const block *kept) {
    while (frame->blocks != kept) {
        block *last = frame->blocks;
        frame->blocks = last->earlier;
        frame->host->release(last);
    }
}

/* The spare line keeps cells of equal size from falling on the same cache sets. */
static int64_t footprint(int64_t bytes) { return round_up(bytes, LW_CACHE_LINE) + LW_CACHE_LINE; }

static bool place_cells(frame *frame, lw_slot *cells, int count) {
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        if (cells[i].size < 0 || cells[i].size > LARGEST_ARENA - total) return false;
        total += footprint(cells[i].size);
    }
    char *memory = take(frame, total);
    for (int i = 0; memory && i < count; i++) {
        int64_t bytes = cells[i].size;
        ASAN_POISON_MEMORY_REGION(memory + bytes, footprint(bytes) - bytes);
        cells[i].pointer = memory;
        memory += footprint(bytes);
    }
    return memory != NULL;
}

/* ---- Signals ---- */

static lw_signals *_Atomic signals_in_force;

void lw_heed_signals(lw_signals *signals) { signals_in_force = signals; }

static bool runs_handlers(void) { return signals_in_force && signals_in_force->thread == (uintptr_t)pthread_self(); }

static bool handler_raises(void) {
    lw_signals *signals = signals_in_force;
    const int state = signals->lock();
    const bool raises = signals->run_handlers() != 0;
    if (raises) signals->take_error(signals->error, signals->error + 1, signals->error + 2);
    signals->unlock(state);
    return raises;
}

/* ---- Launches ---- */

typedef struct {
    const frame *frame;
    const lw_stage *stage;
    lw_team *team;
    pthread_t caller;
    atomic_int helpers;
    bool can_stop;
    atomic_int begun; /* the launches that any thread has begun, and the bit STOPPING */
} region;

enum { TIME, REPEATS, TASKS, BUSY_TIME };

static void tally(const frame *frame, const lw_launch *launch, int kind, int64_t amount) {
    const lw_stage *last = lw_this_program.stages + lw_this_program.stage_count - 1;
    frame->nanoseconds[kind * (last->first_launch + last->launches) + (launch - lw_this_program.launches)] += amount;
}

static void run_launch(const frame *frame, lw_thread *thread, const lw_launch *launch) {
    lw_simulation *s = frame->simulation;
    const bool is_timed = frame->nanoseconds && thread->index == 0;
    const int64_t start = s ? s->end : is_timed ? lw_nanoseconds() : 0;
    launch->kernel(thread, &(lw_call){frame->slots, lw_this_program.buffers + launch->first_buffer, launch->check});
    if (launch->barrier || (frame->nanoseconds && !s)) lw_barrier(thread);
    if (!is_timed) return;
    tally(frame, launch, TIME, (s ? s->end : lw_nanoseconds()) - start), tally(frame, launch, REPEATS, 1);
    if (!s) return;
    tally(frame, launch, TASKS, s->tasks), tally(frame, launch, BUSY_TIME, s->busy);
    s->tasks = s->busy = 0;
}

/* Threads wait for each other's tasks, so when they stop, all of them finish the launches that any has begun. */
static bool may_begin(region *region, int launch, int64_t *last_look) {
    if (last_look && lw_nanoseconds() - *last_look > NANOSECONDS_BETWEEN_LOOKS) {
        if (!(region->begun & STOPPING) && handler_raises()) region->begun |= STOPPING;
        *last_look = lw_nanoseconds();
    }
    for (int begun = region->begun; launch >= (begun & ~STOPPING);) {
        if (begun & STOPPING) return false;
        if (atomic_compare_exchange_weak(&region->begun, &begun, launch + 1)) break;
    }
    return true;
}

static void walk(void *argument) {
    region *region = argument;
    const frame *frame = region->frame;
    int index = pthread_equal(pthread_self(), region->caller) ? 0 : 1 + atomic_fetch_add(&region->helpers, 1);
    lw_thread thread = {
        .index = index,
        .count = frame->threads,
        .shared = frame->workspace,
        .scratch = frame->workspace + LW_SHARED_BYTES + (int64_t)index * LW_SCRATCH_BYTES,
        .team = region->team,
        .simulation = frame->simulation,
    };
    const lw_launch *launch =
        (frame->own_launch ? frame->own_launch : lw_this_program.launches) + region->stage->first_launch;
    int64_t last_look = region->can_stop ? lw_nanoseconds() : 0;
    for (int number = 0; number < region->stage->launches; number++, launch++) {
        if (region->can_stop && !may_begin(region, number, index == 0 ? &last_look : NULL)) return;
        run_launch(frame, &thread, launch);
        /* A late thread may see a later check's failure, but the others may be waiting for its tasks before that. */
        if (launch->check && launch->check == __atomic_load_n(&frame->slots[LW_STATUS_SLOT].size, __ATOMIC_RELAXED))
            return;
    }
}

static int64_t buffer_bytes(const frame *frame) { return LW_SHARED_BYTES + (int64_t)frame->threads * LW_SCRATCH_BYTES; }
static int64_t team_bytes(const frame *frame) { return sizeof(lw_team) + frame->threads * sizeof(lw_counter); }

static bool have_workspace(frame *frame) {
    return frame->workspace || (frame->workspace = take(frame, buffer_bytes(frame) + team_bytes(frame)));
}

static bool run_launches(frame *frame, const lw_stage *stage) {
    if (!have_workspace(frame)) return false;
    lw_team *team = memset(frame->workspace + buffer_bytes(frame), 0, (size_t)team_bytes(frame));

    region region = {frame, stage, team, pthread_self(), 0,
                     frame->slots[stage->work].size >= WORK_WORTH_STOPPING && runs_handlers(), 0};
    if (frame->threads > 1 && !frame->simulation && frame->slots[stage->work].size >= WORK_WORTH_A_TEAM)
        frame->host->parallel(walk, &region, (unsigned)frame->threads, 0);
    else
        walk(&region);
    if (region.begun & STOPPING) frame->slots[LW_STATUS_SLOT].size = LW_INTERRUPTED;
    return true;
}

typedef enum { LAUNCHES, REQUESTS_AND_LAUNCHES, EVERYTHING, PREPARATION } duties;

static int run_stage(frame *frame, const lw_stage *stage, void *context, duties duties) {
    if (duties >= EVERYTHING) {
        if (stage->measure) stage->measure(frame->slots);
        if (stage->cells && !place_cells(frame, frame->slots + stage->first_cell, stage->cells)) return LW_OUT_OF_MEMORY;
    }
    if (duties != LAUNCHES && stage->request >= 0) {
        /* A handler that raised on the way into a callback would leave its result undefined. */
        if (runs_handlers() && handler_raises()) return LW_INTERRUPTED;
        frame->slots[LW_STATUS_SLOT].size = LW_HOST_FAILED;
        if (frame->host->serve(context, stage->request) || frame->slots[LW_STATUS_SLOT].size) return LW_HOST_FAILED;
    }
    if (stage->launches && !run_launches(frame, stage)) return LW_OUT_OF_MEMORY;
    return (int)frame->slots[LW_STATUS_SLOT].size;
}

static int run_loop(frame *frame, const lw_stage *loop, void *context, duties duties);

static int run_stages(frame *frame, const lw_stage *stage, int count, void *context, duties duties) {
    int status = LW_DONE;
    for (const lw_stage *end = stage + count; stage < end && status == LW_DONE; stage += 1 + stage->body)
        status = (stage->takes_step ? run_loop : run_stage)(frame, stage, context, duties);
    return status;
}

static int run_loop(frame *frame, const lw_stage *loop, void *context, duties duties) {
    if (!have_workspace(frame)) return LW_OUT_OF_MEMORY;
    const block *before = frame->blocks;
    int64_t last_look = 0;
    for (int64_t step = 0; loop->takes_step(frame->slots, step); step++) {
        const int status = run_stages(frame, loop + 1, loop->body, context, duties);
        if (status != LW_DONE) return status;
        give_back(frame, before);
        if (step && runs_handlers() && lw_nanoseconds() - last_look > NANOSECONDS_BETWEEN_LOOKS) {
            if (last_look && handler_raises()) return LW_INTERRUPTED;
            last_look = lw_nanoseconds();
        }
    }
    return LW_DONE;
}

static const lw_limit *_Atomic limit_in_force;

void lw_limit_threads(const lw_limit *limit) { limit_in_force = limit; }

static int run(frame frame, void *context, duties duties) {
    const lw_limit *limit = limit_in_force;
    lw_host limited;
    if (limit && !frame.simulation && frame.threads > limit->threads) {
        limited = *frame.host, limited.parallel = limit->parallel;
        frame.host = &limited, frame.threads = limit->threads;
    }
    if (frame.threads < 1) frame.threads = 1;
    const lw_stage own = {.launches = 1, .work = OWN_WORK_SLOT}, *stages = lw_this_program.stages;
    const int prepared = lw_this_program.first_of_a_call, rest = lw_this_program.stage_count - prepared;
    const int status = frame.own_launch        ? run_stage(&frame, &own, NULL, LAUNCHES)
                       : duties == PREPARATION ? run_stages(&frame, stages, prepared, context, duties)
                                               : run_stages(&frame, stages + prepared, rest, context, duties);
    give_back(&frame, NULL);
    return status;
}

int lw_run(const lw_host *host, void *context, lw_slot *slots, int threads) {
    return run((frame){host, slots, .threads = threads}, context, EVERYTHING);
}

int lw_prepare(const lw_host *host, void *context, lw_slot *slots, int threads) {
    return run((frame){host, slots, .threads = threads}, context, PREPARATION);
}

int lw_run_timed(int64_t *nanoseconds, const lw_host *host, void *context, lw_slot *slots, int threads) {
    return run((frame){host, slots, threads, .nanoseconds = nanoseconds}, context, EVERYTHING);
}

int lw_simulate(int64_t *nanoseconds, const lw_host *host, void *context, lw_slot *slots, int threads) {
    lw_simulation *simulation = calloc(1, sizeof *simulation + threads * sizeof(int64_t));
    if (!simulation) return LW_OUT_OF_MEMORY;
    const int status = run((frame){host, slots, threads, nanoseconds, .simulation = simulation}, context, EVERYTHING);
    free(simulation);
    return status;
}

int lw_play(const lw_host *host, void *context, lw_slot *slots, int threads) {
    return run((frame){host, slots, .threads = threads}, context, REQUESTS_AND_LAUNCHES);
}

int lw_play_alone(const lw_host *host, void *context, lw_slot *slots, int threads) {
    return run((frame){host, slots, .threads = threads}, context, LAUNCHES);
}

int lw_run_kernel(const lw_host *host, void (*kernel)(lw_thread *, const lw_call *), void *argument, int threads) {
    lw_slot slots[] = {[LW_FIRST_ARGUMENT_SLOT].pointer = argument, [OWN_WORK_SLOT].size = WORK_WORTH_A_TEAM};
    return run((frame){host, slots, threads, .own_launch = &(lw_launch){kernel, .barrier = true}}, NULL, LAUNCHES);
}

void lw_measure(lw_slot *slots) {
    for (int i = 0; i < lw_this_program.stage_count; i++)
        if (lw_this_program.stages[i].measure) lw_this_program.stages[i].measure(slots);
}

int lw_interface_version(void) { return LW_INTERFACE_VERSION; }
