/* What matmul, convolution and attention are built from: one copy, three multiplications, and the loops around them.
 *
 * A product's left factor is broadcast element by element, so it is read where it lies. Its right factor is read a
 * vector of columns at a time, so it is packed first.
 */
#ifndef LW_TILE_H
#define LW_TILE_H

#include <stddef.h>

#include "kernels.h"
#include "vector.h"

LW_INLINE int64_t lw_lesser(int64_t a, int64_t b) { return a < b ? a : b; }
LW_INLINE int64_t lw_greater(int64_t a, int64_t b) { return a > b ? a : b; }
LW_INLINE int64_t lw_parts(int64_t size, int64_t part) { return (size + part - 1) / part; }
LW_INLINE int64_t lw_round_up(int64_t size, int64_t part) { return lw_parts(size, part) * part; }
LW_INLINE int64_t lw_vectors(int64_t columns) { return (columns + LW_LANES - 1) / LW_LANES; }

typedef struct {
    int64_t first, count;
} lw_range;

/* One of `parts` nearly equal shares of `size`, each of which starts at a multiple of `quantum`. */
LW_INLINE lw_range lw_share(int64_t size, int64_t quantum, int64_t part, int64_t parts) {
    int64_t quanta = lw_parts(size, quantum), first = quanta * part / parts * quantum;
    return (lw_range){first, lw_lesser(quanta * (part + 1) / parts * quantum, size) - first};
}

/* Splits a task's number into its coordinates, fastest first. */
LW_INLINE int64_t lw_take_digit(int64_t *number, int64_t base) {
    int64_t digit = *number % base;
    *number /= base;
    return digit;
}

/* ---- Matrices where they lie ---- */

typedef struct {
    const void *data;
    lw_type type;
    int64_t row_stride, column_stride;
} lw_matrix;

LW_INLINE int64_t lw_bytes(lw_type type) { return type == LW_FLOAT32 ? 4 : type >= LW_BOOL ? 1 : 2; }

LW_INLINE const void *lw_advance(const void *p, lw_type type, int64_t elements) {
    return (const char *)p + elements * lw_bytes(type);
}

LW_INLINE lw_matrix lw_from(lw_matrix m, int64_t row, int64_t column) {
    m.data = lw_advance(m.data, m.type, row * m.row_stride + column * m.column_stride);
    return m;
}

LW_INLINE lw_matrix lw_transposed(lw_matrix m) { return (lw_matrix){m.data, m.type, m.column_stride, m.row_stride}; }
LW_INLINE lw_matrix lw_floats(const float *data, int64_t stride) { return (lw_matrix){data, LW_FLOAT32, stride, 1}; }

/* The last two axes of a four-axis operand. */
LW_INLINE lw_matrix lw_matrix_at(const lw_operand *operand, int64_t outer, int64_t inner) {
    const int64_t *strides = operand->strides;
    const void *data = lw_advance(operand->data, operand->type, outer * strides[0] + inner * strides[1]);
    return (lw_matrix){data, operand->type, strides[2], strides[3]};
}

/* A boolean reads as the 0 or -inf that it adds to a score. */
LW_INLINE lw_vf lw_load(const void *p, lw_type type, int64_t n) {
    if (type == LW_FLOAT32) return lw_load_f32(p, n);
    if (type == LW_BOOL) return (lw_vf)(lw_first_lanes(n) & ~lw_load_bool(p, n) & (lw_vi)lw_splat(-__builtin_inff()));
    if (type == LW_INT8) return lw_widen_int8(lw_read_8(p, n));
    lw_vh bits = lw_read_16(p, n);
    return type == LW_FLOAT16 ? lw_widen_f16(bits) : lw_widen_bf16(bits);
}

/* The same at any stride, and out of line: for edges and rare layouts. */
lw_vf lw_load_any(const void *p, lw_type type, int64_t stride, int64_t n);

