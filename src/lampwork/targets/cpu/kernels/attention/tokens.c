/* Who sees whom, and where their tokens lie. */
#include "attention.h"

static int64_t clamp(int64_t x, int64_t least, int64_t most) { return lw_lesser(lw_greater(x, least), most); }
static lw_range between(int64_t first, int64_t end) { return (lw_range){first, lw_greater(end - first, 0)}; }

lw_range lw_seen_by(const lw_attention_problem *a, const lw_attention_task *task, int axis, int64_t query) {
    const int64_t keys = task->keys.sizes[axis];
    if (lw_has_grid(a)) {
        const lw_neighborhood *n = a->grid + axis;
        int64_t leader = query / n->stride * n->stride + (n->causal ? n->stride - 1 : n->stride / 2);
        leader = lw_lesser(leader, keys - 1);
        if (n->causal) return between(lw_greater(leader - n->window + 1, 0), query + 1);
        return (lw_range){clamp(leader - n->window / 2, 0, keys - n->window), n->window};
    }
    if (axis != LW_LAST) return (lw_range){0, 1};
    const int64_t queries = task->queries.sizes[axis], place = a->from_end ? query + keys - queries : query;
    const int64_t before = lw_lesser(a->before, queries + keys), after = lw_lesser(a->after, queries + keys);
    return between(before ? clamp(place - before + 1, 0, keys) : 0, after ? clamp(place + after, 0, keys) : keys);
}

/* ---- Cutting the queries into boxes ---- */

static int64_t longest(const lw_attention_problem *a, int axis) {
    if (lw_has_grid(a)) return lw_parts(a->grid[axis].size, a->grid[axis].dilation);
    return axis == LW_LAST ? a->queries : 1;
}

/* About how many keys a run of queries sees between them. */
static double breadth(const lw_attention_problem *a, int axis, int64_t queries) {
    const lw_neighborhood *n = a->grid + axis;
    if (lw_has_grid(a)) return lw_lesser(n->window + (queries - 1) / n->stride * n->stride, longest(a, axis));
    return a->before && a->after ? (double)a->before + a->after + queries - 2 : 1;
}

/* A larger box reads each key for more queries, but more of its pairs are hidden. It doubles while that is cheap. */
lw_tiling lw_tile_queries(const lw_attention_problem *a) {
    lw_tiling t = {.sides = {1, 1, 1}, .boxes = 1};
    for (int64_t queries = 1; queries < LW_MANY_QUERIES; queries *= 2) {
        int best = -1;
        double least = queries < 2 * LW_LANES ? LW_INFINITY : 1.26;
        for (int axis = LW_LAST; axis >= 0; axis--) {
            if (t.sides[axis] >= longest(a, axis)) continue;
            double growth = breadth(a, axis, 2 * t.sides[axis]) / breadth(a, axis, t.sides[axis]);
            if (growth < least) best = axis, least = growth;
        }
        if (best < 0) break;
        t.sides[best] *= 2;
    }
    for (int axis = 0; axis < LW_AXES; axis++) {
        t.parts[axis] = lw_parts(longest(a, axis), t.sides[axis]);
        t.boxes *= t.parts[axis] * (lw_has_grid(a) ? a->grid[axis].dilation : 1);
    }
    if (a->query_offsets) t.boxes = a->queries / t.sides[LW_LAST] + a->sequences + 1;
    return t;
}

static lw_tokens in_a_row(int64_t batch, int64_t origin, int64_t count) {
    return (lw_tokens){batch, origin, {1, 1, count}, {0, 0, 1}, {{0, 1}, {0, 1}, {0, count}}, NULL, 0};
}

/* The tokens that agree modulo the dilation are a sequence of their own. */
static void find_on_grid(const lw_attention_problem *a, const lw_tiling *t, int64_t box, lw_attention_task *task) {
    lw_tokens *queries = &task->queries;
    for (int axis = LW_LAST; axis >= 0; axis--) queries->box[axis].first = lw_take_digit(&box, t->parts[axis]);
    task->sequence = box;
    for (int64_t axis = LW_LAST, step = 1; axis >= 0; step *= a->grid[axis--].size) {
        const int64_t dilation = a->grid[axis].dilation, phase = lw_take_digit(&box, dilation);
        const int64_t size = lw_parts(a->grid[axis].size - phase, dilation);
        const int64_t first = queries->box[axis].first * t->sides[axis];
        queries->origin += phase * step;
        queries->sizes[axis] = size, queries->steps[axis] = dilation * step;
        queries->box[axis] = between(first, lw_lesser(first + t->sides[axis], size));
    }
    task->keys = *queries;
}

