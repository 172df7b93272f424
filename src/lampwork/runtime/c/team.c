#include "team.h"

#include <sched.h>
#include <stdbool.h>
#include <time.h>

enum { SPINS_BEFORE_YIELD = 2000 };

int64_t lw_nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* A task goes to the thread that is idle first, as stealing has it. A loop's only task is thread 0's. */
static void simulate_task(lw_thread *thread) {
    lw_simulation *s = thread->simulation;
    const int64_t taken = lw_nanoseconds() - s->began;
    int64_t *first = s->idle_from;
    for (int i = 1; i < thread->count && thread->tasks > 1; i++)
        if (s->idle_from[i] < *first) first = s->idle_from + i;
    s->tasks++, s->busy += taken, *first += taken;
    if (*first > s->end) s->end = *first;
}

/* Takes the next task of one thread's share. A counter left from an earlier loop reads as zero, and one from a later
 * loop as spent, so counters are never reset. */
static int64_t claim(const lw_thread *thread, int owner) {
    int64_t first = (thread->tasks * owner + thread->count - 1) / thread->count;
    int64_t end = (thread->tasks * (owner + 1) + thread->count - 1) / thread->count;
    if (first == end) return -1;

    _Atomic uint64_t *counter = &thread->team->claimed[owner].value;
    uint64_t start = thread->loop << 32;
    uint64_t seen = atomic_load_explicit(counter, memory_order_relaxed);
    for (;;) {
        uint64_t taken = seen < start ? 0 : seen - start;
        if (taken >= (uint64_t)(end - first)) return -1;
        if (atomic_compare_exchange_weak_explicit(counter, &seen, start + taken + 1, memory_order_relaxed,
                                                  memory_order_relaxed))
            return first + (int64_t)taken;
    }
}

/* If the count includes a later loop's task, the thread that ran it had found this loop's all taken. */
static inline bool has_caught_up(const lw_thread *thread, memory_order order) {
    return atomic_load_explicit(&thread->team->finished.value, order) >= thread->issued;
}

static int64_t claim_any(lw_thread *thread) {
    for (; thread->shares_emptied < thread->count; thread->shares_emptied++) {
        /* Or each late thread of a large team would look into every share of every loop. */
        if (thread->shares_emptied > 1 && has_caught_up(thread, memory_order_relaxed)) break;
        int64_t task = claim(thread, (thread->index + thread->shares_emptied) % thread->count);
        if (task >= 0 && thread->simulation) thread->simulation->began = lw_nanoseconds();
        if (task >= 0) return task;
        if (thread->simulation && thread->shares_emptied + 1 < thread->count)
            thread->packed_in = 0; /* the next share's thread would have to pack for itself */
    }
    if (thread->finished)
        atomic_fetch_add_explicit(&thread->team->finished.value, (uint64_t)thread->finished, memory_order_release);
    return -1;
}

int64_t lw_first_task(lw_thread *thread, int64_t tasks) {
    thread->loop++;
    thread->issued += (uint64_t)tasks;
    thread->tasks = tasks;
    thread->finished = 0;
    if (tasks == 1) { /* always thread 0's, so that a run of tiny kernels stays in one cache */
        thread->shares_emptied = thread->count;
        if (thread->simulation) thread->simulation->began = lw_nanoseconds();
        return thread->index == 0 ? 0 : -1;
    }
    thread->shares_emptied = 0;
    return claim_any(thread);
}

int64_t lw_next_task(lw_thread *thread) {
    thread->finished++;
    if (thread->simulation) simulate_task(thread);
    return claim_any(thread);
}

void lw_barrier(lw_thread *thread) {
    for (int i = 0; thread->simulation && i < thread->count; i++)
        thread->simulation->idle_from[i] = thread->simulation->end;
    for (int spins = 0; !has_caught_up(thread, memory_order_acquire);) {
        if (spins < SPINS_BEFORE_YIELD) {
            spins++;
            lw_relax();
        } else {
            sched_yield();
        }
    }
}
