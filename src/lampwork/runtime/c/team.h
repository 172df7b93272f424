/* How the threads of one call share its work.
 *
 * Every thread walks the whole program and makes the same sequence of task loops and barriers:
 *
 *     LW_FOR_TASKS(task, thread, tasks) { ... }
 *     lw_barrier(thread);
 *
 * A thread takes its own contiguous share of a loop's tasks in order, so data tends to stay in one core's cache from
 * kernel to kernel, and then steals from the others. A barrier waits for tasks rather than for threads: one that
 * starts late or is descheduled holds nobody up. Thread 0 is the only one that has to run.
 */
#ifndef LW_TEAM_H
#define LW_TEAM_H

#include <stdatomic.h>
#include <stdint.h>

enum {
    LW_CACHE_LINE = 64,
    LW_SCRATCH_BYTES = 2 << 20, /* for each thread; pages that no kernel touches cost nothing */
    LW_SHARED_BYTES = 4 << 20,
};

typedef struct {
    _Alignas(2 * LW_CACHE_LINE) _Atomic uint64_t value; /* two lines, since they are prefetched in pairs */
} lw_counter;

typedef struct {
    lw_counter finished; /* tasks, since the team started */
    lw_counter claimed[]; /* for each thread's share: the loop's number above, the tasks taken from it below */
} lw_team;

/* One thread takes all of a larger team's tasks, and notes when each would have ended on a core of its own. */
typedef struct {
    int64_t tasks, busy, end; /* so far: how many, their nanoseconds, and when the last ends */
    int64_t began;            /* by the real clock, the task in hand */
    int64_t idle_from[];      /* for each thread */
} lw_simulation;

typedef struct {
    int index, count;
    void *scratch; /* this thread's own, aligned to a page */
    void *shared;  /* the team's, aligned to a page. Pass a barrier before writing to it, and write only in tasks */

    lw_team *team;
    uint64_t loop, issued;
    int64_t tasks, finished;
    int shares_emptied;
    uint64_t packed_in; /* the last loop in which a product used the scratch */
    lw_simulation *simulation; /* or NULL */
} lw_thread;

/* Each returns a task number, or -1 when all of the loop's tasks are taken. */
int64_t lw_first_task(lw_thread *thread, int64_t tasks);
int64_t lw_next_task(lw_thread *thread);

/* The body must not leave the loop early. */
#define LW_FOR_TASKS(task, thread, tasks) \
    for (int64_t task = lw_first_task(thread, tasks); task >= 0; task = lw_next_task(thread))

/* Returns once every task of every earlier loop has finished. */
void lw_barrier(lw_thread *thread);

int64_t lw_nanoseconds(void);

static inline void lw_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` takes no time on most cores, and spins are counted */
#endif
}

#endif