/* Sequence n has the boxes from `offset[n] / side + n`, which leaves room for it wherever it starts. */
static void find_packed(const lw_attention_problem *a, int64_t side, int64_t box, lw_attention_task *task) {
    const int64_t *offsets = a->query_offsets;
    int64_t n = 0;
    for (int64_t last = a->sequences; n < last;) {
        int64_t middle = (n + last + 1) / 2;
        if (offsets[middle] / side + middle <= box) n = middle;
        else last = middle - 1;
    }
    const bool is_padding = n == a->sequences;
    const int64_t length = (is_padding ? a->queries : offsets[n + 1]) - offsets[n];
    const int64_t part = box - (offsets[n] / side + n), parts = lw_parts(length, side);
    task->sequence = n;
    task->queries = in_a_row(0, offsets[n], length);
    task->queries.box[LW_LAST] = part < parts ? lw_share(length, LW_LANES, part, parts) : (lw_range){0, 0};
    if (is_padding) task->keys = in_a_row(0, 0, 0);
    else if (a->key_lengths) task->keys = in_a_row(0, 0, a->key_lengths[n]);
    else task->keys = in_a_row(0, a->key_offsets[n], a->key_offsets[n + 1] - a->key_offsets[n]);
}

static void find_in_row(const lw_attention_problem *a, int64_t parts, int64_t box, lw_attention_task *task) {
    const int64_t batch = task->sequence = task->queries.batch;
    /* Causal boxes grow in cost, so alternate them from the two ends: any run of them then costs about the same. */
    if (a->after && !a->before) box = box % 2 ? box / 2 : parts - 1 - box / 2;
    task->queries.box[LW_LAST] = lw_share(a->queries, LW_LANES, box, parts);
    task->keys = in_a_row(batch, 0, a->key_lengths ? a->key_lengths[batch] : a->keys);
}

bool lw_find_box(const lw_attention_problem *a, const lw_tiling *t, int64_t batch, int64_t key_head, int64_t box,
                 lw_attention_task *task) {
    task->queries = in_a_row(batch, 0, a->queries);
    if (lw_has_grid(a)) find_on_grid(a, t, box, task);
    else if (a->query_offsets) find_packed(a, t->sides[LW_LAST], box, task);
    else find_in_row(a, t->boxes, box, task);
    if (lw_count(&task->queries) == 0) return false;

    for (int axis = 0; axis < LW_AXES; axis++) {
        lw_range queries = task->queries.box[axis];
        task->keys.box[axis] = between(lw_seen_by(a, task, axis, queries.first).first,
                                       lw_end(lw_seen_by(a, task, axis, lw_end(queries) - 1)));
    }
    if (a->block_table && lw_count(&task->keys)) {
        task->keys.pages = a->block_table + task->sequence * (a->keys / a->page_size);
        task->keys.page_size = a->page_size;
    }
    task->key = (lw_head){&a->key, key_head, &task->keys}, task->value = (lw_head){&a->value, key_head, &task->keys};
    return true;
}

/* ---- Reading ---- */

lw_stretch lw_stretch_at(const lw_tokens *t, lw_range places, int64_t place) {
    lw_stretch s = {place, places.count - place, t->origin, {0}};
    if (s.count <= 0) return (lw_stretch){0};
    int64_t rest = places.first + place;
    for (int axis = LW_LAST; axis >= 0; axis--) {
        int64_t within = rest;
        if (rest < t->box[axis].count) rest = 0; /* as nearly always, which spares a division */
        else within = lw_take_digit(&rest, t->box[axis].count);
        s.at[axis] = t->box[axis].first + within;
        s.token += s.at[axis] * t->steps[axis];
    }
    s.count = lw_lesser(s.count, lw_end(t->box[LW_LAST]) - s.at[LW_LAST]);
    if (t->pages) s.count = lw_lesser(s.count, t->page_size - s.token % t->page_size);
    return s;
}

lw_matrix lw_rows_of(lw_head head, const lw_stretch *s) {
    const lw_tokens *t = head.tokens;
    int64_t batch = t->pages ? t->pages[s->token / t->page_size] : t->batch;
    lw_matrix m = lw_from(lw_matrix_at(head.operand, batch, head.head), t->pages ? s->token % t->page_size : s->token, 0);
    m.row_stride *= t->steps[LW_LAST];
    return m;
}

lw_matrix lw_read_rows(lw_head head, lw_range places, lw_range dims, float *spare) {
    const int64_t stride = lw_round_up(dims.count, LW_LANES);
    LW_FOR_STRETCHES(s, head.tokens, places) {
        lw_matrix rows = lw_from(lw_rows_of(head, &s), 0, dims.first);
        if (s.count == places.count && rows.type == LW_FLOAT32) return rows;
        lw_copy(lw_row_major(spare + s.place * stride, stride), rows, s.count, dims.count);
    }
    return lw_floats(spare, stride);
}

lw_region lw_region_of(lw_head head, lw_range places, lw_range dims) {
    lw_stretch first = lw_stretch_at(head.tokens, places, 0);
    if (!first.count) return (lw_region){0};
    return (lw_region){lw_from(lw_rows_of(head, &first), 0, dims.first), first.count, dims.count};
}