/* Calls an inline function with a floating type as a constant first argument, so that each type gets its own loop. */
#define LW_WITH_TYPE(type, function, ...)                       \
    ((type) == LW_FLOAT32   ? function(LW_FLOAT32, __VA_ARGS__) \
     : (type) == LW_FLOAT16 ? function(LW_FLOAT16, __VA_ARGS__) \
                            : function(LW_BFLOAT16, __VA_ARGS__))

/* The same for the large factor of a matmul, which may be a weight in int8. */
#define LW_WITH_FACTOR_TYPE(type, function, ...) \
    ((type) == LW_INT8 ? function(LW_INT8, __VA_ARGS__) : LW_WITH_TYPE(type, function, __VA_ARGS__))

/* ---- Blocks: float32 matrices in scratch memory, whose rows are whole, aligned vectors ---- */

typedef struct {
    float *data;
    int64_t row_stride, vector_stride;
} lw_block;

LW_INLINE lw_block lw_row_major(float *data, int64_t stride) { return (lw_block){data, stride, LW_LANES}; }

/* Each vector of columns is a contiguous panel. A spare row keeps the panels in different cache sets. */
LW_INLINE lw_block lw_panels(float *data, int64_t rows) { return (lw_block){data, LW_LANES, (rows + 1) * LW_LANES}; }

LW_INLINE lw_vf *lw_at(lw_block b, int64_t row, int64_t vector) {
    return (lw_vf *)(b.data + row * b.row_stride + vector * b.vector_stride);
}

LW_INLINE lw_block lw_block_from(lw_block b, int64_t row, int64_t vector) {
    b.data = (float *)lw_at(b, row, vector);
    return b;
}

/* Packs, widens or transposes, as the strides and the type require. The rest of a row's last vector becomes zero. */
void lw_copy(lw_block to, lw_matrix from, int64_t rows, int64_t columns);

/* ---- Shuffles ---- */

#define LW_ZIP_LOW(i) ((i) / 4 * 4 + (i) % 4 / 2 + (i) % 2 * LW_LANES) /* within each four lanes, which is cheapest */
#define LW_ZIP_HIGH(i) (LW_ZIP_LOW(i) + 2)
#define LW_UNZIP_EVEN(i) ((i) / 4 * 4 + (i) % 2 * 2 + (i) % 4 / 2 * LW_LANES)
#define LW_UNZIP_ODD(i) (LW_UNZIP_EVEN(i) + 1)
#define LW_EVEN_FOURS(i) ((i) / 4 * 8 + (i) % 4)
#define LW_ODD_FOURS(i) (LW_EVEN_FOURS(i) + 4)

/* p[0], p[1], p[0], p[1] and so on. */
LW_INLINE lw_vf lw_splat_pair(const float *p) {
    double pair;
    __builtin_memcpy(&pair, p, sizeof pair);
#define LW_PAIR(i) pair
    return (lw_vf)(lw_vd){LW_EACH_HALF(LW_PAIR, 0)};
#undef LW_PAIR
}

/* Transposes each 4 by 4 square of four vectors. */
LW_INLINE void lw_transpose_fours(lw_vf v[4]) {
    lw_vf a = LW_SHUFFLE(v[0], v[2], LW_ZIP_LOW), b = LW_SHUFFLE(v[1], v[3], LW_ZIP_LOW);
    lw_vf c = LW_SHUFFLE(v[0], v[2], LW_ZIP_HIGH), d = LW_SHUFFLE(v[1], v[3], LW_ZIP_HIGH);
    v[0] = LW_SHUFFLE(a, b, LW_ZIP_LOW), v[1] = LW_SHUFFLE(a, b, LW_ZIP_HIGH);
    v[2] = LW_SHUFFLE(c, d, LW_ZIP_LOW), v[3] = LW_SHUFFLE(c, d, LW_ZIP_HIGH);
}

