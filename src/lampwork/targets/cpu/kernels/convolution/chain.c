/* Runs several products on one band of rows after another, so that what passes between them stays in L2.
 *
 * A thread takes a band through every link alone. The buffer between two links has room for the whole result, but each
 * thread uses only a stretch of its own. Rows that the next band's windows need too are kept rather than computed again.
 */
#include "convolution.h"

enum {
    BAND_BYTES = LW_L2_BYTES * 3 / 8, /* of all that passes between the links */
    LEAST_BAND_ROWS = 48,             /* a link has work of its own to do at each call */
    BANDS_OF_A_TASK = 4,
    LINES_TO_REPAY_A_TASK = 16,       /* for each line that two tasks both compute */
    LINES_TO_REPAY_A_CHAIN = 12,      /* the same, with only one task for each thread */
    ROW_QUANTUM = 24,                 /* whole strips of every register tile */
};

static int64_t rows_of(const lw_link *link) {
    const lw_convolution_problem *c = &link->convolution;
    return link->is_convolution ? c->batch * lw_volume(c->out_size) : link->matmul.rows;
}

static int64_t columns_of(const lw_link *link) {
    return link->is_convolution ? link->convolution.out_channels : link->matmul.columns;
}

static void run_link(lw_thread *thread, const lw_link *link) {
    if (link->is_convolution) lw_convolution(thread, &link->convolution);
    else (link->is_packed ? lw_matmul_panels : lw_matmul)(thread, &link->matmul);
}

/* ---- Which rows a band needs. Those of a convolution are whole lines of one image ---- */

/* The lines of the input under some rows of the result, with the padding. */
static lw_range lines_read(const lw_convolution_problem *c, lw_range rows) {
    const int64_t width = c->out_size[LW_X], y = rows.first / width % c->out_size[LW_Y];
    return (lw_range){y * c->stride[LW_Y] - c->padding[LW_Y], lw_reach(c, LW_Y, rows.count / width)};
}

static lw_range rows_read(const lw_link *link, lw_range rows) {
    const lw_convolution_problem *c = &link->convolution;
    if (!link->is_convolution || rows.count == 0) return rows;
    const lw_range lines = lw_clip(lines_read(c, rows), c->in_size[LW_Y]);
    const int64_t image = rows.first / lw_volume(c->out_size), width = c->in_size[LW_X];
    return (lw_range){(image * c->in_size[LW_Y] + lines.first) * width, lines.count * width};
}

/* ---- The plan ---- */

typedef struct {
    int64_t images, image_rows, quantum; /* of the last result. Without a convolution, all its rows are one image */
    int64_t bands;                       /* of an image */
    int64_t tasks;
    int64_t room[LW_MOST_LINKS];         /* the rows of each result that a thread holds */
} plan;

/* Returns the bytes that pass between the links for a band of so many rows. */
static int64_t find_room(const lw_chain_problem *p, int64_t rows, int64_t room[LW_MOST_LINKS]) {
    int64_t bytes = 0;
    for (int64_t i = p->count - 1; i > 0; i--) {
        const lw_convolution_problem *c = &p->links[i].convolution;
        if (p->links[i].is_convolution)
            rows = lw_lesser(lw_reach(c, LW_Y, rows / c->out_size[LW_X]), c->in_size[LW_Y]) * c->in_size[LW_X];
        room[i - 1] = rows;
        bytes += rows * columns_of(p->links + i - 1) * sizeof(float);
    }
    return bytes;
}

/* Each task that starts inside an image computes again the lines that its first windows share with the task before. */
static bool choose_tasks(const lw_chain_problem *p, int threads, plan *plan) {
    int64_t rounds = lw_parts(plan->images * plan->bands, threads * BANDS_OF_A_TASK);
    for (const lw_link *link = p->links + 1; link < p->links + p->count; link++) {
        const lw_convolution_problem *c = &link->convolution;
        const int64_t shared = link->is_convolution ? lw_reach(c, LW_Y, 1) - c->stride[LW_Y] : 0;
        if (shared <= 0) continue;
        const int64_t lines = c->batch * c->in_size[LW_Y];
        if ((threads - c->batch) * shared * LINES_TO_REPAY_A_CHAIN > lines) return false;
        rounds = lw_lesser(rounds, (lines / (shared * LINES_TO_REPAY_A_TASK) + c->batch) / threads);
    }
    plan->tasks = threads * lw_greater(rounds, 1);
    return true;
}

