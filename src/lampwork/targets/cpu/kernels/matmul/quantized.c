/* Matmul with int8 weights. Each group of 32 steps of the depth has a scale, for each column.
 *
 * The other factor is rounded to int16 in the same groups, which loses far less than the weights have. A group is then
 * exact sums of integers, two steps to an instruction, and only its total is scaled and added as a float.
 */
#include "tile.h"
#include "vector_integers.h"

enum {
    GROUP = 32,
    VECTORS = 2,
    PANEL = VECTORS * LW_LANES,
    ROWS = 4,
    MOST_ROWS = 64,
    ROUNDED_BYTES = LW_L2_BYTES / 4,
    MOST_DEPTH = 1 << 16,
    STAGED_DEPTH = 256,
    SUM_FLOATS = 8 << 10,
    TASKS_PER_THREAD = 12,
    LEAST_TASK_BYTES = 32 << 10,
    PREFETCH_DISTANCE = 1024,
};

/* A panel of columns is its groups end to end, so a thread reads one stream. */
typedef struct {
    lw_vh scales[VECTORS];          /* bfloat16 */
    lw_vh pairs[GROUP / 2][VECTORS]; /* two bytes in each lane: an even step of the depth, and the next */
} weights;

typedef struct {
    int32_t pairs[GROUP / 2];
    float scale;
} rounded;

typedef struct {
    lw_vf sums[SUM_FLOATS / LW_LANES + 1], staged[LW_LANES * STAGED_DEPTH / LW_LANES];
    rounded rows[ROWS * MOST_DEPTH / GROUP];
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

/* ---- Once: the weights ---- */

static void quantize_group(weights *to, const lw_vf *values, int v) {
    lw_vf largest = {0};
    for (int k = 0; k < GROUP; k++) largest = lw_maximum(largest, lw_abs(values[k * VECTORS]));
    const lw_vi rounded_up = ((lw_vi)(largest / 127) + 0xffff) & ~0xffff; /* so that nothing clips */
    const lw_vf scale = lw_select(largest != largest, largest, (lw_vf)rounded_up);
    const lw_vi is_plain = (scale > 0) & (scale < __builtin_inff());
    to->scales[v] = lw_narrow_bf16(scale);
    for (int k = 0; k < GROUP; k += 2) {
        const lw_vi even = lw_nearest(lw_select(is_plain, values[k * VECTORS] / scale, (lw_vf){0}));
        const lw_vi odd = lw_nearest(lw_select(is_plain, values[(k + 1) * VECTORS] / scale, (lw_vf){0}));
        to->pairs[k / 2][v] = __builtin_convertvector((even & 0xff) + odd * 256, lw_vh);
    }
}

void lw_pack_int8(lw_thread *thread, const lw_pack_problem *p) {
    const int64_t depth = p->shape[2], columns = p->shape[3], groups = lw_parts(depth, GROUP);
    const lw_matrix from = lw_matrix_at(&p->weight, 0, 0);
    LW_FOR_TASKS(panel, thread, lw_parts(columns, PANEL)) {
        for (int64_t g = 0; g < groups; g++) {
            lw_vf values[GROUP * VECTORS] = {0};
            lw_copy(lw_row_major((float *)values, PANEL), lw_from(from, g * GROUP, panel * PANEL),
                    lw_lesser(depth - g * GROUP, GROUP), lw_lesser(columns - panel * PANEL, PANEL));
            for (int v = 0; v < VECTORS; v++) quantize_group((weights *)p->packed + panel * groups + g, values + v, v);
        }
    }
}

/* ---- Each call: the rows ---- */

static void round_group(rounded *to, const lw_vf *values) {
    lw_vf each = {0};
    LW_UNROLL for (int v = 0; v < GROUP / LW_LANES; v++) each = lw_maximum(each, lw_abs(values[v]));
    const float largest = lw_max_lanes(each);
    const bool is_plain = largest > 1e-30f && largest < __builtin_inff();
    to->scale = largest / INT16_MAX;
    LW_UNROLL for (int v = 0; v < GROUP / LW_LANES; v++) {
        const lw_vi steps = lw_nearest(is_plain ? values[v] * (INT16_MAX / largest) : (lw_vf){0});
        lw_write_16((int16_t *)to->pairs + v * LW_LANES, __builtin_convertvector(steps, lw_vh), LW_LANES);
    }
}

static void round_rows(workspace *w, lw_matrix left, int64_t rows, int64_t depth) {
    const int64_t groups = lw_parts(depth, GROUP);
    const lw_block staged = lw_row_major((float *)w->staged, STAGED_DEPTH);
    for (int64_t first = 0; first < rows; first += LW_LANES) {
        for (int64_t k = 0; k < depth; k += STAGED_DEPTH) {
            const int64_t some = lw_lesser(rows - first, LW_LANES), steps = lw_lesser(depth - k, STAGED_DEPTH);
            lw_copy(staged, lw_from(left, first, k), some, steps);
            for (int64_t r = 0; r < some; r++) {
                for (int64_t v = lw_vectors(steps); v * LW_LANES % GROUP; v++) *lw_at(staged, r, v) = (lw_vf){0};
                rounded *to = w->rows + (first + r) * groups + k / GROUP;
                for (int64_t g = 0; g * GROUP < steps; g++) round_group(to + g, lw_at(staged, r, g * GROUP / LW_LANES));
            }
        }
    }
}

/* ---- The register tile ---- */

#define EACH(i, count) LW_UNROLL for (int i = 0; i < ROWS; i++) if (i < (count))

LW_INLINE void prefetch(const void *read_now) { __builtin_prefetch((const char *)read_now + PREFETCH_DISTANCE); }

LW_INLINE void multiply_tile(const bool has_vnni, const int rows, lw_block sums, const rounded *left,
                             const weights *right, int64_t groups) {
    EACH(r, rows) EACH(v, VECTORS) *lw_at(sums, r, v) = (lw_vf){0};
    for (const weights *end = right + groups; right < end; right++, left++) {
        prefetch(right->scales);
        lw_vi dots[ROWS][VECTORS] = {0};
        LW_UNROLL for (int k = 0; k < GROUP / 2; k++) {
            if (k * sizeof right->pairs[k] % LW_CACHE_LINE == 0) prefetch(right->pairs[k]);
            lw_vi across[VECTORS];
            EACH(v, VECTORS) across[v] = lw_widen_pairs(right->pairs[k][v]);
            EACH(r, rows) {
                const lw_vi down = (lw_vi){0} + left[r * groups].pairs[k];
                EACH(v, VECTORS) dots[r][v] = lw_add_pair_products(has_vnni, dots[r][v], down, across[v]);
            }
        }
        EACH(v, VECTORS) {
            const lw_vf scales = lw_widen_bf16(right->scales[v]);
            EACH(r, rows) {
                const lw_vf dot = __builtin_convertvector(dots[r][v], lw_vf);
                *lw_at(sums, r, v) = lw_fma(dot, scales * left[r * groups].scale, *lw_at(sums, r, v));
            }
        }
    }
}

typedef void tile(lw_block sums, const rounded *left, const weights *right, int64_t groups);

#define DEFINE(has_vnni, rows)                                                                                   \
    static void tile_##has_vnni##_##rows(lw_block sums, const rounded *left, const weights *right, int64_t groups) { \
        multiply_tile(has_vnni, rows, sums, left, right, groups);                                                \
    }
