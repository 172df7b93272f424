/* What the forms of attention share.
 *
 * Every sequence is a grid of three axes, of which a plain one uses the last. On each axis a query sees one interval of
 * keys. So a box of queries sees a box of keys, and causal, windowed, packed and neighbourhood attention are one loop.
 */
#ifndef LW_ATTENTION_H
#define LW_ATTENTION_H

#include "tile.h"
#include "vector_math.h"

enum {
    LW_AXES = 3,
    LW_LAST = LW_AXES - 1,
    LW_MOST_DIMS = 1024,  /* that a task holds at once; longer heads are taken in parts */
    LW_MANY_QUERIES = 64, /* at most, in a box */
    LW_QUERY_VECTORS = LW_MANY_QUERIES / LW_LANES,
    LW_KEYS_AT_ONCE = 96, /* whole strips, and their scores stay in L1 */
    LW_ATTENTION_SCRATCH_BYTES = LW_SCRATCH_BYTES / 2,
};

/* ---- Tokens: attention_tokens.c ---- */

/* A box out of one sequence. Its tokens are counted in row-major order, and that count is a token's place. */
typedef struct {
    int64_t batch, origin, sizes[LW_AXES], steps[LW_AXES];
    lw_range box[LW_AXES];
    const int64_t *pages;
    int64_t page_size;
} lw_tokens;

LW_INLINE int64_t lw_end(lw_range range) { return range.first + range.count; }
LW_INLINE int64_t lw_count(const lw_tokens *t) { return t->box[0].count * t->box[1].count * t->box[2].count; }

/* Tokens that are evenly spaced in memory: part of a row of the box, within one page. */
typedef struct {
    int64_t place, count; /* the place counts from the start of the range that it came from */
    int64_t token, at[LW_AXES];
} lw_stretch;

lw_stretch lw_stretch_at(const lw_tokens *tokens, lw_range places, int64_t place);

#define LW_FOR_STRETCHES(s, tokens, places) \
    for (lw_stretch s = lw_stretch_at(tokens, places, 0); s.count; s = lw_stretch_at(tokens, places, s.place + s.count))

/* One head of an operand, for a stretch. */
typedef struct {
    const lw_operand *operand;
    int64_t head;
    const lw_tokens *tokens;
} lw_head;

lw_matrix lw_rows_of(lw_head head, const lw_stretch *stretch);

/* As float32 rows: where they lie if they can be, and otherwise in `spare`. */
lw_matrix lw_read_rows(lw_head head, lw_range places, lw_range dims, float *spare);

/* What to prefetch of some tokens: their first stretch. */
lw_region lw_region_of(lw_head head, lw_range places, lw_range dims);

/* One head's keys and values as pairs of 16-bit integers, with what a step of each stands for. */
typedef struct {
    lw_block keys, values;
    float key_step;
    const float *value_steps; /* for each dimension */
} lw_rounded_head;

/* Some queries against the keys that they see, for some heads and some of the values' dimensions. */
typedef struct {
    lw_tokens queries, keys;
    int64_t sequence;
    lw_head key, value; /* of the first head */
    lw_range heads, value_dims;
    float *partials; /* where a task that has only some of the keys leaves its results, or NULL */
    const lw_arithmetic *pairs; /* of bfloat16, for many queries, or NULL */
    const lw_rounded_head *rounded; /* for many queries, or NULL */
} lw_attention_task;

void lw_attention_with(lw_thread *thread, const lw_attention_problem *problem, const lw_arithmetic *pairs);

/* How the queries of one row of the batch are cut into boxes. */
typedef struct {
    int64_t sides[LW_AXES], parts[LW_AXES];
    int64_t boxes; /* some may be empty */
} lw_tiling;

lw_tiling lw_tile_queries(const lw_attention_problem *problem);

/* Fills in a task for one box and one key head. Returns whether the box has any queries. */
bool lw_find_box(const lw_attention_problem *problem, const lw_tiling *tiling, int64_t batch, int64_t key_head,
                 int64_t box, lw_attention_task *task);

/* On one axis of a task's sequence, the keys that a query sees. Neither end ever falls as the query rises. */
lw_range lw_seen_by(const lw_attention_problem *problem, const lw_attention_task *task, int axis, int64_t query);

