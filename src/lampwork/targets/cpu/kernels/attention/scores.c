/* What happens to a block of scores between its product and its softmax, forward and backward alike. */
#include "attention.h"

void lw_look(lw_sight *sight, const lw_attention_problem *a, const lw_attention_task *task) {
    const lw_tokens *queries = &task->queries;
    sight->problem = a, sight->task = task, sight->columns = lw_count(queries);
    sight->first_axis = lw_has_grid(a) ? 0 : a->before || a->after ? LW_LAST : LW_AXES;
    while (sight->first_axis < LW_LAST && queries->box[sight->first_axis].count == 1) sight->first_axis++;

    for (int64_t axis = LW_LAST, run = 1; axis >= sight->first_axis; run *= queries->box[axis--].count) {
        int32_t *first = (int32_t *)sight->first[axis], *end = (int32_t *)sight->end[axis];
        const int64_t period = run * queries->box[axis].count;
        int64_t place = 0;
        for (int64_t query = queries->box[axis].first; place < period; query++) {
            lw_range seen = lw_seen_by(a, task, axis, query);
            for (int64_t i = 0; i < run; i++, place++) first[place] = seen.first, end[place] = lw_end(seen);
        }
        for (; place < lw_round_up(sight->columns, LW_LANES); place++) { /* a dead lane repeats the last query */
            int64_t earlier = place - (place < sight->columns ? period : 1);
            first[place] = first[earlier], end[place] = end[earlier];
        }
    }
}

lw_meeting lw_meet(const lw_sight *sight, const lw_tokens *keys, int64_t block) {
    lw_range places = lw_share(lw_count(keys), LW_TILE_ROWS, block, lw_key_blocks(keys));
    int64_t first = 0, end = lw_vectors(sight->columns);
    const int axis = sight->first_axis;
    if (axis < LW_AXES) {
        int32_t least = lw_stretch_at(keys, places, 0).at[axis];
        int32_t most = lw_stretch_at(keys, places, places.count - 1).at[axis];
        for (int outer = 0; outer < axis; outer++)
            if (keys->box[outer].count > 1) least = 0, most = INT32_MAX; /* the block may wrap around */
#define SEES_ANY(v) lw_any((sight->first[axis][v] <= most) & (sight->end[axis][v] > least))
        while (end - first > 1 && !SEES_ANY(first)) first++;
        while (end - first > 1 && !SEES_ANY(end - 1)) end--;
    }
    return (lw_meeting){places, {first, end - first}, lw_lesser(end * LW_LANES, sight->columns) - first * LW_LANES};
}

static void cap(const lw_meeting *m, float limit, lw_block scores, lw_block slopes) {
    for (int64_t v = m->vectors.first; v < lw_end(m->vectors); v++) {
        for (int64_t k = 0; k < m->keys.count; k++) {
            lw_vf squashed = lw_tanh(*lw_at(scores, k, v) * (1 / limit));
            *lw_at(scores, k, v) = squashed * limit;
            if (slopes.data) *lw_at(slopes, k, v) = 1.0f - squashed * squashed;
        }
    }
}

/* There is no mask on a grid, so the tokens of a block are consecutive. */
static void add_mask(lw_sight *sight, const lw_tokens *keys, const lw_meeting *m, lw_block scores) {
    const lw_tokens *queries = &sight->task->queries;
    lw_matrix mask = lw_from(lw_matrix_at(&sight->problem->mask, queries->batch, sight->task->heads.first),
                             queries->origin + queries->box[LW_LAST].first + m->vectors.first * LW_LANES,
                             keys->origin + keys->box[LW_LAST].first + m->keys.first);
    const bool same_for_all = mask.row_stride == 0, has_fill = sight->problem->has_fill;
    const float fill = sight->problem->fill;
    lw_block added = same_for_all ? lw_row_major(sight->mask, 0) : lw_panels(sight->mask, LW_KEYS_AT_ONCE);
    if (same_for_all) lw_copy(added, mask, 1, m->keys.count);
    else lw_copy(added, lw_transposed(mask), m->keys.count, m->columns);
    for (int64_t v = 0, count = m->keys.count; v < m->vectors.count; v++) {
        const lw_vf *panel = lw_at(added, 0, v);
        for (int64_t k = 0; k < count; k++) {
            lw_vf *score = lw_at(scores, k, m->vectors.first + v);
            *score = lw_masked(*score, same_for_all ? lw_splat(added.data[k]) : panel[k], has_fill, fill);
        }
    }
}

static void hide(const lw_sight *sight, const lw_stretch *s, int64_t v, lw_block scores) {
    const lw_vi first = sight->first[LW_LAST][v];
    lw_vi end = sight->end[LW_LAST][v];
    for (int axis = sight->first_axis; axis < LW_LAST; axis++)
        end &= (sight->first[axis][v] <= (int32_t)s->at[axis]) & (sight->end[axis][v] > (int32_t)s->at[axis]);
    lw_vi key = (lw_vi){0} + (int32_t)s->at[LW_LAST];
    if (!lw_any((first > key) | (end < key + (int32_t)s->count))) return;
    for (int64_t k = s->place, stop = k + s->count; k < stop; k++, key += 1)
        *lw_at(scores, k, v) = lw_select((end > key) & ~(first > key), *lw_at(scores, k, v), lw_splat(-LW_INFINITY));
}

void lw_adjust_scores(lw_sight *sight, const lw_tokens *keys, const lw_meeting *m, lw_block scores, lw_block slopes) {
    if (sight->problem->softcap) cap(m, sight->problem->softcap, scores, slopes);
    if (sight->problem->mask.data) add_mask(sight, keys, m, scores);
    if (sight->first_axis == LW_AXES) return;
    LW_FOR_STRETCHES(s, keys, m->keys)
        for (int64_t v = m->vectors.first; v < lw_end(m->vectors); v++) hide(sight, &s, v, scores);
}
