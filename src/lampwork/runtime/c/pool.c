/* The default host: a cache of memory blocks, and a pool of threads. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>

#include "program.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
#endif

/* ---- Blocks. Fresh pages cost a fault each, so a call takes over the memory of the one before ---- */

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, LARGEST_KEPT = 1 << 30 };

typedef struct header { /* one page before its block */
    struct header *next;
    size_t bytes;
} header;

static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;
static header *idle_blocks; /* smallest first */

static void unmap(header *block) { munmap(block, block->bytes + PAGE); }

/* Takes the smallest block that is large enough, or else the largest, for the caller to replace. */
static header *take_idle(size_t bytes) {
    pthread_mutex_lock(&blocks_lock);
    header **link = &idle_blocks;
    while (*link && (*link)->bytes < bytes && (*link)->next) link = &(*link)->next;
    header *block = *link;
    if (block) *link = block->next;
    pthread_mutex_unlock(&blocks_lock);
    return block;
}

static void *allocate(size_t bytes) {
    header *block = take_idle(bytes);
    if (!block || block->bytes < bytes) {
        if (block) unmap(block);
        block = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (block == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
        if (bytes >= HUGE_PAGE) madvise(block, bytes + PAGE, MADV_HUGEPAGE);
#endif
        block->bytes = bytes;
    }
    return (char *)block + PAGE;
}

static void release(void *memory) {
    header *block = (header *)((char *)memory - PAGE);
    ASAN_UNPOISON_MEMORY_REGION(memory, block->bytes);
    if (block->bytes > LARGEST_KEPT) {
        unmap(block);
        return;
    }
    pthread_mutex_lock(&blocks_lock);
    header **link = &idle_blocks;
    while (*link && (*link)->bytes < block->bytes) link = &(*link)->next;
    block->next = *link;
    *link = block;
    pthread_mutex_unlock(&blocks_lock);
}

/* ---- Threads. A program needs only its caller to run, so a job has seats that workers may or may not take ---- */

enum { SPINS_BEFORE_SLEEP = 20000, SPINS_BETWEEN_YIELDS = 200 };

static struct {
    pthread_mutex_t owner, lock; /* held by the caller whose job this is; guards the rest */
    pthread_cond_t posted;
    unsigned workers;
    void (*work)(void *);
    void *argument;
    atomic_uint seats, working;
} pool = {.owner = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER};

static void *serve_jobs(void *unused) {
    for (;;) {
        for (int spins = 1; spins < SPINS_BEFORE_SLEEP && !pool.seats; spins++) {
            if (spins % SPINS_BETWEEN_YIELDS) lw_relax();
            else sched_yield(); /* torch's threads, or another process, may be waiting for this core */
        }
        pthread_mutex_lock(&pool.lock);
        while (!pool.seats) pthread_cond_wait(&pool.posted, &pool.lock);
        pool.seats--;
        pool.working++;
        pthread_mutex_unlock(&pool.lock);
        pool.work(pool.argument);
        pool.working--;
    }
    return unused;
}

static void hire(unsigned workers) {
    sigset_t all, before; /* signals are for the application's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t worker; pool.workers < workers && !pthread_create(&worker, NULL, serve_jobs, NULL); pool.workers++)
        pthread_detach(worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void offer(unsigned seats) {
    pthread_mutex_lock(&pool.lock);
    pool.seats = seats;
    if (seats) pthread_cond_broadcast(&pool.posted);
    pthread_mutex_unlock(&pool.lock);
}

static void parallel(void (*work)(void *), void *argument, unsigned threads, unsigned flags) {
    (void)flags;
    if (pthread_mutex_trylock(&pool.owner)) {
        work(argument);
        return;
    }
    if (pool.workers < threads - 1) hire(threads - 1);
    pool.work = work;
    pool.argument = argument;
    offer(threads - 1);
    work(argument);
    offer(0);
    while (pool.working) sched_yield();
    pthread_mutex_unlock(&pool.owner);
}

/* ---- Borrowed threads. OpenMP waits for every one of them, and spins without yielding. Where another process wants
 * the same cores, each region then stalls for a time slice. So a stall is a debt, and while the debt is large the pool
 * above takes over ---- */

enum {
    LEAST_STALL = 500 * 1000,      /* nanoseconds; waking a thread takes less */
    MOST_STALL = 20 * 1000 * 1000, /* more means that the process was stopped */
    REPAYMENT = 50,                /* so stalls take a fiftieth of the time at most */
    TOLERATED_DEBT = 500 * 1000 * 1000,
};

static lw_parallel *_Atomic lender;
static _Atomic int64_t repaid_at;

typedef struct {
    void (*work)(void *);
    void *argument;
    pthread_t caller;
    int64_t nanoseconds; /* of the caller's part */
} timed_job;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void do_timed_job(void *argument) {
    timed_job *job = argument;
    if (!pthread_equal(pthread_self(), job->caller)) return job->work(job->argument);
    const int64_t start = now();
    job->work(job->argument);
    job->nanoseconds = now() - start;
}

static void borrow(void (*work)(void *), void *argument, unsigned threads, unsigned flags) {
    const int64_t start = now(), due = repaid_at;
    if (due - start > TOLERATED_DEBT) return parallel(work, argument, threads, flags);
    timed_job job = {work, argument, pthread_self(), 0};
    lender(do_timed_job, &job, threads, flags);
    const int64_t end = now(), stall = end - start - job.nanoseconds;
    if (stall > LEAST_STALL) repaid_at = (due > end ? due : end) + REPAYMENT * (stall < MOST_STALL ? stall : MOST_STALL);
}

void lw_borrow_threads(lw_host *host, lw_parallel *from) {
    lender = from;
    host->parallel = borrow;
}

/* ---- A forked child has none of the other threads, whatever they held ---- */

static void before_fork(void) { pthread_mutex_lock(&blocks_lock); }
static void in_parent(void) { pthread_mutex_unlock(&blocks_lock); }

static void in_child(void) {
    pthread_mutex_unlock(&blocks_lock);
    pthread_mutex_init(&pool.owner, NULL);
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.posted, NULL);
    pool.workers = 0;
    pool.seats = 0;
    pool.working = 0;
}

static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

void lw_default_host(lw_host *host) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    host->allocate = allocate;
    host->release = release;
    host->parallel = parallel;
}