LW_INLINE bool lw_heads_are_side_by_side(const lw_attention_problem *problem) {
    return problem->key_heads > 1 && problem->key.strides[1] < problem->key.strides[2];
}

LW_INLINE bool lw_has_grid(const lw_attention_problem *problem) { return problem->grid[LW_LAST].window != 0; }

/* ---- Scores with a query in each lane, [key][query]: attention_scores.c ---- */

typedef struct {
    const lw_attention_problem *problem;
    const lw_attention_task *task;
    int64_t columns;
    int first_axis; /* on earlier axes, each query sees all of the task's keys */
    lw_vi first[LW_AXES][LW_QUERY_VECTORS], end[LW_AXES][LW_QUERY_VECTORS];
    float mask[(LW_KEYS_AT_ONCE + 1) * LW_MANY_QUERIES];
} lw_sight;

void lw_look(lw_sight *sight, const lw_attention_problem *problem, const lw_attention_task *task);

/* Some keys, and the queries that see any of them. */
typedef struct {
    lw_range keys, vectors;
    int64_t columns;
} lw_meeting;

/* Cuts the keys of a box into nearly equal blocks, and gives one of them. */
lw_meeting lw_meet(const lw_sight *sight, const lw_tokens *keys, int64_t block);
LW_INLINE int64_t lw_key_blocks(const lw_tokens *keys) { return lw_parts(lw_count(keys), LW_KEYS_AT_ONCE); }

LW_INLINE lw_range lw_next_keys(const lw_tokens *keys, const lw_meeting *m) {
    return (lw_range){lw_end(m->keys), lw_lesser(lw_count(keys) - lw_end(m->keys), LW_KEYS_AT_ONCE)};
}

LW_INLINE lw_vf lw_masked(lw_vf scores, lw_vf mask, bool has_fill, float fill) {
    return has_fill ? lw_select(mask == 0.0f, scores, lw_splat(fill)) : scores + mask;
}

/* Caps the scores, adds the mask, and hides what a query does not see. `slopes`, if it has data, gets the cap's. */
void lw_adjust_scores(lw_sight *sight, const lw_tokens *keys, const lw_meeting *meeting, lw_block scores,
                      lw_block slopes);

/* What to subtract from scores: the largest, unless that would turn every -inf to NaN. */
LW_INLINE lw_vf lw_score_offset(lw_vf largest) { return lw_select(largest == -LW_INFINITY, (lw_vf){0}, largest); }

/* ---- The products in 16-bit integers: rounded.c. Only x86 has them, so each call is under this ---- */

#if LW_AVX512 || LW_AVX2
enum { LW_CAN_ROUND = true };
#else
enum { LW_CAN_ROUND = false };
#endif

/* Declines where it would not be faster, where `room` floats are too few, and for a head that is not finite. */
bool lw_round_head(const lw_attention_problem *problem, const lw_attention_task *task, float *memory, int64_t room,
                   lw_rounded_head *head);

/* Rounds one panel in place, and gives the step of its scores. */
lw_vf lw_round_queries(const lw_rounded_head *head, lw_vf *queries, int64_t dim);

void lw_score_rounded(const lw_rounded_head *head, const lw_meeting *meeting, int64_t dim, lw_block queries,
                      const lw_vf *steps, lw_block scores);

/* `totals` are those of this meeting's weights, which are overwritten. */
void lw_add_rounded_values(const lw_rounded_head *head, const lw_meeting *meeting, int64_t dim, lw_block weights,
                           const lw_vf *totals, lw_block values, bool first, float *spare);

/* ---- The two forms of the forward pass ---- */

/* Vectors run across the queries of one head. */
void lw_attend_many(const lw_attention_problem *problem, const lw_attention_task *task, void *scratch);

/* Vectors run across keys and dimensions. A task has several heads, so that keys are read once and in order. */
void lw_attend_few(const lw_attention_problem *problem, const lw_attention_task *task, void *scratch);
enum { LW_FEW_QUERIES = 32 }; /* at most, over all of a task's heads */

/* The softmax of some queries of one head, one in each lane. Weights are relative to the largest score. */
typedef struct {
    int64_t head;
    lw_range places;
    lw_vf largest, total;
    lw_block values; /* row-major, and not yet divided by the total */
} lw_attended;

void lw_finish_queries(const lw_attention_problem *problem, const lw_attention_task *task, const lw_attended *attended);

#endif