LW_INLINE void lw_exchange_fours(lw_vf v[LW_LANES], const int distance) {
    LW_UNROLL for (int pair = 0; pair < LW_LANES / 2; pair++) {
        lw_vf *a = v + pair / distance * 2 * distance + pair % distance, *b = a + distance, first = *a;
        *a = LW_SHUFFLE(first, *b, LW_EVEN_FOURS), *b = LW_SHUFFLE(first, *b, LW_ODD_FOURS);
    }
}

LW_INLINE void lw_transpose(lw_vf v[LW_LANES]) {
    LW_UNROLL for (int i = 0; i < LW_LANES; i += 4) lw_transpose_fours(v + i);
    if (LW_LANES > 4) lw_exchange_fours(v, 4);
    if (LW_LANES > 8) lw_exchange_fours(v, 8);
}

/* ---- Prefetching. A multiplication fetches, a line at a time, what a later one will read ---- */

typedef struct {
    lw_matrix matrix;
    int64_t rows, columns;
} lw_region;

/* Some straight walks through memory, all of one length. Each step fetches two lines. */
typedef struct {
    const char *start;
    int64_t step, second_line, steps, stride, count;
} lw_walks;

enum { LW_MOST_REGIONS = LW_TOUCHED + 2, LW_DEPTH_PER_PREFETCH = 4 };

typedef struct {
    lw_walks regions[LW_MOST_REGIONS];
    int count, current;
    int64_t steps_taken; /* on the current walk */
} lw_lookahead;

/* Spreads the regions, in order, over the multiplications that make `rows` by `columns` sums of `depth` terms. */
void lw_plan_lookahead(lw_lookahead *ahead, const lw_region *regions, int count, int64_t rows, int64_t columns,
                       int64_t depth);

/* ---- Multiplications: sums[rows][columns] = or += left[rows][depth] times right[depth][columns] ---- */

typedef struct {
    int64_t rows, columns, depth;
    bool accumulate;
} lw_step;

/* The register tile. `left` is float32 on any strides, and `right` is in panels. `ahead` may be NULL. */
void lw_multiply(lw_block sums, lw_matrix left, lw_block right, lw_step step, lw_lookahead *ahead);

/* A loop along a side of a register tile. The bound is fixed because clang fails to unroll a loop around one that runs
 * once. */
#define LW_EACH(i, count) LW_UNROLL for (int i = 0; i < LW_TILE_ROWS; i++) if (i < (count))

/* A wider and shorter tile takes the columns that it divides evenly and the usual tile does not. */
enum { LW_WIDE_VECTORS = LW_TILE_VECTORS + 1, LW_WIDE_ROWS = LW_TILE_ROWS * LW_TILE_VECTORS / LW_WIDE_VECTORS };

LW_INLINE int64_t lw_strip_rows(int64_t columns) {
    int64_t vectors = lw_vectors(columns);
    return vectors % LW_TILE_VECTORS && vectors % LW_WIDE_VECTORS == 0 ? LW_WIDE_ROWS : LW_TILE_ROWS;
}

LW_INLINE int64_t lw_strip_vectors(int64_t columns) {
    return lw_strip_rows(columns) == LW_WIDE_ROWS ? LW_WIDE_VECTORS : LW_TILE_VECTORS;
}

/* For too few columns to fill a vector: dot products of contiguous rows of `left`, of any floating type, with the rows
 * of `columns`, which is the right factor transposed and row-major. The sums may have any strides. */
void lw_multiply_few_columns(float *sums, int64_t row_stride, int64_t column_stride, lw_matrix left, lw_block columns,
                             lw_step step);

/* For too few rows to repay packing: reads contiguous rows of `right`, of any floating type, where they lie. Both
 * blocks are row-major. */
void lw_multiply_few_rows(lw_block sums, lw_block left, lw_matrix right, lw_step step);