/* Returns whether bands pay. They do not where each thread's share of a whole result stays in its cache anyway. */
static bool make_plan(const lw_chain_problem *p, int threads, plan *plan) {
    plan->images = 1, plan->image_rows = rows_of(p->links + p->count - 1), plan->quantum = ROW_QUANTUM;
    int64_t largest = 0;
    for (const lw_link *link = p->links; link < p->links + p->count; link++) {
        const lw_convolution_problem *c = &link->convolution;
        if (rows_of(link) == 0) return false;
        if (link < p->links + p->count - 1) largest = lw_greater(largest, rows_of(link) * columns_of(link));
        if (link->is_convolution)
            plan->images = c->batch, plan->image_rows = lw_volume(c->out_size), plan->quantum = c->out_size[LW_X];
    }
    if (largest * (int64_t)sizeof(float) <= threads * BAND_BYTES) return false;

    const int64_t quanta = lw_parts(plan->image_rows, plan->quantum);
    int64_t most = lw_parts(LEAST_BAND_ROWS, plan->quantum);
    while (most < quanta && find_room(p, (most + 1) * plan->quantum, plan->room) <= BAND_BYTES) most++;
    plan->bands = lw_parts(quanta, most);
    while (plan->images * plan->bands % threads && plan->images * plan->bands < 8 * threads) plan->bands++;
    const int64_t tallest = lw_parts(quanta, plan->bands) * plan->quantum;
    if (plan->bands > quanta || tallest < LEAST_BAND_ROWS || find_room(p, tallest, plan->room) > 2 * BAND_BYTES)
        return false;
    for (int64_t i = 0; i < p->count - 1; i++)
        if (plan->room[i] * threads > rows_of(p->links + i)) return false;
    return choose_tasks(p, threads, plan);
}

/* ---- A band ---- */

typedef struct {
    const lw_epilogue *epilogue;
    int64_t rows;
} shift;

static void apply_shifted(const void *context, const lw_tile *tile) {
    const shift *s = context;
    lw_tile shifted = *tile;
    shifted.row += s->rows;
    s->epilogue->apply(s->epilogue->context, &shifted);
}

/* Computes some rows of a link's result into its buffer from row `to` on. The first row that they read is at `from`. */
static void run_rows(lw_thread *alone, const lw_link *whole, lw_range rows, int64_t from, int64_t to, bool is_last) {
    lw_link part = *whole;
    lw_convolution_problem *c = &part.convolution;
    lw_epilogue *epilogue = part.is_convolution ? &c->epilogue : &part.matmul.epilogue, original = *epilogue;
    const shift shift = {&original, to};
    epilogue->apply = apply_shifted, epilogue->context = &shift;
    for (lw_operand *t = epilogue->touched; t < epilogue->touched + LW_TOUCHED; t++)
        t->data = is_last && t->data ? lw_advance(t->data, t->type, to * t->strides[1]) : NULL;

    if (part.is_convolution) {
        const lw_range lines = lines_read(c, rows), inside = lw_clip(lines, c->in_size[LW_Y]);
        const int64_t line = inside.count ? from / c->in_size[LW_X] : 0, *strides = c->input.strides;
        const int64_t offset = line / c->in_size[LW_Y] * strides[0] + line % c->in_size[LW_Y] * strides[3];
        c->input.data = lw_advance(c->input.data, c->input.type, offset);
        c->batch = 1, c->in_size[LW_Y] = inside.count, c->out_size[LW_Y] = rows.count / c->out_size[LW_X];
        c->padding[LW_Y] = inside.first - lines.first;
    } else {
        lw_operand *left = &part.matmul.left;
        left->data = lw_advance(left->data, left->type, from * left->strides[2]);
        part.matmul.rows = rows.count;
    }
    alone->packed_in = 0; /* the rows at one address change from band to band */
    run_link(alone, &part);
}