#define ENTRY(has_vnni, rows) [has_vnni][rows] = tile_##has_vnni##_##rows,
#define EACH_HEIGHT(f, has_vnni) f(has_vnni, 1) f(has_vnni, 2) f(has_vnni, 3) f(has_vnni, 4)
#if LW_MAY_HAVE_VNNI
#define EACH_TILE(f) EACH_HEIGHT(f, 0) EACH_HEIGHT(f, 1)
#else
#define EACH_TILE(f) EACH_HEIGHT(f, 0)
#endif
EACH_TILE(DEFINE)
static tile *const TILES[][ROWS + 1] = {EACH_TILE(ENTRY)};

/* ---- The product ---- */

static void multiply(const lw_matmul_problem *m, workspace *w, int64_t batch, lw_range rows, lw_range columns) {
    tile *const *tiles = TILES[lw_has_vnni()];
    const int64_t groups = lw_parts(m->depth, GROUP), most = SUM_FLOATS / rows.count / PANEL * PANEL;
    for (int64_t first = columns.first, end = first + columns.count; first < end; first += most) {
        const int64_t count = lw_lesser(end - first, most);
        const lw_block sums = lw_row_major((float *)w->sums, lw_round_up(count, PANEL));
        const weights *panel = (const weights *)m->right.data + first / PANEL * groups;
        for (int64_t v = 0; v * LW_LANES < count; v += VECTORS, panel += groups)
            for (int64_t r = 0; r < rows.count; r += ROWS)
                tiles[lw_lesser(rows.count - r, ROWS)](lw_block_from(sums, r, v), w->rows + r * groups, panel, groups);
        const lw_tile done = {sums.data, sums.row_stride, batch, rows.first, rows.count, first, count};
        m->epilogue.apply(m->epilogue.context, &done);
    }
}

void lw_matmul_int8(lw_thread *thread, const lw_matmul_problem *m) {
    const int64_t batches = m->outer * m->inner, row_bytes = lw_parts(m->depth, GROUP) * sizeof(rounded);
    if (batches == 0 || m->rows == 0) return;
    const int64_t most_rows = lw_lesser(lw_greater(ROUNDED_BYTES / row_bytes / ROWS, 1) * ROWS, MOST_ROWS);
    const int64_t row_blocks = lw_parts(m->rows, most_rows);
    const int64_t worthwhile = m->depth * m->columns * lw_parts(m->rows, row_blocks) / LEAST_TASK_BYTES / thread->count;
    const int64_t each = lw_greater(lw_lesser(worthwhile, TASKS_PER_THREAD), 1);
    const int64_t shares = lw_lesser(thread->count > 1 ? each * thread->count : 1, lw_parts(m->columns, PANEL));

    int64_t rounded_block = -1;
    LW_FOR_TASKS(task, thread, batches * row_blocks * shares) {
        const int64_t block = task / shares, batch = block / row_blocks;
        const lw_range rows = lw_share(m->rows, ROWS, block % row_blocks, row_blocks);
        const lw_matrix left = lw_matrix_at(&m->left, batch / m->inner, batch % m->inner);
        if (block != rounded_block) round_rows(thread->scratch, lw_from(left, rows.first, 0), rows.count, m->depth);
        rounded_block = block;
        multiply(m, thread->scratch, batch, rows, lw_share(m->columns, PANEL, task % shares, shares));
    }
}