/* What the epilogue touches for a tile of its result. */
LW_INLINE lw_region lw_touched(const lw_epilogue *epilogue, int which, const lw_tile *tile) {
    const lw_operand *t = epilogue->touched + which;
    if (!t->data) return (lw_region){0};
    lw_matrix m = {lw_advance(t->data, t->type, tile->batch * t->strides[0]), t->type, t->strides[1], t->strides[2]};
    return (lw_region){lw_from(m, tile->row, tile->column), tile->rows, tile->columns};
}

/* ---- A whole product, blocked for the caches and shared among a team ---- */

/* `lw_multiply` and `lw_multiply_few_columns`, or their like for other elements of 32 bits. */
typedef struct {
    __typeof__(lw_multiply) *multiply;
    __typeof__(lw_multiply_few_columns) *multiply_few_columns;
    bool outruns_winograd;
} lw_arithmetic;

/* That of pairs of bfloat16, or NULL if this CPU has nothing quicker for them than float32. */
const lw_arithmetic *lw_bfloat16_arithmetic(void);

/* Makes a four-axis operand of bfloat16 one of pairs along an axis. Returns whether it can be read so. */
LW_INLINE bool lw_read_as_pairs(lw_operand *operand, int depth_axis) {
    bool is_even = operand->strides[depth_axis] == 1 && (uintptr_t)operand->data % sizeof(float) == 0;
    for (int axis = 0; axis < 4; axis++) {
        if (axis == depth_axis) continue;
        is_even &= operand->strides[axis] % 2 == 0;
        operand->strides[axis] /= 2;
    }
    operand->type = LW_FLOAT32;
    return is_even;
}

/* Both are bfloat16 values already. */
LW_INLINE lw_vf lw_as_pair(lw_vf first, lw_vf second) {
    return (lw_vf)((lw_vu)first >> 16 | ((lw_vu)second & 0xffff0000));
}

void lw_matmul_with(lw_thread *thread, const lw_matmul_problem *problem, const lw_arithmetic *arithmetic);

typedef struct lw_product lw_product;
struct lw_product {
    int64_t batches, rows, columns, depth;
    const void *problem;

    /* A factor that is not a strided matrix has no data, and is copied by the function below its own. */
    lw_matrix (*left)(const lw_product *, int64_t batch);
    void (*copy_left)(const lw_product *, int64_t batch, lw_range rows, lw_range depth, lw_block to);
    lw_matrix (*right)(const lw_product *, int64_t batch);
    void (*copy_right)(const lw_product *, int64_t batch, lw_range depth, lw_range columns, lw_block to);

    /* The memory that packing a block reads, and that delivering a tile touches. These only guide prefetching. */
    lw_region (*source)(const lw_product *, int64_t batch, lw_range depth, lw_range columns);
    lw_region (*target)(const lw_product *, const lw_tile *tile, int which);

    /* Takes finished sums. `spare` has room for LW_SPARE_FLOATS. */
    void (*deliver)(const lw_product *, const lw_tile *tile, float *spare);

    const lw_arithmetic *arithmetic; /* or NULL, for that of float32 */
    bool rows_are_tokens; /* then a thread that keeps to some rows finds them in its cache from kernel to kernel */
    lw_block panels; /* the whole of the right factor, if it is packed already */
};

static inline lw_matrix lw_no_matrix(const lw_product *product, int64_t batch) {
    (void)product, (void)batch;
    return (lw_matrix){0};
}

enum { LW_SPARE_FLOATS = 8 << 10, LW_MOST_PACKED_COLUMNS = 192 + LW_LANES };

/* Where the transpose of a tile lies. It has no data. */
LW_INLINE lw_tile lw_turn(lw_tile t) {
    return (lw_tile){.batch = t.batch, .row = t.column, .rows = t.columns, .column = t.row, .columns = t.rows};
}

/* For a product that computes the transpose of what its epilogue wants. */
void lw_deliver_turned(const lw_epilogue *epilogue, lw_tile sums, float *spare);

/* The product must not be empty, though its depth may be zero. */
void lw_run_product(lw_thread *thread, const lw_product *product);

#endif