/* Moves what is still wanted to the start of a thread's stretch, and says how many rows that is. */
static int64_t keep_overlap(float *stretch, int64_t columns, lw_range held, lw_range wanted) {
    const int64_t skipped = wanted.first - held.first, kept = lw_lesser(held.count - skipped, wanted.count);
    if (skipped < 0 || kept <= 0) return 0;
    __builtin_memmove(stretch, stretch + skipped * columns, kept * columns * sizeof(float));
    return kept;
}

static void run_band(lw_thread *alone, const lw_chain_problem *p, const plan *plan, int owner, lw_range band,
                     lw_range held[LW_MOST_LINKS]) {
    const int64_t last = p->count - 1;
    lw_range fresh[LW_MOST_LINKS];
    fresh[last] = band;
    for (int64_t i = last - 1; i >= 0; i--) {
        const lw_link *reader = p->links + i + 1;
        const lw_range wanted = rows_read(reader, fresh[i + 1]);
        float *buffer = (float *)(reader->is_convolution ? reader->convolution.input : reader->matmul.left).data;
        const int64_t columns = columns_of(p->links + i);
        const int64_t kept = keep_overlap(buffer + owner * plan->room[i] * columns, columns, held[i], wanted);
        fresh[i] = (lw_range){wanted.first + kept, wanted.count - kept};
        held[i] = wanted;
    }
    for (int64_t i = 0; i <= last; i++) {
        const int64_t from = i ? owner * plan->room[i - 1] : rows_read(p->links, fresh[0]).first;
        const int64_t to = i < last ? owner * plan->room[i] + held[i].count - fresh[i].count : band.first;
        if (fresh[i].count) run_rows(alone, p->links + i, fresh[i], from, to, i == last);
    }
}

/* ---- The whole ---- */

/* Into the team's memory, or each band would pack them again. */
static void pack_weights(lw_thread *thread, lw_chain_problem *p) {
    float *free = thread->shared;
    lw_barrier(thread);
    for (lw_link *link = p->links; link < p->links + p->count; link++) {
        lw_matmul_problem *m = &link->matmul;
        const int64_t floats = lw_vectors(m->columns) * lw_panels(free, m->depth).vector_stride;
        if (link->is_convolution || link->is_packed) continue;
        if (free - (float *)thread->shared + floats > LW_SHARED_BYTES / (int64_t)sizeof(float)) continue;
        lw_pack_panels(thread, &(lw_pack_problem){{1, 1, m->depth, m->columns}, m->right, free});
        m->right.data = free, link->is_packed = true;
        free += floats;
    }
    lw_barrier(thread);
}

void lw_chain(lw_thread *thread, const lw_chain_problem *problem) {
    plan plan;
    if (!make_plan(problem, thread->count, &plan)) {
        for (int64_t i = 0; i < problem->count; i++) {
            if (i) lw_barrier(thread);
            run_link(thread, problem->links + i);
        }
        return;
    }
    lw_chain_problem packed = *problem;
    pack_weights(thread, &packed);

    lw_counter counters[2] = {0};
    lw_thread alone = {.count = 1, .scratch = thread->scratch, .team = (lw_team *)counters};
    LW_FOR_TASKS(task, thread, plan.tasks) {
        /* Rows are kept only within a task. A row's last bits depend on its band, and must not on who took which task. */
        lw_range held[LW_MOST_LINKS] = {0};
        const lw_range some = lw_share(plan.images * plan.bands, 1, task, plan.tasks);
        for (int64_t number = some.first; number < some.first + some.count; number++) {
            lw_range band = lw_share(plan.image_rows, plan.quantum, number % plan.bands, plan.bands);
            band.first += number / plan.bands * plan.image_rows;
            run_band(&alone, &packed, &plan, thread->index, band, held);
        }
    }
}
