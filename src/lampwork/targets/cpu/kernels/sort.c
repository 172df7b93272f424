/* A merge sort, on integers that are ordered as the keys are. */
#include "sort.h"

#include <string.h>

#include "scalar.h"

enum { SHORTEST_RUN = 8, MOST_SELECTED = 128, WORK_OF_A_KEY = 200 };

typedef struct {
    int64_t *ranks, *positions;
} columns;

static int64_t rank_of(const lw_sort_problem *problem, int64_t element) {
    int64_t rank = ((const int64_t *)problem->keys)[element];
    if (problem->floating) {
        double key = ((const double *)problem->keys)[element];
        rank = key != key ? INT64_MAX : rank < 0 ? INT64_MIN - rank : rank; /* both zeros become 0 */
    }
    return problem->descending ? ~rank : rank;
}

static void merge(columns from, columns to, int64_t start, int64_t middle, int64_t end) {
    for (int64_t left = start, right = middle, next = start; next < end; next++) {
        bool from_right = left == middle || (right < end && from.ranks[right] < from.ranks[left]);
        int64_t taken = from_right ? right : left;
        right += from_right;
        left += !from_right;
        to.ranks[next] = from.ranks[taken];
        to.positions[next] = from.positions[taken];
    }
}

/* Keeps the best few in order. Most keys lose to the last of those at once. */
static void select_first(const lw_sort_problem *problem, int64_t row) {
    int64_t ranks[MOST_SELECTED + 1], positions[MOST_SELECTED + 1], kept = 0;
    for (int64_t i = 0; i < problem->length; i++) {
        int64_t rank = rank_of(problem, row * problem->length + i), place = kept;
        for (; place > 0 && ranks[place - 1] > rank; place--) {
            ranks[place] = ranks[place - 1];
            positions[place] = positions[place - 1];
        }
        ranks[place] = rank;
        positions[place] = i;
        kept += kept < problem->wanted;
    }
    memcpy(problem->positions + row * problem->length, positions, (size_t)kept * sizeof *positions);
}

static void sort_row(const lw_sort_problem *problem, int64_t row) {
    int64_t length = problem->length, *spare = problem->spare + 3 * row * length;
    int64_t *result = problem->positions + row * length;
    columns from = {spare, result}, to = {spare + length, spare + 2 * length};

    for (int64_t i = 0; i < length; i++) {
        int64_t rank = rank_of(problem, row * length + i), place = i;
        for (; place % SHORTEST_RUN && from.ranks[place - 1] > rank; place--) {
            from.ranks[place] = from.ranks[place - 1];
            from.positions[place] = from.positions[place - 1];
        }
        from.ranks[place] = rank;
        from.positions[place] = i;
    }
    for (int64_t run = SHORTEST_RUN; run < length; run *= 2) {
        for (int64_t start = 0; start < length; start += 2 * run)
            merge(from, to, start, lw_min(start + run, length), lw_min(start + 2 * run, length));
        columns merged = to;
        to = from;
        from = merged;
    }
    if (from.positions != result) memcpy(result, from.positions, (size_t)length * sizeof *result);
}

void lw_sort(lw_thread *thread, const lw_sort_problem *problem) {
    int64_t rows = problem->rows, tasks = lw_task_count(thread, rows, rows * problem->length * WORK_OF_A_KEY);
    LW_FOR_TASKS(task, thread, tasks)
        for (int64_t row = lw_task_start(task, tasks, rows); row < lw_task_start(task + 1, tasks, rows); row++)
            (problem->wanted > 0 && problem->wanted <= MOST_SELECTED ? select_first : sort_row)(problem, row);
}
